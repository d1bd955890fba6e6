"""The experts op: sorts the tokens' choices by expert, runs two grouped matmuls, and sums each token's results."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.grouped.api import check_weights, grouped_matmul
from mirjax_kernels.grouped.rows import count
from mirjax_kernels.grouped.weights import ExpertWeights

# Up to this many choices are sorted by comparing all pairs. That takes a GPU two launches, and a sort four or five.
_MOST_COUNTED = 2048


@functools.partial(jax.jit, static_argnames=("activation", "among", "implementation", "interpret"))
def routed_experts(
    x: Float[Array, "tokens width"],
    choices: Int[Array, "tokens chosen"],
    shares: Float[Array, "tokens chosen"],
    up: ExpertWeights,
    down: ExpertWeights,
    *,
    activation: Callable[[Array], Array],
    layer: int | Int[Array, ""] | None = None,
    among: int | None = None,
    implementation: str = "auto",
    interpret: bool = False,
) -> Float[Array, "tokens width"]:
    """Sums `share * down(activation(up(x)))` over each token's experts.

    Args:
        x: The tokens, in the dtype that the matmuls are to run in.
        choices: Each token's experts. An index out of range means no expert and costs nothing, which suits padding.
        shares: The routing weight of each choice.
        up, down: The two projections of every expert.
        activation: Maps rows of float32 to rows, each on its own. It may narrow them, as a gate does.
        among: The number of experts that the tokens chose from, if these are only some of them. It sizes the tiles.
        layer, implementation, interpret: As for `grouped_matmul`.

    Returns:
        The output in float32. No token has any effect on another, even if it is NaN. The gradient, in reverse
        mode only, also costs just the chosen experts.
    """
    _check(x, choices, shares, up, down, stacked=layer is not None)
    routed = (choices >= 0) & (choices < up.groups)
    # Without the barrier, a GPU repeats this in a launch before each of the counts that follow.
    experts = lax.optimization_barrier(jnp.where(routed, choices.astype(jnp.int32), up.groups).ravel())
    order, places = _sort(experts)
    multiply = functools.partial(
        grouped_matmul,
        group_sizes=count(experts == jnp.arange(up.groups)[:, None]),
        layer=layer,
        typical_size=choices.size / (among or up.groups),
        implementation=implementation,
        interpret=interpret,
    )
    inner = activation(multiply(x[order // choices.shape[1]], up))
    outputs = multiply(inner.astype(x.dtype), down)
    # The rows of choices that are none hold zeros. The sum is spelled out, so that its order is the same for any shape.
    places, shares = places.reshape(choices.shape), jnp.where(routed, shares, 0)
    terms = [outputs[places[:, rank]] * shares[:, rank, None] for rank in range(choices.shape[1])]
    return functools.reduce(jnp.add, terms)


def _sort(experts: Int[Array, " choices"]) -> tuple[Int[Array, " choices"], Int[Array, " choices"]]:
    """A stable sort. Returns the choice at each sorted position, and the sorted position of each choice."""
    numbers = jnp.arange(len(experts))
    if len(experts) > _MOST_COUNTED:
        order = jnp.argsort(experts)
        return order, jnp.zeros_like(order).at[order].set(numbers, unique_indices=True)
    keys = experts * len(experts) + numbers
    places = count(keys < keys[:, None])
    return jnp.where(places == numbers[:, None], numbers, 0).sum(1), places


def _check(x: Array, choices: Array, shares: Array, up: ExpertWeights, down: ExpertWeights, *, stacked: bool) -> None:
    if x.ndim != 2 or choices.ndim != 2 or choices.shape != shares.shape or len(choices) != len(x) or not choices.size:
        raise ValueError(
            "x must be [tokens, width], and choices and shares [tokens, chosen] and not empty, "
            f"but they are {x.shape}, {choices.shape} and {shares.shape}"
        )
    if up.kernel.ndim < 2 or down.kernel.shape[:-2] != up.kernel.shape[:-2] or up.inputs != x.shape[1]:
        raise ValueError(
            f"the kernels must have the same experts, and up must take {x.shape[1]} inputs, "
            f"but they are {up.kernel.shape} and {down.kernel.shape}"
        )
    check_weights("up", up, x.dtype, stacked=stacked)
    check_weights("down", down, x.dtype, stacked=stacked)
