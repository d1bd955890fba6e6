"""Compiles each C++ kernel for this processor, once, and registers it with XLA's FFI.

Every kernel is a library of its own, so that a model waits only for those that it uses, and they compile side by side.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import jax
import jaxlib

from mirjax_kernels.files import cache_home

# Each has a `.cc` file of that name, which exports a `handler`.
Kernel = Literal["linear", "attention", "packed", "grouped", "lora", "quantized", "zeros"]
_SOURCES = Path(__file__).parent
_FLAGS = "-std=c++17", "-O2", "-ffp-contract=fast", "-fvisibility=hidden", "-shared", "-fPIC", "-pthread", "-w"
_THIS_PROCESSOR = ["-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"]
_COMPILE_TIMEOUT_S = 300
_building = {kernel: threading.Lock() for kernel in get_args(Kernel)}
_registering = threading.Lock()
_registered: set[str] = set()
_team = ctypes.c_void_p()


class Library(NamedTuple):
    """Either the `name` of the build that is loaded, or the `problem`.

    The name is a digest of the build and of all kernels' sources, so one library's stands for the others' too.
    """

    name: str = ""
    problem: str | None = None

    @property
    def target(self) -> str:
        """What `ffi_call` knows it by. Raises `ValueError` if there is no build."""
        if self.problem is not None:
            raise ValueError(f"the native kernels cannot run here: {self.problem}")
        return f"mirjax_{self.name}"


def library(kernel: Kernel = "linear") -> Library:
    """A kernel's library. The first call in a process loads it, and the first on a machine compiles it, in seconds."""
    with _building[kernel]:
        return _default(kernel)


@functools.cache
def _default(kernel: Kernel) -> Library:
    if os.environ.get("MIRJAX_NATIVE") == "0":
        return Library(problem="MIRJAX_NATIVE is 0")
    return load(_THIS_PROCESSOR, kernel)


def load(flags: Sequence[str], kernel: Kernel = "linear") -> Library:
    """Loads the cached build, or compiles one if it is missing or damaged.

    If the cache cannot be written, each process compiles its own.
    """
    try:
        path = _cached_path(flags, kernel)
        handle, digest = _open(path) or _build(path, flags, kernel)
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        return Library(problem=str(error))
    built = Library(f"{kernel}_{_digest(digest.encode() + _sources())}")
    with _registering:
        if built.name not in _registered:
            _registered.add(built.name)
            if hasattr(handle, "join_team"):
                _join_team(handle)
            jax.ffi.register_ffi_target(built.target, jax.ffi.pycapsule(handle.handler), "cpu")
    return built


def _cached_path(flags: Sequence[str], kernel: Kernel) -> Path:
    recipe = _digest(_sources()), _FLAGS, flags, os.environ.get("CXX"), jaxlib.__version__, _processor()
    return folder() / f"{kernel}-{_digest(repr(recipe).encode())}.so"


def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()) if path.suffix in (".cc", ".h"))


def _join_team(handle: ctypes.CDLL) -> None:
    """Gives a library the threads of the first that was loaded."""
    if not _team.value:
        handle.new_team.restype = ctypes.c_void_p
        _team.value = handle.new_team(cores())
    handle.join_team(_team)


def folder() -> Path:
    return cache_home() / "native"


def _open(path: Path) -> tuple[ctypes.CDLL, str] | None:
    """Loads a cached build if it matches the digest beside it, since a truncated one would crash the process."""
    try:
        name = _digest(path.read_bytes())
        return (ctypes.CDLL(str(path)), name) if path.with_suffix(".sha256").read_text() == name else None
    except (OSError, ValueError):
        return None


def _build(path: Path, flags: Sequence[str], kernel: Kernel) -> tuple[ctypes.CDLL, str]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        work, kept = tempfile.TemporaryDirectory(dir=path.parent), True
    except OSError:
        work, kept = tempfile.TemporaryDirectory(), False
    with work:
        built, digest = Path(work.name) / path.name, Path(work.name) / "digest"
        files = "-I", jax.ffi.include_dir(), str(_SOURCES / f"{kernel}.cc"), "-o", str(built)
        command = [*_compiler(), *_FLAGS, *flags, *files]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_COMPILE_TIMEOUT_S)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr.strip()]
            raise RuntimeError(f"{command[0]} could not compile the CPU kernels ({errors[0]:.300})")
        handle, name = ctypes.CDLL(str(built)), _digest(built.read_bytes())
        if kept:
            digest.write_text(name)
            built.replace(path)
            digest.replace(path.with_suffix(".sha256"))
    return handle, name


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _compiler() -> list[str]:
    if named := os.environ.get("CXX"):
        return shlex.split(named)
    found = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    # A Mac without the developer tools has a stand-in, which opens a dialog.
    stand_in = platform.system() == "Darwin" and subprocess.run(["xcode-select", "-p"], capture_output=True).returncode
    if found is None or stand_in or os.name != "posix":
        raise RuntimeError("there is no C++ compiler; install g++ or clang++, or name one in CXX")
    return [found]


def _processor() -> list[str]:
    """Identifies the CPU, since machines that share a home folder may differ in their instruction sets."""
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return [line for line in lines if line.startswith(("flags", "Features", "model name", "CPU part"))]
    except OSError:
        return [platform.machine(), platform.node()]


def cores(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The number of cores that the process may use.

    `NPROC` limits it, as it does XLA's, and so does a container's quota.
    """
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["NPROC"]))
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
            quota, period = (int(word) for name in names for word in (cgroup / name).read_text().split())
            limits.append(-(-quota // period))
    return min(limit for limit in limits if limit > 0)
