"""What the device gives for one span."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mirjax.runtime.pooling import Totals, pooled_vector
from mirjax.types.request import Reading

Top = dict[int, float]


class Readout(NamedTuple):
    """What was read from a span's positions: the pooling's `total` of their hidden states, or a value for each.

    `greedy` says whether the next token is the likeliest there. The positions start at `first`.
    """

    logprobs: Sequence[float] = ()
    greedy: Sequence[bool] = ()
    top: Sequence[Top] = ()
    total: Totals | None = None
    first: int = 0

    @property
    def valid(self) -> bool:
        """A token may well have no chance at a tiny temperature, but NaN is never a result."""
        return not np.isnan(self.logprobs).any() and (self.total is None or bool(np.isfinite(self.total).all()))

    @staticmethod
    def joined(reading: Reading | None, parts: Sequence["Readout"]) -> "Readout":
        """The readout of all of a reading's spans. Its `total` is the pooled vector."""
        totals = [part.total for part in parts if part.total is not None]
        return Readout(
            [each for part in parts for each in part.logprobs],
            [each for part in parts for each in part.greedy],
            [each for part in parts for each in part.top],
            pooled_vector(reading, totals) if reading and totals else None,
        )


class Output(NamedTuple):
    """What it sampled, with `drafted` drafts checked. `finite` is False if the model then gave NaN or infinity.

    `states` are a first position, and the recorded hidden states from there on.
    """

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    finite: bool = True
    top: Sequence[Top] = ()
    logits: Float[np.ndarray, " vocab"] | None = None
    drafted: int = 0
    readout: Readout | None = None
    states: tuple[int, Float[np.ndarray, "layers tokens width"]] | None = None


class Started(NamedTuple):
    """A step that was sent to the devices. `outputs` waits for it, and gives each replica's.

    If it `leads`, the next one may be planned and sent before that.
    """

    outputs: Callable[[], list[list[Output]]]
    leads: bool = False


def tops(tokens: Int[np.ndarray, "rows most"], logprobs: Float[np.ndarray, "rows most"], count: int) -> list[Top]:
    """Each row's first `count`, without any that cannot be sampled."""
    rows = zip(tokens[:, :count].tolist(), logprobs[:, :count].tolist(), strict=True)
    return [{token: value for token, value in zip(*row, strict=True) if value > -np.inf} for row in rows]
