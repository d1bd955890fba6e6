import numpy as np

from mirjax_kernels.attention.packed import packed_attention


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


EDGES = [0, 1, 600, 15, 16, 17, 0, 32, 33, 64, 65, 127, 128, 129, 256, 257, 5]


def test_segments_of_every_length_match_the_formula():
    arguments = case(EDGES, 72, gap=2)
    np.testing.assert_allclose(packed_attention(*arguments), dense(*arguments, 72**-0.5), atol=1e-5)


def test_the_bias_is_added_after_the_scale():
    arguments, bias = case(EDGES, 8, gap=1), np.random.default_rng(1).normal(size=(2, 41)).astype(np.float32)
    out = packed_attention(*arguments, scale=0.7, bias=bias)
    np.testing.assert_allclose(out, dense(*arguments, 0.7, bias), atol=1e-5)
