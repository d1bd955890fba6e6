"""Runs a kernel's start-up check so that a hang, a dead CUDA context or a crash costs only one start.

A marker file names the kernel while its check runs, and is locked meanwhile. The system drops that lock when a process
dies. So an unlocked marker belongs to a check that never returned, and later starts avoid its kernel.
"""

import contextlib
import functools
import hashlib
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from mirjax_kernels.files import cache_home
from mirjax_kernels.jax_defaults import jax_defaults

# A check compiles a few programs, which takes well under a minute on a busy host.
CHECK_TIMEOUT_S = 300.0
# A check that is interrupted after this long was probably hanging.
HUNG_AFTER_S = 120.0
PROBE_TIMEOUT_S = 30.0


class DeviceLostError(RuntimeError):
    """The device is unusable in this process, as after an illegal address or in a kernel that never ends."""


def run(kernel: str, device: jax.Device, check: Callable[[], str | None]) -> str | None:
    """Why `kernel` must not be used, or None if `check` found no fault. Raises if the device did not survive it."""
    stem = f"{kernel}-{_version(device)}"
    if (earlier := _abandoned_mark(stem)) is not None:
        return f"it crashed or hung in the check of an earlier start (delete {earlier} to try it again)"
    if problem := probe(device):
        raise DeviceLostError(f"{device.device_kind} runs nothing ({problem}); restart this process")
    with contextlib.closing(_Mark(stem)) as mark:
        started = time.monotonic()
        try:
            outcome = _on_thread(check, CHECK_TIMEOUT_S)
        except KeyboardInterrupt:
            mark.stays = time.monotonic() - started > HUNG_AFTER_S
            raise
        if not outcome.done():
            reason, mark.stays = f"its check did not end in {CHECK_TIMEOUT_S:g} s", True
        elif (error := outcome.exception()) is not None:
            reason = f"its check raised {type(error).__name__}: {error}"
        else:
            reason = outcome.result()
        if problem := probe(device):
            mark.stays = True
            then = "set attention, matmul_backend, moe_backend and recurrent_backend to 'xla'"
            then = then if mark.file is None else "it will avoid that kernel"
            raise DeviceLostError(
                f"{device.device_kind} runs nothing since the check of {kernel} ({reason or problem}); "
                f"restart this process, and {then}"
            )
    return reason


def folder() -> Path:
    return cache_home() / "crashed_kernels"


class _Mark:
    """A locked file that is removed on `close`, unless it `stays`. Where the cache is read-only, there is none."""

    def __init__(self, stem: str) -> None:
        self.stays, self.path = False, folder() / f"{stem}-{uuid.uuid4().hex[:8]}"
        self.file: IO[str] | None = None
        with contextlib.suppress(OSError):
            folder().mkdir(parents=True, exist_ok=True)
            self.file = self.path.open("w")
            _lock(self.file)
            # Only now is it a mark: another process may have seen the empty file before it was locked.
            print("mirjax avoids this kernel, since its check never returned.", file=self.file, flush=True)

    def close(self) -> None:
        if self.file is not None:
            if not self.stays:
                self.path.unlink(missing_ok=True)
            self.file.close()


def _abandoned_mark(stem: str) -> Path | None:
    for path in folder().glob(f"{stem}-*"):
        with contextlib.suppress(OSError), path.open() as file:
            if file.read():
                _lock(file, shared=True)
                if path.exists():  # A check that passes removes its mark before it unlocks it.
                    return path
    return None


def _lock(file: IO[str], *, shared: bool = False) -> None:
    """Raises `OSError` if another holds it."""
    import fcntl  # Windows has none, and no accelerator that JAX supports either.

    fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def _version(device: jax.Device) -> str:
    """A hash of the device, driver, jax and kernel source. A change in any of them earns a crashed kernel a new try."""
    versions = device.device_kind, device.client.platform_version, jax.__version__, _source_digest()
    return hashlib.sha256(repr(versions).encode()).hexdigest()[:12]


@functools.cache
def _source_digest() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py"))))).hexdigest()


def probe(device: jax.Device) -> str | None:
    """Runs a trivial program on the device. Returns what went wrong, or None."""
    outcome = _on_thread(functools.partial(_add_one, device), PROBE_TIMEOUT_S)
    if not outcome.done():
        return f"it gave no answer in {PROBE_TIMEOUT_S:g} s"
    return None if outcome.exception() is None else str(outcome.exception())


def _add_one(device: jax.Device) -> None:
    np.asarray(jax.device_put(np.zeros(1, np.float32), device) + 1)


def _on_thread(work: Callable[[], Any], timeout: float) -> futures.Future[Any]:
    """Runs `work` on a new thread, which is abandoned if it hangs.

    Tracing is thread-local, so it runs for real even under the caller's jit.
    """
    outcome: futures.Future[Any] = futures.Future()

    def attempt() -> None:
        try:
            with jax_defaults():
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name="mirjax-kernel-check", daemon=True).start()
    futures.wait([outcome], timeout)
    return outcome
