"""A snapshot's folder: a manifest, and the one subfolder of orbax checkpoints that it names.

A save fills a new subfolder, and then renames a new manifest over the old. So if a save is interrupted, the manifest
still names a complete subfolder, and any other subfolder is a leftover.
"""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mirjax.output_guard import output_folder
from mirjax.types.errors import SnapshotError
from mirjax.types.values import is_integer

MANIFEST, VERSION = "mirjax_snapshot.json", 2
_SUBFOLDER = re.compile(r"snapshot-[0-9a-f]{16}")
_INNER_PATH = re.compile(r"(?!/)(?!(.*/)?\.\.(/|$))[^\0\n]+")
_COMMIT = re.compile(r"\w+")
_CHUNK_BYTES = 2**24
_FIX = "copy it again, or use another snapshot"


def _matches(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and pattern.fullmatch(value) is not None


def _lists_files(files: Any) -> bool:
    """Whether it gives a size and a checksum for paths that stay inside the subfolder."""
    return isinstance(files, dict) and all(
        _matches(_INNER_PATH, name) and isinstance(facts, list) and len(facts) == 2 for name, facts in files.items()
    )


_VALID: dict[str, Callable[[Any], bool]] = {
    "subfolder": lambda value: _matches(_SUBFOLDER, value),
    "files": _lists_files,
    "commit": lambda value: value is None or _matches(_COMMIT, value),
    "weights_version": is_integer,
    **dict.fromkeys(("model", "weights", "state_form"), lambda value: isinstance(value, str)),
}


def require_readable(what: object, version: Any, newest: int) -> None:
    if is_integer(version) and version > newest:
        raise SnapshotError(
            f"{what} has version {version} of the format, but this mirjax reads up to {newest}; upgrade it"
        )


class Writer:
    """Writes a snapshot: `begin`, any number of `write`s, then `commit`. `close` deletes unreferenced subfolders."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._subfolder = folder, folder / f"snapshot-{secrets.token_hex(8)}"
        self._stack, self._committed = contextlib.ExitStack(), False

    def begin(self) -> None:
        output_folder("a snapshot's folder", self._folder, reuses=_is_for_snapshots)
        self._folder.mkdir(parents=True, exist_ok=True)
        self._stack.enter_context(_locked(self._folder, alone=True))
        self._stack.callback(self._sweep)
        self._sweep()
        self._subfolder.mkdir()

    def write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        import orbax.checkpoint as ocp

        chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
        with _checkpointer() as checkpointer:
            checkpointer.save(self._subfolder / name, args=ocp.args.PyTreeSave(dict(arrays), save_args=chunks))

    def commit(self, facts: Mapping[str, Any]) -> None:
        paths = sorted(self._subfolder.rglob("*"))
        files = {path.relative_to(self._subfolder).as_posix(): _measure(path) for path in paths if path.is_file()}
        manifest = {"version": VERSION, **facts, "subfolder": self._subfolder.name, "files": files}
        (draft := self._subfolder / MANIFEST).write_text(
            json.dumps(manifest | {"sha256": _digest(manifest)}, indent=1) + "\n"
        )
        for path in (*paths, draft, self._subfolder, self._folder):
            _flush(path)
        draft.replace(self._folder / MANIFEST)
        self._committed = True
        _flush(self._folder)

    def close(self) -> None:
        self._stack.close()

    def _sweep(self) -> None:
        try:
            named = _manifest(self._folder)["subfolder"] if (self._folder / MANIFEST).exists() else None
            stale = [path for path in self._folder.iterdir() if _SUBFOLDER.fullmatch(path.name) and path.name != named]
        except (SnapshotError, OSError):
            # The manifest is unreadable, so keep whatever it may name.
            stale = [] if self._committed else [self._subfolder]
        for path in stale:
            shutil.rmtree(path, ignore_errors=True)


class Reader:
    """Reads a snapshot, after checking every file against the manifest. `facts` holds the manifest's values.

    Anyone can write a manifest with the right checksums. So it also checks that nothing leads out of the folder.
    """

    def __init__(self, folder: Path) -> None:
        self.facts = _manifest(folder)
        self._subfolder = folder / self.facts["subfolder"]
        _require_plain_files(self._subfolder)
        for name, (size, digest) in self.facts["files"].items():
            try:
                found = _measure(path := self._subfolder / name)
            except OSError as error:
                raise SnapshotError(
                    f"the snapshot is damaged: {path} cannot be read ({error.strerror}); {_FIX}"
                ) from error
            if found != [size, digest]:
                how = "has changed" if found[0] == size else f"has {found[0]} bytes, but was written with {size}"
                raise SnapshotError(f"the snapshot is damaged: {path} {how}; {_FIX}")

    def read(self, name: str) -> dict[str, np.ndarray]:
        try:
            _require_arrays_in_ocdbt(self._subfolder / name)
            with _checkpointer() as checkpointer:
                return checkpointer.restore(self._subfolder / name)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise SnapshotError(f"orbax cannot read {self._subfolder / name} ({error!s:.300}); {_FIX}") from error


@contextlib.contextmanager
def reading(folder: Path) -> Iterator[Reader]:
    """Opens a snapshot under a shared lock, so a save into the folder waits until the block ends."""
    with _locked(folder, alone=False):
        yield Reader(folder)


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not os.path.isfile(path):
        what = f"{folder} has no {MANIFEST}" if os.path.isdir(folder) else f"there is no folder {folder}"
        raise SnapshotError(f"{what}, so that is no snapshot; give a folder in which save has finished")
    try:
        manifest = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise SnapshotError(f"the snapshot is damaged: {path} cannot be read ({error}); {_FIX}") from error
    require_readable(folder, manifest.get("version"), VERSION)
    if manifest.pop("sha256", None) != _digest(manifest):
        raise SnapshotError(f"the snapshot is damaged: {path} has changed; {_FIX}")
    for key, is_valid in _VALID.items():
        if key not in manifest or not is_valid(manifest[key]):
            raise SnapshotError(
                f"the snapshot is damaged: {path} has {key}={manifest.get(key)!r:.80}, which no save writes; {_FIX}"
            )
    return manifest


def _is_for_snapshots(folder: Path) -> bool:
    """Whether the folder holds a snapshot, or only the leftovers of an interrupted first save."""
    names = os.listdir(folder)
    return MANIFEST in names or all(map(_SUBFOLDER.fullmatch, names))


def _require_plain_files(subfolder: Path) -> None:
    """Rejects linked folders, which could lead anywhere, and pipes and devices, whose reads might never end.

    A file may be a link, as in the hub's cache, since it must have the checksum that the manifest gives.
    """
    for path in (subfolder, *subfolder.rglob("*")):
        if path.exists() and not path.is_file() and (path.is_symlink() or not path.is_dir()):
            raise SnapshotError(
                f"{path} is a link to a folder or a special file, but a snapshot has only files of its own; "
                "if you made the links, restore a copy that `cp -rL` made"
            )


def _require_arrays_in_ocdbt(checkpoint: Path) -> None:
    """Rejects orbax's other storage formats, in which an array's name is a path that could lead anywhere."""
    metadata = json.loads((checkpoint / "_METADATA").read_bytes())
    kinds = {leaf["value_metadata"]["value_type"] for leaf in metadata["tree_metadata"].values()}
    if metadata["use_ocdbt"] is not True or kinds - {"np.ndarray"} or not (checkpoint / "manifest.ocdbt").exists():
        raise ValueError("it is not in the form that save writes")


def _digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _measure(path: Path) -> list[Any]:
    with path.open("rb") as file:
        return [path.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest()]


def _flush(path: Path) -> None:
    """Fsyncs a file or a folder. Errors are ignored for a folder, since some file systems cannot flush one."""
    ignored = (OSError,) if path.is_dir() else ()
    with contextlib.suppress(*ignored):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path, *, alone: bool) -> Iterator[None]:
    """Locks the folder, exclusively if `alone`, where the file system supports it. A lock ends with its process."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ImportError):
            import fcntl

            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            fcntl.flock(descriptor, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


def _checkpointer() -> Any:
    """An orbax checkpointer that waits for no other process, since an engine need not span all of JAX's processes."""
    import jax
    import orbax.checkpoint as ocp

    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)
