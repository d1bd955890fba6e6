"""GPT-NeoX and Pythia: LayerNorm, partial RoPE, a QKV that is fused head by head, and a parallel residual."""

import dataclasses

import jax

from mirjax.models.axes import Fused
from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.llama import read_shared, without_windows
from mirjax.models.layers.attention import Attention, head_axes
from mirjax.models.layers.core import Hidden, LayerNorm, Linear, Memory, Place
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.mlp import MLP, read_activation
from mirjax.models.model import Family
from mirjax.models.prefixes import Prefixes
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
}
_PREFIXES = Prefixes(
    "gpt_neox.",
    {"embed_in.": "model.embed_tokens.", "layers.": "model.layers.", "final_layer_norm.": "model.norm."},
    head="embed_out.",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NeoXConfig(ModelConfig):
    """With `parallel_residual`, the MLP reads the block's input, and not the input plus the attention's output."""

    activation: str
    parallel_residual: bool


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS)
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    settings.require("num_attention_heads", width % heads == 0, f"a divisor of the hidden size, {width}")
    settings.require("head_dim", settings.get("head_dim", width // heads) == width // heads, str(width // heads))
    # transformers reads RoPE from these two older keys, and ignores the usual ones at the top level.
    as_llama = settings.replace(
        rope_theta=settings.number("rotary_emb_base", 1e4),
        partial_rotary_factor=settings.number("rotary_pct", 0.25),
        rms_norm_eps=settings.number("layer_norm_eps", 1e-5),
        num_key_value_heads=None,
        hidden_act=None,
    )
    bias = settings.flag("attention_bias", True)
    shared = without_windows(read_shared(as_llama, partial_rope=True), settings)
    return NeoXConfig(
        **vars(dataclasses.replace(shared, qkv_bias=bias, output_bias=bias, mlp_bias=True)),
        activation=read_activation(settings, "hidden_act", "gelu"),
        parallel_residual=settings.flag("use_parallel_residual", True),
    )


class NeoXAttention(Attention):
    def __init__(self, scope: Scope, config: ModelConfig) -> None:
        super().__init__(scope, config, None)
        heads = head_axes(config)[0]
        qkv = Fused((heads,) * 3, groups=config.heads)
        self.qkv = Linear(scope, config.width, {"query_key_value": qkv}, bias=config.qkv_bias)
        self.output = Linear(scope, heads, {"dense": config.width}, bias=config.output_bias)


class NeoXBlock(Block):
    def __init__(self, scope: Scope, config: NeoXConfig, layer: Layer) -> None:
        self.parallel_residual = config.parallel_residual
        self.attention_norm = LayerNorm(scope / "input_layernorm", config.width, config.norm_epsilon)
        self.attention = NeoXAttention(scope / "attention", config)
        self.mlp_norm = LayerNorm(scope / "post_attention_layernorm", config.width, config.norm_epsilon)
        self.mlp = MLP(scope / "mlp", config, ("dense_h_to_4h", "dense_4h_to_h"), config.activation)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        if not self.parallel_residual:
            return super().__call__(x, place, memory)
        with jax.named_scope("attention"):
            attended, memory = self.attention(self.attention_norm(x), place, memory)
        with jax.named_scope("mlp"):
            return self.mlp(self.mlp_norm(x), place) + attended + x, memory


class NeoX(Decoder):
    block = NeoXBlock
    stored_name = staticmethod(_PREFIXES.stored_name)

    def setup(self, scope: Scope) -> None:
        self.norm = LayerNorm(scope / "model.norm", self.config.width, self.config.norm_epsilon)

    def public_name(self, name: str) -> str:
        return _PREFIXES.public_name(name)

    def ignores(self, name: str) -> bool:
        """Old checkpoints store the causal mask."""
        return name.endswith((".attention.bias", ".attention.masked_bias"))


ARCHITECTURES = {"GPTNeoXForCausalLM": Family(read, NeoX)}
