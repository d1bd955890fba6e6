"""Reads the `quantization_config` of a published checkpoint: which of its matrices are quantised, and how."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from mirjax.models.model import Model
from mirjax.models.settings import Settings
from mirjax.models.weight import Scheme, weights_of
from mirjax.types.errors import CheckpointError
from mirjax.types.values import is_integer
from mirjax_kernels.quantized.weight import Format

_COMPRESSED_FORMATS = "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"
_COMPRESSED_CODES: dict[tuple[str, int], Format] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8"}
_COMPRESSED_EXTRAS = {"transform_config": "transforms, such as rotations", "moe_sparsity_config": "expert sparsity"}
# The prefixes that releases of transformers give the text model of a multimodal one.
_NESTINGS = "model.language_model.", "language_model.model.", "model.text_model."


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    """A checked `quantization_config`.

    Attributes:
        schemes: All that its matrices may have.
        scheme_of: The scheme of a linear module, given the names that it may be known by. None means floats.
    """

    schemes: tuple[Scheme, ...]
    scheme_of: Callable[[Sequence[str]], Scheme | None]


def read_quantization(settings: Settings) -> QuantizationConfig | None:
    """Raises `CheckpointError` for a scheme that is not supported. MXFP4 gives None, since its family declares it."""
    method = settings.quantization
    if method in (None, "mxfp4"):
        return None
    if method not in _READERS:
        refuse_quantization(method)
    return _READERS[method](settings.quantization_config)


def refuse_quantization(scheme: str | None) -> NoReturn:
    raise CheckpointError(
        f"the checkpoint is quantized with {scheme!s:.120}, which is not supported; use a release of the model in "
        "floats, in fp8, in 4-bit awq, or in compressed-tensors with FP8, int8 or int4 weights, or gpt-oss in mxfp4"
    )


def stored_schemes(settings: Settings, model: Model) -> Mapping[str, Scheme]:
    """The scheme of each of the model's tensors that is stored quantised. With no files at hand, the config decides."""
    if settings.schemes is not None:
        return settings.schemes
    if (config := read_quantization(settings)) is None:
        return {}
    names = (name for weight in weights_of(model) if weight.layout.channels for name in weight.layout.tensors())
    schemes = {name: config.scheme_of(list(_module_names(name, model, settings))) for name in names}
    return {name: scheme for name, scheme in schemes.items() if scheme is not None}


def _module_names(tensor: str, model: Model, settings: Settings) -> Iterator[str]:
    for name in dict.fromkeys((model.public_name(tensor), model.module_name(tensor))):
        yield name.removesuffix(".weight")
    if settings.text_model is not settings:
        module = tensor.removesuffix(".weight")
        if module.startswith("model."):
            yield from (prefix + module.removeprefix("model.") for prefix in _NESTINGS)
        else:
            yield f"language_model.{module}"


def _read_fp8(config: Settings) -> QuantizationConfig:
    _require_one_of(config, "fmt", "e4m3")
    _require_one_of(config, "scale_fmt", "float", "ue8m0")
    _require_one_of(config, "expert_dtype", "fp8")
    # Only the files tell scales by tensor from scales by channel. The two are held alike.
    schemes = Scheme("fp8", None, None), Scheme("fp8", 1, None)
    if config.get("weight_block_size") is not None:
        return _for_all_modules(config, Scheme("fp8", *_block(config, "weight_block_size")), *schemes)
    return _for_all_modules(config, *schemes, Scheme("fp8", 128, 128))  # transformers' default block.


def _read_awq(config: Settings) -> QuantizationConfig:
    _require_one_of(config, "bits", 4)
    _require_one_of(config, "version", "gemm")
    _require_one_of(config, "format", "gemm")
    _require_one_of(config, "desc_act", False)
    if config.get("backend") == "llm-awq":
        refuse_quantization("awq with backend llm-awq")
    group = None if config.get("group_size") == -1 else config.integer("group_size", 128)
    return _for_all_modules(config, Scheme("int4", 1, group, config.flag("zero_point", True)))


def _for_all_modules(config: Settings, *schemes: Scheme) -> QuantizationConfig:
    """Gives the first scheme to every module but the LM head, and those in or under a module that the config lists."""
    listed = "lm_head", *_names(config, "modules_to_not_convert"), *_names(config, "ignored_layers")
    skipped = re.compile("|".join(re.escape(f".{name.strip('.')}.").replace(r"\*", ".*") for name in listed))

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return None if any(skipped.search(f".{name}.") for name in names) else schemes[0]

    return QuantizationConfig(schemes, scheme_of)


