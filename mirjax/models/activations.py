"""Gated activations (arXiv 2002.05202). Each takes the gates and the values side by side."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Gated = Float[Array, "tokens 2*inner"]
Inner = Float[Array, "tokens inner"]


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
