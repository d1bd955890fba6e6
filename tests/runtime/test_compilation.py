"""Nothing compiles after `warmup()`, and a second process reads its programs from the persistent cache."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest

from mirjax import EngineConfig, OutOfMemoryError, SamplingParams
from mirjax.runtime import Placement, programs
from mirjax.runtime.batch import buckets
from support.engines import engine, eventually, greedy, random_prompts
from support.oracle import assert_same_answer

pytestmark = pytest.mark.slow


@pytest.fixture
def compilations():
    events = []

    def listen(name, seconds, **details):
        if name.endswith(("backend_compile_duration", "jaxpr_trace_duration")):
            events.append(details)

    jax.config.update("jax_enable_compilation_cache", False)
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
    jax.config.update("jax_enable_compilation_cache", True)


def test_nothing_compiles_after_warmup(tiny, compilations):
    # Sizes of its own, so that no other test has compiled a stray operation for it.
    llm = engine(tiny, num_pages=23, host_pages=40, max_num_seqs=3, max_num_batched_tokens=40, decode_headroom=0)
    llm.warmup()
    assert len(compilations) >= llm.stats().compilations > len(buckets(llm.config)) == 5
    compilations.clear()
    prepared = llm.stats().compilations

    options = [{}, {"top_k": 3, "n": 2}, {"top_p": 0.5, "min_tokens": 2}, {"repetition_penalty": 2, "stop": "ab"}]
    options += [{"logit_bias": {1: 2}, "logprobs_mode": "processed"}, {"return_logits": True, "temperature": 0}]
    params = [SamplingParams(max_tokens=20, ignore_eos=True, **own) for own in options]
    for count in (1, 2, 6, 6):
        assert not any(each.error for each in llm.generate(random_prompts(50, 1, 33, 7, 20, 2)[:count], params[:count]))
        llm.offload_cache()
    assert list(llm.stream([{"role": "user", "content": "Hi"}], greedy()))
    assert not llm.generate("a", SamplingParams(regex="[ab]{3}", top_logprobs=2, prompt_logprobs=True))[0].error
    assert not llm.score("ab", "c")[0].error and not llm.embed("abc", details=True)[0].error
    llm._core.runner.drop_caches()
    llm.clear_cache()
    llm.generate(["abcdef", "abcdeg"], greedy())

    stats = llm.stats()
    assert stats.preemptions and stats.hits["host"] and stats.hits["device"]
    assert (compilations, stats.compilations) == ([], prepared)


def test_an_accelerator_has_few_decode_buckets():
    def decode_rows(platform, **fields):
        config = EngineConfig(**fields).resolve(platform, context=4096, token_bytes=2, spare_bytes=2**30)
        return [each.rows for each in buckets(config) if each.decode]

    assert decode_rows("gpu") == [2, 8, 32, 128, 256] and decode_rows("tpu") == [2, 8, 32, 128]
    assert decode_rows("gpu", max_num_seqs=48) == [2, 8, 32, 48] and decode_rows("gpu", max_num_seqs=1) == [2]
    assert decode_rows("cpu", dtype="float32") == [1, 2, 4, 8, 16, 32, 64]


@pytest.mark.redundant
def test_a_draining_batch_finds_its_buckets_compiled_and_timing_picks_none(tiny, as_on_a_gpu, monkeypatch):
    held, compiled_by, ran = threading.Event(), {}, []

    def slow_in_the_background(name):
        compiled_by[name] = threading.current_thread()
        if "background" in compiled_by[name].name:
            held.wait(60)
        return lower(name)

    with engine(tiny, max_num_seqs=9, enable_prefix_caching=False) as llm:
        steps = llm._core.runner.programs
        run, lower = steps.run, steps._lower
        monkeypatch.setattr(steps, "run", lambda name, *rest: ran.append(name) or run(name, *rest))
        monkeypatch.setattr(steps, "_lower", slow_in_the_background)
        alone, eight, nine = (each for each in buckets(llm.config) if each.decode)
        llm.generate(random_prompts(*[2] * 9), greedy(5))
        assert ran[-1] == nine and eight not in steps._compiled  # The batch did not wait for the others.
        held.set()
        eventually(lambda: {alone, eight} <= steps._compiled.keys())
        assert compiled_by[alone] is compiled_by[eight] is not threading.main_thread()
        before = llm.stats().compilations
        completions = llm.generate(
            random_prompts(*[2] * 9, seed=1), [greedy(length) for length in [5] * 6 + [9, 9, 17]]
        )
        assert ran[-4:] == [nine, eight, alone, alone] and llm.stats().compilations == before
    assert_same_answer(tiny, completions)


def test_a_program_that_the_background_has_not_reached_or_that_failed_there_compiles_when_needed():
    calls, held, grid = [], threading.Event(), Placement.default()

    def program_spec(name):
        def arguments():
            calls.append(name)
            if threading.current_thread() is not threading.main_thread():
                held.wait(60)
                raise RuntimeError("a fault")
            return (grid.spread(jax.ShapeDtypeStruct((1,), np.float32)),)

        return programs.ProgramSpec(jax.numpy.negative, arguments)

    steps = programs.Programs({name: program_spec(name) for name in "ab"}, grid, progress=False)
    steps.prepare_in_background("ab")
    eventually(lambda: calls)
    assert steps.run("b", np.ones(1, np.float32)) == -1
    held.set()
    assert steps.run("a", np.ones(1, np.float32)) == -1
    steps.close()
    assert (calls, steps.count) == (["a", "b", "a"], 2)


PROGRAM = """
import sys, jax, mirjax
events = []
jax.monitoring.register_event_listener(lambda name, **details: events.append(name.rpartition("/")[2]))
llm = mirjax.LLM(sys.argv[1], compilation_cache=sys.argv[2], num_pages=8, dtype="float32")
(answer,) = llm.generate("Hi", mirjax.SamplingParams(max_tokens=1, temperature=0, stop="never"))
compiled = events.count("compile_requests_use_cache") - events.count("cache_hits")
print(compiled > 0, "cache_hits" in events, "transformers" in sys.modules, answer.token_ids, ascii(answer.text))
"""


def test_a_second_process_compiles_nothing_and_never_imports_transformers(tiny, tmp_path):
    command = [sys.executable, "-c", PROGRAM, tiny, tmp_path]
    first, second = (subprocess.check_output(command, text=True).split(maxsplit=3) for _ in range(2))
    assert (first[0], first[2], second) == ("True", "True", ["False", "True", "False", first[3]])


@pytest.mark.redundant
def test_a_process_mends_the_entries_that_are_cut_off_for_the_next(tiny, tmp_path):
    command = [sys.executable, "-c", PROGRAM, tiny, tmp_path]
    subprocess.check_output(command)
    for file in tmp_path.glob("*-cache"):
        os.truncate(file, file.stat().st_size // 2)
    assert [subprocess.check_output(command, text=True).split()[0] for _ in range(2)] == ["True", "False"]


def test_an_engine_bounds_its_cache_and_adds_no_program_of_the_users(tiny, tmp_path):
    def users_function(x):
        return x + 1

    with (old := tmp_path / f"jit_step-{'0' * 64}-cache").open("wb") as file:
        file.truncate(2**33)  # It takes no room on the disk.
    settings = dict(jax.config.values)
    with engine(tiny, compilation_cache=str(tmp_path)):
        jax.jit(users_function)(np.float32(1))
    assert (old.exists(), list(tmp_path.glob("*users_function*")), jax.config.values) == (False, [], settings)


@pytest.mark.usual_code
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_no_program_copies_the_pool_on_this_device(tiny, dtype):
    llm = engine(tiny, dtype=dtype, num_pages=2**15, scan_layers=dtype == "float16")
    runner = llm._core.runner
    for name in (buckets(llm.config)[-1], *runner.movers[0].program_specs()):
        assert runner.programs[name].memory_analysis().temp_size_in_bytes < runner.allocate().pages[0].nbytes / 8, name


maps_can_run_out = pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="the limit is Linux's, on a CPU"
)


def small_programs(count):
    """Those of an open engine, named from 0. Each adds its name."""
    grid = Placement.default()
    shape = grid.spread(jax.ShapeDtypeStruct((1,), np.float32))
    program_specs = {
        n: programs.ProgramSpec(jax.lax.add, lambda n=n: (float(n), shape), static=1) for n in range(count)
    }
    return programs.Programs(program_specs, grid, progress=False)


@pytest.fixture
def fill_maps(tmp_path, monkeypatch):
    """Lowers the limit until the process has that share of it."""

    def fill(share):
        (tmp_path / "limit").write_text(str(int(Path("/proc/self/maps").read_text().count("\n") / share)))
        monkeypatch.setattr(programs, "_MOST_MAPS", tmp_path / "limit")

    jax.clear_caches()
    gc.collect()
    monkeypatch.setattr(programs, "_on_cpu", weakref.WeakSet(), raising=False)  # Other tests' engines stay out of it.
    return fill


@maps_can_run_out
def test_idle_programs_of_open_engines_are_freed_before_maps_run_out_and_compile_again(fill_maps, compilations):
    first, second, one = small_programs(12), small_programs(14), np.ones(1, np.float32)
    first.prepare()
    first.run(0, one)
    (users := jax.jit(lambda x: x * 3))(one)
    fill_maps(0.7)
    second.prepare([12])
    live = len(jax.devices()[0].client.live_executables())
    assert len(first._compiled) == 12
    fill_maps(0.9)
    assert second.run(13, one).item() == 14
    assert len(first._compiled) == 7 and 0 in first._compiled
    assert len(jax.devices()[0].client.live_executables()) == live - 5 + 1
    assert first.run(released := min(set(range(12)) - first._compiled.keys()), one) == 1 + released
    compilations.clear()
    assert users(one).item() == 3 and (first.count, compilations) == (13, [])


@maps_can_run_out
def test_an_error_comes_first_when_releasing_every_program_is_not_enough(fill_maps):
    steps = small_programs(2)
    steps.prepare([0])
    fill_maps(1.5)
    with pytest.raises(OutOfMemoryError, match=r"memory maps.*vm\.max_map_count"):
        steps.prepare([1])
    fill_maps(0.1)
    assert [steps.run(name, np.ones(1, np.float32)) for name in (0, 1)] == [1, 2] and steps.count == 3


@maps_can_run_out
def test_a_sweep_lets_go_of_old_programs_before_memory_maps_run_out(tiny, tmp_path, monkeypatch):
    def maps_after(num_pages):
        with engine(tiny, num_pages=num_pages) as llm:
            llm.generate([1], greedy(1))
        return Path("/proc/self/maps").read_text().count("\n")

    jax.clear_caches()
    first, second = maps_after(11), maps_after(12)
    (tmp_path / "limit").write_text(str(2 * first))
    monkeypatch.setattr(programs, "_MOST_MAPS", tmp_path / "limit")
    assert maps_after(13) < second
