"""Pools hidden states span by span, so that the embedding does not depend on how the prefill was chunked."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mirjax.runtime.resident import Weights
from mirjax.types.request import Reading, Request

# For each pooling mode, concatenated: the maximum of the hidden states, or a weighted sum of them.
Totals = Float[np.ndarray, " modes*width"]

# Multiples of this add up in float64 with no rounding, in any order.
_GRAIN = 2.0**-24


def span_totals(
    weights: Weights, request: Request, positions: range, states: Float[np.ndarray, "tokens width"], *, exact: bool
) -> Totals:
    """`pool_span`, or for a classification the logits, from the head of the `weights` that computed the states."""
    reading = request.reading
    assert reading is not None
    if not reading.classified:
        return pool_span(reading, positions, states, exact=exact)
    classifier = weights.classifier_under(request.lora)
    assert classifier is not None, "a call checks for a head, and no update takes it away"
    return classifier(states[0]).astype(np.float64)


def pool_span(reading: Reading, positions: range, states: Float[np.ndarray, "tokens width"], *, exact: bool) -> Totals:
    """The partial totals of one span's hidden states. With `exact`, totals of several spans add up with no rounding."""
    totals = []
    for mode in reading.modes:
        if mode == "max":
            totals.append(states.max(0))
            continue
        terms = states
        if mode == "first":
            terms = states[:1] if reading.first in positions else states[:0]
        elif mode == "last":
            terms = states[-1:] if reading.stop - 1 in positions else states[:0]
        elif mode == "weightedmean":
            terms = states * _position_weights(reading, positions)[:, None]
        if exact:
            terms = np.round(terms / _GRAIN) * _GRAIN
        totals.append(terms.sum(0, np.float64))
    return np.concatenate(totals, dtype=np.float64)


def pooled_vector(reading: Reading, spans: Sequence[Totals]) -> Float[np.ndarray, " modes*width"]:
    """Combines the totals of all of a prompt's spans into one vector per pooling mode, concatenated."""
    positions = range(reading.first, reading.stop)
    divisors = {
        "mean": len(positions),
        "mean_sqrt_len_tokens": len(positions) ** 0.5,
        "weightedmean": _position_weights(reading, positions).sum(),
    }
    by_mode = zip(reading.modes, np.split(np.stack(spans), len(reading.modes), axis=1), strict=True)
    return np.concatenate(
        [totals.max(0) if mode == "max" else totals.sum(0) / divisors.get(mode, 1) for mode, totals in by_mode]
    )


def _position_weights(reading: Reading, positions: range) -> Float[np.ndarray, " tokens"]:
    """Weights that rise with the position (arXiv 2202.08904). None exceeds 1, so sums over a long text stay exact."""
    return np.arange(positions.start + 1, positions.stop + 1) / reading.stop
