"""Lets an environment with no torch borrow one, since torch's CUDA libraries would clash with JAX's."""

import functools
import importlib.util
import os
import pickle
import subprocess
from pathlib import Path

_PROGRAM = """
import importlib, pickle, sys
module, name, args, kwargs = pickle.load(sys.stdin.buffer)
result, sys.stdout = sys.stdout.buffer, sys.stderr
pickle.dump(getattr(importlib.import_module(module), name)(*args, **kwargs), result)
"""


def needs_torch(function):
    """Runs the function here if torch is installed, and otherwise in the Python that `TORCH_PYTHON` names."""
    if importlib.util.find_spec("torch") or "TORCH_PYTHON" not in os.environ:
        return function

    @functools.wraps(function)
    def borrowed(*args, **kwargs):
        done = subprocess.run(
            [os.environ["TORCH_PYTHON"], "-c", _PROGRAM],
            input=pickle.dumps((function.__module__, function.__name__, args, kwargs)),
            env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "JAX_PLATFORMS": "cpu"},
            capture_output=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr.decode()[-4000:]
        return pickle.loads(done.stdout)

    return borrowed
