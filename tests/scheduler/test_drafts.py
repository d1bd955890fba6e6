"""How many drafts a plan allows."""

import pytest

from mirjax.scheduler.drafting import Drafting
from support.machine import Machine
from support.machine_views import prompt, step_until


@pytest.mark.parametrize(("requests", "drafts"), [(1, 7), (4, 7), (8, 3), (16, 1), (17, 0)])
def test_fewer_as_the_batch_fills_and_none_beside_a_prefill(requests, drafts):
    machine = Machine(speculation="ngram", max_num_seqs=32, num_pages=128)
    for name in range(requests):
        machine.submit(prompt(name, 2), 20)
    assert not any(span.drafts for span in machine.step().spans)
    assert [span.drafts for span in machine.step().spans] == [drafts] * requests


def test_nothing_is_preempted_for_drafts():
    machine = Machine(speculation="ngram", num_pages=2)
    for name in range(2):
        machine.submit(prompt(name, 2), 3)
    plan = step_until(machine, lambda: machine.plans[-1].spans[0].state.decoding)
    assert [span.drafts for span in plan.spans] == [1, 1] and not machine.state.counters.preemptions


def test_a_request_whose_drafts_are_in_flight_sits_out_the_next_plan():
    machine = Machine(speculation="ngram")
    machine.submit(prompt(0, 2), 20)
    machine.step()
    assert machine.schedule().spans[0].drafts and not machine.schedule().spans


def test_poor_checks_double_the_pause_and_a_good_one_ends_it():
    drafting, pauses = Drafting(), []
    for accepted in (0, 2, 0, 1, 0, 0, 0, 0, 3):
        drafting = drafting.after(7, accepted, 100)
        pauses.append(drafting.resume_at - 100)
    assert pauses == [0, 8, 16, 32, 64, 64, 64, 64, 0]
