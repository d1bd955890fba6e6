"""Threads, asyncio, cancels, Ctrl-C, failed steps and `close`: every handle settles, and every page comes back."""

import asyncio
import concurrent.futures
import gc
import signal
import threading

import jax
import pytest

import mirjax
from mirjax import ErrorCode
from mirjax.frontend import Detokenizer
from support.engines import assert_idle, engine, greedy, random_prompts
from support.oracle import assert_same_answer

PATIENCE_S = 300


def after_each_run(llm, action):
    """Calls `action(number, plan)` after the device has run a plan, and so has taken the donated caches."""
    runner = llm._core.runner
    start, plans = runner.start, []

    def wrapped(each, guides):
        started = start(each, guides)

        def outputs():
            given = started.outputs()
            plans.extend(each)
            action(len(plans), each[0])
            return given

        return started._replace(outputs=outputs)

    runner.start = wrapped


def loops():
    return [thread for thread in threading.enumerate() if thread.name == "mirjax-loop"]


@pytest.mark.parametrize("background", [False, True])
def test_many_threads_share_one_engine(tiny, llm, background):
    if background:
        llm.start()
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        prompts = random_prompts(*range(1, 49, 2))
        completions = list(threads.map(lambda prompt: llm.submit(prompt, greedy()).result(), prompts))
    assert [each.prompt_token_ids for each in completions] == prompts
    assert any(each.shared_steps for each in completions)
    assert_same_answer(tiny, completions)


def test_the_background_loop_runs_with_nobody_waiting_and_ends_when_idle(llm):
    llm.start()
    assert not loops()
    for _ in range(2):
        handle = llm.submit([1, 2], greedy())
        for thread in loops():
            thread.join(PATIENCE_S)
        assert handle.done() and not loops()


def test_a_step_leaves_the_collector_on(llm):
    enabled = []
    after_each_run(llm, lambda number, plan: enabled.append(gc.isenabled()))
    llm.generate([1, 2], greedy(9))
    assert enabled and all(enabled)


def test_a_step_leaves_the_text_of_pieces_to_their_reader(llm, monkeypatch):
    added, add = [], Detokenizer.add
    monkeypatch.setattr(Detokenizer, "add", lambda self, token, **how: added.append(token) or add(self, token, **how))
    handle = llm.submit([1, 2], greedy(12))
    llm.step()
    llm.step()
    assert not added
    assert next(iter(handle)).token_ids == added != []
    assert "".join(piece.text for piece in handle) == handle.result().text


def test_asyncio_awaits_and_streams_while_its_loop_stays_free(tiny, llm):
    free = threading.Event()
    after_each_run(llm, lambda number, plan: free.wait(PATIENCE_S) or pytest.fail("the event loop was blocked"))

    async def read(handle):
        return [piece async for piece in handle]

    async def main():
        asyncio.get_running_loop().call_later(0.05, free.set)
        first, second = (llm.submit(prompt, greedy(12)) for prompt in random_prompts(5, 20))
        completion, pieces = await asyncio.gather(first, read(second))
        # As in a notebook, where a cell runs inside an event loop.
        return completion, pieces, llm.generate([3], greedy())[0]

    completion, pieces, blocking = asyncio.run(main())
    assert [token for piece in pieces for token in piece.token_ids] == pieces[-1].completion.token_ids
    assert_same_answer(tiny, [completion, pieces[-1].completion, blocking])


def test_a_cancelled_task_cancels_its_request(llm):
    release = threading.Event()
    after_each_run(llm, lambda number, plan: release.wait(PATIENCE_S))
    handle = llm.submit([1], greedy(200))

    async def main():
        await asyncio.wait_for(handle, 0.05)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    release.set()
    assert handle.result().finish_reason == "cancelled"
    llm.step()


def test_cancel_keeps_the_tokens_and_never_overwrites_a_status(llm):
    short, *handles = [llm.submit([row], greedy(200 if row else 1)) for row in range(7)]
    llm.step()
    handles[0].cancel()
    assert [handle.done() for handle in handles] == [True] + [False] * 5
    llm.cancel_all()
    short.cancel()
    assert short.result().finish_reason == "length"
    assert [(h.result().finish_reason, len(h.result().token_ids)) for h in handles] == [
        ("cancelled", count) for count in (1, 1, 1, 0, 0, 0)
    ]


def test_a_cancel_while_the_device_runs_drops_that_steps_tokens(tiny, llm):
    cancelled, other = (llm.submit(prompt, greedy(20)) for prompt in random_prompts(5, 6))
    after_each_run(llm, lambda number, plan: number == 2 and cancelled.cancel())
    assert_same_answer(tiny, [other.result()])
    assert (len(cancelled.result().token_ids), len(cancelled.result().logprobs)) == (1, 1)


def test_a_timeout_and_a_full_queue_have_their_codes(tiny):
    llm = engine(tiny, max_waiting=2)
    late, fine, refused = llm.generate([mirjax.Prompt("a", timeout_s=0), "b", "c"], greedy())
    assert (late.finish_reason, late.error_code) == ("timeout", ErrorCode.TIMED_OUT)
    assert (fine.finish_reason, refused.error_code) == ("length", ErrorCode.QUEUE_FULL)


def test_a_wait_that_runs_out_leaves_the_request_alive(llm):
    release = threading.Event()
    after_each_run(llm, lambda number, plan: release.wait(PATIENCE_S))
    handle = llm.submit("a", greedy(n=2))
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.05)
    release.set()
    assert [each.finish_reason for each in handle.result()] == ["length"] * 2


def test_a_reader_that_stops_early_cancels_the_work(llm):
    for _ in llm.stream("a", greedy(200)):
        assert llm.stats().running == 1
        break
    assert_idle(llm)
    assert llm.stats().generated_tokens == 1


