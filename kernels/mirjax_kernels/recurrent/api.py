"""The Gated DeltaNet op. It checks its arguments, picks a back end and runs it under `jax.jit`."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent import xla
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, Inputs, Spans
from mirjax_kernels.recurrent.selection import GATED_DELTA, backend


@functools.partial(
    jax.jit,
    static_argnames=("max_query_len", "write", "in_turn", "implementation", "interpret"),
    donate_argnames="state",
)
def gated_delta(
    x: Float[Array, "tokens channels"],
    log_decay: Float[Array, "tokens value_heads"],
    beta: Float[Array, "tokens value_heads"],
    conv_weight: Float[Array, "taps channels"],
    state: DeltaState,
    batch: RaggedBatch,
    *,
    slot_offset: int | Int[Array, ""] = 0,
    max_query_len: int | None = None,
    write: bool = True,
    in_turn: bool = False,
    implementation: str = "auto",
    interpret: bool = False,
) -> tuple[Float32[Array, "tokens value_heads value_dim"], DeltaState]:
    """Runs a causal convolution, SiLU, an L2 norm of Q and K, and the gated delta rule, all in float32.

    Args:
        x: Q, K and V side by side, before the convolution. Value head `h` uses key head
            `h // (value_heads // key_heads)`.
        log_decay: The logarithm of the share of its memory that each head keeps at each token; at most 0.
        beta: The delta rule's step size: how far each token moves what its key recalls towards its value.
        conv_weight: A filter for each channel. The last tap multiplies the current token.
        state: The pool of state slots, made with `delta_state_shapes`. It is donated, so use the one that is returned.
        batch: Which tokens belong to each request. Its slot is `block_tables[r, 0]`, and no other request with
            tokens has the same. A span that starts at position 0 starts from zeros, whatever its slot holds.
        slot_offset: Is added to every slot, so that all layers can share one pool and one table.
        max_query_len: A promise that no request has more tokens. With 1, no prefill code is compiled.
        write: If false, the outputs are the same but the state stays as it was.
        in_turn: Runs one row at a time, in order, and in plain XLA. Rows of one token may then share a slot.
        implementation: `auto`, `xla`, `pallas_tpu` or `pallas_gpu`. Only `auto` ever falls back.
        interpret: Runs a Pallas kernel in its interpreter, on any device.

    Returns:
        The output, which is zero for tokens of no request, and the updated state. Whatever lies outside a
        request's own tokens and slot, NaN included, has no effect on that request.
    """
    _check_inputs(x, log_decay, beta, conv_weight, batch)
    _check_state(state, conv_weight, beta.shape[1])
    if max_query_len is not None and max_query_len < 1:
        raise ValueError(f"max_query_len must be at least 1, but is {max_query_len}")
    choice = GATED_DELTA.choose(implementation, DeltaShape.of(state, x.shape[1]), interpret=interpret)
    run = functools.partial(xla.run, in_turn=True) if in_turn else backend(choice.name).run
    return run(
        Inputs(x, log_decay, beta),
        conv_weight.astype(jnp.float32),
        state,
        Spans.of(batch, slot_offset),
        max_query_len=min(max_query_len or len(x), len(x)),
        write=write,
        interpret=interpret,
    )


def _check_inputs(x: Array, log_decay: Array, beta: Array, conv_weight: Array, batch: RaggedBatch) -> None:
    if x.ndim != 2 or not x.size or conv_weight.shape[1:] != x.shape[1:] or len(conv_weight) < 2:
        raise ValueError(
            "x must be [tokens, channels] and not empty, and conv_weight [taps, channels] with at least 2 taps, "
            f"but they are {x.shape} and {conv_weight.shape}"
        )
    if beta.ndim != 2 or log_decay.shape != beta.shape or len(beta) != len(x):
        raise ValueError(
            f"log_decay and beta must be [{len(x)}, value_heads], but they are {log_decay.shape} and {beta.shape}"
        )
    tables, by_request = batch.block_tables, (batch.query_starts, batch.query_lens, batch.context_lens)
    if tables.ndim != 2 or not tables.size or any(field.shape != tables.shape[:1] for field in by_request):
        raise ValueError(
            "block_tables must be [requests, columns] and not empty, and the batch's other fields [requests], "
            f"but they are {tables.shape} and {[field.shape for field in by_request]}"
        )


def _check_state(state: DeltaState, conv_weight: Array, heads: int) -> None:
    (conv, recurrent), (taps, channels) = state, conv_weight.shape
    if not conv.dtype == recurrent.dtype == jnp.float32:
        raise ValueError(f"the state must be float32, but is {conv.dtype} and {recurrent.dtype}")
    if recurrent.shape[1:-2] != (heads,) or not recurrent.size or conv.shape != (len(recurrent), (taps - 1) * channels):
        raise ValueError(
            f"a state of {conv.shape} and {recurrent.shape} does not suit {heads} value heads and {taps} taps of "
            f"{channels} channels; use delta_state_shapes"
        )
    value_dim, key_dim = recurrent.shape[2:]
    key_heads, rest = divmod(channels - heads * value_dim, 2 * key_dim)
    if rest or key_heads < 1 or heads % key_heads:
        raise ValueError(
            f"{channels} channels must be 2 * key_heads * {key_dim} + {heads} * {value_dim}, "
            f"for a number of key heads that divides {heads}"
        )
