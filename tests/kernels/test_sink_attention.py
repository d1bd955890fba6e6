"""One suite for every implementation of `sink_attention`, against the dense formula."""

import functools
import itertools

import jax
import numpy as np
import pytest

from mirjax_kernels import IMPLEMENTATIONS, dense_reference, sink_attention
from mirjax_kernels.attention.cases import random_case
from support.devices import GEMMA4_LAYERS, TOLERANCE, options_for, refused_unless_supported, shape_for

pytestmark = pytest.mark.slow
MIXED = [(1, 137), (20, 20), (0, 0), (45, 150), (1, 1), (0, 40), (2, 3)]
DECODES = [(1, 137), (1, 1), (0, 40), (1, 16), (1, 17), (1, 300)]
EVERYTHING = {"sinks": True, "window": 24, "keep_tokens": 4, "kept_q": True}
redundant = functools.partial(pytest.param, marks=pytest.mark.redundant)


@pytest.fixture(params=[*IMPLEMENTATIONS, "xla_as_on_a_gpu"])
def implementation(request):
    return request.param


def options_of(implementation, shape):
    if implementation == "xla_as_on_a_gpu":
        return {"implementation": "xla", "interpret": True}
    return options_for(implementation, shape)


def check(
    implementation, spans, *, sinks=False, kept_q=False, read_only=False, max_query_len=None, page_offset=0, **fields
):
    """Every slot out of view holds NaN, and every table entry out of view names a page of NaN.

    With `read_only`, the kernel gets no K and V, and the pages as the reference has written them.
    """
    scoring = {name: fields.pop(name) for name in ("scale", "soft_cap") if name in fields}
    options = {name: fields.pop(name) for name in ("window", "keep_tokens") if name in fields}
    firsts = {name: fields.pop(name) for name in ("first_keys", "first_writes") if name in fields}
    shape, rng = shape_for(implementation, spans, **fields), np.random.default_rng(1)
    case = random_case(shape, spans, gap=1, page_offset=page_offset, **options, **firsts)
    options |= scoring
    if sinks is not False:
        options["sinks"] = np.float32(rng.uniform(0, 5, shape.heads) if sinks is True else sinks)
    if kept_q:
        options["kept_q"] = (case[0].astype(np.float32) * 0 + rng.standard_normal(case[0].shape)).astype(shape.dtype)
    expected, written = dense_reference(*case, page_offset=page_offset, **options)
    options |= options_of(implementation, shape) | {"max_query_len": max_query_len, "page_offset": page_offset}
    if read_only:
        case = case[0], None, None, written.copy(), case[-1]
    out, pages = jax.device_get(sink_attention(*jax.device_put(case), **options))
    np.testing.assert_allclose(np.float32(out), expected, rtol=0, atol=TOLERANCE[shape.dtype.name], equal_nan=False)
    np.testing.assert_array_equal(np.float32(pages), np.float32(written))
    if read_only:
        np.testing.assert_array_equal(pages.view(np.uint8), written.view(np.uint8))


@pytest.mark.parametrize(
    ("sinks", "window", "keep_tokens"),
    [
        case if case in [(True, None, 4), (True, 24, 0)] else redundant(*case)
        for case in list(itertools.product([False, True], [None, 24], [0, 4]))[1:]
    ],
)
def test_every_combination_equals_dense_attention(implementation, sinks, window, keep_tokens):
    check(implementation, MIXED, sinks=sinks, window=window, keep_tokens=keep_tokens, kept_q=window is None)


@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [redundant(64, "float16"), (128, "bfloat16"), redundant(256, None), redundant(512, "bfloat16")],
)
def test_all_options_at_every_head_size(implementation, head_dim, dtype):
    with refused_unless_supported(implementation, dtype):
        check(implementation, MIXED, head_dim=head_dim, dtype=dtype, heads=6, page_offset=3, **EVERYTHING)


@pytest.mark.parametrize(("window", "page_size"), [redundant(1, 16), (128, 128), redundant(200, 16)])
def test_decodes_on_both_sides_of_the_window_and_of_page_edges(implementation, window, page_size):
    spans = [(1, max(edge + step, 1)) for edge in (4, window, window + 4, window + 128, 640) for step in (-1, 0, 1)]
    fields = EVERYTHING | {"window": window, "page_size": page_size, "heads": 2, "kv_heads": 1}
    check(implementation, spans, max_query_len=1, **fields)


