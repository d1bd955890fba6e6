"""Calls an attention kernel as an engine does: the pool is carried through a scan, inside a while loop."""

import jax.numpy as jnp
from jax import lax

from mirjax_kernels import sink_attention


def run_layers(q, k, v, pages, batch, steps, arrays, *, layers, **options):
    """`arrays` holds the options of `sink_attention` that are traced."""

    def layer(carry, page_offset):
        return sink_attention(carry[0], k, v, carry[1], batch, page_offset=page_offset, **arrays, **options), None

    offsets = jnp.arange(layers) * (len(pages) // layers)
    return lax.fori_loop(0, steps, lambda _, carry: lax.scan(layer, carry, offsets)[0], (q, pages))
