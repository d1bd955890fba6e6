"""Checks a request's `patch` against the model's sites, and gathers its values by position."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mirjax.models.hooks.catalogue import SiteCatalogue
from mirjax.runtime.device import GIB
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.hook_params import PatchKey
from mirjax.types.hooks import KEYS, Patch, Shape, Site, with_keys

# A position, a head or None for all, and the value.
Entry = tuple[int, int | None, np.ndarray]


def position_in(name: str, position: int, prompt_length: int, length: int) -> int:
    """Counts a negative position from the prompt's end. The model runs at most `length` positions of the request."""
    if not -prompt_length <= position < length:
        raise InvalidArgumentError(
            f"{name} has the position {position}, but the model runs only this request's positions 0 to {length - 1}: "
            f"its prompt of {prompt_length} tokens, and all of its output but the last token"
        )
    return position + prompt_length if position < 0 else position


def patches_of(
    asked: Mapping[str, Any], catalogue: SiteCatalogue, prompt_length: int, length: int, most_bytes: int
) -> tuple[Patch, ...]:
    """One for each site, in order, so that equal patches give equal cache keys."""
    entries: dict[Site, list[Entry]] = {}
    for name, values in asked.items():
        for site in catalogue.find(name).values():
            for key, value in _by_key(site, catalogue.shapes[site], values):
                position, head = (key, None) if isinstance(key, int) else key
                position = position_in(f"the patch of {name}", position, prompt_length, length)
                entries.setdefault(site, []).append((position, head, value))
    # One number may stand for a whole row, so a short `patch` can be large.
    if (size := sum(_bytes(catalogue.shapes[site], entries[site]) for site in entries)) > most_bytes:
        raise InvalidArgumentError(
            f"the patches would take {size / GIB:.1f} GiB, but the limit on this host is {most_bytes / GIB:.1f}; patch "
            "fewer values, or use a hook function"
        )
    return tuple(_patch(site, catalogue.shapes[site], entries[site]) for site in sorted(entries))


def _by_key(site: Site, shape: Shape, values: Any) -> Iterator[tuple[PatchKey, np.ndarray]]:
    if isinstance(values, Mapping):
        return ((key, np.asarray(value)) for key, value in values.items())
    if (array := np.asarray(values)).ndim != len(shape) + 1:
        raise InvalidArgumentError(
            f"the patch of {site} has the shape {array.shape}; give {{position: value}}, or an array as `capture` "
            "returns it, with an axis for the positions"
        )
    return enumerate(array.swapaxes(0, 1) if KEYS in shape else array)


def _bytes(shape: Shape, entries: list[Entry]) -> int:
    positions = {position for position, _, _ in entries}
    return 4 * len(positions) * math.prod(with_keys(shape, max(positions) + 1))


def _patch(site: Site, shape: Shape, entries: list[Entry]) -> Patch:
    positions = np.array(sorted({position for position, _, _ in entries}), np.int32)
    values = np.zeros((len(positions), *with_keys(shape, positions.item(-1) + 1)), np.float32)
    mask = np.zeros(values.shape[:2], np.bool_)
    # A head's value beats its position's.
    for position, head, value in sorted(entries, key=lambda entry: entry[1] is not None):
        if head is not None and not -shape[0] <= head < shape[0]:
            raise InvalidArgumentError(f"the patch of {site} has the head or channel {head}; use 0 to {shape[0] - 1}")
        index = positions.searchsorted(position), slice(None) if head is None else head
        keys = position + 1 if KEYS in shape else None
        target = values[..., :keys]
        if KEYS in shape and value.ndim:
            value = value[..., :keys]  # A query sees no later key.
        if value.ndim and value.shape != target[index].shape:
            raise InvalidArgumentError(
                f"the patch of {site} at position {position} has the shape {value.shape}; give one number, or the "
                f"shape {target[index].shape}"
            )
        target[index], mask[index] = value, True
    for array in (positions, values, mask):
        array.setflags(write=False)
    return Patch(site, shape, positions, values, mask)
