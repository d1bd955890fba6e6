"""How far one request has come: its phase, its tokens and its pages."""

import enum
from typing import NamedTuple

from mirjax.kv_cache.block_table import BlockTable
from mirjax.kv_cache.managers.base import Lookup
from mirjax.types.request import Outcome, Request, Tokens


class Phase(enum.StrEnum):
    """`BLOCKED -> WAITING -> RUNNING <-> PREEMPTED`, and from each of them to `ENDED`.

    In disaggregated prefill, the decode engine's request is `RECEIVING` before it runs, and the prefill engine's is
    `REMOTE` after.
    """

    BLOCKED = "blocked"  # Behind an earlier turn of its conversation.
    WAITING = "waiting"
    RUNNING = "running"
    PREEMPTED = "preempted"
    RECEIVING = "receiving"  # It holds a slot and empty pages, while another engine prefills it.
    REMOTE = "remote"  # It is prefilled, and holds its slot and pages until another engine has pulled them.
    ENDED = "ended"  # It stays in the state only until the last plan that uses its pages is committed.


class History(NamedTuple):
    """The facts that a request's `Completion` reports.

    Attributes:
        updated_at: The length of its output at each update of the weights that its K and V or its tokens outlived.
        stale: Some of its K and V are from older weights.
        recomputed_at: The lengths of its output at which it lost such K and V.
    """

    admitted_at: float | None = None
    cached_tokens: int = 0
    cache_source: str | None = None
    preemptions: int = 0
    shared_steps: int = 0
    shared_tokens: int = 0
    weights_version: int = 0
    updated_at: tuple[int, ...] = ()
    stale: bool = False
    recomputed_at: tuple[int, ...] = ()

    def recomputed(self, output_length: int) -> "History":
        """For a request that has lost its KV cache, and will compute it again on the current weights."""
        if not output_length:
            return self._replace(stale=False, updated_at=())
        noted = (output_length,) if self.stale and output_length not in self.recomputed_at else ()
        return self._replace(stale=False, recomputed_at=self.recomputed_at + noted)

    @property
    def prompt_version(self) -> int:
        """For a request that has ended, the `weights_version` that began to read its prompt."""
        return self.weights_version - len(self.updated_at)

    def token_versions(self, output_length: int) -> list[int]:
        """For a request that has ended, the `weights_version` when each of its tokens was sampled."""
        versions: list[int] = []
        for version, end in enumerate((*self.updated_at, output_length), self.prompt_version):
            versions += [version] * (end - len(versions))
        return versions[:output_length]


class RequestState(NamedTuple):
    """One request in the scheduler. While it has a slot, `SlotTable` keeps its counters and builds this on demand.

    Attributes:
        tokens: Its prompt and its committed output.
        limit: The length of `tokens` at which it ends with `length`.
        rank: Its place in the queue, from the policy.
        slot: While it runs, its row in the slot table and in the device's per-request arrays.
        num_scheduled_tokens: The positions that plans cover, committed or not.
        num_pending_tokens: The tokens that uncommitted plans will sample.
        in_flight: The uncommitted plans that it is in.
        last_step: The step in which it last ran or was admitted.
        failures: The steps that threw with it in them, since its last new token.
        draft_misses: How many checks of its drafts in a row accepted few.
        draft_resume_at: The length from which it may draft again.
        checking_drafts: A step that checks its drafts is in flight.
        scored: The most positions that were ever committed.
        starved: It was admitted by the starvation limit.
        lease: In disaggregated prefill, when it stops waiting for the other engine.
    """

    request: Request
    tokens: Tokens
    table: BlockTable
    limit: int
    rank: float
    phase: Phase = Phase.WAITING
    slot: int = -1
    num_scheduled_tokens: int = 0
    num_pending_tokens: int = 0
    in_flight: int = 0
    last_step: int = 0
    failures: int = 0
    draft_misses: int = 0
    draft_resume_at: int = 0
    checking_drafts: bool = False
    scored: int = 0
    starved: bool = False
    lease: float | None = None
    history: History = History()
    outcome: Outcome | None = None

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def handing_over(self) -> bool:
        """It waits for another engine to fill its pages, or to pull them."""
        return self.phase in (Phase.RECEIVING, Phase.REMOTE)

    @property
    def length(self) -> int:
        """Its tokens, with those that are still on the device."""
        return len(self.tokens) + self.num_pending_tokens

    @property
    def output_length(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def uncomputed(self) -> int:
        """The tokens to run before it can sample: a prompt, the rest of one, or the last token sampled."""
        return self.length - self.num_scheduled_tokens

    @property
    def work(self) -> int:
        """The token budget that those would take, with the rows that the encoder has yet to read."""
        unencoded = self.table.unencoded(self.num_scheduled_tokens)
        return self.uncomputed + sum(encoded.encoding.rows for encoded in unencoded)

    @property
    def unscored(self) -> range:
        """The prompt's positions whose log-probabilities or hidden states have yet to be read."""
        reading = self.request.reading
        return range(0) if reading is None else range(max(self.scored, reading.first), reading.stop)

    @property
    def decoding(self) -> bool:
        """Its next token is all that it has to compute."""
        scheduled = self.num_scheduled_tokens
        return self.length - 1 == scheduled >= len(self.request.prompt) and not self.table.unencoded(scheduled)

    @property
    def activity(self) -> str:
        """Its phase, with `prefill` or `decode` in place of `running`."""
        if self.phase is Phase.RUNNING:
            return "decode" if self.decoding else "prefill"
        return self.phase.value

    @property
    def lookup(self) -> Lookup:
        """Its search of the prefix cache, which may skip all before the first position whose output is needed."""
        usable = self.unscored.start if self.unscored else len(self.tokens) - 1
        usable = next(iter(self.request.captured(self.scored, usable)), usable)
        return Lookup(self.table, self.tokens, usable)
