"""The copy and matmul instructions that the Mosaic GPU kernels use on each generation of GPU.

All hold a matmul's result in the same registers, so everything between the matmuls is shared.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.backend import get_default_device
from jaxtyping import Array, Bool, Float, Int

Ref = Any
Matrix = Float[Array, "rows columns"]

# Shared memory is swizzled in pieces of 8 rows by 128 bytes, and a copy moves whole pieces.
# So rows are addressed in bands of 8.
ROW_ALIGNMENT = 8
SWIZZLE_COLUMNS = 64


class Generation(Protocol):
    """The instructions of one generation. Every buffer is swizzled shared memory."""

    def signals(self, count: int, copies: int) -> Any:
        """Scratch for `count` signals, each of which is given when `copies` copies have completed."""

    def fetch(self, source: Ref, buffer: Ref, signals: Ref, index: Any) -> None:
        """Starts a copy into shared memory, once all warps have got here."""

    def wait(self, signals: Ref, index: Any, later: int = 0, begun: Bool[Array, ""] | bool = True) -> None:
        """Awaits a signal's copies. If `begun`, at least `later` more were started after them, and may go on."""

    def slots(self, keys: int) -> Int[Array, "keys columns"]:
        """Each entry's row in one strip of a step's values, in a layout that can load and store such a strip."""

    def publish(self) -> None:
        """Puts the stores to shared memory before the matmuls and copies that follow."""

    def scores(self, queries: Ref, keys: Ref) -> Matrix:
        """`queries @ keys.T`. This warp reads neither buffer afterwards."""

    def add_product(self, total: Matrix, weights: Matrix, values: Ref) -> Matrix:
        """`total + weights @ values`, with the weights narrowed. This warp does not read the buffer afterwards."""

    def store_bands(self, buffer: Ref, bands: Any, place: Callable[[Any], Ref]) -> None:
        """Writes the buffer's first bands, each to its `place`, and is done with the buffer."""


class _Tma:
    """TMA copies, which complete barriers. Mosaic has no other copy from Hopper on."""

    def signals(self, count: int, copies: int) -> Any:
        return plgpu.Barrier(num_arrivals=copies, num_barriers=count)

    def fetch(self, source: Ref, buffer: Ref, signals: Ref, index: Any) -> None:
        plgpu.copy_gmem_to_smem(source, buffer, signals.at[index])

    def wait(self, signals: Ref, index: Any, later: int = 0, begun: Bool[Array, ""] | bool = True) -> None:
        plgpu.barrier_wait(signals.at[index])

    def publish(self) -> None:
        plgpu.commit_smem()  # TMA and `wgmma` go through the async proxy, which needs this fence.

    def store_bands(self, buffer: Ref, bands: Any, place: Callable[[Any], Ref]) -> None:
        pl.loop(0, bands)(lambda band: plgpu.copy_smem_to_gmem(_band(buffer, band), place(band)))
        # The next block takes over this shared memory, so the copies must be done before this one ends.
        plgpu.wait_smem_to_gmem(0)


class Hopper(_Tma):
    """TMA copies, and `wgmma`, which reads its operands from shared memory."""

    def slots(self, keys: int) -> Int[Array, "keys columns"]:
        return iota((keys, SWIZZLE_COLUMNS), 0)

    def scores(self, queries: Ref, keys: Ref) -> Matrix:
        def multiply(accumulator: Ref) -> Matrix:
            plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
            return accumulator[...]  # Reading an accumulator awaits its matmul.

        return pl.run_scoped(multiply, plgpu.ACC((queries.shape[0], keys.shape[0]), jnp.float32))

    def add_product(self, total: Matrix, weights: Matrix, values: Ref) -> Matrix:
        narrow = weights.astype(values.dtype)
        # `run_state` awaits the matmul before it returns the accumulator's value.
        return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, narrow, values))(plgpu.ACC.init(total))


class Ampere:
    """`cp.async` copies, which are awaited by their age, and `mma`, which takes its operands in registers."""

    def signals(self, count: int, copies: int) -> Any:
        return ()

    def fetch(self, source: Ref, buffer: Ref, signals: Ref, index: Any) -> None:
        plgpu.copy_gmem_to_smem(source, buffer, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)  # type: ignore[call-arg]

    def wait(self, signals: Ref, index: Any, later: int = 0, begun: Bool[Array, ""] | bool = True) -> None:
        # A thread awaits all but its latest copies, whose number is a constant. The warps then join, so that each
        # sees the others' parts.
        def all_but(latest: int) -> Callable[[], None]:
            return lambda: plgpu.wait_gmem_to_smem(latest)  # type: ignore[attr-defined]

        all_but(later)() if begun is True else lax.cond(begun, all_but(later), all_but(0))

    def slots(self, keys: int) -> Int[Array, "keys columns"]:
        # A step may have fewer keys than a matmul's result has rows.
        return plgpu.broadcasted_iota(jnp.int32, (keys, SWIZZLE_COLUMNS), 0, layout=_by_bands())

    def publish(self) -> None:
        """The warps join after every store, and there is no async proxy."""

    def scores(self, queries: Ref, keys: Ref) -> Matrix:
        scores = jnp.zeros((queries.shape[0], keys.shape[0]), jnp.float32)
        return plgpu.mma(scores, queries[...], keys.transpose((1, 0))[...])  # type: ignore[attr-defined]

    def add_product(self, total: Matrix, weights: Matrix, values: Ref) -> Matrix:
        return plgpu.mma(total, _as_left_operand(weights, values.dtype), values[...])  # type: ignore[attr-defined]

    def store_bands(self, buffer: Ref, bands: Any, place: Callable[[Any], Ref]) -> None:
        @pl.loop(0, bands)
        def store_band(band: Any) -> None:
            rows = plgpu.load(_band(buffer, band), layout=_by_bands(), optimized=False)  # type: ignore[call-arg]
            plgpu.store(place(band), rows, optimized=False)  # type: ignore[attr-defined]


