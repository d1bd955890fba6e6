"""The relative bias and cross-attention, which only the XLA back end has."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import AttentionShape, RaggedBatch, choose_implementation, dense_reference, paged_attention
from mirjax_kernels.attention.api import cross_attention
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import pages_dtype, write_pages

SHAPE = AttentionShape(4, 2, 8, 16, jnp.dtype("float32"), requests=8, max_pages=13)
BIAS = np.random.default_rng(0).normal(size=(4, 41)).astype(np.float32)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_the_bias_follows_the_distance_in_decodes_and_chunks(as_on_a_gpu):
    case = random_case(SHAPE, [(1, 137), (70, 200), (0, 0), (9, 9), (1, 1), (1, 22)], gap=1)
    expected, _ = dense_reference(*case, scale=0.7, bias=BIAS)
    out, _ = paged_attention(*jax.device_put(case), scale=0.7, bias=BIAS, implementation="xla", interpret=as_on_a_gpu)
    np.testing.assert_allclose(out, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "as_on_a_gpu"),
    [("float32", 1e-5, False), ("bfloat16", 2e-2, False), ("float32", 1e-5, True)],
)
def test_every_query_sees_the_whole_of_its_own_source(dtype, tolerance, as_on_a_gpu):
    sources, lens = [200, 3, 40, 0, 65, 1, 0, 17], np.array([1, 70, 0, 1, 2, 1, 3, 1])
    shape = dataclasses.replace(SHAPE, dtype=jnp.dtype(dtype))
    _, k, v, pages, encoded = random_case(shape, [(length, length) for length in sources], gap=1, page_offset=3)
    pages = pages.view(pages_dtype(shape.dtype, "xla", jax.default_backend()))
    pages = jax.jit(write_pages)(k, v, pages, encoded, 3)

    starts = np.cumsum(lens + 1) - lens
    q, rng = np.full((starts[-1] + lens[-1], 4, 8), np.nan, shape.dtype), np.random.default_rng(1)
    expected = np.zeros(q.shape)
    for start, length, first, count in zip(starts, lens, encoded.query_starts, sources, strict=True):
        span = slice(start, start + length)
        q[span] = rng.normal(size=(length, 4, 8))
        keys, values = (x[first : first + count].astype(float).repeat(2, axis=1) for x in (k, v))
        weights = np.exp(0.3 * np.einsum("qhd,khd->qhk", q[span].astype(float), keys))
        expected[span] = np.einsum("qhk,khd->qhd", weights / weights.sum(-1, keepdims=True), values)

    batch = RaggedBatch(starts, lens, encoded.context_lens, encoded.block_tables)
    out = cross_attention(q, pages, batch, scale=0.3, page_offset=3, interpret=as_on_a_gpu)
    np.testing.assert_allclose(np.asarray(out, float), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(("field", "words"), [("relative_bias", "position bias"), ("cross_attention", "cross-att")])
@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_the_pallas_kernels_leave_both_to_xla(platform, field, words):
    shape = AttentionShape(8, 8, 64, 64, jnp.dtype("bfloat16"), 4, 4, **{field: True})
    with pytest.raises(ValueError, match=words):
        choose_implementation(f"pallas_{platform}", shape)
    device = type("Device", (), {"platform": platform})()
    with pytest.warns(RuntimeWarning, match=words):
        assert choose_implementation("auto", shape, device=device, interpret=True).name == "xla"


def test_wrong_arguments_are_refused():
    q, k, v, pages, batch = random_case(SHAPE, [(1, 5)])
    with pytest.raises(ValueError, match="no relative position bias"):
        paged_attention(q, k, v, pages, batch, bias=BIAS, implementation="pallas_tpu")
    for bias in (BIAS[:3], BIAS[:, 1:], BIAS[0]):
        with pytest.raises(ValueError, match="bias must be"):
            paged_attention(q, k, v, pages, batch, bias=bias)
    with pytest.raises(ValueError, match="no first_keys"):
        cross_attention(q, pages, dataclasses.replace(batch, first_keys=batch.query_lens))
