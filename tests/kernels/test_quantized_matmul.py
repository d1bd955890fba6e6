"""One suite for every back end of `quantized_matmul`, against the dequantised matrix in float64.

The form that `xla` takes for a GPU's decode counts as a back end here, so that it runs on whatever device there is.
"""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import dequantize_reference, quantized_matmul, traffic
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized import xla
from mirjax_kernels.quantized.cases import quantized_shapes, random_quantized
from mirjax_kernels.quantized.rounding import round_to_int8
from mirjax_kernels.quantized.selection import CHECKED_ROWS, QUANTIZED_MATMUL, matmul_shape
from support.devices import DTYPES, TOLERANCE, needs_interpreter
from support.marks import redundant
from support.packings import COMMON, PACKINGS, RARE, is_exact
from support.targets import compile_for, in_compiler_process, lower_for_tpu, memory_of

pytestmark = pytest.mark.slow
BACKENDS = *QUANTIZED_MATMUL.implementations, "by_reduction"
BFLOAT16 = jnp.dtype("bfloat16")
# The inputs and outputs of Qwen3-8B's matrices.
QWEN3 = (4096, 6144), (4096, 4096), (4096, 24576), (12288, 4096)


def case_of(packing, rows, shape=(256, 128), dtype=BFLOAT16):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, shape[-2]), np.float32).astype(dtype)
    return x, random_quantized(rng, PACKINGS[packing], shape, dtype)


def multiplying(backend):
    if backend == "by_reduction":
        return jax.jit(xla.by_reduction)
    return functools.partial(quantized_matmul, implementation=backend, interpret=needs_interpreter(backend))


def assert_close(found, x, weight):
    """Sums are float32, so that is the tolerance unless the weights are rounded to the dtype of the rows."""
    rounded_to = "float32" if is_exact(weight.packing, weight.dtype) else weight.dtype.name
    assert found.dtype == np.float32
    expected = x.astype(np.float64) @ dequantize_reference(weight)
    np.testing.assert_allclose(found, expected, rtol=0, atol=TOLERANCE[rounded_to])


def packing_cases():
    for backend, packing in itertools.product(BACKENDS, COMMON | RARE):
        for dtype in sorted(DTYPES.get(backend, DTYPES["xla"])):
            in_ci = (packing, dtype) in (("int4", "bfloat16"), ("awq", "float32"), ("fp8 by block", "float32"))
            yield (backend, packing, dtype) if in_ci else redundant(backend, packing, dtype)


@pytest.mark.parametrize(("backend", "packing", "dtype"), list(packing_cases()))
def test_every_packing_and_dtype(backend, packing, dtype):
    """The inputs take a TPU's kernel several chunks, of which the last is partial."""
    x, weight = case_of(packing, 5, (640 if backend == "pallas_tpu" else 256, 128), jnp.dtype(dtype))
    assert_close(multiplying(backend)(x, weight), x, weight)


@pytest.mark.parametrize("backend", ["xla", "pallas_tpu", redundant("pallas_gpu")])
def test_a_prefill_reads_a_layer_of_a_stack_and_keeps_nan_in_its_row(backend):
    x, stack = case_of("awq", 141, (3, 256, 192))
    x[7, 9] = np.nan
    for asked, layer in {-2: 1, 2**30: 2}.items():
        assert_close(multiplying(backend)(x, stack, layer=asked), x, stack[layer])


@pytest.mark.parametrize("packing", ["awq", redundant("mxfp4"), redundant("int4 by channel with zeros")])
def test_xla_takes_a_large_weight_in_chunks_that_its_bound_covers(monkeypatch, packing):
    monkeypatch.setattr(xla, "_MAX_DEQUANTIZED", 200 * 24)
    x, weight = case_of(packing, 3, (384, 24), jnp.dtype("float32"))
    assert_close(jax.jit(lambda *case: xla.by_chunks(*case))(x, weight), x, weight)
    assert 4 * 128 * 24 <= xla.written_bytes(matmul_shape(weight)) <= 4 * 200 * 24


def test_two_digits_add_little_to_the_weights_own_error_even_beside_a_huge_activation():
    x, matrix = np.random.default_rng(0).normal(size=(2, 64, 4096)).astype(np.float32)
    x[:32, 7], x[-2], x[-1, 3] = 5000, 0, np.nan
    weight = round_to_int8(jnp.float16(matrix.T))
    by_output = dataclasses.replace(jax.tree.map(jnp.transpose, weight), transposed=True)
    found, exact = np.asarray(xla.multiply_digits(x, by_output)), x @ dequantize_reference(weight)
    ours, rounding = (np.linalg.norm(products - exact, axis=1)[:-2] for products in (found, x @ matrix.T))
    assert (ours < rounding / 5).all() and not found[-2].any() and np.isnan(found[-1]).all()


