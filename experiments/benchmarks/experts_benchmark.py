"""Measures `routed_experts` on a CPU against a plain read of the experts that its tokens chose, and against `xla`.

The read takes every core. The three take turns, and each ratio is of two runs in one round.
"""

import ctypes
import functools
import platform
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array
from timing import summary, take_turns, usable_cores

from mirjax.models import swiglu
from mirjax_kernels import MXFP4_BLOCK, ExpertWeights, Quantized, routed_experts

TOKENS = flags.DEFINE_list("tokens", ["1", "8", "512"], "The sizes of step to time.")
EXPERTS = flags.DEFINE_integer("experts", 32, "Experts in the layer.")
CHOSEN = flags.DEFINE_integer("chosen", 4, "Experts that each token takes, at random.")
WIDTH = flags.DEFINE_integer("width", 1440, "The width of the model and of an expert; gpt-oss has 2880.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The dtype of the matmuls.")
REPEATS = flags.DEFINE_integer("repeats", 15, "Rounds to take the median of.")
SECONDS = flags.DEFINE_float("seconds", 10, "Fewer rounds are run where they would take longer than this.")
# More than a processor's last cache holds. Reading it before each run leaves none of the weights there.
_EVICTION_BYTES = 1 << 29
# A core reads sooner in several streams than in one.
_READ = """
#include <cstdint>
struct Span { const uint64_t* words; uint64_t count; };
extern "C" int read_spans(const Span* spans, int count) {
  uint64_t sum = 0;
  for (const Span* span = spans; span < spans + count; span++) {
    const uint64_t *words = span->words, part = span->count / 4;
    for (uint64_t n = 0; n < part; n++) sum += words[n] ^ words[n + part] ^ words[n + 2 * part] ^ words[n + 3 * part];
    for (uint64_t n = 4 * part; n < span->count; n++) sum += words[n];
  }
  return sum % 251;
}
"""


def random_weights(generator: np.random.Generator, outputs: int, *, packed: bool) -> ExpertWeights:
    experts, inputs = EXPERTS.value, WIDTH.value
    if packed:
        codes = generator.integers(256, size=(experts, inputs // 2, outputs), dtype=np.uint8)
        scales = jnp.full((experts, inputs // MXFP4_BLOCK, outputs), 120, jnp.uint8)
        return ExpertWeights(Quantized(jnp.array(codes), scales))
    return ExpertWeights(jnp.array((generator.random((experts, inputs, outputs), np.float32) - 0.5) / 8, DTYPE.value))


@functools.cache
def reader() -> Callable[..., int]:
    """Compiles the read, since NumPy's reductions reach only about three quarters of the memory's speed."""
    with tempfile.TemporaryDirectory() as folder:
        native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
        command = ["c++", "-O3", native, "-shared", "-fPIC", "-xc++", "-", "-o", f"{folder}/read"]
        subprocess.run(command, input=_READ, text=True, check=True)
        return ctypes.CDLL(f"{folder}/read").read_spans


def plain_read(threads: futures.Executor, arrays: Sequence[np.ndarray]) -> Callable[[], object]:
    """A function in which each core reads an equal share of every array, which the caller must keep alive."""
    cores, shares = usable_cores(), []
    for core in range(cores):
        pieces = [np.array_split(array.reshape(-1).view(np.uint64), cores)[core] for array in arrays]
        shares.append(np.array([(piece.ctypes.data, piece.size) for piece in pieces], np.uint64))

    def read(spans: np.ndarray) -> int:
        return reader()(ctypes.c_void_p(spans.ctypes.data), len(spans))

    def run() -> object:
        others = threads.map(read, shares[1:])
        return read(shares[0]), list(others)

    return run


def measure(
    threads: futures.Executor, inputs: tuple[Array, Array, Array], weights: Sequence[ExpertWeights]
) -> tuple[int, dict[str, np.ndarray]]:
    """The bytes of the experts that were chosen, and the seconds of each round."""
    # These are views of the very buffers that the op reads.
    touched = [np.asarray(leaf)[expert] for leaf in jax.tree.leaves(weights) for expert in np.unique(inputs[1])]
    run = functools.partial(routed_experts, *inputs, *weights, activation=swiglu)
    runs = {"auto": run, "xla": functools.partial(run, implementation="xla"), "read": plain_read(threads, touched)}
    expected = runs["xla"]()
    np.testing.assert_allclose(run(), expected, atol=0.02 * float(abs(expected).max()))
    ballast = np.ones(_EVICTION_BYTES, np.uint8)
    evict = plain_read(threads, [ballast])
    times = take_turns(runs, REPEATS.value, lambda name: evict(), SECONDS.value)
    return sum(array.nbytes for array in touched), {name: np.array(seconds) for name, seconds in times.items()}


def main(_: list[str]) -> None:
    generator, experts, width = np.random.default_rng(0), EXPERTS.value, WIDTH.value
    if width % MXFP4_BLOCK or not 0 < CHOSEN.value <= experts:
        raise app.UsageError(f"--width must be a multiple of {MXFP4_BLOCK}, and --chosen from 1 to --experts")
    if jax.default_backend() != "cpu":
        raise app.UsageError("this measures a CPU; set JAX_PLATFORMS=cpu, or run `mirjax bench --device`")
    reader()
    print(f"Measured on {usable_cores()} CPU cores: {CHOSEN.value} of {experts} experts of width {width}")
    steps = []
    for tokens in map(int, TOKENS.value):
        choices = jnp.asarray(generator.random((tokens, experts)).argsort()[:, : CHOSEN.value])
        x = jnp.asarray(generator.random((tokens, width)) - 0.5, DTYPE.value)
        steps.append((x, choices, jnp.full(choices.shape, 1 / CHOSEN.value)))
    with futures.ThreadPoolExecutor(usable_cores()) as threads:
        for name, packed in {DTYPE.value: False, "MXFP4": True}.items():
            weights = [random_weights(generator, outputs, packed=packed) for outputs in (2 * width, width)]
            for inputs in steps:
                size, times = measure(threads, inputs, weights)
                print(
                    f"{name:8} {len(inputs[0]):4} tokens: {1e3 * np.median(times['auto']):6.1f} ms, "
                    f"{summary(100 * times['read'] / times['auto'], 0)}% of the speed of a read "
                    f"at {size / np.median(times['read']) / 1e9:.0f} GB/s, "
                    f"{summary(times['xla'] / times['auto'], 1)} times as fast as xla"
                )


if __name__ == "__main__":
    app.run(main)
