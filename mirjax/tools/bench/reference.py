"""Verifies an engine's log-probabilities against a forward pass with no KV cache, where transformers cannot run."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from scipy.special import log_softmax

from mirjax.tools.bench.engine import EngineRun, model_folder
from mirjax.tools.bench.report import Row
from mirjax.tools.bench.trial import Outcome
from mirjax.tools.bench.worker import Worker
from mirjax.training import load_model

# `forward(tokens, count)` returns the logits at the last `count` positions.
Forward = Callable[[np.ndarray, int], np.ndarray]
_HEAD_ROWS = 16_384


def verify_engines(worker: Worker, runs: Sequence[EngineRun]) -> None:
    if runs:
        worker.send("\nThe engines against a forward pass with no cache.")
    for run in runs:
        reference, make = ("NumPy", _numpy) if run.case.fields["model_type"] == "llama" else ("load_model", _cache_free)
        if worker.begin(run.check, reference, 2 * worker.setup.sizes.row_s):
            outcome = worker.attempt(functools.partial(_verify, run, make))
            # A reference that cannot run is no failure of the engine's.
            worker.send(Row(run.check, reference, outcome, ours=outcome.problem is None))


def _verify(run: EngineRun, make: Callable[[EngineRun], Forward]) -> Outcome:
    forward, logprobs = make(run), []
    # Later tokens have no effect on earlier ones, so padding lets all answers share one program.
    length = max(len(answer.tokens) for answer in run.answers)
    count = max(len(answer.logprobs) for answer in run.answers)
    for tokens, generated in run.answers:
        logits = forward(np.pad(tokens, (0, length - len(tokens)))[:-1], count)[: len(generated)]
        logprobs.append(log_softmax(logits, -1)[np.arange(len(generated)), tokens[-len(generated) :]])
    return run.compare(logprobs)


def _numpy(run: EngineRun) -> Forward:
    return DenseLlama(run.case.fields, run.weights.arrays()).logits


def _cache_free(run: EngineRun) -> Forward:
    """The forward pass of `load_model`. It shares no attention or recurrent kernel with the engine.

    Its experts run on `xla`.
    """
    with model_folder(run.case) as folder:
        graph, state = nnx.split(load_model(folder, dtype=run.dtype, weights=run.weights.arrays(), progress=False))

    @functools.partial(jax.jit, static_argnums=2)
    def forward(state: nnx.State, tokens: jax.Array, count: int) -> jax.Array:
        model = nnx.merge(graph, state)
        return model.logits(model.states(tokens)[-count:])

    return lambda tokens, count: np.asarray(forward(state, tokens, count))


class DenseLlama:
    """Llama's forward pass in NumPy, for the `config.json` in `fields`.

    `RandomWeights` gives every layer the same values, so only the first is converted to float32.
    """

    def __init__(self, fields: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> None:
        self._fields, self._weights, first = fields, weights, "model.layers.0."
        self._layer = {
            name.split(".")[-2]: array.astype(np.float32).T for name, array in weights.items() if name.startswith(first)
        }

    def logits(self, tokens: np.ndarray, count: int) -> np.ndarray:
        """The logits at the last `count` positions."""
        layer, x = self._layer, self._weights["model.embed_tokens.weight"][tokens].astype(np.float32)
        for _ in range(self._fields["num_hidden_layers"]):
            normed = self._norm(x) * layer["input_layernorm"]
            x = x + self._attend(*(normed @ layer[f"{name}_proj"] for name in "qkv")) @ layer["o_proj"]
            normed = self._norm(x) * layer["post_attention_layernorm"]
            gates = normed @ layer["gate_proj"]
            x = x + (gates / (1 + np.exp(-gates)) * (normed @ layer["up_proj"])) @ layer["down_proj"]
        x = self._norm(x[-count:]) * self._weights["model.norm.weight"].astype(np.float32)
        head = self._weights["lm_head.weight"]
        strips = np.split(head, range(_HEAD_ROWS, len(head), _HEAD_ROWS))
        return np.concatenate([x @ strip.astype(np.float32).T for strip in strips], axis=1)

    def _attend(self, *projected: np.ndarray) -> np.ndarray:
        length, kv_heads, dim = len(projected[0]), self._fields["num_key_value_heads"], self._fields["head_dim"]
        q, k, v = (array.reshape(length, kv_heads, -1, dim).transpose(1, 2, 0, 3) for array in projected)
        scores = np.where(np.tri(length, dtype=bool), self._rotate(q) @ self._rotate(k).mT / dim**0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).transpose(2, 0, 1, 3).reshape(length, -1)

    def _norm(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self._fields["rms_norm_eps"])

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        length, dim = x.shape[-2:]
        frequencies = self._fields["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
        angles = (np.arange(length)[:, None] * frequencies).astype(np.float32)
        (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
