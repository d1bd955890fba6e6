"""What only the grouped matmul's Mosaic GPU back end has: its tiles, unpacking, copies and build for each GPU."""

import dataclasses
import functools
import itertools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels import traffic
from mirjax_kernels.grouped import pallas_gpu, selection
from mirjax_kernels.grouped.cases import random_case
from mirjax_kernels.grouped.pallas_gpu_registers import deal
from mirjax_kernels.grouped.pallas_gpu_tiles import STRIP, choose_sizes
from mirjax_kernels.grouped.reference import dequantize, grouped_reference
from mirjax_kernels.grouped.weights import ExpertWeights, GroupedShape
from mirjax_kernels.quantized.cases import quantized_shapes, random_quantized
from mirjax_kernels.quantized.weight import INT8, MXFP4, Packing, Quantized
from support.marks import redundant
from support.packings import PACKINGS
from support.targets import GPUS, compile_for, in_compiler_process, memory_of

pytestmark = pytest.mark.slow
BFLOAT16, FLOAT16 = jnp.dtype("bfloat16"), jnp.dtype("float16")
FORMATS = "float", "int8", "mxfp4"
QWEN3_UP = GroupedShape(128, 2048, 1536, BFLOAT16)
QWEN3_DOWN = GroupedShape(128, 768, 2048, BFLOAT16)
GPT_OSS_UP = GroupedShape(32, 2880, 5760, BFLOAT16, MXFP4)
GPT_OSS_DOWN = GroupedShape(32, 2880, 2880, BFLOAT16, MXFP4)
# Each with the experts that a token chooses.
MODELS = {
    "qwen3 up": (QWEN3_UP, 8),
    "qwen3 down": (QWEN3_DOWN, 8),
    "qwen3 int8": (dataclasses.replace(QWEN3_UP, packing=INT8), 8),
    "qwen3 int8 float16 in four shards": (GroupedShape(128, 192, 2048, FLOAT16, INT8), 8),
    "qwen3 fp8": (dataclasses.replace(QWEN3_UP, packing=PACKINGS["fp8 by block"]), 8),
    "qwen3 awq": (dataclasses.replace(QWEN3_DOWN, packing=PACKINGS["awq"]), 8),
    "qwen3 int4 float16": (GroupedShape(128, 2048, 1536, FLOAT16, PACKINGS["int4"]), 8),
    "qwen3-next": (GroupedShape(512, 2048, 1024, BFLOAT16), 10),
    "gpt-oss up": (GPT_OSS_UP, 4),
    "gpt-oss down": (GPT_OSS_DOWN, 4),
    "gpt-oss float16": (dataclasses.replace(GPT_OSS_DOWN, dtype=FLOAT16), 4),
    "gpt-oss bfloat16": (dataclasses.replace(GPT_OSS_DOWN, packing=None), 4),
    "long mxfp4": (GroupedShape(32, 28672, 128, BFLOAT16, MXFP4), 4),
    **{f"tiny {format}": (GroupedShape(32, 64, 64, BFLOAT16, PACKINGS[format]), 4) for format in FORMATS},
}
# Every size of tile and every format, with the builds that have the fewest registers to spare.
TIGHTEST = [("gpt-oss down", 1), ("qwen3 int8", 256), ("qwen3 up", 2048), ("gpt-oss float16", 2048)]
EVERY_BUILD = list(itertools.product(MODELS, [1, 256, 2048]))
# The typical size of a group in a decode, a large decode and a prefill.
DECODE, LARGE_DECODE, PREFILL = 2, 20, 100

needs_interpreter = pytest.mark.skipif(bool(hardware.missing_interpreter()), reason="the interpreter needs jax 0.12")


def shapes_of(shape, *leading):
    matrices = *leading, shape.groups, shape.inputs, shape.outputs
    if shape.packing is None:
        return ExpertWeights(jax.ShapeDtypeStruct(matrices, shape.dtype))
    return ExpertWeights(quantized_shapes(shape.packing, matrices, shape.dtype))


