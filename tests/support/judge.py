"""Lets an environment with no torch borrow one, since torch's CUDA libraries would clash with JAX's."""

import atexit
import functools
import importlib.util
import os
import pickle
import subprocess
from pathlib import Path

_PROGRAM = """
import gc, importlib, os, pickle, sys, traceback
gc.set_threshold(100_000)
results = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
while sys.stdin.buffer.peek(1):
    call = pickle.load(sys.stdin.buffer)
    try:
        module, name, args, kwargs = pickle.loads(call)
        answer = pickle.dumps((None, getattr(importlib.import_module(module), name)(*args, **kwargs)))
    except Exception:
        answer = pickle.dumps((traceback.format_exc(), None))
    results.write(answer)
    results.flush()
"""


@functools.cache
def _judge():
    """One process serves every call, as importing torch and transformers takes longer than any of them."""
    process = subprocess.Popen(
        [os.environ["TORCH_PYTHON"], "-c", _PROGRAM],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "JAX_PLATFORMS": "cpu"},
    )
    atexit.register(process.communicate)
    return process


def needs_torch(function):
    """Runs the function here if torch is installed, and otherwise in the Python that `TORCH_PYTHON` names."""
    if importlib.util.find_spec("torch") or "TORCH_PYTHON" not in os.environ:
        return function

    @functools.wraps(function)
    def borrowed(*args, **kwargs):
        judge = _judge()
        try:
            pickle.dump(pickle.dumps((function.__module__, function.__name__, args, kwargs)), judge.stdin)
            judge.stdin.flush()
            failure, result = pickle.load(judge.stdout)
        except BaseException:
            # Its next answer could belong to this call.
            judge.kill()
            _judge.cache_clear()
            raise
        assert failure is None, failure
        return result

    return borrowed
