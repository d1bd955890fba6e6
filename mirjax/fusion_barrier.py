"""Keeps the compiler from fusing across a point, where that could change how a result is rounded, or repeat work."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Floats = TypeVar("Floats")


def fusion_barrier(arrays: Floats) -> Floats:
    """The same floats. On a CPU, jax 0.10 drops barriers before it fuses, so they pass a loop that takes no trip."""

    def never(own: Floats) -> jax.Array:
        first = jax.tree.leaves(own)[0].ravel()[0]
        return (first > 0) & (first < 0)

    def through_loop(own: Floats) -> Floats:
        return lax.while_loop(never, lambda same: jax.tree.map(jnp.negative, same), own)

    return lax.platform_dependent(arrays, cpu=through_loop, default=lax.optimization_barrier)
