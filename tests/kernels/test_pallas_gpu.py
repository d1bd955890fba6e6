"""What only the Mosaic GPU back end has: its limits, its ring of buffers, its splits, and its build for each GPU."""

import dataclasses
import functools
import itertools
import json
import math
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from mirjax_kernels import AttentionShape, RaggedBatch, dense_reference, sink_attention
from mirjax_kernels import mosaic_gpu as hardware
from mirjax_kernels.attention import pallas_gpu, selection, tuning
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import Sight, pages_dtype, pages_shape
from mirjax_kernels.attention.pallas_gpu_plan import plan_tasks
from mirjax_kernels.attention.pallas_gpu_sizes import TileSizes, default_sizes
from support.devices import GEMMA4_LAYERS, needs_interpreter, options_for
from support.layers import run_layers
from support.marks import redundant
from support.targets import GPUS, compile_for, in_compiler_process, memory_of

pytestmark = pytest.mark.slow
BFLOAT16 = jnp.dtype("bfloat16")
LLAMA_8B = AttentionShape(32, 8, 128, page_size=64, dtype=BFLOAT16, requests=256, max_pages=2048)
SMOLLM2 = dataclasses.replace(LLAMA_8B, heads=9, kv_heads=3, head_dim=64)
QWEN2_7B = dataclasses.replace(LLAMA_8B, heads=28, kv_heads=4)
GEMMA3_4B = dataclasses.replace(LLAMA_8B, heads=8, kv_heads=4, head_dim=256)
GEMMA3_27B = dataclasses.replace(LLAMA_8B, kv_heads=16)
GEMMA2_9B = dataclasses.replace(LLAMA_8B, heads=16, head_dim=256)
WIDE = dataclasses.replace(LLAMA_8B, heads=8, kv_heads=1, head_dim=512)
GPT_OSS_20B = dataclasses.replace(LLAMA_8B, heads=64, head_dim=64)
SMALL = AttentionShape(4, 2, 64, page_size=16, dtype=BFLOAT16, requests=3, max_pages=40)
LAYERS = 32
POOL_BYTES = 55 * 10**9
EVERY_OPTION = {"window": 8188, "keep_tokens": 4, "arrays": ("kept_q", "sinks", "firsts")}


class Build(NamedTuple):
    """A step to compile. `arrays` names the options that are arrays, and "firsts" is both of the batch's."""

    shape: AttentionShape
    tokens: int
    max_query_len: int
    window: int | None = None
    keep_tokens: int = 0
    arrays: tuple[str, ...] = ()
    soft_cap: float | None = None
    read_only: bool = False


