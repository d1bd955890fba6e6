"""One suite for every back end of `grouped_matmul`, against the reference in float64.

The forms that `xla` takes on a GPU count as back ends here, so that they run on whatever device there is.
"""

import dataclasses
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas.ops.tpu.megablox.gmm import make_group_metadata

from mirjax.tools.planning import hlo
from mirjax_kernels import IMPLEMENTATIONS, ExpertWeights, Quantized, grouped_matmul, grouped_reference, traffic
from mirjax_kernels.grouped import pallas_tpu, xla_gpu
from mirjax_kernels.grouped.cases import random_case
from mirjax_kernels.grouped.reference import dequantize
from mirjax_kernels.grouped.selection import GROUPED_MATMUL
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized.cases import quantized_shapes
from support.devices import DTYPES, TOLERANCE, needs_interpreter, options_for
from support.marks import redundant
from support.packings import COMMON, PACKINGS, is_exact
from support.targets import compile_for, in_compiler_process, lower_for_tpu, memory_of

pytestmark = pytest.mark.slow
GPU_FORMS = {name: jax.jit(getattr(xla_gpu, name)) for name in ("by_reduction", "by_all_groups", "by_loop")}
BACKENDS = *IMPLEMENTATIONS, *GPU_FORMS
FORMATS = "float", "int8", "mxfp4"
# These take only floats. All the others must take every format, so that none can opt out of the suite.
FLOATS_ONLY = ("by_all_groups",)
GROUPS, ROWS = 5, 270
# Every case has the same rows, and so the same program. Tiles here have 8, 16, 32, 64, 72 or 128 rows.
SIZES = {
    "empty groups": (0, 3, 0, 2, 0),
    "small tile edges": (7, 9, 15, 17, 33),
    "middle tile edges": (64, 63, 0, 65, 73),
    "large tile edges": (127, 1, 129, 0, 13),
    "one group": (0, 0, 0, 0, ROWS),
    "no rows": (0, 0, 0, 0, 0),
}
# The experts, those that a token takes, and the inputs and outputs of each projection.
MODELS = {"gpt-oss-20b": (32, 4, [(2880, 5760), (2880, 2880)]), "Qwen3-30B-A3B": (128, 8, [(2048, 1536), (768, 2048)])}


def formats_of(backend):
    if backend == "native":
        return FORMATS
    return ("float",) if backend in FLOATS_ONLY else tuple(PACKINGS)


def shape_for(backend, format="float", dtype=None, inputs=128, outputs=64):
    dtype = jnp.dtype(dtype or ("bfloat16" if backend == "pallas_gpu" else "float32"))
    return GroupedShape(GROUPS, inputs, outputs, dtype, PACKINGS[format])


def case_of(shape, sizes, rows=ROWS, seed=0):
    return random_case(shape, sizes, spare_rows=rows - sum(sizes), seed=seed)


def run(backend, x, weights, group_sizes, layer=None):
    if backend not in GPU_FORMS:
        return np.asarray(grouped_matmul(x, weights, group_sizes, layer=layer, **options_for(backend, x)))
    out = GPU_FORMS[backend](x, weights, group_sizes, layer)
    return np.where(np.arange(len(x))[:, None] < group_sizes.sum(), out, 0)


def assert_close(found, expected, rounded_to="float32"):
    """Sums are float32, so that is the tolerance unless the weights are rounded to the dtype of the rows."""
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE[rounded_to])


def rounding_of(x, weights):
    return "float32" if is_exact(weights.packing, x.dtype) else x.dtype.name


def assert_agrees(backend, *case):
    assert_close(run(backend, *case), grouped_reference(*case), rounding_of(*case[:2]))


every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
@pytest.mark.parametrize("sizes", SIZES)
def test_groups_of_any_size(backend, sizes):
    """The rows of no group and the matrices of empty groups hold NaN, here and in every other case."""
    assert_agrees(backend, *case_of(shape_for(backend), SIZES[sizes]))


def dtype_cases():
    for backend in BACKENDS:
        for format in formats_of(backend):
            for dtype in sorted(DTYPES.get(backend, DTYPES["xla"])):
                in_ci = backend == "native" or (dtype == "bfloat16" and format in (*FORMATS, "awq"))
                marks = [] if in_ci else [pytest.mark.redundant]
                yield pytest.param(backend, format, dtype, marks=marks)


