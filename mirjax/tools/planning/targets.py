"""The accelerators that `--target` can compile for without the hardware, and a placement on such devices."""

import dataclasses
import importlib.util
import os
import types
from typing import Any, NamedTuple

from jax.experimental import topologies

from mirjax.config.parallel import Split
from mirjax.runtime import Placement, gpu_memory
from mirjax.tools.planning.peaks import peaks_of
from mirjax.types.errors import InvalidArgumentError, MirjaxError

_MIB = 2**20
_CUDA_PLUGINS = "jax_cuda12_plugin", "jax_cuda13_plugin"


class GpuFacts(NamedTuple):
    """A GPU's compute capability, its cores, and each core's threads and KiB of shared memory."""

    capability: tuple[int, int]
    cores: int
    threads: int
    shared_kib: int

    @property
    def most_shared_bytes(self) -> int:
        """The most shared memory for one block. From Ampere on, the driver reserves 1 KiB."""
        return (self.shared_kib - (1 if self.capability[0] >= 8 else 0)) << 10


@dataclasses.dataclass(frozen=True)
class Target:
    """One kind of accelerator. A GPU has the facts `gpu`, and a TPU the name of a `slice` of four.

    Attributes:
        memory: The bytes that a program can allocate, which is a little less than the maker's figure.
        cache: The bytes of the cache that all cores share.
    """

    name: str
    device_kind: str
    memory: int
    cache: int = 0
    gpu: GpuFacts | None = None
    slice: str = ""

    @property
    def platform(self) -> str:
        return "tpu" if self.gpu is None else "gpu"

    def missing_compiler(self) -> str | None:
        """What to install in order to compile for this target, or None if nothing is missing."""
        if self.gpu is None:
            return (
                None if importlib.util.find_spec("libtpu") else "compiling for a TPU needs libtpu; install mirjax[tpu]"
            )
        if any(map(importlib.util.find_spec, _CUDA_PLUGINS)):
            return None
        return "compiling for a GPU needs JAX's CUDA plugin, which needs no GPU; install mirjax[cuda12]"

    def environment(self) -> dict[str, str]:
        """The environment variables that let its compiler load with no device. Set them before JAX starts."""
        if self.gpu is not None:
            return {"JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "MOSAIC_GPU_DUMP_PTXAS": "1"}
        return {
            "TPU_SKIP_MDS_QUERY": "1",  # Or libtpu asks the cloud's metadata server what machine it is on.
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_ACCELERATOR_TYPE": self.slice,
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }

    def devices(self, count: int) -> tuple[Any, ...]:
        """Compile-only JAX devices. If the compiler is not installed, they are only descriptions."""
        if self.missing_compiler():
            return self.descriptions(count)
        os.environ.update(self.environment())
        try:
            if self.gpu is None:
                found = topologies.get_topology_desc(f"{self.name}:2x{max(count // 2, 2)}", "tpu")
            else:
                description = self._target_config(self.gpu)
                found = topologies.get_topology_desc(
                    self.name, "cuda", target_config=description, topology=f"1x1x{count}"
                )
        except (RuntimeError, NotImplementedError) as error:
            raise MirjaxError(f"the compiler for {self.name} did not load ({error}); try a new process") from error
        return tuple(found.devices[:count])

    def descriptions(self, count: int) -> tuple[Any, ...]:
        """Objects with the attributes of a device that decide an engine's defaults."""
        return tuple(_Described(self, number) for number in range(count))

    def _target_config(self, gpu: GpuFacts) -> str:
        major, minor = gpu.capability
        extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
        facts = {
            "core_count": gpu.cores,
            "fpus_per_core": 128,
            "clock_rate_ghz": 1.98,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": gpu.threads,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "registers_per_block_limit": 2**16,
            "registers_per_core_limit": 2**16,
            "shared_memory_per_block": 48 << 10,
            "shared_memory_per_block_optin": gpu.most_shared_bytes,
            "shared_memory_per_core": gpu.shared_kib << 10,
            "l2_cache_size": self.cache,
            "memory_bandwidth": int(peaks_of(self.device_kind).bandwidth or 0),
            "device_memory_size": self.memory,
        }
        info = " ".join(f"{key}: {value}" for key, value in facts.items())
        return (
            f"gpu_device_info {{ {info} cuda_compute_capability {{ major: {major} minor: {minor} {extension} }} }} "
            f'platform_name: "CUDA" device_description_str: "{self.device_kind}" '
            "dnn_version_info { major: 9 minor: 10 }"
        )


TARGETS = {
    target.name: target
    for target in (
        Target("h100", "NVIDIA H100 80GB HBM3", 81_000 * _MIB, 50 * _MIB, GpuFacts((9, 0), 132, 2048, 228)),
        Target("a100", "NVIDIA A100-SXM4-80GB", 81_000 * _MIB, 40 * _MIB, GpuFacts((8, 0), 108, 2048, 164)),
        Target("l4", "NVIDIA L4", 22_500 * _MIB, 48 * _MIB, GpuFacts((8, 9), 58, 1536, 100)),
        Target("t4", "Tesla T4", 14_900 * _MIB, 4 * _MIB, GpuFacts((7, 5), 40, 1024, 64)),
        Target("b200", "NVIDIA B200", 182_000 * _MIB, 126 * _MIB, GpuFacts((10, 0), 148, 2048, 228)),
        Target("v5e", "TPU v5 lite", 16_100 * _MIB, slice="v5litepod-4"),
        Target("v6e", "TPU v6 lite", 31_950 * _MIB, slice="v6e-4"),
    )
}


def find_target(name: str) -> Target:
    if (target := TARGETS.get(name.strip().lower())) is None:
        raise InvalidArgumentError(f"unknown target {name!r}; use one of {', '.join(TARGETS)}")
    return target


@dataclasses.dataclass(frozen=True)
class AbsentPlacement(Placement):
    """A placement on compile-only devices of a `target`. `claimed` is the share of memory that JAX would take."""

    target: Target = TARGETS["h100"]
    claimed: float = 1.0

    @staticmethod
    def on(target: Target, split: Split, gpu_memory_utilization: float | None = None) -> "AbsentPlacement":
        share = float(gpu_memory.user_set_fraction() or gpu_memory_utilization or gpu_memory.DEFAULT_UTILIZATION)
        return AbsentPlacement(target.devices(split.size), split, target, share if target.gpu else 1.0)

    def total_bytes(self) -> int:
        return self.target.memory

    def jax_bytes(self) -> int:
        return int(self.claimed * self.target.memory)

    def free_bytes(self) -> int:
        return self.jax_bytes()


class _Described:
    """Stands in for a JAX device where the target's compiler is not installed."""

    client = types.SimpleNamespace(runtime_type="compile_only_runtime")

    def __init__(self, target: Target, number: int) -> None:
        self.id, self.platform, self.device_kind = number, target.platform, target.device_kind
        if target.gpu is not None:
            self.compute_capability = "{}.{}".format(*target.gpu.capability)
            self.core_count, self.shared_memory_per_block_optin = target.gpu.cores, target.gpu.most_shared_bytes
