"""Activations. The gated ones (arXiv 2002.05202) take the gates and the values side by side."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Gated = Float[Array, "tokens 2*inner"]
Inner = Float[Array, "tokens inner"]
# By their names in transformers.
ACTIVATIONS: dict[str, Callable[[Inner], Inner]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
}


def swiglu(x: Gated) -> Inner:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.silu(gate) * value


def geglu(x: Gated) -> Inner:
    gate, value = jnp.split(x, 2, axis=-1)
    return jax.nn.gelu(gate, approximate=True) * value


@dataclasses.dataclass(frozen=True)
class ClampedSwiGLU:
    """gpt-oss's: the gate is cut off above and is steeper by `gain`; the value is cut off both ways, and shifted."""

    gain: float
    limit: float

    def __call__(self, x: Gated) -> Inner:
        gate, value = jnp.split(x, 2, axis=-1)
        gate = jnp.minimum(gate, self.limit)
        return gate * jax.nn.sigmoid(self.gain * gate) * (value.clip(-self.limit, self.limit) + 1)