@pytest.mark.parametrize("backend", [redundant("xla"), "pallas_tpu", redundant("pallas_gpu")])
def test_only_the_rows_have_a_gradient(backend):
    x, stack = case_of("fp8 by block", 3, (2, 256, 64))
    cotangent = np.random.default_rng(1).standard_normal((3, 64), np.float32)

    def loss(x, stack):
        return (multiplying(backend)(x, stack, layer=1) * cotangent).sum()

    by_x, by_stack = jax.jit(jax.grad(loss, (0, 1)))(x.astype(np.float32), stack)
    expected = cotangent @ dequantize_reference(stack[1]).T
    np.testing.assert_allclose(by_x, expected, rtol=0, atol=TOLERANCE["bfloat16"] * np.abs(expected).max())
    assert not by_stack.scales.any() and not by_stack.codes.astype(jnp.float32).any()


def test_the_backward_pass_keeps_no_dequantised_weight():
    x, weight = case_of("int4", 3)
    kept = jax.eval_shape(lambda x, weight: jax.vjp(lambda x: quantized_matmul(x, weight), x)[1], x, weight)
    floats = [array.size for array in jax.tree.leaves(kept) if jnp.issubdtype(array.dtype, jnp.floating)]
    assert max(floats) <= weight.scales.size


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x, w: (x[:, :5], w), {}, r"x must be \[rows, 256\]"),
        (lambda x, w: (x[:0], w), {}, "not empty"),
        (lambda x, w: (x, w.codes), {}, "weight must be a Quantized"),
        (lambda x, w: (x, w), {"layer": 0}, r"weight must be \[layers, inputs, outputs\]"),
        (lambda x, w: (x, dataclasses.replace(w, scales=w.scales[:3])), {}, "each equal group"),
        (lambda x, w: (x, w), {"implementation": "native"}, "unknown quantized_matmul implementation 'native'"),
        (
            lambda x, w: (x, dataclasses.replace(w, scales=w.scales.repeat(4, 0))),
            {"implementation": "pallas_tpu"},
            "a multiple of 16 inputs, but has one for 8",
        ),
    ],
)
def test_arguments_that_do_not_fit_are_named(change, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quantized_matmul(*change(*case_of("int4", 3)), **options)


def test_the_start_up_check_passes_a_right_back_end_and_finds_one_that_ignores_the_zero_points(monkeypatch):
    shape = GroupedShape(1, 256, 64, BFLOAT16, PACKINGS["awq"])
    check = functools.partial(QUANTIZED_MATMUL.disagreement, "xla", shape, jax.devices()[0], False)
    assert check() is None
    monkeypatch.setattr(xla, "multiply", lambda x, w, **_: xla.by_chunks(x, dataclasses.replace(w[1], zeros=None)))
    assert "differs from the reference" in check()


def real_arguments(packing, rows, matrix, dtype=BFLOAT16):
    array = jax.ShapeDtypeStruct
    return array((rows, matrix[0]), dtype), quantized_shapes(PACKINGS[packing], (4, *matrix), dtype), array((), "int32")


def calling(implementation):
    return lambda x, stack, layer: quantized_matmul(x, stack, layer=layer, implementation=implementation)


def packed_bytes(packing, matrix):
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(quantized_shapes(packing, matrix, BFLOAT16)))


@pytest.mark.parametrize(
    ("target", "packing", "rows", "matrix"),
    [
        ("v5e", "awq", 1, QWEN3[0]),
        *(redundant(tpu, name, 2048, QWEN3[3]) for tpu in ("v5e", "v6e") for name in COMMON | RARE),
    ],
)
def test_the_tpus_kernel_is_lowered_at_real_shapes_and_takes_the_whole_stack(target, packing, rows, matrix):
    args = real_arguments(packing, rows, matrix)
    (call,) = re.findall(r"@tpu_custom_call.*", lower_for_tpu(target, calling("pallas_tpu"), *args))
    assert "tensor<{}x{}x{}x".format(*args[1].codes.shape) in call


