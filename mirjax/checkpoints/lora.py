"""Reads a LoRA adapter that stays apart from its base model: from PEFT's files, a dict of arrays or a model."""

import collections
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from mirjax.checkpoints.adapter import Adapter
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.checkpoints.catalogue import FUSED
from mirjax.checkpoints.classifier import classifier_of
from mirjax.checkpoints.names import classifier_names, is_unloaded, model_name, unwrapped
from mirjax.checkpoints.placing import on_host
from mirjax.checkpoints.source import Source
from mirjax.checkpoints.trained_lora import adapter_of
from mirjax.models import Model
from mirjax.models.classifier import Classifier
from mirjax.models.layers.lora import ModuleLora
from mirjax.models.lora_sites import lora_targets
from mirjax.types.checks import suggestion
from mirjax.types.errors import CheckpointError, InvalidArgumentError
from mirjax.types.values import as_array, is_tensor

LoraSource = str | os.PathLike[str] | Mapping[str, Any] | Model
_MERGE = "merge it instead, with LLM(ADAPTER), update_weights(ADAPTER) or convert"
_KEY = re.compile(r"(?P<module>.+)\.lora_(?P<role>[AB])(\.default)?(\.weight)?")
_OF_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>\d+)\.(?P<part>\w+)")


class AdapterParts(NamedTuple):
    """The adapter of each module, by the model's name for it, and any classifier head that was trained with them."""

    modules: dict[str, ModuleLora]
    classifier: Classifier | None


def read_lora(source: LoraSource, model: Model, alpha: float | None = None) -> dict[str, ModuleLora]:
    """The modules of an adapter for a trainer's model, which has no place for a classifier head."""
    modules, classifier = read_adapter(source, model, alpha)
    if classifier is not None:
        raise CheckpointError(
            f"the adapter has {classifier.spec.output} in its modules_to_save, but load_model gives no classifier "
            "head; run it with LLM(ADAPTER) or add_lora, and then classify"
        )
    return modules


def read_adapter(source: LoraSource, model: Model, alpha: float | None = None) -> AdapterParts:
    """Reads an adapter, and raises unless all of it fits the model. `alpha` is for a dict, which has no config."""
    head: dict[str, np.ndarray] = {}
    if isinstance(source, Mapping):
        name, (modules, head) = "the dict", _from_arrays(source, model, alpha)
    elif alpha is not None:
        raise InvalidArgumentError("alpha is only for a dict, as a folder or a model has its own; leave it out")
    elif isinstance(source, Model):
        name, modules = "the given model", adapter_of(source)
    elif isinstance(source, str | os.PathLike):
        name, (modules, head) = f"the adapter {source}", _from_files(Source.locate(source), model)
    else:
        raise InvalidArgumentError(
            "an adapter must be a PEFT folder, a hub id, a dict of arrays or a model from load_model(lora=...), "
            f"but is of type {type(source).__name__}"
        )
    if not modules:
        raise InvalidArgumentError(f"{name} has no LoRA tensor for this model; a model needs load_model(lora=...)")
    targets = lora_targets(model)
    modules = _with_experts_stacked(name, modules, targets)
    for module, lora in modules.items():
        _require_fit(name, model, module, lora, targets)
    return AdapterParts(modules, classifier_of(model, head, name) if head else None)


def _from_files(source: Source, model: Model) -> tuple[dict[str, ModuleLora], dict[str, np.ndarray]]:
    if not source.has(ADAPTER_CONFIG):
        raise CheckpointError(f"{source.name} has no {ADAPTER_CONFIG}; give a folder that peft or save_lora wrote")
    adapter = Adapter(source, model.stored_name)
    head = classifier_names(model) if adapter.may_classify else {}
    beyond_lora = {
        "use_dora": [delta.magnitude for delta in adapter.deltas.values() if delta.magnitude],
        "lora_bias": [entry for entry, _ in adapter.biases.values()],
        "trainable_token_indices": [entry for entry, _ in adapter.rows.values()],
        "modules_to_save": [entry for name, entry in adapter.copies.items() if name not in head],
        "bias, or with the embedding or the head among its targets": list(adapter.originals.values()),
    }
    for option, entries in beyond_lora.items():
        if entries:
            raise CheckpointError(
                f"{adapter.name} was trained with {option}, which cannot stay apart from the base model "
                f"({entries[0].name}); {_MERGE}"
            )
    adapter.file.download()
    source.advance_ref()
    modules = {}
    for name, delta in adapter.deltas.items():
        if is_unloaded(name) and not model.abilities.images:
            continue  # It is for a tower that this model does not run.
        b, a = (factor.astype(np.float32) for factor in adapter.factors(delta))
        kept = slice(None) if delta.experts else 0
        modules[name.removesuffix(".weight")] = ModuleLora(a[kept], b[kept], np.float32(delta.scale))
    return modules, {head[name]: adapter.read(entry) for name, entry in adapter.copies.items()}


