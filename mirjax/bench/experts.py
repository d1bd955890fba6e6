"""Routed experts to measure: each is a gated MLP as wide as its input."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mirjax.bench.setup import Experts, Setup
from mirjax.bench.trial import Cost, Trial, noise, relative_error
from mirjax_kernels import MXFP4_BLOCK, ExpertWeights, routed_experts

_MXFP4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def cost(setup: Setup, sizes: Experts) -> Cost:
    each, read = 3 * sizes.width**2, len(np.unique(_choices(sizes)))
    weight_bytes = 1 / 2 + 1 / MXFP4_BLOCK if sizes.mxfp4 else setup.dtype.itemsize
    return Cost(read * each * weight_bytes, 2 * sizes.tokens * sizes.chosen * each, setup.dtype)


def trial(setup: Setup, sizes: Experts) -> Trial:
    rng, choices = np.random.default_rng(0), _choices(sizes)
    x, shares = noise(rng, (sizes.tokens, sizes.width), setup.dtype), rng.random(choices.shape, np.float32)
    up, down = (_weights(rng, sizes, outputs, setup.dtype) for outputs in (2 * sizes.width, sizes.width))

    def run(_: None, *arrays: Any) -> tuple[Any, None]:
        return routed_experts(*arrays, activation=_gate), None

    def answer(token: int, expert: int) -> np.ndarray:
        gate, rest = np.split(x[token].astype(np.float32) @ _matrix(up, expert), 2)
        return (gate / (1 + np.exp(-gate)) * rest) @ _matrix(down, expert)

    def error(out: np.ndarray) -> float:
        wanted = np.stack([shares[token] @ [answer(token, each) for each in choices[token]] for token in (0, -1)])
        return relative_error(out[[0, -1]], wanted) if np.isfinite(out).all() else float("nan")

    return Trial(run, None, (x, choices, shares, up, down), error, setup.sizes.calls)


def _gate(rows: jax.Array) -> jax.Array:
    gate, rest = jnp.split(rows, 2, axis=-1)
    return jax.nn.silu(gate) * rest


def _choices(sizes: Experts) -> np.ndarray:
    ranks = np.random.default_rng(1).random((sizes.tokens, sizes.experts)).argsort(1)
    return ranks[:, : sizes.chosen].astype(np.int32)


def _weights(rng: np.random.Generator, sizes: Experts, outputs: int, dtype: np.dtype) -> ExpertWeights:
    experts, inputs = sizes.experts, sizes.width
    arrays: tuple[Any, ...]
    if sizes.mxfp4:
        rows, exponent = inputs // MXFP4_BLOCK, 127 - round(np.log2(3 * inputs**0.5))
        scales = rng.integers(exponent - 1, exponent + 1, (experts, rows + -rows % 32, outputs), np.uint8)
        arrays = rng.integers(0, 256, (experts, inputs // 2, outputs), np.uint8), scales
    else:
        arrays = (noise(rng, (experts, inputs, outputs), dtype, inputs**-0.5),)
    return ExpertWeights(*arrays)


def _matrix(weights: ExpertWeights, expert: int) -> np.ndarray:
    kernel = np.asarray(weights.kernel[expert])
    if weights.scales is None:
        return kernel.astype(np.float32)
    values = _MXFP4_VALUES[np.stack([kernel & 15, kernel >> 4], axis=1)].reshape(weights.inputs, -1)
    powers = np.exp2(np.asarray(weights.scales[expert], np.float32) - 127)
    return values * powers.repeat(MXFP4_BLOCK, axis=0)[: len(values)]
