"""What must hold of every state and every plan. Each check counts anew, and trusts no stored total."""

import collections

import jax
import numpy as np

from mirjax.kv_cache.coordinator import KVCacheCoordinator
from mirjax.kv_cache.prefix_index import tokens_at
from mirjax.kv_cache.specs import Kind
from mirjax.scheduler import Phase
from support.machine_device import pages_by_pool, written_positions


def snapshot(state):
    return [leaf.tobytes() if type(leaf) is np.ndarray else leaf for leaf in jax.tree.leaves(state)]


def check_counts(config, state):
    """A page's count is the number of tables that name it, and a window's table is no longer than it has to be."""
    tables = [pages_by_pool(config.pools, each.table) for each in state.requests.values()]
    chunk = max(config.max_num_batched_tokens, config.lookahead)
    for number, (spec, pool) in enumerate(zip(config.pools, state.cache.pools, strict=True)):
        named = collections.Counter([page for each in tables for page in each[number].values()])
        assert dict(pool.ref_counts.items()) == named, "reference counts do not match the tables"
        if spec.window is not None:
            most = spec.keep_tokens + spec.window + chunk + 4 * config.page_size
            assert all(len(each[number]) * config.page_size <= most for each in tables), "a window holds too much"
            assert pool.num_references == named.total() <= spec.pages


def check_slots(config, state):
    """Each column that follows from a running request's state is what that state gives."""
    slots, cache = state.slots, KVCacheCoordinator(config, state.cache)
    assert dict(state.slot_of.items()) == {each.id: slot for slot, each in enumerate(slots.records) if each}
    assert slots.running.sum() + slots.ended.sum() <= len(state.order)
    decoding = slots.decoding
    for slot in state.order.tolist():
        each = state.requests[slots.request_id[slot].item()]
        assert (slots.room[slot], slots.horizon[slot]) == cache.bounds(each.table), "a slot's bounds are stale"
        columns = slot, slots.last_token[slot], decoding[slot]
        assert (each.slot, each.tokens[-1], each.decoding) == columns, "a column is stale"
        assert (slots.running[slot], slots.ended[slot]) == (each.phase is Phase.RUNNING, each.phase is Phase.ENDED)
        pages = each.table.num_computed_tokens // config.page_size
        assert slots.records[slot].table.num_computed_tokens // config.page_size == pages, "a boundary was missed"


def check_pool(config, spec, pool):
    """Each page is free, held or idle, and just one of them."""
    held = set(pool.ref_counts.keys())
    assert not any(map(pool.on_host, held)), "a request holds a host page"
    index, listed = pool.prefixes, dict(pool.prefixes.addresses.items())
    assert list(map(index.find, listed.values())) == list(listed), "a listed page is not found by its address"
    assert len(listed) == len(index.addresses) == len(index.first_children) + len(index.siblings)
    ages = {}
    for first, free, evictable, in_use in (
        (0, pool.free, pool.evictable, held),
        (spec.pages, pool.host_free, pool.host_evictable, ()),
    ):
        idle = {page: age for age, page in evictable.items()}
        pages = [*free.returned, *range(free.untouched, free.stop), *in_use, *idle]
        assert sorted(pages) == list(range(first, free.stop)), "pages are not conserved"
        ages |= idle
    assert ages == dict(pool.ages.items())
    for page, (kept, *_) in ages.items():
        assert page in listed, "an idle page cannot be found"
        assert kept == (listed.pop(page) in pool.conversations.keepers), "a page's place in line is stale"
    assert listed.keys() <= held, "a free page is in the index"
    if spec is config.pools[0] and config.max_cached_pages is not None:
        assert len(pool.evictable) <= config.max_cached_pages
    if spec.window is not None and config.max_checkpoints is not None:
        assert len(pool.evictable) <= config.max_checkpoints * spec.checkpoint_pages
    if spec.kind is Kind.RECURRENT:
        assert not listed, "a state that changes is in the index"
        assert config.max_checkpoints is None or len(pool.evictable) <= config.max_checkpoints
    kept = [addresses for _, addresses in pool.conversations.latest.values()]
    assert dict(pool.conversations.keepers.items()) == collections.Counter(a for each in kept for a in each)
    assert len(kept) == len(pool.conversations.order) <= config.max_conversations