class Blackwell(_Tma, Ampere):
    """Hopper's copies and Ampere's `mma`: Blackwell has no `wgmma`, and Mosaic refuses `cp.async` for it."""

    def fetch(self, source: Ref, buffer: Ref, signals: Ref, index: Any) -> None:
        # `mma` loads its operands through the generic proxy, and this copy overwrites them through the async one.
        self.publish()
        super().fetch(source, buffer, signals, index)


def iota(shape: tuple[int, ...], axis: int) -> Int[Array, "rows columns"]:
    """An iota, broadcast from one axis. In a 2-D iota LLVM misses that entries repeat, and spills registers."""
    return lax.broadcast_in_dim(count_along(shape[axis], axis), shape, [axis])


def count_along(length: int, axis: int) -> Int[Array, " length"]:
    """`arange(length)`, spread over the threads as that axis of a matmul's result is."""
    return plgpu.broadcasted_iota(jnp.int32, (length,), 0, layout=plgpu.Layout.WGMMA.reduce(1 - axis))


def _as_left_operand(result: Matrix, dtype: jnp.dtype) -> Matrix:
    """Casts `mma`'s result to its left operand.

    A thread holds the same entries of both, but Mosaic has no such cast.
    """
    layout = plgpu.Layout.MMA_LHS(dtype)  # type: ignore[attr-defined]

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,), return_type=plgpu.ShapeDtypeStruct(result.shape, dtype, layout=layout)
    )
    def regroup(_: Any, x: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        # Narrowed in here, since a body that computes nothing is folded away, and its change of layout with it.
        narrow = x.astype(mgpu.utils.dtype_to_ir_type(dtype))
        registers = narrow.registers.reshape(layout.to_mgpu().registers_shape(x.shape))
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return regroup(result)


def _by_bands() -> Any:
    """A layout in which a warp has two rows of each band, and a thread four neighbours."""
    tiling = plgpu.Tiling(((ROW_ALIGNMENT, SWIZZLE_COLUMNS), (2, SWIZZLE_COLUMNS), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def _band(buffer: Ref, band: Any) -> Ref:
    return buffer.at[pl.ds(band * ROW_ALIGNMENT, ROW_ALIGNMENT)]


class Gpu(NamedTuple):
    """A GPU's instructions, its cores, and the most bytes of shared memory that a block may have."""

    generation: Generation
    cores: int
    shared_bytes: int


GENERATIONS: dict[str, Generation] = {"8": Ampere(), "9": Hopper(), "10": Blackwell(), "12": Blackwell()}
H100 = Gpu(GENERATIONS["9"], cores=132, shared_bytes=227 << 10)
# The interpreter has only Hopper's instructions, and runs a block at a time, so nothing is gained by splitting keys.
INTERPRETED = H100._replace(cores=0)


def generation_of(device: jax.Device) -> Generation | None:
    # An AMD GPU has this attribute too, with a value such as "gfx942".
    return GENERATIONS.get(str(getattr(device, "compute_capability", "")).partition(".")[0])


def unsupported_device(device: jax.Device) -> str | None:
    """Why a Mosaic GPU kernel cannot run on this device, or None if it can."""
    capability = getattr(device, "compute_capability", None)
    found = f"{device.device_kind} ({capability})" if capability else device.device_kind
    generation = generation_of(device)
    if generation is None:
        supported = "8.x, 9.x, 10.x or 12.x (Ampere to Blackwell)"
        return f"it needs an NVIDIA GPU of compute capability {supported}, but the device is {found}"
    if isinstance(generation, Ampere) and jax.__version_info__ < (0, 12, 1):
        return f"on {found} it needs jax 0.12.1, but this is {jax.__version__} (upgrade, on Python 3.12)"
    return None


def gpu_of(device: jax.Device) -> Gpu:
    """Describes a device. One that is no supported GPU counts as an H100, as it does for Mosaic."""
    if (generation := generation_of(device)) is None:
        return H100
    return Gpu(generation, device.core_count, getattr(device, "shared_memory_per_block_optin", H100.shared_bytes))


def target_gpu() -> Gpu:
    """The GPU that Mosaic will compile for: the default device if it is of the mesh's kind, and otherwise a Hopper."""
    device, meshed = get_default_device(), jax.sharding.get_abstract_mesh().abstract_device
    return H100 if meshed is not None and meshed.device_kind != device.device_kind else gpu_of(device)


def missing_interpreter() -> str | None:
    """Why the installed jax cannot interpret these kernels, or None if it can."""
    if jax.__version_info__ < (0, 12):
        return f"its interpreter needs jax 0.12, but this is {jax.__version__} (upgrade, on Python 3.12)"
    return None


def interpreter() -> Any:
    """The interpreter's parameters, imported lazily: the module is private, and a real GPU should not depend on it."""
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams()
