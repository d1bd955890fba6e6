"""A PEFT adapter's `adapter_config.json`. Each field of peft's `LoraConfig` is honoured, harmless or refused."""

import dataclasses
import logging
import math
import re
from collections.abc import Sequence
from typing import Any

from mirjax.models import Settings
from mirjax.types.errors import CheckpointError
from mirjax.types.values import as_float, is_integer

logger = logging.getLogger("mirjax")
ADAPTER_CONFIG = "adapter_config.json"
MERGE_WITH_PEFT = "merge it with peft's merge_and_unload(), and load what save_pretrained then writes"

HONOURED = frozenset(
    {
        *("peft_type", "base_model_name_or_path", "revision", "init_lora_weights"),
        *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "use_dora", "lora_bias"),
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters"),
        *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    }
)
HARMLESS = frozenset(
    {
        # These say how it was made.
        *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
        # The biases that were trained are in the file. peft ignores `fan_in_fan_out` for every layer but GPT-2's.
        *("bias", "fan_in_fan_out"),
        # These matter only with a value of `init_lora_weights`, or another field, that is checked itself.
        *("eva_config", "corda_config", "astra_config", "lora_ga_config", "loftq_config"),
        *("megatron_core", "qalora_group_size"),
        # Early releases of peft wrote these.
        *("enable_lora", "merge_weights"),
    }
)
# Each field maps to the advice in its error message.
REFUSED = {
    "alora_invocation_tokens": "it applies to only some tokens, so run it with peft",
    "arrow_config": "it routes each token, so run it with peft",
    "layer_replication": "it adds layers, so run it with peft",
    "kasa_config": MERGE_WITH_PEFT,
    "megatron_config": MERGE_WITH_PEFT,
    "monteclora_config": MERGE_WITH_PEFT,
    "use_bdlora": MERGE_WITH_PEFT,
    "use_qalora": MERGE_WITH_PEFT,
    "velora_config": MERGE_WITH_PEFT,
}
# The other ways to initialise, such as PiSSA, OLoRA and LoftQ, also change the base model's weights.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """Answers what peft would do with a module or a parameter, given its name in the model that was trained."""

    settings: Settings

    @staticmethod
    def read(values: dict[str, Any]) -> "LoraConfig":
        settings = Settings(values, file=ADAPTER_CONFIG)
        require_lora(settings)
        for name, fix in REFUSED.items():
            if settings.get(name):
                raise CheckpointError(
                    f"in {ADAPTER_CONFIG}, {name} is {values[name]!r:.80}, which is not supported; {fix}"
                )
        if str(init := settings.get("init_lora_weights", True)).lower() not in _PLAIN_INITS:
            raise CheckpointError(
                f"in {ADAPTER_CONFIG}, init_lora_weights is {init!r:.80}, so the adapter is for changed base weights; "
                + MERGE_WITH_PEFT
            )
        for name in sorted(values.keys() - HONOURED - HARMLESS - REFUSED.keys()):
            if values[name]:
                logger.warning("%s has %s, which is no field of peft's LoRA, so it is ignored", ADAPTER_CONFIG, name)
        return LoraConfig(settings)

    def rank(self, name: str) -> int:
        section, key = self._by_pattern("rank_pattern", name) or (self.settings, "r")
        return section.integer(key, 8)

    def scale(self, name: str) -> float:
        section, key = self._by_pattern("alpha_pattern", name) or (self.settings, "lora_alpha")
        alpha = as_float(section.get(key, 8))
        section.require(key, math.isfinite(alpha), "a number")
        return alpha / (math.sqrt(self.rank(name)) if self.settings.flag("use_rslora") else self.rank(name))

    def targets_module(self, module: str) -> bool:
        if self._selects("exclude_modules", module) or self.saves_module(module):
            return False
        targets = self.settings.get("target_modules")
        if targets is None:
            return not self.settings.get("target_parameters")  # peft then has a default for each architecture.
        if targets == "all-linear" or (module == "lm_head" and self.settings.flag("ensure_weight_tying")):
            return True
        if not self._selects("target_modules", module):
            return False
        return isinstance(targets, str) or module in targets or self._in_chosen_layer(module)

    def targets_parameter(self, parameter: str) -> bool:
        return self._selects("target_parameters", parameter)

    def saves_module(self, module: str) -> bool:
        """Whether the module, or one around it, was trained as a copy. A copy is no longer tied to anything."""
        return any(f"{saved}." in f"{module}." for saved in self._names("modules_to_save"))

    def trained_tokens(self, module: str) -> list[int]:
        """The rows of an embedding or a head that were trained. A tied head shares its embedding's."""
        tokens = self.settings.get("trainable_token_indices")
        if isinstance(tokens, dict):
            named = [rows for name, rows in tokens.items() if module.endswith(name)]
            tokens = next(iter(named or tokens.values()), None)
        valid = isinstance(tokens, list) and all(is_integer(token) and token >= 0 for token in tokens)
        self.settings.require("trainable_token_indices", valid, f"the token ids that were trained in {module}")
        return tokens

    def _by_pattern(self, field: str, name: str) -> tuple[Settings, str] | None:
        """The field's section, and the first of its keys that matches the end of the name."""
        section = self.settings.section(field)
        for key in section.values:
            if self._compiled(field, rf"(.*\.)?({key})").fullmatch(name):
                return section, key
        return None

    def _selects(self, field: str, name: str) -> bool:
        """Whether the field matches the name.

        A string is a regular expression for all of it, and a list has suffixes.
        """
        if isinstance(pattern := self.settings.get(field), str):
            return self._compiled(field, pattern).fullmatch(name) is not None
        return any(f".{name}".endswith(f".{end}") for end in self._names(field))

    def _in_chosen_layer(self, module: str) -> bool:
        layers = self.settings.get("layers_to_transform", [])
        if layers == []:
            return True
        for stack in self._names("layers_pattern") or [r"[^.]*"]:
            if match := self._compiled("layers_pattern", rf"(?:^|\.){stack}\.(?P<layer>\d+)\.").search(module):
                return int(match["layer"]) in (layers if isinstance(layers, list) else [layers])
        return False

    def _names(self, field: str) -> Sequence[str]:
        names = self.settings.get(field, [])
        names = [names] if isinstance(names, str) else names
        valid = isinstance(names, list) and all(isinstance(name, str) for name in names)
        self.settings.require(field, valid, "a list of names")
        return names

    def _compiled(self, field: str, pattern: str) -> re.Pattern[str]:
        try:
            return re.compile(pattern)
        except re.error as error:
            raise CheckpointError(
                f"in {ADAPTER_CONFIG}, {field} is no regular expression ({error}); repair it"
            ) from error


def require_lora(settings: Settings) -> None:
    kind = settings.get("peft_type")
    if kind is None:
        raise CheckpointError(f"{ADAPTER_CONFIG} has no peft_type, so peft did not write it; only peft's LoRA is read")
    if kind != "LORA":
        raise CheckpointError(
            f"in {ADAPTER_CONFIG}, peft_type is {kind!r:.80}, but only LORA is supported; "
            f"if it is of a kind that changes weights, {MERGE_WITH_PEFT}"
        )
