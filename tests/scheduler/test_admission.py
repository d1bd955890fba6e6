"""Pages hold 4 tokens here. The machine checks every invariant, and every answer against the cold one."""

import pytest

from mirjax.config import POLICIES
from mirjax.kv_cache.coordinator import KVCacheCoordinator
from mirjax.scheduler import Phase
from support.machine import Machine
from support.machine_actions import ALL_POLICIES
from support.machine_views import endings, lengths, phases, prompt, start_order, step_until


def test_no_more_run_than_max_num_seqs():
    machine = Machine(max_num_seqs=3)
    for name in range(7):
        machine.submit(prompt(name, 4))
    machine.drain()
    assert max(len(plan.spans) for plan in machine.plans) == 3
    assert start_order(machine) == list(range(7))


def test_a_long_prompt_is_cut_to_the_budget_and_samples_only_at_its_end():
    machine = Machine(max_num_batched_tokens=8)
    machine.complete(prompt(0, 20), 2)
    assert [span[1:4] for plan in machine.plans for span in plan.spans] == [
        (0, 8, 0),
        (8, 8, 0),
        (16, 4, 1),
        (20, 1, 1),
    ]


def test_with_chunking_off_a_prompt_waits_for_a_step_that_holds_it_whole():
    machine = Machine(max_num_batched_tokens=8, enable_chunked_prefill=False)
    for name, length in enumerate([5, 6, 9]):
        machine.submit(prompt(name, length), 2)
    machine.drain()
    assert [lengths(plan) for plan in machine.plans] == [{0: 5}, {0: 1, 1: 6}, {1: 1}]
    assert endings(machine) == ["length", "length", "too_long_for_step"]


def test_long_and_short_requests_share_steps_and_count_it():
    machine = Machine(max_num_batched_tokens=9)
    machine.submit(prompt(0, 2), 6)
    machine.step()
    machine.submit(prompt(1, 24), 1)
    machine.drain()
    assert [lengths(plan) for plan in machine.plans[1:4]] == [{0: 1, 1: 8}] * 3
    assert [
        (machine.ended[each].history.shared_steps, machine.ended[each].history.shared_tokens) for each in (0, 1)
    ] == [
        (3, 3),
        (0, 0),
    ]
    assert machine.ended[1].history.admitted_at == 1
    assert machine.state.counters.preemptions == 0


def test_a_prompt_larger_than_the_pool_fails_at_once_and_the_others_finish():
    machine = Machine(num_pages=4)
    for name, length in enumerate([17, 4, 4]):
        machine.submit(prompt(name, length))
    assert "needs 5 pages, but the pool has 4" in machine.ended[0].outcome.message
    machine.drain()
    assert endings(machine) == ["too_large_for_pool", "length", "length"]


@pytest.mark.parametrize("preemption", ["whole", "partial", "off"])
def test_a_prompt_that_fits_the_pool_but_not_the_reserve_or_headroom_runs_on_an_idle_engine(preemption):
    machine = Machine(num_pages=4, admission_reserve=0.5, decode_headroom=16, preemption=preemption)
    machine.submit(prompt(0, 16), 1)
    assert lengths(machine.step()) == {0: 16}
    assert endings(machine) == ["length"]


@pytest.mark.parametrize(("length", "admitted"), [(16, True), (17, False)])
def test_the_reserve_holds_back_a_new_request(length, admitted):
    machine = Machine(num_pages=8, admission_reserve=0.25)
    machine.submit(prompt(0, 6))
    machine.submit(prompt(1, length))
    assert (1 in lengths(machine.step())) == admitted


def test_running_requests_may_grow_into_the_reserve():
    machine = Machine(num_pages=4, admission_reserve=0.5)
    machine.submit(prompt(0, 4), 5)
    machine.submit(prompt(1, 4), 5)
    step_until(machine, lambda: machine.state.cache.pools[0].available == 0)
    machine.drain()
    assert machine.state.counters.preemptions == 0


def test_the_reserve_does_not_hold_back_a_request_that_has_run():
    machine = Machine(num_pages=4, admission_reserve=0.5)
    machine.submit(prompt(0, 4), 5)
    machine.submit(prompt(1, 4), 5)
    machine.step()
    machine.step(fail=True)
    assert phases(machine) == [Phase.PREEMPTED] * 2
    assert lengths(machine.step()) == {0: 5, 1: 5}


@pytest.mark.parametrize(("headroom", "max_tokens", "pages"), [(0, 30, 2), (9, 30, 5), (9, 2, 3)])
def test_admission_allocates_all_known_tokens_and_the_headroom_that_can_be_used(headroom, max_tokens, pages):
    machine = Machine(decode_headroom=headroom, max_num_batched_tokens=2)
    machine.submit(prompt(0, 8), max_tokens)
    machine.step()
    assert len(machine.state.requests[0].table.pages) == pages


