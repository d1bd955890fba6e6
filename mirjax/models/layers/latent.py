"""Multi-head latent attention (DeepSeek-V2, arXiv 2405.04434), in its absorbed form.

A token's keys and values are linear in one small vector `c`: for each head, `k = K c` and `v = V c`. So the layer
caches only `c`, attends to it with the queries `q K`, and applies `V` to the result.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import einops
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from mirjax.models.axes import Axis
from mirjax.models.config import Latent, ModelConfig
from mirjax.models.layers.attention import combine_heads
from mirjax.models.layers.core import Heads, Hidden, Linear, Memory, Place, RMSNorm
from mirjax.models.layers.rope import rotate
from mirjax.models.lora_sites import LoraSite
from mirjax.models.weight import Scope


class UpProjection(nnx.Module):
    """Every head's `K` above its `V`. They are multiplied head by head, so they are no `Linear`, and stay in floats.

    Both products take a head's whole matrix, as an accelerator would copy a slice of it in every step.

    Attributes:
        lora: As in `Linear`. Its `matrices` gives the adapters' factors.
    """

    lora: Any = None

    def __init__(self, scope: Scope, heads: int, latent: Latent) -> None:
        self.key_dim, self.rows = latent.key_dim, latent.key_dim + latent.value_dim
        self.kernel = scope.weight({"weight": (Axis("heads", heads, self.rows), latent.rank)})

    @property
    def lora_sites(self) -> tuple[LoraSite, ...]:
        return (LoraSite.of_matrix(self.kernel.layout),)

    def absorb(self, q: Float[Array, "tokens heads key_dim"]) -> Float[Array, "tokens heads rank"]:
        """`q K`."""
        q = jnp.pad(q, [(0, 0), (0, 0), (0, self.rows - self.key_dim)])
        absorbed = self._dot("thd,hdc->thc", q, self._by_head())
        if self.lora is None:
            return absorbed
        a, b, chosen, fence = self._adapters(len(q))
        inner = jnp.where(chosen, self._dot("thd,srhd->thsr", fence(q), b), 0)
        return fence(absorbed) + self._dot("thsr,scr->thc", inner, a)

    def expand(self, attended: Float[Array, "tokens heads rank"]) -> Float[Array, "tokens heads value_dim"]:
        """`V c`, for each head's weighted sum of latents."""
        expanded = self._dot("thc,hdc->thd", attended, self._by_head())
        if self.lora is not None:
            a, b, chosen, fence = self._adapters(len(attended))
            inner = jnp.where(chosen, self._dot("thc,scr->thsr", fence(attended), a), 0)
            expanded = fence(expanded) + self._dot("thsr,srhd->thd", inner, b)
        return expanded[..., self.key_dim :]

    def _by_head(self) -> Float[Array, "heads rows rank"]:
        return self.kernel[...].reshape(-1, self.rows, self.kernel.shape[-1])

    def _adapters(self, tokens: int) -> tuple[Array, Array, Array, Callable[[Array], Array]]:
        """Every slot's A, its B by head, a mask of the slot that each token takes, and `TokenLoras.fence`."""
        a, b, slots, fence = self.lora.matrices(tokens, self.kernel.dtype)
        chosen = slots[:, None] == jnp.arange(len(a))
        return a, b.reshape(*b.shape[:2], -1, self.rows), chosen[:, None, :, None], fence

    def _dot(self, pattern: str, x: Array, weight: Array) -> Array:
        precision = lax.Precision.HIGHEST if weight.dtype == jnp.float32 else None
        dot = functools.partial(jnp.einsum, precision=precision, preferred_element_type=jnp.float32)

        def in_float32(*operands: Array) -> Array:
            """A CPU has no batched matmul in bfloat16. The barrier keeps the cast inside the decode loop."""
            return dot(pattern, *(operand.astype(jnp.float32) for operand in lax.optimization_barrier(operands)))

        return lax.platform_dependent(
            x.astype(weight.dtype), weight, cpu=in_float32, default=functools.partial(dot, pattern)
        )


class LatentAttention(nnx.Module):
    """The attention of a `LatentLayer`. Its queries come from `q_proj`, or with a `query_rank` through `q_a_proj`."""

    profile_name: ClassVar[str] = "attention"

    def __init__(self, scope: Scope, config: ModelConfig, latent: Latent) -> None:
        self.latent, self.all_heads, self.scale = latent, config.heads, config.attention_scale
        queries = Axis("heads", config.heads, latent.key_dim + latent.rotary_dim)
        norms = dataclasses.replace(config, norm_epsilon=latent.norm_epsilon)
        compressed = {"kv_a_proj_with_mqa": latent.width}
        if latent.query_rank is None:
            self.query = Linear(scope, config.width, {"q_proj": queries})
        else:
            compressed["q_a_proj"] = latent.query_rank
            self.query_norm = RMSNorm(scope / "q_a_layernorm", latent.query_rank, norms)
            self.query = Linear(scope, latent.query_rank, {"q_b_proj": queries})
        self.compress = Linear(scope, config.width, compressed, bias=config.qkv_bias)
        self.latent_norm = RMSNorm(scope / "kv_a_layernorm", latent.rank, norms)
        self.up = UpProjection(scope / "kv_b_proj", config.heads, latent)
        values = Axis("heads", config.heads, latent.value_dim)
        self.output = Linear(scope, values, {"o_proj": config.width}, bias=config.output_bias)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        latent, dtype = self.latent, self.compress.kernel.dtype
        compressed, rotary_key, query_input = jnp.split(self.compress(x), [latent.rank, latent.width], axis=1)
        q = self.query(x if latent.query_rank is None else self.query_norm(query_input))
        # As in `Attention`, the barrier keeps a TPU from folding the reshape into the matmul.
        q = lax.optimization_barrier(q).reshape(len(x), -1, latent.key_dim + latent.rotary_dim)
        q, rotary_q = jnp.split(q, [latent.key_dim], axis=2)

        q = jnp.concatenate([self.up.absorb(q), self._rotated(rotary_q, place)], axis=2)
        rotary_key = self._rotated(rotary_key[:, None], place)[:, 0]
        cached = jnp.concatenate([self.latent_norm(compressed), rotary_key], axis=1)
        arguments = place.cache_index, q.astype(dtype), cached.astype(dtype)
        options: dict[str, Any] = {"rank": latent.rank, "scale": self.scale}
        attended, memory = memory.attend_latent(*arguments, **options)
        attended = place.sites.attention(attended, self.all_heads, lambda: memory.latent_pattern(*arguments, **options))
        return combine_heads(self.up.expand(attended), self.all_heads, self.output, place), memory

    def _rotated(self, x: Heads, place: Place) -> Heads:
        if self.latent.interleaved:
            x = einops.rearrange(x, "t h (half pair) -> t h (pair half)", pair=2)
        return x if place.rotation is None else rotate(x, place.rotation)
