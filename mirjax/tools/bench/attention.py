"""Benchmarks of attention: random inputs, a dense reference, and trials of mirjax's kernels and of JAX's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import einops
import jax
import numpy as np

from mirjax.tools.bench.setup import Heads, Setup, Spans
from mirjax.tools.bench.trial import Backends, Cost, Trial, noise, relative_error
from mirjax_kernels import (
    AttentionShape,
    RaggedBatch,
    cross_attention,
    dense_reference,
    packed_attention,
    pages_dtype,
    sink_attention,
)
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.selection import ATTENTION

_CHECKED_QUERIES = 12
# (queries, context) of decodes, prefill chunks and an empty row. None is aligned to a page or a tile.
_RAGGED = ((1, 700), (150, 155), (0, 0), (1, 1), (19, 257))
# Below the 64 MiB of a TPU v5p, which has the least.
_VMEM_BYTES = 60 << 20


@dataclasses.dataclass(frozen=True)
class Problem:
    """Random inputs for attention, and their reference output. A `window` also turns on attention sinks."""

    setup: Setup
    heads: Heads
    spans: Spans
    causal: bool = True
    window: int | None = None

    @functools.cached_property
    def q(self) -> np.ndarray:
        """`[requests, queries, heads, dim]`."""
        shape = self.spans.requests, self.spans.queries, self.heads.heads, self.heads.head_dim
        return noise(np.random.default_rng(0), shape, self.setup.dtype)

    @functools.cached_property
    def kv(self) -> np.ndarray:
        """`[requests, context, kv_heads, 2, dim]`."""
        shape = self.spans.requests, self.spans.context, self.heads.kv_heads, 2, self.heads.head_dim
        return noise(np.random.default_rng(1), shape, self.setup.dtype)

    @property
    def sinks(self) -> np.ndarray | None:
        return None if self.window is None else np.linspace(-2, 6, self.heads.heads, dtype=np.float32)

    @property
    def shape(self) -> AttentionShape:
        size, dtype, (requests, _, context) = self.setup.page_size, self.setup.dtype, self.spans
        return AttentionShape(*self.heads, size, dtype, requests, -(-context // size), self.window is not None)

    @property
    def cost(self) -> Cost:
        """The minimum bytes and FLOPs. Only unmasked keys count, so a causal prefill has about half its square."""
        (heads, kv_heads, dim), (requests, queries, _) = self.heads, self.spans
        seen = [self._seen(query) for query in range(queries)]
        values = 2 * dim * (kv_heads * (seen[-1].stop - seen[0].start) + heads * queries)
        pairs = sum(keys.stop - keys.start for keys in seen)
        return Cost(requests * values * self.setup.dtype.itemsize, 4 * requests * pairs * heads * dim, self.setup.dtype)

    def error(self, out: np.ndarray) -> float:
        """The relative error of a sample of queries against the reference, or NaN if any output is not finite."""
        tokens, wanted = self._answers
        out = out.reshape(-1, *wanted.shape[1:]).astype(np.float32)
        return relative_error(out[tokens], wanted) if np.isfinite(out).all() else float("nan")

    def pages(self, filled: int) -> tuple[np.ndarray, np.ndarray]:
        """A paged KV cache with `filled` tokens of each request, in shuffled pages, and its block tables.

        The pages have the shape `[pages, page_size, kv_heads, 2, dim]`.
        """
        requests, width, size = self.spans.requests, self.shape.max_pages, self.setup.page_size
        whole = np.zeros((requests, width * size, *self.kv.shape[2:]), self.kv.dtype)
        whole[:, :filled] = self.kv[:, :filled]
        order = np.random.default_rng(2).permutation(requests * width)
        tables = np.argsort(order).astype(np.int32).reshape(requests, width)
        return whole.reshape(-1, size, *whole.shape[2:])[order], tables

    def _seen(self, query: int) -> slice:
        """The keys that a query attends to."""
        end = self.spans.context
        if self.causal:
            end -= self.spans.queries - 1 - query
        return slice(max(end - (self.window or end), 0), end)

    @functools.cached_property
    def _answers(self) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.unique(np.linspace(0, self.spans.requests * self.spans.queries - 1, _CHECKED_QUERIES).astype(int))
        return tokens, np.stack([self._answer(*divmod(token, self.spans.queries)) for token in tokens])

    def _answer(self, request: int, query: int) -> np.ndarray:
        _, kv_heads, dim = self.heads
        sinks, found = np.full(self.heads.heads, -np.inf) if self.sinks is None else self.sinks, []
        for head, q in enumerate(self.q[request, query].astype(np.float64).reshape(kv_heads, -1, dim)):
            k, v = self.kv[request, self._seen(query), head].astype(np.float64).swapaxes(0, 1)
            weights = np.exp(q @ k.T / np.sqrt(dim))
            found.append(weights @ v / (weights.sum(1) + np.exp(sinks.reshape(kv_heads, -1)[head]))[:, None])
        return np.concatenate(found)


def backends(problem: Problem) -> Backends:
    return Backends.of(ATTENTION, [problem.shape], problem.setup)


def paged(name: str, problem: Problem) -> Trial:
    """Paged attention on the back end `name`. The new tokens are not yet cached, so the kernel must write them."""
    _, queries, context = problem.spans
    options = {"max_query_len": queries, "implementation": name, "interpret": problem.setup.config.interpret}

    def run(pages: Any, q: Any, k: Any, v: Any, batch: RaggedBatch, sinks: Any) -> tuple[Any, Any]:
        return sink_attention(q, k, v, pages, batch, sinks=sinks, window=problem.window, **options)

    pages, batch = _in_pages(name, problem, context - queries)
    inputs = *_flat(problem), batch, problem.sinks
    return Trial(run, pages, inputs, problem.error, problem.setup.sizes.calls)


def skewed(name: str, short: Problem, long: Problem) -> Trial:
    """One decode batch of short and long requests. It shows whether a kernel balances them across its cores."""
    first, second = paged(name, short), paged(name, long)
    (*first_qkv, first_batch, _), (*second_qkv, second_batch, _) = first.inputs, second.inputs
    rows = short.spans.requests
    padding = (0, 0), (0, long.shape.max_pages - short.shape.max_pages)
    first_batch = dataclasses.replace(first_batch, block_tables=np.pad(first_batch.block_tables, padding))
    second_batch = dataclasses.replace(
        second_batch,
        query_starts=second_batch.query_starts + rows,
        block_tables=second_batch.block_tables + len(first.state),
    )
    pages, *inputs = jax.tree.map(
        lambda *parts: np.concatenate(parts),
        (first.state, *first_qkv, first_batch),
        (second.state, *second_qkv, second_batch),
    )

    def error(out: np.ndarray) -> float:
        return float(np.maximum(short.error(out[:rows]), long.error(out[rows:])))

    return first._replace(state=pages, inputs=(*inputs, None), error=error)


def cross(problem: Problem) -> Trial:
    def run(_: None, q: Any, pages: Any, batch: RaggedBatch) -> tuple[Any, None]:
        return cross_attention(q, pages, batch, max_query_len=problem.spans.queries), None

    inputs = _flat(problem)[0], *_in_pages("xla", problem, problem.spans.context)
    return Trial(run, None, inputs, problem.error, problem.setup.sizes.calls)


def packed(problem: Problem) -> Trial:
    def run(_: None, *arrays: Any) -> tuple[Any, None]:
        return packed_attention(*arrays, max_len=problem.spans.queries), None

    return Trial(run, None, (*_flat(problem), *rows_of(problem.spans)[:2]), problem.error, problem.setup.sizes.calls)


def ragged(name: str, problem: Problem) -> Trial:
    """An untimed check on a mixed batch, with NaN in every place that the kernel must not read."""
    setup = problem.setup
    shape = dataclasses.replace(problem.shape, requests=len(_RAGGED), max_pages=-(-_RAGGED[0][1] // setup.page_size))
    sight: dict[str, Any] = {"window": problem.window, "keep_tokens": 0 if problem.window is None else 4}
    q, k, v, pages, batch = random_case(shape, _RAGGED, gap=1, **sight)

    def run(pages: Any, q: Any, k: Any, v: Any, batch: RaggedBatch, sinks: Any) -> tuple[Any, Any]:
        options = {"implementation": name, "interpret": setup.config.interpret}
        out, pages = sink_attention(q, k, v, pages, batch, sinks=sinks, **sight, **options)
        return (out, pages), pages

    def error(found: tuple[np.ndarray, np.ndarray]) -> float:
        wanted, written = dense_reference(q, k, v, pages, batch, sinks=problem.sinks, **sight)  # type: ignore[arg-type]
        ours, theirs = (array.view(setup.dtype).astype(np.float32) for array in (found[1], written))
        return relative_error(found[0], wanted) if np.array_equal(ours, theirs, equal_nan=True) else float("inf")

    kept = pages.view(pages_dtype(setup.dtype, name, setup.device.platform))
    return Trial(run, kept, (q, k, v, batch, problem.sinks), error, 1)


def rows_of(spans: Spans) -> tuple[Any, Any, Any]:
    """The query starts, query lengths and context lengths of a `RaggedBatch`."""
    ones = np.ones(spans.requests, np.int32)
    return np.arange(spans.requests, dtype=np.int32) * spans.queries, ones * spans.queries, ones * spans.context


def _flat(problem: Problem) -> tuple[np.ndarray, ...]:
    """Q, K and V of the step's new tokens, flattened over requests."""
    new = problem.kv[:, -problem.spans.queries :]
    return tuple(array.reshape(-1, *array.shape[2:]) for array in (problem.q, new[..., 0, :], new[..., 1, :]))


