"""The data that passes between the scheduler and whatever runs its steps."""

from typing import NamedTuple

from mirjax.kv_cache.pool import Move
from mirjax.kv_cache.table import Encoded
from mirjax.scheduler.state import RequestState
from mirjax.types.display import views
from mirjax.types.request import Outcome


class Span(NamedTuple):
    """Run positions `start` to `start + length` of a request, then sample up to `samples` tokens.

    Each sample but the last is run in its turn. A chunk that ends inside a prompt has none. A position past
    the request's `tokens` is the token that the plan before this one left on the device. The encoder
    first fills the pages of `encodes`. The runtime may instead get the samples in one trip, by checking up to
    `drafts` guesses at them.
    """

    state: RequestState
    start: int
    length: int
    samples: int
    encodes: tuple[Encoded, ...] = ()
    drafts: int = 0


class Event(NamedTuple):
    """A request has new `tokens`, has entered or left a hand-over, or has ended, which `state.outcome` tells.

    It ends exactly once.
    """

    state: RequestState
    tokens: tuple[int, ...] = ()


class Plan(NamedTuple):
    """One step: first the `moves`, as if all at once, then the `spans`. `events` came of planning it.

    No span runs more than `trips` times.
    """

    spans: tuple[Span, ...] = ()
    moves: tuple[Move, ...] = ()
    events: tuple[Event, ...] = ()
    trips: int = 1

    @property
    def has_work(self) -> bool:
        return bool(self.spans or self.moves)

    def _repr_html_(self) -> str:
        return views.plan(self)


class Result(NamedTuple):
    """What a span gave.

    Attributes:
        tokens: From none to `samples` new tokens.
        finite: False if the step after these tokens met NaN or infinity.
        stopped: The last of them completes a stop string or a grammar.
        drafted: The drafts that were checked. Those accepted are all the tokens but the last.
        failure: Why the request cannot go on after these tokens, if the host found that it cannot.
    """

    tokens: tuple[int, ...] = ()
    finite: bool = True
    stopped: bool = False
    drafted: int = 0
    failure: Outcome | None = None
