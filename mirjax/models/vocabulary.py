"""The two ends of a model, where each device holds the rows of only some tokens."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.config.parallel import TENSOR_AXIS, Split
from mirjax.models.layers import Hidden


@jax.named_scope("embed")
def look_up(table: Float[Array, "held width"], tokens: Int[Array, " tokens"], split: Split) -> Hidden:
    """Each token's row in float32. That of a negative token means nothing."""
    if split.tensor == 1:
        return table[tokens].astype(jnp.float32)
    rows = tokens - lax.axis_index(TENSOR_AXIS) * len(table)
    own = jnp.where(((rows >= 0) & (rows < len(table)))[:, None], table[rows].astype(jnp.float32), 0)
    return lax.psum(own, TENSOR_AXIS)


def whole_logits(own: Float[Array, "tokens held"], vocab_size: int, split: Split) -> Float[Array, "tokens vocab"]:
    return own if split.tensor == 1 else lax.all_gather(own, TENSOR_AXIS, axis=1, tiled=True)[:, :vocab_size]