def _from_arrays(
    arrays: Mapping[str, Any], model: Model, alpha: float | None
) -> tuple[dict[str, ModuleLora], dict[str, np.ndarray]]:
    pairs: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    head = {}
    for key, array in arrays.items():
        if isinstance(key, str) and unwrapped(key) in model.classifier_spec.names:
            head[unwrapped(key)] = _as_floats(key, array)
            continue
        match = _KEY.fullmatch(unwrapped(key)) if isinstance(key, str) else None
        if match is None:
            raise InvalidArgumentError(
                f"an adapter's dict has names that end in .lora_A.weight or .lora_B.weight, but one is {key!r:.120}"
            )
        module = model_name(f"{match['module']}.weight", model.stored_name).removesuffix(".weight")
        if match["role"] in pairs[module]:
            raise InvalidArgumentError(f"the dict has lora_{match['role']} of {module} under two names; give one")
        pairs[module][match["role"]] = _as_floats(key, array)
    modules, targets = {}, lora_targets(model)
    for given, pair in pairs.items():
        if len(pair) < 2:
            raise InvalidArgumentError(f"the dict has only lora_{min(pair)} for {given}; give lora_A and lora_B")
        module, a, b = _unflattened(given, pair["A"], pair["B"], targets)
        if module in modules:
            raise InvalidArgumentError(f"the dict has the adapter of {module} under two names; give one")
        modules[module] = ModuleLora(a, b, np.float32(1 if alpha is None else alpha / _rank(a)))
    ranks = {module: _rank(lora.a) for module, lora in modules.items()}
    fused = {rank for module, rank in ranks.items() if module.endswith(".experts.gate_up_proj")}
    if alpha is not None and fused & {2 * rank for rank in ranks.values()}:
        raise InvalidArgumentError(
            "the experts' gate_up_proj has twice the rank of another module, where PEFT may or may not have doubled "
            "alpha too; give the adapter's folder, or multiply each lora_B by its scale and leave out alpha"
        )
    return modules, head


def _unflattened(
    module: str, a: np.ndarray, b: np.ndarray, targets: Mapping[str, Any]
) -> tuple[str, np.ndarray, np.ndarray]:
    """PEFT joins all the experts' factors in two matrices, and does not name their parameter. The shapes tell it."""
    experts = module.removesuffix(".base_layer")
    for parameter in (f"{experts}.gate_up_proj", f"{experts}.down_proj"):
        if experts.endswith(".experts") and parameter in targets:
            site, outputs = targets[parameter]
            count = site.experts.count
            a_shape, (_, width, rank) = site.shapes(outputs, len(a) // count)
            if (a.shape, b.shape) == ((count * rank, a_shape[-1]), (width, count * rank)):
                return parameter, a.reshape(a_shape), b.reshape(width, rank, count).transpose(2, 0, 1)
    if experts.endswith(".experts"):
        raise CheckpointError(
            f"the dict has an A of {a.shape} and a B of {b.shape} for {module}, which fit no parameter of the experts; "
            "check that it is for this base model"
        )
    return module, a, b


def _as_floats(key: str, array: Any) -> np.ndarray:
    if isinstance(array, jax.Array):
        array = on_host(key, array)
    elif is_tensor(array):
        array = as_array(array)
    if not isinstance(array, np.ndarray) or array.ndim < 2 or not array.size or array.dtype.kind not in "fV":
        raise InvalidArgumentError(f"{key} must be a matrix of floats from NumPy, JAX or torch, not {array!r:.80}")
    return array.astype(np.float32)


def _with_experts_stacked(
    name: str, modules: Mapping[str, ModuleLora], targets: Mapping[str, Any]
) -> dict[str, ModuleLora]:
    """Older adapters have a module for each expert. Stacked, an expert's gate and up each get half of the rank."""
    stacked: dict[str, ModuleLora] = {}
    single: dict[str, list[tuple[int, int, ModuleLora]]] = collections.defaultdict(list)
    fused_into = {part: (whole, index) for whole, parts in FUSED.items() for index, part in enumerate(parts)}
    for module, lora in modules.items():
        match = _OF_ONE_EXPERT.fullmatch(module)
        whole, index = fused_into.get(match["part"] if match else "", ("", 0))
        if match and f"{match['experts']}.{whole}" in targets.keys() - modules.keys():
            single[f"{match['experts']}.{whole}"].append((int(match["number"]), index, lora))
        else:
            stacked[module] = lora
    for module, parts in single.items():
        site, outputs = targets[module]
        rank = max(_rank(lora.a) for _, _, lora in parts)
        a, b = (np.zeros(shape, np.float32) for shape in site.shapes(outputs, rank * site.fused))
        rows = b.shape[1] // site.fused
        for expert, index, lora in parts:
            ranks = slice(index * rank, index * rank + len(lora.a))
            if expert >= len(a) or (lora.a.shape[1:], lora.b.shape) != (a.shape[2:], (rows, len(lora.a))):
                raise CheckpointError(f"expert {expert} in {name} does not fit {module}; check its base model")
            a[expert, ranks], b[expert, index * rows : (index + 1) * rows, ranks] = lora.a, lora.b * lora.scale
        stacked[module] = ModuleLora(a, b, np.float32(1))
    return stacked


def _require_fit(name: str, model: Model, module: str, lora: ModuleLora, targets: Mapping[str, Any]) -> None:
    public = model.public_name(module)
    if module not in targets:
        if ".layers." not in module or is_unloaded(module):
            raise CheckpointError(f"{name} changes {public}, which is outside the decoder's blocks; {_MERGE}")
        nearest = suggestion(public, [model.public_name(known) for known in targets])
        fix = nearest if nearest.endswith("?") else "check that it is for this base model"
        raise CheckpointError(f"{name} changes {public}, which this model does not have; {fix}")
    site, outputs = targets[module]
    if (lora.a.shape, lora.b.shape) != (wanted := site.shapes(outputs, _rank(lora.a))):
        raise CheckpointError(
            f"{name} has an A of {lora.a.shape} and a B of {lora.b.shape} for {public}, but this model needs "
            f"{wanted[0]} and {wanted[1]}; check that it is for this base model"
        )
    if not all(np.isfinite(values).all() for values in lora):
        raise CheckpointError(f"{name} has NaN or infinity for {public}; check whether its training diverged")


def _rank(a: np.ndarray) -> int:
    return a.shape[-2]
