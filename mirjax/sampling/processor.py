"""A user's own function on the logits, which is compiled into the step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mirjax.types.errors import InvalidArgumentError
from mirjax.types.params import MAX_PROCESSOR_ARGS


class LogitsContext(NamedTuple):
    """What `EngineConfig.logits_processor` is told of one request, beside the logits for its next token.

    Attributes:
        tokens: Its prompt and output. Position `p` is at `p % len(tokens)`, and those from `length` on mean nothing.
        length: Its tokens so far, and so the position of the next.
        args: Its `processor_args`, padded with zeros.
    """

    tokens: Int[Array, " positions"]
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]
    args: Float[Array, " args"]


Processor = Callable[[Float[Array, " vocab"], LogitsContext], Float[Array, " vocab"]]


def check_processor(processor: Processor, vocab: int, positions: int) -> None:
    """Traces it now, so that a mistake shows when the engine is built and not as a step that fails."""
    logits, count = jax.ShapeDtypeStruct((vocab,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    args = jax.ShapeDtypeStruct((MAX_PROCESSOR_ARGS,), jnp.float32)
    context = LogitsContext._make((jax.ShapeDtypeStruct((positions,), jnp.int32), count, count, args))
    try:
        given = jax.eval_shape(lambda *arguments: processor(*arguments), logits, context)
    except Exception as error:  # It is the user's code.
        raise InvalidArgumentError(
            f"logits_processor(logits, context) must be a function that JAX can trace, but it raised {error!r:.400}"
        ) from error
    if getattr(given, "shape", None) != (vocab,):
        raise InvalidArgumentError(f"logits_processor must return {vocab} logits, but returns {given!r:.80}")
