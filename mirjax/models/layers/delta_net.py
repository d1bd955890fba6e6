"""Gated DeltaNet (arXiv 2412.06464): linear attention with a recurrent state of fixed size."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.models.axes import Axis, Dimension, Fused, local_heads
from mirjax.models.config import ModelConfig, Recurrence
from mirjax.models.layers.attention import combine_heads
from mirjax.models.layers.core import Hidden, Linear, Memory, Place, RMSNorm
from mirjax.models.weight import Scope


def local_state_spec(spec: RecurrentSpec, split: Split) -> RecurrentSpec:
    """The spec of one device's shard of the state."""
    value_heads, key_heads = local_heads(split, spec.value_heads, spec.key_heads)
    return dataclasses.replace(spec, key_heads=key_heads, value_heads=value_heads)


class DeltaNet(nnx.Module):
    """Takes the place of `Attention` in a block, and is called in the same way."""

    profile_name: ClassVar[str] = "recurrence"

    def __init__(self, scope: Scope, config: ModelConfig, recurrence: Recurrence) -> None:
        spec, heads = recurrence.spec, Axis("heads", recurrence.spec.value_heads)
        keys, values = Axis("kv_heads", spec.key_heads, spec.key_dim), Axis("heads", spec.value_heads, spec.value_dim)
        channels, self.channels = Fused((keys, keys, values)), local_state_spec(spec, scope.split).channels
        wide: dict[str, Dimension] = {"in_proj_qkv": channels, "in_proj_z": values}
        narrow: dict[str, Dimension] = {"in_proj_b": heads, "in_proj_a": heads}
        if recurrence.interleaved:
            wide = {"in_proj_qkvz": Fused((keys, keys, values, values), groups=spec.key_heads)}
            narrow = {"in_proj_ba": Fused((heads, heads), groups=spec.key_heads)}
        # Fused into one matmul, the two would not fill a TPU's tiles.
        self.qkvz, self.rates = Linear(scope, config.width, wide), Linear(scope, config.width, narrow, precise=True)
        float32 = scope.in_float32
        self.conv = float32.weight({"conv1d.weight": (channels, 1, spec.taps)}, "channels 1 taps -> taps channels")
        self.log_rate, self.step_bias = float32.weight({"A_log": (heads,)}), float32.weight({"dt_bias": (heads,)})
        self.norm = RMSNorm(float32 / "norm", spec.value_dim, config)
        self.all_heads, self.output = spec.value_heads, Linear(scope, values, {"out_proj": config.width})

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        # Without the barrier, a TPU folds later reshapes into the matmul, and copies every layer's kernel to do so.
        mixed, gate = jnp.split(lax.optimization_barrier(self.qkvz(x)), [self.channels], axis=-1)
        beta, step = jnp.split(lax.optimization_barrier(self.rates(x)), 2, axis=-1)
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step + self.step_bias[...])
        out, memory = memory.recur(place.cache_index, mixed, log_decay, jax.nn.sigmoid(beta), self.conv[...])
        gated = self.norm(out).reshape(len(x), -1) * jax.nn.silu(gate)
        return combine_heads(gated.reshape(out.shape), self.all_heads, self.output, place), memory