@pytest.mark.redundant
def test_chunks_around_the_window_and_longer_than_it(implementation):
    spans = [(31, 31), (32, 32), (33, 33), (64, 64), (150, 700)]
    check(implementation, spans, window=32, heads=2, kv_heads=1)


def test_kept_tokens_may_fill_several_pages_and_blocks(implementation):
    spans = [(1, 600), (40, 170), (3, 100), (5, 400)]
    check(implementation, spans, heads=2, kv_heads=1, **EVERYTHING | {"keep_tokens": 150})


def test_keys_before_the_first_are_hidden_unless_they_are_kept(implementation):
    spans = [(30, 200), (1, 90), (9, 300), (1, 50)]
    check(implementation, spans, window=100, keep_tokens=4, first_keys=[170, 89, 275, 0])


def test_read_only_positions_come_from_the_pages_and_are_not_written(implementation):
    spans = [(40, 100), (1, 70), (20, 36), (1, 33), (18, 18)]
    check(implementation, spans, first_writes=[85, 70, 500, 32, 0])


@pytest.mark.parametrize(
    ("spans", "fields"),
    [
        pytest.param(
            MIXED,
            EVERYTHING | {"head_dim": 512, "first_keys": [130, 0, 0, 100], "first_writes": [0, 0, 0, 120]},
            id="mixed",
        ),
        redundant(MIXED, {"dtype": "bfloat16", "page_offset": 2}, id="mixed, no window"),
        redundant(DECODES, {"head_dim": 256, "window": 24, "max_query_len": 1}, id="decodes"),
        redundant(DECODES, {"head_dim": 512, "max_query_len": 1}, id="decodes, no window"),
    ],
)
def test_with_no_k_and_v_it_reads_what_an_earlier_layer_wrote_and_changes_no_bit(implementation, spans, fields):
    check(implementation, spans, read_only=True, **fields)


@pytest.mark.redundant
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "window"), GEMMA4_LAYERS)
def test_gemma_4s_layers_equal_dense_attention(implementation, heads, kv_heads, head_dim, window):
    # Its scale of 1 makes these scores large: their standard deviation is 16 or 23.
    fields = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "window": window, "page_size": 64}
    check(implementation, [(1, (window or 200) + 70), (19, 70)], dtype="bfloat16", scale=1.0, **fields)


def test_a_soft_cap_comes_before_the_mask_and_leaves_the_sinks_alone(implementation):
    # A capped mask would give a hidden key the score -1.5, and a capped sink of 4 would be less than 1.5.
    check(implementation, MIXED, soft_cap=1.5, **EVERYTHING | {"sinks": [4, -3, 0, 2.5]})


def test_extreme_sinks_give_no_nan(implementation):
    check(implementation, MIXED, window=24, sinks=[-np.inf, -1e4, 1e4, 0])


def test_the_reference_equals_jax_own_attention_with_a_key_for_the_sink():
    shape = shape_for("xla", [(24, 24)], kv_heads=4)
    q, k, v, pages, batch = random_case(shape, [(24, 24)])
    sinks, (t, p) = np.float32([-1, 0, 1, 3]), np.ogrid[:24, :25]
    visible = ((p <= t) & ((p < 2) | (t - p < 5))) | (p == 24)
    keys, values = (np.pad(each, [(0, 1), (0, 0), (0, 0)]) for each in (k, v))
    bias = np.float32(sinks[:, None, None] * np.broadcast_to(p == 24, visible.shape))
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, keys, values, bias=bias, mask=visible[None])
    out, _ = dense_reference(q, k, v, pages, batch, sinks=sinks, window=5, keep_tokens=2)
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be at least 1"),
        ({"keep_tokens": -1}, "keep_tokens at least 0"),
        ({"sinks": np.zeros(3)}, "a logit for each head"),
        ({"kept_q": np.zeros((3, 4, 32))}, "kept_q must be like q"),
    ],
)
def test_options_that_do_not_fit_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sink_attention(*random_case(shape_for("xla", [(3, 3)]), [(3, 3)]), **options)
