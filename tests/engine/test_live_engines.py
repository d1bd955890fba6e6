"""An engine that is let go frees its memory, and one that a notebook replaces makes room for the next."""

import gc
import weakref

import jax
import pytest

import mirjax
from mirjax.engine import live_engines
from mirjax.runtime import Placement
from support.engines import SMALL, engine, greedy
from support.notebooks import run_cell, session

pytestmark = pytest.mark.xdist_group("engine.test_lifecycle")
BUILD = "llm = mirjax.LLM(model, **fields)\nllm.generate('a', params)\nllm"


def live_bytes():
    return sum(each.nbytes for each in jax.live_arrays() if not each.is_deleted())


@pytest.fixture
def device(tiny, monkeypatch):
    """What is free follows the arrays that are live. There is room for one engine, and not for two."""
    monkeypatch.setattr(live_engines, "_engines", weakref.WeakValueDictionary())
    gc.collect()
    start = live_bytes()
    monkeypatch.setattr(Placement, "free_bytes", lambda _: limit[0] - (live_bytes() - start))
    limit = [2**30]
    with engine(tiny) as llm:
        llm.generate("a", greedy(2))
        limit[0] = 2 * (live_bytes() - start) - 1
    return limit


@pytest.fixture
def shell(device, tiny, tmp_path):
    with session(tmp_path) as shell:
        shell.push({"mirjax": mirjax, "model": tiny, "fields": SMALL, "params": greedy(2)})
        yield shell


def closings(caplog):
    return sum("to make room" in each.getMessage() for each in caplog.records)


def test_an_engine_is_freed_with_its_last_reference_and_no_collection(tiny):
    gc.collect()
    gc.disable()
    try:
        start, llm = live_bytes(), engine(tiny)
        llm.generate("a", greedy(2))
        assert live_bytes() > start
        del llm
        assert live_bytes() == start
        handle = engine(tiny).submit("a", greedy(2))
        assert handle.result().finish_reason == "length"
        del handle
        assert live_bytes() == start
    finally:
        gc.enable()


def test_a_fork_outlives_the_engine_that_lent_it_the_weights(tiny):
    with engine(tiny).fork() as fork:
        assert fork.generate("a", greedy(2))[0].finish_reason == "length"


@pytest.mark.parametrize(
    "again",
    [
        BUILD,
        BUILD.replace("**fields", "seed=1, **fields"),
        "del llm\n" + BUILD,
        "llm.submit('a', params)\n" + BUILD,
        "def build():\n    return mirjax.LLM(model, **fields)\n"
        + BUILD.replace("mirjax.LLM(model, **fields)", "build()"),
    ],
    ids=["same", "edited", "only_in_the_history", "with_a_request", "through_a_function"],
)
def test_a_cell_that_builds_the_engine_runs_again(shell, again, caplog):
    for cell in (BUILD, again, again):
        run_cell(shell, cell)
    assert closings(caplog) == 2
    assert shell.user_ns["llm"].stats().completed == 1


def test_a_pool_that_takes_what_is_free_is_as_large_the_second_time(shell, device, monkeypatch, caplog):
    """The leftovers would do for a second engine, but with a tenth of the pages."""
    monkeypatch.setattr(Placement, "pool_bytes", lambda _, spare, context: int(0.9 * spare))
    device[0], sizes = 2**20, []
    for _ in range(2):
        run_cell(shell, "llm = mirjax.LLM(model, **fields | {'num_pages': None, 'max_num_seqs': 16})\nllm.wake()")
        sizes.append(shell.user_ns["llm"].config.num_pages)
    assert sizes[0] == sizes[1] and closings(caplog) == 1


@pytest.mark.parametrize(
    "cell",
    [
        "other = mirjax.LLM(model, **fields)",
        "old = llm\n" + BUILD,
        "kept = {'engines': [llm]}\n" + BUILD,
        "llm = (mirjax.LLM(model, **fields), llm)",
        "def second(first):\n    return mirjax.LLM(model, **fields)\nllm = second(llm)",
    ],
    ids=["another_name", "an_alias", "a_container", "read_later", "an_argument"],
)
def test_an_engine_that_is_wanted_stays_open_and_the_error_names_it(shell, cell, caplog):
    run_cell(shell, BUILD)
    with pytest.raises(mirjax.OutOfMemoryError, match=r"call close\(\) on .*LLM\(.* holds .* as `llm`"):
        run_cell(shell, cell)
    assert not closings(caplog)
    assert shell.user_ns["llm"].generate("a", greedy(2))[0].finish_reason == "length"


def test_an_engine_that_a_thread_is_running_stays_open(shell, caplog):
    run_cell(shell, BUILD)
    with shell.user_ns["llm"]._core.locks.use_devices(), pytest.raises(mirjax.OutOfMemoryError):
        run_cell(shell, BUILD)
    assert not closings(caplog)


def test_nothing_is_closed_while_there_is_room_or_for_an_engine_that_cannot_be_built(shell, device, caplog):
    run_cell(shell, BUILD)
    with pytest.raises(mirjax.InvalidArgumentError):
        run_cell(shell, "llm = mirjax.LLM(model, max_model_len=10**6, **fields)")
    with pytest.raises(mirjax.OutOfMemoryError):
        run_cell(shell, "llm = mirjax.LLM(model, **fields | {'num_pages': 10**6})")
    device[0] = 2**30
    run_cell(shell, BUILD)
    assert not closings(caplog)


def test_a_script_is_told_what_to_close_unless_only_a_cycle_holds_it(device, tiny):
    cycle = [engine(tiny)]
    cycle[0].wake()
    cycle.append(cycle)
    with pytest.raises(mirjax.OutOfMemoryError, match="still open"):
        engine(tiny)
    del cycle
    engine(tiny).close()
