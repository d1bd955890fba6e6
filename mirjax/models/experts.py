"""Mixtures of experts: a router picks a few MLPs for each token."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from mirjax.models.activations import swiglu
from mirjax.models.layers import GatedMLP, Hidden, Linear, Place
from mirjax.models.settings import Experts, ModelConfig
from mirjax.models.weight import TILE_BYTE_ROWS, TRANSPOSED, Scope, Weight
from mirjax_kernels import MXFP4_BLOCK, ExpertWeights, routed_experts


class Projection(nnx.Module):
    """One projection of every expert."""

    def __init__(self, kernel: Weight, scales: Weight | None = None, bias: Weight | None = None) -> None:
        self.kernel, self.scales, self.bias = kernel, scales, bias

    @property
    def arrays(self) -> ExpertWeights:
        return ExpertWeights._make(
            None if each is None else each[...] for each in (self.kernel, self.scales, self.bias)
        )


class Mixture(nnx.Module):
    def __init__(
        self, experts: Experts, router: Linear, up: Projection, down: Projection, activation: Callable[[Array], Array]
    ) -> None:
        self.experts, self.router, self.activation = experts, router, activation
        self.projections = nnx.List([up, down])

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        logits = self.router(x)
        best, choices = lax.top_k(logits, self.experts.chosen)
        shares = jnp.exp(best - jax.nn.logsumexp(best if self.experts.renormalize else logits, -1, keepdims=True))
        if place.live is not None:
            choices = jnp.where(place.live[:, None], choices, -1)
        up, down = (each.arrays for each in self.projections)
        x = x.astype(self.router.kernel.dtype)
        return routed_experts(x, choices, shares, up, down, activation=self.activation, layer=place.repeat)


class GatedExperts(Mixture):
    """SwiGLU experts with tensors of their own, as in Qwen3-MoE."""

    def __init__(self, scope: Scope, width: int, experts: Experts) -> None:
        each, inner = scope / "experts" / range(experts.count), experts.width
        up = each.weight({"gate_proj.weight": (inner, width), "up_proj.weight": (inner, width)}, TRANSPOSED)
        down = each.weight({"down_proj.weight": (width, inner)}, TRANSPOSED)
        router = Linear(scope, width, {"gate": experts.count})
        super().__init__(experts, router, Projection(up), Projection(down), swiglu)


class SharedExperts(nnx.Module):
    """SwiGLU experts, and one more that every token takes as far as its gate says."""

    def __init__(self, scope: Scope, config: ModelConfig, experts: Experts) -> None:
        self.routed = GatedExperts(scope, config.width, experts)
        self.shared = GatedMLP(scope / "shared_expert", config, experts.shared_width)
        self.gate = Linear(scope, config.width, {"shared_expert_gate": 1})

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        return self.routed(x, place) + jax.nn.sigmoid(self.gate(x)) * self.shared(x, place)


class ClampedExperts(Mixture):
    """gpt-oss's experts, which have biases and share their tensors. Gates alternate with values until loaded."""

    def __init__(self, scope: Scope, width: int, experts: Experts) -> None:
        assert experts.clamp is not None
        own, count = scope / "experts", experts.count

        def projection(name: str, inputs: int, outputs: int, stored: str, wanted: str) -> Projection:
            bias = own.weight({f"{name}_bias": (count, outputs)}, f"e {stored} -> e {wanted}")
            if not experts.mxfp4:
                kernel = own.weight({name: (count, inputs, outputs)}, f"e i {stored} -> e i {wanted}")
                return Projection(kernel, bias=bias)
            blocks = count, outputs, inputs // MXFP4_BLOCK
            codes = {f"{name}_blocks": (*blocks, MXFP4_BLOCK // 2)}
            kernel = own.weight(codes, f"e {stored} block byte -> e (block byte) {wanted}", packed=True)
            pattern, spare = f"e {stored} block -> e block {wanted}", -blocks[-1] % TILE_BYTE_ROWS
            scales = own.weight({f"{name}_scales": blocks}, pattern, packed=True, padding=(spare, 0))
            return Projection(kernel, scales, bias)

        up = projection("gate_up_proj", width, 2 * experts.width, "(o pair)", "(pair o)")
        down = projection("down_proj", experts.width, width, "o", "o")
        super().__init__(experts, Linear(scope, width, {"router": count}, bias=True), up, down, experts.clamp)
