"""Reads results from a prompt's hidden states: its own tokens' log-probabilities, or an embedding."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mirjax.models import Generator
from mirjax.request import Tokens
from mirjax.runtime.output import Readout, tops
from mirjax.runtime.programs import Programs, Recipe
from mirjax.runtime.step import model_signature, with_weights
from mirjax.sampling import likeliest
from mirjax.sampling.options import factor
from mirjax.scheduler import Span

# Logits are made for so many tokens at a time, so memory never holds a prompt's length times the vocabulary.
_SLICE = 64


def reading_recipes(model: Generator) -> dict[Hashable, Recipe]:
    hidden = jax.ShapeDtypeStruct((_SLICE, model.config.width), np.float32)
    columns = [jax.ShapeDtypeStruct((_SLICE,), dtype) for dtype in (np.int32, np.float32, np.bool_)]
    return {
        "score": (_score, lambda: (*model_signature(model), hidden, *columns)),
        "norm": (_norm, lambda: (*model_signature(model), hidden)),
    }


def wanted_rows(spans: Sequence[Span]) -> dict[int, tuple[slice, range]]:
    """For each span that has positions to read: where they lie among the packed tokens, and which they are."""
    found, start = {}, 0
    for index, span in enumerate(spans):
        wanted = span.state.unscored
        if own := range(max(wanted.start, span.start), min(wanted.stop, span.start + span.length)):
            found[index] = slice(start + own.start - span.start, start + own.stop - span.start), own
        start += span.length
    return found


def read(
    programs: Programs, weights: list[Array], spans: Sequence[Span], hidden: Array, ids: Callable[[Tokens], Tokens]
) -> dict[int, Readout]:
    """By the span's index. The spans of a step share slices. `ids` gives tokens as the vocabulary has them."""
    pooled, scored = {}, {}
    for index, (rows, positions) in wanted_rows(spans).items():
        state, states = spans[index].state, np.asarray(hidden)[rows]
        reading = state.request.reading
        assert reading is not None
        if reading.pooled:
            pooled[index] = (states,)
        else:
            options = np.float32(factor(reading.temperature)), np.bool_(state.request.params.top_logprobs)
            targets = ids(state.tokens[positions.start + 1 : positions.stop + 1])
            scored[index] = states, targets, *(np.full(len(states), each) for each in options)

    readouts = {}
    for index, (normed,) in _in_slices(lambda *rows: programs["norm"](weights, *rows), pooled).items():
        readouts[index] = Readout(total=normed.sum(0, np.float64))
    for index, (logprobs, greedy, *top) in _in_slices(lambda *rows: programs["score"](weights, *rows), scored).items():
        count = spans[index].state.request.params.top_logprobs
        readouts[index] = Readout(logprobs.tolist(), greedy.tolist(), tops(top[0], top[1], count) if count else ())
    return readouts


def _in_slices(program: Callable[..., Any], inputs: dict[int, tuple[Any, ...]]) -> dict[int, tuple[np.ndarray, ...]]:
    """Runs a program over the rows of all the inputs together, and gives each its own back."""
    if not inputs:
        return {}
    ends = np.cumsum([len(each[0]) for each in inputs.values()])
    index = np.minimum(np.arange(ends[-1] + -ends[-1] % _SLICE), ends[-1] - 1).reshape(-1, _SLICE)
    columns = [np.concatenate(column) for column in zip(*inputs.values(), strict=True)]
    outputs = [program(*(column[rows] for column in columns)) for rows in index]
    parts = (np.split(np.concatenate(column), ends)[:-1] for column in zip(*outputs, strict=True))
    return dict(zip(inputs, zip(*parts, strict=True), strict=True))


@functools.partial(jax.jit, static_argnames="model")
def _score(
    model: Any,
    weights: list[Array],
    hidden: Float[Array, "tokens width"],
    targets: Int[Array, " tokens"],
    temperature: Float[Array, " tokens"],
    top: Bool[Array, " tokens"],
) -> tuple[Array, ...]:
    logits = with_weights(model, weights).logits(hidden)
    below = logits - logits.max(-1, keepdims=True)
    logprobs, own = jax.nn.log_softmax(below / temperature[:, None]), (np.arange(len(targets)), targets)
    return logprobs[own], below[own] == 0, *likeliest(lambda: logprobs, top)


@functools.partial(jax.jit, static_argnames="model")
def _norm(model: Any, weights: list[Array], hidden: Float[Array, "tokens width"]) -> tuple[Array]:
    return (with_weights(model, weights).norm(hidden),)
