"""Finds the globals, closure variables and imports that a function reads, by scanning its bytecode."""

import collections
import contextlib
import dis
import functools
import importlib
import importlib.util
import os
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from absl import flags

# A variable's name, and the attributes that the code then takes, as in `config.optimizer.lr`.
Chain = tuple[str, ...]

_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_CLOSURE_LOADS = ("LOAD_DEREF", "LOAD_CLASSDEREF")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_WRITES = ("append", "appendleft", "extend", "add", "update")
_STDLIB = Path(sysconfig.get_path("stdlib"))


def is_library_path(path: str | os.PathLike[str]) -> bool:
    """Whether the path is in the standard library or in an installed package."""
    return Path(path).is_relative_to(_STDLIB) or not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


@functools.cache
def is_library(module: str) -> bool:
    """Whether the module is Python's, mirjax's or an installed package's. Any other is the user's."""
    package = module.partition(".")[0]
    if package in ("mirjax", "mirjax_kernels"):
        return True
    try:
        spec = None if package == "__main__" else importlib.util.find_spec(package)
    except (ImportError, ValueError):
        return False
    if spec is None:
        return False
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    return all(is_library_path(place or "") for place in places)


def only_appends(value: Any, method: str) -> bool:
    """Whether the method only adds to a container, as `log.append` does, so that its contents affect no result."""
    return method in _WRITES and isinstance(value, list | set | dict | collections.deque)


def global_reads(function: types.FunctionType) -> dict[str, Any]:
    """The globals that the function reads, by dotted name. Of `config.lr`, only that attribute is returned."""
    chains = _chains(function.__code__, _GLOBAL_LOADS)
    if ("globals",) in chains:
        # `globals()[name]` may fetch any name that the code mentions, or any function that an argument names.
        functions = {name for name, value in function.__globals__.items() if isinstance(value, types.FunctionType)}
        chains |= {(name,) for name in names_in(function.__code__) | functions}
    known = (chain for chain in chains if chain[0] in function.__globals__ and not chain[0].startswith("__"))
    return dict(found for chain in sorted(known) for found in _follow(function.__globals__[chain[0]], chain))


def closure_reads(function: types.FunctionType) -> list[Any]:
    """The closure variables that the function reads, narrowed to attributes as in `global_reads`."""
    chains, reads = sorted(_chains(function.__code__, _CLOSURE_LOADS)), dict[str, Any]()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            for chain in [chain for chain in chains if chain[0] == name] or [(name,)]:
                reads.update(_follow(cell.cell_contents, chain))
    return list(reads.values())


def imported_reads(function: types.FunctionType, is_users: Callable[[str], bool]) -> dict[str, Any]:
    """The values that the function reads through imports in its body: members of the user's modules, and absl flags."""
    names, reads = names_in(function.__code__), dict[str, Any]()
    for module, taken in _imports(function):
        if module.partition(".")[0] == "absl" and "FLAGS" in names:
            reads |= {f"FLAGS.{name}": flags.FLAGS[name].value for name in names if name in flags.FLAGS}
        elif is_users(module):
            with contextlib.suppress(ImportError):
                members = vars(importlib.__import__(module, fromlist=taken or ["__name__"]))
                reads |= {f"{module}.{name}": members[name] for name in names if name in members}
    return reads


def names_in(code: types.CodeType) -> set[str]:
    """Every variable name, attribute name and string constant in the code and in its nested functions."""
    words = (word for part in _with_nested(code) for word in (*part.co_names, *part.co_consts))
    return {word for word in words if isinstance(word, str) and not word.startswith("__")}


def _follow(value: Any, chain: Chain) -> Iterator[tuple[str, Any]]:
    """Follows the chain's attributes while they are plain data, and yields the dotted name and value that it reaches.

    It yields nothing for a container that the code only appends to.
    """
    name = chain[0]
    for attribute in chain[1:]:
        if only_appends(value, attribute):
            return
        if isinstance(value, flags.FlagValues):
            if attribute not in value:
                break
            value = value[attribute].value
        else:
            members = getattr(value, "__dict__", {})
            if attribute not in members or not _stands_alone(members[attribute], value):
                break
            value = members[attribute]
        name = f"{name}.{attribute}"
    yield name, value


def _stands_alone(member: Any, owner: Any) -> bool:
    """Whether an attribute can be hashed without its owner.

    A method cannot, as it may read the rest of its class. In a library, only flags and `sys.argv` are the user's.
    """
    if isinstance(owner, type):
        return not hasattr(member, "__get__")
    if isinstance(owner, types.ModuleType) and is_library(owner.__name__):
        return isinstance(member, flags.FlagValues) or member is flags or member is sys.argv
    return True


def _chains(code: types.CodeType, loads: tuple[str, ...]) -> set[Chain]:
    """Each variable that one of the `loads` instructions reads, with the attributes that follow it."""
    chains: list[list[str]] = []
    for part in _with_nested(code):
        following = False
        for instruction in dis.get_instructions(part):
            if instruction.opname in loads:
                chains.append([instruction.argval])
                following = True
            elif following and instruction.opname in _ATTRIBUTE_LOADS and not instruction.is_jump_target:
                chains[-1].append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG" or instruction.is_jump_target:
                following = False
    return set(map(tuple, chains))


def _imports(function: types.FunctionType) -> Iterator[tuple[str, tuple[str, ...] | None]]:
    """Each module that the function's body imports, with the names of a `from ... import`."""
    for part in _with_nested(function.__code__):
        instructions = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for level, taken, instruction in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if instruction.opname == "IMPORT_NAME":  # The two instructions before it load its level and its names.
                relative = "." * level.argval + instruction.argval
                with contextlib.suppress(ImportError):
                    yield importlib.util.resolve_name(relative, function.__globals__.get("__package__")), taken.argval


def _with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_nested(constant)
