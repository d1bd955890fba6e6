"""The programs of `mirjax bench --device` at their real sizes, through the compilers of devices that are not there."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

from mirjax import EngineConfig
from mirjax.config.parallel import Split
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.tools.bench import Setup, attention, engine, experts, kernels, recurrent, setup
from mirjax.tools.bench.trial import first_carry, repeated
from mirjax.tools.planning.targets import TARGETS, AbsentPlacement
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
    assert sum("attention" in name and name.endswith(kernel) for name in found) == 9
    for kind in ("routed_experts", "grouped_matmul", "gated_delta"):
        assert any(name.startswith(kind) and name.endswith(kernel) for name in found), kind
    for name, memory in found.items():
        if "attention decode" in name:
            assert memory["temporary"] < memory["arguments"] / 2 < memory["aliased"], name


def plan_engines(target):
    """The back ends of each engine at its least depth, and the tokens of the steps that it compiles first."""
    placement, found = AbsentPlacement.on(TARGETS[target], Split()), {}
    here = Setup(placement.device, EngineConfig(dtype="bfloat16", page_size=64), setup.ACCELERATOR, 1)
    for kind in setup.ENGINES:
        case = here.sizes.models[kind]
        design = blueprint(Settings(case.cut(case.period).fields), engine.config_for(here), placement)
        steps = [bucket.tokens for bucket in engine._buckets(design.config, here.sizes)]
        found[kind] = [choice.name for choice in design.backends.values()], sorted(steps)
    return found


@pytest.mark.offline_compile
@pytest.mark.redundant
def test_on_an_h100_every_engine_takes_the_pallas_kernels_and_compiles_four_steps():
    found, _ = in_compiler_process("h100", plan_engines)
    for kind, (backends, steps) in found.items():
        assert (backends, steps) == (["pallas_gpu"] * (1 if kind == "dense" else 2), [1, 8, 32, 2048]), kind
