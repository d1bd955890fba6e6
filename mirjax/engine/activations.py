"""Puts a completion's hidden states and activations together, from those that each step returned."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mirjax.runtime.output import Activations
from mirjax.types.hooks import KEYS
from mirjax.types.request import Request


def activations_of(
    request: Request, parts: Sequence[Activations], prompt_length: int, length: int
) -> tuple[dict[int, np.ndarray] | None, dict[str, Any] | None]:
    """The hidden states by layer and the activations by site, for a request of which the model ran `length` positions.

    A later part replaces an earlier one, which may have gone past the request's last token or its parent's fork.
    """
    if not parts:
        return None, None
    params, wanted = request.params, np.asarray(request.captured(0, length), np.int64)
    starts = wanted.searchsorted([first for first, _ in parts]).tolist()
    count = min(starts[-1] + len(jax.tree.leaves(parts[-1][1][0])[0]), len(wanted))
    order: Any = slice(None)
    if isinstance(params.capture_positions, tuple):
        asked = (position + prompt_length if position < 0 else position for position in params.capture_positions)
        order = [row for row in wanted.searchsorted(list(asked)).tolist() if row < count]

    def joined(*chunks: np.ndarray, keys: int | None = None) -> np.ndarray:
        shape = chunks[0].shape[1:] if keys is None else (chunks[0].shape[1], keys)
        rows = np.zeros((count, *shape), chunks[0].dtype)
        for start, chunk in zip(starts, chunks, strict=True):
            chunk = chunk[: max(count - start, 0)]
            if keys is None:
                rows[start : start + len(chunk)] = chunk
            else:
                rows[start : start + len(chunk), :, : chunk.shape[-1]] = chunk[..., :keys]
        return rows[order]

    by_site = list(zip(*(values for _, values in parts), strict=True))
    layers: Any = request.recorded if params.hidden_states is True else params.hidden_states or ()
    hidden_states = {layer: joined(*chunks) for layer, chunks in zip(layers, by_site, strict=False)}
    activations = {}
    for capture, chunks in zip(request.captures, by_site[len(layers) :], strict=True):
        if capture.call is None and KEYS in capture.shape:
            activations[capture.label] = np.ascontiguousarray(joined(*chunks, keys=length).swapaxes(0, 1))
        else:
            activations[capture.label] = jax.tree.map(joined, *chunks)
    return hidden_states or None, activations or None
