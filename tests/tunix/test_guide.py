"""The guide's example runs, and importing mirjax leaves tunix alone."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

GUIDE = Path(__file__).parents[2] / "docs/guides/tunix.md"


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def test_importing_mirjax_does_not_import_tunix():
    assert run("import mirjax.tunix, sys; print({'tunix', 'qwix'} & set(sys.modules))").stdout == "set()\n"


@pytest.mark.real_model
def test_the_example_trains_an_adapter_that_the_engine_holds():
    example = re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    check = """
from flax import nnx
import numpy as np
actor, rollout = cluster.actor_trainer.model, cluster.rollout
assert cluster.global_steps == 2 and np.any(actor.layers[0].attn.q_proj.w_lora_b[...])
held = rollout.llm.loras
rollout.update_params(nnx.state(actor, nnx.LoRAParam))
assert rollout.llm.loras == held
"""
    assert "so the rollouts do too" not in run(example + check).stderr
