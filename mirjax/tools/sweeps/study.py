"""A sweep's definition: the fields that all runs share, a grid, and a list of runs."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mirjax.config import Trait, fields_with
from mirjax.config.files import read_config_file
from mirjax.types.checks import Checks, suggestion
from mirjax.types.errors import InvalidArgumentError

BUILT_IN = ("engine", "simulator")
STUDY_KEYS = ("target", "grid", "runs", "plot_x", "plot_metrics")
# Two ways to give one size, so a later one replaces an earlier of either kind.
_ALTERNATIVES = dict(itertools.permutations(fields_with(Trait.CACHE_SIZE), 2))


class Run(NamedTuple):
    """One config of a study, with the id under which its result is stored.

    Attributes:
        id: A hash of everything that the result depends on.
        config: The values that the target is called with.
        fields: The config flattened into cells of the table.
        stored: The part of the run's record that is known before it runs.
        paths: The strings in a function's code and arguments that may name a file or a folder.
    """

    id: str
    config: dict[str, Any]
    fields: dict[str, Any]
    stored: dict[str, Any]
    paths: set[str]


@dataclasses.dataclass(frozen=True)
class Study:
    """A sweep's configs: every entry of `runs` crossed with every point of `grid`, on top of `fields`.

    A name with dots sets a part of a dict or of a dataclass.
    """

    target: Any = "engine"
    fields: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    grid: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    runs: Sequence[Mapping[str, Any]] = ({},)
    plot_x: str | None = None
    plot_metrics: Sequence[str] = ()

    def __post_init__(self) -> None:
        check = Checks(self)
        known = self.target in BUILT_IN if isinstance(self.target, str) else callable(self.target)
        check.require("target", known, "'engine', 'simulator' or a function")
        check.store("grid", dict(_axes(_settings("grid", self.grid))))
        check.require("runs", isinstance(self.runs, list | tuple) and bool(self.runs), "a list of dicts, and not empty")
        check.store("runs", tuple(_settings("each of runs", run) for run in self.runs))
        check.require("plot_x", isinstance(self.plot_x, str | None), "a field's name")
        names = self.plot_metrics.split(",") if isinstance(self.plot_metrics, str) else self.plot_metrics
        named = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
        check.require("plot_metrics", named, "a list of names")
        check.store("plot_metrics", tuple(names))
        if both := [name for name in self.grid if any(name in run for run in self.runs)]:
            raise InvalidArgumentError(f"{both[0]} is in the grid and in runs; keep it in only one")

    @staticmethod
    def of(given: Any) -> "Study":
        """Builds a study from a target, a dict of settings, or a config file."""
        if given in BUILT_IN if isinstance(given, str) else callable(given):
            return Study(given)
        if isinstance(given, str) and not os.path.exists(given) and ".py" not in given:
            raise InvalidArgumentError(f"{given!r} is no target and no config file; {suggestion(given, BUILT_IN)}")
        settings = read_config_file(os.fspath(given)) if isinstance(given, str | os.PathLike) else given
        return Study().with_overrides(_settings("a sweep's config", settings))

    def with_overrides(self, changes: Mapping[str, Any]) -> "Study":
        """A copy with overrides. Setting a swept field fixes it, and `grid.NAME` sets one axis."""
        layout = {name: value for name, value in changes.items() if name in STUDY_KEYS}
        axes = {name.removeprefix("grid."): value for name, value in changes.items() if name.startswith("grid.")}
        fixed = {name: value for name, value in changes.items() if name not in layout and not name.startswith("grid.")}

        def still_swept(names: Mapping[str, Any], taken: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in names.items() if not any(_covers(other, name) for other in taken)}

        grid = dict(_axes(_settings("grid", layout.get("grid", still_swept(self.grid, fixed))))) | axes
        runs = layout.get("runs", [still_swept(run, fixed | axes) for run in self.runs])
        fields = _assign_all(self.fields, fixed)
        changed: dict[str, Any] = layout | {"fields": fields, "grid": grid, "runs": runs}
        return dataclasses.replace(self, **changed)

    def expand(self) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        """Each run's config, and the part of it that was swept. The grid's last axis changes fastest."""
        for entry, point in itertools.product(self.runs, itertools.product(*self.grid.values())):
            swept = dict(zip(self.grid, point, strict=True)) | dict(entry)
            yield _assign_all(self.fields, swept), swept


def _settings(what: str, given: Any) -> dict[str, Any]:
    fields = given.to_dict() if hasattr(given, "to_dict") else given
    if not isinstance(fields, Mapping) or not all(isinstance(name, str) for name in fields):
        raise InvalidArgumentError(f"{what} must be a dict or a ConfigDict with names as keys, but is {given!r:.80}")
    return dict(fields)


def _axes(grid: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """The grid's axes by dotted name. A ConfigDict takes no dots in its keys, so nested dicts mean the same."""
    for name, values in grid.items():
        values = values.tolist() if isinstance(values, np.ndarray) else values
        if isinstance(values, Mapping):
            yield from _axes(values, f"{prefix}{name}.")
        elif isinstance(values, list | tuple | range) and len(values):
            yield prefix + name, list(values)
        else:
            raise InvalidArgumentError(
                f"the grid's {prefix}{name} must be a list of at least one value, but is {values!r:.80}"
            )


def _covers(name: str, other: str) -> bool:
    """Whether setting the field `name` overrides the field `other`."""
    return other in (name, _ALTERNATIVES.get(name)) or other.startswith(f"{name}.")


def _assign_all(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in fields.items() if _ALTERNATIVES.get(name) not in changes}
    # A whole value comes before its parts.
    for name in sorted(changes, key=lambda name: name.count(".")):
        fields = _assign(fields, name.split("."), changes[name], name)
    return fields


def _assign(whole: Any, path: Sequence[str], value: Any, name: str) -> Any:
    """A copy of a dict or a dataclass with the value at `path` replaced."""
    if not path:
        return value
    first, *rest = path
    if whole is None or isinstance(whole, Mapping):
        return {**(whole or {}), first: _assign((whole or {}).get(first), rest, value, name)}
    if not dataclasses.is_dataclass(whole) or isinstance(whole, type):
        raise InvalidArgumentError(f"{name} cannot be set, as {whole!r:.80} has no fields; make that a dict")
    if first not in (known := [field.name for field in dataclasses.fields(whole)]):
        raise InvalidArgumentError(
            f"{name} names no field of {type(whole).__name__}; {suggestion(first, known, getattr(whole, 'FIELD', ''))}"
        )
    return dataclasses.replace(whole, **{first: _assign(getattr(whole, first), rest, value, name)})
