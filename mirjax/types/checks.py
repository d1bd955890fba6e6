"""Checks on the fields of frozen dataclasses. Each stores the value in its plain Python form."""

import dataclasses
import difflib
import math
from collections.abc import Collection
from typing import Any, ClassVar, Self

from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_float, is_integer, plain


def suggestion(word: object, known: Collection[str]) -> str:
    """Names the nearest of `known`, or else all of them."""
    nearest = difflib.get_close_matches(str(word), known, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(known)}"


@dataclasses.dataclass(frozen=True)
class Checks:
    """Validates the fields of `owner` from its `__post_init__`."""

    owner: object

    def require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InvalidArgumentError(f"{name} must be {wanted}, but is {getattr(self.owner, name)!r}")

    def store(self, name: str, value: object) -> None:
        object.__setattr__(self.owner, name, value)

    def integer(self, name: str, least: float = -math.inf, *, optional: bool = False) -> None:
        value = getattr(self.owner, name)
        if value is not None or not optional:
            bound = f" of at least {least}" if least > -math.inf else ""
            self.require(name, is_integer(value) and value >= least, f"an integer{bound}")
            self.store(name, int(value))

    def number(
        self,
        name: str,
        least: float = -math.inf,
        most: float = math.inf,
        *,
        above: bool = False,
        optional: bool = False,
    ) -> None:
        """A finite number from `least`, or `above` it, to `most`."""
        if getattr(self.owner, name) is not None or not optional:
            value = as_float(getattr(self.owner, name))
            bounds = [f" {'above' if above else 'at least'} {least}"] * (least > -math.inf)
            bounds += [f" at most {most}"] * (most < math.inf)
            holds = math.isfinite(value) and least <= value <= most and not (above and value == least)
            self.require(name, holds, "a finite number" + " and".join(bounds))
            self.store(name, value)

    def flag(self, name: str, *, optional: bool = False) -> None:
        value = getattr(self.owner, name)
        if value is not None or not optional:
            self.require(name, isinstance(plain(value), bool), "True or False")
            self.store(name, bool(value))

    def choice(self, name: str, known: Collection[str]) -> None:
        value = plain(getattr(self.owner, name))
        self.require(name, isinstance(value, str) and value in known, f"one of {', '.join(known)}")
        if value is not getattr(self.owner, name):
            self.store(name, value)


class NamedFields:
    """A base for dataclasses that answers a misspelt keyword with the nearest field."""

    FIELD: ClassVar[str]

    def __new__(cls, *values: Any, **fields: Any) -> Self:
        known = getattr(cls, "__dataclass_fields__", {})
        for name in fields:
            if name not in known:
                raise InvalidArgumentError(f"unknown {cls.FIELD} {name!r}; {suggestion(name, known)}")
        return super().__new__(cls)
