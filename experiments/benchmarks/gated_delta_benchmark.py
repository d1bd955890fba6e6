"""Measures how much sooner a prompt passes through `gated_delta` than through a scan over its tokens.

The baseline convolves all tokens at once and scans only the recurrence. It reads its memory by matmuls or by sums
of products, and the faster of the two is the one to beat.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from jax import Array, lax
from timing import median_seconds

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent.api import gated_delta
from mirjax_kernels.recurrent.layout import delta_state_shapes

TOKENS = flags.DEFINE_integer("tokens", 2048, "The length of the prompt.", lower_bound=1)
REPEATS = flags.DEFINE_integer("repeats", 5, "Runs to take the median of, after one that compiles.", lower_bound=1)
# Qwen3.5-9B's, and Qwen3-Next's.
KEY_HEADS, VALUE_HEADS, DIM, TAPS = 16, 32, 128, 4


@functools.partial(jax.jit, static_argnames="matmuls")
def token_scan(x: Array, log_decay: Array, beta: Array, conv_weight: Array, *, matmuls: bool) -> Array:
    padded = jnp.pad(x, ((TAPS - 1, 0), (0, 0)))
    mixed = jax.nn.silu(sum(padded[i : i + len(x)] * conv_weight[i] for i in range(TAPS)))
    qk, v = jnp.split(mixed.reshape(len(x), -1, DIM), [2 * KEY_HEADS], axis=1)
    qk = jnp.repeat(qk * lax.rsqrt((qk * qk).sum(-1, keepdims=True) + 1e-6), VALUE_HEADS // KEY_HEADS, axis=1)

    def read(memory: Array, key: Array) -> Array:
        return (
            jnp.einsum("hk,hkv->hv", key, memory, precision="highest") if matmuls else (key[..., None] * memory).sum(1)
        )

    def step(memory: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, decay, beta = token
        update = beta[:, None] * (v - decay[:, None] * read(memory, k))
        memory = decay[:, None, None] * memory + k[..., None] * update[:, None]
        return memory, read(memory, q) * DIM**-0.5

    return lax.scan(step, jnp.zeros((VALUE_HEADS, DIM, DIM)), (*jnp.split(qk, 2, axis=1), v, jnp.exp(log_decay), beta))[
        1
    ]


def main(_: list[str]) -> None:
    generator, tokens, channels = np.random.default_rng(0), TOKENS.value, (2 * KEY_HEADS + VALUE_HEADS) * DIM
    x, conv_weight = (jnp.asarray(generator.standard_normal((rows, channels), np.float32)) for rows in (tokens, TAPS))
    decay, beta = jnp.asarray(generator.random((2, tokens, VALUE_HEADS), np.float32))
    inputs = x, -decay / 10, beta, conv_weight
    batch = RaggedBatch(jnp.array([0]), jnp.array([tokens]), jnp.array([tokens]), jnp.array([[0]]))
    state = jax.tree.map(jnp.zeros_like, delta_state_shapes(1, KEY_HEADS, VALUE_HEADS, DIM, DIM, TAPS))

    def chunked() -> Array:
        nonlocal state
        out, state = gated_delta(*inputs, state, batch)
        return out

    scans = {name: functools.partial(token_scan, *inputs, matmuls=name == "matmuls") for name in ("matmuls", "sums")}
    np.testing.assert_allclose(chunked(), scans["matmuls"](), atol=1e-5)
    times = median_seconds({"chunked": chunked, **scans}, REPEATS.value)
    print(f"Measured on {jax.devices()[0].device_kind}: {KEY_HEADS} key and {VALUE_HEADS} value heads of size {DIM}")
    print(f"{tokens} tokens: gated_delta {1e3 * times['chunked']:.1f} ms")
    for name in sorted(scans, key=times.__getitem__):
        print(f"token scan by {name} {1e3 * times[name]:.1f} ms, {times[name] / times['chunked']:.1f} times as long")


if __name__ == "__main__":
    app.run(main)
