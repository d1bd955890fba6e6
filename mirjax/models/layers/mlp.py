"""The MLP with no gate, and the activations that a config may name."""

import functools
from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array

from mirjax.models.axes import Axis
from mirjax.models.config import ModelConfig
from mirjax.models.hooks.sites import MLP_ACT, MLP_OUT
from mirjax.models.layers.core import Hidden, Linear, Place
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_TANH_GELU = functools.partial(jax.nn.gelu, approximate=True)
# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": _TANH_GELU,
    "gelu_fast": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "silu": jax.nn.silu,
}


def read_activation(settings: Settings, name: str, default: str) -> str:
    """Reads the name of one of the `ACTIVATIONS`."""
    return settings.choice(name, default, *(other for other in ACTIVATIONS if other != default))


class MLP(nnx.Module):
    """`down(activation(up(x)))`, where the checkpoint has the two projections under `names`."""

    def __init__(
        self, scope: Scope, config: ModelConfig, names: tuple[str, str], activation: str, *, input_major: bool = False
    ) -> None:
        self.activation, self.inner_width, inner = activation, config.mlp_width, Axis("mlp", config.mlp_width)
        self.up = Linear(scope, config.width, {names[0]: inner}, bias=config.mlp_bias, input_major=input_major)
        self.down = Linear(scope, inner, {names[1]: config.width}, bias=config.mlp_bias, input_major=input_major)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        inner = place.sites(MLP_ACT, ACTIVATIONS[self.activation](self.up(x)), size=self.inner_width)
        return place.sites(MLP_OUT, self.down(inner))
