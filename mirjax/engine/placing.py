"""Chooses an engine's devices and their parallel layout, from its config and any mesh that the caller gave."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from mirjax.config import EngineConfig
from mirjax.config.parallel import Split
from mirjax.models import Model
from mirjax.runtime import Placement
from mirjax.types.errors import InvalidArgumentError

# Axis names that are recognised in a caller's mesh. Any other axis shards the model.
_REPLICA_NAMES = ("data", "replica", "batch", "dp", "fsdp", "peer")
_EXPERT_NAMES = ("expert", "ep")


def place(config: EngineConfig, models: Sequence[Model], mesh: Mesh | None = None) -> Placement:
    """Chooses the devices. `models` are the target and any draft model, from `empty_model`."""
    if mesh is None:
        split = divide(config, models)
        return Placement(_devices(split, config), split)
    if not isinstance(mesh, Mesh):
        raise InvalidArgumentError(f"mesh must be a jax.sharding.Mesh, but is {mesh!r:.80}")
    names = [str(name).lower() for name in mesh.axis_names]
    replicas, experts = (
        math.prod(size for name, size in zip(names, mesh.devices.shape, strict=True) if name in known)
        for known in (_REPLICA_NAMES, _EXPERT_NAMES)
    )
    config = config.replace(
        data_parallel_size=config.data_parallel_size or replicas,
        expert_parallel_size=config.expert_parallel_size or (experts if models[0].expert_parallel_sizes()[1:] else 1),
    )
    order = sorted(range(len(names)), key=lambda n: (names[n] not in _REPLICA_NAMES, names[n] not in _EXPERT_NAMES))
    placement = Placement(tuple(mesh.devices.transpose(order).flat), divide(config, models, mesh.size))
    if not any(device.process_index == jax.process_index() for device in placement.devices):
        raise InvalidArgumentError("the mesh has no device of this process; build the engine only where it has some")
    return placement


def divide(config: EngineConfig, models: Sequence[Model], devices: int | None = None) -> Split:
    """Chooses the parallel sizes, to use exactly `devices` devices, or else as few as the config allows."""
    tensors = sorted(set.intersection(*(set(model.tensor_parallel_sizes()) for model in models)))
    mixtures = [set(sizes) for model in models if (sizes := model.expert_parallel_sizes())[1:] or model is models[0]]
    replicas, experts, tensor = (
        config.data_parallel_size or 1,
        config.expert_parallel_size or 1,
        config.tensor_parallel_size,
    )
    groups = sorted(set.intersection(*mixtures))
    _require("tensor_parallel_size", tensor or 1, tensors, "does not divide this model's heads")
    _require("expert_parallel_size", experts, groups, "does not divide its experts" if groups[1:] else "needs experts")

    def experts_fit(per_replica: int, experts: int) -> bool:
        """Whether the expert groups divide evenly over one replica's devices, or over several whole replicas."""
        return per_replica % experts == 0 or (experts % per_replica == 0 and replicas % (experts // per_replica) == 0)

    if devices is None:
        per_replica = next(count for count in itertools.count(tensor or 1, tensor or 1) if experts_fit(count, experts))
    else:
        problem = f"does not divide the mesh's {devices} devices"
        _require("data_parallel_size", replicas, [n for n in range(1, devices + 1) if devices % n == 0], problem)
        per_replica, problem = devices // replicas, f"does not suit {replicas} replicas on the mesh's {devices} devices"
        _require("expert_parallel_size", experts, [size for size in groups if experts_fit(per_replica, size)], problem)
        heads_divide = per_replica in tensors and tensor in (None, per_replica)
        if not groups[1:] and not heads_divide:
            raise InvalidArgumentError(
                f"the mesh gives each of {replicas} replicas {per_replica} devices, but this model's heads divide "
                f"among {_listed([tensor] if tensor else tensors)}; change the mesh, "
                "or set data_parallel_size to fill it"
            )
        _require("tensor_parallel_size", tensor or 1, [size for size in tensors if per_replica % size == 0], problem)
    return Split(replicas, per_replica, tensor or max(size for size in tensors if per_replica % size == 0), experts)


def _devices(split: Split, config: EngineConfig) -> tuple[Any, ...]:
    """This process's devices if they are enough. Otherwise the devices of all processes, which form one engine."""
    first = Placement.default(config.gpu_memory_utilization).device
    if split.size == 1:
        return (first,)
    local, all_devices = jax.local_devices(backend=first.platform), jax.devices(first.platform)
    if split.size > len(all_devices):
        fix = "set JAX_NUM_CPU_DEVICES" if first.platform == "cpu" else "call jax.distributed.initialize() on each host"
        raise InvalidArgumentError(
            f"the parallel sizes need {split.size} devices, but JAX has {len(all_devices)}; lower them, or {fix} first"
        )
    if len(local) < split.size < len(all_devices):
        raise InvalidArgumentError(
            f"the parallel sizes need {split.size} devices, but an engine takes up to this process's {len(local)} or "
            f"all {len(all_devices)}; change data_parallel_size, or pass a mesh"
        )
    if split.size == len(all_devices) and first.platform == "tpu":
        # Neighbours in the mesh are then neighbours in the slice.
        return tuple(
            np.ravel(mesh_utils.create_device_mesh(split.mesh_shape, all_devices, allow_split_physical_axes=True))
        )
    return tuple((local if split.size <= len(local) else all_devices)[: split.size])


def _require(name: str, size: int, valid: Sequence[int], problem: str) -> None:
    if size not in valid:
        raise InvalidArgumentError(f"{name}={size} {problem}; use {_listed(valid)}")


def _listed(sizes: Sequence[int]) -> str:
    return " or ".join(filter(None, (", ".join(map(str, sizes[:-1])), str(sizes[-1]))))
