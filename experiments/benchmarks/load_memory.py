"""Measures the process's peak memory while a model loads on the CPU, against the size of its weights."""

import resource
import sys

import jax
import psutil
from absl import app, flags

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
DTYPE = flags.DEFINE_string("dtype", "float32", "The weights' dtype in memory.")


def main(_: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.devices()
    idle = psutil.Process().memory_info().rss
    with mirjax.LLM(MODEL.value, dtype=DTYPE.value):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) - idle
        weights = sum(array.nbytes for array in jax.live_arrays())
    print(f"Measured: weights {weights >> 20} MiB, peak above idle {peak >> 20} MiB, ratio {peak / weights:.2f}")


if __name__ == "__main__":
    app.run(main)
