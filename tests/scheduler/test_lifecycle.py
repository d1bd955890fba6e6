"""How requests end. The machine checks that each has one final status, and that every page and slot comes back."""

import pytest

from mirjax import scheduler
from mirjax.scheduler import Phase
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Outcome
from support.machine import Machine
from support.machine_device import CRASH_TOKEN, NAN_TOKEN
from support.machine_views import cached, endings, hit, lengths, phases, prompt

PLACES = {"decoding": 0, "preempted": 1, "prefilling": 2, "waiting": 3, "blocked": 4}


def in_every_phase(overlap, due=()):
    """A request in each of `PLACES`. Those that are `due` time out in the next step."""
    machine = Machine(num_pages=12, max_num_batched_tokens=8, preemption="partial", policy="priority")

    def submit(length, max_tokens, **fields):
        request_id = len(machine.requests)
        timeout = 4 - machine.now if request_id in due else None
        machine.submit(prompt(request_id, length), max_tokens, timeout=timeout, **fields)

    submit(2, 12, context_key="a")
    submit(5, 12, priority=1)
    machine.step()
    submit(36, 2)
    submit(12, 2, priority=2)
    submit(4, 2, context_key="a")
    machine.step()
    machine.step()
    machine.step(overlap)
    assert phases(machine) == [Phase.RUNNING, Phase.PREEMPTED, Phase.RUNNING, Phase.WAITING, Phase.BLOCKED]
    requests = machine.state.requests
    assert requests[0].decoding and requests[2].uncomputed > 1 and machine.state.holding == (1,)
    assert len(machine.flights) == overlap
    return machine


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_request_is_cancelled_in_any_phase_and_the_others_finish(place, overlap):
    machine = in_every_phase(overlap)
    machine.cancel([PLACES[place]])
    machine.drain(overlap)
    assert endings(machine) == ["cancelled" if each == place else "length" for each in PLACES]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_request_times_out_in_any_phase_and_the_others_finish(place, overlap):
    machine = in_every_phase(overlap, due=[PLACES[place]])
    assert not machine.ended
    assert [event.state.outcome.finish_reason for event in machine.step(overlap).events] == ["timeout"]
    machine.drain(overlap)
    assert endings(machine) == ["timed_out" if each == place else "length" for each in PLACES]


def test_cancel_all_frees_pages_at_once_but_for_those_of_a_plan_in_flight():
    machine = in_every_phase(overlap=True)
    outputs = [list(output) for output in machine.outputs]
    machine.cancel()
    assert endings(machine) == ["cancelled"] * 5
    assert phases(machine) == [Phase.ENDED] * 2 and machine.state.cache.pools[0].available == 1
    machine.commit()
    assert not machine.state.requests and machine.state.cache.pools[0].available == 12
    assert machine.outputs == outputs


def test_a_final_status_is_never_overwritten():
    machine = in_every_phase(overlap=True, due=[0])
    machine.cancel([0, 0])
    machine.cancel([0])
    assert machine.step(overlap=True).events == ()
    machine.drain()
    machine.cancel(range(5))
    assert endings(machine) == ["cancelled"] + ["length"] * 4


def test_timeouts_count_from_arrival_and_come_in_the_order_of_their_deadlines():
    machine = Machine()
    machine.now = 100
    for name, timeout in enumerate([3, 1, 6, 2]):
        machine.submit(prompt(name, 4), timeout=timeout)
    machine.now = 105
    assert [event.state.id for event in machine.step().events] == [1, 3, 0]
    assert "timed out 3 s after it arrived" in machine.ended[0].outcome.message


@pytest.mark.parametrize(
    ("length", "fields", "code", "words"),
    [
        (0, {}, ErrorCode.INVALID_PROMPT, "empty"),
        (16, {"max_model_len": 16}, ErrorCode.TOO_LONG_FOR_MODEL, "has 16 tokens"),
        (9, {"num_pages": 2}, ErrorCode.TOO_LARGE_FOR_POOL, "raise num_pages"),
        (65, {"enable_chunked_prefill": False}, ErrorCode.TOO_LONG_FOR_STEP, "a step takes 64"),
    ],
)
def test_a_prompt_that_can_never_run_is_refused_with_its_cause(length, fields, code, words):
    machine = Machine(**fields)
    outcome = machine.ended[machine.submit(prompt(0, length))].outcome
    assert outcome[:2] == ("error", code) and words in outcome.message
    assert machine.complete(prompt(0, abs(length - 1)), 1).outcome == Outcome("length")


def test_with_chunking_off_the_default_budget_holds_any_prompt():
    machine = Machine(enable_chunked_prefill=False, max_num_batched_tokens=None, max_model_len=600, num_pages=150)
    machine.submit(prompt(0, 599))
    assert lengths(machine.step()) == {0: 599}


def test_a_full_queue_refuses_until_it_has_room():
    machine = Machine(max_waiting=2)
    for name in range(3):
        machine.submit(prompt(name, 4))
    machine.step()
    machine.complete(prompt(3, 4))
    assert endings(machine) == ["length", "length", "queue_full", "length"]


def test_the_caller_may_give_its_own_refusal_and_its_own_reason_to_cancel():
    machine, outcome = Machine(), Outcome.failure(ErrorCode.INTERNAL, "a reason")
    request = machine.requests[machine.submit(prompt(0, 4))]
    empty = scheduler.initial_state(machine.config)
    for state, (event,) in (
        scheduler.submit(machine.config, empty, request, outcome),
        scheduler.cancel(machine.config, machine.state, None, outcome),
    ):
        assert event.state.outcome == outcome and not state.requests and state.counters.failed == 1


