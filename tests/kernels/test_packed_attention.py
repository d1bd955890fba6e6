import jax
import numpy as np
import pytest

from mirjax_kernels import native_packed_attention, packed_attention
from mirjax_kernels.native import library, packed


def dense(q, k, v, starts, lens, scale, bias=None):
    out = np.zeros(q.shape)
    for start, length in zip(starts, lens, strict=True):
        if length:
            span, at = slice(start, start + length), np.arange(length)
            queries, keys, values = (x[span].astype(np.float64).swapaxes(0, 1) for x in (q, k, v))
            scores = scale * queries @ keys.mT
            if bias is not None:
                reach = bias.shape[1] // 2
                scores += bias[:, np.clip(at - at[:, None], -reach, reach) + reach]
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[span] = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(0, 1)
    return out


def case(lens, dim, gap):
    """Segments with `gap` tokens of NaN before each. The last one ends with the array."""
    starts = np.cumsum(np.add(lens, gap)) - lens
    q, k, v = inputs = np.full((3, starts[-1] + lens[-1], 2, dim), np.nan, np.float32)
    rng = np.random.default_rng(0)
    for start, length in zip(starts, lens, strict=True):
        inputs[:, start : start + length] = rng.normal(size=(3, length, 2, dim))
    return q, k, v, starts, np.array(lens)


EDGES = [0, 1, 600, 31, 0, 32, 33, 128, 129, 256, 257, 5]


def test_segments_of_every_length_match_the_formula():
    arguments = case(EDGES, 72, gap=2)
    np.testing.assert_allclose(packed_attention(*arguments), dense(*arguments, 72**-0.5), rtol=0, atol=1e-5)


def test_the_bias_is_added_after_the_scale():
    bias = np.random.default_rng(1).normal(size=(2, 41)).astype(np.float32)
    for lens in (EDGES, [*reversed(EDGES[3:]), 0, 1, 600]):
        arguments = case(lens, 8, gap=1)
        out = packed_attention(*arguments, scale=0.7, bias=bias)
        np.testing.assert_allclose(out, dense(*arguments, 0.7, bias), rtol=0, atol=1e-5)


def test_nan_in_one_segment_stays_there():
    q, k, v, starts, lens = case([7, 3, 9], 8, gap=0)
    q, k, v = (x.astype(jax.numpy.bfloat16) for x in (q, k, v))
    k[8], v[9] = np.nan, np.inf
    out = packed_attention(q, k, v, starts, lens, max_len=9)
    assert out.dtype == q.dtype
    others = np.r_[:7, 10:19]
    expected = dense(q, k, v, starts[::2], lens[::2], 8**-0.5)
    np.testing.assert_allclose(np.asarray(out, float)[others], expected[others], rtol=0, atol=2e-2, equal_nan=False)


def check_native(attend):
    bias = np.random.default_rng(1).normal(size=(2, 41)).astype(np.float32)
    for dim, table in [(72, None), (5, bias)]:
        q, k, v, starts, lens = case(EDGES, dim, gap=2)
        out = attend(np.stack([q, k, v], axis=1), starts, lens, bias=table)
        np.testing.assert_allclose(out, dense(q, k, v, starts, lens, dim**-0.5, table), rtol=0, atol=1e-5)


@pytest.mark.usefixtures("on_cpus")
def test_the_cpp_kernel_matches_the_formula():
    check_native(native_packed_attention)


@pytest.mark.usefixtures("on_cpus")
@pytest.mark.redundant
@pytest.mark.parametrize("lanes", [4, 16])
def test_the_cpp_kernel_for_other_processors(lanes, monkeypatch):
    built = library.load([f"-DPORTABLE_LANES={lanes}", "-O1"], "packed")
    monkeypatch.setattr(packed, "library", lambda kernel: built)
    check_native(native_packed_attention.__wrapped__)


@pytest.mark.usefixtures("on_cpus")
def test_a_segments_bits_depend_on_no_other_segment_in_the_cpp_kernel():
    """The first segment is NaN, and the last two lie outside the array."""
    *parts, starts, lens = case([70, 50, 9], 8, gap=0)
    qkv = np.stack(parts, axis=1)
    alone = native_packed_attention(qkv[70:120], np.array([0]), np.array([50]))
    qkv[5] = np.nan
    out = np.asarray(native_packed_attention(qkv, np.r_[starts[:2], 120, -1], np.r_[lens[:2], 10, 3]))
    assert np.isnan(out[:70]).all() and np.array_equal(out[70:120], alone) and not out[120:].any()
    with pytest.raises(ValueError, match="qkv must be"):
        native_packed_attention(qkv[:, :2], starts, lens)


def test_memory_follows_the_tokens_and_not_their_square():
    x, segments = jax.ShapeDtypeStruct((65536, 12, 64), np.float32), jax.ShapeDtypeStruct((4,), np.int32)
    memory = packed_attention.lower(x, x, x, segments, segments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * memory.output_size_in_bytes


def test_arguments_that_do_not_fit_are_named():
    q, k, v, starts, lens = case([3, 4], 8, gap=0)
    with pytest.raises(ValueError, match="q, k and v must be"):
        packed_attention(q, k[:, :1], v, starts, lens)
    with pytest.raises(ValueError, match="starts and lens must"):
        packed_attention(q, k, v, starts, lens[:1])
    with pytest.raises(ValueError, match="bias must be"):
        packed_attention(q, k, v, starts, lens, bias=np.zeros((2, 4)))
