"""The memory layout of a paged cache of latents, and the write to that cache.

A token has one latent, which all heads share: `rank` compressed channels, and then the key's rotated channels. The
whole latent is the token's key, and its first `rank` channels are its value. Pages are `[pages, page_size, width]`.
An 8-bit page is that of one K/V head in `attention/quantized.py`, with a scale for each of the latent's two parts.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from mirjax_kernels.attention.layout import RaggedBatch, write_pages
from mirjax_kernels.attention.quantized import kv_cache_dtype_of, page_rows, page_size_of

Queries = Float[Array, "tokens heads width"]
Latents = Float[Array, "tokens width"]
Pages = Shaped[Array, "pages rows width"]
Outputs = Float[Array, "tokens heads rank"]


@dataclasses.dataclass(frozen=True)
class LatentShape:
    """The static shapes that decide whether a back end can run a call."""

    heads: int
    width: int
    rank: int
    page_size: int
    dtype: jnp.dtype
    requests: int
    max_pages: int
    kv_cache_dtype: str | None = None

    @staticmethod
    def of(q: Queries, pages: Pages, batch: RaggedBatch, rank: int) -> "LatentShape":
        """The shape of a call. Only the arrays' shapes and dtypes are read."""
        (_, heads, width), (requests, max_pages) = q.shape, batch.block_tables.shape
        page_size, kv_cache_dtype = page_size_of(pages), kv_cache_dtype_of(pages)
        return LatentShape(heads, width, rank, page_size, q.dtype, requests, max_pages, kv_cache_dtype)


def latent_pages_shape(
    num_pages: int, page_size: int, width: int, kv_cache_dtype: str | None = None
) -> tuple[int, int, int]:
    """The shape of the array that holds `num_pages` pages of latents: in floats, or in `int8` or `fp8`."""
    return num_pages, page_rows(page_size, width, kv_cache_dtype), width


def write_latents(latents: Latents, pages: Pages, batch: RaggedBatch, page_offset: Int[Array, ""], rank: int) -> Pages:
    """Stores each token's latent in its slot. Tokens of no request are dropped, and so are read-only ones."""
    # `write_pages` stores K and V side by side, so the two parts of a latent serve as those of one K/V head.
    left, right = jnp.split(latents[:, None], [rank], axis=-1)
    return write_pages(left, right, pages[:, None], batch, page_offset).reshape(pages.shape)
