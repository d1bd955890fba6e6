"""BERT (arXiv 1810.04805), and RoBERTa and XLM-R, which differ from it only in how they number positions."""

import dataclasses
import functools
import re
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Int

from mirjax.config.parallel import Split
from mirjax.models.axes import UNSPLIT, Axis
from mirjax.models.classifier import ClassifierSpec
from mirjax.models.config import MOST_LAYERS
from mirjax.models.layers.core import Hidden, LayerIndex, LayerNorm, Linear, MoeBackend, Segments, look_up
from mirjax.models.layers.scan import Repeated
from mirjax.models.model import Abilities, Family, Model
from mirjax.models.settings import Settings
from mirjax.models.weight import Scope
from mirjax_kernels import native_library
from mirjax_kernels.attention.layout import RelativeBias
from mirjax_kernels.attention.packed import packed_attention
from mirjax_kernels.native.packed import native_packed_attention


@dataclasses.dataclass(frozen=True, kw_only=True)
class BertConfig:
    """An encoder's hyperparameters. With a `pad_token`, as in RoBERTa, positions start after its id and skip it."""

    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    positions: int
    token_types: int
    norm_epsilon: float
    pad_token: int | None = None
    overflows_float16: bool = False
    vision: ClassVar[None] = None
    tied_head: ClassVar[bool] = False

    @property
    def context(self) -> int:
        return self.positions - (0 if self.pad_token is None else self.pad_token + 1)

    @property
    def activation_width(self) -> int:
        """An estimate of the peak activations per token, in float32 values."""
        return max(7 * self.width, 2 * self.mlp_width) + 2 * self.width


def read(settings: Settings) -> BertConfig:
    settings.choice("position_embedding_type", "absolute")
    kind = settings.choice("model_type", "bert", "roberta", "xlm-roberta")
    return read_encoder(
        settings,
        default_vocab_size=50265 if kind == "roberta" else 30522,
        token_types=settings.integer("type_vocab_size", 2),
        pad_token=None if kind == "bert" else settings.count("pad_token_id", 1),
    )


def read_encoder(settings: Settings, *, default_vocab_size: int, token_types: int, pad_token: int | None) -> BertConfig:
    """Reads the keys that the encoder families share."""
    width, heads = settings.integer("hidden_size", 768), settings.integer("num_attention_heads", 12)
    layers, positions = settings.integer("num_hidden_layers", 12), settings.integer("max_position_embeddings", 512)
    settings.require("num_hidden_layers", layers <= MOST_LAYERS, f"at most {MOST_LAYERS}")
    settings.require("num_attention_heads", width % heads == 0, f"a divisor of the hidden_size, {width}")
    for name in ("is_decoder", "is_causal", "add_cross_attention"):
        settings.require(name, not settings.flag(name), "false")
    settings.choice("hidden_act", "gelu")
    config = BertConfig(
        vocab_size=settings.integer("vocab_size", default_vocab_size),
        width=width,
        mlp_width=settings.integer("intermediate_size", 3072),
        layers=layers,
        heads=heads,
        positions=positions,
        token_types=token_types,
        norm_epsilon=settings.number("layer_norm_eps", 1e-12),
        pad_token=pad_token,
    )
    settings.require("max_position_embeddings", config.context > 0, "more than pad_token_id + 1")
    return config


