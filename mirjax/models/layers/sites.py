"""Named points inside a block, where a value can be read or replaced, and the routing of experts that uses one."""

import dataclasses
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from mirjax.models.config import ModelConfig

ROUTED_EXPERTS = "routed_experts"


class Sites:
    """The sites of one call of a block. A layer passes a value through, and goes on with what comes back.

    Attributes:
        seen: The value that left each site.
    """

    def __init__(self, edits: Mapping[str, Callable[[Array], Array]]) -> None:
        self._edits = edits
        self.seen: dict[str, Array] = {}

    def __call__(self, name: str, value: Array) -> Array:
        self.seen[name] = self._edits[name](value) if name in self._edits else value
        return self.seen[name]


def no_sites(name: str, value: Array) -> Array:
    """Stands in for `Sites` where nothing reads or replaces a value."""
    return value


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Each token's experts in every layer that has some. A memory with such an attribute `routing` collects them.

    With `replays`, tokens are sent to the experts that are here already. -1 leaves the choice to the router.
    """

    experts: Int[Array, "tokens layers chosen"]
    replays: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def empty(tokens: int, shape: tuple[int, int]) -> "Routing":
        return Routing(jnp.full((tokens, *shape), -1, jnp.int32))

    def sites(self, layer: int | Array) -> Sites:
        """Those of a block, which is this `layer` among the ones with experts."""

        def replay(own: Array) -> Array:
            given = self.experts[:, layer]
            return jnp.where((given >= 0).all(1, keepdims=True), given, own)

        return Sites({ROUTED_EXPERTS: replay} if self.replays else {})

    def after(self, layer: int | Array, sites: Sites) -> "Routing":
        if ROUTED_EXPERTS not in sites.seen:
            return self
        return dataclasses.replace(self, experts=self.experts.at[:, layer].set(sites.seen[ROUTED_EXPERTS]))


def routing_shape(config: object) -> tuple[int, int] | None:
    """The layers with experts and the experts that a token takes in each, or None unless that is one number."""
    layers = config.layers if isinstance(config, ModelConfig) else ()
    chosen = [layer.experts.chosen for layer in layers if layer.experts]
    return (len(chosen), chosen[0]) if len(set(chosen)) == 1 else None
