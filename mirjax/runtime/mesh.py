"""Shards arrays over an engine's mesh, and gathers them back.

A program sees one device's block of each array, so the same code runs on any number of devices. Inputs and outputs are
sharded by replica on their first axis. The KV cache is also sharded by head within a replica.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mirjax.config.parallel import AXES, REPLICA_AXES, Split

BY_REPLICA = PartitionSpec(REPLICA_AXES)
# A device's replica index and its tensor-parallel rank.
Seat = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Grid:
    """The `devices` of a `split`, in the order of its mesh. Some may belong to other processes."""

    devices: tuple[Any, ...]
    split: Split = dataclasses.field(default_factory=Split)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices).reshape(self.split.mesh_shape), AXES)

    @property
    def sharding(self) -> NamedSharding:
        """The fully replicated sharding."""
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def processes(self) -> list[int]:
        return sorted({getattr(device, "process_index", 0) for device in self.devices})

    @functools.cached_property
    def seats(self) -> dict[Any, Seat]:
        """The replica and tensor-parallel rank of each of this process's devices."""
        seats = {device: (n // self.split.devices, n % self.split.tensor) for n, device in enumerate(self.devices)}
        local = (device for device in seats if not self.processes[1:] or device.process_index == jax.process_index())
        return {device: seats[device] for device in local}

    def spread(self, blocks: Any, spec: PartitionSpec = BY_REPLICA) -> Any:
        """The global shapes and shardings of arrays, given the shapes of one device's blocks."""

        def whole(block: Any) -> jax.ShapeDtypeStruct:
            names = (() if entry is None else (entry,) if isinstance(entry, str) else entry for entry in spec)
            ways = [math.prod(self.mesh.shape[name] for name in axes) for axes in names]
            shape = np.multiply(block.shape, [*ways, *[1] * (len(block.shape) - len(ways))]).tolist()
            return jax.ShapeDtypeStruct(tuple(shape), block.dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(whole, blocks)

    def join(self, by_replica: Sequence[Any]) -> Any:
        """Concatenates the replicas' host arrays into one program input."""
        return jax.tree.map(lambda *blocks: np.concatenate(blocks), *by_replica) if by_replica[1:] else by_replica[0]

    def fetch(self, arrays: Any) -> Any:
        """Copies arrays to the host, with a new first axis for replicas. Every process must call it, and gets all."""
        if self.processes[1:]:
            arrays = _gathered(self.sharding)(arrays)
        leaves, structure = jax.tree.flatten(arrays)
        if self.devices[0].platform != "cpu":
            for leaf in leaves:
                leaf.copy_to_host_async()  # So that the transfers overlap.
        return jax.tree.unflatten(
            structure, [np.asarray(leaf).reshape(self.split.replicas, -1, *leaf.shape[1:]) for leaf in leaves]
        )

    def blocks(self, array: jax.Array) -> dict[Seat, jax.Array]:
        """The array's shards on this process's devices."""
        return {self.seats[shard.device]: shard.data for shard in array.addressable_shards}

    def assemble(self, like: jax.ShapeDtypeStruct, block: Callable[[Seat], Any]) -> jax.Array:
        """Builds a global array from this process's shards. A shard that is None is filled with zeros."""
        shape = like.sharding.shard_shape(like.shape)
        arrays = [
            jnp.zeros(shape, like.dtype, device=device)
            if (shard := block(seat)) is None
            else jax.device_put(shard, device)
            for device, seat in self.seats.items()
        ]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, arrays)

    def replica(self, index: int) -> "Grid":
        """One replica's devices as a grid of their own."""
        devices = self.devices[index * self.split.devices :][: self.split.devices]
        return Grid(devices, Split(devices=len(devices), tensor=self.split.tensor))

    def share(self, frame: np.ndarray) -> np.ndarray:
        """All-gathers a vector of one size from every process, as one row per process."""
        sharding = NamedSharding(self.mesh, PartitionSpec(AXES))
        rows = jax.make_array_from_callback((len(self.devices), len(frame)), sharding, lambda _: frame[None])
        owners = [device.process_index for device in self.devices]
        return np.asarray(_gathered(self.sharding)(rows))[[owners.index(process) for process in self.processes]]


@functools.cache
def _gathered(sharding: NamedSharding) -> Callable[[Any], Any]:
    return jax.jit(lambda arrays: arrays, out_shardings=sharding)
