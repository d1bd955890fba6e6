"""A loop over tiles of choices sorted by expert. Its length is data, so its gradient is a second such loop."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax_kernels.experts.weights import ExpertWeights, project

Activation = Callable[[Array], Array]
Projections = tuple[ExpertWeights, ExpertWeights]
Layer = int | Int[Array, ""] | None


class _Sorted(NamedTuple):
    """The choices in the `order` of their experts. `experts` and `tokens` have one tile to spare at the end."""

    routed: Bool[Array, "tokens chosen"]
    order: Int[Array, " choices"]
    experts: Int[Array, " padded"]
    tokens: Int[Array, " padded"]
    ends: Int[Array, " experts"]

    @staticmethod
    def of(choices: Int[Array, "tokens chosen"], experts: int, rows: int) -> "_Sorted":
        routed = (choices >= 0) & (choices < experts)
        groups = jnp.where(routed, choices, experts).ravel()
        order = jnp.argsort(groups)
        own, tokens = (jnp.pad(each, (0, rows), mode="edge") for each in (groups[order], order // choices.shape[1]))
        return _Sorted(routed, order, own, tokens, (groups[:, None] <= jnp.arange(experts)).sum(0))

    @property
    def places(self) -> Int[Array, "tokens chosen"]:
        return jnp.argsort(self.order).reshape(self.routed.shape)

    def fold(self, rows: int, run_tile: Callable[[Array, Array, Any], Any], first: Any) -> Any:
        """Calls `run_tile(start, expert, carry)`. A tile's rows past its expert's last belong to later tiles."""

        def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
            start, carry = state
            expert = self.experts[start]
            carry = run_tile(start, expert, carry)
            return jnp.minimum(start + rows, self.ends[expert]), carry

        return lax.while_loop(lambda state: state[0] < self.ends[-1], step, (jnp.zeros((), self.ends.dtype), first))[1]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def mix(
    activation: Activation, rows: int, x: Array, choices: Array, shares: Array, weights: Projections, layer: Layer
) -> Float[Array, "tokens width"]:
    by_expert = _Sorted.of(choices, weights[0].kernel.shape[-3], rows)

    def run_tile(start: Array, expert: Array, outputs: Array) -> Array:
        own = _select(weights, layer, expert)
        tile = x[lax.dynamic_slice_in_dim(by_expert.tokens, start, rows)]
        return lax.dynamic_update_slice_in_dim(outputs, _expert(activation, tile, own), start, 0)

    outputs = by_expert.fold(rows, run_tile, jnp.zeros((len(by_expert.tokens), weights[1].outputs), jnp.float32))
    return jnp.where(by_expert.routed.T[..., None], outputs[by_expert.places.T] * shares.T[..., None], 0).sum(0)


def _forward(activation: Activation, rows: int, *inputs: Any) -> tuple[Array, Any]:
    return mix(activation, rows, *inputs), inputs


def _backward(activation: Activation, rows: int, inputs: Any, cotangent: Array) -> tuple[Any, ...]:
    """Computes each tile again. Packed weights get no gradient."""
    x, choices, shares, weights, layer = inputs
    by_expert = _Sorted.of(choices, weights[0].kernel.shape[-3], rows)
    sorted_shares = jnp.pad(shares.ravel()[by_expert.order], (0, rows))

    def run_tile(start: Array, expert: Array, sums: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        own, index = _select(weights, layer, expert), expert if layer is None else (layer, expert)
        tokens, share = (lax.dynamic_slice_in_dim(each, start, rows) for each in (by_expert.tokens, sorted_shares))
        inside = (start + jnp.arange(rows) < by_expert.ends[expert])[:, None]

        def run(tile: Array, share: Array, floats: Any) -> Array:
            whole = jax.tree.map(lambda packed, each: packed if each is None else each, own, floats)
            return _expert(activation, tile, whole) * share[:, None]

        _, pull = jax.vjp(run, jnp.where(inside, x[tokens], 0), jnp.where(inside[:, 0], share, 0), _floats(own))
        by_tile, by_share, by_own = pull(jnp.where(inside, cotangent[tokens], 0))
        return (
            sums[0].at[tokens].add(by_tile),
            lax.dynamic_update_slice_in_dim(sums[1], by_share, start, 0),
            jax.tree.map(lambda total, each: total.at[index].add(each), sums[2], by_own),
        )

    zeros = jnp.zeros(x.shape, jnp.float32), *jax.tree.map(jnp.zeros_like, (sorted_shares, _floats(weights)))
    by_x, by_shares, by_weights = by_expert.fold(rows, run_tile, zeros)
    return by_x.astype(x.dtype), None, by_shares[by_expert.places], by_weights, None


mix.defvjp(_forward, _backward)


def _select(weights: Projections, layer: Layer, expert: Array) -> Projections:
    # Without the barrier, a CPU widens all bfloat16 experts ahead of the loop.
    weights, index = lax.optimization_barrier((weights, expert if layer is None else (layer, expert)))
    return jax.tree.map(lambda each: each[index], weights)


def _expert(activation: Activation, tile: Array, weights: Projections) -> Array:
    up, down = weights
    return project(activation(project(tile, up)).astype(tile.dtype), down)


def _floats(weights: Projections) -> Any:
    return jax.tree.map(lambda each: each if jnp.issubdtype(each.dtype, jnp.floating) else None, weights)
