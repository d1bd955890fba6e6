"""The device that an engine runs on: its memory, and the defaults that suit it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mirjax.errors import MirjaxError, OutOfMemoryError
from mirjax.split import AXES

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Placement:
    """One device, as a mesh of one."""

    device: jax.Device

    @staticmethod
    def default() -> "Placement":
        chosen = jax.config.values["jax_default_device"]
        try:
            return Placement(chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0])
        except (RuntimeError, AssertionError) as error:
            raise MirjaxError(
                f"JAX cannot start a device ({str(error) or 'it found none'}); check JAX_PLATFORMS, and install "
                "mirjax[cuda12] for a GPU or mirjax[tpu] for a TPU"
            ) from error

    @property
    def platform(self) -> str:
        return self.device.platform

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(Mesh(np.full((1,) * len(AXES), self.device), AXES), PartitionSpec())

    def free_bytes(self) -> int:
        stats = self.device.memory_stats() or {}
        return stats["bytes_limit"] - stats["bytes_in_use"] if stats.get("bytes_limit") else free_host_bytes()

    def default_dtype(self, stored: object, float32_bytes: int, *, overflows_float16: bool = False) -> str:
        """The dtype for a model of this size, whose checkpoint says that it is `stored` in that dtype."""
        if self.platform == "cpu":
            return "float32" if float32_bytes <= 0.75 * self.free_bytes() else "bfloat16"
        major = str(getattr(self.device, "compute_capability", "")).partition(".")[0]
        slow_bfloat16 = major.isdigit() and int(major) < 8
        if overflows_float16:
            return "float32" if slow_bfloat16 else "bfloat16"
        return "float16" if self.platform == "gpu" and (slow_bfloat16 or stored == "float16") else "bfloat16"

    def pool_bytes(self, spare: int, context_bytes: int) -> int:
        """The default pool. A CPU's memory is shared with all else, so it gets 1 GiB, or one context up to 4."""
        if self.platform == "cpu":
            # A power of two, or each start would find another size and miss the compilation cache.
            return min(max(context_bytes, GIB), 4 * GIB, 2 ** spare.bit_length() // 4)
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
