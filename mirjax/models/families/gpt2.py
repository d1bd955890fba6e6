"""GPT-2: learned positions, LayerNorm, a fused QKV and a plain MLP, with every matrix stored as `[inputs, outputs]`."""

import dataclasses

from jaxtyping import Array, Int

from mirjax.models.axes import Fused
from mirjax.models.config import Layer, ModelConfig
from mirjax.models.families.llama import read_layer_count, without_windows
from mirjax.models.layers.attention import Attention, head_axes
from mirjax.models.layers.core import Heads, Hidden, LayerNorm, Linear, Memory, Place
from mirjax.models.layers.decoder import Block, Decoder
from mirjax.models.layers.embedding import Embedding
from mirjax.models.layers.mlp import MLP, read_activation
from mirjax.models.model import Family
from mirjax.models.prefixes import Prefixes
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope

_DEFAULTS = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_PREFIXES = Prefixes(
    "transformer.", {"wte.": "model.embed_tokens.", "wpe.": "model.wpe.", "h.": "model.layers.", "ln_f.": "model.norm."}
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gpt2Config(ModelConfig):
    """With `scales_by_depth`, layer `n` divides its attention scores by `n + 1`."""

    activation: str
    scales_by_depth: bool


def read(settings: Settings) -> ModelConfig:
    settings = settings.with_defaults(_DEFAULTS).with_aliases(_ALIASES)
    width, heads = settings.integer("n_embd"), settings.integer("n_head")
    settings.require("n_head", width % heads == 0, f"a divisor of the hidden size, {width}")
    settings.require("add_cross_attention", not settings.flag("add_cross_attention"), "false")
    config = Gpt2Config(
        vocab_size=settings.integer("vocab_size"),
        width=width,
        mlp_width=settings.integer("n_inner", 4 * width),
        layers=(Layer(rope=None),) * read_layer_count(settings, "n_layer"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        context=settings.integer("n_positions"),
        norm_epsilon=settings.number("layer_norm_epsilon", 1e-5),
        tied_head=settings.flag("tie_word_embeddings", True),
        attention_scale=(width // heads) ** -0.5 if settings.flag("scale_attn_weights", True) else 1.0,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        activation=read_activation(settings, "activation_function", "gelu_new"),
        scales_by_depth=settings.flag("scale_attn_by_inverse_layer_idx"),
    )
    return without_windows(config, settings)


class Gpt2Attention(Attention):
    def __init__(self, scope: Scope, config: Gpt2Config) -> None:
        super().__init__(scope, config, None)
        heads, self.scales_by_depth = head_axes(config)[0], config.scales_by_depth
        self.qkv = Linear(scope, config.width, {"c_attn": Fused((heads,) * 3)}, bias=True, input_major=True)
        self.output = Linear(scope, heads, {"c_proj": config.width}, bias=True, input_major=True)

    def attend(
        self, q: Heads, k: Heads, v: Heads, place: Place, memory: Memory, **options: object
    ) -> tuple[Heads, Memory]:
        return super().attend(q / (place.number + 1) if self.scales_by_depth else q, k, v, place, memory, **options)


class Gpt2Block(Block):
    def __init__(self, scope: Scope, config: Gpt2Config, layer: Layer) -> None:
        self.attention_norm = LayerNorm(scope / "ln_1", config.width, config.norm_epsilon)
        self.attention = Gpt2Attention(scope / "attn", config)
        self.mlp_norm = LayerNorm(scope / "ln_2", config.width, config.norm_epsilon)
        self.mlp = MLP(scope / "mlp", config, ("c_fc", "c_proj"), config.activation, input_major=True)


class Gpt2(Decoder):
    block = Gpt2Block
    stored_name = staticmethod(_PREFIXES.stored_name)

    def setup(self, scope: Scope) -> None:
        self.norm = LayerNorm(scope / "model.norm", self.config.width, self.config.norm_epsilon)
        self.positions = Embedding(scope / "model.wpe", self.config.context, self.config.width)

    def embed_tokens(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, " tokens"], features: Hidden | None
    ) -> Hidden:
        return super().embed_tokens(tokens, positions, features) + self.positions(positions)

    def public_name(self, name: str) -> str:
        return _PREFIXES.public_name(name)

    def ignores(self, name: str) -> bool:
        """Old checkpoints store the causal mask."""
        return name.endswith((".attn.bias", ".attn.masked_bias"))


ARCHITECTURES = {"GPT2LMHeadModel": Family(read, Gpt2)}
