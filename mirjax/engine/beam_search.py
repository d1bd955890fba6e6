"""Beam search, on top of forks. It finds the beams of transformers' `generate`, with `early_stopping=False`.

Each round runs every beam for one token, and forks the best continuations. Those share their parents' pages.
"""

import collections
import dataclasses
from collections.abc import Generator, Sequence
from typing import NamedTuple

from mirjax.engine.handle import Handle
from mirjax.engine.shell import Shell
from mirjax.frontend import Input
from mirjax.types.outputs import Completion
from mirjax.types.params import MAX_TOP_LOGPROBS, SamplingParams

# Yields the requests that it waits for, and returns the best beams.
Search = Generator[list[Handle], None, list[Completion]]


class _Beam:
    """A request that runs for one token, and the likeliest values of that token that are known."""

    def __init__(self, handle: Handle, total: float) -> None:
        self.handle, self.total = handle, total
        self.next_tokens: dict[int, float] = {}
        self.has_more = True

    def take(self, completion: Completion, params: SamplingParams) -> None:
        found = completion.top_logprobs[-1] if completion.top_logprobs else {}
        new = {token: logprob for token, logprob in found.items() if token not in self.next_tokens}
        self.next_tokens |= dict.fromkeys(new, 0.0) if _is_forced(completion, self.handle.submission.source) else new
        self.has_more = len(new) == params.top_logprobs


class _Choice(NamedTuple):
    """One round's new beams, the continuations that end there with their totals, and the beams that may hide better."""

    running: list[_Beam]
    ended: list[tuple[float, Handle]]
    unsure: list[_Beam]


def search_params(params: SamplingParams, width: int, max_tokens: int) -> SamplingParams:
    """The params of every beam. One more than `width` continuations leaves that many if one of them ends."""
    top = max(min(width + 1, MAX_TOP_LOGPROBS), params.top_logprobs)
    fixed = {"n": 1, "temperature": 0, "logprobs_mode": "unnormalized"}
    return dataclasses.replace(params, max_tokens=max_tokens, top_logprobs=top, **fixed)  # type: ignore[arg-type]


def beam_search(
    shell: Shell, sources: Sequence[Input], width: int, length_penalty: float, top_logprobs: int
) -> list[Completion]:
    """`width` completions for each input, the best first. As many inputs as fill a batch are searched at a time."""
    config = shell.core.config
    batch = min(config.max_num_seqs, config.max_waiting or config.max_num_seqs) * config.data_parallel_size
    waiting = collections.deque(enumerate(sources))
    running: dict[int, Search] = {}
    results: dict[int, list[Completion]] = {}
    while waiting or running:
        while waiting and len(running) < max(batch // width, 1):
            index, source = waiting.popleft()
            running[index] = _search(shell, shell.bind(source), index, width, length_penalty)
        handles = []
        for index, search in list(running.items()):
            try:
                handles += next(search)
            except StopIteration as end:
                results[index] = end.value
                del running[index]
        at_once = len(handles) if config.max_waiting is None else batch
        for start in range(0, len(handles), max(at_once, 1)):
            shell.run(handles[start : start + at_once])
    return [_with_top(completion, top_logprobs) for index in range(len(sources)) for completion in results[index]]


def _search(shell: Shell, source: Input, index: int, width: int, length_penalty: float) -> Search:
    beams = [_Beam(shell.handle(source.with_request(max_new_tokens=1), index, keep_pieces=False), 0.0)]
    finished: list[tuple[float, Handle]] = []
    length, timeout, began = 0, source.prompt.timeout_s, shell.core.clock.now()
    while beams:
        length += 1
        asked = {beam: beam.handle for beam in beams}
        while asked:
            yield list(asked.values())
            for beam, handle in asked.items():
                if (completion := handle.result()).error is not None:
                    return [dataclasses.replace(completion, sample_index=rank) for rank in range(width)]
                beam.take(completion, source.params)
            if timeout is not None:
                left = max(began + timeout - shell.core.clock.now(), 0)
                source = source._replace(prompt=dataclasses.replace(source.prompt, timeout_s=left))
            choice = _choose(shell, source, beams, width)
            asked = {beam: _without_known_tokens(shell, source, beam, length) for beam in choice.unsure}

        finished += [(total / length**length_penalty, handle) for total, handle in choice.ended]
        finished = sorted(finished, key=lambda scored: -scored[0])[:width]
        beams = choice.running
        if beams and len(finished) == width and beams[0].total / length**length_penalty <= finished[-1][0]:
            break
    yield [handle for _, handle in finished]
    return [
        dataclasses.replace(handle.result(), sample_index=rank, beam_score=score)
        for rank, (score, handle) in enumerate(finished)
    ]


def _choose(shell: Shell, source: Input, beams: Sequence[_Beam], width: int) -> _Choice:
    """Takes continuations from the best on, until `width` go on. One that ends counts only among the first `width`."""
    candidates = [(beam.total + logprob, beam, token) for beam in beams for token, logprob in beam.next_tokens.items()]
    choice = _Choice([], [], [])
    # Like transformers, it looks no further than would leave `width` if every beam's end tokens came first.
    stop_tokens = source.request.stop_tokens
    ranked = sorted(candidates, key=lambda candidate: -candidate[0])[: width * max(1 + len(stop_tokens), 2)]
    for rank, (total, beam, token) in enumerate(ranked):
        if rank < width or token not in stop_tokens:
            branch = shell.branch(beam.handle, 0, None).with_last_token(token, beam.next_tokens[token])
            child = shell.child(branch, source, max_new_tokens=1, keep_pieces=False)
            if child.samples[0].ending is None:
                choice.running.append(_Beam(child, total))
            elif rank < width:
                choice.ended.append((total, child))
        # If the best `width` all end, no other can do better.
        if width in (len(choice.running), len(choice.ended)):
            break
        if beam.has_more and token == next(reversed(beam.next_tokens)):
            choice.unsure.append(beam)
    return choice


def _without_known_tokens(shell: Shell, source: Input, beam: _Beam, length: int) -> Handle:
    """Runs a beam's token again with the known ones banned, which changes no other's log-probability."""
    bias = {**(source.params.logit_bias or {}), **dict.fromkeys(beam.next_tokens, -float("inf"))}
    banned = source.with_request(params=dataclasses.replace(source.params, logit_bias=bias))
    return shell.child(shell.branch(beam.handle, 0, length - 1), banned, max_new_tokens=1, keep_pieces=False)


def _is_forced(completion: Completion, source: Input) -> bool:
    """Whether the last token was a forced one, which costs nothing."""
    params, count = source.params, len(completion.token_ids)
    begins = params.forced_bos_token_id and len(source.sequence) + count == 2
    return bool(begins or (params.forced_eos_token_id and count == params.max_tokens)) and not params.constrained


def _with_top(completion: Completion, count: int) -> Completion:
    """With as many of the likeliest tokens as the caller asked for."""

    def cut(tops: list | None) -> list | None:
        return [top and dict(list(top.items())[:count]) for top in tops] if count and tops is not None else None

    return dataclasses.replace(
        completion, top_logprobs=cut(completion.top_logprobs), prompt_top_logprobs=cut(completion.prompt_top_logprobs)
    )
