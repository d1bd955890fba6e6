"""What a step gives the host: an array of tokens for all its spans, and details for the few that ask."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mirjax.persistent import LazySequence
from mirjax.runtime.pooling import Totals, pooled_vector
from mirjax.types.request import Reading

Top = dict[int, float]
# A first position, and for each hidden state and capture of a request, the values at its positions from there on.
Activations = tuple[int, Any]


class Readout(NamedTuple):
    """Prompt log-probabilities, or the pooled `total` of hidden states, for a span's positions from `first`.

    `greedy` says for each position whether the prompt's next token is the likeliest there.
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
        """The readout of all of a prompt's spans. Its `total` is the pooled vector."""
        totals = [part.total for part in parts if part.total is not None]
        return Readout(
            [logprob for part in parts for logprob in part.logprobs],
            [greedy for part in parts for greedy in part.greedy],
            [top for part in parts for top in part.top],
            pooled_vector(reading, totals) if reading and totals else None,
        )


class Output(NamedTuple):
    """What one span sampled, with `drafted` draft tokens checked.

    Attributes:
        finite: False if the model then gave NaN or infinity.
        experts: A first position, and the routed experts from there on. Those past the last token hold anything.
    """

    tokens: Sequence[int] = ()
    logprobs: Sequence[float] = ()
    finite: bool = True
    top: Sequence[Top] = ()
    logits: Float[np.ndarray, " vocab"] | None = None
    drafted: int = 0
    readout: Readout | None = None
    states: Activations | None = None
    experts: tuple[int, Int[np.ndarray, "tokens layers chosen"]] | None = None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Outputs(LazySequence[Output]):
    """One replica's `Output` for each span, as columns. A row has its first `counts` tokens.

    Attributes:
        details: The whole `Output` of each row that has more than the columns hold. It takes their place.
    """

    tokens: Int[np.ndarray, "rows samples"]
    logprobs: Float[np.ndarray, "rows samples"]
    counts: Int[np.ndarray, " rows"]
    finite: Bool[np.ndarray, " rows"]
    drafted: Int[np.ndarray, " rows"]
    details: Mapping[int, Output]

    @staticmethod
    def unsampled(outputs: Sequence[Output] = ()) -> "Outputs":
        """For spans that sample nothing."""
        rows = len(outputs)
        nothing, zeros = np.zeros((rows, 0), np.int32), np.zeros(rows, np.int64)
        finite = np.array([output.finite for output in outputs], np.bool_)
        return Outputs(nothing, nothing.astype(np.float32), zeros, finite, zeros, dict(enumerate(outputs)))

    def __len__(self) -> int:
        return len(self.counts)

    def output(self, row: int) -> Output:
        """One span's, without building the others."""
        if row in self.details:
            return self.details[row]
        tokens, logprobs = (column[row, : self.counts[row]].tolist() for column in (self.tokens, self.logprobs))
        return Output(tokens, logprobs, self.finite.item(row), drafted=self.drafted.item(row))

    def _build(self) -> Iterator[Output]:
        return map(self.output, range(len(self)))


class Started(NamedTuple):
    """A step that was sent to the devices. `outputs` waits for it, and gives each replica's.

    If it `leads`, the next one may be planned and sent before that.
    """

    outputs: Callable[[], list[Outputs]]
    leads: bool = False


def tops(tokens: Int[np.ndarray, "rows most"], logprobs: Float[np.ndarray, "rows most"], count: int) -> list[Top]:
    """Each row's first `count`, without any that cannot be sampled."""
    rows = zip(tokens[:, :count].tolist(), logprobs[:, :count].tolist(), strict=True)
    return [{token: value for token, value in zip(*row, strict=True) if value > -np.inf} for row in rows]
