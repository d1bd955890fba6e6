"""Judges an engine's log-probabilities where transformers cannot, by a forward pass with no cache."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax import nnx
from scipy.special import log_softmax

from mirjax.checkpoints import load_model
from mirjax.tools.bench.engine import EngineRun, model_folder
from mirjax.tools.bench.llama import DenseLlama
from mirjax.tools.bench.report import Row
from mirjax.tools.bench.trial import Outcome
from mirjax.tools.bench.worker import Worker

# The logits after the last so many of some tokens.
Forward = Callable[[np.ndarray, int], np.ndarray]


def judge_engines(worker: Worker, runs: Sequence[EngineRun]) -> None:
    if runs:
        worker.send("\nThe engines against a forward pass with no cache.")
    for run in runs:
        judge, make = ("NumPy", _numpy) if run.case.fields["model_type"] == "llama" else ("load_model", _cache_free)
        if worker.begin(run.check, judge, 2 * worker.setup.sizes.row_s):
            outcome = worker.attempt(functools.partial(_judge, run, make))
            # A judge that cannot run says nothing against the engine.
            worker.send(Row(run.check, judge, outcome, ours=outcome.problem is None))


def _judge(run: EngineRun, make: Callable[[EngineRun], Forward]) -> Outcome:
    forward, logprobs = make(run), []
    # Later tokens have no effect on earlier ones, so padding lets all answers share one program.
    length = max(len(answer.tokens) for answer in run.answers)
    count = max(len(answer.logprobs) for answer in run.answers)
    for tokens, own in run.answers:
        logits = forward(np.pad(tokens, (0, length - len(tokens)))[:-1], count)[: len(own)]
        logprobs.append(log_softmax(logits, -1)[np.arange(len(own)), tokens[-len(own) :]])
    return run.compare(logprobs)


def _numpy(run: EngineRun) -> Forward:
    return DenseLlama(run.case.fields, run.weights.arrays()).logits


def _cache_free(run: EngineRun) -> Forward:
    """The trainer's pass. Its attention and its recurrence are its own, and its experts are on `xla`."""
    with model_folder(run.case) as folder:
        graph, state = nnx.split(load_model(folder, dtype=run.dtype, weights=run.weights.arrays(), progress=False))

    @functools.partial(jax.jit, static_argnums=2)
    def forward(state: nnx.State, tokens: jax.Array, count: int) -> jax.Array:
        model = nnx.merge(graph, state)
        return model.logits(model.states(tokens)[-count:])

    return lambda tokens, count: np.asarray(forward(state, tokens, count))