COMPILED = {
    "llama one decode": Build(LLAMA_8B, 1, 1),
    "llama decode": Build(LLAMA_8B, 256, 1),
    "llama mixed": Build(LLAMA_8B, 2048, 2048),
    "llama float16": Build(dataclasses.replace(LLAMA_8B, dtype=jnp.dtype("float16")), 512, 512),
    "llama small pages": Build(dataclasses.replace(LLAMA_8B, page_size=16), 512, 512),
    "qwen2 large pages": Build(dataclasses.replace(QWEN2_7B, page_size=256), 512, 512),
    "smollm2 decode": Build(SMOLLM2, 8, 1),
    "smollm2 mixed": Build(SMOLLM2, 512, 512),
    "gemma decode": Build(GEMMA3_4B, 64, 1),
    "gemma mixed": Build(GEMMA3_4B, 512, 512),
    "gpt-oss decode": Build(GPT_OSS_20B, 256, 1, window=128, arrays=("sinks",)),
    "gpt-oss mixed": Build(GPT_OSS_20B, 2048, 2048, window=128, arrays=("sinks", "firsts")),
    "gemma window": Build(GEMMA3_4B, 512, 512, window=1024, arrays=("firsts",)),
    "large gemma window": Build(GEMMA3_27B, 512, 512, window=1024, arrays=("firsts",)),
    "llama sliding decode": Build(LLAMA_8B, 256, 1, window=8188, keep_tokens=4, arrays=("kept_q",)),
    # Prefill at head size 128 has the fewest registers to spare, so it gets every option.
    "llama sliding": Build(LLAMA_8B, 2048, 2048, **EVERY_OPTION),
    "qwen2 one sliding decode": Build(dataclasses.replace(QWEN2_7B, page_size=16), 1, 1, **EVERY_OPTION),
    "gemma sliding": Build(dataclasses.replace(GEMMA3_4B, page_size=16), 512, 512, **EVERY_OPTION),
    "gemma 2 decode": Build(GEMMA2_9B, 64, 1, soft_cap=50.0),
    "gemma 2 window": Build(GEMMA2_9B, 512, 512, window=4096, arrays=("firsts",), soft_cap=50.0),
    "large gemma 2 mixed": Build(GEMMA3_27B, 512, 512, arrays=("firsts",), soft_cap=50.0),
    "large gemma 2 window": Build(GEMMA3_27B, 512, 512, window=4096, arrays=("firsts",), soft_cap=50.0),
    "wide small pages": Build(dataclasses.replace(WIDE, page_size=16), 512, 512, arrays=("firsts",)),
    "wide sliding": Build(dataclasses.replace(WIDE, heads=32, kv_heads=2), 512, 512, **EVERY_OPTION),
    "wide read-only decode": Build(WIDE, 64, 1, read_only=True),
    "read-only window": Build(dataclasses.replace(WIDE, head_dim=256), 512, 512, window=512, read_only=True),
}
COMPILED |= {
    f"gemma 4 {heads} on {kv_heads} of {head_dim} {step}": Build(
        dataclasses.replace(LLAMA_8B, heads=heads, kv_heads=kv_heads, head_dim=head_dim), *sizes, window, 0, ("firsts",)
    )
    for heads, kv_heads, head_dim, window in GEMMA4_LAYERS
    for step, sizes in {"decode": (256, 1), "mixed": (2048, 2048)}.items()
}
IN_8_BITS = {
    "int8": ["llama decode", "llama small pages", "smollm2 mixed", "gpt-oss decode", "gemma sliding", "gemma 2 decode"],
    "fp8": ["llama float16", "llama sliding", "qwen2 large pages", "smollm2 decode", "gpt-oss mixed", "gemma mixed"],
}
IN_8_BITS["int8"] += ["qwen2 one sliding decode", "wide read-only decode"]
IN_8_BITS["fp8"] += ["large gemma 2 window", "wide small pages"]
QUANTISED = {
    f"{name} {kind}": COMPILED[name]._replace(shape=dataclasses.replace(COMPILED[name].shape, kv_cache_dtype=kind))
    for kind, names in IN_8_BITS.items()
    for name in names
}
# The builds with the fewest registers to spare, and a split one. Whole engines put others through the H100's compiler.
TIGHTEST = {
    "h100": ["qwen2 one sliding decode", "llama sliding", "llama small pages", "wide small pages"],
    "a100": ["llama mixed"],
    "l4": ["gemma sliding", "smollm2 decode"],
    "b200": ["llama mixed"],
}


