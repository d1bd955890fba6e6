"""Smaller steps after one ran out of memory, and their way back to full size."""

from typing import NamedTuple

_FIRST_PATIENCE = 32
_BACK_OFF = 4
# After so many doublings, any limit is past any budget.
_MOST_DOUBLINGS = 32


class StepLimit(NamedTuple):
    """A step has at most `tokens` from the step `since`, and twice as many after every `patience` steps."""

    tokens: int
    since: int
    patience: int

    def at(self, step: int) -> int:
        return self.tokens << min((step - self.since) // self.patience, _MOST_DOUBLINGS)


def lowered(limit: StepLimit | None, tokens: int, step: int) -> StepLimit:
    """The limit after a failure. If growing brought that on, it grows more slowly, so that failures become rare."""
    doublings = _MOST_DOUBLINGS if limit is None else (step - limit.since) // limit.patience
    if limit is None or doublings >= _MOST_DOUBLINGS:
        return StepLimit(tokens, step, _FIRST_PATIENCE)
    return StepLimit(tokens, step, limit.patience * _BACK_OFF if doublings else limit.patience)
