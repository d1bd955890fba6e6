"""The log-probabilities of a prompt's own tokens, from its hidden states."""

import functools
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mirjax.models import Decoder
from mirjax.runtime.programs import Programs, Recipe
from mirjax.runtime.step import model_signature

# Logits are made for so many tokens at a time, so memory never holds a prompt's length times the vocabulary.
_SLICE = 64


def score_recipe(model: Decoder) -> Recipe:
    hidden = jax.ShapeDtypeStruct((_SLICE, model.config.width), np.float32)
    return _score, lambda: (*model_signature(model), hidden, jax.ShapeDtypeStruct((_SLICE,), np.int32))


def score(
    programs: Programs, weights: list[Array], hidden: Float[np.ndarray, "tokens width"], targets: np.ndarray
) -> list[float]:
    padding = -len(targets) % _SLICE
    states = np.pad(hidden, [(0, padding), (0, 0)]).reshape(-1, _SLICE, hidden.shape[1])
    slices = zip(states, np.pad(targets, (0, padding)).reshape(-1, _SLICE), strict=True)
    return np.concatenate([programs["score"](weights, *each) for each in slices])[: len(targets)].tolist()


@functools.partial(jax.jit, static_argnames="model")
def _score(
    model: Any, weights: list[Array], hidden: Float[Array, "tokens width"], targets: Int[Array, " tokens"]
) -> Float[Array, " tokens"]:
    graph, structure = model
    logprobs = jax.nn.log_softmax(nnx.merge(graph, structure.unflatten(weights)).logits(hidden))
    return logprobs[np.arange(len(targets)), targets]
