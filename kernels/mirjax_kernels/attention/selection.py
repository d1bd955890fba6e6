"""Attention's back ends, and the cases on which `auto` checks one before it trusts it."""

import dataclasses
import functools
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mirjax_kernels.attention.cases import random_case, stored_pages
from mirjax_kernels.attention.layout import AttentionShape, KeysOrValues, Pages, Queries, RaggedBatch, Sight
from mirjax_kernels.attention.reference import dense_reference, same_pages
from mirjax_kernels.selection import IMPLEMENTATIONS, Op

# More than half of what the largest GPU is given at once, so that no tile's share is two splits.
_BLOCKS_THAT_FILL_A_GPU = 160
_KEPT_TOKENS = 4
# The low soft cap bends scores of unit scale, so it shows if it is left out. Mixed steps, which run all the code, get
# that one. Decodes get Gemma 2's, which magnifies the error of the device's tanh near 0.
_LOW_CAP, _HIGH_CAP = 2.0, 50.0


class Backend(Protocol):
    """What the module of each implementation defines."""

    def unsupported_shape(self, shape: AttentionShape, *, interpret: bool) -> str | None:
        """Why it cannot run this shape with the installed jax, or None if it can."""

    def unsupported_device(self, device: jax.Device) -> str | None:
        """Why it cannot run on this device, or None if it can."""

    def attend(
        self,
        q: Queries,
        k: KeysOrValues | None,
        v: KeysOrValues | None,
        pages: Pages,
        batch: RaggedBatch,
        sight: Sight,
        *,
        page_offset: Int[Array, ""],
        scale: float,
        max_query_len: int,
        interpret: bool,
    ) -> tuple[Queries, Pages]:
        """Runs paged or sink attention. The caller has checked the arguments and filled in the defaults.

        `k` and `v` are both None if nothing is to be written.
        """


def backend(name: str) -> Backend:
    return cast(Backend, ATTENTION.backend(name))


class Trial(NamedTuple):
    """Batches of `(queries, context)` that share one program. Only `sink_attention` gets the window."""

    batches: list[list[tuple[int, int]]]
    window: int
    has_kept_q: bool = True

    @property
    def max_query_len(self) -> int:
        return max(queries for spans in self.batches for queries, _ in spans)


def trials(shape: AttentionShape, *, interpret: bool) -> list[Trial]:
    """What the start-up check runs. A kernel plans its work on the device, so one program takes many paths."""
    if interpret:
        return [Trial([[(1, 300), (70, 75), (0, 0), (19, 257)]], 100), Trial([[(1, 400), (1, 1), (1, 65)]], 100)]
    short = [(1, 1 + 3 * row) for row in range(40)]
    # The long contexts are split on a GPU, each its own number of times, and take several of a TPU's blocks.
    uneven = [(1, 3000), (1, 1100), (0, 0), *short]
    # Enough requests to fill a GPU without splits, each long enough to wrap its ring of buffers.
    even = [(1, 640 + row) for row in range(-(-_BLOCKS_THAT_FILL_A_GPU // shape.kv_heads))]
    # The first chunk has too many tokens to be split whole.
    mixed = [(1, 5000), (300, 700), (0, 0), (19, 2000), (70, 75), *short[::4]]
    # With `kept_q`, the largest tiles would not be split.
    found = [Trial([mixed], 4500, has_kept_q=False), Trial([uneven, even], 2500)]
    if shape.sink_attention:
        # A short window compiles to other code, which has no splits and masks every block.
        found += [Trial([mixed], 100), Trial([uneven], 100)]
    return found


def cases(shape: AttentionShape, trial: Trial) -> list[tuple[Any, ...]]:
    """The arrays, batch and sight of each batch, padded to one shape. For `sink_attention`, the options are set."""
    contexts = [context for spans in trial.batches for _, context in spans]
    requests, max_pages = max(map(len, trial.batches)), -(-max(contexts) // shape.page_size)
    # The pages are drawn and padded as floats, and rounded afterwards.
    kv_cache_dtype = shape.kv_cache_dtype
    shape = dataclasses.replace(shape, requests=requests, max_pages=max_pages, kv_cache_dtype=None)

    def draw(spans: list[tuple[int, int]]) -> tuple[Any, ...]:
        if not shape.sink_attention:
            return random_case(shape, spans, gap=1)
        first_keys = [context // 4 if row % 3 == 0 and count == 1 else 0 for row, (count, context) in enumerate(spans)]
        first_writes = [context - count * 2 // 3 if row % 3 == 1 else 0 for row, (count, context) in enumerate(spans)]
        firsts: dict[str, Any] = {"first_keys": first_keys, "first_writes": first_writes}
        return random_case(shape, spans, gap=1, window=trial.window, keep_tokens=_KEPT_TOKENS, **firsts)

    drawn, found = [draw(spans) for spans in trial.batches], []
    lengths = [max(len(case[index]) for case in drawn) for index in range(4)]
    for *arrays, batch in drawn:
        q, k, v, pages = (
            np.concatenate([array, np.full((length - len(array), *array.shape[1:]), np.nan, array.dtype)])
            for array, length in zip(arrays, lengths, strict=True)
        )
        pages = stored_pages(pages, kv_cache_dtype)
        sight = Sight()
        if shape.sink_attention:
            kept_q = -jnp.asarray(q) if trial.has_kept_q else None
            sight = Sight(jnp.linspace(-2, 4, shape.heads), kept_q, trial.window, _KEPT_TOKENS)
        if shape.soft_cap:
            sight = dataclasses.replace(sight, soft_cap=_LOW_CAP if trial.max_query_len > 1 else _HIGH_CAP)
        found.append((q, k, v, pages, batch, sight))
    return found


def _disagreement(name: str, shape: AttentionShape, device: jax.Device, interpret: bool) -> str | None:
    """Runs the trials through `name`, and says how it differs from the dense formula."""
    tolerance = max(1e-4, 8 * float(jnp.finfo(shape.dtype).eps))
    for trial in trials(shape, interpret=interpret):
        options = {"scale": shape.head_dim**-0.5, "max_query_len": trial.max_query_len}
        kernel = jax.jit(functools.partial(backend(name).attend, **options, interpret=interpret))
        for *arrays, sight in cases(shape, trial):
            out, pages = jax.device_get(kernel(*jax.device_put((*arrays, sight), device), page_offset=np.int32(0)))
            expected, written = dense_reference(*arrays, **vars(sight))
            writes_agree = same_pages(pages, written)
            if writes_agree and shape.kv_cache_dtype and not np.array_equal(pages, written):
                # The device broke some ties the other way, so its output is judged on its own codes.
                q, *_, batch = arrays
                expected, _ = dense_reference(q, None, None, pages, batch, **vars(sight))
            error = np.abs(out.astype(np.float32) - expected.astype(np.float32)).max()
            if not error <= tolerance:
                return f"its output differs from the reference by {error:.3g} on a small case"
            if not writes_agree:
                return "it writes other K and V than the reference on a small case"
    return None


ATTENTION = Op("attention", "mirjax_kernels.attention", IMPLEMENTATIONS, _disagreement)
choose_implementation = ATTENTION.choose
