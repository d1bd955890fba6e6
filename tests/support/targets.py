"""Compiles for TPUs and GPUs that are not there.

The compilers read their settings once, when they load, so `in_compiler_process` runs each job in a new process.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, Mesh, NamedSharding, PartitionSpec

from mirjax.tools.planning.targets import TARGETS

TPUS = [name for name, target in TARGETS.items() if target.platform == "tpu"]
GPUS = {name: target.gpu for name, target in TARGETS.items() if target.platform == "gpu"}


def device_of(target):
    return TARGETS[target].devices(1)[0]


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
    facts = {"device_kind": TARGETS[target].device_kind, "num_cores": 1, "platform": "tpu"}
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
    if missing := TARGETS[target].missing_compiler():
        pytest.skip(f"{missing}, or run `make test-accelerators`")
    env = os.environ | TARGETS[target].environment()
    env |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "0",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
    }
    call = f"runpy.run_path({job.__code__.co_filename!r})[{job.__name__!r}](*{(target, *args)!r})"
    program = f"import gc, json, runpy; gc.set_threshold(100_000); print('\\nRESULT', json.dumps({call}))"
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=False)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log[-6000:]
    spills = [int(a) + int(b) for a, b in re.findall(r"(\d+) bytes spill stores, (\d+) bytes spill loads", log)]
    return json.loads(re.search(r"^RESULT (.*)$", done.stdout, re.MULTILINE)[1]), spills
