"""New weights in a live engine, and lending its memory. A page is 4 tokens."""

import asyncio
import concurrent.futures
import dataclasses
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import mirjax
from mirjax.runtime import Placement
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint
from support.engines import assert_idle, engine, eventually, greedy, random_prompts, tokens_of
from support.marks import redundant
from support.oracle import assert_same_answer, sequence_logprobs


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("other"), seed=1, tokenizer=False)


def tensors(folder):
    return load_file(folder / "model.safetensors")


def half_done(llm, prompt, params):
    handle = llm.submit(prompt, params)
    llm.step(), llm.step()
    assert not handle.done()
    return handle


@pytest.mark.parametrize("kind", ["folder", "dict", "model"])
def test_after_an_update_nothing_cached_serves_and_nothing_compiles(tiny, other, kind):
    llm, prompts = engine(tiny, host_pages=40), random_prompts(30, 21, 17)
    asked = [*prompts[:2], mirjax.Prompt(token_ids=prompts[2], context_key="a")]
    llm.warmup()
    llm.generate(asked[0], greedy())
    llm.offload_cache()
    before, compiled = llm.generate(asked[1:], greedy()), llm.stats().compilations
    assert llm.stats().pages_on_host and llm.stats().pages_cached
    llm.update_weights({"folder": str, "dict": tensors, "model": mirjax.load_model}[kind](other))
    after = llm.generate(asked, greedy())
    assert_same_answer(other, after)
    assert [each.cached_tokens for each in after] == [0] * 3 and llm.stats().compilations == compiled
    assert [each.weights_version for each in (*before, *after)] == [0, 0, 1, 1, 1]
    assert llm.state.cache.fingerprint == engine(other).state.cache.fingerprint


@pytest.mark.parametrize("family", [redundant("gpt-oss"), "qwen3-next"])
def test_no_checkpoint_of_a_window_or_a_state_outlives_an_update_of_split_weights(tmp_path, family, on_cpus):
    name, settings = (WINDOW_FAMILIES | HYBRID_FAMILIES)[family]
    old, new = (make_checkpoint(tmp_path / str(seed), name, seed=seed, tokenizer=False, **settings) for seed in (0, 1))
    llm, (prompt,) = engine(old, max_num_seqs=1, tensor_parallel_size=2, scan_layers=True), random_prompts(30)
    assert [llm.generate(prompt, greedy(1))[0].cached_tokens for _ in range(2)] == [0, 28]
    llm.update_weights(jax.device_put(tensors(new), jax.devices("cpu")[5]))
    (after,) = llm.generate(prompt, greedy(1))
    assert not after.cached_tokens
    assert_same_answer(new, [after])


def test_weights_come_out_as_the_checkpoints_and_go_in_as_a_copy(tiny, other, llm):
    given, stored = engine(tiny, weights=other).weights(), tensors(other)
    assert given.keys() == stored.keys() and all(np.array_equal(given[name], stored[name]) for name in stored)
    llm.update_weights(given)
    jax.jit(lambda arrays: jax.tree.map(jnp.zeros_like, arrays), donate_argnums=0, keep_unused=True)(given)
    assert all(array.is_deleted() for array in given.values())
    for array in llm.weights().values():
        array.delete()
    assert_same_answer(other, llm.generate(random_prompts(9), greedy()))


