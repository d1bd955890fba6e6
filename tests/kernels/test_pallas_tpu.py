"""What the shared suite cannot show of the TPU kernel: that it compiles, runs in place and has no races."""

import dataclasses
import functools
import itertools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental.pallas import tpu as pltpu

from mirjax_kernels import AttentionShape, RaggedBatch, dense_reference
from mirjax_kernels.attention import pallas_tpu, tuning
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import Sight, pages_dtype, pages_shape
from mirjax_kernels.attention.pallas_tpu_kernel import STRIP, Tiles
from mirjax_kernels.attention.pallas_tpu_tasks import LANES, Walk, covering, plan_tasks
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_size_of
from support.devices import GEMMA4_LAYERS
from support.layers import run_layers
from support.targets import compile_for, in_compiler_process, lower_for_tpu, memory_of

pytestmark = pytest.mark.slow
LLAMA_8B = AttentionShape(32, 8, 128, 128, jnp.dtype("bfloat16"), requests=128, max_pages=1024)
like_llama = functools.partial(dataclasses.replace, LLAMA_8B)
FLOAT32 = jnp.dtype("float32")
GPT_OSS_20B = like_llama(heads=64, head_dim=64)
GEMMA_4B, GEMMA_27B = like_llama(heads=8, kv_heads=4, head_dim=256), like_llama(kv_heads=16)
TINY = AttentionShape(4, 2, 64, 32, FLOAT32, requests=8, max_pages=10)
POOL_BYTES = 12 << 30
LAYERS = 2
steps_of_layers = functools.partial(run_layers, layers=LAYERS, implementation="pallas_tpu")

# A shape, the tokens of a step, the most that one request has, and the options of `sink_attention`.
PROGRAMS = {
    "llama-8b decode": (LLAMA_8B, 128, 1, {}),
    "llama-8b mixed": (LLAMA_8B, 2048, 2048, {}),
    "llama-3b one token": (like_llama(heads=24), 1, 1, {}),
    "llama-3b mixed": (like_llama(heads=24), 512, 512, {}),
    "smollm2 mixed": (like_llama(heads=9, kv_heads=3, head_dim=64, page_size=16), 256, 256, {}),
    "smollm2 float32": (like_llama(heads=9, kv_heads=3, head_dim=64, dtype=FLOAT32, max_pages=4), 8, 8, {}),
    "head size 256": (like_llama(heads=8, kv_heads=4, head_dim=256, page_size=256), 512, 512, {}),
    "largest tables": (like_llama(heads=7, kv_heads=1, max_pages=1792), 100, 100, {}),
    "gpt-oss-20b window": (GPT_OSS_20B, 1024, 1024, {"sinks": True, "window": 128, "first_keys": True}),
    "gpt-oss-20b full": (GPT_OSS_20B, 128, 1, {"sinks": True, "first_writes": True}),
    "gemma-3-4b": (GEMMA_4B, 512, 512, {"window": 1024}),
    "gemma-3-27b": (GEMMA_27B, 512, 512, {"window": 1024, "first_keys": True, "first_writes": True}),
    "llama-8b sliding": (LLAMA_8B, 1024, 1024, {"window": 8188, "keep_tokens": 4, "kept_q": True}),
    "gemma-2-9b": (like_llama(heads=16, head_dim=256), 512, 512, {"window": 4096, "soft_cap": 50.0}),
    "head size 512 float32": (like_llama(kv_heads=2, head_dim=512, page_size=256, dtype=FLOAT32), 512, 512, {}),
    "head size 512 read-only": (like_llama(heads=8, kv_heads=1, head_dim=512), 512, 512, {"read_only": True}),
}
PROGRAMS |= {
    f"gemma-4 {heads} on {kv_heads} of {head_dim}": (
        like_llama(heads=heads, kv_heads=kv_heads, head_dim=head_dim),
        512,
        512,
        {"window": window, "first_writes": True},
    )
    for heads, kv_heads, head_dim, window in GEMMA4_LAYERS
}
PROGRAMS |= {
    f"{name} {kind}": (dataclasses.replace(PROGRAMS[name][0], kv_cache_dtype=kind), *PROGRAMS[name][1:])
    for kind, names in {
        "int8": ["llama-8b mixed", "gpt-oss-20b full", "head size 256", "head size 512 read-only"],
        "fp8": ["llama-8b sliding", "gpt-oss-20b window", "gemma-2-9b", "head size 512 float32"],
    }.items()
    for name in names
}
# The others put the same head sizes and vector code through the v5e's compiler.
ONLY_V6E = {"llama-8b decode", "llama-8b mixed", "gpt-oss-20b full", "gemma-3-4b", "gemma-3-27b"}


