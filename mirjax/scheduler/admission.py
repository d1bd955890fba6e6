"""Admission: a waiting request gets a slot, its cached prefix, and pages for all the tokens that it has."""

import itertools

from mirjax.kv_cache.block_table import Match
from mirjax.kv_cache.coordinator import Need
from mirjax.scheduler.edit import Edit
from mirjax.scheduler.loras import LorasInUse, preempt_for_lora
from mirjax.scheduler.preemption import Victims
from mirjax.scheduler.requests import Phase, RequestState
from mirjax.types.request import Role

# The policy sees this many waiters more than there are free slots, so a step's cost does not follow the queue.
_WINDOW = 64
# To fill that window, admission looks past this many requests whose adapter cannot be loaded yet.
_MOST_SKIPPED = 2048


def admit_waiting(edit: Edit, now: float) -> None:
    """Admits in the policy's order, unless a request is starving or the pool has just proved too small."""
    if not edit.queue:
        return
    longest = edit.waiting[edit.arrivals.first()[0]]
    # The count lasts until its waiter is admitted, or every older request that came back would start it again.
    counted, steps = edit.passed_over if edit.arrivals.get(edit.passed_over[0]) is not None else (longest.id, 0)
    if not edit.victims:
        if steps >= edit.config.starvation_limit:
            _admit_by_force(edit, longest._replace(starved=True), now)
        elif not _running_starves(edit):
            _admit_in_order(edit, now)
        if not edit.slot_of:
            # Waiters may hold the whole pool between them, or the policy may have offered nobody.
            _admit_by_force(edit, edit.waiting[edit.queue.first()[1]], now)
    passed_over = bool(edit.slots.request_id[edit.order].max(initial=-1) > longest.id)
    edit.passed_over = counted, steps + passed_over


def _running_starves(edit: Edit) -> bool:
    """True if a running request has not been scheduled for `starvation_limit` steps. Admission then pauses."""
    oldest = edit.counters.steps - edit.config.starvation_limit
    return bool((edit.slots.running & (edit.slots.last_step <= oldest)).any())


def _admit_in_order(edit: Edit, now: float) -> None:
    config, cache = edit.config, edit.cache
    free_slots = config.max_num_seqs - len(edit.order)
    if not free_slots or (budget := _spare_prefill_budget(edit)) <= 0:
        return
    coming, loras, overtakes = _coming_addresses(edit), LorasInUse(edit), edit.policy.overtakes
    reached = map(edit.waiting.__getitem__, itertools.islice(edit.queue.values(), free_slots + _WINDOW + _MOST_SKIPPED))
    front = itertools.islice(filter(loras.fit, reached), free_slots + _WINDOW)

    def prefill_tokens(state: RequestState) -> int:
        return len(state.tokens) - cache.match(state.lookup).tokens

    for offered in edit.policy.order_admission(front, prefill_tokens):
        # Others overtake a request that waits for its adapter. The starvation limit bounds its wait.
        if (state := edit.waiting.get(offered.id)) is None or not loras.fit(state):
            continue
        match, receives = _match(edit, state)
        reserve = config.admission_reserve if state.phase is Phase.WAITING and edit.slot_of else 0
        if not coming.isdisjoint(match.awaits):
            free_slots -= 1  # Another request is computing its prefix. It keeps its place, and waits for the hit.
        elif cache.fits(_need(edit, state, match), reserve):
            state = _admit(edit, state, match, now, receives=receives)
            loras.add(state)
            coming.update(cache.coming(state.table, state.tokens))
            free_slots -= 1
            budget -= 0 if receives else state.work
        else:
            overtakes -= 1
        if not free_slots or budget <= 0 or overtakes < 0:
            break


def _spare_prefill_budget(edit: Edit) -> int:
    """What the policy gives to prefill, less what the running requests have yet to prefill."""
    budget, running = edit.config.max_num_batched_tokens, edit.slots.running
    prefills = edit.read_where(running & ~edit.slots.decoding)
    _, for_prefill = edit.policy.split_budget(budget, int(running.sum()) - len(prefills), budget)
    return for_prefill - sum(state.work for state in prefills)


def _coming_addresses(edit: Edit) -> set[bytes]:
    """What the requests that are in prefill, here or on another engine, will add to the prefix cache next."""
    table = edit.slots
    in_prefill = table.running & ((table.num_computed_tokens < table.num_tokens - 1) | table.awaits_encoder)
    receiving = [state for state in edit.handing_over() if state.phase is Phase.RECEIVING]
    states = (*edit.read_where(in_prefill), *receiving)
    return {address for state in states for address in edit.cache.coming(state.table, state.tokens)}


def _admit_by_force(edit: Edit, state: RequestState, now: float) -> None:
    """Takes pages and a slot from later arrivals, or from any waiter if nothing runs, but only if that is enough."""
    trial = edit.trial()
    if not preempt_for_lora(trial, state):
        return
    victims = Victims(trial, after=state.id if edit.slot_of else -1)
    while True:
        match, receives = _match(trial, state)
        need = _need(trial, state, match)
        if trial.cache.fits(need) and len(trial.order) < edit.config.max_num_seqs:
            _admit(trial, state, match, now, receives=receives)
            edit.adopt(trial)
            return
        if (victim := victims.first(need, but=state.id)) is None:
            return
        trial.preempt(victim, need)


def _match(edit: Edit, state: RequestState) -> tuple[Match, bool]:
    """Its prefix hit, and whether another engine prefills it. That is tried once, for more than a decode's work."""
    match = edit.cache.match(state.lookup)
    may_receive = state.request.role is Role.DECODE and state.phase is Phase.WAITING
    if may_receive and (match.encodes or match.position + 1 < len(state.tokens)):
        return edit.cache.match(state.lookup._replace(remote=True)), True
    return match, False


def _reach(edit: Edit, state: RequestState) -> int:
    """The positions that admission allocates: its tokens and some headroom, or with no preemption all."""
    most = min(state.limit - 1, edit.max_tokens)
    return most if edit.config.preemption == "off" else min(most, len(state.tokens) + edit.config.decode_headroom)


def _need(edit: Edit, state: RequestState, match: Match) -> Need:
    return edit.cache.need_to_admit(state.table, _reach(edit, state), match)


def _admit(edit: Edit, state: RequestState, match: Match, now: float, *, receives: bool) -> RequestState:
    table, history = edit.cache.admit(state.table, _reach(edit, state), match), state.history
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
    state = edit.start(state._replace(table=table, history=history))
    return edit.enter(state, Phase.RECEIVING, now + edit.config.peer_timeout_s) if receives else state