def test_a_request_that_does_not_fit_holds_nothing_and_changes_nothing():
    machine = Machine(num_pages=6)
    machine.complete(prompt(0, 8), 1)
    machine.submit(prompt(1, 9))
    machine.step()
    waiter = machine.submit(prompt(0, 16))
    before = machine.state
    assert machine.cache.match(before.requests[waiter].lookup).tokens == 8
    assert lengths(machine.step()) == {1: 1}
    assert machine.state.requests[waiter] is before.requests[waiter]
    assert machine.state.cache.pools[0] is before.cache.pools[0]
    assert machine.state.counters.prompt_tokens == before.counters.prompt_tokens


def test_decodes_take_several_tokens_a_step_unless_a_prefill_shares_it():
    machine = Machine(decode_steps=8)
    machine.submit(prompt(0, 4), 13)
    machine.step()
    machine.step()
    machine.submit(prompt(1, 4), 1)
    machine.drain()
    assert [plan.spans[0].samples for plan in machine.plans] == [1, 8, 1, 3]


def test_a_request_for_logits_keeps_a_step_to_one_token():
    machine = Machine(decode_steps=8)
    machine.complete(prompt(0, 4), 3, return_logits=True)
    assert [plan.spans[0].samples for plan in machine.plans] == [1, 1, 1]


def test_nothing_is_preempted_for_lookahead():
    machine = Machine(num_pages=4, decode_steps=8)
    machine.submit(prompt(0, 6), 9)
    machine.submit(prompt(1, 5), 9)
    machine.step()
    assert [span.samples for span in machine.step().spans] == [2, 3]
    assert machine.state.counters.preemptions == 0


def stream_past(machine, waiter, **fields):
    """Sends a small request in each step until the waiter runs, and returns the steps that it waited."""
    for waited in range(100):
        machine.submit(prompt(len(machine.requests), 3), 2, **fields)
        if waiter in lengths(machine.step()):
            return waited
    return None


@pytest.mark.parametrize("policy", ["throughput", "priority", "cache_aware"])
@pytest.mark.parametrize("preemption", ["whole", "partial", "off"])
def test_a_large_request_starts_soon_after_the_starvation_limit_and_evicts_no_older_one(policy, preemption):
    machine = Machine(num_pages=16, policy=policy, preemption=preemption, starvation_limit=10, decode_headroom=30)
    older = machine.submit(prompt(0, 2), 31)
    machine.submit(prompt(1, 3), 2)
    machine.step()
    large = machine.submit(prompt(2, 32), 1, priority=1)
    assert 10 <= stream_past(machine, large) <= 11
    assert older not in machine.ended
    assert machine.ended[large].starved
    assert (machine.state.counters.preemptions > 0) == (preemption != "off")
    machine.drain()
    assert machine.ended[older].history.preemptions == 0


def test_without_the_limit_that_large_request_would_starve():
    machine = Machine(num_pages=8, policy="throughput", starvation_limit=1000)
    machine.submit(prompt(0, 3), 2)
    machine.step()
    assert stream_past(machine, machine.submit(prompt(1, 32), 1)) is None


def test_a_starving_request_that_older_ones_keep_out_evicts_nobody_and_lets_nobody_in():
    machine = Machine(num_pages=8, policy="throughput", starvation_limit=2)
    for name, length in enumerate([9, 24, 1]):
        machine.submit(prompt(name, length), 8)
    for _ in range(3):
        machine.step()
    machine.submit(prompt(3, 1))
    assert lengths(machine.step()) == {0: 1, 2: 1}
    assert machine.state.cache.pools[0].available > 0 and machine.state.counters.preemptions == 0
    machine.drain()
    assert start_order(machine) == [0, 2, 1, 3]


def test_an_older_request_that_comes_back_does_not_reset_a_waiters_count():
    machine = Machine(max_num_seqs=2, policy="priority", starvation_limit=10)
    for turn in range(15):
        machine.submit(prompt(turn, 2), 2, context_key="older")
    waiter = machine.submit(prompt(20, 2), 1, priority=1)
    for name in range(21, 60):
        machine.submit(prompt(name, 2), 2)
    step_until(machine, lambda: waiter in machine.ended, most=13)
    assert machine.ended[waiter].starved


@pytest.mark.parametrize("policy", ALL_POLICIES, ids=str)
def test_a_decode_advances_under_endless_prefill(policy):
    machine = Machine(policy=policy, max_num_batched_tokens=4, starvation_limit=5)
    machine.submit(prompt(0, 2), 4)
    machine.step()
    for name in range(1, 30):
        machine.submit(prompt(name, 4), 1)
        machine.step()
    assert machine.ended[0].outcome.finish_reason == "length"


@pytest.mark.parametrize("policy", POLICIES)
def test_a_step_looks_up_only_the_front_of_a_long_queue(policy, monkeypatch):
    machine = Machine(policy=policy, num_pages=3)
    for name in range(200):
        machine.submit(prompt(name, 8), 2)
    match, calls = KVCacheCoordinator.match, []
    monkeypatch.setattr(KVCacheCoordinator, "match", lambda *args: calls.append(args) or match(*args))
    assert lengths(machine.step()) == {0: 8}
    assert 2 <= len(calls) <= 66
