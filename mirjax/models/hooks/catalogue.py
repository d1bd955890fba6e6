"""The sites that a model has, and the names by which a user asks for them."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
from jaxtyping import Array

from mirjax.models.hooks.sites import Hook, Point
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.hooks import Shape, Site

_NAME = re.compile(r"layers\.(?P<layer>\*|-?[0-9]{1,9})\.(?P<name>.+)")


class SiteGroup(NamedTuple):
    """The site `name` in those `layers` where it has one `shape`."""

    name: str
    layers: tuple[int, ...]
    shape: Shape


class SiteCatalogue(NamedTuple):
    """The shape at one token of every site of a model with `depth` layers."""

    shapes: Mapping[Site, Shape]
    depth: int

    @staticmethod
    def traced(forward: Callable[[tuple[Hook, ...]], Any], depth: int) -> "SiteCatalogue":
        """Finds the sites in a trace of `forward`, which runs the model with some hooks.

        So a user's own block has those of the layers that it calls. A name that a block uses twice is no site.
        """
        points: list[Point] = []
        forward((_Recorder(points.append),))
        repeated = {Site(layer, point.name) for point in points if point.repeated for layer in point.layers}
        shapes = {Site(layer, point.name): point.shape for point in points for layer in point.layers}
        return SiteCatalogue({site: shape for site, shape in shapes.items() if shape and site not in repeated}, depth)

    def without(self, name: str) -> "SiteCatalogue":
        return self._replace(shapes={site: shape for site, shape in self.shapes.items() if site.name != name})

    def find(self, name: str) -> dict[str, Site]:
        """The sites that a name stands for, each under its label. `*` is every layer, and -1 is the last."""
        sites: dict[str, Site] = {}
        if match := _NAME.fullmatch(name):
            if match["layer"] == "*":
                sites = {str(site): site for site in sorted(self.shapes) if site.name == match["name"]}
            else:
                layer = int(match["layer"])
                sites = {name: Site(layer + self.depth if layer < 0 else layer, match["name"])}
        if not sites or not all(site in self.shapes for site in sites.values()):
            self._refuse(name)
        return sites

    def groups(self, names: Iterable[str]) -> dict[str, list[SiteGroup]]:
        """The sites of each of these hooks. A site can have only one."""
        groups: dict[str, list[SiteGroup]] = {}
        taken: dict[Site, str] = {}
        for name in names:
            sites = list(self.find(name).values())
            for site in sites:
                if taken.setdefault(site, name) != name:
                    raise InvalidArgumentError(f"the hooks {taken[site]} and {name} are both at {site}; join them")
            groups[name] = [
                SiteGroup(sites[0].name, tuple(site.layer for site in sites if self.shapes[site] == shape), shape)
                for shape in dict.fromkeys(map(self.shapes.__getitem__, sites))
            ]
        return groups

    def _refuse(self, name: str) -> NoReturn:
        layers: dict[str, list[int]] = {}
        for site in self.shapes:
            layers.setdefault(site.name, []).append(site.layer)
        known = (
            site_name if len(numbers) == self.depth else f"{site_name} (layers {_ranges(sorted(numbers))})"
            for site_name, numbers in layers.items()
        )
        raise InvalidArgumentError(
            f"the model has no site {name!r:.80}; use 'layers.N.' with N from 0 to {self.depth - 1}, and then one of "
            f"{', '.join(known)}"
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Recorder:
    """A hook that only takes note of the sites that it is offered."""

    note: Callable[[Point], None]
    edits = False

    def may_act(self, point: Point) -> bool:
        self.note(point._replace(layer=0))  # A traced number must not outlive its trace.
        return False

    def acts(self, point: Point) -> bool:
        return False

    def visit(self, point: Point, value: Array) -> tuple[Array, "_Recorder"]:
        return value, self


def _ranges(numbers: list[int]) -> str:
    """Sorted numbers as in "0-2, 4"."""
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
