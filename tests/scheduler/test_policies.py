import pytest

from mirjax.scheduler import Phase, Policy
from support.machine import Machine
from support.machine_actions import Hostile
from support.machine_views import endings, lengths, phases, prompt, start_order


@pytest.mark.parametrize(
    ("policy", "steps"),
    [
        ("balanced", [{0: 1, 1: 15}, {0: 1, 1: 5}]),
        ("priority", [{0: 1, 1: 15}, {0: 1, 1: 5}]),
        ("cache_aware", [{0: 1, 1: 15}, {0: 1, 1: 5}]),
        ("latency", [{0: 1, 1: 2}, {0: 1, 1: 2}]),
        ("throughput", [{1: 16}, {0: 1, 1: 4}]),
        ("prefill_first", [{1: 16}, {1: 4}, {0: 1, 1: 1}]),
    ],
)
def test_each_policy_splits_a_step_between_a_decode_and_a_prefill_in_its_own_way(policy, steps):
    machine = Machine(policy=policy, max_num_batched_tokens=16)
    machine.submit(prompt(0, 4), 10)
    machine.step()
    machine.submit(prompt(1, 20))
    assert [lengths(machine.step()) for _ in steps] == steps


def test_latency_gives_prefill_the_whole_budget_when_nothing_decodes():
    machine = Machine(policy="latency", max_num_batched_tokens=16)
    machine.submit(prompt(0, 20))
    assert lengths(machine.step()) == {0: 16}


@pytest.mark.parametrize(("policy", "order"), [("balanced", [0, 1, 2]), ("throughput", [0, 2, 1])])
def test_throughput_lets_a_small_request_pass_one_that_does_not_fit_and_balanced_does_not(policy, order):
    machine = Machine(policy=policy, num_pages=6)
    for name, length in enumerate([9, 17, 2]):
        machine.submit(prompt(name, length), 2)
    machine.drain()
    assert start_order(machine) == order


@pytest.mark.parametrize(("policy", "order"), [("balanced", [0, 1, 2, 3]), ("priority", [2, 1, 3, 0])])
def test_only_priority_admits_the_lowest_number_first(policy, order):
    machine = Machine(policy=policy, max_num_seqs=1)
    for name, priority in enumerate([3, 0, -1, 0]):
        machine.submit(prompt(name, 4), priority=priority)
    machine.drain()
    assert start_order(machine) == order


def test_cache_aware_admits_the_cheapest_prefill_first():
    machine = Machine(policy="cache_aware", max_num_seqs=1)
    machine.complete(prompt(0, 20))
    for tokens in (prompt(1, 12), prompt(2, 6), prompt(0, 22)):
        machine.submit(tokens)
    machine.drain()
    assert start_order(machine) == [0, 3, 2, 1]


def test_a_users_policy_ranks_the_queue_and_splits_the_budget():
    class ShortestFirst(Policy):
        def rank(self, request):
            return len(request.prompt)

        def split_budget(self, budget, decode, prefill):
            return decode, 3

    machine = Machine(policy=ShortestFirst(), max_num_seqs=1)
    for name, length in enumerate([6, 2, 4]):
        machine.submit(prompt(name, length), 1)
    machine.drain()
    assert [lengths(plan) for plan in machine.plans] == [{1: 2}, {2: 3}, {2: 1}, {0: 3}, {0: 3}]


def test_a_users_policy_orders_admission_and_picks_victims():
    class Backwards(Policy):
        def order_admission(self, waiting, prefill_tokens):
            return reversed(list(waiting))

        def order_victims(self, requests):
            return sorted(requests, key=lambda state: state.id)

    machine = Machine(policy=Backwards(), num_pages=3)
    for name, length in enumerate([2, 2, 4]):
        machine.submit(prompt(name, length))
    assert list(lengths(machine.step())) == [2, 1, 0]
    machine.step()
    assert phases(machine) == [Phase.PREEMPTED, Phase.RUNNING, Phase.RUNNING]


def test_a_step_asks_for_the_order_of_victims_once_however_many_it_takes():
    asked = []

    class Watched(Policy):
        def order_victims(self, requests):
            asked.append(len(requests))
            return super().order_victims(requests)

    machine = Machine(policy=Watched(), num_pages=6, max_num_seqs=6, max_num_batched_tokens=24)
    for name in range(6):
        machine.submit(prompt(name, 4))
    machine.step()
    machine.step()
    assert phases(machine) == [Phase.RUNNING] * 3 + [Phase.PREEMPTED] * 3
    assert [count for count in asked if count] == [6]


def test_a_policy_that_omits_requests_and_passes_the_budget_breaks_no_guarantee():
    machine = Machine(policy=Hostile(), num_pages=6, max_num_batched_tokens=8)
    for name in range(9):
        machine.submit(prompt(name, 5), 12)
    machine.drain()
    assert endings(machine) == ["length"] * 9
    assert machine.state.counters.preemptions > 0
