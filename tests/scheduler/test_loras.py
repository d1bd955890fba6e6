"""The limit on adapters, and updates of the weights that running requests live through."""

import pytest

from support.machine import Machine
from support.machine_views import cached, hit, prompt, start_order, step_until


def test_a_request_that_waits_for_its_adapter_holds_up_no_other():
    machine = Machine(max_loras=1)
    for number, lora in enumerate(["x", "y", None, "x"]):
        machine.submit(prompt(number, 4), lora=lora)
    machine.drain()
    assert start_order(machine) == [0, 2, 3, 1]


def test_admission_looks_past_more_requests_that_wait_for_an_adapter_than_its_window_holds():
    machine = Machine(max_loras=1)
    machine.submit(prompt(0, 4), 20, lora="x")
    machine.step()
    for _ in range(100):
        machine.submit(prompt(1, 4), 1, lora="y")
    base = machine.submit(prompt(2, 4), 5)
    machine.step()
    assert base in machine.state.running


@pytest.mark.parametrize("preemption", ["whole", "off"])
def test_an_endless_stream_for_one_adapter_starves_no_other(preemption):
    machine = Machine(max_loras=1, starvation_limit=3, preemption=preemption)
    machine.submit(prompt(0, 4), 6, lora="x")
    waiter = machine.submit(prompt(1, 4), 2, lora="y")
    base = machine.submit(prompt(2, 4), 40)
    for _ in range(30):
        machine.submit(prompt(3, 4), 12, lora="x")
        machine.step()
        if waiter in machine.ended:
            break
    assert machine.ended[waiter].outcome.finish_reason == "length"
    assert bool(machine.state.counters.preemptions) == (preemption == "whole")
    machine.drain()
    assert not machine.ended[base].history.preemptions


def test_a_prefix_is_shared_only_under_one_adapter():
    machine = Machine()
    found = [hit(machine.complete(prompt(0, 9), lora=lora))[0] for lora in ("x", None, "y", "x", None)]
    assert found == [0, 0, 0, 8, 8]


def test_a_running_request_keeps_its_pages_through_an_update_and_leaves_none_behind():
    machine = Machine()
    request = machine.submit(prompt(0, 9), 10)
    step_until(machine, lambda: len(machine.outputs[request]) == 3)
    computed = machine.state.counters.computed_tokens
    machine.reweight()
    machine.drain()
    history = machine.ended[request].history
    assert machine.state.counters.computed_tokens == computed + 7
    assert (history.token_versions(10), history.recomputed_at) == ([0] * 3 + [1] * 7, ())
    machine.reweight()  # These are the first weights again.
    assert cached(machine, prompt(0, 9)) == (0, None)


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_a_request_that_is_preempted_after_an_update_is_recomputed_and_says_so(preemption):
    machine = Machine(num_pages=6, preemption=preemption)
    first, second = (machine.submit(prompt(number, 7), 12) for number in range(2))
    step_until(machine, lambda: len(machine.outputs[second]) == 2)
    machine.reweight()
    step_until(machine, lambda: machine.state.counters.preemptions)
    length = len(machine.outputs[second])
    machine.drain()
    assert [machine.ended[each].history.recomputed_at for each in (first, second)] == [(), (length,)]
    assert cached(machine, prompt(1, 7))[0] == 7
