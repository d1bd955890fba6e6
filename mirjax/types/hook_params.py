"""The checks of the sampling parameters that read or change activations. The engine checks them against the model.

Arrays are copied, so that later changes to the caller's cannot reach a request or the KV cache.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mirjax.types.checks import require
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.hooks import FrozenArray
from mirjax.types.values import as_array, as_tuple, integer_key, is_integer, plain

# A position, or a position and a head.
PatchKey = int | tuple[int, int]
OUTPUT_POSITIONS = "output"


def layers(name: str, value: Any) -> tuple[int, ...] | bool:
    if value is True:
        return True
    numbers = () if value is False else as_tuple(value)
    require(name, value, all(map(is_integer, numbers)), "True, or layers by number")
    return tuple(dict.fromkeys(map(int, numbers)))


def steering(name: str, value: Any) -> dict[int, tuple[float, ...]]:
    if not isinstance(value, Mapping) or not all(is_integer(integer_key(layer)) for layer in value):
        raise InvalidArgumentError(f"{name} must be a dict from layers to vectors, not {value!r:.80}")
    vectors = {}
    for layer, values in value.items():
        if (vector := _finite(values)) is None or vector.ndim != 1:
            raise InvalidArgumentError(
                f"steering needs a flat vector of finite numbers for layer {integer_key(layer)}, not {values!r:.80}"
            )
        vectors[int(integer_key(layer))] = tuple(vector.tolist())
    return vectors


def sites(name: str, value: Any) -> tuple[str, ...]:
    names = as_tuple(value)
    require(name, value, all(isinstance(site, str) for site in names), "sites such as 'layers.0.resid_post'")
    return tuple(dict.fromkeys(map(str, names)))


def positions(name: str, value: Any) -> tuple[int, ...] | str:
    if isinstance(value, str) and value == OUTPUT_POSITIONS:
        return OUTPUT_POSITIONS
    numbers = as_tuple(value)
    require(name, value, bool(numbers) and all(map(is_integer, numbers)), f"positions, or {OUTPUT_POSITIONS!r}")
    return tuple(map(int, numbers))


def patch(name: str, value: Any) -> dict[str, Any]:
    def frozen(site: str, values: Any) -> FrozenArray:
        if (array := _finite(values)) is None:
            raise InvalidArgumentError(f"the {name} of {site} must hold finite numbers, but has {values!r:.80}")
        return FrozenArray.of(array)

    return {
        site: {patch_key(site, key): frozen(site, item) for key, item in values.items()}
        if isinstance(values, Mapping)
        else frozen(site, values)
        for site, values in by_site(name, value, "{position: value}").items()
    }


def patch_key(site: str, key: Any) -> PatchKey:
    parts = tuple(map(integer_key, key if isinstance(key, tuple) else (key,)))
    if len(parts) not in (1, 2) or not all(map(is_integer, parts)):
        raise InvalidArgumentError(f"the patch of {site} has the key {key!r:.80}; use a position, or (position, head)")
    return int(parts[0]) if len(parts) == 1 else (int(parts[0]), int(parts[1]))


def positions_named(patch: Mapping[str, Any] | None, capture_positions: Any) -> int:
    """The length of the shortest prompt that has every position of a checked `patch` and `capture_positions`."""
    named = list(capture_positions) if isinstance(capture_positions, tuple) else []
    for site, values in (patch or {}).items():
        if isinstance(values, Mapping):
            named += [key if isinstance(key, int) else key[0] for key in values]
        else:
            named += [length - 1 for length in values.shape[site.endswith("attn_pattern") :][:1]]
    return max((max(position + 1, -position) for position in named), default=0)


def hook_args(name: str, value: Any) -> dict[str, dict[str, FrozenArray] | None]:
    def frozen(site: str, args: Any) -> dict[str, FrozenArray]:
        named = isinstance(args, Mapping) and all(isinstance(key, str) for key in args)
        require(f"{name}[{site!r}]", args, named, "a dict of keyword arguments, or None")
        return {key: _argument(site, key, args[key]) for key in sorted(args)}

    given = by_site(name, value, "{argument: value}")
    return {site: None if args is None else frozen(site, args) for site, args in given.items()}


def by_site(name: str, value: Any, entry: str) -> Mapping[str, Any]:
    valid = isinstance(value, Mapping) and all(isinstance(site, str) for site in value)
    require(name, value, valid, f"a dict such as {{'layers.0.resid_post': {entry}}}")
    return value


def _argument(site: str, name: str, value: Any) -> FrozenArray:
    """In the device's dtypes: bool, int32 or float32."""
    array = _numbers(value)
    if array is not None and array.dtype.kind in "iu":
        array = narrow if ((narrow := array.astype(np.int32)) == array).all() else None
    elif array is not None and array.dtype.kind != "b":
        array = _in_float32(array)
    if array is None:
        raise InvalidArgumentError(
            f"the argument {name} of the hook at {site} must be a number or an array, with integers of at most 32 "
            f"bits, but is {value!r:.80}"
        )
    return FrozenArray.of(array)


def _finite(value: Any) -> np.ndarray | None:
    """A copy in float32, or None unless all are finite numbers."""
    if (array := _numbers(value)) is None:
        return None
    return floats if np.isfinite(floats := _in_float32(array)).all() else None


def _in_float32(array: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = as_array(list(map(plain, value)) if isinstance(value, list | tuple) else value)
        if array.dtype == object and value is not None:
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    # Such types as bfloat16 have the kind V.
    return array if array.dtype.kind in "biuf" or np.can_cast(array.dtype, np.float32) else None
