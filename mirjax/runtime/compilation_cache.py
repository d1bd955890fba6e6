"""The engine's persistent compilation cache: a folder of bounded size, apart from the cache of the user's own JAX code.

JAX has one cache for the whole process, and no public way to give some programs another. So this wraps the two
functions that find that cache and write to it. For a program that is not the engine's, they do what they did before.
"""

import contextlib
import functools
import logging
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax._src import compilation_cache as jax_cache
from jax._src import compiler as jax_compiler
from jax._src import config as jax_config
from jax._src.lru_cache import LRUCache

from mirjax.jax_scope import in_engine_scope
from mirjax_kernels.files import cache_home, write_whole

logger = logging.getLogger("mirjax")
MOST_BYTES = 2 * 2**30
_BLOCK_BYTES = 4096
_TOKENIZERS = "tokenizers"
# The only files that are ever deleted, by subfolder, with the drafts of writes that were cut short.
_ENTRIES = {
    "": re.compile(r".+-[0-9a-f]{64}-cache(\.[0-9a-f]+\.partial)?"),
    _TOKENIZERS: re.compile(r"\.?[0-9a-f]{32}\.json(\.[0-9a-f]+\.partial)?"),
    "xla_gpu_per_fusion_autotune_cache_dir": re.compile(r".+\.textproto"),
}

_latest: str | None = None
_thread = threading.local()


class _Folder:
    """Programs in JAX's own format, beside tokenizers and XLA's autotuning results. Processes may share one.

    Any fault in an entry is a miss, and the program that is then compiled replaces it.
    """

    def __init__(self, path: str) -> None:
        self._path, self._lock = Path(path), threading.Lock()
        self._bytes, self._warned = 0, False

    def get(self, key: str) -> bytes | None:
        file = self._path / f"{key}-cache"
        try:
            entry = file.read_bytes()
            jax_cache.decompress_executable(entry)
        except Exception:  # Each of JAX's three compressors has its own error.
            return None
        with contextlib.suppress(OSError):
            os.utime(file)
        return entry

    def put(self, key: str, entry: bytes) -> None:
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            write_whole(self._path / f"{key}-cache", entry)
        except OSError as error:
            if not self._warned:
                logger.warning("programs cannot be kept in %s (%s); set compilation_cache", self._path, error.strerror)
            self._warned = True
            return
        with self._lock:
            self._bytes += max(len(entry), _BLOCK_BYTES)
        if self._bytes > _most_bytes():
            self.trim()

    def trim(self) -> None:
        """Past the bound, it deletes the least recently used entries down to three quarters of it, so this is rare."""
        with self._lock:
            entries = sorted(self._entries())
            self._bytes = sum(size for _, size, _ in entries)
            if self._bytes <= _most_bytes():
                return
            for _, size, file in entries:
                if self._bytes <= _most_bytes() * 3 // 4:
                    break
                with contextlib.suppress(OSError):
                    file.unlink()
                self._bytes -= size

    def _entries(self) -> Iterator[tuple[float, int, Path]]:
        """Each entry's last use, size and path."""
        for subfolder, pattern in _ENTRIES.items():
            try:
                names = os.listdir(self._path / subfolder)
            except OSError:
                continue
            for name in filter(pattern.fullmatch, names):
                with contextlib.suppress(OSError):  # Another process has just deleted it.
                    found = (file := self._path / subfolder / name).lstat()
                    # Only a program is touched when it is read.
                    used = max(found.st_mtime, found.st_atime) if subfolder else found.st_mtime
                    yield used, max(found.st_size, _BLOCK_BYTES), file


def use_persistent_cache(setting: bool | str) -> None:
    """Chooses the cache of the engine that is being built, from its `compilation_cache`. False leaves that to JAX."""
    global _latest
    _latest = cache_folder(setting) if setting else None
    if (tokenizers := tokenizer_folder(setting)) is not None:
        _store(str(tokenizers.parent)).trim()


def cache_folder(setting: bool | str) -> str:
    """A path, or a bucket's URL. The folder that the user gave JAX is theirs, so the engine takes a subfolder of it."""
    of_jax = _absolute(jax_config.compilation_cache_dir.value or "")
    folder = _absolute(setting) if isinstance(setting, str) else of_jax or _default_folder()
    return os.path.join(folder, "mirjax") if folder == of_jax else folder


def tokenizer_folder(setting: bool | str) -> Path | None:
    """Where tokenizers are saved for later processes. That is never a bucket."""
    if not setting:
        return None
    folder = cache_folder(setting)
    return Path(_default_folder() if _is_bucket(folder) else folder, _TOKENIZERS)


def latest_folder() -> str | None:
    """That of the engine that was built last. The small programs that load and copy weights go there."""
    return _latest


@contextlib.contextmanager
def caching_in(folder: str | None) -> Iterator[None]:
    """What this thread compiles in the block goes to that folder, with XLA's autotuning results. It does not nest."""
    _thread.folder = folder
    try:
        with contextlib.ExitStack() as stack:
            if folder and not _is_bucket(folder):
                stack.enter_context(jax_config.compilation_cache_dir(folder))
            yield
    finally:
        del _thread.folder


def _current_folder() -> str | None:
    """None where the program is JAX's business."""
    if not jax_config.enable_compilation_cache.value:
        return None
    return getattr(_thread, "folder", _latest if in_engine_scope() else None)


@functools.cache
def _store(folder: str) -> Any:
    # A bucket writes each object whole, and its own lifecycle rules bound it.
    return LRUCache(folder, max_size=-1) if _is_bucket(folder) else _Folder(folder)


def _most_bytes() -> int:
    users_bound = jax_config.compilation_cache_max_size.value
    return MOST_BYTES if users_bound < 0 else users_bound


def _default_folder() -> str:
    return str(cache_home() / "compiled")


def _is_bucket(folder: str) -> bool:
    return "://" in folder


def _absolute(folder: str) -> str:
    return folder if not folder or _is_bucket(folder) else os.path.abspath(os.path.expanduser(folder))


def _wrap_jax() -> None:
    find, write = jax_cache._get_cache, jax_compiler._cache_write

    def find_for_engine(backend: Any) -> Any:
        return _store(folder) if (folder := _current_folder()) else find(backend)

    def write_for_engine(*arguments: Any, **options: Any) -> None:
        with contextlib.ExitStack() as stack:
            if _current_folder():
                # JAX keeps only what took a second, but the dozen programs that load weights add up to that.
                stack.enter_context(jax_config.persistent_cache_min_compile_time_secs(0.0))
                stack.enter_context(jax_config.persistent_cache_min_entry_size_bytes(0))
            write(*arguments, **options)

    jax_cache._get_cache, jax_compiler._cache_write = find_for_engine, write_for_engine


_wrap_jax()
