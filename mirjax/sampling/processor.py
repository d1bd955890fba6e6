"""The interface of `EngineConfig.logits_processor`, a user's JAX function that is compiled into the step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mirjax.types.errors import InvalidArgumentError
from mirjax.types.params import MAX_PROCESSOR_ARGS


class LogitsContext(NamedTuple):
    """The second argument of a `logits_processor`: the request whose next token's logits are the first.

    Attributes:
        tokens: Its prompt and output, in a ring buffer: position `p` is at `p % len(tokens)`. Entries for positions
            from `length` on are undefined.
        length: The number of its tokens so far, which is also the position of the next.
        prompt_length: The number of tokens in its prompt.
        args: Its `processor_args`, padded with zeros.
    """

    tokens: Int[Array, " positions"]
    length: Int[Array, ""]
    prompt_length: Int[Array, ""]
    args: Float[Array, " args"]


Processor = Callable[[Float[Array, " vocab"], LogitsContext], Float[Array, " vocab"]]


def check_processor(processor: Processor, vocab: int, positions: int) -> None:
    """Traces a `logits_processor`, so that a mistake in it is raised when the engine is built and not in a step."""
    logits, count = jax.ShapeDtypeStruct((vocab,), jnp.float32), jax.ShapeDtypeStruct((), jnp.int32)
    args = jax.ShapeDtypeStruct((MAX_PROCESSOR_ARGS,), jnp.float32)
    context = LogitsContext._make((jax.ShapeDtypeStruct((positions,), jnp.int32), count, count, args))
    try:
        result = jax.eval_shape(lambda *arguments: processor(*arguments), logits, context)
    except Exception as error:  # It is the user's code.
        raise InvalidArgumentError(
            f"logits_processor(logits, context) must be a function that JAX can trace, but it raised {error!r:.400}"
        ) from error
    if getattr(result, "shape", None) != (vocab,):
        raise InvalidArgumentError(f"logits_processor must return {vocab} logits, but returns {result!r:.80}")
