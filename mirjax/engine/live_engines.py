"""Makes room for a new engine by closing one that a notebook is replacing, and otherwise says what holds the memory.

In `llm = LLM(...)`, the old engine is bound to `llm` until the new one is built. A notebook's output history may hold
it for longer still.
"""

import contextlib
import dis
import gc
import itertools
import logging
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, ModuleType
from typing import Any, Protocol

from mirjax.engine.build import Blueprint
from mirjax.engine.core import Core
from mirjax.engine.loop import Loop
from mirjax.runtime import Placement
from mirjax.runtime.device import GIB
from mirjax.types.errors import OutOfMemoryError

logger = logging.getLogger("mirjax")
_STORES = ("STORE_NAME", "STORE_GLOBAL")


class Engine(Protocol):
    _core: Core
    _loop: Loop

    def close(self) -> None: ...


_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()


def register(engine: Engine) -> None:
    _engines[id(engine)] = engine


def make_room(placement: Placement, design: Callable[[int], Blueprint]) -> None:
    """`design` fits the new engine to so many free bytes. Nothing is closed unless that gives it more."""
    if placement.processes[1:] or not (held := _held(_open(), placement)):
        return
    if held > placement.free_bytes() // 10:
        gc.collect()  # One that was dropped with requests in flight is in a cycle.
    replaced = [each for each in _replaced() if _held([each], placement) and not each._loop.running]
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
    try:
        yield
    except OutOfMemoryError as error:
        if others := [f"{each!r} holds {_bytes(each) / GIB:.2f} GiB{_known_as(each)}" for each in _open()]:
            error.args = (f"{error}; or first call close() on an engine that is still open: {', and '.join(others)}",)
        raise


def _open() -> list[Engine]:
    return [engine for engine in list(_engines.values()) if not engine._core.freed]


def _bytes(engine: Engine) -> int:
    """On one of its devices."""
    core = engine._core
    pools = 0 if core.asleep else core.config.pool_bytes
    return pools + sum(part.weights.model.weight_bytes for part in core.runner.parts)


def _held(engines: Iterable[Engine], placement: Placement) -> int:
    devices = set(placement.devices)
    return sum(_bytes(each) for each in engines if devices & set(each._core.runner.parts[0].placement.devices))


def _config(design: Callable[[int], Blueprint], free: int) -> Any:
    try:
        return design(free).config
    except OutOfMemoryError:
        return None


def _shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def _variables(shell: Any) -> dict[str, Any]:
    """The user's own, without `_`, `Out` and the like."""
    hidden = shell.user_ns_hidden
    return {name: value for name, value in shell.user_ns.items() if name not in hidden or hidden[name] is not value}


def _known_as(engine: Engine) -> str:
    variables = vars(sys.modules["__main__"]) if (shell := _shell()) is None else _variables(shell)
    names = [name for name, value in list(variables.items()) if value is engine]
    return f" as `{names[0]}`" if names else ""


def _replaced() -> list[Engine]:
    """The engines in the output history or in the variables that are being assigned, which nothing else reaches."""
    if (shell := _shell()) is None:
        return []
    frame: FrameType | None = sys._getframe(1)
    in_use: list[Any] = []
    while frame is not None and frame.f_locals is not shell.user_ns:
        if frame.f_globals is not globals():
            in_use += frame.f_locals.values()
        frame = frame.f_back
    if frame is None:
        return []
    variables = _variables(shell)
    going = [variables.pop(name, None) for name in _assigned(frame)]
    history = shell.user_ns.get("_oh", {})
    found, kept = _reached([*going, *history.values()], shell), _reached([*variables.values(), *in_use], shell)
    return [engine for engine in _open() if id(engine) in found - kept]


def _assigned(frame: FrameType) -> set[str]:
    """The names that will take the value which the frame is computing, unless it reads them first."""
    rest = (each for each in dis.get_instructions(frame.f_code) if each.offset > frame.f_lasti)
    read: set[str] = set()
    for instruction in rest:
        if instruction.opname in _STORES:
            stores = itertools.takewhile(lambda each: each.opname in _STORES, itertools.chain([instruction], rest))
            return {each.argval for each in stores} - read
        if instruction.opname.startswith(("POP_", "JUMP", "STORE_", "RETURN_", "BEFORE_")):
            break
        if instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
            read.add(instruction.argval)
    return set()


def _reached(values: list[Any], shell: Any, depth: int = 3) -> set[int]:
    """The engines among the values, in their items and attributes, and in those of these."""
    found, seen = set(), {id(shell), id(shell.user_ns), id(shell.user_ns.get("_oh"))}
    for _ in range(depth + 1):
        found |= {id(value) for value in values if id(value) in _engines}
        new = {id(value): value for value in values if gc.is_tracked(value) and id(value) not in seen}
        seen |= new.keys()
        values = gc.get_referents(*(value for value in new.values() if not isinstance(value, ModuleType | type)))
    return found
