"""Pages hold 4 tokens here. The machine checks that no request is preempted and readmitted in one step."""

import pytest

from mirjax.config import POLICIES
from mirjax.scheduler import Phase
from support.machine import Machine
from support.machine_views import cached, endings, lengths, phases, prompt, step_until


def crowd(count=3, priorities=(0, 0, 0), **fields):
    """Requests of three pages that fill the pool. The first needs a fourth in its second step, and the rest later."""
    machine = Machine(num_pages=3 * count, **fields)
    for name in range(count):
        machine.submit(prompt(name, 9 if name else 12), 8, priority=priorities[name])
    machine.step()
    assert machine.state.cache.pools[0].available == 0
    return machine


def first_span(machine, request_id):
    plan = step_until(machine, lambda: request_id in lengths(machine.plans[-1]))
    return next((span.start, span.length) for span in plan.spans if span.state.id == request_id)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("preemption", ["whole", "partial"])
@pytest.mark.parametrize("policy", POLICIES)
def test_requests_that_fit_only_alone_all_finish_and_the_oldest_is_never_preempted(policy, preemption, overlap):
    machine = Machine(num_pages=6, policy=policy, preemption=preemption)
    for name in range(4):
        machine.submit(prompt(name, 4), 18)
    machine.drain(overlap)
    assert endings(machine) == ["length"] * 4
    assert [len(output) for output in machine.outputs] == [18] * 4
    assert [machine.ended[each].history.preemptions > 0 for each in range(4)] == [False, True, True, True]


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_the_oldest_advances_in_every_step(preemption):
    machine = Machine(num_pages=6, preemption=preemption)
    for name in range(4):
        machine.submit(prompt(name, 4), 18)
    while machine.state.requests:
        oldest = min(machine.state.requests.keys())
        assert oldest in lengths(machine.step())
    assert machine.state.counters.preemptions >= 3


def test_whole_preemption_takes_all_from_the_newest_and_leaves_its_work_cached():
    machine = crowd()
    assert lengths(machine.step()) == {0: 1, 1: 1}
    assert phases(machine) == [Phase.RUNNING, Phase.RUNNING, Phase.PREEMPTED]
    assert len(machine.state.requests[2].table.pages) == 0 and machine.state.preempted == 1
    assert cached(machine, prompt(2, 9)) == (8, "device")
    machine.cancel([0])
    assert first_span(machine, 2) == (8, 2)


def test_a_resumed_request_keeps_its_prompt_its_limit_and_its_first_hit():
    machine = crowd()
    machine.drain()
    victim = machine.ended[2]
    assert victim.history.preemptions == 1
    assert (len(victim.request.prompt), len(victim.tokens)) == (9, 17)
    assert (victim.history.cached_tokens, victim.history.admitted_at) == (0, 0)
    assert machine.state.counters.prompt_tokens == 30 and not machine.state.counters.hits


def test_partial_preemption_frees_only_the_shortfall_and_resumes_from_the_rest():
    machine = crowd(preemption="partial", enable_prefix_caching=False)
    pages = machine.state.requests[2].table.pages.tolist()
    machine.step()
    assert machine.state.requests[2].table.pages.tolist() == pages[:2]
    assert machine.state.holding == (2,)
    machine.cancel([0])
    assert first_span(machine, 2) == (8, 2)


def test_partial_preemption_takes_first_from_a_request_that_already_waits():
    machine = crowd(preemption="partial")
    step_until(machine, lambda: len(machine.state.requests[1].table.pages) == 4)
    assert len(machine.state.requests[2].table.pages) == 1
    assert machine.state.counters.preemptions == 1


def test_the_least_urgent_request_loses_first_though_it_is_older():
    machine = crowd(policy="priority", priorities=(0, 5, 1))
    machine.step()
    assert phases(machine) == [Phase.RUNNING, Phase.PREEMPTED, Phase.RUNNING]


def test_with_preemption_off_admission_reserves_the_whole_length():
    machine = Machine(num_pages=9, preemption="off")
    for name in range(3):
        machine.submit(prompt(name, 4), 13)
    assert [len(span.state.table.pages) for span in machine.step().spans] == [4, 4]
    machine.drain()
    assert machine.state.counters.preemptions == 0 and endings(machine) == ["length"] * 3


def test_a_victim_in_an_uncommitted_plan_keeps_its_pages_until_that_plan_is_committed():
    machine = Machine(num_pages=2)
    machine.submit(prompt(0, 4))
    machine.submit(prompt(1, 3))
    machine.schedule()
    assert not machine.schedule().has_work
    assert phases(machine) == [Phase.RUNNING] * 2
    machine.commit()
    assert lengths(machine.schedule()) == {0: 1}
    assert phases(machine) == [Phase.RUNNING, Phase.PREEMPTED]


def test_with_chunking_off_a_victim_that_has_outgrown_a_step_still_resumes():
    machine = Machine(num_pages=6, max_num_batched_tokens=8, enable_chunked_prefill=False, enable_prefix_caching=False)
    machine.submit(prompt(0, 4), 16)
    machine.submit(prompt(1, 4), 16)
    machine.drain()
    assert machine.paths["chunk"] == 1 and endings(machine) == ["length"] * 2
