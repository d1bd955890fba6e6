"""Measures one attention layer's decode at two lengths of context, with a window and without.

The shapes are gpt-oss-20b's. Every table lists its whole context, so the kernel itself must skip what is out of view.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from timing import median_seconds

from mirjax_kernels import RaggedBatch, pages_shape, sink_attention

CONTEXTS = flags.DEFINE_list("contexts", "1024,16384", "Lengths to compare with the first.")
REQUESTS = flags.DEFINE_integer("requests", 8, "Decodes in the batch.")
WINDOW = flags.DEFINE_integer("window", 128, "The tokens that a window layer sees.")
PAGE_SIZE = flags.DEFINE_integer("page_size", 16, "Tokens in a page.")
DTYPE = flags.DEFINE_string("dtype", "float32", "Of the queries and the pages.")
REPEATS = flags.DEFINE_integer("repeats", 30, "Turns to take the median of.")
HEADS, KV_HEADS, DIM, CALLS = 64, 8, 64, 10


def decoder(context: int) -> Callable[[int | None], jax.Array]:
    """Gives a function that calls the kernel `CALLS` times with a window."""
    rows, width, key = REQUESTS.value, -(-context // PAGE_SIZE.value), jax.random.key(0)
    q, k, v = (jax.random.normal(key, (rows, heads, DIM), DTYPE.value) for heads in (HEADS, KV_HEADS, KV_HEADS))
    pages = jax.random.normal(key, pages_shape(rows * width, PAGE_SIZE.value, KV_HEADS, DIM), DTYPE.value)
    tables = np.random.default_rng(0).permutation(rows * width).reshape(rows, width)
    batch = RaggedBatch(jnp.arange(rows), jnp.ones(rows, int), jnp.full(rows, context), jnp.asarray(tables))
    sinks = jnp.zeros(HEADS)

    def run(window: int | None) -> jax.Array:
        nonlocal pages
        for _ in range(CALLS):
            out, pages = sink_attention(q, k, v, pages, batch, sinks=sinks, window=window, max_query_len=1)
        return out

    return run


def main(_: list[str]) -> None:
    decoders = {int(context): decoder(int(context)) for context in CONTEXTS.value}
    print(f"Measured on {jax.devices()[0].device_kind}\n{'window':>8}{'context':>9}{'ms':>9}{'ratio':>7}")
    for window, repeats in ((WINDOW.value, REPEATS.value), (None, 2)):
        times = median_seconds({context: functools.partial(run, window) for context, run in decoders.items()}, repeats)
        first = next(iter(times.values()))
        for context, seconds in times.items():
            print(f"{window!s:>8}{context:9}{1e3 * seconds / CALLS:9.2f}{seconds / first:7.2f}")


if __name__ == "__main__":
    app.run(main)