def compile_all(target, names):
    array = jax.ShapeDtypeStruct
    memory = {}
    for name in names:
        shape, tokens, max_query_len, window, keep_tokens, given, soft_cap, read_only = (COMPILED | QUANTISED)[name]
        page = pages_shape(1, shape.page_size, shape.kv_heads, shape.head_dim, shape.kv_cache_dtype)
        stored = pages_dtype(shape.dtype, "pallas_gpu", "gpu", shape.kv_cache_dtype)
        pool = array((POOL_BYTES // (stored.itemsize * math.prod(page)), *page[1:]), stored)
        q, kv = (array((tokens, n, shape.head_dim), shape.dtype) for n in (shape.heads, shape.kv_heads))
        kv = None if read_only else kv
        lens = array((shape.requests,), jnp.int32)
        firsts = (lens, lens) if "firsts" in given else ()
        batch = RaggedBatch(lens, lens, lens, array((shape.requests, shape.max_pages), jnp.int32), *firsts)
        arrays = {"sinks": array((shape.heads,), jnp.float32), "kept_q": q}
        arrays = {option: value for option, value in arrays.items() if option in given}
        options = {"max_query_len": max_query_len, "window": window, "keep_tokens": keep_tokens, "soft_cap": soft_cap}
        step = functools.partial(run_layers, layers=LAYERS, implementation="pallas_gpu", **options)
        compiled = compile_for(target, step, q, kv, kv, pool, batch, array((), jnp.int32), arrays, donate_argnums=3)
        memory[name] = memory_of(compiled) | {"pool": stored.itemsize * pool.size, "queries": 2 * q.size}
    return memory


@pytest.mark.offline_compile
@pytest.mark.parametrize("tightest", [True, pytest.param(False, marks=pytest.mark.redundant)], ids=["tightest", "rest"])
@pytest.mark.parametrize("target", [redundant(name) if name in ("l4", "b200") else name for name in TIGHTEST])
def test_no_kernel_spills_registers_or_copies_a_pool_that_is_carried_through_loops(target, tightest):
    if target != "h100" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("`mma` needs jax 0.12.1")
    names = [name for name in COMPILED if (name in TIGHTEST[target]) == tightest]
    check_builds(target, names)


@pytest.mark.offline_compile
@pytest.mark.parametrize(
    ("target", "names"),
    [("h100", ["llama small pages int8"]), *(redundant(target, list(QUANTISED)) for target in TIGHTEST)],
    ids=["one", *TIGHTEST],
)
def test_no_kernel_for_8_bit_pages_spills_registers_or_copies_the_pool(target, names):
    if jax.__version_info__ < (0, 12, 1):
        pytest.skip("8-bit pages need jax 0.12.1")
    check_builds(target, [name for name in names if not (target == "l4" and name.startswith("wide"))])


def check_builds(target, names):
    memories, spills = in_compiler_process(target, compile_all, names)
    assert len(spills) >= len(names), "ptxas did not report on every kernel"
    assert not any(spills), (names, spills)
    for name, memory in memories.items():
        assert memory["aliased"] >= memory["pool"], name
        # The splits' parts and their merge follow the size of the GPU, and not that of the batch.
        assert memory["temporary"] <= 8 * memory["queries"] + (16 << 20), name


def check(shape, spans, *, max_query_len=None, first_keys=None, sinks=None, **sight):
    """Returns the batch. The kept keys meet the queries negated."""
    case = random_case(shape, spans, gap=1, first_keys=first_keys, **sight)
    sight |= {"sinks": sinks, "kept_q": -case[0]}
    options = options_for("pallas_gpu", shape)
    out, _ = sink_attention(*jax.device_put(case), max_query_len=max_query_len, **sight, **options)
    np.testing.assert_allclose(np.asarray(out, np.float32), dense_reference(*case, **sight)[0], rtol=0, atol=2e-2)
    return case[-1]


@pytest.mark.parametrize(
    "page_size", [pytest.param(32, marks=pytest.mark.redundant), 48, pytest.param(256, marks=pytest.mark.redundant)]
)
def test_a_step_may_cover_several_pages_or_part_of_one(page_size):
    check(dataclasses.replace(SMALL, page_size=page_size), [(1, 600), (40, 290), (3, 49)])


@pytest.mark.parametrize("head_dim", [128, pytest.param(256, marks=pytest.mark.redundant)])
def test_decodes_go_round_the_ring_more_than_once(head_dim):
    check(dataclasses.replace(SMALL, head_dim=head_dim), [(1, 450), (1, 3), (1, 192)], max_query_len=1)


@pytest.mark.redundant
def test_a_group_may_be_larger_than_a_tile():
    check(dataclasses.replace(SMALL, heads=130, kv_heads=1), [(1, 70), (2, 65)], max_query_len=2)


@pytest.mark.redundant
def test_the_kernel_runs_in_a_scan_inside_a_while_loop():
    q, k, v, layer, batch = random_case(SMALL, [(1, 70), (5, 20)], gap=1)
    pages = np.concatenate([layer, -layer])
    step = functools.partial(run_layers, layers=2, **options_for("pallas_gpu", SMALL))
    out, written = jax.jit(step, donate_argnums=3)(q, k, v, jnp.array(pages), batch, 2, {})
    for page_offset in [0, len(layer)] * 2:
        q, pages = dense_reference(q, k, v, pages, batch, page_offset=page_offset)
    np.testing.assert_allclose(np.asarray(out, np.float32), q, rtol=0, atol=2e-2)
    np.testing.assert_array_equal(np.asarray(written, np.float32), pages.astype(np.float32))


@pytest.mark.parametrize(
    "sight",
    # Later steps reuse buffers that were cleared, and some lie inside a tile's view but not inside every row's.
    # The last request ends among the kept keys, so its result is stored right after its queries change.
    [pytest.param({}, marks=pytest.mark.redundant), {"window": 200, "keep_tokens": 70, "sinks": np.float32([1, 3, 5])}],
    ids=["plain", "sink"],
)
def test_the_interpreter_finds_no_race_between_copies_and_stores(monkeypatch, sight):
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter detects races")
    watchful = dataclasses.replace(hardware.interpreter(), detect_races=True, on_race="raise")
    monkeypatch.setattr(hardware, "interpreter", lambda: watchful)
    # No other test has this shape, so it is traced afresh.
    check(dataclasses.replace(SMALL, heads=3, kv_heads=1), [(1, 300), (50, 329), (3, 3)], **sight)


@pytest.mark.redundant
@pytest.mark.parametrize(("kv_cache_dtype", "head_dim", "cores"), [("int8", 128, 4), ("fp8", 512, 8)])
def test_8_bit_pages_are_widened_with_no_race_in_any_split(monkeypatch, splits, kv_cache_dtype, head_dim, cores):
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter detects races")
    watchful = dataclasses.replace(hardware.interpreter(), detect_races=True, on_race="raise")
    monkeypatch.setattr(hardware, "interpreter", lambda: watchful)
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(cores=cores))
    shape = dataclasses.replace(
        SMALL,
        heads=3,
        kv_heads=1,
        head_dim=head_dim,
        page_size=32,
        requests=2,
        max_pages=30,
        kv_cache_dtype=kv_cache_dtype,
    )
    sight = {"window": 700, "keep_tokens": 40}
    batch = check(shape, [(3, 900), (1, 20)], max_query_len=3, sinks=np.float32([1, 3, 5]), **sight)
    assert splits[0] > 1

    # Both caches have the same steps here, so the traffic differs by the bytes of a key alone.
    def stored_bytes(shape):
        q, pool, _ = arguments_for(shape, [(6, 6)])
        device = gpu("NVIDIA", "9.0", core_count=cores)
        listed = pallas_gpu.copies(q, pool, batch, Sight(**sight), max_query_len=3, device=device)
        return sum(copy.bytes for copy in listed if copy.stored)

    width = head_dim + min(head_dim, 256)
    in_floats = stored_bytes(dataclasses.replace(shape, kv_cache_dtype=None))
    assert stored_bytes(shape) * 2 * width == in_floats * (width + 8)


def splits_of(tasks):
    """How many tasks each tile has, in the order of the packed rows."""
    steps = tasks.stop_step - (0 if tasks.first_step is None else tasks.first_step)
    return np.unique(tasks.tile.first_band[steps > 0], return_counts=True)[1].tolist()


@pytest.fixture
def splits(monkeypatch):
    """Gives the interpreter cores to fill, and lists the splits of each tile that a kernel runs."""
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(cores=4))
    attend, found = pallas_gpu.attend_tiles, []

    def watched(q, pages, tables, page_offset, tasks, *arguments, **options):
        jax.debug.callback(lambda tasks: found.extend(splits_of(jax.tree.map(np.asarray, tasks))), tasks)
        return attend(q, pages, tables, page_offset, tasks, *arguments, **options)

    monkeypatch.setattr(pallas_gpu, "attend_tiles", watched)
    return found


