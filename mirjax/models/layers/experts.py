"""Mixture-of-experts layers, in which a router sends every token to a few MLPs."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.config.parallel import EXPERT_AXES, Split
from mirjax.models.axes import BY_GROUP, Axis, Dimension, Fused
from mirjax.models.config import Experts, GroupedExperts, ModelConfig
from mirjax.models.hooks.sites import MLP_OUT, ROUTED_EXPERTS
from mirjax.models.layers.core import GatedMLP, Hidden, Linear, Place, swiglu
from mirjax.models.lora_sites import LoraSite
from mirjax.models.weight import TRANSPOSED, Scope, Weight
from mirjax_kernels import ExpertWeights, Quantized, routed_experts
from mirjax_kernels.grouped.weights import GroupedShape

_PEER, _IN_REPLICA = EXPERT_AXES[0], EXPERT_AXES[1:]


class Projection(nnx.Module):
    """One projection of all the experts, stacked on a leading axis.

    Args:
        name: That of transformers' parameter for all the experts, by which an adapter knows it.
        dimensions: The inputs and the outputs of one expert's matrix in that parameter.
    """

    def __init__(
        self,
        name: str,
        dimensions: tuple[Dimension, Dimension],
        kernel: Weight,
        scales: Weight | None = None,
        bias: Weight | None = None,
    ) -> None:
        self.name, self.dimensions, self.kernel, self.scales, self.bias = name, dimensions, kernel, scales, bias

    def lora_site(self, experts: Experts) -> LoraSite:
        inputs, outputs = self.dimensions
        fused = len(outputs.axes) if isinstance(outputs, Fused) else 1
        return LoraSite(inputs, ((self.name, outputs),), self.kernel.layout, Axis("experts", experts.count), fused)

    @property
    def arrays(self) -> ExpertWeights:
        """The weights as the grouped matmul takes them. They are only shapes until the model is loaded."""
        kernel, bias = self.kernel.get_value(), None if self.bias is None else self.bias.get_value()
        return ExpertWeights(kernel if self.scales is None else Quantized(kernel, self.scales.get_value()), bias)


class Mixture(nnx.Module):
    """Routed experts, in place of a block's MLP. A subclass declares the weights, and may change the routing.

    A device runs its experts, or its shard of them, on the tokens of all the replicas that share those experts.

    Attributes:
        lora: As in `Linear`. Its `for_experts` gives the experts' adapters.
    """

    profile_name: ClassVar[str] = "experts"
    lora: Any = None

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
        """The shapes of one device's two grouped matmuls."""
        shapes = (GroupedShape.of(projection.arrays, self.router.kernel.dtype) for projection in self.projections)
        return tuple(dataclasses.replace(shape, groups=self.experts.count // self.split.experts) for shape in shapes)

    @property
    def lora_sites(self) -> tuple[LoraSite, ...]:
        return tuple(projection.lora_site(self.experts) for projection in self.projections)

    def choose(self, logits: Float[Array, "tokens experts"]) -> Int[Array, "tokens chosen"]:
        """Every token's experts: those with the highest of the router's logits."""
        return lax.top_k(logits, self.experts.chosen)[1]

    def weigh(
        self, logits: Float[Array, "tokens experts"], choices: Int[Array, "tokens chosen"]
    ) -> Float[Array, "tokens chosen"]:
        """Their routing weights, from a softmax. Under replay, `choices` are not those that `choose` returned."""
        chosen = jnp.take_along_axis(logits, choices, -1)
        return jnp.exp(chosen - jax.nn.logsumexp(chosen if self.experts.renormalize else logits, -1, keepdims=True))

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        return place.sites(MLP_OUT, self.mix(x, self.router(x), place))

    def mix(self, x: Hidden, logits: Float[Array, "tokens experts"], place: Place) -> Hidden:
        """The weighted sum of the outputs of the experts that the router's `logits` pick."""
        choices = place.sites(ROUTED_EXPERTS, self.choose(logits))
        weights = self.weigh(logits, choices)
        if place.live is not None:
            choices = jnp.where(place.live[:, None], choices, -1)
        split, x = self.split, x.astype(self.router.kernel.dtype)
        loras = None if self.lora is None else self.lora.for_experts(len(x), x.dtype)
        if split.peers > 1:
            x, choices, weights = lax.all_gather((x, choices, weights), _PEER, tiled=True)
            loras = loras and loras._replace(adapters=lax.all_gather(loras.adapters, _PEER, tiled=True))
        if split.experts > 1:
            choices -= BY_GROUP.piece(split, lax.axis_index(EXPERT_AXES)) * (self.experts.count // split.experts)
        up, down = (projection.arrays for projection in self.projections)
        options = {"layer": place.repeat, "among": self.experts.count, "loras": loras, **place.moe_backend._asdict()}
        y = routed_experts(x, choices, weights, up, down, activation=self.activation, **options)
        y = lax.psum_scatter(y, _PEER, tiled=True) if split.peers > 1 else y
        return lax.psum(y, _IN_REPLICA) if split.devices > 1 else y


class GatedExperts(Mixture):
    """SwiGLU experts under `experts.N.`, with a router named `gate`, as in Qwen3-MoE."""

    def __init__(self, scope: Scope, width: int, experts: Experts) -> None:
        expert, inner = scope / "experts" / Axis("experts", experts.count), Axis("expert_mlp", experts.width)
        up = expert.weight(
            {"gate_proj.weight": (inner, width), "up_proj.weight": (inner, width)}, TRANSPOSED, summed=(-2, width)
        )
        down = expert.weight({"down_proj.weight": (width, inner)}, TRANSPOSED, summed=(-2, inner))
        router = Linear(scope, width, {"gate": experts.count}, precise=True)
        first = Projection(f"{scope.prefix}experts.gate_up_proj", (width, Fused((inner, inner))), up)
        second = Projection(f"{scope.prefix}experts.down_proj", (inner, width), down)
        super().__init__(scope.split, experts, router, first, second, swiglu)


class GroupRoutedExperts(GatedExperts):
    """`GatedExperts` of which a token takes only those in its best groups, as in DeepSeek-V2 (arXiv 2405.04434).

    An expert's score is its softmax probability, and a group's is that of its best expert.
    """

    experts: GroupedExperts

    def rank(self, logits: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        """The values that experts are chosen by."""
        return logits

    def rank_groups(self, ranks: Float[Array, "tokens groups size"]) -> Float[Array, "tokens groups"]:
        return ranks.max(-1)

    def choose(self, logits: Float[Array, "tokens experts"]) -> Int[Array, "tokens chosen"]:
        ranks, groups = self.rank(logits), self.experts.groups
        if self.experts.chosen_groups < groups:
            by_group = ranks.reshape(len(ranks), groups, -1)
            best = lax.top_k(self.rank_groups(by_group), self.experts.chosen_groups)[1]
            allowed = (best[..., None] == jnp.arange(groups)).any(1)
            ranks = jnp.where(allowed[..., None], by_group, -jnp.inf).reshape(ranks.shape)
        return super().choose(ranks)

    def weigh(
        self, logits: Float[Array, "tokens experts"], choices: Int[Array, "tokens chosen"]
    ) -> Float[Array, "tokens chosen"]:
        return super().weigh(logits, choices) * self.experts.scale


class SigmoidRoutedExperts(GroupRoutedExperts):
    """DeepSeek-V3's routing (arXiv 2412.19437). An expert's score is a sigmoid, and a group's is its best two's sum.

    A bias for each expert balances their load. It changes which experts are chosen, but not their weights.
    """

    def __init__(self, scope: Scope, width: int, experts: GroupedExperts) -> None:
        super().__init__(scope, width, experts)
        self.balance = scope.in_float32.weight({"gate.e_score_correction_bias": (experts.count,)}, buffer=True)

    def rank(self, logits: Float[Array, "tokens experts"]) -> Float[Array, "tokens experts"]:
        return jax.nn.sigmoid(logits) + self.balance[...]

    def rank_groups(self, ranks: Float[Array, "tokens groups size"]) -> Float[Array, "tokens groups"]:
        return lax.top_k(ranks, 2)[0].sum(-1)

    def weigh(
        self, logits: Float[Array, "tokens experts"], choices: Int[Array, "tokens chosen"]
    ) -> Float[Array, "tokens chosen"]:
        scores = jax.nn.sigmoid(jnp.take_along_axis(logits, choices, -1))
        if self.experts.renormalize:
            scores /= scores.sum(-1, keepdims=True) + 1e-20
        return scores * self.experts.scale


class SharedExperts(nnx.Module):
    """`GatedExperts`, plus a shared expert that every token takes, scaled by a sigmoid gate."""

    profile_name: ClassVar[str] = "experts"

    def __init__(self, scope: Scope, config: ModelConfig, experts: Experts) -> None:
        self.routed = GatedExperts(scope, config.width, experts)
        self.shared = GatedMLP(scope / "shared_expert", config, experts.shared_width)
        self.gate = Linear(scope, config.width, {"shared_expert_gate": 1}, precise=True)

    def __call__(self, x: Hidden, place: Place) -> Hidden:
        inner = place.inside_mlp()
        return place.sites(MLP_OUT, self.routed(x, inner) + jax.nn.sigmoid(self.gate(x)) * self.shared(x, inner))
