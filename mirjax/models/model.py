"""What every model offers the engine: its abilities, the base class, and the family that builds it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import CacheSpec
from mirjax.models.axes import BY_GROUP, BY_TENSOR, RULES, UNSPLIT, ShardRule, Uneven
from mirjax.models.classifier import ClassifierSpec
from mirjax.models.settings import Settings
from mirjax.models.weight import bytes_of, weights_of
from mirjax.types.errors import InvalidArgumentError

_CALLS = ("generate", "score", "embed", "classify")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a model can do, and what running it takes. The engine and the frontend ask this, and test no class.

    Attributes:
        generate, score, embed: The calls of `LLM` that it serves.
        classify: Its config names a sequence classifier. Other weights, or an adapter, may bring a head to any model.
        token_types: How many token types it embeds. If it has any, `encode` takes them as `types`.
        images: A prompt may have images.
        train: `load_model` takes it, and its forward pass has a gradient.
        hidden_states: A request may read or steer the residual stream between its blocks.
        encoder_only: It attends in both directions and has no KV cache, so the engine calls `encode` on whole texts.
        encoder_decoder: The prompt goes to an encoder, and the decoder starts from `config.start_token`.
        absolute_positions: Positions are added to the embeddings, so its context cannot slide.
        recurrent: Some layers keep a recurrent state in place of a KV cache.
        shared_kv: Some layers read the K and V of an earlier one, and cache none.
        latent: Its layers cache a latent in place of K and V.
        attention_sinks: Its attention passes learned sink logits to the kernel.
        relative_bias: Its attention passes a relative position bias to the kernel.
        embeds_only_because: Why it cannot generate or score, where its architecture's name does not show that.
    """

    generate: bool = False
    score: bool = False
    embed: bool = False
    classify: bool = False
    token_types: int = 0
    images: bool = False
    train: bool = False
    hidden_states: bool = False
    encoder_only: bool = False
    encoder_decoder: bool = False
    absolute_positions: bool = False
    recurrent: bool = False
    shared_kv: bool = False
    latent: bool = False
    attention_sinks: bool = False
    relative_bias: bool = False
    embeds_only_because: str = ""

    @property
    def decoder_only(self) -> bool:
        """Whether it is a causal decoder that reads its prompt itself, as draft models and custom attention need."""
        return not (self.encoder_only or self.encoder_decoder)

    @property
    def calls(self) -> list[str]:
        """The names of the calls of `LLM` that it serves."""
        return [name for name in _CALLS if getattr(self, name)]

    def without_head(self, because: str = "") -> "Abilities":
        """The abilities that remain when the checkpoint stores no LM head."""
        because = self.embeds_only_because or because
        return dataclasses.replace(self, generate=False, score=False, train=False, embeds_only_because=because)

    def require(self, call: str) -> None:
        """Raises `InvalidArgumentError` unless the model serves `call`: "generate", "score" or "embed"."""
        if call not in self.calls:
            reason = f", as {self.embeds_only_because}" if self.embeds_only_because else ""
            raise InvalidArgumentError(f"this kind of model cannot {call}{reason}; use {' or '.join(self.calls)}")


class Model(nnx.Module):
    """The base class of all models. A new one holds only shapes and dtypes, until `load_weights` fills it.

    A model that `split` shards runs under `shard_map`. Its cache specs and byte counts are those of one device.
    """

    config: Any
    embedding: Any
    # What its floats were rounded to as it loaded.
    quantization: str | None = None

    def __init__(self, config: Any, dtype: np.dtype, *, scan_layers: bool, split: Split = UNSPLIT) -> None:
        """With `scan_layers`, repeating layers run under one `lax.scan`, and so compile once."""
        self.config, self.split, self.scan_layers = config, split, scan_layers

    @classmethod
    def abilities_for(cls, config: Any) -> Abilities:
        """What a model of this class can do with that config."""
        raise NotImplementedError

    @staticmethod
    def stored_name(name: str) -> str:
        """Maps a checkpoint's name for a tensor to the name that the model's weights ask for."""
        return name

    def public_name(self, name: str) -> str:
        """The inverse of `stored_name`: what transformers calls a tensor."""
        return name

    def module_name(self, name: str) -> str:
        """What a tensor is called in transformers' loaded model, and so in an adapter. Its file may differ."""
        return self.public_name(name)

    def ignores(self, name: str) -> bool:
        """Whether its checkpoints may have this tensor, and it is right not to load it."""
        return False

    @property
    def abilities(self) -> Abilities:
        return self.abilities_for(self.config)

    @property
    def caps_attention(self) -> bool:
        """Whether its attention passes a soft cap to the kernel."""
        return False

    @property
    def classifier_spec(self) -> ClassifierSpec:
        """The head that its family has in a `ForSequenceClassification` checkpoint."""
        return ClassifierSpec()

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """What the engine must cache for a request."""
        return ()

    @property
    def weight_bytes(self) -> int:
        return bytes_of(self)

    @property
    def activation_width(self) -> int:
        """An estimate of the peak activations per token, in float32 values, for the memory plan."""
        return self.config.activation_width

    def has_layer(self, kind: type[nnx.Module]) -> bool:
        return any(isinstance(module, kind) for _, module in nnx.iter_modules(self))

    def tensor_parallel_sizes(self) -> list[int]:
        """The values of `tensor_parallel_size` that the axes of its weights allow."""
        return self._shard_counts(BY_TENSOR)

    def expert_parallel_sizes(self) -> list[int]:
        """The values of `expert_parallel_size` that the axes of its weights allow."""
        return self._shard_counts(BY_GROUP)

    def _shard_counts(self, rule: ShardRule) -> list[int]:
        axes = {axis for weight in weights_of(self) for axis in weight.layout.axes if axis.rule is rule}
        most = min((axis.count for axis in axes if RULES[axis.name][1] is Uneven.REFUSED), default=1)
        return [ways for ways in range(1, most + 1) if all(axis.allows(ways) for axis in axes)]


class Family(NamedTuple):
    """How to load one of transformers' architectures.

    Attributes:
        read: Turns `config.json` into the config that `build` takes.
        build: The model's class.
        quantization: A `quant_method` whose tensors its layers declare themselves. It then loads no other.
        headless: The checkpoint is a decoder with no LM head, such as a `LlamaModel`.
        honours: The keys that it reads, among those that the registry refuses in other families.
    """

    read: Callable[[Settings], Any]
    build: type[Model]
    quantization: str | None = None
    headless: bool = False
    honours: tuple[str, ...] = ()

    def abilities(self, config: Any) -> Abilities:
        abilities = self.build.abilities_for(config)
        return abilities.without_head() if self.headless else abilities

    def stored_name(self, name: str) -> str:
        name = self.build.stored_name(name)
        return name.replace("lm_head.", "unused.") if self.headless else name