def stored_name(name: str) -> str:
    """Drops the prefix of a checkpoint with a task head, and renames the `gamma` and `beta` of old checkpoints."""
    name = re.sub(r"^(bert|roberta|mpnet)\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


class AttentionNames(NamedTuple):
    """What a family calls the modules under a layer's `attention`. The three `projections` are under `inputs`."""

    inputs: str
    projections: tuple[str, str, str]
    output: str
    norm: str


class BertBlock(nnx.Module):
    """A post-norm block: bidirectional attention and a GELU MLP, each followed by a LayerNorm."""

    def __init__(self, scope: Scope, config: BertConfig, names: AttentionNames) -> None:
        width, linear = config.width, functools.partial(Linear, bias=True)
        heads, inner = Axis("heads", config.heads, width // config.heads), Axis("mlp", config.mlp_width)
        self.heads, self.context = heads.local_count(scope.split), config.context
        self.qkv = linear(scope / "attention" / names.inputs, width, dict.fromkeys(names.projections, heads))
        self.output = linear(scope / "attention", heads, {names.output: width})
        self.attention_norm = LayerNorm(scope / "attention" / names.norm, width, config.norm_epsilon)
        self.up = linear(scope / "intermediate", width, {"dense": inner})
        self.down = linear(scope / "output", inner, {"dense": width})
        self.mlp_norm = LayerNorm(scope / "output.LayerNorm", width, config.norm_epsilon)

    def __call__(
        self, x: Hidden, index: LayerIndex, starts: Segments, lens: Segments, bias: RelativeBias | None
    ) -> Hidden:
        with jax.named_scope("attention"):
            qkv = self.qkv(x).reshape(len(x), 3, self.heads, -1)
            if self.qkv.kernel.layout.native and native_library("packed").name:
                attended = native_packed_attention(qkv, starts, lens, bias=bias)
            else:
                q, k, v = jnp.unstack(qkv.astype(self.qkv.kernel.dtype), axis=1)
                attended = packed_attention(q, k, v, starts, lens, max_len=self.context, bias=bias)
            x = self.attention_norm(x + self.output(attended.reshape(len(x), -1)))
        with jax.named_scope("mlp"):
            inner = self.up(x)
            # jax.nn.gelu goes through erfc, which takes a CPU twice as long.
            return self.mlp_norm(x + self.down(inner * (0.5 + 0.5 * lax.erf(inner * 0.5**0.5))))


class Bert(Model):
    """An encoder-only model. It reads whole texts, and has no KV cache and no LM head."""

    config: BertConfig
    attention_names: ClassVar = AttentionNames("self", ("query", "key", "value"), "output.dense", "output.LayerNorm")
    stored_name = staticmethod(stored_name)

    def ignores(self, name: str) -> bool:
        return name == "lm_head.bias"  # That of RoBERTa's masked-LM head.

    def __init__(self, config: BertConfig, dtype: np.dtype, *, scan_layers: bool, split: Split = UNSPLIT) -> None:
        super().__init__(config, dtype, scan_layers=scan_layers, split=split)
        scope = Scope(dtype, split)
        tables = scope / "embeddings"
        self.embedding = tables.weight({"word_embeddings.weight": (Axis("vocab", config.vocab_size), config.width)})
        self.positions = tables.weight({"position_embeddings.weight": (config.positions, config.width)})
        if config.token_types:
            self.token_types = tables.weight({"token_type_embeddings.weight": (config.token_types, config.width)})
        self.norm = LayerNorm(tables / "LayerNorm", config.width, config.norm_epsilon)
        block = functools.partial(BertBlock, config=config, names=self.attention_names)
        self.stack = Repeated(scope / "encoder.layer", config.layers, block, scan_layers=scan_layers)
        self.setup(scope)

    def setup(self, scope: Scope) -> None:
        """Builds any further weights of a family."""

    @classmethod
    def abilities_for(cls, config: BertConfig) -> Abilities:
        return Abilities(embed=True, encoder_only=True, absolute_positions=True, token_types=config.token_types)

    @property
    def classifier_spec(self) -> ClassifierSpec:
        if self.config.pad_token is None:
            return ClassifierSpec(("pooler.dense", "classifier"), bias=True, first_token=True)
        return ClassifierSpec(("classifier.dense", "classifier.out_proj"), bias=True, first_token=True)

    @property
    def body_prefix(self) -> str:
        """What transformers puts before the encoder's tensors in a checkpoint with a head."""
        return "bert." if self.config.pad_token is None else "roberta."

    def relative_bias(self) -> RelativeBias | None:
        """The relative position bias that every layer's attention adds, in a family that has one."""
        return None

    def encode(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        starts: Segments,
        lens: Segments,
        moe_backend: MoeBackend | None = None,
        types: Int[Array, " tokens"] | int = 0,
    ) -> Hidden:
        """The last hidden states of packed texts, whose `positions` start at 0. Rows of padding are undefined."""
        if (pad := self.config.pad_token) is not None:
            pads = jnp.cumsum(tokens == pad) - (tokens == pad)
            skipped = pads - pads[jnp.arange(len(tokens)) - positions]
            positions = jnp.where(tokens == pad, pad, pad + 1 + positions - skipped)
        x = look_up(self.embedding[...], tokens, self.split)
        if self.config.token_types:
            x += self.token_types[...][types]
        return self.stack(self.norm(x + self.positions[...][positions]), starts, lens, self.relative_bias())


def _family(model_type: str) -> Family:
    return Family(lambda settings: read(settings.replace(model_type=model_type)), Bert)


ARCHITECTURES = {
    "BertModel": _family("bert"),
    "RobertaModel": _family("roberta"),
    "XLMRobertaModel": _family("xlm-roberta"),
}
