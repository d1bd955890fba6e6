"""What the kinds of cache share that add one pool to another cache."""

import dataclasses
from typing import Self

from mirjax.kv_cache.interface import Cache, Need
from mirjax.kv_cache.pool import Move, PagePool
from mirjax.kv_cache.table import BlockTable
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens


@dataclasses.dataclass(frozen=True)
class Layered:
    """A request takes all that it needs of `pool` at admission, and a waiter holds none of it. Its need comes last."""

    base: Cache
    pool: PagePool
    page_size: int

    @property
    def fingerprint(self) -> bytes:
        return self.base.fingerprint

    @property
    def pools(self) -> tuple[PagePool, ...]:
        return *self.base.pools, self.pool

    @property
    def max_tokens(self) -> int:
        return self.base.max_tokens

    def new_table(self, context_key: str | None, encodings: tuple[Encoding, ...] = ()) -> BlockTable:
        return self.base.new_table(context_key, encodings)

    def room(self, table: BlockTable) -> int:
        return self.base.room(table)

    def fits(self, need: Need, reserve: float = 0) -> bool:
        """The reserve is for growth, so this pool keeps none."""
        return self.base.fits(need[:-1], reserve) and sum(need[-1:]) <= self.pool.available

    def waiters_help(self, need: Need) -> bool:
        return self.base.waiters_help(need[:-1])

    def seen(self, table: BlockTable, tokens: Tokens, usable: int) -> int:
        return self.base.seen(table, tokens, usable)

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need) -> tuple[Self, BlockTable]:
        pool, table = self._leave(table)
        base, table = self.base.shrink(table, tokens, wanted[:-1])
        return self._with(base, pool), table

    def release(self, table: BlockTable, tokens: Tokens) -> tuple[Self, BlockTable]:
        pool, table = self._leave(table)
        base, table = self.base.release(table, tokens)
        return self._with(base, pool), table

    def keeps(self, context_key: str) -> bool:
        return self.base.keeps(context_key) or context_key in self.pool.conversations.latest

    def release_conversation(self, context_key: str | None = None) -> Self:
        return self._with(self.base.release_conversation(context_key), self.pool.release_conversation(context_key))

    def offload(self) -> Self:
        return self._with(self.base.offload(), self.pool.evict_down_to(0))

    def clear(self) -> Self:
        return self._with(self.base.clear(), self.pool.forget_all())

    def drain_moves(self) -> tuple[Self, tuple[Move, ...]]:
        base, moves = self.base.drain_moves()
        if not self.pool.sources:
            return self._with(base, self.pool), moves
        return self._with(base, self.pool.moved()), moves + self.pool.moves(len(base.pools))

    def _leave(self, table: BlockTable) -> tuple[PagePool, BlockTable]:
        """The pool without the table's share of it, and the table as the base has it."""
        raise NotImplementedError

    def _with(self, base: Cache, pool: PagePool) -> Self:
        return self if base is self.base and pool is self.pool else dataclasses.replace(self, base=base, pool=pool)
