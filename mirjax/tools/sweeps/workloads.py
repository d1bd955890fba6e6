"""A sweep's load generator: sends prompts, or a trace filled with random tokens, to a real engine."""

import collections
import dataclasses
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mirjax.engine.handle import Handle
from mirjax.frontend import is_conversation, prompts_of
from mirjax.llm import LLM
from mirjax.simulation import Record, Synthetic, TraceRequest
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.outputs import Completion
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.request import Outcome


def trace_of(trace: Any, seed: int | None) -> Any:
    """Turns a dict into a `Synthetic` workload, seeded by default with the run's seed. Any other trace is kept."""
    return Synthetic(**{"seed": seed or 0, **trace}) if isinstance(trace, Mapping) else trace


def send_prompts(llm: LLM, prompts: Any, params: SamplingParams) -> list[Record]:
    """Submits all the prompts at once, and waits for them."""
    chats = isinstance(prompts, list | tuple) and any(map(is_conversation, prompts))
    if is_conversation(prompts):
        prompts = [prompts]
    elif not chats:
        prompts = prompts_of(prompts)
    if not prompts:
        raise InvalidArgumentError("prompts is empty; give at least one")
    start = time.perf_counter()
    sent = [(llm.submit(prompt, params), time.perf_counter() - start) for prompt in prompts]
    return [_record(completion, 0.0, at) for handle, at in sent for completion in handle.completions()]


def send_trace(
    llm: LLM, requests: Sequence[TraceRequest], params: SamplingParams, time_scale: float, seed: int | None
) -> list[Record]:
    """Submits each request at its arrival time, or later if its prompt holds an output that is not ready.

    Latencies count from the arrival time in either case.
    """
    arrivals = [(request.arrival_s - requests[0].arrival_s) * time_scale for request in requests]
    source, sent = _RandomPrompts(llm.vocab_size, requests, seed), dict[int, tuple[Handle, float]]()
    coming, due, live = collections.deque(range(len(requests))), list[int](), collections.deque[Handle]()
    start = time.perf_counter()
    while coming or due:
        while coming and arrivals[coming[0]] <= time.perf_counter() - start:
            due.append(coming.popleft())
        for index in due:
            if all(other in sent and sent[other][0].done() for other in source.needs[index].values()):
                outputs = {
                    name: sent[other][0].completions()[0].token_ids for name, other in source.needs[index].items()
                }
                handle = llm.submit(source.prompt(index, outputs), _for_length(params, requests[index].output_tokens))
                sent[index] = handle, time.perf_counter() - start
                live.append(handle)
        due = [index for index in due if index not in sent]
        while live and live[0].done():
            live.popleft()
        if live:
            llm.step(ahead=True)
        elif coming and not due:
            time.sleep(max(start + arrivals[coming[0]] - time.perf_counter(), 0))
    return [
        _record(completion, arrivals[index], at)
        for index, (handle, at) in sorted(sent.items())
        for completion in handle.completions()
    ]


class _RandomPrompts:
    """The prompts of a trace, with random tokens for each block, drawn before the clock starts.

    Attributes:
        needs: For each request, the earlier requests whose outputs are in its prompt, by the block's name.
    """

    def __init__(self, vocab_size: int, requests: Sequence[TraceRequest], seed: int | None) -> None:
        random, lengths = np.random.default_rng(abs(seed or 0)), dict[Hashable, int]()
        self._requests, self.needs, producers = requests, list[dict[Hashable, int]](), dict[Hashable, int]()
        for index, request in enumerate(requests):
            self.needs.append({name: producers[name] for name, _ in request.blocks if name in producers})
            lengths |= {name: max(tokens, lengths.get(name, 0)) for name, tokens in request.blocks}
            if request.output_name is not None:
                producers[request.output_name] = index
        self._blocks = {name: random.integers(vocab_size, size=size, dtype=np.int32) for name, size in lengths.items()}
        rests = (request.prompt_tokens - sum(block.tokens for block in request.blocks) for request in requests)
        self._suffixes = [random.integers(vocab_size, size=size, dtype=np.int32) for size in rests]

    def prompt(self, index: int, outputs: Mapping[Hashable, list[int]]) -> Prompt:
        request, tokens = self._requests[index], []
        for name, length in request.blocks:
            known = outputs.get(name, [])[:length]
            tokens += known + self._blocks[name][len(known) : length].tolist()
        queueing = {name: getattr(request, name) for name in ("context_key", "priority", "timeout_s")}
        return Prompt(token_ids=tokens + self._suffixes[index].tolist(), **queueing)


def _for_length(params: SamplingParams, tokens: int) -> SamplingParams:
    return dataclasses.replace(params, max_tokens=tokens, min_tokens=0, ignore_eos=True)


def _record(completion: Completion, arrival_s: float, submitted_s: float) -> Record:
    timings, late = completion.timings, submitted_s - arrival_s
    return Record(
        arrival_s=arrival_s,
        queue_s=None if timings.queue_s is None else late + timings.queue_s,
        first_token_s=None if timings.first_token_s is None else late + timings.first_token_s,
        total_s=late + timings.total_s,
        prompt_tokens=len(completion.prompt_token_ids),
        cached_tokens=completion.cached_tokens,
        cache_source=completion.cache_source,
        output_tokens=len(completion.token_ids),
        preemptions=completion.preemptions,
        outcome=Outcome(completion.finish_reason, completion.error_code, completion.error),
    )