def test_keys_that_are_split_over_blocks_give_the_same_answer(splits):
    # No other test has this shape, so it is traced afresh.
    shape = dataclasses.replace(SMALL, heads=3, kv_heads=1, requests=4, max_pages=60)
    # The last split of the third request has one key, which only its last query sees.
    check(shape, [(1, 3), (0, 9), (3, 257), (1, 600)], max_query_len=3)
    assert splits == [1, 2, 4]


def test_a_mixed_step_splits_its_decodes_and_chunks(splits, monkeypatch):
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(cores=10))
    shape = dataclasses.replace(SMALL, heads=14, kv_heads=2, max_pages=41)
    # A token's seven rows lie in both of the chunk's tiles.
    check(shape, [(20, 270), (2, 9), (1, 400)])
    assert splits == [2, 2, 1, 3]


def test_splits_count_a_sink_once_and_may_part_among_the_kept_keys(splits):
    shape = dataclasses.replace(SMALL, heads=5, kv_heads=1, head_dim=128, requests=2)
    sight = {"window": 260, "keep_tokens": 130, "sinks": np.float32([1, 3, 5, 7, -np.inf]), "first_keys": [0, 590]}
    # The kept keys take three steps. The first split ends among them, and the second has keys of both kinds.
    check(shape, [(3, 257), (2, 600)], max_query_len=3, **sight)
    assert splits == [3, 2]


