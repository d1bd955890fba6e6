"""The model families, by the names of their classes in transformers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from mirjax.fingerprint import qualified_name
from mirjax.models.architectures import find_architecture
from mirjax.models.families import (
    bert,
    gemma3,
    gpt_oss,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smolvlm,
    t5,
)
from mirjax.models.families.bert import Bert, BertConfig
from mirjax.models.families.t5 import T5, T5Config
from mirjax.models.layers.decoder import Decoder, stored_name
from mirjax.models.layers.encoder import BidirectionalDecoder, read_direction
from mirjax.models.settings import ModelConfig, Settings
from mirjax.types.errors import CheckpointError, InvalidArgumentError

Generator = Decoder | T5
Model = Decoder | T5 | Bert | BidirectionalDecoder


class Family(NamedTuple):
    """How to `read` a config, `build` the model from that, and find its tensors; and the calls that it serves."""

    read: Callable[[Settings], Any]
    build: Any = Decoder
    stored_name: Callable[[str], str] = stored_name
    abilities: tuple[str, ...] = ("generate", "score", "embed")


def _decoder(read: Callable[[Settings], ModelConfig]) -> Family:
    return Family(lambda settings: read_direction(read(settings), settings))


def _headless(architecture: str) -> Family:
    """A decoder that is stored with no head, or with a task's, for embeddings."""
    read = _decoder(_DECODERS[architecture]).read
    return Family(
        lambda settings: read(settings.replace(tie_word_embeddings=True)),
        stored_name=lambda name: stored_name(name).replace("lm_head.", "unused."),
        abilities=("embed",),
    )


def _encoder(model_type: str) -> Family:
    def read(settings: Settings) -> BertConfig:
        return bert.read(settings.replace(model_type=model_type))

    return Family(read, Bert, bert.stored_name, ("embed",))


_DECODERS: dict[str, Callable[[Settings], ModelConfig]] = {
    "LlamaForCausalLM": llama.read_published,
    "Qwen2ForCausalLM": qwen2.read,
    "Qwen3ForCausalLM": qwen3.read,
    "Qwen3MoeForCausalLM": qwen3_moe.read,
    "MistralForCausalLM": mistral.read,
    "MinistralForCausalLM": mistral.read,
    "Gemma3ForCausalLM": gemma3.read,
    "Gemma3ForConditionalGeneration": gemma3.read,
    "GptOssForCausalLM": gpt_oss.read,
    "Qwen3NextForCausalLM": qwen3_next.read,
    "Qwen3_5ForCausalLM": functools.partial(qwen3_5.read, experts=False, images=False),
    "Qwen3_5MoeForCausalLM": functools.partial(qwen3_5.read, experts=True, images=False),
    "Qwen3_5ForConditionalGeneration": functools.partial(qwen3_5.read, experts=False, images=True),
    "Qwen3_5MoeForConditionalGeneration": functools.partial(qwen3_5.read, experts=True, images=True),
    "Idefics3ForConditionalGeneration": smolvlm.read,
    "SmolVLMForConditionalGeneration": smolvlm.read,
}
FAMILIES = {
    **{name: _decoder(read) for name, read in _DECODERS.items()},
    **{name.partition("For")[0] + "Model": _headless(name) for name in _DECODERS},
    "BertModel": _encoder("bert"),
    "RobertaModel": _encoder("roberta"),
    "XLMRobertaModel": _encoder("xlm-roberta"),
    "T5ForConditionalGeneration": Family(t5.read, T5, t5.stored_name, ("generate", "score")),
}
# transformers acts on these keys in any family, and none here can honour them.
_REFUSED_KEYS = {
    "per_layer_config": "layers that differ in their settings",
    "attention_chunk_size": "chunked attention",
    "kv_sharing_modes": "layers that share a KV cache",
    "configuration_files": "a config file for each version of transformers",
}

# The function that each of a user's own families was registered with, by its module and name.
_REGISTERED: dict[str, str] = {}


def register_model(
    architecture: str, read: Callable[[Settings], ModelConfig], build: type[Decoder] = Decoder, *, replace: bool = False
) -> None:
    """Adds a family of text decoders to this process, for `LLM`, `load_model` and `convert`.

    Args:
        architecture: The name under `architectures` in its config.json.
        read: Turns that file into a `ModelConfig`, or into a frozen subclass with more fields.
        build: A subclass of `Decoder`, if the family needs its own `block` or `logits`.
        replace: Takes over a name that is in use. A notebook's cell that is run again does not need it.
    """
    if not isinstance(architecture, str) or not architecture:
        raise InvalidArgumentError(f"architecture must be a name such as 'LlamaForCausalLM', but is {architecture!r}")
    if not callable(read) or isinstance(read, type):
        raise InvalidArgumentError(f"read must be a function from Settings to a ModelConfig, but is {read!r:.80}")
    if not isinstance(build, type) or not issubclass(build, Decoder):
        raise InvalidArgumentError(f"build must be Decoder or a subclass of it, but is {build!r:.80}")
    origin = qualified_name(read)
    if architecture in FAMILIES and _REGISTERED.get(architecture) != origin and not replace:
        raise InvalidArgumentError(f"{architecture} is registered already; give replace=True to take it over")

    def checked(settings: Settings) -> ModelConfig:
        if not isinstance(config := read(settings), ModelConfig):
            raise InvalidArgumentError(f"read must give a ModelConfig for {architecture}, but gave {config!r:.80}")
        return read_direction(config, settings)

    FAMILIES[architecture], _REGISTERED[architecture] = Family(checked, build, build.stored_name), origin


def model_config(settings: Settings) -> ModelConfig | T5Config | BertConfig:
    return family_of(settings).read(settings)


def family_of(settings: Settings) -> Family:
    """Raises `CheckpointError` for a config that no family can honour."""
    name = find_architecture(settings, FAMILIES, _REGISTERED)
    family, quantization = FAMILIES[name], settings.quantization
    if quantization and not (quantization == "mxfp4" and name in ("GptOssForCausalLM", "GptOssModel")):
        raise CheckpointError(
            f"the checkpoint is quantized with {quantization:.40}, but only gpt-oss in mxfp4 is supported; "
            "use the model's 16-bit or 32-bit release"
        )
    # A user's own `read` may honour any key.
    if name not in _REGISTERED:
        for section in (settings, settings.text_model, settings.section("vision_config")):
            for key, meaning in _REFUSED_KEYS.items():
                section.require(key, not section.get(key), f"absent, since mirjax does not support {meaning}")
        wanted = family.build is T5
        agrees = settings.flag("is_encoder_decoder", wanted) == wanted
        settings.require("is_encoder_decoder", agrees, f"{str(wanted).lower()} in {name}")
    return family
