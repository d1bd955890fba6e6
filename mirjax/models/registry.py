"""The model families, by the architecture that `config.json` names."""

import functools
from collections.abc import Callable

from mirjax.errors import CheckpointError
from mirjax.models import gemma3, gpt_oss, llama, mistral, qwen2, qwen3, qwen3_5, qwen3_moe, qwen3_next, smolvlm
from mirjax.models.settings import ModelConfig, Settings

FAMILIES: dict[str, Callable[[Settings], ModelConfig]] = {
    "LlamaForCausalLM": llama.read,
    "Qwen2ForCausalLM": qwen2.read,
    "Qwen3ForCausalLM": qwen3.read,
    "Qwen3MoeForCausalLM": qwen3_moe.read,
    "MistralForCausalLM": mistral.read,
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


def model_config(settings: Settings) -> ModelConfig:
    names = settings.get("architectures") or [_implied_architecture(settings)]
    settings.require("architectures", isinstance(names, list) and isinstance(names[0], str), "a list of names")
    if names[0] not in FAMILIES:
        raise CheckpointError(f"architecture {names[0]} is not supported; the supported ones are {', '.join(FAMILIES)}")
    if settings.quantization and (names[0], settings.quantization) != ("GptOssForCausalLM", "mxfp4"):
        raise CheckpointError(
            f"the checkpoint is quantized with {settings.quantization:.40}, but only gpt-oss in mxfp4 is supported; "
            "use the model's 16-bit or 32-bit release"
        )
    return FAMILIES[names[0]](settings)


def _implied_architecture(settings: Settings) -> str:
    family = str(settings.get("model_type", "Unnamed")).removesuffix("_text").title().replace("_", "")
    name = family + ("ForConditionalGeneration" if "text_config" in settings.values else "ForCausalLM")
    return next((known for known in FAMILIES if known.replace("_", "").lower() == name.lower()), name)
