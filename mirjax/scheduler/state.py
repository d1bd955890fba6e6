"""All that the scheduler knows, as one immutable pytree of scalars and read-only arrays."""

from __future__ import annotations

import dataclasses
import enum
from typing import NamedTuple

import jax
from rpds import HashTrieMap

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.index import key_of
from mirjax.kv_cache.interface import Cache
from mirjax.kv_cache.kinds import empty_cache
from mirjax.kv_cache.table import BlockTable
from mirjax.persistent import SortedMap, record
from mirjax.scheduler.drafting import Drafting
from mirjax.scheduler.step_limit import StepLimit
from mirjax.types.display import views
from mirjax.types.request import Outcome, Request, Tokens


class Phase(enum.StrEnum):
    """`BLOCKED -> WAITING -> RUNNING <-> PREEMPTED`, and from each of them to `ENDED`.

    In a hand-over, one engine's request is `RECEIVING` before it runs, and the other's is `REMOTE` after.
    """

    BLOCKED = "blocked"  # Behind an earlier turn of its conversation.
    WAITING = "waiting"
    RUNNING = "running"
    PREEMPTED = "preempted"
    RECEIVING = "receiving"  # It holds a slot and empty pages, while another engine prefills it.
    REMOTE = "remote"  # It is prefilled, and holds its slot and pages until another engine has pulled them.
    ENDED = "ended"  # It stays in the state only until the last plan that uses its pages is committed.


HANDING_OVER = frozenset({Phase.RECEIVING, Phase.REMOTE})


@record
class History(NamedTuple):
    """What happened to a request that does not concern its next step."""

    admitted_at: float | None = None
    cached_tokens: int = 0
    cache_source: str | None = None
    preemptions: int = 0
    shared_steps: int = 0
    shared_tokens: int = 0
    weights_version: int = 0


@record
class RequestState(NamedTuple):
    """How far a request has come.

    Attributes:
        tokens: Its prompt and its committed output.
        limit: The length of `tokens` at which it ends with `length`.
        rank: Its place in the queue, from the policy.
        slot: While it runs, its row in the device's per-request arrays.
        planned: The positions that plans cover, committed or not.
        scored: The most positions that were ever committed.
        pending: The tokens that uncommitted plans will sample.
        in_flight: The uncommitted plans that it is in.
        last_step: The step in which it last ran or was admitted.
        failures: The steps that threw with it in them, since its last new token.
        starved: It was admitted by the starvation limit.
        lease: In a hand-over, when it stops waiting for the other engine.
    """

    request: Request
    tokens: Tokens
    table: BlockTable
    limit: int
    rank: float
    phase: Phase = Phase.WAITING
    slot: int = -1
    planned: int = 0
    scored: int = 0
    pending: int = 0
    in_flight: int = 0
    last_step: int = 0
    failures: int = 0
    starved: bool = False
    lease: float | None = None
    drafting: Drafting = Drafting()
    history: History = History()
    outcome: Outcome | None = None

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def handing_over(self) -> bool:
        return self.phase in HANDING_OVER

    @property
    def length(self) -> int:
        """Its tokens, with those that are still on the device."""
        return len(self.tokens) + self.pending

    @property
    def uncomputed(self) -> int:
        """The tokens to run before it can sample: a prompt, the rest of one, or the last token sampled."""
        return len(self.tokens) + self.pending - self.planned

    @property
    def work(self) -> int:
        """The budget that it would take to get there, with the rows that the encoder has yet to read."""
        return self.uncomputed + sum(each.encoding.rows for each in self.table.unencoded(self.planned))

    @property
    def unscored(self) -> range:
        """The prompt's positions that have yet to be read."""
        reading = self.request.reading
        return range(0) if reading is None else range(max(self.scored, reading.first), reading.stop)

    @property
    def reusable(self) -> int:
        """The positions before the first whose output is needed."""
        if self.request.recorded:
            return min(self.scored, len(self.tokens) - 1)
        return self.unscored.start if self.unscored else len(self.tokens) - 1

    @property
    def decoding(self) -> bool:
        """Its next token is all that it has to compute."""
        alone = len(self.tokens) + self.pending - 1 == self.planned >= len(self.request.prompt)
        return alone and not (self.table.encoded and self.table.unencoded(self.planned))


@record
class Counters(NamedTuple):
    """Totals since the start. Prompts and hits count at first admission."""

    steps: int = 0
    failed_steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    prompt_tokens: int = 0
    preemptions: int = 0
    restored_checkpoints: int = 0
    replays: int = 0
    drafts: int = 0
    accepted_drafts: int = 0
    encodings: int = 0
    encoded_rows: int = 0
    handovers: int = 0
    failed_handovers: int = 0
    weights_version: int = 0
    completed: int = 0
    failed: int = 0
    hits: HashTrieMap[str, int] = HashTrieMap()
    hit_tokens: HashTrieMap[str, int] = HashTrieMap()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SchedulerState:
    """Requests that have ended leave it, so its size follows the work in hand.

    Attributes:
        requests: Every request by id; the fields below only name them.
        running: Those with a slot, in the order of admission.
        queue: Those that wait for admission, by rank and id.
        arrivals: The same, by id alone.
        holding: Those in the queue that kept pages through a partial preemption.
        preempted: How many in the queue have run before.
        deadlines: Those with a timeout, by deadline and id.
        turns: Each conversation's requests by id; all but the first are blocked.
        passed_over: The longest waiter, and the number of steps in which later arrivals ran instead.
        step_limit: Keeps steps smaller after one ran out of memory.
    """

    cache: Cache
    requests: HashTrieMap[int, RequestState] = dataclasses.field(default_factory=HashTrieMap)
    running: tuple[int, ...] = ()
    queue: SortedMap[tuple[float, int], int] = dataclasses.field(default_factory=SortedMap)
    arrivals: SortedMap[int, int] = dataclasses.field(default_factory=SortedMap)
    holding: tuple[int, ...] = ()
    preempted: int = 0
    deadlines: SortedMap[tuple[float, int], int] = dataclasses.field(default_factory=SortedMap)
    turns: HashTrieMap[str, SortedMap[int, int]] = dataclasses.field(default_factory=HashTrieMap)
    passed_over: tuple[int, int] = (-1, 0)
    counters: Counters = dataclasses.field(default_factory=Counters)
    step_limit: StepLimit | None = None

    def __repr__(self) -> str:
        return (
            f"SchedulerState(step={self.counters.steps}, running={list(self.running)}, "
            f"waiting={len(self.requests) - len(self.running)}, pages_available={self.cache.pools[0].available})"
        )

    def _repr_html_(self) -> str:
        return views.state(self)


def new_table(cache: Cache, request: Request) -> BlockTable:
    if request.reading is not None and request.reading.pooled:
        return BlockTable(encodings=request.encodings)
    table = cache.new_table(request.context_key, request.encodings)
    if request.steering is None or not table.keys:
        return table
    return table._replace(keys=(key_of(table.keys[0] + request.steering.digest),))


def initial_state(config: ResolvedConfig, fingerprint: bytes = b"") -> SchedulerState:
    """An idle scheduler. `fingerprint` stands for the weights, and enters every prefix key."""
    return SchedulerState(empty_cache(config, fingerprint))
