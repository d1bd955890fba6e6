"""Dataclass fields that carry their check and their help text, as those of `SamplingParams` and `EngineConfig` do."""

import dataclasses
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

from mirjax.types.checks import Check, Choice, suggestion
from mirjax.types.errors import InvalidArgumentError

T = TypeVar("T")
_METADATA_KEY = "mirjax"


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What is known of one field. The default is valid without the check, so a default of None makes it optional."""

    default: Any
    check: Check
    help: str

    @property
    def description(self) -> str:
        """The help text, followed by the field's choices if it has any."""
        if isinstance(self.check, Choice):
            return f"{self.help} Choices: {', '.join(self.check.names)}."
        return self.help

    def validate(self, name: str, value: Any) -> Any:
        """Returns the value to store, or raises `InvalidArgumentError`."""
        return self.check(name, value)

    def as_field(self, *, hash: bool | None = None, repr: bool = True) -> Any:
        return dataclasses.field(default=self.default, hash=hash, repr=repr, metadata={_METADATA_KEY: self})


def declarations(cls: Any) -> Mapping[str, Any]:
    """The `Declaration` of each field of a dataclass, by name and in order."""
    fields = dataclasses.fields(cls)
    if missing := [field.name for field in fields if _METADATA_KEY not in field.metadata]:
        raise TypeError(f"{cls.__name__}.{missing[0]} has no check or help; declare it as the fields beside it are")
    return {field.name: field.metadata[_METADATA_KEY] for field in fields}


def check_fields(instance: object, declared: Mapping[str, Declaration]) -> None:
    """Runs each field's check, and stores the plain value that it returns."""
    for name, declaration in declared.items():
        value = getattr(instance, name)
        if value is not declaration.default:
            object.__setattr__(instance, name, declaration.validate(name, value))


def document_fields(cls: type[T]) -> type[T]:
    """A class decorator that lists the fields in the docstring, so that `help` shows them."""
    entries = (
        textwrap.fill(f"{name}: {declaration.description}", 116, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, declaration in declarations(cls).items()
    )
    cls.__doc__ = "\n".join([inspect.cleandoc(cls.__doc__ or ""), "", "Attributes:", *entries])
    return cls


class NamedFields:
    """A base for dataclasses that answers a misspelt keyword with the nearest field's name."""

    # What the error calls a field, such as "config field".
    FIELD: ClassVar[str]

    def __new__(cls, *values: Any, **fields: Any) -> Self:
        known = getattr(cls, "__dataclass_fields__", {})
        for name in fields:
            if name not in known:
                raise InvalidArgumentError(f"unknown {cls.FIELD} {name!r}; {suggestion(name, known, cls.FIELD)}")
        return super().__new__(cls)
