"""The gated delta rule to measure."""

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
    """Of the plain recurrence, which has three products with the state for each token. Chunks multiply more."""
    heads, key_heads, dim = setup.sizes.delta_heads
    states = spans.requests * heads * dim * dim * (1 + (spans.context > spans.queries))
    tokens = spans.requests * spans.queries
    moved = 4 * states + tokens * dim * ((2 * key_heads + heads) * setup.dtype.itemsize + 4 * heads)
    return Cost(moved, 6 * tokens * heads * dim * dim, np.dtype(np.float32))


def trial(name: str, setup: Setup, spans: Spans) -> Trial:
    (heads, key_heads, dim), rng = setup.sizes.delta_heads, np.random.default_rng(0)
    tokens, channels = spans.requests * spans.queries, (2 * key_heads + heads) * dim
    x, weight = noise(rng, (tokens, channels), setup.dtype), noise(rng, (_TAPS, channels), np.float32, 0.5)
    log_decay, beta = -0.1 * rng.random((tokens, heads), np.float32), rng.random((tokens, heads), np.float32)
    shapes = delta_state_shapes(spans.requests, key_heads, heads, dim, dim, _TAPS)
    state = DeltaState._make(noise(rng, each.shape, each.dtype) for each in shapes)

    def batch(spans: Spans) -> RaggedBatch:
        slots: Any = np.arange(spans.requests, dtype=np.int32)[:, None]
        return RaggedBatch(*rows_of(spans), slots)

    def run(state: DeltaState, x: Any, log_decay: Any, beta: Any, weight: Any, batch: Any) -> tuple[Any, DeltaState]:
        options = {"implementation": name, "interpret": setup.config.interpret}
        return gated_delta(x, log_decay, beta, weight, state, batch, max_query_len=spans.queries, **options)

    def error(out: np.ndarray) -> float:
        """Of the last request. Each call goes on from the state of the one before, unless it starts a prompt."""
        own, inputs = DeltaState._make(each[-1:] for each in state), [a[-spans.queries :] for a in (x, log_decay, beta)]
        for _ in range(setup.sizes.calls if spans.context > spans.queries else 1):
            wanted, own = delta_reference(*inputs, weight, own, batch(spans._replace(requests=1)))  # type: ignore[call-arg, arg-type]
        return relative_error(out[-spans.queries :], wanted) if np.isfinite(out).all() else float("nan")

    return Trial(run, state, (x, log_decay, beta, weight, batch(spans)), error, setup.sizes.calls)