def compile_all(target, builds):
    temporary = []
    for name, tokens in builds:
        shape, chosen = MODELS[name]
        rows, array = tokens * chosen, jax.ShapeDtypeStruct

        def multiply(x, weights, sizes, layer):
            return pallas_gpu.multiply(
                x, weights, sizes, layer=layer, typical_size=len(x) / len(sizes), interpret=False
            )

        x, sizes = array((rows, shape.inputs), shape.dtype), array((shape.groups,), jnp.int32)
        compiled = compile_for(target, multiply, x, shapes_of(shape, 12), sizes, array((), jnp.int32))
        temporary.append(memory_of(compiled)["temporary"])
    return temporary


@pytest.mark.offline_compile
@pytest.mark.parametrize(
    "builds", [TIGHTEST, pytest.param(EVERY_BUILD, marks=pytest.mark.redundant)], ids=["few", "all"]
)
# An L4 has the A100's instructions, and a B200 has the H100's copies and the A100's matmul.
@pytest.mark.parametrize(
    "target", ["h100", "a100", *(pytest.param(target, marks=pytest.mark.redundant) for target in ("l4", "b200"))]
)
def test_no_build_spills_registers_or_copies_a_weight(target, builds):
    if jax.__version_info__ < ((0, 11, 2) if target == "h100" else (0, 12, 1)):
        pytest.skip(f"this jax is too old for {target}")
    temporary, spills = in_compiler_process(target, compile_all, builds)
    assert len(spills) >= len(builds), "ptxas did not report on every kernel"
    assert not any(spills), (builds, spills)
    # One token's rows and products, padded to a tile. One real matrix is larger, and so is a layer's scales.
    assert max(temporary) < 2**19, (builds, temporary)


def run(case, typical_size, layer=None):
    """A new function is traced afresh, so it meets whatever the test has patched."""
    multiply = functools.partial(pallas_gpu.multiply, layer=layer, typical_size=typical_size, interpret=True)
    return np.asarray(jax.jit(multiply)(*case))


def check(shape, sizes, typical_size):
    case = random_case(shape, sizes, spare_rows=3)
    # Weights are unpacked exactly, and sums are float32.
    found, wanted = run(case, typical_size)[: sum(sizes)], grouped_reference(*case)[: sum(sizes)]
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5)
    return case


@needs_interpreter
@pytest.mark.parametrize(
    ("format", "dtype", "exponents"),
    [
        ("int8", BFLOAT16, None),
        ("int8", FLOAT16, None),
        ("mxfp4", BFLOAT16, range(-77, 50)),
        ("mxfp4", FLOAT16, range(-23, 14)),
    ],
    ids=["int8 bfloat16", "int8 float16", "mxfp4 bfloat16", "mxfp4 float16"],
)
def test_every_code_and_scale_is_unpacked_exactly(format, dtype, exponents):
    rng, outputs = np.random.default_rng(0), 128
    codes = rng.permutation(np.arange(64 * outputs).astype(np.uint8)).reshape(1, 64, outputs)
    if format == "int8":
        weights = ExpertWeights(Quantized(codes.view(np.int8), np.ones((1, 1, outputs), np.float32)))
    else:
        scales = np.resize(np.array(exponents) + 127, (1, 2, outputs)).astype(np.uint8)
        weights = ExpertWeights(Quantized(codes[:, :32], scales))
        assert len(np.unique(weights.kernel.codes)) == 256
    found = run((np.eye(64, dtype=dtype), weights, np.array([64], np.int32)), DECODE)
    np.testing.assert_array_equal(found, dequantize(weights, 0))


