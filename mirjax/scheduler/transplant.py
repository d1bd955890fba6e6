"""Carries requests over to another engine, which a snapshot or a fork starts. Every function is pure."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.scheduler.commands import Cancel, Recompute, Submit
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.scheduler.requests import History, Phase, RequestState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome, Request, Role, frozen_ints


def unlink(config: ResolvedConfig, replicas: Replicas) -> Replicas:
    """The state for an engine that is paired with no other: it prefills its own requests, and none of another's."""
    states = tuple(dataclasses.replace(state, step_limit=None) for state in replicas.states)
    replicas = replicas._replace(states=states)
    requests = sorted((request for state in states for request in state.requests.values()), key=lambda one: one.id)
    for state in requests:
        if state.request.role is Role.DECODE:
            replicas = _with(config, replicas, state._replace(request=state.request._replace(role=Role.WHOLE)))
            replicas = Recompute(state.id).apply(config, replicas).replicas
    prefills = [state.id for state in requests if state.request.role is Role.PREFILL]
    return Cancel(prefills).apply(config, replicas).replicas


def fitted(config: ResolvedConfig, replicas: Replicas) -> Replicas:
    """The state for an engine whose steps may sample more tokens than those of the engine that it came from."""
    states = []
    for state in replicas.states:
        missing = config.page_size + config.lookahead - state.slots.recent_tokens.shape[1]
        recent = np.pad(state.slots.recent_tokens, ((0, 0), (0, max(missing, 0))))
        states.append(dataclasses.replace(state, slots=dataclasses.replace(state.slots, recent_tokens=recent).freeze()))
    return replicas._replace(states=tuple(states))


def resume(
    config: ResolvedConfig, replicas: Replicas, request: Request, output: Sequence[int], scored: int, history: History
) -> Transition:
    """Queues a request that has come so far elsewhere, to be recomputed. It ends at once if it is past a limit here."""
    # It has been accepted before, so a full queue does not refuse it.
    unlimited = config if config.max_waiting is None else dataclasses.replace(config, max_waiting=None)
    submitted = Submit([request]).apply(unlimited, replicas)
    if (found := submitted.replicas.find(request.id)) is None:
        return submitted
    state, tokens = found[1], frozen_ints(request.prompt, output, dtype=request.prompt.dtype)
    phase = Phase.PREEMPTED if state.phase is Phase.WAITING and history.admitted_at is not None else state.phase
    state = state._replace(tokens=tokens, scored=scored, history=history.recomputed(len(output)), phase=phase)
    replicas = _with(config, submitted.replicas, state)
    if len(tokens) >= state.limit:
        return Cancel([state.id], Outcome("length")).apply(config, replicas)
    if len(tokens) > replicas.states[0].cache.max_tokens:
        message = f"the prompt and its output have {len(tokens)} tokens, which is more than the pool; raise num_pages"
        return Cancel([state.id], Outcome.failure(ErrorCode.TOO_LARGE_FOR_POOL, message)).apply(config, replicas)
    return Transition(replicas)


def _with(config: ResolvedConfig, replicas: Replicas, new: RequestState) -> Replicas:
    """Replaces the request with that id, whose slot or place in the queue it keeps."""
    found = replicas.find(new.id)
    assert found is not None
    edit = Edit(config, replicas.states[found[0]])
    edit.preempted += (new.phase is Phase.PREEMPTED) - (found[1].phase is Phase.PREEMPTED)
    edit.store(new)
    return replicas.updated(config, {found[0]: edit.result()}).replicas
