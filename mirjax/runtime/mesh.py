"""How arrays lie on an engine's mesh.

A program sees one device's block of each array, so the code for one device serves for any number. What goes in and
comes out has a block for each replica on its first axis. Caches have one for each of a replica's heads too.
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
# A device's replica, and its place among those that split the heads.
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
        """Whole on every device."""
        return NamedSharding(self.mesh, PartitionSpec())

    @functools.cached_property
    def processes(self) -> list[int]:
        return sorted({getattr(device, "process_index", 0) for device in self.devices})

    @functools.cached_property
    def seats(self) -> dict[Any, Seat]:
        """Those of this process's devices."""
        seats = {device: (n // self.split.devices, n % self.split.tensor) for n, device in enumerate(self.devices)}
        own = (device for device in seats if not self.processes[1:] or device.process_index == jax.process_index())
        return {device: seats[device] for device in own}

    def spread(self, blocks: Any, spec: PartitionSpec = BY_REPLICA) -> Any:
        """The shapes of whole arrays, from those of one device's blocks."""

        def whole(block: Any) -> jax.ShapeDtypeStruct:
            names = (() if each is None else (each,) if isinstance(each, str) else each for each in spec)
            ways = [math.prod(self.mesh.shape[name] for name in own) for own in names]
            shape = np.multiply(block.shape, [*ways, *[1] * (len(block.shape) - len(ways))]).tolist()
            return jax.ShapeDtypeStruct(tuple(shape), block.dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(whole, blocks)

    def join(self, by_replica: Sequence[Any]) -> Any:
        """A program's input, from each replica's on the host."""
        return jax.tree.map(lambda *blocks: np.concatenate(blocks), *by_replica) if by_replica[1:] else by_replica[0]

    def fetch(self, arrays: Any) -> Any:
        """On the host, with a new first axis for the replicas. Every process must ask, and each gets all."""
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
        """Those that this process holds."""
        return {self.seats[shard.device]: shard.data for shard in array.addressable_shards}

    def assemble(self, like: jax.ShapeDtypeStruct, block: Callable[[Seat], Any]) -> jax.Array:
        """An array from the blocks of this process. Where one is None, it is zeros."""
        shape = like.sharding.shard_shape(like.shape)
        arrays = [
            jnp.zeros(shape, like.dtype, device=device) if (own := block(seat)) is None else jax.device_put(own, device)
            for device, seat in self.seats.items()
        ]
        return jax.make_array_from_single_device_arrays(like.shape, like.sharding, arrays)

    def replica(self, index: int) -> "Grid":
        """One replica's devices as a grid of their own."""
        devices = self.devices[index * self.split.devices :][: self.split.devices]
        return Grid(devices, Split(devices=len(devices), tensor=self.split.tensor))

    def share(self, frame: np.ndarray) -> np.ndarray:
        """Every process gives a vector of one size, and gets a row for each of them."""
        sharding = NamedSharding(self.mesh, PartitionSpec(AXES))
        rows = jax.make_array_from_callback((len(self.devices), len(frame)), sharding, lambda _: frame[None])
        owners = [device.process_index for device in self.devices]
        return np.asarray(_gathered(self.sharding)(rows))[[owners.index(process) for process in self.processes]]


@functools.cache
def _gathered(sharding: NamedSharding) -> Callable[[Any], Any]:
    return jax.jit(lambda arrays: arrays, out_shardings=sharding)