def test_a_stream_that_is_collected_in_the_middle_of_a_step_is_cancelled(tiny):
    streams = []

    class Collects(mirjax.Policy):
        def split_budget(self, budget, decode, prefill):
            streams.clear()
            gc.collect()
            return super().split_budget(budget, decode, prefill)

    llm = engine(tiny, policy=Collects())
    stream = llm.stream("a", greedy(200))
    next(stream)
    streams.append(stream)
    del stream
    assert_same_answer(tiny, llm.generate("b", greedy(2)))
    assert_idle(llm)


def test_ctrl_c_cancels_its_own_call_and_nothing_else(tiny, llm):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    other = llm.submit([9], greedy(30))
    after_each_run(llm, lambda number, plan: number == 2 and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(random_prompts(5, 6, 7, 8, 9), greedy(200))
    stats = llm.stats()
    assert (stats.steps, stats.running, stats.waiting, stats.failed, stats.failed_steps) == (
        3,
        1,
        0,
        5,
        0,
    )  # One was sent ahead.
    assert_same_answer(tiny, [other.result(), *llm.generate("a", greedy())])


def test_a_second_ctrl_c_ends_a_step_that_hangs(tiny, llm):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    after_each_run(llm, lambda number, plan: number == 1 and [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        llm.generate("a", greedy())
    assert llm.stats().failed_steps == 1
    assert_same_answer(tiny, llm.generate("a", greedy()))


def test_a_step_that_throws_costs_only_the_request_that_keeps_failing(tiny, llm):
    once = [True]

    def fail(number, plan):
        in_mid_decode = len(plan.spans) == 3 and all(span.state.decoding for span in plan.spans)
        if any(span.state.tokens[0] == 299 for span in plan.spans) or (in_mid_decode and once and once.pop()):
            raise RuntimeError("the device is on fire")

    after_each_run(llm, fail)
    prompts, params = random_prompts(20, 9, 30), greedy(16, frequency_penalty=0.5)
    first, cursed, *rest = llm.generate([prompts[0], [299], *prompts[1:]], params)
    assert cursed.error_code == ErrorCode.DEVICE_FAILURE and "on fire" in cursed.error
    assert llm.stats().failed_steps == 4 and not once
    assert [each.token_ids for each in (first, *rest)] == [c.token_ids for c in engine(tiny).generate(prompts, params)]


def with_memory_for(llm, tokens, but=None):
    """Steps of more tokens run out of memory, as do those with a prompt that starts with the token `but`."""

    def fail(number, plan):
        if sum(span.length for span in plan.spans) > tokens or any(span.state.tokens[0] == but for span in plan.spans):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    after_each_run(llm, fail)


@pytest.mark.parametrize("tokens", [20, 2])
def test_a_step_that_runs_out_of_memory_makes_later_steps_smaller(tiny, llm, tokens):
    with_memory_for(llm, tokens)
    assert_same_answer(tiny, llm.generate(random_prompts(20, 9, 30, 5, 12), greedy(12)))
    assert tokens // 2 < llm.state.step_limit.tokens <= tokens
    before = llm.stats()
    llm.generate(random_prompts(*[100] * 12, seed=1), greedy(1))
    assert llm.stats().steps - before.steps > 1200 // tokens and llm.stats().failed_steps - before.failed_steps <= 2
    llm.sleep()
    llm.wake()
    assert llm.state.step_limit is None


def test_steps_grow_again_while_requests_run_once_the_memory_is_back(llm):
    sizes = []

    def fail_at_first(number, plan):
        sizes.append(sum(span.length for span in plan.spans))
        if number <= 3:
            raise MemoryError

    after_each_run(llm, fail_at_first)
    assert not any(completion.error for completion in llm.generate(random_prompts(*[100] * 12), greedy(1)))
    assert sizes[:4] == [32, 16, 8, 4] and 32 in sizes[4:]


def test_a_request_that_never_fits_fails_alone_and_leaves_steps_their_size(tiny, llm):
    with_memory_for(llm, 32, but=299)
    first, cursed, last = llm.generate([[1] * 9, [299] * 9, [2] * 9], greedy())
    assert cursed.error_code == ErrorCode.DEVICE_FAILURE and llm.state.step_limit is None
    assert_same_answer(tiny, [first, last])


def test_a_policy_that_raises_settles_every_handle_and_leaves_the_engine_usable(tiny):
    class Broken(mirjax.Policy):
        def split_budget(self, budget, decode, prefill):
            return 1 / 0 if decode == 2 else super().split_budget(budget, decode, prefill)

    llm = engine(tiny, policy=Broken())
    handle = llm.submit("a", greedy())
    with pytest.raises(ZeroDivisionError):
        llm.generate("b", greedy())
    assert handle.result().error_code == ErrorCode.INTERNAL
    assert_idle(llm)
    assert_same_answer(tiny, llm.generate("a", greedy()))


def test_close_ends_the_loop_settles_every_handle_and_frees_the_device(tiny):
    gc.collect()
    before, llm, running = sum(array.nbytes for array in jax.live_arrays()), engine(tiny), threading.Event()
    handles = [llm.submit([row], greedy(250)) for row in range(9)]
    after_each_run(llm, lambda number, plan: running.set())
    llm.start()
    assert running.wait(PATIENCE_S)
    llm.close()
    llm.close()
    assert not loops() and all(handle.done() for handle in handles)
    assert handles[-1].result().error == "the engine was closed"
    assert sum(array.nbytes for array in jax.live_arrays()) <= before
    for call in (lambda: llm.generate("a"), lambda: llm.stream("a"), llm.step, llm.warmup, llm.start):
        with pytest.raises(mirjax.EngineClosedError):
            call()
