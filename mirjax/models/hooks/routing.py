"""The hook that collects or replays each token's routed experts."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mirjax.models.config import ModelConfig
from mirjax.models.hooks.sites import ROUTED_EXPERTS, Hook, Point


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Each token's experts in the `layers` that have some.

    If it `edits`, tokens are sent to the experts that are here already. -1 leaves the choice to the router.
    """

    experts: Int[Array, "tokens layers chosen"]
    layers: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    edits: bool = dataclasses.field(default=False, metadata={"static": True})

    @staticmethod
    def collecting(config: ModelConfig, tokens: int) -> "Routing":
        return Routing(jnp.full((tokens, *(routing_shape(config) or ())), -1, jnp.int32), _layers_with_experts(config))

    @staticmethod
    def replaying(config: ModelConfig, experts: Int[Array, "*tokens layers chosen"]) -> "Routing":
        return Routing(experts.reshape(-1, *experts.shape[-2:]), _layers_with_experts(config), edits=True)

    def may_act(self, point: Point) -> bool:
        return point.name == ROUTED_EXPERTS and point.layers[0] in self.layers

    def acts(self, point: Point) -> bool:
        return True

    def visit(self, point: Point, value: Array) -> tuple[Array, "Routing"]:
        index = (point.layer > np.array(self.layers)).sum()
        if self.edits:
            given = self.experts[:, index]
            value = jnp.where((given >= 0).all(1, keepdims=True), given, value)
        return value, dataclasses.replace(self, experts=self.experts.at[:, index].set(value))


def experts_in(hooks: Sequence[Hook]) -> Int[Array, "tokens layers chosen"] | None:
    """What a `Routing` among the hooks has collected."""
    return next((hook.experts for hook in hooks if isinstance(hook, Routing)), None)


def routing_shape(config: object) -> tuple[int, int] | None:
    """The layers with experts and the experts that a token takes in each, or None unless that is one number."""
    layers = config.layers if isinstance(config, ModelConfig) else ()
    chosen = [layer.experts.chosen for layer in layers if layer.experts]
    return (len(chosen), chosen[0]) if len(set(chosen)) == 1 else None


def _layers_with_experts(config: ModelConfig) -> tuple[int, ...]:
    return tuple(number for number, layer in enumerate(config.layers) if layer.experts)