@pytest.mark.parametrize(("backend", "format", "dtype"), list(dtype_cases()))
def test_every_format_and_dtype_in_a_decode(backend, format, dtype):
    assert_agrees(backend, *case_of(shape_for(backend, format, dtype, 256, 128), (1, 0, 3, 1, 0), rows=7))


@pytest.mark.parametrize(
    ("backend", "format"),
    [
        (name, format)
        for name in BACKENDS
        if name != "by_all_groups"
        for format in formats_of(name)
        if format in FORMATS
    ],
)
def test_a_layer_of_a_stack(backend, format):
    shape, sizes = shape_for(backend, format), (2, 0, 37, 1, 0)
    cases = [case_of(shape, sizes, rows=42, seed=seed) for seed in range(3)]
    (x, _, group_sizes), layers = cases[0], [weights for _, weights, _ in cases]
    stack = jax.tree.map(lambda *arrays: np.stack(arrays), *layers)
    # The forms for a GPU get an index that is in range already.
    indices = {0: 0, 2: 2} if backend in GPU_FORMS else {-2: 1, 2**30: 2, -9: 0}
    for asked, layer in indices.items():
        found = run(backend, x, stack, group_sizes, np.int32(asked))
        assert_close(found, grouped_reference(x, layers[layer], group_sizes), rounding_of(x, stack))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "pallas_gpu"])
def test_sizes_that_are_multiples_of_nothing(backend):
    assert_agrees(backend, *case_of(shape_for(backend, inputs=45, outputs=131), (1, 0, 9, 2, 6), rows=19))


@every_backend
def test_nan_stays_in_its_row_and_in_its_matrix(backend):
    x, weights, group_sizes = case_of(shape_for(backend), (4, 30, 1, 9, 2))
    x[[0, 17], 5], x[33, -1], weights.kernel[2, 7], weights.kernel[3, 0, 11] = np.nan, np.nan, np.nan, np.nan
    expected = grouped_reference(x, weights, group_sizes)
    assert np.isnan(expected).sum() == 4 * weights.outputs + 9
    assert_close(run(backend, x, weights, group_sizes), expected)


@every_backend
def test_a_rows_bits_depend_on_no_other_row(backend):
    if backend == "pallas_gpu" and needs_interpreter(backend):
        pytest.skip("a tile's height follows its group, and the order of the interpreter's sums follows the height")
    x, weights, group_sizes = case_of(shape_for(backend), (3, 2, 150, 1, 1))
    together = run(backend, x, weights, group_sizes)
    alone = run(backend, np.roll(x, -140, 0), weights, np.array([0, 0, 1, 0, 0], np.int32))
    np.testing.assert_array_equal(alone[0], together[140])


@pytest.mark.parametrize("backend", ["xla", "native", "pallas_tpu", "by_reduction", "by_loop"])
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.redundant), "bfloat16"])
def test_every_byte_of_mxfp4_unpacks_exactly(backend, dtype):
    codes = np.tile(np.arange(256, dtype=np.uint8), (1, 32, 1))
    scales = np.random.default_rng(0).integers(2, 253, (1, 2, 256), np.uint8)
    weights = ExpertWeights(Quantized(codes, np.pad(scales, [(0, 0), (0, 3), (0, 0)], constant_values=255)))
    found = run(backend, np.eye(64, dtype=jnp.dtype(dtype)), weights, np.array([64], np.int32))
    np.testing.assert_array_equal(found, dequantize(weights, 0))


@pytest.mark.parametrize("backend", ["xla", "native"])
def test_it_can_be_mapped_over_a_batch(backend):
    shape = shape_for(backend, "mxfp4")
    cases = [case_of(shape, sizes, rows=6) for sizes in [(1, 0, 3, 1, 0), (0, 2, 0, 0, 4)]]
    batch = jax.tree.map(lambda *arrays: np.stack(arrays), *cases)
    found = jax.vmap(functools.partial(grouped_matmul, **options_for(backend, shape)))(*batch)
    assert_close(found, np.stack([grouped_reference(*case) for case in cases]))


def with_bias(weights, group_sizes):
    bias = np.random.default_rng(1).standard_normal((weights.groups, weights.outputs), np.float32)
    return weights._replace(bias=np.where(group_sizes[:, None] > 0, bias, np.nan))


