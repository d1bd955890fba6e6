"""Benchmarks of a mixture of experts: the whole routed layer, and the grouped matmul of its first projection."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mirjax.tools.bench.setup import Experts, Setup
from mirjax.tools.bench.trial import Backends, Cost, Trial, noise, relative_error
from mirjax_kernels import ExpertWeights, grouped_matmul, routed_experts
from mirjax_kernels.grouped.reference import dequantize
from mirjax_kernels.grouped.selection import GROUPED_MATMUL
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized.cases import random_quantized


def backends(setup: Setup, sizes: Experts) -> Backends:
    shapes = [GroupedShape(sizes.experts, *matrix, setup.dtype, sizes.packing) for matrix in _matrices(sizes)]
    return Backends.of(GROUPED_MATMUL, shapes, setup)


def cost(setup: Setup, sizes: Experts, projections: int) -> Cost:
    """The minimum cost of the first `projections` projections. Only experts that some token chose are read."""
    values = sum(inputs * outputs for inputs, outputs in _matrices(sizes)[:projections])
    value_bytes: float = setup.dtype.itemsize
    if packing := sizes.packing:
        group_bytes = jnp.dtype(packing.scale_dtype).itemsize + packing.has_zeros
        value_bytes = packing.bits / 8 + (group_bytes / packing.group if packing.group else 0)
    read = len(np.unique(_choices(sizes)))
    return Cost(read * values * value_bytes, 2 * sizes.tokens * sizes.chosen * values, setup.dtype)


def routed(name: str, setup: Setup, sizes: Experts) -> Trial:
    rng, choices = np.random.default_rng(0), _choices(sizes)
    x, shares = noise(rng, (sizes.tokens, sizes.width), setup.dtype), rng.random(choices.shape, np.float32)
    up, down = (_weights(rng, sizes, *matrix, setup.dtype) for matrix in _matrices(sizes))

    def run(_: None, *arrays: Any) -> tuple[Any, None]:
        return routed_experts(*arrays, activation=_gate, implementation=name, interpret=setup.config.interpret), None

    def answer(token: int, expert: int) -> np.ndarray:
        gate, rest = np.split(x[token].astype(np.float64) @ dequantize(up, expert), 2)
        return (gate / (1 + np.exp(-gate)) * rest) @ dequantize(down, expert)

    def error(out: np.ndarray) -> float:
        wanted = np.stack([shares[token] @ [answer(token, expert) for expert in choices[token]] for token in (0, -1)])
        return relative_error(out[[0, -1]], wanted) if np.isfinite(out).all() else float("nan")

    return Trial(run, None, (x, choices, shares, up, down), error, setup.sizes.calls)


def grouped(name: str, setup: Setup, sizes: Experts) -> Trial:
    rng, groups = np.random.default_rng(0), np.sort(_choices(sizes), axis=None)
    x = noise(rng, (len(groups), sizes.width), setup.dtype)
    weights = _weights(rng, sizes, *_matrices(sizes)[0], setup.dtype)

    def run(_: None, *arrays: Any) -> tuple[Any, None]:
        return grouped_matmul(*arrays, implementation=name, interpret=setup.config.interpret), None

    def error(out: np.ndarray) -> float:
        """Checks every row of the first group, of a middle one and of the last."""
        checked = np.unique(groups[[0, len(groups) // 2, -1]])
        wanted = np.concatenate(
            [x[groups == group].astype(np.float64) @ dequantize(weights, group) for group in checked]
        )
        return relative_error(out[np.isin(groups, checked)], wanted) if np.isfinite(out).all() else float("nan")

    group_sizes = np.bincount(groups, minlength=sizes.experts).astype(np.int32)
    return Trial(run, None, (x, weights, group_sizes), error, setup.sizes.calls)


def _gate(rows: jax.Array) -> jax.Array:
    gate, rest = jnp.split(rows, 2, axis=-1)
    return jax.nn.silu(gate) * rest


def _matrices(sizes: Experts) -> list[tuple[int, int]]:
    """The input and output widths of an expert's two projections."""
    return [(sizes.width, 2 * sizes.inner), (sizes.inner, sizes.width)]


def _choices(sizes: Experts) -> np.ndarray:
    ranks = np.random.default_rng(1).random((sizes.tokens, sizes.experts)).argsort(1)
    return ranks[:, : sizes.chosen].astype(np.int32)


def _weights(rng: np.random.Generator, sizes: Experts, inputs: int, outputs: int, dtype: np.dtype) -> ExpertWeights:
    """Random expert weights, scaled so that in every format a matmul's output is about as large as its input."""
    shape = sizes.experts, inputs, outputs
    kernel: Any = (
        noise(rng, shape, dtype, inputs**-0.5)
        if sizes.packing is None
        else random_quantized(rng, sizes.packing, shape, dtype)
    )
    return ExpertWeights(kernel)
