"""How many drafts a plan allows."""

import pytest

from mirjax import SamplingParams, scheduler
from mirjax.scheduler import Result
from mirjax.types.request import Request, frozen_ints
from support.machine import Machine, make_config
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
    config, pauses = make_config(speculation="ngram", max_model_len=512, num_pages=128), []
    request = Request(0, frozen_ints([1, 2]), SamplingParams(max_tokens=500))
    state, _ = scheduler.submit(config, scheduler.initial_state(config), request)
    for accepted in (0, 2, 0, 1, 0, 0, 0, 0, 3):
        state, plan = scheduler.schedule(config, state, 0)
        while not plan.spans[0].drafts:
            state, plan = scheduler.schedule(config, scheduler.commit(config, state, plan, [Result((1,))])[0], 0)
        state, _ = scheduler.commit(config, state, plan, [Result((1,) * (accepted + 1), drafted=7)])
        pauses.append(state.requests[0].draft_resume_at - len(state.requests[0].tokens))
    assert pauses == [0, 8, 16, 32, 64, 64, 64, 64, 0]
