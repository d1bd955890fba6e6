"""The 8-bit KV cache: its rounding and layout, and every back end against the dense formula on the rounded values."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import (
    IMPLEMENTATIONS,
    KV_CACHE_DTYPES,
    LatentShape,
    cross_attention,
    dense_reference,
    latent_attention,
    latent_pages_shape,
    latent_reference,
    paged_attention,
    pages_dtype,
    pages_shape,
    sink_attention,
)
from mirjax_kernels.attention import selection
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.quantized import page_size_of, quantize, quantize_pages, widen_pages
from mirjax_kernels.attention.reference import same_pages
from mirjax_kernels.latent import cases as latent_cases
from support.devices import TOLERANCE, options_for, shape_for
from support.marks import redundant

MIXED = [(1, 37), (20, 20), (0, 0), (9, 150), (1, 1), (0, 40), (2, 33)]
FORMS = [*IMPLEMENTATIONS, "xla_as_on_a_gpu"]


def every_code(kv_cache_dtype):
    """The finite values of a format, written out from its definition. For e4m3, see arXiv 2209.05433."""
    if kv_cache_dtype == "int8":
        return np.arange(-127.0, 128)
    subnormal = [mantissa / 8 * 2.0**-6 for mantissa in range(8)]
    normal = [(1 + mantissa / 8) * 2.0 ** (exponent - 7) for exponent in range(1, 16) for mantissa in range(8)]
    positive = np.array(subnormal + normal[:-1])
    return np.union1d(-positive, positive)


def rounded(x, kv_cache_dtype):
    """Each value's nearest multiple of its row's scale, by search in float64."""
    codes, x = every_code(kv_cache_dtype), x.astype(np.float64)
    scales = np.abs(x).max(-1, keepdims=True) / codes.max()
    return codes[np.abs((x / scales)[..., None] - codes).argmin(-1)] * scales


def rounded_parts(rows, kv_cache_dtype, split):
    return np.concatenate([rounded(part, kv_cache_dtype) for part in np.split(rows, [split], axis=-1)], axis=-1)


@pytest.mark.parametrize("kv_cache_dtype", KV_CACHE_DTYPES)
def test_a_page_holds_the_nearest_value_of_each_tokens_k_and_v_on_its_own_scale(kv_cache_dtype):
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-20, 20, (3, 2, 5, 2, 1))
    pages = (rng.standard_normal((3, 2, 5, 2, 12)) * sizes).astype(np.float32).reshape(3, 2, 5, 24)
    packed = quantize_pages(pages, kv_cache_dtype)
    assert packed.shape == pages_shape(3, 5, 2, 12, kv_cache_dtype)
    assert packed.dtype == pages_dtype(jnp.dtype("bfloat16"), "xla", "cpu", kv_cache_dtype)
    np.testing.assert_allclose(widen_pages(packed), rounded_parts(pages, kv_cache_dtype, 12), rtol=1e-6)
    # The layout is stored in snapshots and read by C++, so it is spelt out here.
    planes = packed.reshape(3, 2, -1)[..., 5 * 24 : 5 * 32].reshape(3, 2, 2, 4, 5)
    scales = np.ascontiguousarray(planes.transpose(0, 1, 4, 2, 3)).view("<f4")[..., 0]
    largest = np.abs(pages).reshape(3, 2, 5, 2, 12).max(-1)
    np.testing.assert_allclose(scales, largest / every_code(kv_cache_dtype).max(), rtol=1e-6)


@pytest.mark.parametrize("kv_cache_dtype", KV_CACHE_DTYPES)
def test_jax_and_numpy_round_alike_even_rows_of_zeros_extremes_and_nan(kv_cache_dtype):
    x = np.random.default_rng(0).standard_normal((2000, 64)).astype(jnp.bfloat16).astype(np.float32)
    x[0], x[1], x[2, 3], x[3, 3], x[4, 3] = 0, 1e-40, np.nan, -np.inf, 3e38
    codes, scales = quantize(x, kv_cache_dtype)
    assert not codes[:2].any() and np.isfinite(scales[[0, 1, 4]]).all()
    assert np.isnan(widen_pages(quantize_pages(np.tile(x[2:4], 2), kv_cache_dtype))).all()
    jax_codes, jax_scales = jax.jit(quantize, static_argnums=1)(
        jax.device_put(x, jax.devices("cpu")[0]), kv_cache_dtype
    )
    np.testing.assert_array_equal(jax_codes, codes)
    np.testing.assert_array_equal(jax_scales, scales)


@pytest.mark.parametrize("page_size", [16, 32, 48, 64, 128, 256])
def test_a_pool_holds_at_least_185_percent_of_the_tokens_of_16_bits(page_size):
    for head_dim in 64, 80, 128, 256, 512:
        shape = pages_shape(1, page_size, 1, head_dim, "int8")
        assert 2 * np.prod(pages_shape(1, page_size, 1, head_dim)) / np.prod(shape) >= 1.85
        assert page_size_of(jax.ShapeDtypeStruct(shape, np.int8)) == page_size


def test_a_pool_with_no_rows_for_scales_and_an_unknown_format_are_named():
    q, k, v, _, batch = random_case(shape_for("xla", [(3, 3)]), [(3, 3)])
    with pytest.raises(ValueError, match=r"no page size gives 18 rows in all; .* kv_cache_dtype='int8'"):
        paged_attention(q, k, v, np.zeros(pages_shape(4, 18, 2, 64), np.int8), batch)
    with pytest.raises(ValueError, match="unknown kv_cache_dtype 'int4'; use int8, fp8"):
        pages_shape(4, 16, 2, 64, "int4")


@pytest.mark.parametrize("kv_cache_dtype", KV_CACHE_DTYPES)
def test_the_references_attend_to_rounded_values_this_steps_included(kv_cache_dtype):
    shape = shape_for("xla", MIXED, head_dim=8)
    q, k, v, pages, batch = random_case(shape, MIXED)
    out, _ = dense_reference(q, k, v, quantize_pages(pages, kv_cache_dtype), batch)
    k, v, pages = rounded(k, kv_cache_dtype), rounded(v, kv_cache_dtype), rounded_parts(pages, kv_cache_dtype, 8)
    np.testing.assert_allclose(out, dense_reference(q, k, v, pages, batch)[0], atol=2e-6, equal_nan=False)

    shape, sizes = LatentShape(3, 12, 8, 16, np.dtype("float32"), 8, 12), {"rank": 8, "scale": 0.3}
    q, latents, pages, batch = latent_cases.random_case(shape, MIXED)
    out, _ = latent_reference(q, latents, quantize_pages(pages, kv_cache_dtype, 8), batch, **sizes)
    latents, pages = (rounded_parts(array, kv_cache_dtype, 8) for array in (latents, pages))
    np.testing.assert_allclose(out, latent_reference(q, latents, pages, batch, **sizes)[0], atol=2e-6, equal_nan=False)


def options_of(form, shape):
    return {"implementation": "xla", "interpret": True} if form == "xla_as_on_a_gpu" else options_for(form, shape)


def shape_of(form, spans, kv_cache_dtype, **fields):
    if form == "pallas_tpu":
        fields = {"page_size": 128} | fields
    return dataclasses.replace(shape_for(form, spans, **fields), kv_cache_dtype=kv_cache_dtype)


def assert_same_pages(found, expected):
    if jax.default_backend() == "cpu":
        np.testing.assert_array_equal(found, expected)
    assert same_pages(found, expected)


def check(form, shape, case, *, max_query_len=None, **options):
    """Returns the output and the pages."""
    attend = sink_attention(*jax.device_put(case), max_query_len=max_query_len, **options, **options_of(form, shape))
    (out, pages), (q, *_, batch) = jax.device_get(attend), case
    assert_same_pages(pages, dense_reference(*case, **options)[1])
    expected, _ = dense_reference(q, None, None, pages, batch, **options)
    np.testing.assert_allclose(np.float32(out), expected, rtol=0, atol=TOLERANCE[shape.dtype.name], equal_nan=False)
    return out, pages


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("kv_cache_dtype", "head_dim", "dtype"),
    [("int8", 64, None), redundant("fp8", 128, "bfloat16"), redundant("int8", 256, None), redundant("fp8", 512, None)],
)
def test_a_mixed_batch_equals_dense_attention_and_a_request_of_nan_changes_no_other(
    form, kv_cache_dtype, head_dim, dtype
):
    shape = shape_of(form, MIXED, kv_cache_dtype, head_dim=head_dim, dtype=dtype)
    q, k, v, pages, batch = random_case(shape, MIXED, gap=1, page_offset=3)
    k[3] = v[4] = 0
    clean, _ = check(form, shape, (q, k, v, pages.copy(), batch), page_offset=3)

    span = np.arange(batch.query_lens[3]) + batch.query_starts[3]
    k[span[0], :, 1], v[span[1], :, 2] = np.inf, np.nan
    options = {"page_offset": 3, "max_query_len": None, **options_of(form, shape)}
    out = np.float32(sink_attention(*jax.device_put((q, k, v, pages, batch)), **options)[0])
    assert np.isnan(out[span]).all()
    np.testing.assert_array_equal(np.delete(out, span, axis=0), np.delete(np.float32(clean), span, axis=0))


@pytest.mark.redundant
@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kv_cache_dtype", KV_CACHE_DTYPES)
def test_windows_sinks_soft_caps_and_read_only_positions(form, kv_cache_dtype):
    spans, sight = [(1, 600), (40, 290), (3, 3), (14, 135)], {"window": 150, "keep_tokens": 4}
    shape = shape_of(form, spans, kv_cache_dtype)
    q, *rest = random_case(shape, spans, gap=1, first_keys=[520, 0, 0, 0], first_writes=[0, 261, 0, 135], **sight)
    check(form, shape, (q, *rest), sinks=np.float32([0, 5, 2, 3]), kept_q=-q, soft_cap=2.0, **sight)


@pytest.mark.redundant
@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("page_size", [48, 256])
def test_decodes_on_both_sides_of_page_edges_and_then_a_layer_that_only_reads(form, page_size):
    spans = [(1, edge + step) for edge in (page_size, 512) for step in (0, 1)]
    shape = shape_of(form, spans, "fp8", heads=2, kv_heads=1, page_size=page_size)
    if form == "pallas_tpu" and page_size == 48:
        pytest.skip("a TPU has no such pages")
    q, *_, batch = case = random_case(shape, spans)
    out, pages = check(form, shape, case, max_query_len=1)
    again, unchanged = check(form, shape, (q, None, None, pages.copy(), batch), max_query_len=1)
    np.testing.assert_array_equal(again, out)
    np.testing.assert_array_equal(unchanged, pages)


@pytest.mark.redundant
@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS[:-1])
def test_the_start_up_check_passes_a_sound_kernel_and_fails_one_that_ignores_the_scales(form, monkeypatch):
    shape = dataclasses.replace(shape_of(form, MIXED, "int8", heads=2, kv_heads=1), sink_attention=True)
    options_of(form, shape)
    assert selection._disagreement(form, shape, jax.devices()[0], interpret=True) is None
    attend = selection.backend(form).attend

    def with_the_scales_of_other_tokens(q, k, v, pages, *arguments, **options):
        planes = jnp.roll(pages[:, :, shape.page_size :], 1, axis=-1)
        wrong = pages.at[:, :, shape.page_size :].set(planes)
        return attend(q, k, v, wrong, *arguments, **options)[0], attend(q, k, v, pages, *arguments, **options)[1]

    monkeypatch.setattr(selection.backend(form), "attend", with_the_scales_of_other_tokens)
    assert "its output differs" in selection._disagreement(form, shape, jax.devices()[0], interpret=True)


@pytest.mark.redundant
@pytest.mark.parametrize(("head_dim", "page_size"), [(3, 1), (20, 5)])
def test_xla_takes_any_head_size_and_page_size(head_dim, page_size):
    shape = shape_of("xla", MIXED, "int8", head_dim=head_dim, page_size=page_size)
    check("xla", shape, random_case(shape, MIXED, gap=1))


@pytest.mark.redundant
def test_cross_attention_reads_8_bit_pages():
    spans = [(1, 37), (1, 150)]
    q, k, v, pages, batch = random_case(shape_of("xla", spans, "fp8"), spans)
    expected, written = dense_reference(q, k, v, pages, batch)
    np.testing.assert_allclose(cross_attention(q, written, batch), expected, rtol=0, atol=2e-5, equal_nan=False)


@pytest.mark.redundant
@pytest.mark.parametrize(("tokens", "kv_heads"), [(1, 1), (20, 2)])
def test_xla_updates_the_pool_in_place(tokens, kv_heads):
    spans = [(tokens, 40)]
    q, k, v, pages, batch = random_case(shape_of("xla", spans, "fp8", kv_heads=kv_heads), spans)
    pool = jax.ShapeDtypeStruct((100_000, *pages.shape[1:]), pages.dtype)
    memory = paged_attention.lower(q, k, v, pool, batch, implementation="xla").compile().memory_analysis()
    assert memory.alias_size_in_bytes >= pool.size > 10 * memory.temp_size_in_bytes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_cache_dtype", "rank", "as_on_a_gpu"),
    [("int8", 32, False), redundant("fp8", 32, True), redundant("fp8", 40, False)],
)
def test_latent_attention_equals_its_reference(kv_cache_dtype, rank, as_on_a_gpu):
    shape = LatentShape(3, 40, rank, 16, jnp.dtype("float32"), 8, 12, kv_cache_dtype)
    case = latent_cases.random_case(shape, MIXED, gap=1, page_offset=2, first_writes=[0, 7])
    assert case.pages.shape == latent_pages_shape(len(case.pages), 16, 40, kv_cache_dtype)
    options = {"rank": rank, "scale": 0.2, "page_offset": 2}
    expected, written = latent_reference(*case, **options)
    out, pages = latent_attention(*jax.device_put(case), **options, implementation="xla", interpret=as_on_a_gpu)
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-5, equal_nan=False)
    assert_same_pages(np.asarray(pages), written)
