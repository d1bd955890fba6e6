"""Prompt log-probabilities and embeddings, computed from the hidden states that a step leaves on the device."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mirjax.config import ResolvedConfig
from mirjax.models import Generator
from mirjax.runtime.batch_invariant import logits_apart, tile_rows
from mirjax.runtime.mesh import Grid
from mirjax.runtime.output import Readout, tops
from mirjax.runtime.pooling import span_totals
from mirjax.runtime.programs import ProgramSpec
from mirjax.runtime.resident import Resident, model_signature, with_weights
from mirjax.sampling import log_softmax, top_logprobs
from mirjax.sampling.options import clip_positive
from mirjax.scheduler import RequestState, Spans
from mirjax.scheduler.slots import true_rows
from mirjax.types.request import Tokens, frozen_ints

# Logits are computed for this many tokens at a time, so memory never holds a `[prompt length, vocab]` array.
_SLICE = 64


def reading_programs(config: ResolvedConfig, model: Generator, grid: Grid) -> dict[Hashable, ProgramSpec]:
    rows, score = _slice_rows(config, grid), _score_as_sampled if config.deterministic else _score
    hidden = grid.spread(jax.ShapeDtypeStruct((rows, model.config.width), np.float32))
    columns = grid.spread([jax.ShapeDtypeStruct((rows,), dtype) for dtype in (np.int32, np.float32, np.bool_)])
    return {
        "score": ProgramSpec(score, lambda: (*model_signature(model, grid, config), hidden, *columns), static=1),
        "norm": ProgramSpec(_norm, lambda: (*model_signature(model, grid), hidden), static=1),
    }


def wanted_rows(spans: Spans) -> list[tuple[int, RequestState, slice, range]]:
    """The spans with positions to score or pool: the row, the request, the packed-token slice and the positions."""
    found = []
    for row in true_rows(~spans.decoding):
        if spans.rows.records[row].request.reading is None:
            continue
        state, start, length, *_ = spans.span(row)
        if positions := range(max(state.unscored.start, start), min(state.unscored.stop, start + length)):
            shift = int(spans.lengths[:row].sum()) - start
            found.append((row, state, slice(shift + positions.start, shift + positions.stop), positions))
    return found


def read(
    config: ResolvedConfig, runner: Resident, spans: Sequence[Spans], hidden: Array, ids: Callable[[Tokens], Tokens]
) -> list[dict[int, Readout]]:
    """The prompt log-probabilities and pooled states, by replica and row. `ids` maps tokens to vocabulary ids."""
    readouts: list[dict[int, Readout]] = [{} for _ in spans]
    wanted = [(replica, *found) for replica, replica_spans in enumerate(spans) for found in wanted_rows(replica_spans)]
    if not wanted:
        return readouts
    pooled, scored, counts, places, by_replica = {}, {}, {}, {}, runner.placement.fetch(hidden)
    for replica, row, state, place, positions in wanted:
        key, states, reading = (replica, row), by_replica[replica][place], state.request.reading
        assert reading is not None
        places[key] = state.request, positions
        if reading.pooled:
            pooled[key] = (states,)
        else:
            counts[key] = state.request.params.top_logprobs
            options = np.float32(clip_positive(reading.temperature)), np.bool_(counts[key])
            targets = ids(frozen_ints(state.tokens[positions.start + 1 :], reading.beyond)[: len(positions)])
            scored[key] = states, targets, *(np.full(len(states), option) for option in options)

    size = _slice_rows(config, runner.placement) * runner.placement.split.replicas
    for key, (normed,) in _in_slices(runner, "norm", size, pooled).items():
        total = span_totals(runner.weights, *places[key], normed, exact=config.deterministic)
        readouts[key[0]][key[1]] = Readout(total=total, first=places[key][1].start)
    for key, (logprobs, greedy, *top) in _in_slices(runner, "score", size, scored).items():
        alternatives = tops(top[0], top[1], counts[key]) if counts[key] else ()
        readouts[key[0]][key[1]] = Readout(logprobs.tolist(), greedy.tolist(), alternatives, first=places[key][1].start)
    return readouts


def _slice_rows(config: ResolvedConfig, grid: Grid) -> int:
    return tile_rows(config, grid) or _SLICE


def _in_slices(
    runner: Resident, name: str, size: int, inputs: dict[tuple[int, int], tuple[Any, ...]]
) -> dict[tuple[int, int], tuple[np.ndarray, ...]]:
    """Runs a program over the rows of all inputs, `size` at a time across the replicas, and splits the results back."""
    if not inputs:
        return {}
    ends = np.cumsum([len(arrays[0]) for arrays in inputs.values()])
    index = np.minimum(np.arange(ends[-1] + -ends[-1] % size), ends[-1] - 1).reshape(-1, size)
    columns = [np.concatenate(column) for column in zip(*inputs.values(), strict=True)]
    outputs = [
        runner.programs.run(name, runner.weights.arrays, *(column[rows] for column in columns)) for rows in index
    ]
    wholes = (
        np.concatenate(np.concatenate(slices)) for slices in zip(*map(runner.placement.fetch, outputs), strict=True)
    )
    return dict(zip(inputs, zip(*(np.split(whole, ends)[:-1] for whole in wholes), strict=True), strict=True))


def _score(
    model: Any,
    weights: tuple[Array, ...],
    hidden: Float[Array, "tokens width"],
    targets: Int[Array, " tokens"],
    temperature: Float[Array, " tokens"],
    top: Bool[Array, " tokens"],
) -> tuple[Array, ...]:
    logits = with_weights(model, weights).logits(hidden)
    below = logits - logits.max(-1, keepdims=True)
    logprobs, at_target = jax.nn.log_softmax(below / temperature[:, None]), (np.arange(len(targets)), targets)
    return logprobs[at_target], below[at_target] == 0, *top_logprobs(lambda: logprobs, top)


def _score_as_sampled(
    model: Any,
    weights: tuple[Array, ...],
    hidden: Float[Array, "tile width"],
    targets: Int[Array, " tile"],
    temperature: Float[Array, " tile"],
    top: Bool[Array, " tile"],
) -> tuple[Array, ...]:
    """`_score` with the head and the softmax of a deterministic step."""
    logits = logits_apart(with_weights(model, weights), hidden)
    logprobs, at_target = log_softmax(logits, temperature), (np.arange(len(targets)), targets)
    return logprobs[at_target], logits[at_target] == logits.max(-1), *top_logprobs(lambda: logprobs, top)


def _norm(model: Any, weights: tuple[Array, ...], hidden: Float[Array, "tokens width"]) -> tuple[Array]:
    return (with_weights(model, weights).norm(hidden),)
