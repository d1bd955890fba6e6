"""Benchmarks of the gated delta rule, the recurrence of Gated DeltaNet layers."""

from typing import Any

import numpy as np

from mirjax.tools.bench.attention import rows_of
from mirjax.tools.bench.setup import Setup, Spans
from mirjax.tools.bench.trial import Backends, Cost, Trial, noise, relative_error
from mirjax_kernels import DeltaState, RaggedBatch, delta_reference, delta_state_shapes, gated_delta
from mirjax_kernels.recurrent.layout import DeltaShape
from mirjax_kernels.recurrent.selection import GATED_DELTA

_TAPS = 4


def backends(setup: Setup) -> Backends:
    heads, key_heads, dim = setup.sizes.delta_heads
    return Backends.of(GATED_DELTA, [DeltaShape(key_heads, heads, dim, dim, _TAPS)], setup)


def cost(setup: Setup, spans: Spans) -> Cost:
    """The cost of the plain recurrence: three products with the state for each token. A chunked kernel does more."""
    heads, key_heads, dim = setup.sizes.delta_heads
    accesses = 2 if spans.context > spans.queries else 1  # A new prompt writes its state, and reads none.
    states = accesses * spans.requests * heads * dim * dim
    tokens = spans.requests * spans.queries
    moved = 4 * states + tokens * dim * ((2 * key_heads + heads) * setup.dtype.itemsize + 4 * heads)
    return Cost(moved, 6 * tokens * heads * dim * dim, np.dtype(np.float32))


def trial(name: str, setup: Setup, spans: Spans) -> Trial:
    (heads, key_heads, dim), rng = setup.sizes.delta_heads, np.random.default_rng(0)
    tokens, channels = spans.requests * spans.queries, (2 * key_heads + heads) * dim
    x, weight = noise(rng, (tokens, channels), setup.dtype), noise(rng, (_TAPS, channels), np.float32, 0.5)
    log_decay, beta = -0.1 * rng.random((tokens, heads), np.float32), rng.random((tokens, heads), np.float32)
    shapes = delta_state_shapes(spans.requests, key_heads, heads, dim, dim, _TAPS)
    state = DeltaState._make(noise(rng, leaf.shape, leaf.dtype) for leaf in shapes)

    def batch(spans: Spans) -> RaggedBatch:
        slots: Any = np.arange(spans.requests, dtype=np.int32)[:, None]
        return RaggedBatch(*rows_of(spans), slots)

    def run(state: DeltaState, x: Any, log_decay: Any, beta: Any, weight: Any, batch: Any) -> tuple[Any, DeltaState]:
        options = {"implementation": name, "interpret": setup.config.interpret}
        return gated_delta(x, log_decay, beta, weight, state, batch, max_query_len=spans.queries, **options)

    def error(out: np.ndarray) -> float:
        """Checks the last request. Each call continues from the previous call's state, unless it starts a prompt."""
        last_state = DeltaState._make(leaf[-1:] for leaf in state)
        inputs = [array[-spans.queries :] for array in (x, log_decay, beta)]
        for _ in range(setup.sizes.calls if spans.context > spans.queries else 1):
            wanted, last_state = delta_reference(*inputs, weight, last_state, batch(spans._replace(requests=1)))  # type: ignore[call-arg, arg-type]
        return relative_error(out[-spans.queries :], wanted) if np.isfinite(out).all() else float("nan")

    return Trial(run, state, (x, log_decay, beta, weight, batch(spans)), error, setup.sizes.calls)