def check_queues(config, state, plans):
    """The lists of requests agree with their phases, and with the plans that are not yet committed."""
    requests = sorted(state.requests.values(), key=lambda each: each.id)
    queued = [each for each in requests if each.phase in (Phase.WAITING, Phase.PREEMPTED)]
    seated = [each for each in requests if each.phase in (Phase.RUNNING, Phase.ENDED) or each.handing_over]
    assert sorted(state.running) == [each.id for each in seated]
    slots = {each.slot for each in seated}
    assert len(slots) == len(seated) and slots <= set(range(config.max_num_seqs)), "slots clash or pass the limit"
    assert len({each.request.lora for each in seated} - {None}) <= config.lora_slots, "too many adapters are in use"
    assert list(state.queue.values()) == [each.id for each in sorted(queued, key=lambda each: each.rank)]
    assert list(state.arrivals.values()) == [each.id for each in queued]
    assert sorted(state.holding) == [each.id for each in queued if len(each.table.pages)]
    assert state.preempted == sum(each.phase is Phase.PREEMPTED for each in queued)
    timed = [each.id for each in requests if each.request.deadline is not None and each.outcome is None]
    assert sorted(state.deadlines.values()) == timed
    flying, turns = [span.state.id for plan in plans for span in plan.spans], {}
    assert all(request_id in state.running for request_id in flying), "a plan in flight has lost its pages"
    for each in requests:
        assert each.in_flight == flying.count(each.id)
        assert each.in_flight or each.phase is not Phase.ENDED, "an ended request lingers"
        assert not (each.in_flight and each.handing_over), "a plan runs a request that is being handed over"
        pooled = each.request.reading is not None and each.request.reading.pooled
        key = each.request.context_key if config.enable_conversations and not pooled else None
        assert (each.phase is Phase.BLOCKED) == (key in turns), "a conversation's turns are out of order"
        if key is not None:
            turns.setdefault(key, []).append(each.id)
    assert {key: list(ids.values()) for key, ids in state.turns.items()} == turns


def check_plan(config, before, after, plan):
    """The plan keeps the limits, and writes only where nobody else can read."""
    tokens = sum(span.length + span.drafts for span in plan.spans)
    rows = [each.encoding.rows for span in plan.spans for each in span.encodes]
    assert tokens <= config.max_num_batched_tokens, "the step is over budget"
    if tokens + sum(rows) > config.max_num_batched_tokens:
        assert sum(not span.state.decoding for span in plan.spans) == 1, "the encoder's work is over budget"
        whole = not config.enable_chunked_prefill or not all(span.state.request.causal for span in plan.spans)
        assert len(rows) == 1 or whole, "the encoder's work is over budget"
    assert len({span.state.id for span in plan.spans}) == len(plan.spans)
    assert len({move[1:] for move in plan.moves}) == len(plan.moves)
    assert all(0 <= page < after.cache.pools[move.pool].host_free.stop for move in plan.moves for page in move[:2])
    for span in plan.spans:
        state, positions = span.state, written_positions(span)
        assert span.length > 0 and span.samples <= max(plan.trips, span.drafts + 1) and positions.stop < state.limit
        assert state.failures < 2 or len(plan.spans) == 1, "a suspect does not run alone"
        chunked = config.enable_chunked_prefill and state.request.causal
        if not chunked and state.length <= config.max_num_batched_tokens and positions.stop < state.length:
            cramped = any(each.window and each.pages < each.peak(state.length) for each in config.pools)
            saves = config.state_slots and positions.stop % config.page_size == 0
            assert cramped or saves or state.table.windows.jump, "a prompt was cut with chunked prefill off"
        for each in zip(config.pools, after.cache.pools, pages_by_pool(config.pools, state.table), strict=True):
            if each[0].kind in (Kind.FULL, Kind.WINDOW):
                _check_writes(*each, positions, state.table.read_only)
        for page in (page for each in span.encodes for page in each.pages.tolist()):
            pool = after.cache.pools[-1]
            assert pool.ref_counts[page] == 1 and page not in pool.prefixes.addresses, "a shared page is encoded"
    for request_id in before.running:
        old, new = before.requests[request_id], after.requests.get(request_id)
        if new is not None and new.history.preemptions > old.history.preemptions:
            assert new.phase is Phase.PREEMPTED, "a request was preempted and readmitted in one step"
            assert config.preemption != "off"
    longest, steps = before.passed_over
    if steps >= config.starvation_limit and after.arrivals and after.arrivals.first()[0] == longest:
        assert all(each in before.running or each < longest for each in after.running), "a starving request was passed"


def _check_writes(spec, pool, pages, positions, read_only):
    assert all(0 <= page < spec.pages for page in pages.values()), "a table entry is past the pool"
    start = positions.start if spec.window else max(positions.start, read_only)
    for index in {position // spec.page_size for position in range(start, positions.stop)}:
        assert pool.ref_counts[pages[index]] == 1, "a shared page is written"
        if (address := pool.prefixes.addresses.get(pages[index])) is not None:
            assert index * spec.page_size + len(tokens_at(address)) <= start, "a published slot is written"
