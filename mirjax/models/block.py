"""One layer of a decoder: attention or a recurrence, then an MLP or experts."""

import functools

import jax
from flax import nnx

from mirjax.models.delta_net import DeltaNet
from mirjax.models.experts import ClampedExperts, GatedExperts, SharedExperts
from mirjax.models.layers import Attention, GatedMLP, Hidden, Memory, Place, RMSNorm
from mirjax.models.settings import Layer, ModelConfig
from mirjax.models.weight import Scope


class Block(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        norm, sandwich = functools.partial(RMSNorm, width=config.width, config=config), config.output_norms
        self.attention_norm = norm(scope / "input_layernorm")
        self.attention = (
            Attention(scope / "self_attn", config, layer.window)
            if layer.recurrence is None
            else DeltaNet(scope / "linear_attn", config, layer.recurrence)
        )
        # Checkpoints give one name to the norm after attention, whether it ends that branch or starts the next.
        self.attended_norm = norm(scope / "post_attention_layernorm") if sandwich else None
        self.mlp_norm = norm(scope / ("pre_feedforward_layernorm" if sandwich else "post_attention_layernorm"))
        self.mlp = _mlp(scope / "mlp", config, layer)
        self.output_norm = norm(scope / "post_feedforward_layernorm") if sandwich else None

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        with jax.named_scope("recurrence" if isinstance(self.attention, DeltaNet) else "attention"):
            attended, memory = self.attention(self.attention_norm(x), place, memory)
            x = x + (attended if self.attended_norm is None else self.attended_norm(attended))
        with jax.named_scope("mlp" if isinstance(self.mlp, GatedMLP) else "experts"):
            output = self.mlp(self.mlp_norm(x), place)
            return x + (output if self.output_norm is None else self.output_norm(output)), memory


def _mlp(scope: Scope, config: ModelConfig, layer: Layer) -> GatedMLP | GatedExperts | SharedExperts | ClampedExperts:
    if layer.experts is None:
        return GatedMLP(scope, config, config.mlp_width)
    if layer.experts.shared_width:
        return SharedExperts(scope, config, layer.experts)
    return (ClampedExperts if layer.experts.clamp else GatedExperts)(scope, config.width, layer.experts)
