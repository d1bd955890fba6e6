"""What only the GPU's form of `xla` attention has: its runs of blocks, its switches, and its build for a T4."""

import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import AttentionShape, RaggedBatch, dense_reference, paged_attention, sink_attention
from mirjax_kernels.attention import xla, xla_gpu
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import Sight, pages_dtype, pages_shape
from mirjax_kernels.attention.xla_blocks import Keys
from support.targets import compile_for, in_compiler_process, memory_of

pytestmark = pytest.mark.slow
SMALL = AttentionShape(4, 2, 8, 16, jnp.dtype("float32"), requests=8, max_pages=320)
LLAMA_8B = AttentionShape(32, 8, 128, 64, jnp.dtype("float16"), requests=256, max_pages=2048)
AS_ON_A_GPU = {"implementation": "xla", "interpret": True}
T4 = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4")


@pytest.mark.parametrize("sight", [pytest.param({}, marks=pytest.mark.redundant), {"window": 2100, "keep_tokens": 600}])
def test_contexts_of_many_blocks_equal_dense_attention(sight):
    # With four lanes, the first decode has whole runs and a rest, and the others' rests cross from trip to trip.
    spans = [(1, 5000), (600, 1500), (1, 1500), (1, 1), (2, 3000), (1, 1025), (0, 0), (1, 2048)]
    case = random_case(SMALL, spans, gap=1, **sight)
    if sight:
        sight = sight | {"kept_q": -case[0], "sinks": np.float32([1, 8, -np.inf, 4])}
    out, _ = sink_attention(*jax.device_put(case), **sight, **AS_ON_A_GPU)
    np.testing.assert_allclose(out, dense_reference(*case, **sight)[0], rtol=0, atol=2e-5, equal_nan=False)


def test_a_decode_has_the_same_bits_whatever_shares_its_batch():
    spans = [(1, context) for context in (1100, 5000, 1, 1500, 3500, 600, 2048, 4700)]
    q, k, v, pages, batch = random_case(SMALL, spans)
    sizes = {"max_query_len": 1}

    def run(live):
        some = dataclasses.replace(batch, query_lens=np.int32(live))
        out, _ = paged_attention(q, k, v, jnp.array(pages), some, **sizes, **AS_ON_A_GPU)
        return np.asarray(out), xla.branches(q, pages, some, Sight(), **sizes, device=T4)[xla_gpu.DECODE_SCOPE]

    together, branch = run(np.ones(8))
    taken = {branch}
    for live in [*np.eye(8, dtype=bool), *(np.random.default_rng(0).random((8, 8)) < 0.6)]:
        out, branch = run(live)
        np.testing.assert_array_equal(out[live], together[live])
        taken.add(branch)
    assert len(taken) >= 3


@functools.partial(jax.jit, static_argnums=(1, 2))
def lanes_and_blocks(keys, tokens, tilings):
    """For each pass, the blocks that its loop has room for, and its branch."""
    passes = xla_gpu.plan(keys, tokens, LLAMA_8B.page_size, *tilings).items()
    return {scope: (jnp.array(work.lengths)[work.branch] * work.tiling.tiles, work.branch) for scope, work in passes}


@pytest.mark.parametrize(
    ("spans", "window", "decode_blocks", "prefill_blocks"),
    [
        ([(1, 100_000)] + [(1, 200)] * 255, None, 512, 0),  # 451 are in view.
        ([(1, 131_072)] * 256, None, 256 * 256, 0),
        ([(2048, 2048)], None, 0, 40),
        ([(1, 1000)] * 32 + [(1024, 4096)], None, 64, 80),  # The chunk has 60.
        ([(1, 131_072)] * 256, 128, 256, 0),
    ],
)
def test_the_work_follows_the_keys_in_view(spans, window, decode_blocks, prefill_blocks):
    lens, contexts = np.int32(spans + [(0, 0)] * (256 - len(spans))).T
    batch = RaggedBatch(np.cumsum(lens) - lens, lens, contexts, np.zeros((256, LLAMA_8B.max_pages), np.int32))
    found = lanes_and_blocks(Keys(batch, Sight(window=window), None), 2048, tuple(xla._ACCELERATOR.values()))
    assert {scope: blocks for scope, (blocks, _) in found.items()} == {
        "attention_decode": decode_blocks,
        "attention_prefill": prefill_blocks,
    }
    q, _, _, pool, *_ = arguments(2048)
    told = xla.branches(q, pool, batch, Sight(window=window), max_query_len=2048, device=T4)
    assert told == {scope: branch for scope, (_, branch) in found.items()}


def arguments(tokens, kv_cache_dtype=None):
    array, shape = jax.ShapeDtypeStruct, LLAMA_8B
    q, kv = (array((tokens, heads, shape.head_dim), shape.dtype) for heads in (shape.heads, shape.kv_heads))
    stored = pages_dtype(shape.dtype, "xla", "gpu", kv_cache_dtype)
    pool = array(
        pages_shape(40_000 // stored.itemsize, shape.page_size, shape.kv_heads, shape.head_dim, kv_cache_dtype), stored
    )
    lens = array((shape.requests,), jnp.int32)
    batch = RaggedBatch(lens, lens, lens, array((shape.requests, shape.max_pages), jnp.int32), lens, lens)
    return q, kv, kv, pool, batch, array((shape.heads,), jnp.float32)


def compile_layers(target, tokens, max_query_len, layers, window, kv_cache_dtype=None):
    def step(q, k, v, pages, batch, sinks):
        for layer in range(layers):
            options = {"sinks": sinks, "window": window, "keep_tokens": 4, "kept_q": -q, "page_offset": 100 * layer}
            q, pages = sink_attention(
                q, k, v, pages, batch, **options, max_query_len=max_query_len, implementation="xla"
            )
        return q, pages

    compiled = compile_for(target, step, *arguments(tokens, kv_cache_dtype), donate_argnums=3)
    lines = compiled.as_text().splitlines()
    return memory_of(compiled) | {
        "switches": [re.search(r"attention_(decode|prefill)", line)[1] for line in lines if " conditional(" in line],
        "unknown loops": sum(" while(" in line and "known_trip_count" not in line for line in lines),
    }


@pytest.mark.offline_compile
@pytest.mark.parametrize(
    ("tokens", "max_query_len", "layers", "window"),
    [
        (2048, 2048, 1, 128),
        pytest.param(2048, 2048, 2, None, marks=pytest.mark.redundant),
        pytest.param(256, 1, 2, None, marks=pytest.mark.redundant),
    ],
)
def test_on_a_t4_a_pass_is_one_switch_over_loops_of_known_length(tokens, max_query_len, layers, window):
    found, _ = in_compiler_process("t4", compile_layers, tokens, max_query_len, layers, window)
    assert found["switches"] == (["decode"] if max_query_len == 1 else ["decode", "prefill"]) * layers
    assert found["unknown loops"] == 0
    assert found["aliased"] > 5 * 10**9 and found["temporary"] < 200 << 20


@pytest.mark.offline_compile
@pytest.mark.redundant
@pytest.mark.parametrize(("tokens", "max_query_len", "kv_cache_dtype"), [(256, 1, "fp8"), (512, 512, "int8")])
def test_on_a_t4_an_8_bit_pool_is_updated_in_place_and_widened_a_block_at_a_time(tokens, max_query_len, kv_cache_dtype):
    found, _ = in_compiler_process("t4", compile_layers, tokens, max_query_len, 1, 128, kv_cache_dtype)
    assert found["unknown loops"] == 0
    assert found["aliased"] > 5 * 10**9 and found["temporary"] < 200 << 20
