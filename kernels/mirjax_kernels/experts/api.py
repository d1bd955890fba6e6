"""The experts op: a loop over tiles of tokens sorted by expert, since `lax.ragged_dot` is dense on a CPU."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mirjax_kernels.experts.tiles import mix
from mirjax_kernels.experts.weights import MXFP4_BLOCK, ExpertWeights


@functools.partial(jax.jit, static_argnames=("activation", "among"))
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
) -> Float[Array, "tokens width"]:
    """Sums `share * down(activation(up(x)))` over each token's experts. One that no token chose is never read.

    Args:
        x: The tokens, in the dtype that the matmuls are to run in.
        choices: Each token's experts. One out of range is none and costs nothing, which suits padding.
        shares: The factor on each choice's output.
        up, down: The two projections of every expert.
        activation: Maps rows of float32 to rows, each on its own. It may narrow them, as a gate does.
        layer: Indexes one more leading axis of the weights. A layer sliced out beforehand would be copied whole.
        among: The number of experts that the tokens chose from, if these are only some of them. It sizes the tiles.

    Returns:
        The output in float32. No token has any effect on another, even if it is NaN. The gradient, in reverse
        mode only, also costs just the chosen experts.
    """
    _check(x, choices, shares, up, down, stacked=layer is not None)
    rows = tile_rows(len(choices), choices.shape[1], among or up.kernel.shape[-3])
    return mix(activation, rows, x, choices, shares, (up, down), layer)


def tile_rows(tokens: int, chosen: int, experts: int) -> int:
    """A little over an expert's even share: each further tile reads its weights again, and each spare row is work."""
    share = tokens * chosen / experts
    return min(tokens, 8 * math.ceil((share + 2 * math.sqrt(share)) / 8))


def _check(x: Array, choices: Array, shares: Array, up: ExpertWeights, down: ExpertWeights, *, stacked: bool) -> None:
    if x.ndim != 2 or choices.ndim != 2 or choices.shape != shares.shape or len(choices) != len(x) or not choices.size:
        raise ValueError(
            "x must be [tokens, width], and choices and shares [tokens, chosen] and not empty, "
            f"but they are {x.shape}, {choices.shape} and {shares.shape}"
        )
    leading = up.kernel.shape[:-2]
    if len(leading) != 1 + stacked or down.kernel.shape[:-2] != leading or up.inputs != x.shape[1]:
        raise ValueError(
            f"the kernels must be [{'layers, ' * stacked}experts, inputs, outputs], and up must take {x.shape[1]} "
            f"inputs, but they are {up.kernel.shape} and {down.kernel.shape}"
        )
    for name, each in {"up": up, "down": down}.items():
        dtype = x.dtype if each.scales is None else jnp.dtype("int8" if each.scales.dtype == jnp.float32 else "uint8")
        if each.kernel.dtype != dtype:
            raise ValueError(f"the kernel of {name} must be {dtype}, but is {each.kernel.dtype}")
        if each.scales is not None and dtype == jnp.int8 and each.scales.shape != (*leading, 1, each.outputs):
            raise ValueError(f"the scales of {name} must be {(*leading, 1, each.outputs)}, but are {each.scales.shape}")
        if each.scales is not None and dtype == jnp.uint8 and not _scales_fit(each, each.scales):
            raise ValueError(
                f"{name} must have a uint8 scale for each {MXFP4_BLOCK} of its {each.inputs} inputs and each output, "
                f"but has {each.scales.dtype}{list(each.scales.shape)}"
            )
        if each.bias is not None and each.bias.shape != (*leading, each.outputs):
            raise ValueError(f"the bias of {name} must be {(*leading, each.outputs)}, but is {each.bias.shape}")


def _scales_fit(weights: ExpertWeights, scales: Array) -> bool:
    blocks, rest = divmod(weights.inputs, MXFP4_BLOCK)
    others = (*weights.kernel.shape[:-2], weights.outputs)
    shaped = scales.shape[:-2] + scales.shape[-1:] == others and scales.shape[-2] >= blocks
    return shaped and not rest and scales.dtype == jnp.uint8
