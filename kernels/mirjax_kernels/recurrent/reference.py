"""Gated DeltaNet a token at a time, in float64: what `gated_delta` must equal."""

import numpy as np
from numpy.typing import ArrayLike

from mirjax_kernels.attention.layout import RaggedBatch
from mirjax_kernels.recurrent.layout import DeltaState


def delta_reference(
    x: ArrayLike,
    log_decay: ArrayLike,
    beta: ArrayLike,
    conv_weight: ArrayLike,
    state: DeltaState,
    batch: RaggedBatch,
    *,
    slot_offset: int = 0,
) -> tuple[np.ndarray, DeltaState]:
    """Takes and returns what `gated_delta` does, in NumPy. The state that it is given stays as it is."""
    inputs, log_decays, betas, weight, conv, recurrent = (
        np.array(array, np.float64) for array in (x, log_decay, beta, conv_weight, *state)
    )
    _, heads, value_dim, key_dim = recurrent.shape
    out = np.zeros((len(inputs), heads, value_dim))
    slots = np.asarray(batch.block_tables)[:, 0] + slot_offset
    spans = map(np.asarray, (batch.query_starts, batch.query_lens, batch.context_lens))
    for slot, start, length, context in zip(slots, *spans, strict=True):
        if 0 < length == context:
            conv[slot], recurrent[slot] = 0, 0
        for token in range(start, start + length):
            window = np.append(conv[slot], inputs[token]).reshape(weight.shape)
            conv[slot] = window[1:].ravel()
            mixed = (window * weight).sum(0)
            qk, v = np.split(mixed / (1 + np.exp(-mixed)), [-heads * value_dim])
            qk = qk.reshape(2, -1, key_dim)
            q, k = np.repeat(qk / np.sqrt((qk**2).sum(-1, keepdims=True) + 1e-6), heads // qk.shape[1], axis=1)
            memory = recurrent[slot] * np.exp(log_decays[token])[:, None, None]
            error = v.reshape(heads, value_dim) - np.einsum("hk,hvk->hv", k, memory)
            recurrent[slot] = memory + np.einsum("h,hk,hv->hvk", betas[token], k, error)
            out[token] = np.einsum("hk,hvk->hv", q, recurrent[slot]) / np.sqrt(key_dim)
    return out, DeltaState._make((conv, recurrent))