@pytest.mark.redundant
@pytest.mark.parametrize("stages", [1, 3])
def test_the_blocks_that_share_a_wide_head_neither_race_nor_differ_in_their_splits(splits, monkeypatch, stages):
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter detects races")
    watchful = dataclasses.replace(hardware.interpreter(), detect_races=True, on_race="raise")
    monkeypatch.setattr(hardware, "interpreter", lambda: watchful)
    # Ada's shared memory holds one buffer.
    room = TileSizes(64, 32, stages).shared_bytes(512) + 1
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(cores=16, shared_bytes=room))
    # No other test has these shapes, so each is traced afresh.
    shape = dataclasses.replace(SMALL, heads=8, kv_heads=2, head_dim=512, requests=2, max_pages=30 + stages)
    sight = {"window": 400, "keep_tokens": 40, "sinks": np.arange(8, dtype=np.float32)}
    check(shape, [(3, 470), (1, 20)], max_query_len=3, **sight)
    assert splits == [3, 1]


def test_a_request_of_nan_reaches_no_other_through_the_merge(splits):
    shape = dataclasses.replace(SMALL, heads=3, kv_heads=1, requests=4, max_pages=60)
    q, k, v, pages, batch = random_case(shape, [(1, 3), (0, 9), (3, 257), (1, 600)], gap=1)
    expected, _ = dense_reference(q, k, v, pages, batch, kept_q=-q)
    pages[batch.block_tables[2]] = np.nan
    options = options_for("pallas_gpu", shape) | {"max_query_len": 3, "sinks": None, "kept_q": -q}
    out = np.asarray(sink_attention(*jax.device_put((q, k, v, pages, batch)), **options)[0], np.float32)
    spoilt = batch.query_starts[2] + np.arange(3)
    assert np.isnan(out[spoilt]).all()
    np.testing.assert_allclose(np.delete(out, spoilt, 0), np.delete(expected, spoilt, 0), rtol=0, atol=2e-2)


def arguments_for(shape, spans):
    """The shapes of the queries and the pool, and a batch with no gaps."""
    lens, contexts = np.int32(spans).T
    q = jax.ShapeDtypeStruct((int(lens.sum()), shape.heads, shape.head_dim), shape.dtype)
    pool = jax.ShapeDtypeStruct(
        pages_shape(8, shape.page_size, shape.kv_heads, shape.head_dim, shape.kv_cache_dtype),
        pages_dtype(shape.dtype, "pallas_gpu", "gpu", shape.kv_cache_dtype),
    )
    return q, pool, RaggedBatch(np.cumsum(lens) - lens, lens, contexts, np.zeros((len(spans), shape.max_pages), int))


def plan_on_an_h100(shape, spans):
    q, pool, batch = arguments_for(shape, spans)
    layout = pallas_gpu.layout_for(hardware.H100, q, pool, batch, Sight(), max(spans)[0])
    return layout, jax.device_get(jax.jit(plan_tasks, static_argnums=2)(batch, Sight(), layout).tasks)


