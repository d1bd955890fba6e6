"""A fingerprint of the weights that can be computed shard by shard.

A tensor's checksum is a sum over its values, each scrambled and then multiplied by an odd factor for its index on every
axis. So the checksums of its shards add up to its own, however it is sharded. It detects mistakes, but not forgery.
"""

import functools
import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, UInt32

from mirjax.models import GatedMLP, Model, ModelConfig, QKNormAttention, ZeroCenteredRMSNorm, geglu
from mirjax.models.axes import Indices
from mirjax.models.families.gemma3 import Gemma3Block
from mirjax.models.families.gpt_oss import SinkAttention
from mirjax.models.families.qwen3_next import GatedAttention

LANES = 2
_VERSION = 1
# A fingerprint's first bytes depend only on the tensors. Snapshots identify weights by them, so they must never change.
TENSOR_BYTES, FINGERPRINT_BYTES = 16, 32


def fingerprint(model: Model, checksums: Mapping[str, UInt32[np.ndarray, " lanes"]]) -> bytes:
    """Hashes everything that decides the model's output, given each tensor's checksum in its weight's dtype."""
    pairs = sorted((name, lanes.tolist()) for name, lanes in checksums.items())
    tensors = hashlib.sha256(repr((model.embedding.dtype.name, pairs)).encode()).digest()[:TENSOR_BYTES]
    return tensors + config_digest(model, model.config)


def config_digest(model: Model, config: Any) -> bytes:
    """The second half of a fingerprint: a hash of the config and of the kinds of layer in the model."""
    text = _with_layer_kinds(repr(config), model) if isinstance(config, ModelConfig) else repr(config)
    return hashlib.sha256(f"({_VERSION}, {text})".encode()).digest()[: FINGERPRINT_BYTES - TENSOR_BYTES]


def _with_layer_kinds(text: str, model: Model) -> str:
    """Inserts six entries into a config's text. Snapshots and batch outputs store the digest, so the list is final.

    A family with further kinds of layer differs in its tensors, or in a config class of its own.
    """
    mlps = [module for _, module in nnx.iter_modules(model) if isinstance(module, GatedMLP)]
    kinds = {
        "qk_norm": model.has_layer(QKNormAttention) or model.has_layer(GatedAttention),
        "output_norms": model.has_layer(Gemma3Block),
        "gelu": any(mlp.activation is geglu for mlp in mlps),
        "gated_attention": model.has_layer(GatedAttention),
        "sinks": model.has_layer(SinkAttention),
    }
    offset = 1.0 if model.has_layer(ZeroCenteredRMSNorm) else 0.0
    entries = "".join(f", {name}={present}" for name, present in kinds.items())
    text = text.replace(", qkv_bias=", f", norm_offset={offset}, qkv_bias=", 1)
    return text.replace(", overflows_float16=", f"{entries}, overflows_float16=", 1)


def factors(block: Sequence[Indices]) -> list[UInt32[np.ndarray, "lanes held"]]:
    """The checksum's factors for each axis of a block of a tensor. An index of -1 gets 0, so it does not count."""
    salts = _scrambled(np.arange(1, 1 + len(block) * LANES, dtype=np.uint32)).reshape(-1, LANES, 1)
    return [
        (_scrambled(_scrambled(indices.astype(np.uint32)) + salt) | 1) * (indices >= 0)
        for indices, salt in zip(block, salts, strict=True)
    ]


def checksum(block: Array, factors: Sequence[UInt32[Array, "lanes held"]]) -> UInt32[Array, " lanes"]:
    bits = _scrambled(lax.bitcast_convert_type(block, jnp.dtype(f"uint{8 * block.dtype.itemsize}")).astype(jnp.uint32))

    def weighted(lane: int) -> Array:
        spread = (lax.broadcast_in_dim(factor[lane], block.shape, (axis,)) for axis, factor in enumerate(factors))
        return functools.reduce(operator.mul, spread) * bits

    # One reduction for all lanes, since a CPU would write the products out ahead of a plain sum.
    lanes, zeros = tuple(map(weighted, range(LANES))), (np.uint32(0),) * LANES
    return jnp.stack(lax.reduce(lanes, zeros, lambda a, b: tuple(map(operator.add, a, b)), range(block.ndim)))


def _scrambled(bits: Any) -> Any:
    """A bijective mix in which the high bits affect the low ones, as they never do in a product alone."""
    bits = (bits ^ bits >> 16) * np.uint32(0x9E3779B1)
    return bits ^ bits >> 15