@needs_interpreter
@pytest.mark.parametrize("dtype", [BFLOAT16, pytest.param(FLOAT16, marks=pytest.mark.redundant)], ids=str)
@pytest.mark.parametrize(
    "packing",
    [Packing("fp8", 32), redundant(Packing("fp8")), Packing("int4", 32, True), redundant(Packing("int8", 32, True))],
    ids=str,
)
def test_every_fp8_code_and_zero_point_is_unpacked_exactly(packing, dtype):
    """The scales are powers of 2, so nothing may be rounded."""
    rng = np.random.default_rng(0)
    weight = random_quantized(rng, packing, (1, 64, 128), dtype)
    assert len(np.unique(weight.codes.view(np.uint8))) >= 254
    weight.scales[...] = 2.0 ** rng.integers(-12, 3, weight.scales.shape)
    found = run((np.eye(64, dtype=dtype), ExpertWeights(weight), np.array([64], np.int32)), DECODE)
    np.testing.assert_array_equal(found, dequantize(ExpertWeights(weight), 0))


def test_the_emulated_threads_hold_what_the_ptx_manual_says():
    rows, columns = (deal(index, plgpu.Layout.WGMMA).reshape(4, 8, 4, -1) for index in jnp.indices((128, 16)))
    warp, quad, lane, tall, wide, half, entry = np.indices((4, 8, 4, 2, 2, 2, 2))
    np.testing.assert_array_equal(rows.ravel(), (64 * tall + 16 * warp + 8 * half + quad).ravel())
    np.testing.assert_array_equal(columns.ravel(), (8 * wide + 2 * lane + entry).ravel())


def test_the_tiles_write_each_product_once_and_keep_their_copies_in_bounds():
    rng = np.random.default_rng(0)
    for trial in range(300):
        groups, typical_size = int(rng.integers(1, 40)), rng.choice([DECODE, LARGE_DECODE, PREFILL])
        sizes = rng.integers(0, rng.choice([2, 10, 40, 300]), groups) * (rng.random(groups) < rng.random())
        shape = GroupedShape(groups, 64, int(rng.choice([64, 128, 320])), BFLOAT16, INT8)
        grid = pallas_gpu._grid(shape, int(sizes.sum() + rng.choice([0, 1, 200])), typical_size, hardware.H100)
        tiles = grid.tile(np.arange(grid.blocks), np.cumsum(sizes).__getitem__)
        heights = np.array(grid.sizes.heights)[grid.height_index(tiles)]
        tops, lefts = grid.first_band(tiles, heights) * hardware.ROW_ALIGNMENT, grid.first_strip(tiles) * STRIP
        work, width = np.stack([*tiles, tops, heights, lefts], 1)[tiles.start < tiles.stop], grid.sizes.width
        group_of_rows, writes = np.arange(groups).repeat(sizes), np.zeros((sizes.sum(), shape.outputs), int)
        for group, start, stop, column, top, height, left in work:
            assert 0 <= top <= start < stop <= min(top + height, sizes.sum()) and top + height <= grid.rows, trial
            assert 0 <= left <= column * width < left + width <= shape.outputs, trial
            assert (group_of_rows[start:stop] == group).all(), trial
            writes[start:stop, column * width : left + width] += 1
        assert (writes == 1).all(), trial


@pytest.mark.parametrize("format", FORMATS)
def test_the_start_up_check_meets_every_height_of_every_tile(format):
    shape, met = dataclasses.replace(GPT_OSS_DOWN, packing=PACKINGS[format]), set()
    for sizes in selection._CHECKED_SIZES:
        few = dataclasses.replace(shape, groups=len(sizes))
        grid = pallas_gpu._grid(few, sum(sizes) + 3, sum(sizes) / len(sizes), hardware.H100)
        tiles = grid.tile(np.arange(grid.blocks), np.cumsum(sizes).__getitem__)
        met |= {(grid.sizes, index) for index in grid.height_index(tiles)[tiles.start < tiles.stop]}
    choices = {choose_sizes(shape, size, hardware.H100.shared_bytes) for size in np.geomspace(0.01, 10**4, 100)}
    assert met == {(sizes, index) for sizes in choices for index in range(len(sizes.heights))}


