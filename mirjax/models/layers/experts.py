"""Mixtures of experts: a router picks a few MLPs for each token."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from mirjax.config.parallel import EXPERT_AXES, Split
from mirjax.models.axes import BY_GROUP, Axis, Dimension, Fused, held_length
from mirjax.models.int8 import Int8
from mirjax.models.layers.activations import swiglu
from mirjax.models.layers.core import GatedMLP, Hidden, Linear, Place
from mirjax.models.settings import Experts, ModelConfig
from mirjax.models.weight import TILE_BYTE_ROWS, TRANSPOSED, Scope, Weight
from mirjax_kernels import MXFP4_BLOCK, ExpertWeights, routed_experts
from mirjax_kernels.grouped.weights import GroupedShape

_PEER, _IN_REPLICA = EXPERT_AXES[0], EXPERT_AXES[1:]


class Projection(nnx.Module):
    """One projection of every expert."""

    def __init__(self, kernel: Weight, scales: Weight | None = None, bias: Weight | None = None) -> None:
        self.kernel, self.scales, self.bias = kernel, scales, bias

    @property
    def arrays(self) -> ExpertWeights:
        """They are only shapes until the model is loaded."""
        weights = self.kernel, self.scales, self.bias
        kernel, scales, bias = (None if weight is None else weight.get_value() for weight in weights)
        return ExpertWeights._make(
            (kernel.codes, kernel.scales, bias) if isinstance(kernel, Int8) else (kernel, scales, bias)
        )


class Mixture(nnx.Module):
    """Each device runs its own experts, or its cut of them, on the tokens of all the replicas that share them."""

    def __init__(
        self,
        split: Split,
        experts: Experts,
        router: Linear,
        up: Projection,
        down: Projection,
        activation: Callable[[Array], Array],
    ) -> None:
        self.split, self.experts, self.router, self.activation = split, experts, router, activation
        self.projections = nnx.List([up, down])

    def grouped_shapes(self) -> tuple[GroupedShape, ...]:
        """Those of one device's two grouped matmuls."""
        shapes = (GroupedShape.of(each.arrays, self.router.kernel.dtype) for each in self.projections)
        return tuple(dataclasses.replace(shape, groups=self.experts.count // self.split.experts) for shape in shapes)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        logits = self.router(x)
        best, choices = lax.top_k(logits, self.experts.chosen)
        shares = jnp.exp(best - jax.nn.logsumexp(best if self.experts.renormalize else logits, -1, keepdims=True))
        if place.live is not None:
            choices = jnp.where(place.live[:, None], choices, -1)
        split, x = self.split, x.astype(self.router.kernel.dtype)
        if split.peers > 1:
            x, choices, shares = lax.all_gather((x, choices, shares), _PEER, tiled=True)
        if split.experts > 1:
            choices -= BY_GROUP.piece(split, lax.axis_index(EXPERT_AXES)) * (self.experts.count // split.experts)
        up, down = (each.arrays for each in self.projections)
        options = {"layer": place.repeat, "among": self.experts.count, **place.moe_backend._asdict()}
        y = routed_experts(x, choices, shares, up, down, activation=self.activation, **options)
        y = lax.psum_scatter(y, _PEER, tiled=True) if split.peers > 1 else y
        return lax.psum(y, _IN_REPLICA) if split.devices > 1 else y


class GatedExperts(Mixture):
    """SwiGLU experts with tensors of their own, as in Qwen3-MoE."""

    def __init__(self, scope: Scope, width: int, experts: Experts) -> None:
        each, inner = scope / "experts" / Axis("experts", experts.count), Axis("expert_mlp", experts.width)
        up = each.weight(
            {"gate_proj.weight": (inner, width), "up_proj.weight": (inner, width)}, TRANSPOSED, summed=(-2, width)
        )
        down = each.weight({"down_proj.weight": (width, inner)}, TRANSPOSED, summed=(-2, inner))
        router = Linear(scope, width, {"gate": experts.count}, precise=True)
        super().__init__(scope.split, experts, router, Projection(up), Projection(down), swiglu)


class SharedExperts(nnx.Module):
    """SwiGLU experts, and one more that every token takes as far as its gate says."""

    def __init__(self, scope: Scope, config: ModelConfig, experts: Experts) -> None:
        self.routed = GatedExperts(scope, config.width, experts)
        self.shared = GatedMLP(scope / "shared_expert", config, experts.shared_width)
        self.gate = Linear(scope, config.width, {"shared_expert_gate": 1}, precise=True)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        return self.routed(x, place) + jax.nn.sigmoid(self.gate(x)) * self.shared(x, place)


class ClampedExperts(Mixture):
    """gpt-oss's experts, which have biases and share their tensors. Gates alternate with values until loaded."""

    def __init__(self, scope: Scope, width: int, experts: Experts) -> None:
        assert experts.clamp is not None
        own, count, unit = scope / "experts", Axis("experts", experts.count), MXFP4_BLOCK if experts.mxfp4 else 1

        def projection(name: str, input_units: Dimension, outputs: Dimension, biased: Dimension) -> Projection:
            bias = own.weight({f"{name}_bias": (count, biased)})
            if not experts.mxfp4:
                return Projection(
                    own.weight({name: (count, input_units, outputs)}, summed=(-2, input_units)), bias=bias
                )
            blocks, spare = (count, outputs, input_units), -held_length(input_units, scope.split) % TILE_BYTE_ROWS
            codes = {f"{name}_blocks": (*blocks, MXFP4_BLOCK // 2)}
            kernel = own.weight(codes, "e o block byte -> e (block byte) o", packed=True)
            scales = own.weight({f"{name}_scales": blocks}, "e o block -> e block o", packed=True, padding=(spare, 0))
            return Projection(kernel, scales, bias)

        inner = Axis("expert_mlp", experts.width // unit, unit)
        pairs = Fused((inner, inner), groups=experts.width)
        up = projection("gate_up_proj", width // unit, pairs, pairs)
        # The cuts of an expert are summed, so its bias is one unit: the first cut has it, and the others have padding.
        down = projection("down_proj", Axis("expert_mlp", inner.count), width, Axis("expert_mlp", 1, width))
        router = Linear(scope, width, {"router": experts.count}, bias=True, precise=True)
        super().__init__(scope.split, experts, router, up, down, experts.clamp)
