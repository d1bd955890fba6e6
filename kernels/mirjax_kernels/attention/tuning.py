"""Tuned tile sizes: a table by device kind, implementation, phase and shape, which `mirjax bench --tune` fills.

A back end takes part in three steps. One with no tiles does nothing.

1. It names its sizes in a `NamedTuple` of ints, and keeps its own rule for their defaults.
2. Its module defines `candidates(shape, phase)`: at most about 12 such tuples, the likeliest first, since the tuner may
   run out of time. Each must give right answers for every batch, and with sinks and a window, though it may fail to
   compile. The list must not depend on `shape.requests` or `shape.max_pages`. Only a candidate is ever taken from a
   table, so a stale or edited file cannot break a kernel.
3. While it is traced, it calls `tuned("pallas_tpu", shape, "decode", default, candidates)`. Whatever follows the batch
   (the longest query, the table's width, a window, the number of splits) is clamped or derived from the result.

The device is that of the mesh that is being compiled for, so it need not be there. The table is part of the key of
every `jax.jit` cache, so no program is served with stale tiles.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from mirjax_kernels.attention.layout import AttentionShape
from mirjax_kernels.files import cache_home, write_whole

Phase = Literal["decode", "prefill"]
PHASES: tuple[Phase, ...] = "decode", "prefill"
VARIABLE = "MIRJAX_TILES"
_FORMAT, _VERSION = "mirjax tiles", 1
Sizes = TypeVar("Sizes", bound=tuple[int, ...])


class Key(NamedTuple):
    """The key of one table entry. Head counts are per device. An 8-bit cache has a `dtype` like `bfloat16/int8`."""

    device: str
    implementation: str
    phase: str
    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    dtype: str

    @staticmethod
    def of(device_kind: str, implementation: str, shape: AttentionShape, phase: Phase) -> "Key":
        sizes = shape.heads, shape.kv_heads, shape.head_dim, shape.page_size
        dtype = "/".join(filter(None, [jnp.dtype(shape.dtype).name, shape.kv_cache_dtype]))
        return Key(device_kind, implementation, phase, *sizes, dtype)


@dataclasses.dataclass(frozen=True)
class Table:
    """Named sizes for each key. With none, every back end follows its own rule. Equal tables have equal reprs."""

    entries: tuple[tuple[Key, tuple[tuple[str, int], ...]], ...] = ()

    def get(self, key: Key) -> dict[str, int] | None:
        return next((dict(sizes) for entry_key, sizes in self.entries if entry_key == key), None)

    def updated(self, changes: Mapping[Key, Mapping[str, int] | None]) -> "Table":
        """A copy with these entries changed. None removes an entry."""
        merged = {key: dict(sizes) for key, sizes in self.entries} | dict(changes)
        return Table(tuple(sorted((key, tuple(sorted(sizes.items()))) for key, sizes in merged.items() if sizes)))


# None stands for the user's file, as it was when this process first needed it.
_IN_FORCE = jax.make_user_context(None)


def tuned(
    implementation: str,
    shape: AttentionShape,
    phase: Phase,
    default: Sizes,
    candidates: Callable[[AttentionShape, Phase], Sequence[Sizes]],
    device: jax.Device | None = None,
) -> Sizes:
    """The table's tiles for `device`, which by default is the one that is being compiled for, or else `default`."""
    sizes = current().get(Key.of((device or target()).device_kind, implementation, shape, phase))
    if sizes is None:
        return default
    offered: Sequence[Any] = candidates(shape, phase)
    if (found := next((candidate for candidate in offered if candidate._asdict() == sizes), None)) is None:
        _warn(f"{implementation} offers no {phase} tiles {sizes} for this shape; run `mirjax bench --tune` again")
    return default if found is None else found


def target() -> Any:
    """The device of the mesh that is being compiled for, or the default one. It has `device_kind` and `platform`."""
    chosen = jax.sharding.get_abstract_mesh().abstract_device or jax.config.values["jax_default_device"]
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen


def current() -> Table:
    """The active table. A cache of traced or lowered programs must have it in its key."""
    return _from_file() if _IN_FORCE.value is None else _IN_FORCE.value


def using(table: Table) -> contextlib.AbstractContextManager[None]:
    """A context in which this thread's traces take their tiles from `table`. `Table()` gives the defaults."""
    return _IN_FORCE(table)


def path() -> Path | None:
    """The user's file, or None if the variable is set and empty."""
    name = os.environ.get(VARIABLE, cache_home() / "tiles.json")
    return Path(os.path.expanduser(name)) if name else None


def load(file: Path) -> Table:
    """Empty if there is no such file. Raises `ValueError` for one that is damaged, foreign or of another version."""
    try:
        return _parse(json.loads(file.read_bytes(), object_pairs_hook=_without_repeats))
    except FileNotFoundError:
        return Table()
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(
            f"{file} is no usable table of tile sizes ({error}); delete it, or set {VARIABLE} to another path"
        ) from error


def store(file: Path, changes: Mapping[Key, Mapping[str, int] | None]) -> None:
    """Updates the file atomically, and keeps its other entries. A file that `load` refuses is left alone.

    If it is the user's, what this process traces from now on follows it.
    """
    table, real = load(file).updated(changes), file.resolve()
    entries = [key._asdict() | {"tiles": dict(sizes)} for key, sizes in table.entries]
    real.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"format": _FORMAT, "version": _VERSION, "entries": entries}, indent=2)
    write_whole(real, f"{text}\n".encode())
    if file == path():
        _from_file.cache_clear()
        _IN_FORCE.set_global(_from_file())


@functools.cache
def _from_file() -> Table:
    file = path()
    try:
        table = Table() if file is None else load(file)
    except ValueError as error:
        _warn(str(error))
        return Table()
    if table.entries and jax.process_count() > 1:
        _warn(f"the processes of one program must compile the same code, but each has its own {file}")
        return Table()
    return table


def _warn(reason: str) -> None:
    warnings.warn(f"attention uses its default tiles: {reason}", RuntimeWarning, stacklevel=3)


def _parse(document: Any) -> Table:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'it does not say "format": "{_FORMAT}"')
    if document.get("version") != _VERSION:
        raise ValueError(f"its version is {document.get('version')!r}, but this mirjax reads {_VERSION}")
    if not isinstance(entries := document.get("entries"), list):
        raise ValueError('it has no list of "entries"')
    found: dict[Key, Mapping[str, int]] = {}
    for number, entry in enumerate(entries, 1):
        for name, kind in (Key.__annotations__ | {"tiles": dict}).items():
            if not isinstance(entry, dict) or type(entry.get(name)) is not kind:
                raise ValueError(f'entry {number} has no "{name}" of type {kind.__name__}')
        key = Key(*(entry[name] for name in Key._fields))
        if key.phase not in PHASES:
            raise ValueError(f"the phase of entry {number} is {key.phase!r}, not {' or '.join(PHASES)}")
        if not entry["tiles"] or any(type(size) is not int for size in entry["tiles"].values()):
            raise ValueError(f"the tiles of entry {number} are not whole numbers: {entry['tiles']}")
        if found.setdefault(key, entry["tiles"]) != entry["tiles"]:
            raise ValueError(f"entry {number} gives other tiles than an earlier one for the same device and shape")
    return Table().updated(found)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in collections.Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f'one object has "{name}" {count} times')
    return dict(pairs)