@pytest.mark.parametrize("max_tokens", [None, 100])
def test_output_ends_with_length_at_the_end_of_the_context(max_tokens):
    state = Machine(max_model_len=16, decode_steps=8).complete(prompt(0, 4), max_tokens)
    assert (len(state.tokens), state.outcome) == (16, Outcome("length"))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("preemption", ["whole", "partial", "off"])
def test_output_that_outgrows_the_pool_is_an_error_that_keeps_its_tokens(preemption, overlap):
    machine = Machine(num_pages=2, preemption=preemption)
    machine.submit(prompt(0, 4), 20)
    machine.drain(overlap)
    assert endings(machine) == ["too_large_for_pool"] and len(machine.outputs[0]) == 5


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["stop_tokens", "stop_string"])
def test_tokens_past_a_stop_are_not_emitted_counted_or_cached(kind, overlap):
    full = Machine().complete(prompt(0, 4), 20).tokens.tolist()
    last = next(at for at in range(6, 12) if full[at] not in full[4:at])
    stop = (full[last],) if kind == "stop_tokens" else tuple(full[last - 1 : last + 1])
    machine = Machine(decode_steps=8)
    machine.submit(prompt(0, 4), 20, **{kind: stop})
    machine.drain(overlap)
    assert endings(machine) == ["stop"] and machine.outputs[0] == full[4 : last + 1]
    assert sum(plan.spans[0].samples for plan in machine.plans) == (17 if overlap else 9)
    assert cached(machine, full) == (last, "device")


def test_a_second_plan_runs_the_token_that_is_still_on_the_device():
    machine = Machine()
    machine.submit(prompt(0, 4), 2)
    machine.schedule()
    (span,) = machine.schedule().spans
    assert (span.start, span.length, len(span.state.tokens)) == (4, 1, 4)
    machine.drain()
    assert len(machine.plans) == 2 and len(machine.outputs[0]) == 2


@pytest.mark.parametrize("most", [0, 1, 3])
def test_a_span_planned_on_tokens_that_never_came_is_dropped_and_planned_again(most):
    machine = Machine(decode_steps=4)
    machine.submit(prompt(0, 4), 16)
    machine.step()
    machine.schedule(most=most)
    machine.drain(overlap=True)
    assert [plan.spans[0].start for plan in machine.plans[1:4]] == [4, 8, 4 + most]
    assert machine.paths["void_span"] == 1 and len(machine.outputs[0]) == 16


@pytest.mark.parametrize("overlap", [False, True])
def test_after_a_failed_step_the_cache_is_empty_and_every_request_finishes(overlap):
    machine = in_every_phase(overlap)
    machine.step(fail=True)
    assert machine.state.cache.pools[0].free.size == 12 and machine.state.counters.failed_steps == 1
    machine.drain(overlap)
    assert endings(machine) == ["length"] * 5


def test_only_the_request_that_keeps_failing_is_failed_and_only_after_it_ran_alone():
    machine = Machine()
    for tokens in (prompt(0, 4), [*prompt(1, 4), CRASH_TOKEN], prompt(2, 4)):
        machine.submit(tokens)
    machine.drain()
    assert [list(lengths(plan)) for plan in machine.plans if 1 in lengths(plan)] == [[0, 1, 2], [0, 1, 2], [1]]
    assert endings(machine) == ["length", "device_failure", "length"]
    assert machine.ended[1].outcome.message.endswith("it threw")


def test_failures_with_progress_between_them_do_not_add_up():
    machine = Machine()
    machine.submit(prompt(0, 4), 4)
    for fail in [True, True, False] * 4:
        machine.step(fail=fail)
    assert endings(machine) == ["length"] and machine.state.counters.failed_steps == 8


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("tail", "nan_after", "kept"), [([NAN_TOKEN], None, 0), ([], 5, 6)])
def test_a_request_that_overflows_fails_alone_and_leaves_nothing_cached(tail, nan_after, kept, overlap):
    machine = Machine(num_pages=10, max_num_batched_tokens=8, decode_steps=4)
    machine.submit(prompt(0, 12) + tail, 12, nan_after=nan_after)
    machine.submit(prompt(1, 4), 12)
    machine.drain(overlap)
    assert len(machine.outputs[0]) == kept and "not finite" in machine.ended[0].outcome.message
    assert cached(machine, prompt(0, 12)) == (0, None)
    machine.complete(prompt(2, 39), 2)
    assert endings(machine) == ["not_finite", "length", "length"]


def test_a_request_that_overflows_leaves_the_prefix_that_others_computed():
    machine = Machine()
    machine.complete(prompt(0, 8), 1)
    assert hit(machine.complete([*prompt(0, 13), NAN_TOKEN])) == (8, "device")
    assert cached(machine, prompt(0, 13)) == (8, "device")


def test_the_counters_add_up():
    machine = Machine()
    machine.complete(prompt(0, 10), 3)
    machine.complete(prompt(0, 12), 2)
    machine.submit([])
    counters = machine.state.counters
    assert (counters.steps, counters.completed, counters.failed) == (5, 2, 1)
    assert (counters.prompt_tokens, counters.computed_tokens, counters.generated_tokens) == (22, 15, 5)
    assert (dict(counters.hits), dict(counters.hit_tokens)) == ({"device": 1}, {"device": 10})
