"""Transports for KV-cache pages between two engines' devices. A parcel is offered under a ticket, and taken once."""

import time
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mirjax.runtime.kv_transfer import Parcel

_POLL_S = 0.0005


class Direct:
    """The transport within one process, shared by both engines. `kv_transfer.insert` copies with `jax.device_put`."""

    def __init__(self) -> None:
        self._offered: dict[int, Parcel] = {}
        self._closed = False

    def offer(self, ticket: int, parcel: Parcel) -> None:
        self._offered[ticket] = parcel
        if self._closed:
            self.close()

    def take(self, ticket: int, shapes: Parcel, check: Callable[[], None]) -> Parcel:
        return self._offered.pop(ticket)

    def close(self) -> None:
        self._closed = True
        self._offered.clear()


class Transfer:
    """The transport between processes, on `jax.experimental.transfer`. Each process has one.

    It sends shard to shard, so unless the two engines are sharded `alike`, a parcel passes through one device at each
    end.
    """

    def __init__(self, device: Any, host: str, *, alike: bool) -> None:
        from jax.experimental import transfer

        any_port = f"[{host}]:0" if ":" in host else f"{host}:0"
        self._server: Any = transfer.start_transfer_server(device.client, any_port, [any_port])
        self._alike = alike
        self._connection: Any = None

    @property
    def address(self) -> str:
        return self._server.address()

    def connect(self, address: str) -> None:
        self._connection = self._server.connect(address)

    def offer(self, ticket: int, parcel: Parcel) -> None:
        self._server.await_pull(ticket, jax.tree.map(lambda leaf: jax.device_put(leaf, self._sharding(leaf)), parcel))

    def take(self, ticket: int, shapes: Parcel, check: Callable[[], None]) -> Parcel:
        """Pulls a parcel. A pull from a dead process never ends, so this polls `check`, which raises to give up."""
        shapes = jax.tree.map(lambda leaf: leaf.update(sharding=self._sharding(leaf)), shapes)
        parcel = self._connection.pull(ticket, shapes)
        for array in jax.tree.leaves(parcel):
            while not array.is_ready():
                check()
                time.sleep(_POLL_S)
        return jax.block_until_ready(parcel)

    def close(self) -> None:
        """Drops the server, and with it any parcel that was offered but not taken."""
        self._server = self._connection = None

    def _sharding(self, array: Any) -> Any:
        first = Mesh(array.sharding.mesh.devices.ravel()[:1], ("first",))
        return array.sharding if self._alike else NamedSharding(first, PartitionSpec())


Carrier = Direct | Transfer
