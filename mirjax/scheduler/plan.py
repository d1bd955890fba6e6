"""The data that passes between the scheduler and whatever runs its steps."""

from typing import NamedTuple

from mirjax.cache.pool import Move
from mirjax.scheduler.state import RequestState


class Span(NamedTuple):
    """Run positions `start` to `start + length` of a request, then sample up to `samples` tokens.

    Each sample but the last is run in its turn. A chunk that ends inside a prompt has none. A position past
    the request's `tokens` is the token that the plan before this one left on the device.
    """

    state: RequestState
    start: int
    length: int
    samples: int


class Event(NamedTuple):
    """A request has new `tokens`, or has ended, which `state.outcome` tells. It ends exactly once."""

    state: RequestState
    tokens: tuple[int, ...] = ()


class Plan(NamedTuple):
    """One step: first the `moves`, as if all at once, then the `spans`. `events` are the timeouts just found."""

    spans: tuple[Span, ...] = ()
    moves: tuple[Move, ...] = ()
    events: tuple[Event, ...] = ()

    @property
    def has_work(self) -> bool:
        return bool(self.spans or self.moves)


class Result(NamedTuple):
    """What a span gave.

    Attributes:
        tokens: From none to `samples` new tokens.
        finite: False if the step after these tokens met NaN or infinity.
        stopped: The last of them completes a stop string.
    """

    tokens: tuple[int, ...] = ()
    finite: bool = True
    stopped: bool = False
