"""Gated DeltaNet (arXiv 2412.06464): linear attention, whose state has one size however long the context is."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from mirjax.models.layers import Hidden, Linear, Memory, Place, RMSNorm
from mirjax.models.settings import ModelConfig, Recurrence
from mirjax.models.weight import Scope


class DeltaNet(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, recurrence: Recurrence) -> None:
        spec, heads = recurrence.spec, recurrence.spec.value_heads
        keys, values = spec.key_heads * spec.key_dim, heads * spec.value_dim
        self.heads, self.widths = heads, (keys, keys, values, values)
        self.groups = spec.key_heads if recurrence.interleaved else 1
        if recurrence.interleaved:
            wide, narrow = {"in_proj_qkvz": sum(self.widths)}, {"in_proj_ba": 2 * heads}
        else:
            wide, narrow = {"in_proj_qkv": spec.channels, "in_proj_z": values}, {"in_proj_b": heads, "in_proj_a": heads}
        # Side by side, the two would not fill a TPU's tiles.
        self.qkvz, self.rates = Linear(scope, config.width, wide), Linear(scope, config.width, narrow)
        exact = scope.in_float32
        self.conv = exact.weight({"conv1d.weight": (spec.channels, 1, spec.taps)}, "channels 1 taps -> taps channels")
        self.log_rate, self.step_bias = exact.weight({"A_log": (heads,)}), exact.weight({"dt_bias": (heads,)})
        self.norm = RMSNorm(exact / "norm", spec.value_dim, config, offset=False)
        self.output = Linear(scope, values, {"out_proj": config.width})

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        *qkv, gate = self._parts(self.qkvz(x), self.widths)
        beta, step = self._parts(self.rates(x), (self.heads, self.heads))
        log_decay = -jnp.exp(self.log_rate[...]) * jax.nn.softplus(step + self.step_bias[...])
        mixed, beta = jnp.concatenate(qkv, axis=-1), jax.nn.sigmoid(beta)
        out, memory = memory.recur(place.index_in_memory, mixed, log_decay, beta, self.conv[...])
        return self.output(self.norm(out).reshape(len(x), -1) * jax.nn.silu(gate)), memory

    def _parts(self, x: Hidden, widths: tuple[int, ...]) -> list[Hidden]:
        """Each of the groups holds its share of every part."""
        # Without the barrier, a TPU folds the reshape into the matmul, and copies every layer's kernel to do so.
        groups = lax.optimization_barrier(x).reshape(len(x), self.groups, -1)
        return [part.reshape(len(x), -1) for part in jnp.split(groups, np.cumsum(widths[:-1]) // self.groups, axis=-1)]
