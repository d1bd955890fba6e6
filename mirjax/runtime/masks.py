"""The bit masks with which a grammar constrains sampling."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import UInt32

from mirjax.runtime.device import Placement, delete
from mirjax.scheduler import Spans
from mirjax.scheduler.slots import true_rows

Masks = UInt32[np.ndarray, "rows words"]
_ALL_BITS = 2**32 - 1


class Guide(Protocol):
    """One request's place in its grammar."""

    def masks(self, drafts: Sequence[int] = ()) -> Masks:
        """The tokens that may come next, and after each draft up to the first that may not, as bits."""


class MaskPacker:
    """Lays out a step's masks, with a row for each token that is sampled from."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._unconstrained: dict[tuple[int, ...], jax.Array] = {}

    def pack(self, like: Any, spans: Sequence[Spans], masks: Mapping[int, Masks], *, checks: bool) -> Any:
        """`masks` go by the request's id. With none, it gives an array that is already on the device."""
        if not masks:
            if like.shape not in self._unconstrained:
                block, placement = np.full(like.shape, _ALL_BITS, np.uint32), self._placement
                self._unconstrained[like.shape] = placement.assemble(placement.spread(like), lambda _: block)
            return self._unconstrained[like.shape]
        blocks = np.full((len(spans), *like.shape), _ALL_BITS, np.uint32)
        for block, replica in zip(blocks, spans, strict=True):
            # A step that checks drafts samples at every token, and any other once for each span.
            starts = replica.lengths.cumsum() - replica.lengths if checks else range(len(replica))
            for row in true_rows(replica.rows.constrained):
                if (allowed := masks.get(replica.rows.request_id.item(row))) is not None:
                    block[starts[row] : starts[row] + len(allowed)] = allowed
        return blocks.reshape(-1, like.shape[1])

    def close(self) -> None:
        delete(self._unconstrained)