@pytest.mark.parametrize("backend", IMPLEMENTATIONS)
def test_a_bias_is_added_to_the_rows_of_its_group(backend):
    x, weights, group_sizes = case_of(shape_for(backend), (2, 0, 5, 1, 0), rows=11)
    weights = with_bias(weights, group_sizes)
    stack = jax.tree.map(lambda array: np.stack([np.zeros_like(array), array]), weights)
    assert_close(run(backend, x, stack, group_sizes, 1), grouped_reference(x, weights, group_sizes))


@pytest.mark.parametrize(
    ("backend", "format"),
    [
        *(("native", format) for format in FORMATS),
        ("xla", "awq"),
        pytest.param("xla", "fp8", marks=pytest.mark.redundant),
        *(pytest.param(name, "float", marks=pytest.mark.redundant) for name in IMPLEMENTATIONS if name != "native"),
    ],
)
def test_the_gradient_equals_the_dense_formula(backend, format):
    """Every back end has the same backward pass. NaN in rows and matrices that do not count must not reach it."""
    x, weights, group_sizes = case_of(shape_for(backend, format), (21, 0, 2, 1, 0), rows=27)
    weights, options = with_bias(weights, group_sizes), options_for(backend, x)
    stack = jax.tree.map(lambda array: np.stack([np.zeros_like(array), array]), weights)
    cotangent = np.random.default_rng(2).standard_normal((len(x), weights.outputs), np.float32)

    def loss(x, stack):
        return (grouped_matmul(x, stack, group_sizes, layer=1, **options) * cotangent).sum()

    by_x, by_stack = jax.jit(jax.grad(loss, (0, 1), allow_int=True))(x, stack)
    expected_x, expected_kernel = np.zeros(x.shape), np.zeros((2, GROUPS, weights.inputs, weights.outputs))
    expected_bias = np.zeros(stack.bias.shape)
    for row, group in enumerate(np.arange(GROUPS).repeat(group_sizes)):
        expected_x[row] = dequantize(weights, group) @ cotangent[row]
        expected_kernel[1, group] += np.outer(x[row].astype(np.float64), cotangent[row])
        expected_bias[1, group] += cotangent[row]
    pairs = [(by_x, expected_x), (by_stack.bias, expected_bias)]
    if format == "float":
        pairs.append((by_stack.kernel, expected_kernel))
    elif format != "mxfp4":
        assert not by_stack.kernel.scales.any()
    for found, expected in pairs:
        scale = np.abs(expected).max()
        np.testing.assert_allclose(
            np.asarray(found, np.float64), expected, rtol=0, atol=TOLERANCE[x.dtype.name] * scale
        )


def changed(weights, **arrays):
    return ExpertWeights(dataclasses.replace(weights.kernel, **arrays))


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("float", lambda x, w, sizes: (x[:, :5], w, sizes), r"x must be \[rows, 128\]"),
        ("float", lambda x, w, sizes: (x[:0], w, sizes), "not empty"),
        ("float", lambda x, w, sizes: (x, w, sizes[:2]), r"group_sizes \[5\]"),
        ("float", lambda x, w, sizes: (x.astype("float16"), w, sizes), "must be float16, but is float32"),
        ("float", lambda x, w, sizes: (x, ExpertWeights(w.kernel[None]), sizes), r"\[groups, inputs, outputs\]"),
        ("float", lambda x, w, sizes: (x, w._replace(bias=np.ones(64)), sizes), r"bias of weights must be \(5, 64\)"),
        ("int8", lambda x, w, sizes: (x, changed(w, scales=w.kernel.scales[..., :3]), sizes), "scale for all"),
        ("int4", lambda x, w, sizes: (x, changed(w, scales=w.kernel.scales[:, :3]), sizes), "each equal group"),
        ("int8", lambda x, w, sizes: (x, changed(w, codes=w.kernel.codes.astype("int16")), sizes), "but are int16"),
        ("fp8", lambda x, w, sizes: (x, changed(w, zeros=np.zeros((5, 1, 64), "int8")), sizes), "only integer codes"),
        (
            "mxfp4",
            lambda x, w, sizes: (x, changed(w, scales=w.kernel.scales[:, :3]), sizes),
            "a uint8 scale for each 32",
        ),
    ],
)
def test_arguments_that_do_not_fit_are_named(format, change, message):
    with pytest.raises(ValueError, match=message):
        grouped_matmul(*change(*case_of(shape_for("xla", format), (1,) * GROUPS)))


