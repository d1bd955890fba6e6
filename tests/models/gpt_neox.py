"""GPT-NeoX as a user's family: LayerNorm, a fused QKV, partial RoPE, a plain MLP and a parallel residual."""

import jax
from flax import nnx

import mirjax
from mirjax.models import Attention, Axis, Block, Decoder, Fused, Layer, LayerNorm, Linear, ModelConfig, read_rope

# The checkpoint's prefixes, and those that Decoder's weights ask for.
PREFIXES = {"gpt_neox.embed_in.": "model.embed_tokens.", "embed_out.": "lm_head.", "gpt_neox.": "model."}


def read_neox(settings):
    settings.choice("hidden_act", "gelu")
    settings.require("use_parallel_residual", settings.flag("use_parallel_residual", True), "true")
    settings = settings.with_defaults({"partial_rotary_factor": 0.25})
    settings = settings.with_aliases({"rotary_pct": "partial_rotary_factor", "rotary_emb_base": "rope_theta"})
    width, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    context, bias = settings.integer("max_position_embeddings"), settings.flag("attention_bias", True)
    rope = read_rope(settings, width // heads, context, partial=True)
    return ModelConfig(
        vocab_size=settings.integer("vocab_size"),
        width=width,
        mlp_width=settings.integer("intermediate_size"),
        layers=(Layer(rope),) * settings.integer("num_hidden_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        context=context,
        norm_epsilon=settings.number("layer_norm_eps", 1e-5),
        tied_head=settings.flag("tie_word_embeddings"),
        attention_scale=(width // heads) ** -0.5,
        qkv_bias=bias,
        output_bias=bias,
    )


class NeoXAttention(Attention):
    def __init__(self, scope, config, window):
        super().__init__(scope, config, window)
        heads = Axis("heads", config.heads, config.head_dim)
        qkv = Fused((heads, heads, heads), groups=config.heads)  # Stored head by head.
        self.qkv = Linear(scope, config.width, {"query_key_value": qkv}, bias=config.qkv_bias)
        self.output = Linear(scope, heads, {"dense": config.width}, bias=config.output_bias)


class NeoXMLP(nnx.Module):
    def __init__(self, scope, config):
        inner = Axis("mlp", config.mlp_width)
        self.up = Linear(scope, config.width, {"dense_h_to_4h": inner}, bias=True)
        self.down = Linear(scope, inner, {"dense_4h_to_h": config.width}, bias=True)

    def __call__(self, x, place):
        return self.down(jax.nn.gelu(self.up(x), approximate=False))


class NeoXBlock(Block):
    def __init__(self, scope, config, layer):
        self.attention_norm = LayerNorm(scope / "input_layernorm", config.width, config.norm_epsilon)
        self.attention = NeoXAttention(scope / "attention", config, layer.window)
        self.mlp_norm = LayerNorm(scope / "post_attention_layernorm", config.width, config.norm_epsilon)
        self.mlp = NeoXMLP(scope / "mlp", config)

    def __call__(self, x, place, memory):
        attended, memory = self.attention(self.attention_norm(x), place, memory)
        return x + attended + self.mlp(self.mlp_norm(x), place), memory


class NeoX(Decoder):
    block = NeoXBlock

    def setup(self, scope):
        self.norm = LayerNorm(scope / "model.final_layer_norm", self.config.width, self.config.norm_epsilon)

    @staticmethod
    def stored_name(name):
        for theirs, ours in PREFIXES.items():
            if name.startswith(theirs):
                return ours + name.removeprefix(theirs)
        return name

    def public_name(self, name):
        for theirs, ours in PREFIXES.items():
            if name.startswith(ours):
                return theirs + name.removeprefix(ours)
        return name


mirjax.register_model("GPTNeoXForCausalLM", read_neox, NeoX)
