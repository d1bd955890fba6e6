"""The device mesh for data, tensor and expert parallelism. It always has the four `AXES`, even on one device."""

import dataclasses

# Data-parallel replicas lie along `data` and `peer`. Those along `peer` hold one copy of the experts between them.
# One replica's devices lie along `expert` and `tensor`. Those along `expert` differ only in their experts.
AXES = ("data", "peer", "expert", "tensor")
REPLICA_AXES, EXPERT_AXES, TENSOR_AXIS = AXES[:2], AXES[1:], AXES[3]


@dataclasses.dataclass(frozen=True)
class Split:
    """How a model is sharded over the mesh.

    Attributes:
        replicas: The data-parallel size.
        devices: The number of devices in one replica.
        tensor: The tensor-parallel size: the shards of attention, the MLPs and the vocabulary within a replica.
        experts: The expert-parallel size: the groups of experts, which lie in order along `EXPERT_AXES`.
    """

    replicas: int = 1
    devices: int = 1
    tensor: int = 1
    experts: int = 1

    @property
    def peers(self) -> int:
        """The number of replicas that hold one copy of the experts between them."""
        return max(self.experts // self.devices, 1)

    @property
    def within_expert(self) -> int:
        """The shards of each expert, which is the number of devices that its group has."""
        return self.peers * self.devices // self.experts

    @property
    def mesh_shape(self) -> tuple[int, int, int, int]:
        """The sizes of `AXES`."""
        return self.replicas // self.peers, self.peers, self.devices // self.tensor, self.tensor

    @property
    def size(self) -> int:
        """The total number of devices."""
        return self.replicas * self.devices
