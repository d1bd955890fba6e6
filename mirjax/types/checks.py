"""Validation of a user's values. A check returns the value in plain Python form, or raises `InvalidArgumentError`."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Collection
from typing import Any

from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_float, is_integer, plain
from mirjax.types.vllm_names import vllm_advice

# Takes a field's name and its value, and returns the value to store.
Check = Callable[[str, Any], Any]


def require(name: str, value: object, holds: bool, wanted: str) -> None:
    """Raises an error that names the field, what it must be and its value, unless the condition `holds`."""
    if not holds:
        raise InvalidArgumentError(f"{name} must be {wanted}, but is {value!r}")


def suggestion(word: object, known: Collection[str], kind: str = "") -> str:
    """The advice for an unknown name: the nearest of `known`, or else all of them.

    If vLLM has a name of that `kind`, such as "config field", the advice is exact and no guess.
    """
    if advice := vllm_advice(kind, word):
        return advice
    nearest = difflib.get_close_matches(str(word), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(known)}"


@dataclasses.dataclass(frozen=True)
class Integer:
    """Accepts an integer from `least` to `most`, and None if it is `optional`."""

    least: float = -math.inf
    most: float = math.inf
    optional: bool = False

    def __call__(self, name: str, value: Any) -> int | None:
        return None if value is None and self.optional else integer(name, value, self.least, self.most)


def integer(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> int:
    wanted = f"an integer of at least {least}" if least > -math.inf else "an integer"
    require(name, value, is_integer(value) and value >= least, wanted)
    require(name, int(value), int(value) <= most, f"at most {most}")
    return int(value)


@dataclasses.dataclass(frozen=True)
class Number:
    """Accepts a finite number from `least` to `most`. With `above`, `least` itself is excluded."""

    least: float = -math.inf
    most: float = math.inf
    above: bool = False

    def __call__(self, name: str, value: Any) -> float:
        number, bounds = as_float(value), []
        if self.least > -math.inf:
            bounds.append(f" above {self.least}" if self.above else f" at least {self.least}")
        if self.most < math.inf:
            bounds.append(f" at most {self.most}")
        high_enough = number > self.least if self.above else number >= self.least
        holds = math.isfinite(number) and high_enough and number <= self.most
        require(name, value, holds, "a finite number" + " and".join(bounds))
        return number


@dataclasses.dataclass(frozen=True)
class Choice:
    """Accepts one of `names`. Where there is an `otherwise`, it checks the values that are not strings."""

    names: Collection[str]
    otherwise: Check | None = None

    def __call__(self, name: str, value: Any) -> Any:
        if self.otherwise is not None and not isinstance(value, str):
            return self.otherwise(name, value)
        chosen = plain(value)
        require(name, value, isinstance(chosen, str) and chosen in self.names, f"one of {', '.join(self.names)}")
        return chosen


@dataclasses.dataclass(frozen=True)
class Satisfies:
    """Accepts, unchanged, any value for which `predicate` is true. `wanted` describes such values in the error."""

    predicate: Callable[[Any], bool]
    wanted: str

    def __call__(self, name: str, value: Any) -> Any:
        require(name, value, self.predicate(value), self.wanted)
        return value


def boolean(name: str, value: Any) -> bool:
    """Accepts True or False, and no other truthy or falsy value."""
    require(name, value, isinstance(plain(value), bool), "True or False")
    return bool(value)


@dataclasses.dataclass(frozen=True)
class Checks:
    """Applies checks to the attributes of `owner`, such as a frozen dataclass in its `__post_init__`.

    It suits bounds that depend on other fields. `mirjax.types.fields` declares fixed ones on the field itself.
    """

    owner: object

    def require(self, name: str, holds: bool, wanted: str) -> None:
        require(name, getattr(self.owner, name), holds, wanted)

    def store(self, name: str, value: object) -> None:
        object.__setattr__(self.owner, name, value)

    def integer(self, name: str, least: float = -math.inf, *, optional: bool = False) -> None:
        self._apply(name, Integer(least), optional)

    def number(
        self,
        name: str,
        least: float = -math.inf,
        most: float = math.inf,
        *,
        above: bool = False,
        optional: bool = False,
    ) -> None:
        self._apply(name, Number(least, most, above), optional)

    def flag(self, name: str) -> None:
        self._apply(name, boolean)

    def choice(self, name: str, known: Collection[str]) -> None:
        self._apply(name, Choice(known))

    def _apply(self, name: str, check: Check, optional: bool = False) -> None:
        value = getattr(self.owner, name)
        if value is not None or not optional:
            self.store(name, check(name, value))
