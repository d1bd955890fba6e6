"""Limits on a constraint's size and depth, and a stack that holds anything within them.

llguidance compiles by recursion, and a stack overflow in native code ends the process.
"""

import concurrent.futures
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

MAX_CHARACTERS = 2_000_000
MAX_PATTERN_CHARACTERS = 250_000
MAX_REPETITIONS = 5_000
MAX_NESTING = 120
MAX_DEPTH = 800
MAX_RULES = 25_000
MAX_KEYS = 5_000
MAX_COPIES = 500_000

_STACK_BYTES = 64 << 20
_STACK_SIZE_LOCK = threading.Lock()
_COSTLY = re.compile(r"(?P<costly>[?*+{\[]|\\[dDsSwWpP])|\(\?|\\.", re.DOTALL)
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)

Result = TypeVar("Result")
Rule = TypeVar("Rule", bound=Hashable)


class LimitError(Exception):
    """The constraint is too large or too deep. It fails its own request, and not the building of the parameters."""


def check_count(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"it has more {what} than the limit of {limit:,}; make it smaller")


def check_size(characters: int) -> None:
    check_count(characters, MAX_CHARACTERS, "characters")


def check_pattern(pattern: str) -> None:
    check_count(len(pattern), MAX_PATTERN_CHARACTERS, "characters in one pattern")
    count = sum(match["costly"] is not None for match in _COSTLY.finditer(pattern))
    check_count(count, MAX_REPETITIONS, "repetitions and classes in one pattern")


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"its chain of references is deeper than the limit of {MAX_DEPTH}; make it flatter")


def check_nesting(level: int) -> None:
    if level > MAX_NESTING:
        raise LimitError(f"its brackets nest deeper than the limit of {MAX_NESTING}; make it flatter")


def json_end(text: str, start: int = 0) -> int:
    """Where the JSON object or array at `start` ends. It checks the nesting, which a parser would recurse into."""
    level = 0
    for token in _JSON_TOKEN.finditer(text, start):
        if token[0] in "[{":
            level += 1
            check_nesting(level)
        elif token[0] in "]}":
            level -= 1
            if level <= 0:
                return token.end()
    return len(text)


def check_chains(references: Mapping[Rule, Sequence[tuple[Rule, int]]], roots: Iterable[Rule]) -> list[Rule]:
    """Refuses a chain of rules that is too deep, and returns the rules, each after those that it refers to.

    It goes depth first, as llguidance does, and a rule that recurs counts once.

    Args:
        references: For each rule, those that it names, in order, each with how many levels down in it that is.
    """
    heights: dict[Rule, int] = {}
    started: set[Rule] = set()
    for root in roots:
        if root in started:
            continue
        started.add(root)
        path = [(root, iter(references[root]))]
        while path:
            rule, remaining = path[-1]
            child = next((child for child, _ in remaining if child in references and child not in started), None)
            if child is None:
                path.pop()
                heights[rule] = max((levels + heights.get(child, 0) for child, levels in references[rule]), default=0)
            else:
                started.add(child)
                path.append((child, iter(references[child])))
            check_depth(max(len(path), heights.get(rule, 0)))
    return list(heights)


def on_large_stack(function: Callable[[], Result]) -> Result:
    """Calls the function on a new thread with a large stack, since the caller's may be small or nearly full."""
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # A panic in Rust is no `Exception`.
            future.set_exception(error)

    # The size is a setting of the process, which a thread reads as it starts.
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            threading.Thread(target=run, name="mirjax-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return future.result()
