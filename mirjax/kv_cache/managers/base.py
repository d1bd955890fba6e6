"""The interface of a KV-cache manager, which looks after the pools of one kind of layer."""

import abc
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from mirjax.kv_cache.block_table import BlockTable, Match, Windows
from mirjax.kv_cache.page_pool import PagePool, PoolOptions
from mirjax.kv_cache.pool_spec import MOST_POSITIONS, PoolSpec
from mirjax.types.request import Tokens


class CacheConfig(PoolOptions, Protocol):
    """What the KV cache reads of a `ResolvedConfig`."""

    @property
    def pools(self) -> tuple[PoolSpec, ...]: ...
    @property
    def page_size(self) -> int: ...
    @property
    def max_cached_pages(self) -> int | None: ...
    @property
    def max_checkpoints(self) -> int | None: ...
    @property
    def max_num_batched_tokens(self) -> int: ...
    @property
    def lookahead(self) -> int: ...
    def width(self, pool: PoolSpec) -> int: ...


class Lookup(NamedTuple):
    """A waiting request's search of the prefix cache.

    Attributes:
        usable: It may skip at most so many tokens, since it needs the outputs of the rest.
        remote: Another engine will prefill it. It then shares only whole pages of full attention and of encoders.
    """

    table: BlockTable
    tokens: Tokens
    usable: int
    remote: bool = False


class Manager(abc.ABC):
    """Changes its `pools` in place, and returns each request's next block table.

    A request writes only to pages that it alone holds, past what is cached of them. While a request decodes, a manager
    hears of it only at page boundaries, so `table.num_computed_tokens` may lag within a page.

    Attributes:
        rewinds: A request can go on from its committed tokens after a step has run past them.
    """

    pools: tuple[PagePool, ...]
    rewinds = True

    @abc.abstractmethod
    def match(self, lookup: Lookup, match: Match) -> Match:
        """Extends or cuts back the hit that the managers before this one found."""

    @abc.abstractmethod
    def need(self, tables: Sequence[BlockTable], tokens: Sequence[int], match: Match | None) -> tuple[int, ...]:
        """The pages that `grow` would use up in each pool, after `adopt` for one table that has a `match`."""

    @abc.abstractmethod
    def fits(self, need: tuple[int, ...], reserve: float) -> bool:
        """Whether those are available, with a share of each growing pool to spare."""

    @abc.abstractmethod
    def adopt(self, table: BlockTable, match: Match) -> BlockTable:
        """Admits a request: takes the cached pages of its hit, and any that it needs only once."""

    @abc.abstractmethod
    def cache(self, table: BlockTable, tokens: Tokens, computed: range, tail: bool) -> BlockTable:
        """Makes the newly `computed` positions reusable: whole pages, and with `tail` a last partial one too."""

    @abc.abstractmethod
    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        """Takes out of the cache what a failed request computed after `trusted` positions."""

    @abc.abstractmethod
    def release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        """Gives back the table's pages. With `until`, full attention stops once so many are available."""

    def grow(self, tables: Sequence[BlockTable], tokens: Sequence[int]) -> Sequence[BlockTable]:
        """Takes new pages, until each table has room for so many positions."""
        return tables

    def bounds(self, table: BlockTable) -> tuple[int, int]:
        """The positions that the table has room for, and those that plans may write before the next commit."""
        return MOST_POSITIONS, MOST_POSITIONS

    def share(self, table: BlockTable, tokens: Tokens) -> None:  # noqa: B027
        """Caches what a decoding request has computed since its last page boundary, if a hit can start in a page."""

    def plan_ahead(self, table: BlockTable, position: int) -> BlockTable:
        """A step in flight ends at the table's horizon, `position`. Moves that on before the commit, if it can."""
        return table

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        """The addresses that the request will cache next, to compare with `Match.awaits`."""
        return ()

    def seen(self, lookup: Lookup) -> int:
        """The request's tokens that were computed here before, even if a checkpoint is yet to come."""
        return 0

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> BlockTable:
        """Records that a prefill engine has filled the table, from one of its own whose windows were `theirs`."""
        return table
