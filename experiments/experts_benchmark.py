"""Measures how much sooner tokens pass through the experts that they chose than through all of them.

The baseline runs on weights in floats, as batched matmuls or as a loop over the experts, whichever is faster.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array
from timing import median_seconds

from mirjax.models.activations import swiglu
from mirjax_kernels import MXFP4_BLOCK, ExpertWeights, routed_experts

TOKENS = flags.DEFINE_list("tokens", ["1", "8", "512"], "The sizes of step to time.")
EXPERTS = flags.DEFINE_integer("experts", 32, "Experts in the layer.")
CHOSEN = flags.DEFINE_integer("chosen", 4, "Experts that each token takes, at random.")
WIDTH = flags.DEFINE_integer("width", 1440, "The width of the model and of an expert; gpt-oss has 2880.")
DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The dtype of the matmuls.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs to take the median of, after one that compiles.")
_BASELINES = ("batched", "loop")


@functools.partial(jax.jit, static_argnames="batched")
def all_experts(x: Array, choices: Array, shares: Array, up: Array, down: Array, *, batched: bool) -> Array:
    dot = functools.partial(jnp.dot, precision="highest", preferred_element_type=jnp.float32)

    def expert(up: Array, down: Array, share: Array) -> Array:
        return dot(swiglu(dot(x, up)).astype(x.dtype), down) * share[:, None]

    each = up, down, (jax.nn.one_hot(choices, len(up)) * shares[..., None]).sum(1).T
    if batched:
        return jax.vmap(expert)(*each).sum(0)
    return jax.lax.scan(lambda total, own: (total + expert(*own), None), jnp.zeros(x.shape), each)[0]


def main(_: list[str]) -> None:
    generator, experts, width = np.random.default_rng(0), EXPERTS.value, WIDTH.value
    if width % MXFP4_BLOCK or not 0 < CHOSEN.value <= experts:
        raise app.UsageError(f"--width must be a multiple of {MXFP4_BLOCK}, and --chosen from 1 to --experts")

    def uniform(*shape: int) -> Array:
        return jnp.asarray((generator.random(shape, np.float32) - 0.5) / 8, DTYPE.value)

    def packed(outputs: int) -> ExpertWeights:
        codes = generator.integers(256, size=(experts, width // 2, outputs), dtype=np.uint8)
        return ExpertWeights(jnp.asarray(codes), jnp.full((experts, width // MXFP4_BLOCK, outputs), 120, jnp.uint8))

    up, down = uniform(experts, width, 2 * width), uniform(experts, width, width)
    forms = {"floats": (ExpertWeights(up), ExpertWeights(down)), "MXFP4": (packed(2 * width), packed(width))}

    def measure(tokens: int) -> dict[str, float]:
        choices = jnp.asarray(generator.random((tokens, experts)).argsort()[:, : CHOSEN.value])
        inputs = uniform(tokens, width), choices, jnp.full(choices.shape, 1 / CHOSEN.value)
        runs = {
            name: functools.partial(all_experts, *inputs, up, down, batched=name == "batched") for name in _BASELINES
        }
        runs |= {name: lambda own=own: routed_experts(*inputs, *own, activation=swiglu) for name, own in forms.items()}
        expected = runs["loop"]()
        np.testing.assert_allclose(runs["floats"](), expected, atol=0.02 * float(abs(expected).max()))
        times = median_seconds(runs, REPEATS.value)
        return times | {"all": min(times[name] for name in _BASELINES)}

    print(f"Measured on {jax.devices()[0].device_kind}: {CHOSEN.value} of {experts} experts of width {width}")
    for tokens in map(int, TOKENS.value):
        times = measure(tokens)
        ratios = (
            f"{name} {1e3 * times[name]:7.1f} ms, {times['all'] / times[name]:4.1f} times faster" for name in forms
        )
        print(f"{tokens:5} tokens: all experts {1e3 * times['all']:7.1f} ms;", "; ".join(ratios))


if __name__ == "__main__":
    app.run(main)
