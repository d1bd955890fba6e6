"""An engine with random weights, checked and timed through `generate`, so that all the host's work counts."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mirjax.bench.llama import RandomLlama
from mirjax.bench.setup import Setup, Spans
from mirjax.bench.trial import Cost, Outcome, sample
from mirjax.completion import Completion
from mirjax.engine import LLM
from mirjax.errors import MirjaxError, OutOfMemoryError
from mirjax.params import SamplingParams

_CHECKED_PROMPT, _CHECKED_OUTPUT = 24, 8
# In nats. Through 32 narrow layers, bfloat16 misses by 0.01 and int8 by 0.08, but attention with no scores by 0.6.
_EXACT_LIMIT, _ROUNDED_LIMIT = 1e-3, 0.3


@contextlib.contextmanager
def running(setup: Setup, model: RandomLlama) -> Iterator[LLM]:
    """With a pool just large enough for the work, and in int8 if the weights would not fit otherwise."""
    sizes, page = setup.sizes, setup.page_size
    checked = Spans(1, 1, _CHECKED_PROMPT + _CHECKED_OUTPUT)
    lengths = {spans: spans.context + sizes.new_tokens for spans in (*sizes.engine, checked)}
    config = setup.config.replace(
        max_model_len=max(lengths.values()),
        max_num_seqs=max(spans.requests for spans in lengths),
        # A request also copies the last page of its cached prompt.
        num_pages=max(spans.requests * (-(-length // page) + 2) for spans, length in lengths.items()),
        admission_reserve=0,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model.config()))
        llm = None
        with contextlib.suppress(*[OutOfMemoryError] * (not config.quantization)):
            llm = LLM(folder, config, weights=model.weights())
        with llm or LLM(folder, config, weights=model.weights(), quantization="int8") as llm:
            yield llm


def check(llm: LLM, model: RandomLlama) -> Outcome:
    """The log-probabilities of a prefill and some decodes, against the dense pass."""
    (prompt,) = _prompts(llm, 1, _CHECKED_PROMPT)
    (found,) = _generate(llm, [prompt], _CHECKED_OUTPUT)
    error = np.abs(model.logprobs(prompt + found.token_ids, _CHECKED_OUTPUT) - found.logprobs).max()
    exact = llm.config.dtype == "float32" and not llm.config.quantization
    return Outcome((), float(error), _EXACT_LIMIT if exact else _ROUNDED_LIMIT)


def cost(setup: Setup, spans: Spans, *, int8: bool) -> Cost:
    """Of one pass through the model: a whole prefill, or the mean step of a decode."""
    spec, (requests, queries, context), itemsize = setup.sizes.model, spans, setup.dtype.itemsize
    keys = context + (setup.sizes.new_tokens - 1) / 2 * (queries == 1)
    weights = (spec.layer_weights + spec.head_weights) * (1 if int8 else itemsize)
    attention = 2 * spec.layers * spec.heads * spec.head_dim * queries * (keys - (queries - 1) / 2)
    products = queries * spec.layer_weights + spec.head_weights + attention
    return Cost(weights + requests * keys * spec.values_per_token * itemsize, 2 * requests * products, setup.dtype)


def measure(llm: LLM, setup: Setup, spans: Spans) -> Outcome:
    """A prefill starts from a cold cache. A decode finds its prompts cached, so each of its passes takes one token."""
    prompts, decoding = _prompts(llm, spans.requests, spans.context), spans.phase == "decode"
    passes = setup.sizes.new_tokens if decoding else 1

    def run() -> None:
        if not decoding:
            llm.clear_cache()
        for each in _generate(llm, prompts, passes):
            if each.preemptions or each.cached_tokens != spans.context - spans.queries:
                raise MirjaxError("a request computed other tokens than were counted, so the time would mean nothing")

    llm.clear_cache()
    if decoding:
        _generate(llm, prompts, 1)
    run()  # It compiles.
    return Outcome(tuple(each / passes for each in sample(run, setup.samples)))


def _prompts(llm: LLM, count: int, length: int) -> list[list[int]]:
    return np.random.default_rng(length).integers(llm.vocab_size, size=(count, length)).tolist()


def _generate(llm: LLM, prompts: list[list[int]], tokens: int) -> list[Completion]:
    completions = llm.generate(prompts, SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True))
    if error := next((each.error for each in completions if each.error), None):
        raise MirjaxError(error)
    return completions
