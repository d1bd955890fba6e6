"""The devices that an engine runs on: their memory, and the defaults that suit them."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import psutil

from mirjax.errors import MirjaxError, OutOfMemoryError
from mirjax.runtime.mesh import Grid
from mirjax_kernels import native_library

GIB = 2**30


class Placement(Grid):
    """Every size here is that of one device."""

    @staticmethod
    def default() -> "Placement":
        """One device, as a mesh of one."""
        chosen = jax.config.values["jax_default_device"]
        try:
            return Placement((chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0],))
        except (RuntimeError, AssertionError) as error:
            raise MirjaxError(
                f"JAX cannot start a device ({str(error) or 'it found none'}); check JAX_PLATFORMS, and install "
                "mirjax[cuda12] for a GPU or mirjax[tpu] for a TPU"
            ) from error

    @property
    def local(self) -> tuple[Any, ...]:
        return tuple(self.seats) if self.devices[1:] else self.devices

    @property
    def device(self) -> Any:
        return self.local[0]

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def native(self) -> str:
        """The name of the build of the C++ kernels, if they run here."""
        return native_library().name if self.platform == "cpu" else ""

    def free_bytes(self) -> int:
        """The least of any device of this process. CPU devices share the host's."""
        stats = [device.memory_stats() or {} for device in self.local]
        if all(each.get("bytes_limit") for each in stats):
            return min(each["bytes_limit"] - each["bytes_in_use"] for each in stats)
        return free_host_bytes() // len(stats)

    def default_dtype(self, stored: object, float32_bytes: int, free: int, *, overflows_float16: bool = False) -> str:
        """The dtype for a model of this size, whose checkpoint says that it is `stored` in that dtype."""
        if self.platform == "cpu":
            return "float32" if float32_bytes <= 0.75 * free else "bfloat16"
        major = str(getattr(self.device, "compute_capability", "")).partition(".")[0]
        slow_bfloat16 = major.isdigit() and int(major) < 8
        if overflows_float16:
            return "float32" if slow_bfloat16 else "bfloat16"
        return "float16" if self.platform == "gpu" and (slow_bfloat16 or stored == "float16") else "bfloat16"

    def pool_bytes(self, spare: int, context_bytes: int) -> int:
        """The default pool. A CPU's memory is shared with all else, so it gets 1 GiB, or one context up to 4."""
        if self.platform == "cpu":
            # A power of two, or each start would find another size and miss the compilation cache.
            share = GIB // len(self.devices)
            return min(max(context_bytes, share), 4 * share, 2 ** spare.bit_length() // 4)
        return int(0.9 * spare)

    def require(self, what: str, size: int, free: int, fix: str) -> None:
        if size > free:
            raise OutOfMemoryError(
                f"too little memory on {self.device.device_kind} for {what}: {size / GIB:.2f} GiB are needed, but "
                f"{max(free, 0) / GIB:.2f} are free; {fix}"
            )

    @contextlib.contextmanager
    def allocating(self, what: str, fix: str) -> Iterator[None]:
        """Names what did not fit when the device itself refuses."""
        try:
            yield
        except (jax.errors.JaxRuntimeError, MemoryError, ValueError) as error:
            if type(error) is not MemoryError and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise OutOfMemoryError(f"too little memory on {self.device.device_kind} for {what}; {fix}") from error


def delete(arrays: Any) -> None:
    """Frees them now, whoever still refers to them."""
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()


def free_host_bytes() -> int:
    """The machine's, or less in a container, whose limit psutil does not see."""
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(free, limit - psutil.Process().memory_info().rss)
    return free
