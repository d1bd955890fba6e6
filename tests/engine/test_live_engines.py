"""An engine that is let go frees its memory, and one that a notebook replaces makes room for the next."""

import gc
import types
import weakref

import jax
import pytest

import mirjax
from mirjax.engine import live_engines, notebook
from mirjax.runtime import Placement
from support.engines import SMALL, engine, greedy
from support.notebooks import run_cell, session

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("engine.test_lifecycle")]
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
        "handle = llm.submit('a', params)\n" + BUILD,
        "def build():\n    return mirjax.LLM(model, **fields)\n"
        + BUILD.replace("mirjax.LLM(model, **fields)", "build()"),
    ],
    ids=["same", "edited", "only_in_the_history", "with_a_request", "beside_its_handle", "through_a_function"],
)
def test_a_cell_that_builds_the_engine_runs_again(shell, again, caplog):
    for cell in (BUILD, again, again):
        run_cell(shell, cell)
    assert closings(caplog) == 2
    assert shell.user_ns["llm"].stats().completed == 1


def test_a_pool_that_takes_what_is_free_is_as_large_the_second_time(shell, device, monkeypatch, caplog):
    """The pool is sized from the memory that is free, of which the first engine leaves about a tenth."""
    monkeypatch.setattr(Placement, "pool_bytes", lambda _, spare, context: int(0.9 * spare))
    device[0], sizes = 3 * 2**20, []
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


NEW = "mirjax.LLM(model, **fields)"
REPLACING = {
    "after a line magic": f"%pwd\nx = %pwd\nllm = {NEW}",
    "under %time": f"%time llm = {NEW}",
    "under %%time": f"%%time\n\nx = 1\nllm = {NEW}\nx",
    "under %%prun": f"%%prun -q\nllm = {NEW}",
    "under %%capture": f"%%capture\nx = 1\nllm = {NEW}",
    "under two magics": f"%%capture\n%%time\nllm = {NEW}",
    "after a nested cell": f"get_ipython().run_cell('x = 1')\nllm = {NEW}",
    "in a silent cell": f"get_ipython().run_cell('\\n\\nllm = {NEW}', silent=True)",
    "in a file": "%run -i build.py",
    "awaited": f"async def build():\n    return {NEW}\nllm = await build()",
    "after an await": f"import asyncio\nawait asyncio.sleep(0)\nllm = {NEW}",
    "on a line with others": f"x = 'é', llm.vocab_size; llm = {NEW}; llm.vocab_size",
    "after a form feed": f"x = 'a\fb'\nllm = {NEW}",
    "in a loop": f"for seed in [0]: llm = {NEW}",
    "in a branch": f"try:\n    if llm:\n        llm = {NEW}\nexcept KeyError:\n    llm.close()",
    "over several lines": "llm = (\n    mirjax\n    .LLM(\n        model, **fields\n    )\n)",
    "in a tuple": f"x, (llm, *rest) = 1, ({NEW}, 2)",
    "in a chain": f"x = llm = {NEW}\ndel x",
    "annotated": f"llm: mirjax.LLM = {NEW}",
    "by a walrus": f"if llm := {NEW}:\n    llm.vocab_size",
    "from a setting of the old": "llm = mirjax.LLM(model, seed=llm.vocab_size)",
    "with a processor that names it": "def cut(x): return x[: llm.vocab_size]\nllm = mirjax.LLM(logits_processor=cut)",
}
KEEPING = {
    "read earlier": f"llm = (llm, {NEW})",
    "swapped": f"old, llm = llm, {NEW}",
    "read by a target": f"llm.x = llm = {NEW}",
    "added to": f"llm = [llm]\ntry:\n    llm += [{NEW}]\nfinally:\n    llm = llm[0]",
    "assigned by the next statement": f"other = {NEW}; llm = other",
    "assigned by the other branch": f"if llm: {NEW}\nelse: llm = {NEW}",
    "assigned in a function": f"def build():\n    llm = {NEW}\nbuild()",
    "passed to a builtin": f"llm = list(map(lambda _: {NEW}, [0, llm]))",
    "iterated over": f"for x in [0, llm]:\n    llm = {NEW}",
    "in a comprehension": f"llm = [{NEW} for _ in [0, llm]]",
    "read by the builder": f"def build():\n    return {NEW}, llm.stats()\nllm = build()",
    "read by a later helper": f"def old(): return llm\ndef stats(): return old().stats()\nllm = {NEW}, stats()",
    "read by a later method": f"class Judge:\n    def ask(self): return llm\njudge = Judge()\nllm = {NEW}, judge.ask()",
    "read by a callback": f"def build(then):\n    return {NEW}, then()\nllm = build(lambda: llm.stats())",
    "read from the history": f"llm = {NEW}, _",
    "read from Out": f"llm = {NEW}, Out[1]",
    "nested deeply": f"kept = [[[[[[[llm]]]]]]]\nllm = {NEW}\n",
    "in a closure": f"kept = (lambda old: lambda: old)(llm)\nllm = {NEW}",
    "in a class": f"class kept:\n    engine = llm\nllm = {NEW}",
    "in a module": f"import types\nkept = types.ModuleType('helpers_of_a_user')\nkept.engine = llm\nllm = {NEW}",
    "under %time": f"%time llm = {NEW}, llm",
    "in code with no source": f"exec('llm = {NEW}, llm')",
    "awaited": f"async def build(old):\n    return {NEW}\nllm = await build(llm)",
}


class StandIn:
    """Takes `LLM`'s place where only the cell's syntax matters. It closes every engine that it may."""

    vocab_size, closed = 8, False

    def __init__(self, *_, **__):
        for old in live_engines._replaced():
            old.closed = True
        live_engines.register(self)

    def stats(self):
        assert not self.closed


@pytest.fixture
def stand_in_shell(tmp_path, monkeypatch):
    monkeypatch.setattr(live_engines, "_engines", weakref.WeakValueDictionary())
    monkeypatch.setattr(live_engines, "_open", lambda: list(live_engines._engines.values()))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "build.py").write_text(f"llm = {NEW}")
    with session(tmp_path) as shell:
        shell.push({"mirjax": types.SimpleNamespace(LLM=StandIn), "model": None, "fields": {}})
        run_cell(shell, f"llm = {NEW}\nllm")
        yield shell


@pytest.mark.parametrize("form", REPLACING)
def test_the_old_engine_is_closed_however_the_cell_assigns_the_new_one(stand_in_shell, form):
    old = stand_in_shell.user_ns["llm"]
    run_cell(stand_in_shell, REPLACING[form])
    assert old.closed and not stand_in_shell.user_ns["llm"].closed


@pytest.mark.parametrize("form", KEEPING)
def test_an_engine_that_the_notebook_can_still_use_is_never_closed(stand_in_shell, form):
    old = stand_in_shell.user_ns["llm"]
    run_cell(stand_in_shell, KEEPING[form])
    assert not old.closed


def test_a_loop_replaces_engines_in_the_cell_that_first_imports_mirjax(shell, caplog):
    """That cell began before mirjax could listen to IPython's events."""
    assert shell not in notebook._listeners
    run_cell(shell, f"import mirjax\nfor _ in range(3):\n    llm = {NEW}\n    llm.wake()")
    assert closings(caplog) == 2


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
