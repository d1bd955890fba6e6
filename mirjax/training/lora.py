"""`LoRA`, which describes a new adapter, and `save_lora`, which writes a trained one as PEFT does."""

import collections
import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax import nnx

from mirjax.checkpoints.adapter import ADAPTER_WEIGHTS
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.folders import require_writable, whole_or_nothing
from mirjax.checkpoints.trained_lora import adapter_of
from mirjax.jax_scope import engine_scope
from mirjax.models import Decoder
from mirjax.models.layers.experts import Mixture
from mirjax.models.layers.lora import ModuleLora, lora_pairs
from mirjax.models.lora_sites import LoraSite, lora_targets
from mirjax.output_guard import local_path
from mirjax.types.checks import Integer, Number, require, suggestion
from mirjax.types.errors import InvalidArgumentError

ALL_LINEAR = "all-linear"


class Origin(NamedTuple):
    """The checkpoint that a model's weights came from, if any.

    `nested` says that transformers has the text model beside a tower, which mirjax does not load.
    """

    name: str | None
    revision: str | None
    nested: bool


@dataclasses.dataclass(frozen=True)
class LoRA:
    """A new adapter for `load_model`. As in PEFT, A starts at random and B at zero, so it changes nothing at first.

    Attributes:
        alpha: The adapter's output is scaled by `alpha / rank`. By default it is the rank.
        targets: PEFT's `target_modules`: a list of the ends of module names, such as `["q_proj", "v_proj"]`, a regular
            expression for whole names, or `all-linear` for every projection in the blocks except routers.
        seed: Seeds A.
    """

    rank: int = 8
    alpha: float | None = None
    targets: str | Sequence[str] = ALL_LINEAR
    seed: int = 0

    def __post_init__(self) -> None:
        targets = self.targets
        if not isinstance(targets, str):
            listed = isinstance(targets, Sequence | set | frozenset) and all(isinstance(end, str) for end in targets)
            require("targets", targets, listed and len(targets) > 0, "a list of module names, or a string")
            targets = tuple(sorted(targets))
        values = {
            "rank": Integer(1)("rank", self.rank),
            "alpha": Number(0, above=True)("alpha", self.rank if self.alpha is None else self.alpha),
            "targets": targets,
            "seed": Integer(0)("seed", self.seed),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    def initial(self, model: Decoder) -> dict[str, ModuleLora]:
        """The first values for each module that it targets. They do not depend on how the layers are stacked."""
        targets, generator, modules = lora_targets(model), np.random.default_rng(self.seed), {}
        for module in sorted(self._chosen(model, {module: site for module, (site, _) in targets.items()})):
            site, outputs = targets[module]
            a_shape, b_shape = site.shapes(outputs, self.rank)
            a = generator.uniform(-1, 1, a_shape).astype(np.float32) / np.float32(math.sqrt(a_shape[-1]))
            modules[module] = ModuleLora(a, np.zeros(b_shape, np.float32), np.float32((self.alpha or 0) / self.rank))
        return modules

    def _chosen(self, model: Decoder, sites: Mapping[str, LoraSite]) -> set[str]:
        names = {module: _peft_names(model, module, site) for module, site in sites.items()}
        if self.targets == ALL_LINEAR:
            # Experts count only where the checkpoint has a linear layer for each.
            linear = {module for module, site in sites.items() if site.experts is None or names[module][1:]}
            return linear - _routers(model)
        short = sorted({name.rpartition(".")[2] for known in names.values() for name in known})
        if isinstance(self.targets, str):
            patterns = {self.targets: _compiled(self.targets)}
        else:
            patterns = {end: re.compile(rf"(.*\.)?{re.escape(end)}") for end in self.targets}
        chosen: set[str] = set()
        for target, pattern in patterns.items():
            if not (found := {module for module, known in names.items() if any(map(pattern.fullmatch, known))}):
                fix = f"give a list, as [{target!r}]" if target in short else suggestion(target, short)
                raise InvalidArgumentError(f"the target {target!r} matches no projection in the model's blocks; {fix}")
            chosen |= found
        return chosen


@engine_scope()
def lora_tensors(model: Decoder) -> dict[str, np.ndarray]:
    """A copy of the model's adapter, under the names and in the layout of PEFT's file. The scale is not in it."""
    tensors, modules = {}, _require_adapter(model)
    for module, (a, b, _) in modules.items():
        name = _peft_name(model, module)
        if a.ndim == 3:
            # PEFT wraps the experts' module once for each of its parameters, with `down_proj` outermost.
            name, _, parameter = name.rpartition(".")
            inner = parameter != "down_proj" and f"{module.rpartition('.')[0]}.down_proj" in modules
            name += ".base_layer" if inner else ""
            a, b = a.reshape(-1, a.shape[2]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors[f"base_model.model.{name}.lora_A.weight"] = np.array(a, order="C")
        tensors[f"base_model.model.{name}.lora_B.weight"] = np.array(b, order="C")
    return tensors


@engine_scope()
def save_lora(model: Decoder, folder: str | os.PathLike[str]) -> Path:
    """Writes the model's adapter to a new or empty folder, for peft, `add_lora` and `load_model(lora=...)` to read.

    The write is atomic. If the adapter is sharded across processes, every process calls this, and the first writes.
    """
    path = local_path("folder", folder).resolve()
    tensors, config = lora_tensors(model), _peft_config(model)
    values = (value for pair in lora_pairs(model) for value in pair.values if isinstance(value, jax.Array))
    if jax.process_index() == 0 or all(value.is_fully_addressable for value in values):
        require_writable(folder)
        with whole_or_nothing(path) as scratch:
            (scratch / ADAPTER_WEIGHTS).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
            (scratch / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return path


def _peft_config(model: Decoder) -> dict[str, Any]:
    """It lists whole names, since the end of one could also match a vision tower's modules or the experts."""
    routers, modules, parameters, settings = _routers(model), list[str](), list[str](), {}
    for module, (a, _, scale) in _require_adapter(model).items():
        name = _peft_name(model, module) + (".weight" if module in routers else "")
        (parameters if a.ndim == 3 or module in routers else modules).append(name)
        settings[name] = a.shape[-2], _alpha(scale, a.shape[-2])
    ((rank, alpha), _), *_ = collections.Counter(settings.values()).most_common()
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model.origin.name,
        "revision": model.origin.revision,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(name): own for name, (own, _) in settings.items() if own != rank},
        "alpha_pattern": {re.escape(name): own for name, (_, own) in settings.items() if own != alpha},
        "fan_in_fan_out": any(site.layout.input_major for site, _ in lora_targets(model).values() if not site.experts),
        "target_modules": sorted(modules),
        "target_parameters": sorted(parameters) or None,
    }


def _alpha(scale: Any, rank: int) -> float:
    """The alpha that gives exactly this scale, as an integer if one does."""
    alpha = float(scale) * rank
    return round(alpha) if np.float32(round(alpha) / rank) == scale else alpha


def _require_adapter(model: Decoder) -> dict[str, ModuleLora]:
    if not isinstance(model, Decoder) or not (modules := adapter_of(model)):
        raise InvalidArgumentError("this is no model with an adapter; give one from load_model(id, lora=...)")
    return modules


def _peft_name(model: Decoder, module: str) -> str:
    name = model.module_name(f"{module}.weight").removesuffix(".weight")
    return name.replace("model.", "model.language_model.", 1) if model.origin.nested else name


def _peft_names(model: Decoder, module: str, site: LoraSite) -> list[str]:
    """Routed experts also go by the names that one expert's modules have in the checkpoint, if it has such."""
    name, parts = _peft_name(model, module), (model.public_name(part) for part, _ in site.layout.parts if site.experts)
    ends = (part.removesuffix(".weight").rpartition(".")[2] for part in parts if part.endswith(".weight"))
    return [name, *(f"{name.rpartition('.')[0]}.0.{end}" for end in ends)]


def _routers(model: Decoder) -> set[str]:
    mixtures = (module for _, module in nnx.iter_modules(model) if isinstance(module, Mixture))
    sites = (site for mixture in mixtures for site in mixture.router.lora_sites)
    return {name for site in sites for part, _ in site.parts for name in site.modules(part)}


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InvalidArgumentError(f"targets is no regular expression ({error}); repair it, or give a list") from error