@pytest.mark.parametrize("backend", ["pallas_tpu", "pallas_gpu"])
@pytest.mark.parametrize("packing", ["int4", "awq", "fp8 by block"])
def test_a_decode_reads_each_packed_byte_once(backend, packing):
    for matrix, rows in itertools.product(QWEN3, (1, 32)):
        shape = GroupedShape(1, *matrix, BFLOAT16, PACKINGS[packing])
        copies = QUANTIZED_MATMUL.backend(backend).copies(rows, shape, device=jax.devices("cpu")[0])
        assert traffic.count(copies, cache_bytes=0).stored == packed_bytes(shape.packing, matrix)


def test_a_decode_fills_an_h100_in_one_wave_and_the_start_up_check_meets_every_height():
    from mirjax_kernels.mosaic_gpu import H100

    choose_grid = QUANTIZED_MATMUL.backend("pallas_gpu").choose_grid
    for matrix in QWEN3:
        shape = GroupedShape(1, *matrix, BFLOAT16, PACKINGS["int4"])
        for rows in 1, 8, 32:
            grid = choose_grid(shape, rows, H100)
            assert 0.95 * H100.cores <= grid.splits * grid.columns <= 3 * H100.cores, (matrix, rows)
        heights = [{choose_grid(shape, n, H100).sizes.heights for n in rows} for rows in (CHECKED_ROWS, range(1, 300))]
        assert heights[0] == heights[1]


@pytest.mark.parametrize(
    ("packing", "inputs"),
    [("int4", 3328), redundant("int8 by 16 with zeros", 1920), redundant("int4 by channel with zeros", 1024)],
)
def test_splits_of_the_inputs_take_their_own_windows_of_scales_with_no_race(monkeypatch, packing, inputs):
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("it watches the interpreter")
    from mirjax_kernels import mosaic_gpu as hardware

    kernel, watchful = QUANTIZED_MATMUL.backend("pallas_gpu"), hardware.interpreter()
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(cores=1))
    monkeypatch.setattr(
        hardware, "interpreter", lambda: dataclasses.replace(watchful, detect_races=True, on_race="raise")
    )
    x, weight = case_of(packing, 3, (inputs, 128))
    grid = kernel.choose_grid(matmul_shape(weight), len(x), hardware.INTERPRETED)
    assert grid.splits > 1 and (weight.packing.group is None or grid.sizes.steps % grid.sizes.window)
    assert_close(jax.jit(functools.partial(kernel.multiply, layer=None, interpret=True))(x, weight), x, weight)


def compile_all(target, backend, builds, stacked=True):
    """Each build's temporaries, as a share of the matrix in 16 bits."""
    shares, dtype = [], jnp.dtype("float16" if target == "t4" else "bfloat16")
    for packing, rows, matrix in builds:
        x, weight, layer = real_arguments(packing, rows, matrix, dtype)
        if not stacked:
            weight, layer = jax.eval_shape(lambda stack: stack[0], weight), None
        compiled = compile_for(target, calling(backend), x, weight, layer)
        products = 4 * rows * matrix[1]
        shares.append((memory_of(compiled)["temporary"] - products) / (2 * matrix[0] * matrix[1]))
    return shares


@pytest.mark.offline_compile
@pytest.mark.redundant
@pytest.mark.parametrize("target", ["h100", "a100", "l4", "b200"])
def test_no_build_of_the_gpus_kernel_spills_registers_or_copies_a_weight(target):
    if jax.__version_info__ < ((0, 11, 2) if target == "h100" else (0, 12, 1)):
        pytest.skip(f"this jax is too old for {target}")
    builds = [(name, rows, QWEN3[3]) for name in ("int4", "awq", "fp8 by block") for rows in (1, 32, 64, 2048)]
    builds += [(name, 2048, QWEN3[3]) for name in ("fp8", "int8 by 16 with zeros", "int4 by channel with zeros")]
    shares, spills = in_compiler_process(target, compile_all, "pallas_gpu", builds)
    assert len(spills) >= len(builds) and not any(spills), (builds, spills)
    # The packed matrix would be a quarter.
    assert max(shares) < 1 / 8, (builds, shares)


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", ["t4", redundant("a100"), redundant("l4")])
def test_xla_writes_out_no_weight_in_a_decode_on_a_gpu(target):
    """From Ampere on, XLA may copy a layer out of a stack, so there the layers are unrolled, as by default."""
    builds = [("int4", 16, QWEN3[2]), ("awq", 8, QWEN3[3]), ("fp8 by block", 1, QWEN3[1]), ("fp8", 8, QWEN3[1])]
    shares, _ = in_compiler_process(target, compile_all, "xla", builds, target == "t4")
    assert max(shares) < 1 / 8, shares
