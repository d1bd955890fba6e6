"""The programs of `mirjax bench --device` at their real sizes, through the compilers of devices that are not there."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

from mirjax import EngineConfig
from mirjax.bench import Setup, attention, experts, kernels, recurrent, setup
from mirjax.bench.trial import first_carry, repeated
from support.targets import compile_for, device_of, in_compiler_process, memory_of

# The first two ask the device itself what it is, and the last is only a stand-in.
LEFT_OUT = ("jax cudnn", "jax ragged", "jax dense")


def compile_trials(target):
    device, found = device_of(target), {}
    config = EngineConfig(dtype="bfloat16", page_size=64 if device.platform == "gpu" else 128)
    for module in (attention, experts, recurrent):
        mock.patch.object(module, "noise", lambda rng, shape, dtype, scale=1: np.zeros(shape, dtype)).start()
    jobs = kernels.kernel_jobs(Setup(device, config, setup.ACCELERATOR, 1))
    while jobs:
        job = jobs.pop()
        ours = {name: functools.partial(job.trial, name) for name in job.backends.usable}
        for name, make in {**ours, **job.peers}.items():
            if name not in LEFT_OUT:
                trial = make()
                with jax.sharding.use_abstract_mesh(jax.sharding.Mesh([device], ("model",)).abstract_mesh):
                    carry = first_carry(trial)
                program = functools.partial(repeated.__wrapped__, trial.run, trial.calls)
                compiled = compile_for(target, program, carry, donate_argnums=0, keep_unused=True)
                found[f"{job.work} by {name}"] = memory_of(compiled)
    return found


@pytest.mark.offline_compile
@pytest.mark.redundant
@pytest.mark.parametrize(("target", "kernel"), [("v6e", "pallas_tpu"), ("h100", "pallas_gpu")])
def test_every_trial_compiles_and_no_decode_copies_its_keys(target, kernel):
    found, _ = in_compiler_process(target, compile_trials)
    assert sum(name.endswith(kernel) for name in found) == 8
    for name, memory in found.items():
        if "attention decode" in name:
            assert memory["temporary"] < memory["arguments"] / 2 < memory["aliased"], name
