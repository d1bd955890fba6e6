"""Waiting requests get a slot, their cached prefix, and pages for all the tokens that they have."""

import itertools

from mirjax.kv_cache.interface import Need
from mirjax.kv_cache.table import Match
from mirjax.scheduler.lifecycle import Edit
from mirjax.scheduler.preemption import Victims
from mirjax.scheduler.state import Phase, RequestState
from mirjax.types.request import Role

# The policy sees this many waiters more than there are slots, so a step's cost does not follow the queue.
_WINDOW = 64


def admit_waiting(edit: Edit, now: float) -> None:
    """Admits in the policy's order, unless a request is starving or the pool has just proved too small."""
    if not edit.queue:
        return
    longest = edit.requests[edit.arrivals.first()[0]]
    # The count lasts until its waiter is admitted, or every older request that came back would start it again.
    counted, steps = edit.passed_over if edit.arrivals.get(edit.passed_over[0]) is not None else (longest.id, 0)
    if not edit.victims:
        if steps >= edit.config.starvation_limit:
            _admit_by_force(edit, longest._replace(starved=True), now)
        elif not _running_starves(edit):
            _admit_in_order(edit, now)
        if not edit.running:
            # Waiters may hold the whole pool between them, or the policy may have offered nobody.
            _admit_by_force(edit, edit.requests[edit.queue.first()[1]], now)
    edit.passed_over = counted, steps + (max(edit.running, default=-1) > longest.id)


def _running_starves(edit: Edit) -> bool:
    """Endless prefill can keep a decode out of every step, and the reverse. Closing the door ends both."""
    oldest = edit.counters.steps - edit.config.starvation_limit
    return any(state.last_step <= oldest for state in edit.each_running())


def _admit_in_order(edit: Edit, now: float) -> None:
    config, budget = edit.config, edit.config.max_num_batched_tokens
    seats = config.max_num_seqs - len(edit.running)
    if not seats:
        return
    running = edit.each_running()
    prefills = [state for state in running if not state.decoding]
    left = edit.policy.split_budget(budget, len(running) - len(prefills), budget)[1] - sum(s.work for s in prefills)
    if left <= 0:
        return
    prefilling = filter(_writes_its_prompt, running)
    receiving = (s for s in edit.each_handing_over() if s.phase is Phase.RECEIVING)
    coming = {each for state in (*prefilling, *receiving) for each in edit.cache.coming(state.table, state.tokens)}
    waiting = (edit.requests[request_id] for request_id in itertools.islice(edit.queue.values(), seats + _WINDOW))
    overtakes = edit.policy.overtakes

    def prefill_tokens(state: RequestState) -> int:
        return len(state.tokens) - edit.cache.match(state.table, state.tokens, state.reusable).tokens

    for offered in edit.policy.order_admission(waiting, prefill_tokens):
        state = edit.requests[offered.id]
        if state.slot >= 0:
            continue
        match, receives = _match(edit, state)
        gated = state.phase is Phase.WAITING and edit.running
        if not coming.isdisjoint(match.awaits):
            seats -= 1  # Another request is computing its prefix. It keeps its seat, and waits for the hit.
        elif edit.cache.fits(_need(edit, state, match), config.admission_reserve if gated else 0):
            state = _admit(edit, state, match, now, receives=receives)
            coming.update(edit.cache.coming(state.table, state.tokens))
            seats, left = seats - 1, left - (0 if receives else state.work)
        else:
            overtakes -= 1
        if not seats or left <= 0 or overtakes < 0:
            break


def _writes_its_prompt(state: RequestState) -> bool:
    table = state.table
    return table.written < len(state.tokens) - 1 or bool(table.encoded and table.unencoded(table.written))


def _admit_by_force(edit: Edit, state: RequestState, now: float) -> None:
    """Takes pages and a slot from later arrivals, or from any waiter if nothing runs, but only if that is enough."""
    trial = edit.trial()
    victims = Victims(trial, after=state.id if edit.running else -1)
    while True:
        match, receives = _match(trial, state)
        need = _need(trial, state, match)
        if trial.cache.fits(need) and len(trial.running) < edit.config.max_num_seqs:
            _admit(trial, state, match, now, receives=receives)
            vars(edit).update(vars(trial))
            return
        if (victim := victims.first(need, but=state.id)) is None:
            return
        trial.preempt(victim, wanted=need)


def _match(edit: Edit, state: RequestState) -> tuple[Match, bool]:
    """Also whether another engine is to prefill it. That is tried once, and only for more than a decode's work."""
    match = edit.cache.match(state.table, state.tokens, state.reusable)
    may_receive = state.request.role is Role.DECODE and state.phase is Phase.WAITING
    if may_receive and (match.encodes or match.position + 1 < len(state.tokens)):
        return edit.cache.expect(state.table, state.tokens, state.reusable), True
    return match, False


def _reach(edit: Edit, state: RequestState) -> int:
    """The positions that admission allocates: its tokens and some headroom, or with no preemption all."""
    most = min(state.limit - 1, edit.max_tokens)
    return most if edit.config.preemption == "off" else min(most, len(state.tokens) + edit.config.decode_headroom)


def _need(edit: Edit, state: RequestState, match: Match) -> Need:
    return edit.cache.need(state.table, _reach(edit, state), match)


def _admit(edit: Edit, state: RequestState, match: Match, now: float, *, receives: bool) -> RequestState:
    edit.cache, table = edit.cache.allocate(state.table, _reach(edit, state), match)
    history = state.history
    if match.method is not None:
        edit.count(restored_checkpoints=match.method == "checkpoint", replays=match.method == "replay")
    if history.admitted_at is None:
        history = history._replace(admitted_at=now, cached_tokens=match.tokens, cache_source=match.source)
        edit.count(prompt_tokens=len(state.tokens) + state.request.source_length)
        if match.source is not None:
            hits, tokens = edit.counters.hits, edit.counters.hit_tokens
            edit.counters = edit.counters._replace(
                hits=hits.insert(match.source, hits.get(match.source, 0) + 1),
                hit_tokens=tokens.insert(match.source, tokens.get(match.source, 0) + match.tokens),
            )
    edit.start(state._replace(table=table, history=history))
    state = edit.requests[state.id]
    return edit.enter(state, Phase.RECEIVING, now + edit.config.peer_timeout_s) if receives else state
