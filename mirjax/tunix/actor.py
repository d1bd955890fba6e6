"""Reads the arrays of tunix's actor, and what qwix has done to it."""

import functools
import re
from typing import Any

import jax
import qwix
from flax import nnx
from jaxtyping import Array

from mirjax.checkpoints.placing import on_auto_axes
from mirjax.types.errors import InvalidArgumentError

_BASE = nnx.All(nnx.Param, nnx.Not(nnx.LoRAParam))
# qwix replaces a quantised weight with an object whose `array` has the values and their scales.
_QUANTISED = ".array.qvalue"


def arrays_in(state: nnx.State, kind: Any) -> dict[str, Array]:
    """The variables of this kind by path, in device memory even if tunix has offloaded them."""
    variables = nnx.to_flat_state(nnx.filter_state(state, kind))
    return {".".join(map(str, path)): _on_device(variable.get_value()) for path, variable in variables}


def base_arrays(actor: nnx.Module) -> dict[str, Array]:
    """The weights without any adapter. Those that qwix has quantised, for QLoRA, are dequantised."""
    arrays = arrays_in(nnx.state(actor), _BASE)
    for path in [path.removesuffix(_QUANTISED) for path in arrays if path.endswith(_QUANTISED)]:
        arrays = {other: array for other, array in arrays.items() if not other.startswith(f"{path}.")}
        boxed: Any = functools.reduce(_child, path.split("."), actor)
        arrays[path] = qwix.dequantize(jax.tree.map(_on_device, boxed.value.array))
    return arrays


def lora_scales(actor: nnx.Module) -> dict[str, float]:
    """Alpha over the rank, by the path of each weight that has an adapter. Only qwix's rules know it."""
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(actor, nnx.LoRAParam))]
    provider = getattr(actor, "_qwix_provider", None)
    if paths and not isinstance(provider, qwix.LoraProvider):
        raise InvalidArgumentError(
            "the actor has LoRA weights but no qwix LoraProvider, so their scale is unknown; add them with "
            "qwix.apply_lora_to_model, from qwix 0.1.10 or later"
        )
    scales = {}
    for *module, name in paths:
        weight = str(name).removesuffix("_lora_a").removesuffix("_lora_b")
        rule = _rule_for(provider, "/".join(map(str, module)), "einsum" if weight == "w" else "dot_general")
        if rule.act_qtype is not None:
            raise InvalidArgumentError(
                f"the LoraRule has act_qtype={rule.act_qtype}, but the engine does not quantise activations, so it "
                "would sample from another policy; leave act_qtype out"
            )
        scales[".".join(map(str, [*module, weight]))] = rule.alpha / rule.rank
    return scales


def _rule_for(provider: Any, module_path: str, operation: str) -> Any:
    """As in qwix, the first rule that matches applies."""
    return next(
        rule
        for rule in provider._rules
        if re.fullmatch(rule.module_path, module_path) and (not rule.op_names or operation in rule.op_names)
    )


def _child(node: Any, key: str) -> Any:
    return node[int(key)] if key.isdigit() else getattr(node, key)


def _on_device(array: Array) -> Array:
    kind = jax.local_devices()[0].default_memory().kind
    if array.sharding.memory_kind != kind:
        array = jax.device_put(array, array.sharding.with_memory_kind(kind))
    return on_auto_axes(array)
