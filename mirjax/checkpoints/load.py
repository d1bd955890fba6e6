"""Fills a model's weights from a checkpoint."""

import functools
import hashlib
import math
import re
from collections.abc import Set

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jaxtyping import Array
from tqdm.auto import tqdm

from mirjax.checkpoints.tensors import Tensors
from mirjax.errors import CheckpointError
from mirjax.models import Model, weights_of
from mirjax.models.weight import Shape, join

_STACK = re.compile(r".*?\.(?=\d+\.)")
_PARAMETER = re.compile(r"(\.(weight|bias|sinks|A_log|dt_bias)|_proj(_bias|_blocks|_scales)?)$")


def load_weights(model: Model, tensors: Tensors, sharding: Sharding, *, progress: bool) -> bytes:
    """Loads in place, and returns a fingerprint of all that decides the model's output.

    The host holds one weight of one layer at a time. The largest go first, while there is most room beside them.
    """
    weights = sorted(weights_of(model), key=lambda weight: -math.prod(weight.shape))
    wanted = {
        name: (shape, weight.dtype == np.uint8)
        for weight in weights
        for parts in weight.layout.tensors().values()
        for name, shape in parts.items()
    }
    tensors.split_experts(wanted)
    for name, (shape, packed) in wanted.items():
        tensors.require(name, shape, packed=packed)
    if extra := _misplaced(tensors.entries.keys(), wanted.keys()):
        raise CheckpointError(
            f"{tensors.source.name} has the tensor {extra}, which its config.json gives no place; "
            "check that they belong together"
        )

    digests: dict[str, tuple[str, str]] = {}
    with tqdm(desc="Loading weights", total=len(wanted), unit="tensor", leave=False, disable=not progress) as bar:
        for weight in weights:
            layout = weight.layout
            value = jnp.zeros(weight.shape, weight.dtype, device=sharding) if layout.stack else None
            for index, names in layout.tensors().items():
                parts = [tensors.read(name) for name in names]
                digests |= {name: _digest(part) for name, part in zip(names, parts, strict=True)}
                joined = _join(jax.device_put(parts, sharding), layout.pattern, layout.padding, weight.dtype)
                value = jax.block_until_ready(_set_at(value, index, joined) if layout.stack else joined)
                bar.update(len(parts))
            weight.set_value(value)
    return hashlib.sha256(repr((model.config, model.embedding.dtype.name, sorted(digests.items()))).encode()).digest()


def _misplaced(stored: Set[str], wanted: Set[str]) -> str | None:
    """A parameter that is left out of a stack of layers that is loaded. Old checkpoints also store RoPE's tables."""
    stacks = tuple({match[0] for name in wanted if (match := _STACK.match(name))})
    return min((name for name in stored - wanted if name.startswith(stacks) and _PARAMETER.search(name)), default=None)


def _digest(tensor: np.ndarray) -> tuple[str, str]:
    return tensor.dtype.name, hashlib.sha256(tensor.view(np.uint8).data).hexdigest()


@functools.partial(jax.jit, static_argnames=("pattern", "padding", "dtype"))
def _join(parts: list[Array], pattern: str | None, padding: Shape, dtype: np.dtype) -> Array:
    return join([part.astype(dtype) for part in parts], pattern, padding)


@functools.partial(jax.jit, donate_argnames="stack")
def _set_at(stack: Array, index: tuple[int, ...], value: Array) -> Array:
    return jax.lax.dynamic_update_slice(stack, value[(None,) * len(index)], (*index, *[0] * value.ndim))
