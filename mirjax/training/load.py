"""`load_model`: loads a checkpoint as a Flax module without an engine, for training."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jaxtyping import Array

from mirjax.checkpoints import Source, WeightSource, load_weights
from mirjax.checkpoints.catalogue import HEAD
from mirjax.checkpoints.load import build_for, is_headless, read_dtype, settings_for
from mirjax.checkpoints.lora import LoraSource, read_lora
from mirjax.checkpoints.placing import default_mesh
from mirjax.checkpoints.replacement import find_weights, open_for
from mirjax.config import EngineConfig, config_of
from mirjax.jax_scope import engine_scope
from mirjax.models import Decoder, Settings, family_of, weights_of
from mirjax.models.layers.lora import ModuleLora, attach_lora, lora_pairs
from mirjax.models.layers.rope import takes_short_rope
from mirjax.models.quantization import choose_storage, report_dequantized
from mirjax.models.schemes import stored_schemes
from mirjax.models.weight import Matmul, freeze
from mirjax.runtime import Placement
from mirjax.training.exact import ExactForward, plan_engine
from mirjax.training.exact_check import require_equal_bits
from mirjax.training.lora import LoRA, Origin
from mirjax.types.errors import CheckpointError, InvalidArgumentError

Shardings = Sharding | Callable[[jax.ShapeDtypeStruct], Sharding] | None


@engine_scope()
def load_model(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: Any = "float32",
    scan_layers: bool | None = None,
    weights: WeightSource | None = None,
    sharding: Shardings = None,
    lora: LoRA | str | os.PathLike[str] | Decoder | None = None,
    quantization: str | None = None,
    max_model_len: int | None = None,
    deterministic: bool = False,
    config: EngineConfig | Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Decoder:
    """Loads the Flax NNX module that the engine runs.

    `model(tokens)` gives differentiable logits, and `model.logprobs(tokens)` each token's log-probability.

    Args:
        model: A hub id or a folder, of any family of text decoder.
        scan_layers: Runs repeated layers with `lax.scan`, with their weights stacked on a first axis. It is on by
            default, except that a deterministic model follows its engine.
        weights: Replace the checkpoint's: a dict by checkpoint name, another model, a folder or a hub id. A lone LoRA
            adapter is merged into the checkpoint's weights.
        sharding: The sharding of every weight, or a function that gives it from a weight's shape and dtype. Each weight
            passes through the default device, and without this it stays there. An adapter is replicated.
        lora: A new adapter, or one to go on from: a PEFT folder, a hub id or another model. Its float32 weights are
            `nnx.LoRAParam`s, and the base is frozen.
        quantization: `int8` or `int4` quantises the base as the engine does. It is then frozen, as is that of a
            quantised checkpoint.
        max_model_len: That of the engine to agree with. It picks the factors of LongRoPE, and limits nothing.
        deterministic: Gives the very bits of a deterministic engine, with the usual gradient.
        config: That engine's settings, if they are not the defaults.
    """
    source = Source.find(model, revision)
    settings = _read_settings(source)
    if not (sharding is None or isinstance(sharding, Sharding) or callable(sharding)):
        raise InvalidArgumentError(f"sharding must be a Sharding or a function that gives one, but is {sharding!r:.80}")
    shared: dict[str, Any] = {"scan_layers": scan_layers, "max_model_len": max_model_len}
    EngineConfig(quantization=quantization, deterministic=deterministic, **shared)  # Checks them.
    if config is not None and not deterministic:
        raise InvalidArgumentError("config describes the engine that deterministic=True matches; give both, or neither")
    dtype, found = read_dtype(dtype), find_weights(source, weights)
    built, opened = build_for(settings, open_for(source, settings, found), dtype, scan_layers is not False)
    if is_headless(settings, opened):
        raise CheckpointError(f"{opened.name} lacks the tensor {HEAD}, so it gives no logits; use LLM to embed with it")

    everywhere, plan = _replicated(built, sharding), None
    devices = tuple(everywhere.mesh.devices.flat if isinstance(everywhere, NamedSharding) else everywhere.device_set)
    if deterministic:
        asked = _engine_config(config_of(config), dtype, quantization, shared)
        plan = plan_engine(settings_for(settings, opened), asked, devices)
        built, _ = build_for(settings, opened, dtype, bool(plan[0].config.scan_layers))
        max_model_len = plan[0].config.max_model_len
    assert isinstance(built, Decoder)
    built.short_rope = takes_short_rope(built.config, max_model_len or built.config.context)
    built.origin = _origin(found, settings, built)
    adapter = None if lora is None else _first_adapter(lora, built)
    schemes = stored_schemes(settings_for(settings, opened), built)
    if adapter or quantization or schemes:
        freeze(built)
        # An engine can then share the weights as they lie.
        choose_storage(built, Matmul.NATIVE if Placement(devices[:1]).native else Matmul.FLOAT, quantization, schemes)
        report_dequantized(built, schemes)

    def place(value: Array) -> Array:
        local = value.addressable_data(0)
        if sharding is None:
            return local
        target = sharding(jax.ShapeDtypeStruct(value.shape, value.dtype)) if callable(sharding) else sharding
        return jax.make_array_from_callback(value.shape, target, lambda index: local[index])

    load_weights(built, opened, default_mesh(), progress=progress, place=lambda value: jax.tree.map(place, value))
    if adapter:
        attach_lora(built, adapter)
        for pair in lora_pairs(built):
            nnx.update(pair, jax.tree.map(lambda values: _put(values, everywhere), nnx.state(pair)))
    if plan is not None:
        built.exact = ExactForward.of(built, *plan)
        if plan[1].platform != "cpu":
            require_equal_bits(built)
    return built


def _first_adapter(lora: LoRA | LoraSource, model: Decoder) -> dict[str, ModuleLora]:
    if isinstance(lora, Mapping):
        raise InvalidArgumentError(
            "lora is a dict, which does not say the adapter's alpha; give mirjax.LoRA(...), a PEFT folder or a model"
        )
    return lora.initial(model) if isinstance(lora, LoRA) else read_lora(lora, model)


def _read_settings(source: Source) -> Settings:
    family = family_of(settings := Settings(source.read_json("config.json", required=True)))
    if family.headless:
        raise CheckpointError(f"{source.name} is stored with no head, so it gives no logits; use LLM to embed with it")
    if not family.abilities(family.read(settings)).train:
        raise CheckpointError(
            f"load_model takes decoder-only models, but {source.name} is of the {family.build.__name__} family, "
            "whose encoder has no gradient here; use LLM to run it"
        )
    return settings


def _engine_config(
    config: EngineConfig, dtype: np.dtype, quantization: str | None, shared: Mapping[str, Any]
) -> EngineConfig:
    """Fills what the config leaves open from the arguments of `load_model`. Float32 weights may be only masters."""
    if config.activation_dtype != "auto":
        raise InvalidArgumentError("a trainer does not round its activations; leave activation_dtype out of the config")
    given = {name: value for name, value in shared.items() if value is not None}
    for name, value in given.items():
        if getattr(config, name) not in (None, value):
            raise InvalidArgumentError(f"{name} is {value}, but not in the config; leave one of them out")
    return config.replace(
        deterministic=True,
        dtype=dtype.name if config.dtype == "auto" and dtype != np.float32 else config.dtype,
        quantization=quantization or config.quantization,
        **given,
    )


def _replicated(model: nnx.Module, sharding: Shardings) -> Sharding:
    """The sharding that gives a whole copy to every device of the model."""
    if sharding is None:
        return jnp.zeros(()).sharding
    first = weights_of(model)[0]
    given = sharding(jax.ShapeDtypeStruct(first.shape, first.dtype)) if callable(sharding) else sharding
    return given.update(spec=PartitionSpec()) if isinstance(given, NamedSharding) else given


def _put(values: np.ndarray, sharding: Sharding) -> Array:
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def _origin(source: WeightSource, settings: Settings, model: Decoder) -> Origin:
    nested = bool(settings.get("vision_config")) and model.config.vision is None
    if not isinstance(source, Source):
        return Origin(None, None, nested)
    return Origin(source.name if source.commit else str(source.folder), source.commit, nested)