@pytest.mark.parametrize(
    ("backend", "format", "dtype", "message"),
    [
        ("triton", "float", "float32", "unknown grouped_matmul implementation 'triton'"),
        ("pallas_tpu", "float", "float16", "not float16"),
    ],
)
def test_a_back_end_that_is_named_and_cannot_run_says_why(backend, format, dtype, message):
    with pytest.raises(ValueError, match=message):
        grouped_matmul(*case_of(shape_for(backend, format, dtype), (1,) * GROUPS), implementation=backend)


def test_a_cpu_takes_the_cpp_if_it_can_be_built(request):
    choose = functools.partial(GROUPED_MATMUL.choose, "auto", shape_for("xla", "mxfp4"), device=jax.devices("cpu")[0])
    assert choose().name == "native"
    request.getfixturevalue("without_cpp")
    assert choose().name == "xla"


def test_the_start_up_check_passes_a_right_kernel_and_finds_one_that_ignores_the_layer(monkeypatch):
    check = functools.partial(GROUPED_MATMUL.disagreement, "native", shape_for("native"), jax.devices("cpu")[0], False)
    assert check() is None
    native = GROUPED_MATMUL.backend("native")
    multiply = native.multiply
    monkeypatch.setattr(native, "multiply", lambda *args, layer, **options: multiply(*args, layer=None, **options))
    assert "differs from the reference" in check()


def real_arguments(model, format, tokens, dtype, *, layers=None, projection=0):
    """Shapes for `x`, `weights`, `group_sizes` and `layer`."""
    array, (groups, chosen, projections) = jax.ShapeDtypeStruct, MODELS[model]
    (inputs, outputs), leading = projections[projection], (groups,) if layers is None else (layers, groups)
    shape = *leading, inputs, outputs
    weights = ExpertWeights(
        array(shape, dtype) if format == "float" else quantized_shapes(PACKINGS[format], shape, dtype)
    )
    layer = None if layers is None else array((), jnp.int32)
    return array((tokens * chosen, inputs), dtype), weights, array((groups,), jnp.int32), layer


def calling(implementation):
    return lambda *args: grouped_matmul(*args[:3], layer=args[3], implementation=implementation)


def layer_bytes(weights):
    codes = jax.tree.leaves(weights)[0]
    return math.prod(codes.shape[-3:]) * codes.dtype.itemsize


def test_tpu_tiles_that_cut_the_inputs_and_the_outputs_unevenly(monkeypatch):
    monkeypatch.setattr(pallas_tpu, "VMEM_BYTES", 3 << 20)
    shape = shape_for("pallas_tpu", inputs=400, outputs=1100)
    assert pallas_tpu.choose_tiles(shape, 150, 30) == (128, 128, 640)
    assert_agrees("pallas_tpu", *case_of(shape, (3, 0, 130, 1, 9), rows=150))


@pytest.mark.parametrize(
    ("target", "model", "tokens", "dtype"),
    [
        ("v5e", "gpt-oss-20b", 1, "bfloat16"),
        ("v5e", "Qwen3-30B-A3B", 2048, "bfloat16"),
        ("v6e", "gpt-oss-20b", 8192, "bfloat16"),
        ("v6e", "gpt-oss-20b", 32, "float32"),
    ],
)
@pytest.mark.parametrize("projection", [pytest.param(0, marks=pytest.mark.redundant), 1])
def test_megablox_is_lowered_at_real_shapes_and_takes_the_whole_stack(target, model, tokens, dtype, projection):
    args = real_arguments(model, "float", tokens, dtype, layers=12, projection=projection)
    (call,) = re.findall(r"@tpu_custom_call.*", lower_for_tpu(target, calling("pallas_tpu"), *args))
    groups, inputs, outputs = args[1].kernel.shape[1:]
    assert f"tensor<{12 * groups}x{inputs}x{outputs}x" in call and f"tensor<{groups + 1}xi32>" in call