@pytest.mark.parametrize(
    "spans",
    [
        [(1, 200)] * 100 + [(1, 100_000)] + [(1, 200)] * 155,
        [(1, int(context)) for context in np.geomspace(1, 120_000, 256)],
        [(1, 200)] * 30 + [(512, 512), (1, 100_000)],
        [(1, 200)] * 30 + [(100, 100_000), (3, 60_000)],
    ],
    ids=[
        "one long decode",
        "decodes of every length",
        "a long decode beside a prompt",
        "short chunks of long contexts",
    ],
)
def test_no_task_has_twice_an_even_share_of_the_steps_and_the_longest_start_first(spans):
    layout, tasks = plan_on_an_h100(LLAMA_8B, spans)
    steps, used = tasks.stop_step - tasks.first_step, tasks.stop_step > 0
    assert layout.parts == 2 * 132 // 8
    assert steps.max() < 2 * steps.sum() / layout.parts
    assert (np.diff(steps) <= 0).all()
    parts = tasks.part[used & (tasks.part >= 0)]
    assert sorted(parts) == list(range(len(parts))) and len(parts) <= layout.parts
    # A tile's tasks take each of its steps once.
    for band in set(tasks.tile.first_band[used]):
        chosen = used & (tasks.tile.first_band == band)
        last = -(-tasks.tile.key_end[chosen][0] // layout.sizes.keys)
        assert [*sorted(tasks.first_step[chosen]), last] == [0, *sorted(tasks.stop_step[chosen])]


def test_an_even_batch_that_fills_the_gpu_is_not_split():
    assert splits_of(plan_on_an_h100(LLAMA_8B, [(1, 4096)] * 17)[1]) == [1] * 17


def test_a_stored_table_says_how_far_to_split_and_its_prefill_tiles_still_split(tmp_path):
    stored = {
        "decode": {"blocks": 1, "keys": 64, "rows": 64, "stages": 3},
        "prefill": {"blocks": 0, "keys": 64, "rows": 64, "stages": 2},
    }
    keys = {phase: tuning.Key.of(tuning.target().device_kind, "pallas_gpu", LLAMA_8B, phase) for phase in stored}
    entries = [keys[phase]._asdict() | {"tiles": tiles} for phase, tiles in stored.items()]
    (tmp_path / "tiles.json").write_text(json.dumps({"format": "mirjax tiles", "version": 1, "entries": entries}))
    with tuning.using(tuning.load(tmp_path / "tiles.json")):
        for phase, queries, wanted in ("decode", 1, [16]), ("prefill", 32, [8, 8]):
            layout, tasks = plan_on_an_h100(LLAMA_8B, [(queries, 32_000)])
            assert (layout.sizes._asdict(), splits_of(tasks)) == (stored[phase], wanted)


@pytest.mark.parametrize(
    "shape",
    [
        dataclasses.replace(GPT_OSS_20B, sink_attention=True),
        pytest.param(LLAMA_8B, marks=pytest.mark.redundant),
        pytest.param(dataclasses.replace(GEMMA3_4B, kv_heads=1), marks=pytest.mark.redundant),
        pytest.param(WIDE, marks=pytest.mark.redundant),
    ],
    ids=["gpt-oss", "llama", "one K/V head", "head size 512"],
)
def test_the_start_up_check_has_uneven_splits_and_whole_tiles_that_go_round_the_ring(shape):
    for trial in selection.trials(shape, interpret=False)[:2]:
        counts, longest_whole = set(), 0
        # Narrow heads are quick to draw, and only the batch counts here.
        for *_, batch, sight in selection.cases(dataclasses.replace(shape, head_dim=1), trial):
            q, pages, _ = arguments_for(shape, [(batch.query_starts.max() + 1, 0)])
            layout = pallas_gpu.layout_for(hardware.H100, q, pages, batch, sight, int(batch.query_lens.max()))
            tasks = jax.device_get(jax.jit(plan_tasks, static_argnums=2)(batch, sight, layout).tasks)
            counts |= set(splits_of(tasks))
            longest_whole = max(longest_whole, tasks.stop_step[tasks.part < 0].max())
        assert 1 in counts and len(counts) >= 3 and longest_whole > layout.sizes.stages


@pytest.mark.parametrize(("head_dim", "cores"), [(128, 2), redundant(512, 8)])
def test_on_ampere_a_wait_covers_its_own_copies_and_leaves_the_later_ones_in_flight(
    monkeypatch, splits, head_dim, cores
):
    """The interpreter has no `cp.async`, so Hopper's instructions do the work while Ampere's waits are recorded."""
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter shows its copies")
    flying, left = [], []

    def note(event, *arguments):
        jax.debug.callback(event, *arguments, ordered=True)

    def all_land_but(latest):
        del flying[: max(0, len(flying) - latest)]

    class Recorded(hardware.Hopper):
        def fetch(self, source, buffer, signals, index):
            note(lambda index: flying.append((signals.shape, int(index))), index)
            super().fetch(source, buffer, signals, index)

        def wait(self, signals, index, *arguments, **options):
            hardware.Ampere().wait(signals, index, *arguments, **options)
            note(lambda index: left.append((flying.count((signals.shape, int(index))), len(flying))), index)
            super().wait(signals, index)

    monkeypatch.setattr(plgpu, "wait_gmem_to_smem", lambda latest: note(functools.partial(all_land_but, latest)))
    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(generation=Recorded(), cores=cores))
    # No other test has this shape, so it is traced afresh.
    shape = dataclasses.replace(SMALL, heads=1, kv_heads=1, head_dim=head_dim, requests=2)
    check(shape, [(1, 500), (1, 3)], max_query_len=1, window=400, keep_tokens=4)
    jax.effects_barrier()
    own, others = zip(*left, strict=True)
    # Two buffers fill while the third is read. Each takes four pages, or the keys and the values of two.
    assert splits == [3, 1] and not any(own) and 8 in others and not flying


