"""The C++ attention's own ways: blocks that several requests share, and its rounding to 8 bits."""

import dataclasses

import jax
import numpy as np
import pytest

from mirjax_kernels import KV_CACHE_DTYPES, RaggedBatch, dense_reference, pages_shape
from mirjax_kernels.attention import native
from mirjax_kernels.attention.cases import random_case, stored_pages
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.native import library
from support.devices import TOLERANCE, shape_for
from support.marks import redundant

pytestmark = pytest.mark.usefixtures("on_cpus")
# Each request's queries, its context, and the earlier request whose first so many tokens it shares. It is a tree,
# with a prompt among the decodes, contexts that end inside a shared page, and a stranger between relatives.
FAMILY = [
    *[(1, 300, None, 0), (1, 290, 0, 256), (1, 77, None, 0), (1, 301, 0, 200), (1, 400, 3, 288), (30, 230, 0, 160)],
    *[(1, 100, 0, 100), (1, 101, 0, 101), (1, 100, 0, 100), *[(1, 270 + n, 0, 256) for n in range(9)]],
]


def attend(q, k, v, pages, batch, **sight):
    """With no `jit`, so that it takes whichever build is patched in."""
    options = {"page_offset": 0, "scale": q.shape[2] ** -0.5, "max_query_len": len(q), "interpret": False}
    return jax.device_get(native.attend(*jax.device_put((q, k, v, pages, batch)), Sight(**sight), **options))


def family(page_size, heads, kv_heads, dim, kv_cache_dtype):
    """Queries, pages that already hold every key, and their batch."""
    rng, width = np.random.default_rng(0), -(-400 // page_size)
    tables = rng.permutation(len(FAMILY) * width).reshape(-1, width).astype(np.int32)
    for table, (_, context, parent, shared) in zip(tables, FAMILY, strict=True):
        if parent is not None:
            count = -(-shared // page_size) if shared == context else shared // page_size
            table[:count] = tables[parent, :count]
    lens, contexts = np.int32([row[:2] for row in FAMILY]).T
    pages = rng.standard_normal(pages_shape(tables.size, page_size, kv_heads, dim), np.float32)
    q = 2 * rng.standard_normal((lens.sum(), heads, dim), np.float32)
    return q, stored_pages(pages, kv_cache_dtype), RaggedBatch(np.cumsum(lens) - lens, lens, contexts, tables)


def check_sharing(page_size, heads, kv_heads, dim, kv_cache_dtype, sight):
    q, pages, batch = family(page_size, heads, kv_heads, dim, kv_cache_dtype)
    together, _ = attend(q, None, None, pages, batch, **sight)
    expected, _ = dense_reference(q, None, None, pages, batch, **sight)
    np.testing.assert_allclose(together, expected, rtol=0, atol=TOLERANCE["float32"], equal_nan=False)
    for row, (start, length) in enumerate(zip(batch.query_starts, batch.query_lens, strict=True)):
        only = dataclasses.replace(batch, query_lens=np.where(np.arange(len(FAMILY)) == row, length, 0))
        alone, _ = attend(q, None, None, pages, only, **sight)
        np.testing.assert_array_equal(alone[start : start + length], together[start : start + length])


@pytest.mark.parametrize(
    ("page_size", "heads", "kv_heads", "dim", "kv_cache_dtype", "sight"),
    [
        (16, 9, 3, 64, None, {}),
        redundant(5, 2, 2, 72, "int8", {"soft_cap": 3.0}),
        redundant(128, 7, 1, 128, "fp8", {"window": 150, "keep_tokens": 70}),
    ],
)
def test_requests_that_share_pages_are_right_and_have_the_bits_that_each_has_alone(
    page_size, heads, kv_heads, dim, kv_cache_dtype, sight
):
    check_sharing(page_size, heads, kv_heads, dim, kv_cache_dtype, sight)


def test_nan_in_a_shared_page_reaches_only_the_requests_whose_context_holds_it():
    q, pages, batch = family(16, 9, 3, 64, None)
    clean, _ = attend(q, None, None, pages, batch)
    page = batch.block_tables[0, 100 // 16]
    pages[page, :, 100 % 16] = np.nan
    out, _ = attend(q, None, None, pages, batch)
    sees = np.repeat((batch.block_tables == page).any(1) & (batch.context_lens > 100), batch.query_lens)
    assert np.isnan(out[sees]).all() and (~sees).sum() == 3
    np.testing.assert_array_equal(out[~sees], clean[~sees])


def check_rounding(kv_cache_dtype, dim):
    """Every finite float16 up to the largest code is rounded at a scale of 1, so every tie is. Then come extremes."""
    largest = {"int8": 127, "fp8": 448}[kv_cache_dtype]
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    halves = halves[np.abs(halves) <= largest]
    k = np.resize(halves, (len(halves) // (dim - 1) + 1, 1, dim - 1))
    k = np.concatenate([k, np.full((len(k), 1, 1), largest, np.float32)], axis=-1)
    rng = np.random.default_rng(0)
    v = np.float32(rng.standard_normal(k.shape) * 10 ** rng.uniform(-37, 37, (len(k), 1, 1)))
    v[0], v[1], v[2, 0, 1], v[3, 0, -1], v[4, 0, 0] = 0, 1e-40, np.nan, -np.inf, 3e38
    spans = [(len(k), len(k))]
    shape = shape_for("native", spans, heads=1, kv_heads=1, head_dim=dim)
    q, _, _, pages, batch = random_case(dataclasses.replace(shape, kv_cache_dtype=kv_cache_dtype), spans)
    with np.errstate(invalid="ignore"):
        _, expected = dense_reference(q, k, v, pages, batch)
    np.testing.assert_array_equal(attend(q, k, v, pages, batch)[1], expected)


@pytest.mark.parametrize("kv_cache_dtype", KV_CACHE_DTYPES)
def test_it_writes_the_bytes_that_numpy_does(kv_cache_dtype):
    check_rounding(kv_cache_dtype, 75)


@pytest.mark.redundant
@pytest.mark.parametrize(
    "flags", ["-DPORTABLE_LANES=4 -O1", "-DPORTABLE_LANES=16 -O1", "-march=native -mno-avx512f"], ids=str
)
def test_the_code_for_other_processors(flags, monkeypatch):
    if "avx512f" in flags and not any("avx512f" in line for line in library._processor()):
        pytest.skip("the usual build is the only one that this processor runs")
    built = library.load(flags.split(), "attention")
    assert built.problem is None
    monkeypatch.setattr(native, "library", lambda kernel: built)
    check_sharing(16, 9, 3, 64, None, {})
    check_sharing(5, 2, 2, 75, "fp8", {"window": 150, "keep_tokens": 70})
    for kv_cache_dtype in KV_CACHE_DTYPES:
        check_rounding(kv_cache_dtype, 75)
