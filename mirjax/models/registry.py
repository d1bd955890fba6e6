"""The table of model families, by their architecture names in transformers, and `register_model`, which adds to it."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from mirjax.fingerprint import qualified_name
from mirjax.models.architectures import family_name, find_architecture
from mirjax.models.config import ModelConfig
from mirjax.models.families import (
    bert,
    deepseek,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neox,
    gpt_oss,
    llama,
    ministral3,
    mistral,
    mixtral,
    mpnet,
    olmo,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    smollm3,
    smolvlm,
    t5,
)
from mirjax.models.layers.bidirectional import read_direction
from mirjax.models.layers.decoder import Decoder
from mirjax.models.model import Family, Model
from mirjax.models.schemes import read_quantization, refuse_quantization, stored_schemes
from mirjax.models.settings import Settings
from mirjax.models.weight import weights_of
from mirjax.types.errors import CheckpointError, InvalidArgumentError

logger = logging.getLogger("mirjax")

# Each has a dict `ARCHITECTURES`.
_DECODER_MODULES = (
    *(llama, smollm3, olmo, phi3, gpt2, gpt_neox, gpt_oss, deepseek, smolvlm),
    *(qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5),
    *(mistral, ministral3, mixtral),
    *(gemma2, gemma3, gemma4),
)
_OTHER_MODULES = (bert, mpnet, t5)


def _with_direction(family: Family) -> Family:
    """A decoder family that also honours `is_causal`."""

    def read(settings: Settings) -> ModelConfig:
        config = family.read(settings)
        return read_direction(config, settings, family.abilities(config))

    return family._replace(read=read)


def _headless(family: Family) -> Family:
    """A decoder family for checkpoints with no LM head, or with a task's head. It only embeds."""
    return family._replace(read=lambda settings: family.read(settings.replace(tie_word_embeddings=True)), headless=True)


_DECODERS = {
    name: _with_direction(family) for module in _DECODER_MODULES for name, family in module.ARCHITECTURES.items()
}
FAMILIES: dict[str, Family] = {
    **_DECODERS,
    **{family_name(name) + "Model": _headless(family) for name, family in _DECODERS.items()},
    **{name: family for module in _OTHER_MODULES for name, family in module.ARCHITECTURES.items()},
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
        build: A subclass of `Decoder`, if the family's layers are not Llama's.
        replace: Takes over a name that another of your families has, or a built-in one without a warning. A notebook's
            cell that is run again does not need it.
    """
    if not isinstance(architecture, str) or not architecture:
        raise InvalidArgumentError(f"architecture must be a name such as 'LlamaForCausalLM', but is {architecture!r}")
    if not callable(read) or isinstance(read, type):
        raise InvalidArgumentError(f"read must be a function from Settings to a ModelConfig, but is {read!r:.80}")
    if not isinstance(build, type) or not issubclass(build, Decoder):
        raise InvalidArgumentError(f"build must be Decoder or a subclass of it, but is {build!r:.80}")
    origin = qualified_name(read)
    if architecture in FAMILIES and _REGISTERED.get(architecture) != origin and not replace:
        if architecture in _REGISTERED:
            raise InvalidArgumentError(f"{architecture} is registered already; give replace=True to take it over")
        # It is no error, so that a script goes on working when its family is built in.
        logger.warning("your %s takes the place of the built-in one; give replace=True if you mean that", architecture)

    def checked(settings: Settings) -> ModelConfig:
        if not isinstance(config := read(settings), ModelConfig):
            raise InvalidArgumentError(f"read must give a ModelConfig for {architecture}, but gave {config!r:.80}")
        return config

    FAMILIES[architecture], _REGISTERED[architecture] = _with_direction(Family(checked, build)), origin


def model_config(settings: Settings) -> Any:
    """The hyperparameters in a `config.json`: a `ModelConfig`, or the config class of an encoder or of T5."""
    return family_of(settings).read(settings)


def empty_model(settings: Settings) -> Model:
    """The unsharded float32 model that a `config.json` describes, with shapes in place of weights."""
    family = family_of(settings)
    return family.build(family.read(settings), np.dtype(np.float32), scan_layers=True)


def may_scan(settings: Settings) -> bool:
    """False if layers that would share a scan are quantised differently. They stay packed only if they are unrolled."""
    if settings.quantization is None and not settings.schemes:
        return True
    schemes = stored_schemes(settings, scanned := empty_model(settings))
    for layout in (weight.layout for weight in weights_of(scanned)):
        if layout.stack and isinstance(layers := layout.stack[0], range):
            found = [schemes.get(name) for name in layout.tensors()]
            if found != found[: len(found) // len(layers)] * len(layers):
                return False
    return True


def family_of(settings: Settings) -> Family:
    """The family of a `config.json`. Raises `CheckpointError` if none can honour it."""
    name = find_architecture(settings, FAMILIES, _REGISTERED)
    family, quantization = FAMILIES[name], settings.quantization
    is_general = read_quantization(settings) is not None
    if is_general and family.quantization is not None:
        raise CheckpointError(
            f"the checkpoint is quantized with {quantization}, which is not supported in {name}; "
            f"use a release of the model in floats or in {family.quantization}"
        )
    if quantization not in (None, family.quantization) and not is_general:
        refuse_quantization(f"{quantization} in {name}")
    # A user's own `read` may honour any key.
    if name not in _REGISTERED:
        for section in (settings, settings.text_model, settings.section("vision_config")):
            for key, meaning in _REFUSED_KEYS.items():
                absent = not section.get(key) or (key in family.honours and section.path == settings.text_model.path)
                section.require(key, absent, f"absent, since mirjax does not support {meaning}")
        if settings.get("is_encoder_decoder") is not None:
            wanted = family.abilities(family.read(settings)).encoder_decoder
            agrees = settings.flag("is_encoder_decoder") == wanted
            settings.require("is_encoder_decoder", agrees, f"{str(wanted).lower()} in {name}")
    return family