def test_only_pages_in_view_are_fetched_however_long_the_context(monkeypatch):
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter shows its copies")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    copy, fetched = gpu_callbacks.copy_gmem_to_smem, []

    def watched_copy(*, src_transforms, **arguments):
        # With one K/V head, a page is one index on the first axis. Queries are a slice of it.
        if not isinstance(page := src_transforms[0].indices[0], pl.Slice):
            fetched.append(int(page))
        return copy(src_transforms=src_transforms, **arguments)

    monkeypatch.setattr(gpu_callbacks, "copy_gmem_to_smem", watched_copy)
    # No other test has this shape, so it is traced afresh.
    shape = dataclasses.replace(SMALL, heads=2, kv_heads=1, requests=5, max_pages=260)
    spans = [(1, 250), (1, 4090), (30, 600), (2, 500), (2, 10)]
    batch = check(shape, spans, window=40, keep_tokens=20, first_keys=[0, 0, 0, 496, 0])

    entries = [[0, 1, 13, 14, 15], [0, 1, 253, 254, 255], [0, 1, 33, 34, 35, 36, 37], [0, 1, 31], [0]]
    in_view = [set(table[seen]) for table, seen in zip(batch.block_tables, entries, strict=True)]
    assert set(fetched) == set.union(*in_view)
    # A step copies four pages, and the kept keys take one step.
    assert [sum(page in pages for page in fetched) / 4 for pages in in_view] == [2, 2, 3, 2, 1]


@pytest.mark.parametrize(("head_dim", "cores"), [(128, 4), redundant(512, 16)])
def test_copies_lists_the_bytes_that_the_kernel_moves(monkeypatch, splits, head_dim, cores):
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter shows its copies")
    pieces, bands = [], []

    def note(into, count):
        jax.debug.callback(lambda: into.append(count), ordered=True)

    class Counted(hardware.Hopper):
        def fetch(self, source, buffer, signals, index):
            note(pieces if buffer.shape[0] == SMALL.page_size else bands, 2 * math.prod(buffer.shape))
            super().fetch(source, buffer, signals, index)

    monkeypatch.setattr(hardware, "INTERPRETED", hardware.H100._replace(generation=Counted(), cores=cores))
    # No other test has this shape, so it is traced afresh.
    shape = dataclasses.replace(SMALL, heads=6, kv_heads=2, head_dim=head_dim, requests=2)
    sight = {"window": 260, "keep_tokens": 260}
    batch = check(shape, [(3, 600), (2, 20)], max_query_len=3, **sight)
    jax.effects_barrier()
    q, pool, _ = arguments_for(shape, [(4, 4), (3, 3)])
    device = gpu("NVIDIA", "9.0", core_count=cores)
    listed = list(pallas_gpu.copies(q, pool, batch, Sight(kept_q=q, **sight), max_query_len=3, device=device))
    assert splits == [3, 1]
    assert [copy.bytes for copy in listed if copy.stored] == pieces
    assert sum(copy.bytes for copy in listed if copy.region and copy.region[0] in ("q", "kept_q")) == sum(bands)
    # For each K/V head: three parts of two bands with their masses, and one band.
    assert sum(copy.bytes for copy in listed if copy.region is None) == 2 * (7 * 8 * head_dim * 2 + 3 * 64 * 4)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": jnp.dtype("float32")}, "needs bfloat16 or float16, but the dtype is float32"),
        ({"head_dim": 80}, "needs a head size of 64, 128, 256 or 512, but the model's is 80"),
        ({"page_size": 24}, "a multiple of 16, such as 64, but it is 24"),
    ],
)
def test_a_shape_that_is_not_supported_is_named(change, reason):
    assert reason in pallas_gpu.unsupported_shape(dataclasses.replace(LLAMA_8B, **change), interpret=False)


