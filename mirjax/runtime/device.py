"""The devices that an engine runs on: their memory, and the defaults that suit them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import psutil

from mirjax.runtime import gpu_memory
from mirjax.runtime.host_memory import free_host_bytes
from mirjax.runtime.mesh import Grid
from mirjax.types.errors import InvalidArgumentError, MirjaxError, OutOfMemoryError
from mirjax_kernels import native_library

GIB = 2**30
_SHARE_ROUNDING = 0.02


class Placement(Grid):
    """Every size here is that of one device."""

    @staticmethod
    def default(gpu_memory_utilization: float | None = None) -> "Placement":
        """One device, as a mesh of one. If this starts JAX, it claims that share of each GPU."""
        chosen = jax.config.values["jax_default_device"]
        try:
            with gpu_memory.claiming(gpu_memory_utilization):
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

    @property
    def dispatch_blocks(self) -> bool:
        """Whether a program's call returns only after its last host sync."""
        return self.platform == "gpu"

    @property
    def scans_in_place(self) -> bool:
        """Whether a matmul under `lax.scan` reads its layer of a stack where it lies.

        XLA's matmul on a CPU copies the layer in every step. On a GPU, some versions of XLA do so too, and the others
        allocate the whole stack again to tune the matmul.
        """
        return self.platform == "tpu" or bool(self.native)

    @property
    def before_ampere(self) -> bool:
        """Whether it is a GPU such as a T4, with no bfloat16 and with no matmul that XLA fuses other work into."""
        major = str(getattr(self.device, "compute_capability", "")).partition(".")[0]
        return major.isdigit() and int(major) < 8

    def jax_bytes(self) -> int:
        """The memory that JAX may use, of which some may be taken."""
        limit = (self.device.memory_stats() or {}).get("bytes_limit")
        return limit or psutil.virtual_memory().total // len(self.local)

    def total_bytes(self) -> int:
        return (self.platform == "gpu" and gpu_memory.card_bytes(self.device)) or self.jax_bytes()

    def budget(self, free: int, utilization: float | None) -> int:
        """The bytes that an engine may use, of so many that are `free`."""
        if utilization is None:
            if self.platform != "gpu" or gpu_memory.user_set_fraction():
                return free
            return min(free, int(gpu_memory.DEFAULT_UTILIZATION * self.total_bytes()))
        share = self.jax_bytes() / self.total_bytes()
        if utilization > share + _SHARE_ROUNDING:
            raise InvalidArgumentError(
                f"gpu_memory_utilization is {utilization}, but JAX has started with {share:.2f} of the device; lower "
                f"it, or restart with {gpu_memory.FRACTION_VARIABLE}={utilization}"
            )
        return min(free, int(utilization * self.total_bytes()))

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
        if overflows_float16:
            return "float32" if self.before_ampere else "bfloat16"
        return "float16" if self.platform == "gpu" and (self.before_ampere or stored == "float16") else "bfloat16"

    def pool_bytes(self, spare: int, context_bytes: int) -> int:
        """The default pool. A CPU's memory is shared with all else, so it gets 1 GiB, or one context up to 4."""
        if self.platform == "cpu":
            # A power of two, or each start would find another size and miss the compilation cache.
            share = GIB // len(self.devices)
            return min(max(context_bytes, share), 4 * share, 2 ** spare.bit_length() // 4)
        return int(0.9 * spare)

    def require(self, what: str, size: int, free: int) -> None:
        if size > free:
            raise OutOfMemoryError(
                f"too little memory on {self.device.device_kind} for {what}: {size / GIB:.2f} GiB are needed, but "
                f"{max(free, 0) / GIB:.2f} are free"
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


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()


def delete(arrays: Any) -> None:
    """Frees them now, whoever still refers to them."""
    for array in jax.tree.leaves(arrays):
        if not array.is_deleted():
            array.delete()
