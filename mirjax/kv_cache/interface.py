"""The scheduler's whole view of memory. It never asks which kinds of layer a model has."""

from typing import Protocol, Self

from mirjax.kv_cache.pool import Move, PagePool
from mirjax.kv_cache.table import BlockTable, Match, Windows
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens

# A number of pages for each kind of layer. Only the cache that gave it reads it; the empty one asks for nothing.
Need = tuple[int, ...]


class Cache(Protocol):
    """Every method is pure. A request writes only to pages that it alone holds, past what is published of them."""

    @property
    def fingerprint(self) -> bytes:
        """Stands for the weights in every key."""

    @property
    def pools(self) -> tuple[PagePool, ...]:
        """One for each of the config's `pools`."""

    @property
    def max_tokens(self) -> int:
        """The longest that one request can grow, alone."""

    @property
    def rewinds(self) -> bool:
        """Whether a request can go on from its committed tokens after a step has run past them."""

    def new_table(self, context_key: str | None, encodings: tuple[Encoding, ...] = ()) -> BlockTable: ...

    def room(self, table: BlockTable) -> int:
        """The positions that are allocated to the table."""

    def horizon(self, table: BlockTable) -> int:
        """Those of them that plans may write until the next commit."""

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        """What `allocate` would use up."""

    def fits(self, need: Need, reserve: float = 0) -> bool:
        """Whether that is available, with a share of each pool to spare."""

    def waiters_help(self, need: Need) -> bool:
        """Whether what is short is of a kind that requests keep through a partial preemption."""

    def allocate(self, table: BlockTable, tokens: int, match: Match | None = None) -> tuple[Self, BlockTable]:
        """Extends the table by `match`, which admission gives, and then until it has room for `tokens` positions."""

    def match(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        """The most that a waiter can skip of `usable` tokens: by default all but the last, whose logits are needed."""

    def seen(self, table: BlockTable, tokens: Tokens, usable: int) -> int:
        """The tokens of a new request and its source that were computed here, even if a checkpoint is yet to come."""

    def expect(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        """A `match` that shares only whole pages of full layers and encoders, so that another engine fills all else."""

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> tuple[Self, BlockTable]:
        """Records that the table, which `expect` matched, was filled with all of `tokens` from one with `theirs`."""

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        """What the table publishes next, to compare with `Match.awaits`."""

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple[Self, BlockTable]:
        """Records that `written` positions are committed. Whole pages become reusable, and with `tail` the rest.

        The table may come back with more, if the request can now skip ahead.
        """

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple[Self, BlockTable]:
        """Unpublishes all after the last page boundary within `trusted` positions, for a request that is ending."""

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple[Self, BlockTable]:
        """Makes the table a waiter's, and gives back pages from its tail until `wanted` fits or it is empty."""

    def release(self, table: BlockTable, tokens: Tokens) -> tuple[Self, BlockTable]:
        """Gives back every page. What was written stays cached, and a conversation keeps it."""

    def keeps(self, context_key: str) -> bool:
        """Whether it keeps anything for the conversation."""

    def release_conversation(self, context_key: str | None = None) -> Self:
        """Ends one conversation, or all. Its pages become ordinary cached ones, or free if nothing is shared."""

    def offload(self) -> Self:
        """Evicts every cached page from the device, to the host as far as it has room."""

    def clear(self) -> Self:
        """Forgets all that is cached. Requests keep the pages that they hold."""

    def drain_moves(self) -> tuple[Self, tuple[Move, ...]]:
        """The copies that must run before the next step."""