def test_only_the_interpreter_needs_a_new_jax(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert pallas_gpu.unsupported_shape(LLAMA_8B, interpret=False) is None
    assert "needs jax 0.12" in pallas_gpu.unsupported_shape(LLAMA_8B, interpret=True)


def test_8_bit_pages_need_a_new_jax_and_room_to_widen_a_step(monkeypatch):
    shape = dataclasses.replace(WIDE, kv_cache_dtype="fp8")
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert "8-bit KV cache it needs jax 0.12.1" in pallas_gpu.unsupported_shape(shape, interpret=False)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    assert pallas_gpu.unsupported_shape(shape, interpret=False) is None
    l4 = gpu("L4", "8.9", core_count=58, shared_memory_per_block_optin=GPUS["l4"].most_shared_bytes)
    monkeypatch.setattr(hardware, "get_default_device", lambda: l4)
    assert "too little shared memory" in pallas_gpu.unsupported_shape(shape, interpret=False)


def gpu(kind, capability, **facts):
    return types.SimpleNamespace(platform="gpu", device_kind=kind, compute_capability=capability, **facts)


@pytest.mark.parametrize("capability", ["8.0", "8.9", "9.0", "10.0", "10.3", "12.0"])
def test_hopper_is_supported_and_on_a_new_jax_ampere_ada_and_blackwell_are(monkeypatch, capability):
    device = gpu("NVIDIA", capability)
    monkeypatch.setattr(jax, "__version_info__", (0, 12, 1))
    assert pallas_gpu.unsupported_device(device) is None
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    reason = pallas_gpu.unsupported_device(device)
    assert reason is None if capability == "9.0" else "needs jax 0.12.1" in reason


@pytest.mark.parametrize(
    ("target", "capability"), [("h100", "9.0"), ("a100", "8.0"), ("l4", "8.9"), ("b200", "10.0"), ("l4", "12.0")]
)
def test_every_tile_size_fits_in_the_shared_memory_of_its_gpu(monkeypatch, target, capability):
    kind, cores, limit = target, GPUS[target].cores, GPUS[target].most_shared_bytes
    device = gpu(kind, capability, core_count=cores, shared_memory_per_block_optin=limit)
    monkeypatch.setattr(hardware, "get_default_device", lambda: device)
    for shape, phase in itertools.product([SMOLLM2, LLAMA_8B, GEMMA3_4B, WIDE], tuning.PHASES):
        offered = pallas_gpu.candidates(shape, phase)
        assert offered[0] == default_sizes(hardware.target_gpu(), shape.head_dim, phase)
        # The queries, and each buffer's K and up to 256 columns of V, in 16 bits.
        width = shape.head_dim + min(shape.head_dim, 256)
        assert all(2 * (shape.head_dim * each.rows + width * each.stages * each.keys) < limit for each in offered)


@pytest.mark.parametrize(
    "device",
    [
        gpu("Tesla T4", "7.5"),
        gpu("NVIDIA Thor", "11.0"),
        gpu("AMD Instinct MI300X", "gfx942"),
        types.SimpleNamespace(platform="cpu", device_kind="cpu"),
    ],
    ids=lambda device: device.device_kind,
)
def test_any_other_device_is_named(device):
    reason = pallas_gpu.unsupported_device(device)
    assert "needs an NVIDIA GPU of compute capability 8.x, 9.x, 10.x or 12.x" in reason
    assert f"the device is {device.device_kind}" in reason