def test_a_source_that_does_not_suit_is_refused_and_the_old_weights_stay(tiny, other, llm, tmp_path):
    good, name = tensors(other), "model.layers.1.mlp.up_proj.weight"
    cut = shutil.copytree(other, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((other / "model.safetensors").read_bytes()[:-100])
    handle = half_done(llm, random_prompts(9)[0], greedy(20))
    for source, message in [
        ({key: value for key, value in good.items() if key != name}, f"lacks the tensor {name}"),
        (good | {"model.extra.weight": good[name]}, "model.extra.weight"),
        (good | {name: good[name].T}, "has shape"),
        (cut, "damaged or cut off"),
        (3, "weights must be"),
    ]:
        with pytest.raises(mirjax.MirjaxError, match=message):
            llm.update_weights(source, in_flight="recompute")
    with pytest.raises(mirjax.InvalidArgumentError, match="in_flight"):
        llm.update_weights(good, in_flight="drop")
    assert not handle.done() and llm.stats().weights_version == 0
    assert_same_answer(tiny, [handle.result()])


def test_requests_in_flight_finish_first_on_the_old_weights(tiny, other, llm):
    handles = [half_done(llm, prompt, greedy(20)) for prompt in random_prompts(9, 12)]
    llm.update_weights(other)
    assert all(handle.done() and handle.result().weights_version == 0 for handle in handles)
    assert_same_answer(tiny, [handle.result() for handle in handles])


@pytest.mark.parametrize("free", [None, 0], ids=["ample", "the caches must go first"])
def test_or_they_keep_their_tokens_and_are_recomputed_on_the_new(tiny, other, llm, free, monkeypatch):
    prompt, long, waiting = random_prompts(9, 100, 12)
    decoding = half_done(llm, prompt, greedy(30, presence_penalty=1e-9))
    reading = half_done(llm, long, greedy(1, prompt_logprobs=True))
    queued, kept = llm.submit(waiting, greedy()), len(llm.state.requests[0].tokens) - len(prompt)
    assert kept and 0 < llm.state.requests[1].scored < 99
    if free is not None:
        monkeypatch.setattr(Placement, "free_bytes", lambda self: free)
    llm.update_weights(other, in_flight="recompute")
    whole, scored = decoding.result(), reading.result()
    early = dataclasses.replace(whole, token_ids=whole.token_ids[:kept], logprobs=whole.logprobs[:kept])
    late = dataclasses.replace(
        whole,
        prompt_token_ids=prompt + early.token_ids,
        token_ids=whole.token_ids[kept:],
        logprobs=whole.logprobs[kept:],
    )
    assert_same_answer(tiny, [early])
    assert_same_answer(other, [late, scored, queued.result()])
    wanted = sequence_logprobs(other, long)[np.arange(99), long[1:]]
    np.testing.assert_allclose(scored.prompt_logprobs[1:], wanted, atol=1e-4, rtol=0)
    assert whole.weights_version == 1 and len(whole.token_ids) == 30


def test_a_request_that_returns_to_a_slot_has_its_whole_history_there(tiny, llm):
    (prompt, beside), params = random_prompts(9, 9), greedy(90, frequency_penalty=5)
    (wanted,), slots = llm.generate(prompt, params), []
    gone, older = (half_done(llm, beside, greedy(200)) for _ in range(2))
    gone.cancel()
    handle = half_done(llm, prompt, params)
    for change in (lambda: None, older.cancel):
        slots.append(llm.state.requests[handle.ids[0]].slot)
        change()
        llm.update_weights(tiny, in_flight="recompute")
        for _ in range(8):
            llm.step()
    assert [*slots, llm.state.requests[handle.ids[0]].slot] == [0, 1, 0]
    assert handle.result().token_ids == wanted.token_ids


def test_an_update_from_one_thread_while_others_generate(tiny, other, llm):
    completions, started, stop = [], threading.Event(), threading.Event()

    def roll_out():
        while not stop.is_set():
            completions.extend(llm.generate(random_prompts(9, 40), greedy(1)))
            started.set()

    thread = threading.Thread(target=roll_out)
    thread.start()
    started.wait()
    llm.update_weights(other)
    stop.set()
    thread.join()
    completions += llm.generate(random_prompts(9), greedy(1))
    for version, model in enumerate((tiny, other)):
        assert_same_answer(model, [each for each in completions if each.weights_version == version][-4:])


def test_sleep_frees_the_caches_and_requests_go_on_after_wake(tiny, llm):
    prompts, params = random_prompts(9, 30), mirjax.SamplingParams(max_tokens=20, seed=1, repetition_penalty=1.3)
    wanted = llm.generate(prompts, params)
    handles = [half_done(llm, prompt, params) for prompt in prompts]
    arrays = jax.tree.leaves(llm._core.runner.allocate())
    llm.sleep(in_flight="recompute")
    assert all(array.is_deleted() for array in arrays) and llm.stats().pages_free == llm.config.num_pages
    for call in (handles[0].result, llm.step, lambda: llm.generate(prompts, params)):
        with pytest.raises(mirjax.EngineAsleepError, match="wake"):
            call()
    llm.sleep()
    assert llm._core.runner._state is None
    llm.wake()
    assert tokens_of(handle.result() for handle in handles) == tokens_of(wanted)
    last = half_done(llm, prompts[0], params)
    llm.sleep()
    assert last.done()
    llm.wake()


def test_threads_and_tasks_that_wait_through_a_sleep_get_their_answers(tiny, llm, monkeypatch):
    (prompt,), params, run = random_prompts(9), greedy(40), llm._core.runner.start

    def held(*arguments):
        """A first step ends only once `sleep` is next in line."""
        eventually(lambda: not first.is_set() or llm._core.locks._line[1:])
        first.clear()
        return run(*arguments)

    def nap():
        eventually(lambda: llm.stats().running)
        llm.sleep(in_flight="recompute")
        eventually(lambda: llm._loop._thread is None)
        assert llm.stats().preempted
        llm.wake()

    async def awaiting():
        task = asyncio.ensure_future(llm.submit(prompt, params))
        await asyncio.sleep(0)
        nap()
        return await asyncio.wait_for(task, 120)

    first = threading.Event()
    monkeypatch.setattr(llm._core.runner, "start", held)
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        first.set()
        rollout = other.submit(llm.generate, prompt, params)
        nap()
        completions = rollout.result()
    first.set()
    assert_same_answer(tiny, [*completions, asyncio.run(awaiting())])


def test_an_engine_that_cannot_wake_sleeps_on(tiny, llm, monkeypatch):
    llm.sleep()

    def refusing(*arguments):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(mirjax.OutOfMemoryError, match="page pool"):
        patch.setattr(llm._core.runner.programs, "run", refusing)
        llm.wake()
    with pytest.raises(mirjax.EngineAsleepError):
        llm.step()
    llm.wake()
    assert_same_answer(tiny, llm.generate(random_prompts(9), greedy()))
    assert_idle(llm)