@pytest.mark.parametrize(
    ("target", "model", "format", "tokens"),
    [
        ("v5e", "gpt-oss-20b", "mxfp4", 1),
        redundant("v6e", "gpt-oss-20b", "mxfp4", 8192),
        *(redundant(target, "Qwen3-30B-A3B", format, 32) for target in ("v5e", "v6e") for format in COMMON),
    ],
)
def test_the_tpus_quantised_kernel_is_lowered_at_real_shapes_and_takes_the_whole_stack(target, model, format, tokens):
    args = real_arguments(model, format, tokens, "bfloat16", layers=12)
    (call,) = re.findall(r"@tpu_custom_call.*", lower_for_tpu(target, calling("pallas_tpu"), *args))
    groups, rows, outputs = args[1].kernel.codes.shape[1:]
    assert f"tensor<{12 * groups}x{rows}x{outputs}x" in call


@pytest.mark.parametrize("sizes", ["large tile edges", redundant("no rows"), redundant("one group")])
def test_the_tpus_quantised_kernel_keeps_the_rows_of_other_groups(sizes):
    assert_agrees("pallas_tpu", *case_of(shape_for("pallas_tpu", "awq", inputs=256), SIZES[sizes]))


@pytest.mark.parametrize(("dtype", "precise"), [("float32", True), ("bfloat16", False)])
def test_megablox_rounds_no_float32_operand_whatever_the_default_precision(dtype, precise):
    with jax.default_matmul_precision("default" if precise else "highest"):
        program = str(jax.make_jaxpr(calling("pallas_tpu"))(*real_arguments("Qwen3-30B-A3B", "float", 1, dtype)))
    assert ("Precision.HIGHEST" in program) == precise


def test_the_visits_that_are_counted_are_those_of_megablox():
    options = {"start_group": 0, "num_nonzero_groups": GROUPS, "visit_empty_groups": False}
    plan = jax.jit(lambda sizes: make_group_metadata(group_sizes=sizes, m=384, tm=128, **options))
    for sizes in filter(any, SIZES.values()):
        (_, groups, row_tiles), count = jax.device_get(plan(np.array(sizes, np.int32)))
        assert pallas_tpu.list_visits(np.array(sizes), 128) == list(zip(groups, row_tiles, strict=True))[:count]


def test_megablox_reads_each_touched_matrix_once_and_the_rows_for_each_tile_of_outputs():
    x, weights, *_ = real_arguments("gpt-oss-20b", "float", 64, "bfloat16", projection=1)
    sizes = np.zeros(32, np.int32)
    sizes[[3, 4, 20]] = 100, 60, 1  # The second group has rows in both tiles of 128. Outputs come in four tiles.
    found = traffic.count(pallas_tpu.copies(x, weights, sizes, typical_size=8, device=jax.devices()[0]), 0)
    assert found == (3 * 2880 * 2880 * 2, 4 * 256 * 2880 * 2 + 256 * 2880 * 4, 0)


def compile_megablox(target):
    shares = []
    for model in MODELS:
        for tokens, projection in [(1, 0), (32, 1), (2048, 1)]:
            args = real_arguments(model, "float", tokens, "bfloat16", layers=4, projection=projection)
            shares.append(
                memory_of(compile_for(target, calling("pallas_tpu"), *args))["temporary"] / layer_bytes(args[1])
            )
    return shares


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", ["v5e", "v6e"])
def test_megablox_compiles_at_real_shapes_and_copies_no_layer(target):
    assert max(in_compiler_process(target, compile_megablox)[0]) < 1 / 2


@pytest.mark.parametrize(
    ("model", "format", "tokens", "layers", "form"),
    [
        ("gpt-oss-20b", "float", 1, None, "by_reduction"),
        ("gpt-oss-20b", "float", 32, None, "by_all_groups"),
        ("gpt-oss-20b", "float", 32, 4, "by_reduction"),
        ("gpt-oss-20b", "float", 256, None, "by_loop"),
        ("gpt-oss-20b", "mxfp4", 32, None, "by_reduction"),
        ("gpt-oss-20b", "mxfp4", 2048, None, "by_loop"),
        ("Qwen3-30B-A3B", "int8", 256, None, "by_reduction"),
    ],
)
def test_the_shapes_pick_the_form_for_a_gpu(model, format, tokens, layers, form):
    x, weights, *_ = real_arguments(model, format, tokens, "float16", layers=layers)
    assert xla_gpu.choose_form(x, weights, stacked=layers is not None) is getattr(xla_gpu, form)


def test_the_loop_for_a_gpu_at_most_doubles_the_work_of_a_prefill():
    for groups, chosen, _ in MODELS.values():
        assert groups * xla_gpu.loop_tile_rows(2048 * chosen, groups) <= 2048 * chosen


