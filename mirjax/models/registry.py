"""The model families, by the architecture that `config.json` names."""

from collections.abc import Callable

from mirjax.errors import CheckpointError
from mirjax.models import llama, qwen2, qwen3
from mirjax.models.settings import ModelConfig, Settings

FAMILIES: dict[str, Callable[[Settings], ModelConfig]] = {
    "LlamaForCausalLM": llama.read,
    "Qwen2ForCausalLM": qwen2.read,
    "Qwen3ForCausalLM": qwen3.read,
}


def model_config(settings: Settings) -> ModelConfig:
    names = settings.get("architectures") or [f"{str(settings.get('model_type', 'Unnamed')).title()}ForCausalLM"]
    settings.require("architectures", isinstance(names, list) and isinstance(names[0], str), "a list of names")
    if names[0] not in FAMILIES:
        raise CheckpointError(f"architecture {names[0]} is not supported; the supported ones are {', '.join(FAMILIES)}")
    if settings.get("quantization_config"):
        raise CheckpointError("the checkpoint is quantized, which is not supported; use its 16-bit or 32-bit release")
    return FAMILIES[names[0]](settings)
