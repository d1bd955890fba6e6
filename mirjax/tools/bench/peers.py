"""JAX's own attention on the same problems. None of it writes K and V, and only a TPU's reads them from pages."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from mirjax.tools.bench.attention import Problem, rows_of
from mirjax.tools.bench.trial import Trial

# Below the 64 MiB of a TPU v5p, which has the least.
_VMEM_BYTES = 60 << 20


def peers_of(platform: str) -> dict[str, Callable[[Problem], Trial]]:
    """The best first. The others stand in where it cannot run, as cuDNN's attention cannot on a T4."""
    best: dict[str, dict[str, Callable[[Problem], Trial]]] = {
        "gpu": {"jax cudnn": functools.partial(_dense, "cudnn")},
        "tpu": {"jax ragged": functools.partial(_ragged, None), "jax ragged 1024": functools.partial(_ragged, 1024)},
    }
    return best.get(platform, {}) | {"jax dense": functools.partial(_dense, "xla")}


def _dense(implementation: Literal["xla", "cudnn"], problem: Problem) -> Trial:
    def run(_: None, q: Any, k: Any, v: Any) -> tuple[Any, None]:
        # Its causal mask starts at the first key, so a decode must do without. That sees every key anyway.
        causal = problem.causal and problem.spans.queries > 1
        with jax.default_matmul_precision("highest" if q.dtype == np.float32 else "default"):
            return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=implementation), None

    inputs = problem.q, problem.kv[..., 0, :], problem.kv[..., 1, :]
    return Trial(run, None, inputs, problem.error, problem.setup.sizes.calls)


def _ragged(keys: int | None, problem: Problem) -> Trial:
    """With so many `keys` in a block, or with the tiles of JAX's own table, whose default may not fit in memory."""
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
