"""Real processes on loopback. Each runs one function of a test's file, and talks JSON over its pipes."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

PATIENCE_S = 400
_MARK = "SAYS "


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def say(value):
    """From the child."""
    print(_MARK + json.dumps(value), flush=True)


def join(port, rank, count=2):
    """From the child, before it uses a device."""
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def plain(completions):
    names = "prompt_token_ids", "token_ids", "logprobs", "finish_reason", "error", "error_code", "cache_source"
    return [{name: getattr(each, name) for name in names} for each in completions]


def completions_of(said):
    return [types.SimpleNamespace(**each) for each in said]


class Child:
    def __init__(self, process, log):
        self.process, self._log, self._said = process, log, queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def hear(self):
        line = self._said.get(timeout=PATIENCE_S)
        if line is None:
            self._log.seek(0)
            raise AssertionError(f"the process ended with {self.process.wait()}:\n{self._log.read()[-4000:]}")
        return json.loads(line)

    def tell(self, value=None):
        """The child reads it with `input()`."""
        print(json.dumps(value), file=self.process.stdin, flush=True)

    def _listen(self):
        for line in self.process.stdout:
            if line.startswith(_MARK):
                self._said.put(line.removeprefix(_MARK))
        self._said.put(None)


@contextlib.contextmanager
def child(job, *args, devices=1):
    """Runs `job(*args)` on so many CPU devices, and kills it at the end."""
    import jax

    env = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11)),
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]),
    }
    program = f"import runpy; runpy.run_path({job.__code__.co_filename!r})[{job.__name__!r}](*{args!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen([sys.executable, "-c", program], env=env, text=True, stderr=log, **pipes) as process,
    ):
        try:
            yield Child(process, log)
        finally:
            process.kill()
