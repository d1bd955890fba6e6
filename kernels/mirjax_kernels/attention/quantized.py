"""The 8-bit KV cache: how K and V are rounded, and where a page keeps their scales.

A page of one K/V head starts with a row of codes for each token, laid out as floats would be. Further rows hold a
float32 scale for each token's K and for its V, as eight planes of `page_size` bytes: plane `4 * part + b` has byte `b`
of the scales of K (part 0) or V (part 1), least significant first. So a pool is one array whose pages are copied whole,
a TPU finds the tokens along its lanes, and no kernel needs a view of the pool in a second dtype.

The pool's dtype names the format: int8, or uint8 for the bits of float8 e4m3. The functions take NumPy or JAX arrays.
"""

import bisect
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)
SCALE_PLANES = 8
# A row of zeros gets this scale. It is far enough from the subnormal numbers that flushing them changes no code.
_SMALLEST_SCALE = 2.0**-100


class Format(NamedTuple):
    """The dtype of a pool, the dtype that its bits are read in, and the largest code."""

    stored: np.dtype
    codes: np.dtype
    largest: int


# A pool is never float8 itself: the bytes of a scale may spell NaN, and XLA widens such an array to write to it.
FORMATS = {
    "int8": Format(np.dtype(np.int8), np.dtype(np.int8), 127),
    "fp8": Format(np.dtype(np.uint8), np.dtype(jnp.float8_e4m3fn), 448),
}
# The dtype of a pool, for each value of `kv_cache_dtype`.
KV_CACHE_DTYPES = {name: known.stored for name, known in FORMATS.items()}


def format_named(kv_cache_dtype: str) -> Format:
    if kv_cache_dtype not in FORMATS:
        raise ValueError(f"unknown kv_cache_dtype {kv_cache_dtype!r}; use {', '.join(FORMATS)}, or None for floats")
    return FORMATS[kv_cache_dtype]


def kv_cache_dtype_of(pages: Any) -> str | None:
    """The name of a pool's 8-bit format, or None if it holds floats. Only its dtype is read."""
    return next((name for name, known in FORMATS.items() if known.stored == pages.dtype), None)


def page_rows(page_size: int, width: int, kv_cache_dtype: str | None) -> int:
    """The rows of a page whose tokens have `width` values each."""
    if kv_cache_dtype is None:
        return page_size
    format_named(kv_cache_dtype)
    # Wide rows would need fewer than one for 16 tokens, but a TPU's pages must be whole tiles of eight rows.
    return page_size + max(-(-SCALE_PLANES * page_size // width), page_size // 16)


def page_size_of(pages: Any) -> int:
    """The tokens in each page of a pool. Only its shape and dtype are read."""
    (rows, width), kv_cache_dtype = pages.shape[-2:], kv_cache_dtype_of(pages)
    page_size = bisect.bisect_left(range(rows), rows, key=lambda size: page_rows(size, width, kv_cache_dtype))
    if page_rows(page_size, width, kv_cache_dtype) != rows:
        raise ValueError(
            f"{kv_cache_dtype} pages need rows for their scales, and no page size gives {rows} rows in all; "
            f"make the pool's shape with kv_cache_dtype={kv_cache_dtype!r}"
        )
    return page_size


def quantize(x: AnyArray, kv_cache_dtype: str) -> tuple[AnyArray, AnyArray]:
    """Rounds each row of the last axis to codes, in the pool's dtype, and a float32 scale.

    The scale takes the row's largest magnitude to the largest code, and each code is the nearest, with ties to even.
    A row with NaN or infinity gets an infinite scale and codes of zero, so it reads as NaN.
    """
    xp, (stored, codes, largest) = x.__array_namespace__(), format_named(kv_cache_dtype)
    wide = x.astype(np.float32)
    # XLA's maximum over an axis may skip NaN.
    peaks = xp.where(xp.isnan(wide), np.inf, xp.abs(wide)).max(-1, initial=0)
    scales = xp.maximum(peaks * np.float32(1 / largest), np.float32(_SMALLEST_SCALE))
    with np.errstate(invalid="ignore"):
        # XLA would turn a division into this product anyway, and then differ from NumPy.
        scaled = wide * (1 / scales)[..., None]
    scaled = xp.clip(xp.where(xp.isnan(scaled), 0, scaled), -largest, largest)
    if np.issubdtype(codes, np.integer):
        scaled = xp.rint(scaled)
    return scaled.astype(codes).view(stored), scales


def quantize_rows(rows: AnyArray, kv_cache_dtype: str, split: int | None = None) -> tuple[AnyArray, AnyArray]:
    """Each token's row of codes, and its byte of each plane. The two parts meet at `split`, by default the middle."""
    xp, split = rows.__array_namespace__(), rows.shape[-1] // 2 if split is None else split
    codes, scales = zip(*(quantize(part, kv_cache_dtype) for part in xp.split(rows, [split], axis=-1)), strict=True)
    return xp.concatenate(codes, axis=-1), xp.stack(scales, axis=-1).view(codes[0].dtype)


def plane_places(slots: AnyArray, page_size: int, width: int) -> tuple[AnyArray, AnyArray]:
    """The row and the column, in its page, of each slot's byte of each plane."""
    rows, columns = divmod(slots[..., None] + page_size * np.arange(SCALE_PLANES, dtype=np.int32), width)
    return page_size + rows, columns


def quantize_pages(pages: np.ndarray, kv_cache_dtype: str, split: int | None = None) -> np.ndarray:
    """The 8-bit form of pages of floats."""
    *outer, page_size, width = pages.shape
    codes, planes = quantize_rows(pages, kv_cache_dtype, split)
    packed = np.zeros((*outer, page_rows(page_size, width, kv_cache_dtype), width), codes.dtype)
    packed[..., :page_size, :] = codes
    packed[..., *plane_places(np.arange(page_size), page_size, width)] = planes
    return packed


def widen_pages(pages: AnyArray, split: int | None = None) -> AnyArray:
    """The values of 8-bit pages in float32, `[..., page_size, width]`: each code times its scale."""
    xp, page_size, (*outer, _, width) = pages.__array_namespace__(), page_size_of(pages), pages.shape
    planes = pages[..., page_size:, :].reshape(*outer, -1)[..., : SCALE_PLANES * page_size]
    planes = planes.view(np.uint8).astype(np.uint32).reshape(*outer, 2, 4, page_size, 1)
    lowest, *higher = (planes[..., byte, :, :] << 8 * byte for byte in range(4))
    scales = sum(higher, lowest).view(np.float32)
    in_first_part = np.arange(width) < (width // 2 if split is None else split)
    codes = pages[..., :page_size, :].view(FORMATS[str(kv_cache_dtype_of(pages))].codes).astype(np.float32)
    with np.errstate(invalid="ignore"):
        return codes * xp.where(in_first_part, scales[..., 0, :, :], scales[..., 1, :, :])