@pytest.mark.parametrize("target", ["h100", "a100", "l4", "b200"])
def test_a_ring_has_a_stage_to_fill_while_another_is_read(target):
    for (shape, _), typical_size in itertools.product(MODELS.values(), [DECODE, LARGE_DECODE, PREFILL]):
        sizes = choose_sizes(shape, typical_size, GPUS[target].most_shared_bytes)
        assert sizes.stages >= min(2, shape.inputs // sizes.depth), (shape, sizes)


@needs_interpreter
@pytest.mark.parametrize(
    ("shape", "sizes", "typical_size"),
    [
        (GroupedShape(3, 576, 64, BFLOAT16), (3, 0, 20), DECODE),
        (GroupedShape(3, 320, 192, FLOAT16, INT8), (5, 0, 140), PREFILL),
        # Its scales come in three windows, and a step is three chunks.
        (GroupedShape(2, 3264, 128, BFLOAT16, MXFP4), (0, 2), DECODE),
    ],
    ids=FORMATS,
)
def test_the_ring_goes_round_with_no_race_and_copies_counts_what_it_fetches(monkeypatch, shape, sizes, typical_size):
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    copy, fetched = gpu_callbacks.copy_gmem_to_smem, {2: 0, 3: 0}

    def watched_copy(*, src_transforms, **arguments):
        (source,) = src_transforms
        parts = [index if isinstance(index, pl.Slice) else pl.Slice(index, 1) for index in source.indices]
        assert all(0 <= part.start <= length - part.size for part, length in zip(parts, source.shape, strict=True))
        # Rows have two axes, and weights three.
        fetched[len(parts)] += math.prod(part.size for part in parts)
        return copy(src_transforms=src_transforms, **arguments)

    watchful = dataclasses.replace(hardware.interpreter(), detect_races=True, on_race="raise")
    monkeypatch.setattr(hardware, "interpreter", lambda: watchful)
    monkeypatch.setattr(gpu_callbacks, "copy_gmem_to_smem", watched_copy)
    tile = choose_sizes(shape, typical_size, hardware.H100.shared_bytes)
    assert shape.inputs // tile.depth > tile.stages
    x, weights, group_sizes = check(shape, sizes, typical_size)

    copies = list(pallas_gpu.copies(x, weights, group_sizes, typical_size=typical_size, device=jax.devices("cpu")[0]))
    # Scales come by plain loads: four bytes for each output, or one for each 16 bytes of codes.
    scales = {"float": 0, "int8": 4 * fetched[3] // shape.inputs, "mxfp4": fetched[3] // 16}[shape.format]
    assert (
        sum(copy.bytes for copy in copies if copy.stored) == fetched[3] * jax.tree.leaves(weights)[0].itemsize + scales
    )
    rows = sum(copy.bytes for copy in copies if copy.region is not None and not copy.stored)
    assert rows == 2 * fetched[2] + group_sizes.nbytes


@pytest.mark.parametrize("tokens", [1, 32, 256, 2048])
@pytest.mark.parametrize("name", ["qwen3 up", "qwen3 int8", "qwen3-next", "gpt-oss down", "gpt-oss bfloat16"])
def test_device_memory_gives_each_touched_expert_once_and_no_other(name, tokens):
    (shape, chosen), rng = MODELS[name], np.random.default_rng(0)
    sizes = rng.multinomial(tokens * chosen, rng.dirichlet(np.full(shape.groups, 2.0)))
    x, device = jax.ShapeDtypeStruct((tokens * chosen, shape.inputs), shape.dtype), jax.devices("cpu")[0]
    copies = pallas_gpu.copies(x, shapes_of(shape), sizes, typical_size=sizes.mean(), device=device)
    # A quarter of an H100's L2 is enough, since blocks that share an operand are neighbours.
    moved = traffic.count(copies, cache_bytes=12 << 20)
    per_output = {"float": 2 * shape.inputs, "int8": shape.inputs + 4, "mxfp4": shape.inputs * 17 // 32}[shape.format]
    assert moved.stored == np.count_nonzero(sizes) * per_output * shape.outputs
    needed = tokens * chosen * (2 * shape.inputs + 4 * shape.outputs)
    assert needed <= moved.activations <= needed + 0.03 * moved.stored


@needs_interpreter
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="Ampere needs jax 0.12.1")
@pytest.mark.parametrize(("format", "inputs"), [("float", 640), ("mxfp4", 1152)])
def test_on_ampere_the_operands_suit_mma_and_a_wait_covers_its_own_copies(monkeypatch, format, inputs):
    """The interpreter has neither `cp.async` nor `mma`. TMA and a dot do the work, and Ampere's waits are noted."""
    flying, left = [], []

    def note(event, *arguments):
        jax.debug.callback(event, *arguments, ordered=True)

    def all_land_but(latest):
        del flying[: max(0, len(flying) - latest)]

    class Recorded(hardware.Blackwell):
        def fetch(self, source, buffer, signals, index):
            note(lambda index: flying.append(int(index)), index)
            super().fetch(source, buffer, signals, index)

        def wait(self, signals, index, *arguments):
            hardware.Ampere().wait(signals, index, *arguments)
            note(lambda index: left.append((flying.count(int(index)), len(flying))), index)
            super().wait(signals, index)

    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", lambda latest: note(functools.partial(all_land_but, latest)))
    monkeypatch.setattr(plgpu, "mma", lambda total, a, b: total + jnp.dot(a, b, preferred_element_type=jnp.float32))
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(generation=Recorded()))
    shape = GroupedShape(2, inputs, 128, BFLOAT16, PACKINGS[format])
    check(shape, (0, 5), DECODE)
    jax.effects_barrier()
    own, others = zip(*left, strict=True)
    # The weights and rows of every other stage stay in flight.
    stages = choose_sizes(shape, DECODE, hardware.H100.shared_bytes).stages
    assert not any(own) and max(others) == 2 * (stages - 1) > 0 and not flying


@needs_interpreter
def test_no_buffer_is_left_for_mosaic_to_lay_out(monkeypatch):
    """It has swizzled the scales and then misread a slice of them, which the interpreter does not show."""
    given, allocate = [], plgpu.SMEM

    def watched(shape, dtype, transforms=()):
        given.append(transforms)
        return allocate(shape, dtype, transforms=transforms)

    monkeypatch.setattr(plgpu, "SMEM", watched)
    multiply = functools.partial(pallas_gpu.multiply, layer=None, typical_size=DECODE, interpret=False)
    jax.eval_shape(multiply, *random_case(GroupedShape(1, 64, 64, BFLOAT16, MXFP4), [1]))
    assert len(given) == 3 and all(given)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": jnp.dtype("float32")}, "needs bfloat16 or float16, but the dtype is float32"),
        ({"inputs": 1440}, "multiples of 64, but has 1440 and 2880"),
        ({"outputs": 96}, "multiples of 64, but has 2880 and 96"),
        ({"packing": Packing("int4", 96)}, "16 or 32 inputs, or for a multiple of 64, but has one for 96"),
    ],
)
def test_a_shape_that_is_not_supported_is_named(change, reason):
    assert reason in pallas_gpu.unsupported_shape(dataclasses.replace(GPT_OSS_DOWN, **change), interpret=False)


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "needs jax 0.11.2" in pallas_gpu.unsupported_shape(QWEN3_UP, interpret=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert pallas_gpu.unsupported_shape(QWEN3_UP, interpret=False) is None
    assert "needs jax 0.12" in pallas_gpu.unsupported_shape(QWEN3_UP, interpret=True)
    t4 = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
    assert "the device is Tesla T4" in pallas_gpu.unsupported_device(t4)
