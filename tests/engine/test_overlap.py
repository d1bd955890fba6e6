"""The next step is planned and sent while one runs, and its tokens stay on the device."""

import threading

import pytest

import mirjax
from mirjax.runtime.batch import Bucket
from support.engines import assert_idle, engine, eventually, greedy, random_prompts, tokens_of
from support.oracle import assert_same_answer

PROMPTS = random_prompts(5, 41, 9, 17, 3, 12)


def watch(llm, fail=lambda stage, number: False):
    """For each step, its spans, how many steps were in flight as it was sent, and later its outputs."""
    start, steps = llm._core.runner.start, []

    def wrapped(plans, guides):
        step = {"spans": plans[0].spans, "behind": len(llm._core.pending)}
        steps.append(step)
        started, number = start(plans, guides), len(steps)
        if fail("start", number):
            raise RuntimeError("a fault")

        def outputs():
            if fail("outputs", number):
                raise RuntimeError("a fault")
            (step["outputs"],) = given = started.outputs()
            return given

        return started._replace(outputs=outputs)

    llm._core.runner.start = wrapped
    return steps


def on_the_device(steps):
    return [span for step in steps for span in step["spans"] if span.start >= len(span.state.tokens)]


def test_steps_overlap_and_give_the_same_answer(tiny, llm):
    sampled = mirjax.SamplingParams(max_tokens=22, seed=3, repetition_penalty=1.3, top_p=0.9, ignore_eos=True)
    params, in_turn = [greedy(19), sampled] * 3, engine(tiny, overlap=False)
    steps, plain = watch(llm), watch(in_turn)
    completions = llm.generate(PROMPTS, params)
    assert tokens_of(completions) == tokens_of(in_turn.generate(PROMPTS, params))
    assert_same_answer(tiny, completions[::2])
    assert sum(step["behind"] for step in steps) > 0.8 * len(steps) and len(on_the_device(steps)) > 12
    assert not any(step["behind"] for step in plain) and not on_the_device(plain)


@pytest.mark.parametrize("last", [2, 4], ids=["within a step", "at its end"])
def test_the_device_runs_nothing_after_a_stop_token(llm, last):
    tokens = llm.generate(PROMPTS[2], greedy(20))[0].token_ids
    assert tokens[last] not in tokens[:last]
    steps = watch(llm)
    (completion,) = llm.generate(PROMPTS[2], greedy(20, stop_token_ids=[tokens[last]]))
    assert (completion.token_ids, completion.finish_reason) == (tokens[: last + 1], "stop")
    assert [len(step["outputs"][0].tokens) for step in steps] == [1, last, 0]


def test_a_stop_string_drops_the_step_that_was_sent_ahead(tiny, llm):
    whole = llm.generate(PROMPTS[:2], greedy(30))
    params = [greedy(30, stop=[whole[0].text[3:6]]), greedy(30)]
    (alone,), steps = llm.generate(PROMPTS[0], params[0]), watch(llm)
    stopped, other = llm.generate(PROMPTS[:2], params)
    assert (stopped.finish_reason, stopped.token_ids, stopped.logprobs[-1:]) == (
        "stop",
        alone.token_ids,
        pytest.approx(alone.logprobs[-1:], abs=1e-4),
    )
    prompt_and_output = len(PROMPTS[0]) + len(stopped.token_ids)
    assert any(span.state.id == 3 and span.start >= prompt_and_output - 1 for span in on_the_device(steps))
    assert other.token_ids == whole[1].token_ids


@pytest.mark.parametrize("stage", ["start", "outputs"])
def test_a_failure_with_two_steps_in_flight_loses_no_token(tiny, llm, stage):
    steps = watch(llm, lambda *where: where == (stage, 5))
    assert_same_answer(tiny, llm.generate(PROMPTS, greedy(19)))
    assert steps[4]["behind"] and "outputs" in steps[3] and llm.stats().failed_steps == 1
    assert ("outputs" in steps[5]) == (stage == "start")


def block_in_dispatch(llm, monkeypatch, fail=None):
    """As on a GPU, a step's call returns only when the step ends. Here that is once the next one has been packed."""
    runner, packed, waits = llm._core.runner, [], []
    start, run = runner.start, runner.programs.run

    def counted(plans, guides):
        started = start(plans, guides)
        packed.append(plans)
        return started

    def blocking(name, *arguments):
        if isinstance(name, Bucket):
            number = len(waits) + 1
            if 2 <= number <= 5:  # Every request has more steps than these.
                eventually(lambda: len(packed) > number, patience_s=30)
            waits.append(len(packed) - number)
            if number == fail:
                raise RuntimeError("a fault")
        return run(name, *arguments)

    monkeypatch.setattr(runner, "start", counted)
    monkeypatch.setattr(runner.programs, "run", blocking)
    return waits


@pytest.mark.parametrize("fail", [None, 5], ids=["all pass", "one fails"])
def test_the_host_packs_the_next_step_while_dispatch_blocks(tiny, as_on_a_gpu, monkeypatch, fail):
    sampled = mirjax.SamplingParams(max_tokens=30, seed=3, top_k=20, top_p=0.9, ignore_eos=True)
    with engine(tiny) as llm:
        waits = block_in_dispatch(llm, monkeypatch, fail)
        completions = llm.generate(PROMPTS, [greedy(30), sampled] * 3)
        assert waits[1:5] == [1] * 4 and llm.stats().failed_steps == (fail is not None)
        assert_idle(llm)
    assert_same_answer(tiny, completions[::2])
    monkeypatch.undo()
    assert tokens_of(completions[1::2]) == tokens_of(engine(tiny).generate(PROMPTS[1::2], sampled))
    eventually(lambda: not any(thread.name == "mirjax-dispatch" for thread in threading.enumerate()))


def test_preemption_waits_for_the_step_in_flight(tiny):
    llm = engine(tiny, admission_reserve=0, decode_headroom=0)
    steps = watch(llm)
    completions = llm.generate(random_prompts(9, 10, 11, 12), greedy(150))
    assert llm.stats().preemptions and on_the_device(steps)
    assert_same_answer(tiny, completions)
    assert_idle(llm)


def test_a_stream_and_a_step_by_hand_leave_nothing_in_flight(llm):
    steps, handle = watch(llm), llm.submit(PROMPTS[0], greedy(40))
    llm.step()
    assert len(llm.state.requests[handle.ids[0]].tokens) == len(PROMPTS[0]) + 1
    for _ in handle:
        assert not llm._core.pending
    assert len(steps) > 5 and not on_the_device(steps)


def test_a_timeline_that_starts_with_a_step_in_flight_times_only_later_ones(llm):
    handle = llm.submit(PROMPTS[0], greedy(9))
    llm.step(ahead=True)
    assert llm._core.pending
    with llm.timeline() as timeline:
        handle.result()
    first, second = timeline.steps
    assert [(each.prefill_tokens, each.decode_tokens) for each in timeline.steps] == [(0, 4)] * 2
    assert first.start_s < first.end_s == second.start_s < second.end_s