SUBCHANNEL = {"xla_gpu_experimental_enable_subchannel_dequantisation_fusion": True}


def inspect_gpu_builds(target, builds):
    reports = []
    for model, format, tokens, layers, options in builds:
        args = real_arguments(model, format, tokens, "float16" if target == "t4" else "bfloat16", layers=layers)
        compiled, weights = compile_for(target, calling("xla"), *args, compiler_options=options), args[1]
        module = hlo.parse(compiled.as_text())
        steps = list(module.entry.instructions.values())
        loops = [step for step in steps if step.opcode == "while"]
        for loop in loops:
            steps += module.computations[loop.called("body")[0]].instructions.values()
        passed_on = "parameter", "bitcast", "tuple", "get-tuple-element", "while"
        written = [array for step in steps if step.opcode not in passed_on for array in hlo.arrays_in(step.shape)]
        # A matrix is whole, in halves or in blocks. No build has so many rows that its products look like one.
        matrix_shapes = [(*rows, weights.outputs) for rows in [(weights.inputs,), (weights.inputs // 2,), (16,)]]
        # The layout of a gather is the order in which a reduction reads the weights.
        code_rows = jax.tree.leaves(weights)[0].shape[-2]
        gathers = re.findall(rf"\[\d+,1,{code_rows},{weights.outputs}\](\S+) gather", compiled.as_text())
        report = {
            "syncs": sum(step.opcode == "conditional" for step in steps)
            + sum("known_trip_count" not in loop.attributes for loop in loops),
            "matrices written": sum(array.elements for array in written if array.dims[-2:] in matrix_shapes)
            / (weights.inputs * weights.outputs),
            "reads across rows": any(not layout.startswith("{3,") for layout in gathers),
        }
        # The products themselves are a temporary, until their spare rows are zeroed.
        products = 4 * args[0].shape[0] * weights.outputs
        reports.append((report, (memory_of(compiled)["temporary"] - products) / layer_bytes(weights)))
    return reports


def check_gpu_builds(target, builds):
    """Each build ends with the matrices that it writes out: none, or one at a time."""
    reports, _ = in_compiler_process(target, inspect_gpu_builds, [build[:-1] for build in builds])
    for build, (report, temporary) in zip(builds, reports, strict=True):
        assert report == {"syncs": 0, "matrices written": build[-1], "reads across rows": False}, build
        assert temporary < 1 / 4, build


@pytest.mark.offline_compile
def test_xla_has_no_sync_on_a_t4_and_writes_out_no_weight_in_a_decode():
    builds = [
        ("gpt-oss-20b", "mxfp4", 32, 4, {}, 0),
        ("Qwen3-30B-A3B", "int8", 240, None, {}, 0),
        ("gpt-oss-20b", "mxfp4", 2048, None, {}, 1),
    ]
    check_gpu_builds("t4", builds)


@pytest.mark.offline_compile
@pytest.mark.redundant
@pytest.mark.parametrize("target", ["t4", "a100"])
def test_every_form_of_xla_on_a_gpu(target):
    in_loop = 1 if target == "t4" else 0
    builds = [
        ("gpt-oss-20b", "mxfp4", 1, None, {}, 0),
        ("gpt-oss-20b", "mxfp4", 128, 4, {}, 0),
        ("gpt-oss-20b", "mxfp4", 2048, 4, {}, 1),
        ("gpt-oss-20b", "mxfp4", 2048, 4, SUBCHANNEL, in_loop if jax.__version_info__ >= (0, 12, 1) else 1),
        ("gpt-oss-20b", "float", 32, None, {}, 0),
        ("Qwen3-30B-A3B", "int8", 1, 4, {}, 0),
        ("Qwen3-30B-A3B", "int8", 240, 4, {}, 0),
        ("Qwen3-30B-A3B", "int8", 1024, 4, {}, in_loop),
        ("Qwen3-30B-A3B", "awq", 32, 4, {}, 0),
        ("Qwen3-30B-A3B", "int4", 1, 4, {}, 0),
        ("Qwen3-30B-A3B", "fp8 by block", 32, 4, {}, 0),
        ("Qwen3-30B-A3B", "float", 32, 4, {}, 0),
        ("Qwen3-30B-A3B", "float", 512, 4, {}, in_loop),
    ]
    check_gpu_builds(target, builds)
