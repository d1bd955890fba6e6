"""How an engine is divided among devices. Its mesh has the four `AXES`, and one device is a mesh of one."""

import dataclasses

# Replicas lie along the first two, and those along `peer` share one set of experts. A replica's devices lie along the
# last two, and those along `expert` differ only in their experts.
AXES = ("data", "peer", "expert", "tensor")
REPLICA_AXES, EXPERT_AXES, TENSOR_AXIS = AXES[:2], AXES[1:], AXES[3]


@dataclasses.dataclass(frozen=True)
class Split:
    """`replicas` of `devices` each. Attention, MLPs and the vocabulary are cut `tensor` ways within a replica.

    The experts are dealt into `experts` groups over the devices of `EXPERT_AXES`, in order. Where that gives a group
    several devices, each of its experts is cut `within_expert` ways.
    """

    replicas: int = 1
    devices: int = 1
    tensor: int = 1
    experts: int = 1

    @property
    def peers(self) -> int:
        return max(self.experts // self.devices, 1)

    @property
    def within_expert(self) -> int:
        return self.peers * self.devices // self.experts

    @property
    def mesh_shape(self) -> tuple[int, int, int, int]:
        return self.replicas // self.peers, self.peers, self.devices // self.tensor, self.tensor

    @property
    def size(self) -> int:
        return self.replicas * self.devices
