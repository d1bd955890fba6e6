import dataclasses
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from mirjax import scheduler
from support.machine import Machine
from support.machine_checks import snapshot
from support.machine_views import prompt, step_until


def busy_machine():
    """Every container in its state has something in it."""
    machine = Machine(num_pages=10, host_pages=8, preemption="partial")
    machine.complete(prompt(0, 9), context_key="done")
    machine.complete(prompt(0, 14))
    for name in range(1, 7):
        machine.submit(prompt(name, 9), 12, context_key="abcda"[name % 5], timeout=500)
    step_until(machine, lambda: machine.state.holding)
    state = machine.state
    assert state.running and state.queue and state.turns and state.deadlines and state.cache.pools[0].host_evictable
    return machine


def run_out(config, state):
    """Every plan until the end, with a model that always gives token 1."""
    plans = []
    while state.requests:
        state, plan = scheduler.schedule(config, state, 0.0)
        state, _ = scheduler.commit(config, state, plan, [scheduler.Result((1,) * span.samples) for span in plan.spans])
        plans.append(snapshot(plan))
    return plans, snapshot(state)


def test_a_state_can_be_run_twice_with_the_same_plans_and_stays_intact():
    machine = busy_machine()
    before = snapshot(machine.state)
    first = run_out(machine.config, machine.state)
    assert len(first[0]) > 10 and first == run_out(machine.config, machine.state)
    assert snapshot(machine.state) == before


def test_a_state_is_frozen_and_its_leaves_are_scalars_and_read_only_arrays():
    state = busy_machine().state
    leaves = jax.tree.leaves(state)
    arrays = [leaf for leaf in leaves if not isinstance(leaf, int | float | str | bytes)]
    assert arrays and all(type(array) is np.ndarray and not array.flags.writeable for array in arrays)
    with pytest.raises(dataclasses.FrozenInstanceError):
        state.running = ()


def test_a_state_rebuilt_from_its_leaves_runs_the_same():
    machine = busy_machine()
    leaves, structure = jax.tree.flatten(machine.state)
    rebuilt = jax.tree.unflatten(structure, leaves)
    assert rebuilt.requests is not machine.state.requests
    assert run_out(machine.config, rebuilt) == run_out(machine.config, machine.state)


def test_a_step_shares_the_requests_that_it_does_not_touch():
    machine = Machine(max_num_seqs=1)
    machine.submit(prompt(0, 4))
    machine.submit(prompt(1, 4))
    before = machine.state
    machine.step()
    assert [machine.state.requests[each] is before.requests[each] for each in (0, 1)] == [False, True]


def test_plans_and_prefix_keys_are_the_same_in_another_process():
    code = f"import runpy; print(runpy.run_path({__file__!r})['history']())"
    env = os.environ | {"PYTHONHASHSEED": "1234", "PYTHONPATH": os.pathsep.join(sys.path)}
    theirs = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True).stdout
    assert theirs.strip() == str(history())


def history():
    machine = busy_machine()
    assert machine.state.cache.pools[0].prefixes.addresses
    return snapshot(machine.state), run_out(machine.config, machine.state)