def _in_pages(name: str, problem: Problem, filled: int) -> tuple[np.ndarray, RaggedBatch]:
    pages, tables = problem.pages(filled)
    pages = np.ascontiguousarray(einops.rearrange(pages, "page slot head two dim -> page head slot (two dim)"))
    batch = RaggedBatch(*rows_of(problem.spans), tables)  # type: ignore[arg-type]
    return pages.view(pages_dtype(problem.setup.dtype, name, problem.setup.device.platform)), batch


def jax_baselines(platform: str) -> dict[str, Callable[[Problem], Trial]]:
    """JAX's attention kernels for a platform, best first. Later ones are fallbacks, as for cuDNN on a T4.

    None of them writes K and V, and only the TPU's reads them from pages.
    """
    best: dict[str, dict[str, Callable[[Problem], Trial]]] = {
        "gpu": {"jax cudnn": functools.partial(_jax_dense, "cudnn")},
        "tpu": {
            "jax ragged": functools.partial(_jax_ragged, None),
            "jax ragged 1024": functools.partial(_jax_ragged, 1024),
        },
    }
    return best.get(platform, {}) | {"jax dense": functools.partial(_jax_dense, "xla")}


def _jax_dense(implementation: Literal["xla", "cudnn"], problem: Problem) -> Trial:
    def run(_: None, q: Any, k: Any, v: Any) -> tuple[Any, None]:
        # Its causal mask starts at the first key, so a decode must do without. That sees every key anyway.
        causal = problem.causal and problem.spans.queries > 1
        with jax.default_matmul_precision("highest" if q.dtype == np.float32 else "default"):
            return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=implementation), None

    inputs = problem.q, problem.kv[..., 0, :], problem.kv[..., 1, :]
    return Trial(run, None, inputs, problem.error, problem.setup.sizes.calls)


def _jax_ragged(keys: int | None, problem: Problem) -> Trial:
    """JAX's TPU kernel, with `keys` in a block, or with None its default tiles, which may not fit in memory."""
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    (requests, queries, context), dim = problem.spans, problem.heads.head_dim
    options: dict[str, Any] = {"sm_scale": dim**-0.5, "vmem_limit_bytes": _VMEM_BYTES}
    if keys is not None:
        pages_in_block = min(max(keys // problem.setup.page_size, 1), problem.shape.max_pages)
        options |= {"num_kv_pages_per_block": pages_in_block, "num_queries_per_block": min(requests * queries, 32)}

    def run(_: None, *arrays: Any) -> tuple[Any, None]:
        return ragged_paged_attention(*arrays, **options), None

    (pages, tables), (starts, _, contexts) = problem.pages(context), rows_of(problem.spans)
    bounds = np.append(starts, requests * queries).astype(np.int32)
    q, pages = problem.q.reshape(requests * queries, -1, dim), pages.reshape(*pages.shape[:2], -1, dim)
    inputs = q, pages, contexts, tables, bounds, np.array([requests], np.int32)
    return Trial(run, None, inputs, problem.error, problem.setup.sizes.calls)
