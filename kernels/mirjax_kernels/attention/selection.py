"""Attention's back ends, and the cases on which `auto` checks one before it trusts it."""

import dataclasses
import functools
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import AttentionShape, KeysOrValues, Pages, Queries, RaggedBatch, Sight
from mirjax_kernels.selection import IMPLEMENTATIONS, Op


class Backend(Protocol):
    """What the module of each implementation defines."""

    def unsupported_shape(self, shape: AttentionShape, *, interpret: bool) -> str | None:
        """Why it cannot run this shape with the installed jax, or None if it can."""

    def unsupported_device(self, device: jax.Device) -> str | None:
        """Why it cannot run on this device, or None if it can."""

    def attend(
        self,
        q: Queries,
        k: KeysOrValues,
        v: KeysOrValues,
        pages: Pages,
        batch: RaggedBatch,
        sight: Sight,
        *,
        page_offset: Int[Array, ""],
        scale: float,
        max_query_len: int,
        interpret: bool,
    ) -> tuple[Queries, Pages]:
        """Either op, with its arguments checked and its defaults filled in."""


def backend(name: str) -> Backend:
    return cast(Backend, ATTENTION.backend(name))


def _disagreement(name: str, shape: AttentionShape, device: jax.Device, interpret: bool) -> str | None:
    """Runs a mixed batch and a decode batch through `name` and `xla`, and says how they differ."""
    shape = dataclasses.replace(shape, requests=4, max_pages=-(-400 // shape.page_size))
    tolerance = max(1e-4, 8 * float(jnp.finfo(shape.dtype).eps))
    for spans in ([(1, 300), (70, 75), (0, 0), (19, 257)], [(1, 400), (1, 1), (1, 65)]):
        case = jax.device_put(_case(shape, spans), device)
        options = {"scale": shape.head_dim**-0.5, "max_query_len": max(spans)[0], "interpret": interpret}
        ours, theirs = (
            jax.jit(functools.partial(backend(each).attend, **options))(*case, page_offset=np.int32(0))
            for each in (name, "xla")
        )
        error = np.abs(np.asarray(ours[0], np.float32) - np.asarray(theirs[0], np.float32)).max()
        if not error <= tolerance:
            return f"its output differs from xla's by {error:.3g} on a small case"
        if not np.array_equal(np.asarray(ours[1], np.float32), np.asarray(theirs[1], np.float32), equal_nan=True):
            return "it writes other K and V than xla on a small case"
    return None


def _case(shape: AttentionShape, spans: list[tuple[int, int]]) -> tuple[object, ...]:
    """For `sink_attention`, it has every option at once."""
    if not shape.sink_attention:
        return *random_case(shape, spans, gap=1), Sight()
    firsts = {"first_keys": [270, 0, 0, 0], "first_writes": [0, 20, 0, 0]}
    q, *rest = random_case(shape, spans, gap=1, window=100, keep_tokens=4, **firsts)  # type: ignore[arg-type]
    return q, *rest, Sight(jnp.linspace(-2, 4, shape.heads), -jnp.asarray(q), window=100, keep_tokens=4)


ATTENTION = Op("attention", "mirjax_kernels.attention", IMPLEMENTATIONS, _disagreement)
choose_implementation = ATTENTION.choose
