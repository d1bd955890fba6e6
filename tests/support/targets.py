"""Compiles for TPUs and GPUs that are not there.

The compilers read their settings once, when they load, so `in_compiler_process` runs each job in a new process.
"""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

TPUS = {"v5e": "v5litepod-4", "v6e": "v6e-4"}
# Name, compute capability, cores, threads a core, shared memory a core and its opt-in limit for a block.
GPUS = {
    "h100": (
        "NVIDIA H100 80GB HBM3",
        "major: 9 feature_extension: ACCELERATED_FEATURES",
        132,
        2048,
        233472,
        232448,
    ),
    "b200": ("NVIDIA B200", "major: 10 feature_extension: ACCELERATED_FEATURES", 148, 2048, 233472, 232448),
    "a100": ("NVIDIA A100-SXM4-80GB", "major: 8", 108, 2048, 167936, 166912),
    "l4": ("NVIDIA L4", "major: 8 minor: 9", 58, 1536, 102400, 101376),
    "t4": ("Tesla T4", "major: 7 minor: 5", 40, 1024, 65536, 65536),
}


def device_of(target):
    return devices_of(target, 1)[0]


def devices_of(target, count):
    if target in TPUS:
        topology = f"{target}:2x{max(count // 2, 2)}"
        return tuple(topologies.get_topology_desc(platform="tpu", topology_name=topology).devices[:count])
    name, capability, cores, threads, shared, opt_in = GPUS[target]
    facts = {
        "core_count": cores,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": opt_in,
        "shared_memory_per_core": shared,
        "l2_cache_size": 50 << 20,
        "memory_bandwidth": 3352 * 10**9,
        "device_memory_size": 79 << 30,
    }
    info = " ".join(f"{key}: {value}" for key, value in facts.items())
    config = (
        f"gpu_device_info {{ {info} cuda_compute_capability {{ {capability} }} }} "
        f'platform_name: "CUDA" device_description_str: "{name}" dnn_version_info {{ major: 9 minor: 10 }}'
    )
    return tuple(topologies.get_topology_desc(target, "cuda", target_config=config, topology=f"1x1x{count}").devices)


def compile_for(target, function, *args, **jit_options):
    """Compiles `function` for arguments shaped like the pytrees `args`. Call it in the compiler's process."""
    device = device_of(target)
    mesh = Mesh(np.array([device]), ("model",))
    sharding = NamedSharding(mesh, PartitionSpec())
    args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), args)
    # Mosaic GPU takes its instructions from the default device, and without one assumes a Hopper.
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.default_device(device if target in GPUS else None):
        return jax.jit(function, **jit_options).lower(*args).compile()


def lower_for_tpu(target, function, *args, **jit_options):
    """The StableHLO text after Pallas's lowering to Mosaic, which needs no libtpu and so runs in any process."""
    facts = {"device_kind": {"v5e": "TPU v5 lite", "v6e": "TPU v6 lite"}[target], "num_cores": 1, "platform": "tpu"}
    mesh = AbstractMesh((1,), ("model",), abstract_device=AbstractDevice(**facts))
    args = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(function, **jit_options).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


def memory_of(compiled):
    memory = compiled.memory_analysis()
    return {
        "arguments": memory.argument_size_in_bytes,
        "aliased": memory.alias_size_in_bytes,
        "temporary": memory.temp_size_in_bytes,
    }


def in_compiler_process(target, job, *args):
    """Returns `job(target, *args)`, which must be JSON, and the bytes that each Mosaic GPU kernel spills."""
    plugin = "libtpu" if target in TPUS else "jax_cuda12_plugin"
    if importlib.util.find_spec(plugin) is None:
        pytest.skip(f"compiling for {target} needs {plugin}; run `make test-accelerators`")
    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1",
        "MOSAIC_GPU_DUMP_PTXAS": "1",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
        # Without this, libtpu asks the cloud's metadata server what machine it is on.
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_ACCELERATOR_TYPE": TPUS.get(target, "v6e-4"),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
    call = f"runpy.run_path({job.__code__.co_filename!r})[{job.__name__!r}](*{(target, *args)!r})"
    program = f"import gc, json, runpy; gc.set_threshold(100_000); print('\\nRESULT', json.dumps({call}))"
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log[-6000:]
    spills = [int(a) + int(b) for a, b in re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", log)]
    return json.loads(re.search(r"^RESULT (.*)$", done.stdout, re.MULTILINE)[1]), spills
