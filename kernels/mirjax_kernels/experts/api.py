"""The experts op: sorts the tokens' choices by expert, runs two grouped matmuls, and sums each token's results."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mirjax_kernels.grouped.api import check_weights, grouped_matmul
from mirjax_kernels.grouped.weights import ExpertWeights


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
        choices: Each token's experts. One out of range is none and costs nothing, which suits padding.
        shares: The factor on each choice's output.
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
    experts = jnp.where(routed, choices, up.groups).ravel()
    order = jnp.argsort(experts)
    multiply = functools.partial(
        grouped_matmul,
        group_sizes=(experts[:, None] == jnp.arange(up.groups)).sum(0),
        layer=layer,
        typical_size=choices.size / (among or up.groups),
        implementation=implementation,
        interpret=interpret,
    )
    inner = activation(multiply(x[order // choices.shape[1]], up))
    outputs = multiply(inner.astype(x.dtype), down)
    places = jnp.argsort(order).reshape(choices.shape)
    # The rows of choices that are none hold zeros.
    return (outputs[places.T] * jnp.where(routed, shares, 0).T[..., None]).sum(0)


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
