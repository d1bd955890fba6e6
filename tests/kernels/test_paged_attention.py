"""One suite for every implementation: on the real device where there is one, else in the interpreter."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import IMPLEMENTATIONS, RaggedBatch, dense_reference, paged_attention
from mirjax_kernels.attention.cases import random_case
from support.devices import TOLERANCE, options_for, refused_unless_supported, shape_for

pytestmark = pytest.mark.slow
MIXED = [(1, 37), (20, 20), (0, 0), (9, 150), (1, 1), (0, 40), (2, 33)]
redundant = functools.partial(pytest.param, marks=pytest.mark.redundant)


@pytest.fixture(params=[*IMPLEMENTATIONS, "xla_as_on_a_gpu"])
def implementation(request):
    return request.param


def options_of(implementation, shape):
    if implementation == "xla_as_on_a_gpu":
        return {"implementation": "xla", "interpret": True}
    return options_for(implementation, shape)


def run(implementation, shape, case, **options):
    out, pages = paged_attention(*jax.device_put(case), **options, **options_of(implementation, shape))
    assert out.dtype == pages.dtype == shape.dtype
    return np.asarray(out, np.float32), np.asarray(pages, np.float32)


def check(implementation, spans, *, gap=1, page_offset=0, scale=None, soft_cap=None, max_query_len=None, **fields):
    shape = shape_for(implementation, spans, **fields)
    case = random_case(shape, spans, gap=gap, page_offset=page_offset)
    options = {"scale": scale, "soft_cap": soft_cap, "page_offset": page_offset}
    expected, written = dense_reference(*case, **options)
    out, pages = run(implementation, shape, case, **options, max_query_len=max_query_len)
    np.testing.assert_allclose(out, expected, rtol=0, atol=TOLERANCE[shape.dtype.name], equal_nan=False)
    np.testing.assert_array_equal(pages, written.astype(np.float32))


@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [
        case if case in [(64, "float16"), (128, "bfloat16"), (256, "float32")] else redundant(*case)
        for case in itertools.product([64, 128, 256], TOLERANCE)
    ],
)
def test_a_mixed_batch_equals_dense_attention(implementation, head_dim, dtype):
    with refused_unless_supported(implementation, dtype):
        check(implementation, MIXED, head_dim=head_dim, dtype=dtype)


@pytest.mark.parametrize(("heads", "kv_heads"), [redundant(2, 2), (9, 3), redundant(7, 1), redundant(16, 1)])
def test_query_heads_share_their_kv_head(implementation, heads, kv_heads):
    check(implementation, [(1, 37), (35, 50), (1, 2)], heads=heads, kv_heads=kv_heads)


@pytest.mark.parametrize("page_size", [16, redundant(64), redundant(128)])
def test_decodes_on_both_sides_of_page_and_tile_edges(implementation, page_size):
    spans = [(1, edge + step) for edge in (16, 64, 128, 256, 512) for step in (-1, 0, 1)]
    check(implementation, spans, page_size=page_size, heads=2, kv_heads=1, gap=0, max_query_len=1)


@pytest.mark.parametrize("page_size", [redundant(16), 128])
def test_chunks_on_both_sides_of_page_and_tile_edges(implementation, page_size):
    spans = [(15, 15), (16, 32), (17, 33), (63, 128), (64, 129), (65, 127), (129, 257), (2, 513)]
    check(implementation, spans, page_size=page_size, heads=2, kv_heads=1, gap=0)


@pytest.mark.redundant
def test_a_long_chunk_over_a_long_context(implementation):
    check(implementation, [(1, 1100), (300, 700)], page_size=64, heads=2, kv_heads=1)


@pytest.mark.redundant
def test_finished_rows_of_a_decode_batch_are_left_alone(implementation):
    check(implementation, [(0, 20), (1, 70), (0, 5), (1, 17), (0, 0)], max_query_len=1)


def test_a_batch_with_no_queries_gives_zeros_and_writes_nothing(implementation):
    check(implementation, [(0, 20), (0, 0)], gap=4)


def test_scale_and_page_offset_are_applied(implementation):
    check(implementation, MIXED, scale=0.05, page_offset=5)


@pytest.mark.redundant
@pytest.mark.parametrize(
    ("soft_cap", "scale"),
    # Under the largest cap, a tanh whose error near 0 is that of a float32 near 1 would move the scores by 0.006.
    [(1.5, None), (50.0, 0.5), (1e5, None), (0.5, 1.0)],
    ids=["bent", "gemma 2", "near zero", "saturated"],
)
def test_a_soft_cap_bounds_the_scaled_scores(implementation, soft_cap, scale):
    check(implementation, MIXED, soft_cap=soft_cap, scale=scale)


@pytest.mark.redundant
@pytest.mark.parametrize(("heads", "kv_heads", "max_query_len"), [(8, 2, None), (16, 1, 1)])
def test_head_size_512_equals_dense_attention(implementation, heads, kv_heads, max_query_len):
    spans = [(1, 31), (1, 32), (1, 33), (0, 9), (1, 300)] if max_query_len == 1 else [(1, 150), (20, 33), (2, 2)]
    check(implementation, spans, heads=heads, kv_heads=kv_heads, head_dim=512, max_query_len=max_query_len)


@pytest.mark.redundant
@pytest.mark.parametrize("head_dim", [80, 96])
def test_head_sizes_80_and_96_run_or_are_refused_by_pallas_with_the_reason(implementation, head_dim):
    if implementation.startswith("pallas"):
        with pytest.raises(ValueError, match=f"cannot run here: .*head size.* {head_dim}"):
            check(implementation, MIXED, head_dim=head_dim)
    else:
        check(implementation, MIXED, head_dim=head_dim)


def test_requests_can_read_the_same_pages(implementation):
    spans = [(1, 40), (5, 45)]
    shape = shape_for(implementation, spans)
    *arrays, batch = random_case(shape, spans)
    batch.block_tables[1, :2] = batch.block_tables[0, :2]
    out, _ = run(implementation, shape, (*arrays, batch))
    np.testing.assert_allclose(out, dense_reference(*arrays, batch)[0], rtol=0, atol=TOLERANCE[shape.dtype.name])


@pytest.mark.parametrize("form", ["xla", "native"])
def test_with_no_k_and_v_the_same_pages_come_back_with_no_copy(form):
    shape = shape_for(form, MIXED, dtype="bfloat16")
    q, k, v, pages, batch = random_case(shape, MIXED)
    expected, written = dense_reference(q, k, v, pages, batch)
    np.testing.assert_array_equal(dense_reference(q, None, None, written, batch)[0], expected)
    pool = jnp.array(np.pad(written.view(np.uint16), [(0, 2000), (0, 0), (0, 0), (0, 0)]))
    bits, address = np.array(pool), pool.unsafe_buffer_pointer()
    compiled = paged_attention.lower(q, None, None, pool, batch, **options_of(form, shape)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < pool.nbytes / 4
    out, pool = compiled(q, None, None, pool, batch)
    assert pool.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(pool, bits)
    np.testing.assert_allclose(np.float32(out), expected, rtol=0, atol=TOLERANCE["bfloat16"], equal_nan=False)


@pytest.mark.parametrize("spoilt", [0, redundant(1), 3])
def test_a_request_of_nan_changes_no_other(implementation, spoilt):
    shape = shape_for(implementation, MIXED)
    q, k, v, pages, batch = random_case(shape, MIXED)
    clean, _ = run(implementation, shape, (q, k, v, pages.copy(), batch))
    span = np.arange(batch.query_lens[spoilt]) + batch.query_starts[spoilt]
    q[span] = k[span] = v[span] = pages[batch.block_tables[spoilt]] = np.nan
    out, _ = run(implementation, shape, (q, k, v, pages, batch))
    assert np.isnan(out[span]).all()
    np.testing.assert_array_equal(np.delete(out, span, axis=0), np.delete(clean, span, axis=0))


def test_scores_far_from_zero_do_not_overflow(implementation):
    spans = [(1, 200), (6, 140)]
    shape = shape_for(implementation, spans)
    q, k, v, pages, batch = random_case(shape, spans)
    # Every score moves by -512, or by +512, which softmax ignores but a naive exp does not.
    k[..., 0] = pages[..., 0] = 64
    q[:, ::2, 0], q[:, 1::2, 0] = -64, 64
    expected, _ = dense_reference(q, k, v, pages, batch)
    out, _ = run(implementation, shape, (q, k, v, pages, batch))
    # A float32 score near 512 is itself rounded to 6e-5.
    np.testing.assert_allclose(out, expected, rtol=0, atol=TOLERANCE[shape.dtype.name] + 2e-4)


@pytest.mark.parametrize(("head_dim", "page_size"), [redundant(8, 1), (32, 5), redundant(72, 16), (80, 300)])
@pytest.mark.parametrize("form", ["xla", redundant("xla_as_on_a_gpu")])
def test_xla_takes_any_head_size_and_page_size(form, head_dim, page_size):
    check(form, MIXED, head_dim=head_dim, page_size=page_size)


def test_the_reference_equals_jax_own_attention():
    shape = shape_for("xla", [(24, 24)])
    q, k, v, pages, batch = random_case(shape, [(24, 24)])
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    np.testing.assert_allclose(dense_reference(q, k, v, pages, batch)[0], expected, atol=1e-5)


def test_the_references_soft_cap_equals_that_of_jax_own_paged_attention():
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    q, k, v, pages, batch = random_case(shape_for("xla", [(5, 24)]), [(5, 24)])
    out, written = dense_reference(q, k, v, pages, batch, scale=0.3, soft_cap=2.0)
    # Its pages are `[pages, page_size, 2 * kv_heads, dim]`, with each head's K before its V.
    theirs = np.nan_to_num(written).swapaxes(1, 2).reshape(len(pages), 16, 4, 64)
    spans = batch.context_lens, batch.block_tables, np.int32([0, 5, 5]), np.int32([1])
    with jax.default_matmul_precision("highest"):
        expected = ref_ragged_paged_attention(*jax.device_put((q, theirs, *spans)), sm_scale=0.3, soft_cap=2.0)
    np.testing.assert_allclose(out, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": np.zeros((4, 2, 16, 64), np.float32)}, "needs 128"),
        ({"k": np.zeros((3, 1, 64), np.float32)}, "k and v must be"),
        ({"k": None}, "only k is None; give both"),
        ({"v": None}, "only v is None; give both"),
        ({"q": np.zeros((3, 5, 64), np.float32)}, "5 query heads do not divide"),
        ({"q": np.zeros((3, 4, 64), np.float16)}, "share a dtype"),
        ({"batch": RaggedBatch(*[np.zeros(3, int)] * 3, np.zeros((2, 2), int))}, "must each have 2"),
        ({"implementation": "flash"}, "unknown attention implementation 'flash'"),
        ({"soft_cap": 0.0}, "soft_cap must be positive and finite, but it is 0.0"),
        ({"soft_cap": float("inf")}, "soft_cap must be positive and finite, but it is inf"),
        ({"soft_cap": float("nan")}, "soft_cap must be positive and finite, but it is nan"),
    ],
)
def test_arguments_that_do_not_fit_are_named(change, message):
    case = random_case(shape_for("xla", [(3, 3)]), [(3, 3)])
    with pytest.raises(ValueError, match=message):
        paged_attention(**dict(zip(["q", "k", "v", "pages", "batch"], case, strict=True)) | change)