def _read_compressed_tensors(config: Settings) -> QuantizationConfig:
    for key, meaning in _COMPRESSED_EXTRAS.items():
        if config.get(key):
            refuse_quantization(f"compressed-tensors with {meaning} ({key})")
    if (sparsity := config.section("sparsity_config").get("format", "dense")) != "dense":
        refuse_quantization(f"compressed-tensors with sparsity ({sparsity})")
    groups, by_target = config.section("config_groups"), dict[str, Scheme | None]()
    for group in map(groups.section, groups.values):
        scheme = None
        if group.section("weights").values:  # Other groups only round activations.
            if (stored := group.get("format", config.get("format"))) not in (*_COMPRESSED_FORMATS, "mixed-precision"):
                refuse_quantization(f"compressed-tensors in the format {stored}")
            scheme = _compressed_scheme(group.section("weights"))
        by_target |= dict.fromkeys(_names(group, "targets"), scheme)
    # As in the library, a module's own name comes before a pattern, and a pattern before its class.
    ranked = sorted(by_target, key=lambda target: (target == "Linear", target.startswith("re:"), target))
    targets = [(_matcher([target]), by_target[target]) for target in ranked]
    is_ignored = _matcher(_names(config, "ignore"))

    def scheme_of(names: Sequence[str]) -> Scheme | None:
        return None if is_ignored(names) else next((scheme for matches, scheme in targets if matches(names)), None)

    return QuantizationConfig(tuple(dict.fromkeys(filter(None, by_target.values()))), scheme_of)


def _compressed_scheme(weights: Settings) -> Scheme:
    kind, bits = str(weights.get("type", "int")).lower(), weights.integer("num_bits", 8)
    if (kind, bits) not in _COMPRESSED_CODES:
        refuse_quantization(f"compressed-tensors in {bits}-bit {kind}")
    if (order := weights.get("actorder", False)) not in (False, "weight", "static"):
        refuse_quantization(f"compressed-tensors with activation order by g_idx (actorder {order})")
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    block: tuple[int | None, int | None]
    match str(weights.get("strategy", implied)).lower():
        case "tensor":
            block = None, None
        case "channel":
            block = 1, None
        case "group":
            block = 1, weights.integer("group_size")
        case "block":
            block = _block(weights, "block_structure")
        case strategy:
            refuse_quantization(f"compressed-tensors with the strategy {strategy}")
    return Scheme(_COMPRESSED_CODES[kind, bits], block[0], block[1], has_zeros=not weights.flag("symmetric", True))


def _matcher(targets: Sequence[str]) -> Callable[[Sequence[str]], bool]:
    """Whether a linear module with one of some names is among compressed-tensors' names, `re:` patterns and classes."""
    exact = set(targets)
    try:
        patterns = [re.compile(target.removeprefix("re:")) for target in targets if target.startswith("re:")]
    except re.error as error:
        raise CheckpointError(
            f"in config.json, quantization_config has the bad pattern {error.pattern!r:.80} ({error}); repair it"
        ) from error

    def matches(names: Sequence[str]) -> bool:
        named = not exact.isdisjoint((*names, "Linear"))
        return named or any(pattern.match(name) for pattern in patterns for name in names)

    return matches


def _require_one_of(config: Settings, key: str, *supported: Any) -> None:
    value = config.get(key, supported[0])
    if (value.lower() if isinstance(value, str) else value) not in supported:
        refuse_quantization(f"{config.get('quant_method')} with {key} {value}")


def _names(config: Settings, key: str) -> list[str]:
    names = config.get(key, [])
    config.require(key, isinstance(names, list) and all(isinstance(name, str) for name in names), "a list of names")
    return names


def _block(config: Settings, key: str) -> tuple[int, int]:
    sides = config.get(key)
    if isinstance(sides, str) and re.fullmatch(r"\d+x\d+", sides):
        sides = [int(side) for side in sides.split("x")]
    valid = isinstance(sides, list) and len(sides) == 2 and all(is_integer(side) and side > 0 for side in sides)
    config.require(key, valid, "two positive integers")
    return sides[0], sides[1]


_READERS = {"fp8": _read_fp8, "awq": _read_awq, "compressed-tensors": _read_compressed_tensors}