def program(shape, tokens, max_query_len, options):
    """The function and its arguments' shapes."""

    def floats(*dims):
        return jax.ShapeDtypeStruct(dims, shape.dtype)

    def ints(*dims):
        return jax.ShapeDtypeStruct(dims, np.int32)

    _, *page = pages_shape(1, shape.page_size, shape.kv_heads, shape.head_dim, shape.kv_cache_dtype)
    stored = pages_dtype(shape.dtype, "pallas_tpu", "tpu", shape.kv_cache_dtype)
    pages = jax.ShapeDtypeStruct((POOL_BYTES // (int(np.prod(page)) * stored.itemsize), *page), stored)
    q, k = (floats(tokens, heads, shape.head_dim) for heads in (shape.heads, shape.kv_heads))
    firsts = {name: ints(shape.requests) for name in ("first_keys", "first_writes") if name in options}
    batch = RaggedBatch(*[ints(shape.requests)] * 3, ints(shape.requests, shape.max_pages), **firsts)
    arrays = {name: array for name, array in [("sinks", floats(shape.heads)), ("kept_q", q)] if name in options}
    static = {name: options[name] for name in options.keys() - firsts - arrays.keys()}
    if static.pop("read_only", False):
        k = None
    function = functools.partial(steps_of_layers, max_query_len=max_query_len, **static)
    return function, q, k, k, pages, batch, ints(), arrays


def compile_program(target, *description):
    function, *arguments = program(*description)
    compiled, pages = compile_for(target, function, *arguments, donate_argnums=3), arguments[3]
    kernels = compiled.as_text().count('custom_call_target="tpu_custom_call"')
    return memory_of(compiled) | {"pool": pages.size * pages.dtype.itemsize, "kernels": kernels}


def compile_programs(target):
    names = [name for name in PROGRAMS if target == "v6e" or name not in ONLY_V6E]
    return {name: compile_program(target, *PROGRAMS[name]) for name in names}


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", ["v6e", "v5e"])
def test_real_shapes_compile_and_update_the_pool_in_place(target):
    results, _ = in_compiler_process(target, compile_programs)
    assert results.keys() >= PROGRAMS.keys() - ONLY_V6E
    for name, result in results.items():
        _, _, max_query_len, _ = PROGRAMS[name]
        assert result["aliased"] >= result["pool"], name
        assert result["temporary"] < 64 << 20, name
        assert result["kernels"] == (1 if max_query_len == 1 else 2), name


# Each has both the decode and the prefill kernel: one plain, and one with sinks.
ALWAYS_LOWERED = "llama-8b mixed", "gpt-oss-20b window"


@pytest.mark.parametrize("target", ["v6e", "v5e"])
@pytest.mark.parametrize(
    "name", [name if name in ALWAYS_LOWERED else pytest.param(name, marks=pytest.mark.redundant) for name in PROGRAMS]
)
def test_real_shapes_are_lowered_to_mosaic(name, target):
    text = lower_for_tpu(target, *program(*PROGRAMS[name]), donate_argnums=3)
    wanted = ["paged_attention_decode"] + ["paged_attention_prefill"] * (PROGRAMS[name][2] > 1)
    assert sorted(re.findall(r'tpu_custom_call.*kernel_name = "(\w+)"', text)) == wanted


@pytest.fixture
def race_detectors(monkeypatch):
    """The interpreter's race detector for each kernel that has run. It keeps only the last one itself."""
    detectors, make = [], interpret_pallas_call.RaceDetectionState

    def make_and_keep(*args, **kwargs):
        detectors.append(make(*args, **kwargs))
        return detectors[-1]

    monkeypatch.setattr(interpret_pallas_call, "RaceDetectionState", make_and_keep)
    return detectors


@pytest.fixture
def fetched_pages(monkeypatch):
    """The page of each copy that the interpreter has started out of the pool, and how many it has started into it."""

    class Pages(list):
        strips_written = 0

    pages, start = Pages(), interpret_pallas_call.dma_start
    vmem = interpret_pallas_call.TPU_MEMORY_SPACE_IDXS[pltpu.VMEM]

    def note_and_start(token, device, core, space, source, transforms, *args, **kwargs):
        if int(space) != vmem:
            pages.append(int(transforms[0].indices[0]))
        else:
            pages.strips_written += 1
        return start(token, device, core, space, source, transforms, *args, **kwargs)

    monkeypatch.setattr(interpret_pallas_call, "dma_start", note_and_start)
    return pages


def pages_in_view(batch, page_size, tile_tokens, window=None, keep_tokens=0, **_):
    """For each request's tokens in each tile, the pages of the kept keys that they see, and those of the others."""
    for row, (start, count, context) in enumerate(zip(*dataclasses.astuple(batch)[:3], strict=True)):
        keys, tokens = np.arange(context), np.arange(count)
        tiles, positions = (start + tokens) // tile_tokens, context - count + tokens[:, None]
        kept, first = keys < keep_tokens, 0 if batch.first_keys is None else batch.first_keys[row]
        sees = (keys <= positions) & (kept | ((keys > positions - (window or context)) & (keys >= first)))
        for tile in set(tiles):
            for part in kept, ~kept:
                yield from set(batch.block_tables[row, keys[sees[tiles == tile].any(0) & part] // page_size])


@pytest.fixture(params=["eager", "on_wait"])
def check_copies(request, monkeypatch, race_detectors, fetched_pages):
    """Runs a case in small tiles, under the race detector, with copies that end at once or as late as they may."""
    monkeypatch.setattr(pallas_tpu, "DECODE_TILES", Tiles(tokens=1, keys=128, kv_heads=2))
    monkeypatch.setattr(pallas_tpu, "PREFILL_TILES", Tiles(tokens=16, keys=128, kv_heads=1))

    def check(q, k, v, pages, batch, **options):
        expected, written = dense_reference(q, k, v, pages, batch, **options)
        # Entries out of view all name one page, as the last does. The interpreter raises on a read out of bounds.
        batch.block_tables[batch.block_tables == batch.block_tables[-1, -1]] = len(pages)
        attend = functools.partial(pallas_tpu.attend, scale=64**-0.5, max_query_len=40, interpret=False)
        params = pltpu.InterpretParams(detect_races=True, dma_execution_mode=request.param)
        with pltpu.force_tpu_interpret_mode(params):
            out, pages = jax.jit(attend)(q, k, v, pages, batch, Sight(**options), page_offset=np.int32(0))
        np.testing.assert_allclose(out, expected, rtol=0, atol=2e-5, equal_nan=False)
        np.testing.assert_array_equal(pages, written)
        # An 8-bit page takes one copy for its scales and one for its codes.
        fetched = fetched_pages[:: 2 if kv_cache_dtype_of(pages) else 1]
        assert [detector.races_found for detector in race_detectors] == [False, False]
        assert sorted(fetched) == sorted(pages_in_view(batch, page_size_of(pages), tile_tokens=16, **options))
        listed = list(pallas_tpu.copies(q, pages, batch, Sight(**options), max_query_len=40, device=jax.devices()[0]))
        assert [copy.region[1] for copy in listed if copy.stored and copy.region] == fetched
        assert sum(copy.stored and copy.region is None for copy in listed) == fetched_pages.strips_written

    return check


def test_copies_neither_race_nor_leave_their_context(check_copies):
    # Tiles that reread the block before, a chunk across two blocks, a shared tile, and odd and even blocks.
    spans = [(1, 129), (40, 43), (0, 9), (20, 263), (3, 130), (1, 300), (1, 128)]
    check_copies(*random_case(TINY, spans, gap=1))


@pytest.mark.redundant
def test_copies_of_codes_and_of_scales_do_not_race(check_copies):
    # Tiles that reread the scales that the last one wrote, a chunk across two pages, and kept keys that are written.
    shape, sight = dataclasses.replace(TINY, page_size=128, kv_cache_dtype="int8"), {"window": 200, "keep_tokens": 4}
    spans = [(1, 129), (40, 43), (0, 9), (20, 263), (3, 130), (1, 500)]
    check_copies(*random_case(shape, spans, gap=1, first_writes=[0, 0, 0, 250], **sight), **sight)


def test_copies_neither_race_nor_touch_a_page_out_of_view(check_copies):
    spans, first_keys, first_writes = zip(
        ((20, 22), 0, 0),  # The kept keys and the window are written in one strip.
        ((14, 590), 0, 580),  # A block needs no mask, and the writes begin inside a strip.
        ((8, 495), 0, 0),  # The first token sees all of the second block, but the last does not.
        ((5, 500), 490, 0),
        ((1, 460), 0, 0),
        ((1, 3), 0, 0),
        ((1, 400), 384, 400),
        strict=True,
    )
    shape, sight = dataclasses.replace(TINY, max_pages=20), {"window": 300, "keep_tokens": 4}
    q, *rest = random_case(shape, spans, gap=1, first_keys=first_keys, first_writes=first_writes, **sight)
    check_copies(q, *rest, sinks=np.float32([0, 5, 2, 3]), kept_q=-q, **sight)


@pytest.mark.parametrize(("first_write", "strips"), [(0, [1, 2]), (32, [2]), (40, [2]), (41, []), (500, [])])
def test_a_read_only_strip_is_not_even_written_back_unchanged(first_write, strips):
    batch = RaggedBatch(*np.array([[0], [20], [41]]), None, first_writes=np.array([first_write]))
    tasks, _ = plan_tasks(batch, Sight(), tokens=20, tile_tokens=32)
    walk = Walk(jax.tree.map(lambda field: field[0], tasks), keep_tokens=0, block_keys=128, page_size=32)
    written = walk.written_in(walk.block(0))
    assert list(range(*covering(written.start, written.stop, STRIP))) == strips


@pytest.mark.parametrize(
    ("shape", "window", "keep_tokens", "slots"),
    [(GPT_OSS_20B, 128, 0, 256), (GEMMA_4B, 1024, 0, 1152), (LLAMA_8B, 4092, 4, 5120)],
)
def test_the_work_of_a_decode_follows_the_window_and_not_the_context(shape, window, keep_tokens, slots):
    contexts = np.arange(2 * window, 1 << 17, 997)
    batch = RaggedBatch(np.arange(len(contexts)), np.ones_like(contexts), contexts, None)
    keys = pallas_tpu.tiles_for(shape, 1, window).keys

    def most_blocks():
        tasks, _ = plan_tasks(batch, Sight(window=window, keep_tokens=keep_tokens), len(contexts), tile_tokens=1)
        return Walk(tasks, keep_tokens, keys, shape.page_size).length().max()

    assert jax.jit(most_blocks)() * keys == slots


@pytest.mark.parametrize("phase", tuning.PHASES)
def test_tiles_come_from_the_table_and_are_then_fitted_to_the_batch(phase):
    longest, tiles = (1, Tiles(1, 1024, 8)) if phase == "decode" else (2048, Tiles(256, 512, 1))
    key = tuning.Key.of(tuning.target().device_kind, "pallas_tpu", LLAMA_8B, phase)
    assert pallas_tpu.tiles_for(LLAMA_8B, longest) != tiles
    with tuning.using(tuning.Table().updated({key: tiles._asdict()})):
        assert pallas_tpu.tiles_for(LLAMA_8B, longest) == tiles
        assert pallas_tpu.tiles_for(like_llama(max_pages=2), min(longest, 5)) == (min(longest, STRIP), 256, 8)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window"), GEMMA4_LAYERS)
def test_gemma_4s_tiles_fit_in_vector_memory_at_every_page_size(heads, kv_heads, head_dim, window):
    for page_size, longest in itertools.product(pallas_tpu.PAGE_SIZES, (1, 5, 2048)):
        shape = like_llama(heads=heads, kv_heads=kv_heads, head_dim=head_dim, page_size=page_size, sink_attention=True)
        assert pallas_tpu.unsupported_shape(shape, interpret=False) is None
        assert pallas_tpu._vmem_bytes(shape, pallas_tpu.tiles_for(shape, longest, window)) <= pallas_tpu.VMEM_BYTES


def test_every_candidate_keeps_the_rules_of_tiles():
    for (shape, *_), phase in itertools.product(PROGRAMS.values(), tuning.PHASES):
        offered = pallas_tpu.candidates(shape, phase)
        assert offered
        assert offered == pallas_tpu.candidates(dataclasses.replace(shape, requests=1, max_pages=1), phase)
        for tokens, keys, kv_heads in [pallas_tpu.default_tiles(shape, phase), *offered]:
            assert tokens == 1 if phase == "decode" else (tokens >= STRIP and tokens.bit_count() == 1)
            assert keys % shape.page_size == keys % LANES == shape.kv_heads % kv_heads == 0


@pytest.mark.redundant
def test_the_interpreter_carries_the_pool_through_loops():
    q, k, v, pages, batch = random_case(TINY, [(1, 40), (5, 7)])
    pool = np.concatenate([pages] * LAYERS)
    out, written = jax.jit(functools.partial(steps_of_layers, interpret=True))(q, k, v, pool, batch, 2, {})
    for layer in [*range(LAYERS)] * 2:
        q, pool = dense_reference(q, k, v, pool, batch, page_offset=layer * len(pages))
    np.testing.assert_allclose(out, q, rtol=0, atol=2e-5, equal_nan=False)
    np.testing.assert_array_equal(written, pool)


def test_a_request_has_a_task_in_each_tile_that_it_touches():
    starts, lens, contexts = np.array([[3, 23, 23, 64], [20, 0, 9, 2], [20, 77, 109, 5]])
    tasks, count = plan_tasks(RaggedBatch(starts, lens, contexts, None), Sight(), tokens=80, tile_tokens=16)
    assert count == 4
    assert np.stack(jax.tree.leaves(tasks), axis=1)[:5].tolist() == [
        # request, tile, origin, start, stop
        [0, 0, -3, 0, 13],
        [0, 1, 13, 13, 20],
        [2, 1, 93, 100, 109],
        [3, 4, 3, 3, 5],
        [0, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": jnp.dtype("float16")}, "float32 or bfloat16, not float16"),
        ({"head_dim": 80}, "head size 80"),
        ({"page_size": 8}, "page size 8"),
        ({"page_size": 48}, "page size 48"),
        ({"page_size": 64, "kv_cache_dtype": "int8"}, "8-bit KV cache needs a page size of 128 or 256, not 64"),
        ({"max_pages": 8192}, "KiB of scalar memory, but there are 960; raise the page size"),
        ({"heads": 64, "kv_heads": 64, "head_dim": 256, "page_size": 256}, "MiB of vector memory"),
    ],
)
def test_an_unsupported_shape_is_given_its_reason(change, reason):
    assert reason in pallas_tpu.unsupported_shape(like_llama(**change), interpret=False)


def test_a_table_fits_exactly_if_its_shape_is_supported():
    for max_pages, fits in (1792, True), (1793, False):
        assert pallas_tpu.table_fits(128, max_pages) == fits
        assert (pallas_tpu.unsupported_shape(like_llama(max_pages=max_pages), interpret=False) is None) == fits


@pytest.mark.parametrize(
    ("platform", "kind", "supported"),
    [("tpu", "TPU v5 lite", True), ("tpu", "TPU7x", True), ("tpu", "TPU v4", False), ("cpu", "cpu", False)],
)
def test_only_a_tpu_from_v5_on_is_supported(platform, kind, supported):
    reason = pallas_tpu.unsupported_device(types.SimpleNamespace(platform=platform, device_kind=kind))
    assert reason is None if supported else kind in reason
