"""Requests go on in another engine, which a snapshot or a fork starts. Every function is pure."""

import dataclasses
from collections.abc import Sequence

from mirjax.config import ResolvedConfig
from mirjax.scheduler import replicas
from mirjax.scheduler.replicas import Next, Replicas
from mirjax.scheduler.state import History, Phase, RequestState
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome, Request, Role, frozen_ints


def unlink(config: ResolvedConfig, state: Replicas) -> Replicas:
    """The state for an engine with no links: it prefills all its own requests, and none of another's."""
    state = state._replace(states=tuple(dataclasses.replace(replica, step_limit=None) for replica in state.states))
    requests = sorted((own for each in state.states for own in each.requests.values()), key=lambda own: own.id)
    for own in (own for own in requests if own.request.role is Role.DECODE):
        state = _with(state, own._replace(request=own.request._replace(role=Role.WHOLE)))
        state, _ = replicas.recompute(config, state, own.id)
    return replicas.cancel(config, state, [own.id for own in requests if own.request.role is Role.PREFILL])[0]


def resume(
    config: ResolvedConfig, state: Replicas, request: Request, output: Sequence[int], scored: int, history: History
) -> Next:
    """Queues a request that has come so far elsewhere, to be recomputed. It ends at once if it is past a limit here."""
    # It has been let in before.
    door = config if config.max_waiting is None else dataclasses.replace(config, max_waiting=None)
    state, refused = replicas.submit(door, state, request)
    if (found := state.find(request.id)) is None:
        return state, refused
    own, tokens = found[1], frozen_ints(request.prompt, output, dtype=request.prompt.dtype)
    phase = Phase.PREEMPTED if own.phase is Phase.WAITING and history.admitted_at is not None else own.phase
    state = _with(state, own._replace(tokens=tokens, scored=scored, history=history, phase=phase))
    if len(tokens) >= own.limit:
        return replicas.cancel(config, state, [own.id], Outcome("length"))
    if len(tokens) > state.states[0].cache.max_tokens:
        message = f"the prompt and its output have {len(tokens)} tokens, which is more than the pool; raise num_pages"
        return replicas.cancel(config, state, [own.id], Outcome.failure(ErrorCode.TOO_LARGE_FOR_POOL, message))
    return state, ()


def _with(state: Replicas, new: RequestState) -> Replicas:
    """In place of the request with its id, whose slot or place in the queue it keeps."""
    states = list(state.states)
    for index, each in enumerate(states):
        if (old := each.requests.get(new.id)) is not None:
            preempted = each.preempted + (new.phase is Phase.PREEMPTED) - (old.phase is Phase.PREEMPTED)
            states[index] = dataclasses.replace(each, requests=each.requests.insert(new.id, new), preempted=preempted)
    return state._replace(states=tuple(states))
