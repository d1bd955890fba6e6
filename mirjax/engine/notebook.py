"""Finds which variables the running statement of an IPython cell assigns, and which it still needs.

IPython's `pre_run_cell` event gives the cell's source. The statement is found in its syntax tree by the line and column
that a traceback would show.
"""

import ast
import inspect
import linecache
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

# These magics compile their argument themselves, so it raises no event and leaves no source behind.
_TIMING_MAGICS = ("time", "prun")
# The iterator or context manager in their header stays alive, in no variable, while their body runs.
_HOLDING_STATEMENTS = (ast.For, ast.AsyncFor, ast.With, ast.AsyncWith)


class Statement(NamedTuple):
    """The variables of a statement that is partway through a call.

    Attributes:
        assigned: Those that it rebinds after the call returns.
        read_outside: Those that it reads outside the call, or that an enclosing `for` or `with` has read.
        passed: Those that appear whole in the call, as `llm` does in `make(llm)`.
        dereferenced: Those of which the call takes an attribute, as in `make(llm.config)`.
    """

    assigned: set[str]
    read_outside: set[str]
    passed: set[str]
    dereferenced: set[str]


class _CellListener:
    """Keeps the `ExecutionInfo` of the innermost running cell, or None if IPython has not announced that cell."""

    def __init__(self, events: Any) -> None:
        self.cell: Any = None
        events.register("pre_execute", self._forget)  # A silent cell raises this event, but not the next.
        events.register("pre_run_cell", self._remember)
        events.register("post_execute", self._forget)

    def _remember(self, info: Any) -> None:
        self.cell = info

    def _forget(self) -> None:
        self.cell = None


_listeners: weakref.WeakKeyDictionary[Any, _CellListener] = weakref.WeakKeyDictionary()


def current_shell() -> Any:
    """The IPython shell of this process, or None. It never imports IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def listen_for_cells() -> None:
    """Subscribes to the events of the current IPython shell, if there is one. A second call does nothing."""
    if (shell := current_shell()) is not None and shell not in _listeners:
        _listeners[shell] = _CellListener(shell.events)


def user_variables(shell: Any) -> dict[str, Any]:
    """The notebook's variables, without IPython's, such as `_` and `Out`."""
    hidden = shell.user_ns_hidden
    return {name: value for name, value in shell.user_ns.items() if name not in hidden or hidden[name] is not value}


def running_statement(shell: Any, frames: Sequence[FrameType]) -> Statement | None:
    """The statement that the notebook is running, or None if its source cannot be found.

    Args:
        shell: The IPython shell.
        frames: The frames that run at the notebook's top level, innermost first. A magic such as `%time` adds one.
    """
    if not (path := _path_to_running_expression(shell, frames)):
        return None
    *ancestors, running = path
    *enclosing, statement = (node for node in ancestors if isinstance(node, ast.stmt))

    targets: list[ast.AST] = [node.target for node in ancestors if isinstance(node, ast.NamedExpr | ast.AnnAssign)]
    if isinstance(statement, ast.Assign):
        targets += statement.targets
    assigned = {name.id for name in _names(targets) if isinstance(name.ctx, ast.Store)}

    holders = [node for node in enclosing if isinstance(node, _HOLDING_STATEMENTS)]
    headers = [child for node in (*holders, statement) for child in ast.iter_child_nodes(node)]
    names = _names(child for child in headers if not isinstance(child, ast.stmt))
    reads = {name for name in names if isinstance(name.ctx, ast.Load)}
    # A call's arguments are evaluated before it starts. A comprehension has more to evaluate as it runs.
    in_call = set(ast.walk(running)) if isinstance(running, ast.Call | ast.Await) else set()
    owners = {node.value for node in in_call if isinstance(node, ast.Attribute)}
    return Statement(
        assigned=assigned,
        read_outside={name.id for name in reads - in_call},
        passed={name.id for name in (reads & in_call) - owners},
        dereferenced={name.id for name in reads & owners},
    )


def _path_to_running_expression(shell: Any, frames: Sequence[FrameType]) -> list[ast.AST]:
    """The nodes from the root of the syntax tree down to the expression that `frames[0]` is evaluating.

    It is empty unless an expression ends exactly where the frame says, so a wrong source is not trusted.
    """
    if not frames:
        return []
    position = inspect.getframeinfo(frames[0], context=0).positions
    if position is None or position.col_offset is None:
        return []  # Python runs with `-X no_debug_ranges`.
    try:
        tree = ast.parse(_source(shell, frames))
    except (SyntaxError, ValueError):
        return []
    # For a method call over several lines, Python reports the method's name as the start.
    start, end = (position.lineno, position.col_offset), (position.end_lineno, position.end_col_offset)
    found: list[ast.AST] = []
    paths: list[list[ast.AST]] = [[tree]]
    while paths:
        path = paths.pop()
        node = path[-1]
        if isinstance(node, ast.expr) and (node.end_lineno, node.end_col_offset) == end:
            found = path if (node.lineno, node.col_offset) <= start else found
        paths += ([*path, child] for child in ast.iter_child_nodes(node))
    return found


def _source(shell: Any, frames: Sequence[FrameType]) -> str:
    """The Python that `frames[0]` was compiled from, with magics turned into calls. It is empty if that is unknown."""
    filename, caller = frames[0].f_code.co_filename, frames[0].f_back
    if caller is not None and caller.f_code.co_name == "run_code":  # The shell's method that runs a cell.
        if (listener := _listeners.get(shell)) is not None and listener.cell is not None:
            return getattr(listener.cell, "transformed_cell", None) or shell.transform_cell(listener.cell.raw_cell)
    elif filename.startswith("<"):
        return _timed_source(shell, _path_to_running_expression(shell, frames[1:]))
    # A cell that began before the subscription is kept here for tracebacks. So is a file under `%run -i`.
    linecache.checkcache(filename)
    return "".join(linecache.getlines(filename))


def _timed_source(shell: Any, path: Sequence[ast.AST]) -> str:
    """The code that `%time` or `%prun` was given, if `path` ends in IPython's call of one."""
    match path:
        case [*_, ast.Call(ast.Attribute(attr="run_line_magic" | "run_cell_magic"), [magic, *_, code])]:
            if isinstance(magic, ast.Constant) and isinstance(code, ast.Constant) and magic.value in _TIMING_MAGICS:
                return shell.transform_cell(code.value)
    return ""


def _names(roots: Iterable[ast.AST]) -> Iterator[ast.Name]:
    return (node for root in roots for node in ast.walk(root) if isinstance(node, ast.Name))
