"""The experts op: sorts the tokens' choices by expert, runs two grouped matmuls, and sums each token's results."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax_kernels.grouped.api import check_weights, grouped_matmul
from mirjax_kernels.grouped.rows import count, sort_by_group
from mirjax_kernels.grouped.weights import ExpertWeights
from mirjax_kernels.lora.api import LoraRows, LoraWeights, add_lora


class ExpertLoras(NamedTuple):
    """Each token's adapter, or -1, and the two projections' adapters. Those have an axis of experts before theirs."""

    adapters: Int[Array, " tokens"]
    up: LoraWeights | None
    down: LoraWeights | None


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
    loras: ExpertLoras | None = None,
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
        loras: LoRA adapters of the experts.
        layer, implementation, interpret: As for `grouped_matmul`.

    Returns:
        The output in float32. No token has any effect on another, even if it is NaN. The gradient, in reverse
        mode only, also costs just the chosen experts.
    """
    _check(x, choices, shares, up, down, stacked=layer is not None)
    routed = (choices >= 0) & (choices < up.groups)
    # Without the barrier, a GPU repeats this in a launch before each of the counts that follow.
    experts = lax.optimization_barrier(jnp.where(routed, choices.astype(jnp.int32), up.groups).ravel())
    order, places = sort_by_group(experts)
    multiply = functools.partial(
        grouped_matmul,
        group_sizes=count(experts == jnp.arange(up.groups)[:, None]),
        layer=layer,
        typical_size=choices.size / (among or up.groups),
        implementation=implementation,
        interpret=interpret,
    )
    tokens, loras = order // choices.shape[1], loras or ExpertLoras(jnp.zeros(len(x), jnp.int32), None, None)
    adapt = functools.partial(
        _add_loras,
        adapters=loras.adapters[tokens],
        experts=experts[order],
        layer=layer,
        implementation="native" if implementation == "native" else "xla",
    )
    rows = x[tokens]
    inner = activation(adapt(multiply(rows, up), rows, loras.up)).astype(x.dtype)
    outputs = adapt(multiply(inner, down), inner, loras.down)
    # The rows of choices that are none hold zeros. The sum is spelled out, so that its order is the same for any shape.
    places, shares = places.reshape(choices.shape), jnp.where(routed, shares, 0)
    terms = [outputs[places[:, rank]] * shares[:, rank, None] for rank in range(choices.shape[1])]
    return functools.reduce(jnp.add, terms)


def _add_loras(
    y: Array, x: Array, weights: LoraWeights | None, adapters: Array, experts: Array, **options: Any
) -> Array:
    """Adds each row's adapter to the output of its expert. Every pair of an expert and an adapter is one group."""
    if weights is None:
        return y
    count, room = weights.a.shape[-4:-2]
    groups = jnp.where((adapters >= 0) & (adapters < room), experts * room + adapters, -1)
    flat = jax.tree.map(lambda array: array.reshape(*array.shape[:-4], count * room, *array.shape[-2:]), weights)
    return add_lora(y, x, flat, LoraRows.of(groups, count * room), **options)


def _check(x: Array, choices: Array, shares: Array, up: ExpertWeights, down: ExpertWeights, *, stacked: bool) -> None:
    if x.ndim != 2 or choices.ndim != 2 or choices.shape != shares.shape or len(choices) != len(x) or not choices.size:
        raise ValueError(
            "x must be [tokens, width], and choices and shares [tokens, chosen] and not empty, "
            f"but they are {x.shape}, {choices.shape} and {shares.shape}"
        )
    if len(up.kernel.shape) < 2 or down.kernel.shape[:-2] != up.kernel.shape[:-2] or up.inputs != x.shape[1]:
        raise ValueError(
            f"the kernels must have the same experts, and up must take {x.shape[1]} inputs, "
            f"but they are {up.kernel.shape} and {down.kernel.shape}"
        )
    check_weights("up", up, x.dtype, stacked=stacked)
    check_weights("down", down, x.dtype, stacked=stacked)
