"""The back ends of `latent_attention`, and the cases on which `auto` checks one before it trusts it."""

import dataclasses
import functools
from typing import Any, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.attention.reference import same_pages
from mirjax_kernels.latent.cases import random_case
from mirjax_kernels.latent.layout import Latents, LatentShape, Outputs, Pages, Queries
from mirjax_kernels.latent.reference import latent_reference
from mirjax_kernels.selection import Op

# Not 0, so that a kernel that ignores it reads NaN.
_PAGE_OFFSET = 3


class Backend(Protocol):
    """What the module of each implementation defines, beside what `Op` asks for."""

    def attend(
        self,
        q: Queries,
        latents: Latents,
        pages: Pages,
        batch: RaggedBatch,
        *,
        rank: int,
        scale: float,
        page_offset: Int[Array, ""],
        max_query_len: int,
        interpret: bool,
    ) -> tuple[Outputs, Pages]:
        """`latent_attention` with its arguments checked and its defaults filled in."""


def backend(name: str) -> Backend:
    return cast(Backend, LATENT_ATTENTION.backend(name))


def trials(*, interpret: bool) -> list[list[tuple[int, int]]]:
    """The batches of `(queries, context)` that the start-up check runs: a mixed step, and a decode."""
    if interpret:
        return [[(1, 200), (5, 70), (0, 0)], [(1, 200), (1, 1), (1, 65)]]
    # On a GPU the long contexts are split, each its own number of times. Some of the short ones stay whole, and are
    # long enough to wrap the ring of buffers.
    short = [(1, 1 + 25 * row) for row in range(11)]
    return [[(1, 5000), (70, 400), (0, 0), (3, 2000), (19, 19), *short], [(1, 3000), (1, 1100), (0, 0), *short]]


def _disagreement(name: str, shape: LatentShape, device: jax.Device, interpret: bool) -> str | None:
    """Runs the trials through `name`, and says how it differs from the dense formula."""
    tolerance = max(1e-4, 8 * float(jnp.finfo(shape.dtype).eps))
    options: dict[str, Any] = {"rank": shape.rank, "scale": shape.width**-0.5}
    for spans in trials(interpret=interpret):
        max_query_len, longest = map(max, zip(*spans, strict=True))
        sized = dataclasses.replace(shape, requests=len(spans), max_pages=-(-longest // shape.page_size))
        case: Any = random_case(sized, spans, gap=1, page_offset=_PAGE_OFFSET)
        kernel = functools.partial(backend(name).attend, **options, max_query_len=max_query_len, interpret=interpret)
        out, pages = jax.jit(kernel)(*jax.device_put(case, device), page_offset=np.int32(_PAGE_OFFSET))
        expected, written = latent_reference(*case, **options, page_offset=_PAGE_OFFSET)
        error = np.abs(np.asarray(out, np.float32) - expected).max()
        if not error <= tolerance:
            return f"its output differs from the reference by {error:.3g} on a small case"
        if not same_pages(np.asarray(pages), written):
            return "it writes other latents than the reference on a small case"
    return None


LATENT_ATTENTION = Op("latent_attention", "mirjax_kernels.latent", ("xla", "pallas_gpu"), _disagreement)
