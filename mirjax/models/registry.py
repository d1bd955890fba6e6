"""The model families, by the architecture that `config.json` names."""

from collections.abc import Callable

from mirjax.errors import CheckpointError
from mirjax.models import gemma3, gpt_oss, llama, mistral, qwen2, qwen3, qwen3_moe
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
}


def model_config(settings: Settings) -> ModelConfig:
    family = str(settings.get("model_type", "Unnamed")).removesuffix("_text").title().replace("_", "")
    names = settings.get("architectures") or [f"{family}ForCausalLM"]
    settings.require("architectures", isinstance(names, list) and isinstance(names[0], str), "a list of names")
    if names[0] not in FAMILIES:
        raise CheckpointError(f"architecture {names[0]} is not supported; the supported ones are {', '.join(FAMILIES)}")
    if settings.quantization and (names[0], settings.quantization) != ("GptOssForCausalLM", "mxfp4"):
        raise CheckpointError(
            f"the checkpoint is quantized with {settings.quantization:.40}, but only gpt-oss in mxfp4 is supported; "
            "use the model's 16-bit or 32-bit release"
        )
    return FAMILIES[names[0]](settings)
