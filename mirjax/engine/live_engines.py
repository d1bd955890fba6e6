"""Tracks the open engines of this process, to free one that a notebook is replacing, or to name them in an error.

In `llm = LLM(...)`, the old engine stays bound to `llm`, and keeps its memory, until the new one is built. A notebook's
output history may hold it for longer still. When in doubt, an engine stays open.
"""

import contextlib
import gc
import logging
import math
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any, Protocol

from mirjax.engine import notebook
from mirjax.engine.build import Blueprint
from mirjax.engine.core import Core
from mirjax.engine.loop import Loop
from mirjax.engine.memory_plan import slots_bytes
from mirjax.fingerprint import is_library, names_in
from mirjax.runtime import Placement
from mirjax.runtime.device import GIB
from mirjax.types.errors import OutOfMemoryError

logger = logging.getLogger("mirjax")
# An engine this many references below a rebound variable, as in a list or a wrapper, is dropped with it.
_MAX_DROPPED_DEPTH = 3


class Engine(Protocol):
    _core: Core
    _loop: Loop

    def close(self) -> None: ...


_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


def register(engine: Engine) -> None:
    _engines[id(engine)] = engine
    notebook.listen_for_cells()


def make_room(placement: Placement, design: Callable[[int], Blueprint]) -> None:
    """Closes the engines that a notebook is replacing, if the new engine needs their memory.

    Args:
        placement: The new engine's devices.
        design: Sizes the new engine for a number of free bytes. If more bytes change nothing, nothing is closed.
    """
    if placement.processes[1:] or not (held := _held(_open(), placement)):
        return
    if held > placement.free_bytes() // 10:
        gc.collect()  # An engine that was dropped with requests in flight is in a reference cycle.
    replaced = [engine for engine in _replaced() if _held([engine], placement) and not engine._loop.running]
    if not replaced:
        return
    free = placement.free_bytes()
    if _config(design, free) == _config(design, free + _held(replaced, placement)):
        return
    for engine in replaced:
        logger.warning("closed %r to make room, as no variable will refer to it after this statement", engine)
        engine.close()


@contextlib.contextmanager
def naming_other_engines() -> Iterator[None]:
    """Adds the open engines, and the memory that each holds, to an `OutOfMemoryError` from the block."""
    try:
        yield
    except OutOfMemoryError as error:
        if others := [f"{other!r} holds {_bytes(other) / GIB:.2f} GiB{_known_as(other)}" for other in _open()]:
            error.args = (f"{error}; or first call close() on an engine that is still open: {', and '.join(others)}",)
        raise


def _open() -> list[Engine]:
    return [engine for engine in list(_engines.values()) if not engine._core.freed]


def _bytes(engine: Engine) -> int:
    """The bytes of its weights, its KV cache and its sampler's state on one of its devices."""
    core = engine._core
    models = [part.weights.model for part in core.runner.parts]
    caches = 0 if core.asleep else core.config.pool_bytes + sum(slots_bytes(core.config, model) for model in models)
    return caches + sum(model.weight_bytes for model in models)


def _held(engines: Iterable[Engine], placement: Placement) -> int:
    """The bytes on one device that these engines hold, counting those that share a device with `placement`."""
    devices = set(placement.devices)
    return sum(_bytes(engine) for engine in engines if devices & set(engine._core.runner.parts[0].placement.devices))


def _config(design: Callable[[int], Blueprint], free: int) -> Any:
    try:
        return design(free).config
    except OutOfMemoryError:
        return None


def _known_as(engine: Engine) -> str:
    """For an error, the name of a variable that holds the engine."""
    shell = notebook.current_shell()
    variables = vars(sys.modules["__main__"]) if shell is None else notebook.user_variables(shell)
    names = [name for name, value in list(variables.items()) if value is engine]
    return f" as `{names[0]}`" if names else ""


def _replaced() -> list[Engine]:
    """The engines that only the output history, or a variable that the notebook is about to rebind, still holds."""
    if (shell := notebook.current_shell()) is None:
        return []
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_globals is not globals()]
    top_level = [frame for frame in stack if frame.f_locals is shell.user_ns]
    if (statement := notebook.running_statement(shell, top_level)) is None:
        return []
    calls = stack[: stack.index(top_level[0])]
    needed = _needed_variables(shell, statement, calls)

    variables, history = notebook.user_variables(shell), shell.user_ns.get("_oh", {})
    dropped = [variables.pop(name, None) for name in statement.assigned] + list(history.values())
    kept = [*variables.values(), *(value for frame in calls for value in frame.f_locals.values())]
    for value in map(shell.user_ns.get, needed):
        kept += history.values() if value is history else [value]

    replaced = {id(value) for value in _reachable(dropped, shell, _MAX_DROPPED_DEPTH)} & set(_engines)
    if replaced:
        replaced.difference_update(map(id, _reachable(kept, shell)))
    return [engine for engine in _open() if id(engine) in replaced]


def _needed_variables(shell: Any, statement: notebook.Statement, calls: Sequence[FrameType]) -> set[str]:
    """The variables that may be read before the statement ends: by the statement, or by a function that it runs."""
    namespace = shell.user_ns
    user_calls = [frame for frame in calls if frame.f_globals is namespace]
    names = statement.read_outside.union(*(names_in(frame.f_code) for frame in user_calls))
    values = [*map(namespace.get, names), *(value for frame in user_calls for value in frame.f_locals.values())]
    while values:
        functions = (value for value in _reachable(values, shell) if type(value) is FunctionType)
        found = {name for value in functions if value.__globals__ is namespace for name in names_in(value.__code__)}
        values = [namespace[name] for name in found - names if name in namespace]
        names |= found
    # In `llm = LLM(model, llm.config)` the old engine has done its part. `engines.values()` still leads to engines.
    containers = {name for name in statement.dereferenced if id(namespace.get(name)) not in _engines}
    return names | statement.passed | containers


def _reachable(roots: Iterable[Any], shell: Any, max_depth: float = math.inf) -> Iterator[Any]:
    """The roots and all that they refer to, breadth first. It stays out of IPython and of libraries' globals."""
    seen = {id(value): value for value in (shell, shell.user_ns, shell.user_ns.get("_oh"), *vars(shell).values())}
    values, depth = list(roots), 0
    while values and depth <= max_depth:
        new = {id(value): value for value in values if gc.is_tracked(value) and id(value) not in seen}
        seen |= new
        yield from new.values()
        values = [referent for value in new.values() for referent in _referents(value)]
        depth += 1


def _referents(value: Any) -> list[Any]:
    kind = type(value)  # `isinstance` would run the code of a proxy.
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, value.__dict__]
    if issubclass(kind, ModuleType) and (kind is not ModuleType or is_library(getattr(value, "__name__", ""))):
        return []
    if issubclass(kind, type) and is_library(str(getattr(value, "__module__", "builtins"))):
        return []
    return gc.get_referents(value)
