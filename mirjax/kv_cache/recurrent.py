"""The recurrent cache kind: a slot of state for each running request, and copies of it as checkpoints.

A checkpoint goes by the key of the prefix that it has absorbed, and is always idle, so the pool evicts, offloads and
keeps it like any page. A span ends where one is due. The copy is then a move that the next plan starts with.
"""

import dataclasses
from typing import Self

import jax

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.interface import Cache, Need
from mirjax.kv_cache.layered import Layered
from mirjax.kv_cache.pool import PagePool
from mirjax.kv_cache.pools import MOST_POSITIONS, PoolSpec
from mirjax.kv_cache.table import BlockTable, Match, Recurrence, Windows
from mirjax.types.request import Tokens

# A long prompt leaves a checkpoint after every so many steps' worth of tokens, for the case that it is preempted.
_STEPS_A_STRIDE = 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RecurrentCache(Layered):
    """A `Cache`. The base says how far a prompt matches, and its pages are read-only until the state is there too.

    Admission leaves `spare` slots to checkpoints. A full batch would otherwise hold them all, and nothing would hit.
    """

    stride: int
    spare: int

    @staticmethod
    def empty(config: ResolvedConfig, spec: PoolSpec, base: Cache) -> "RecurrentCache":
        pool = PagePool.empty(config, spec.pages, spec.host_pages, config.max_checkpoints)
        stride = spec.pages_for(_STEPS_A_STRIDE * config.max_num_batched_tokens) * config.page_size
        spare = min(spec.pages // 4, pool.max_cached) if pool.shared else 0
        return RecurrentCache(base, pool, config.page_size, stride, spare)

    @property
    def rewinds(self) -> bool:
        return False

    def horizon(self, table: BlockTable) -> int:
        return min(self.base.horizon(table), self._next_checkpoint(table))

    def need(self, table: BlockTable, tokens: int, match: Match | None = None) -> Need:
        return *self.base.need(table, tokens, match), int(table.recurrence.slot is None)

    def fits(self, need: Need, reserve: float = 0) -> bool:
        return self.base.fits(need[:-1], reserve) and sum(need[-1:]) + self.spare <= self.pool.available

    def allocate(self, table: BlockTable, tokens: int, match: Match | None = None) -> tuple[Self, BlockTable]:
        if match is None or (own := match.recurrence) is None:
            base, table = self.base.allocate(table, tokens)
            return self._with(base, self.pool), table
        base, table = self.base.allocate(table, tokens, match._replace(tokens=own.read_only))
        pool, found = self.pool, self._find(table.keys, match.tokens)
        pool, slot = pool.take() if found is None else pool.reuse(found).take(pool.source_of(found))
        return self._with(base, pool), table._replace(written=match.tokens, recurrence=own._replace(slot=slot))

    def match(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        match, size = self.base.match(table, tokens, usable), self.page_size
        keys, end = table.keys + match.keys, match.tokens // size * size
        start = next((each for each in range(end, 0, -size) if self._find(keys, each) is not None), 0)
        # Where this prompt leaves what was seen, and where its repeat, another image or another question would start.
        # A repeat starts at the first position that it needs, which for a score is the end of the context.
        images = [each.readers for each in table.encodings]
        last = len(tokens) - 1 if usable is None else usable
        partings = end, last, *((images[0].start, images[-1].stop) if images else ())
        boundaries = {each // size * size for each in partings} if keys and self.pool.max_cached else set()
        due, found = tuple(sorted(each for each in boundaries if each > start)), self._find(keys, start)
        return match._replace(
            tokens=start,
            source=None if found is None else "host" if self.pool.on_host(found) else match.source,
            awaits=match.awaits + ((keys[end // size],) if end in due else ()),
            method="checkpoint" if start else None,
            recurrence=Recurrence(None, len(tokens), match.tokens, due, restored=start),
        )

    def expect(self, table: BlockTable, tokens: Tokens, usable: int | None = None) -> Match:
        match = self.base.expect(table, tokens, usable)
        return match._replace(tokens=0, source=None, recurrence=Recurrence(None, len(tokens), match.tokens))

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> tuple[Self, BlockTable]:
        base, table = self.base.receive(table, tokens, theirs)
        return self._with(base, self.pool), table

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        due = [each for each in table.recurrence.due if each > table.written]
        return *self.base.coming(table, tokens), *self._keys(table, due)

    def publish(self, table: BlockTable, tokens: Tokens, written: int, tail: bool) -> tuple[Self, BlockTable]:
        base, saves = self.base, written == self._next_checkpoint(table)
        if written > table.recurrence.read_only:
            base, table = base.publish(table, tokens, written, tail)
        table = table._replace(written=written)
        # No span passes a checkpoint before its commit, so the slot holds the state at just this position.
        pool, table = self._save(table) if saves else (self.pool, table)
        return self._with(base, pool), table

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> tuple[Self, BlockTable]:
        own, size = table.recurrence, self.page_size
        pool = self.pool.forget_addresses(table.keys[trusted // size + 1 : table.written // size + 1])
        base, table = self.base.retract(_of_base(table), tokens, max(trusted, own.read_only))
        return self._with(base, pool), table._replace(recurrence=own._replace(read_only=table.written))

    def _leave(self, table: BlockTable) -> tuple[PagePool, BlockTable]:
        pool, own = self.pool, table.recurrence
        if own.slot is None:
            return pool, table
        passed = {own.restored, *(each for each in own.due if each <= table.written), own.moving} - {0}
        if table.context_key is not None and (keys := self._keys(table, sorted(passed))):
            pool = pool.keep_conversation(table.context_key, keys)
        return pool.release(own.slot), _of_base(table)

    def _next_checkpoint(self, table: BlockTable) -> int:
        if not table.keys or not self.pool.max_cached:
            return MOST_POSITIONS
        own, written = table.recurrence, table.written
        if (boundary := (written // self.page_size + 1) * self.page_size) >= own.prefill_end:
            return boundary
        stops = (written // self.stride + 1) * self.stride, -(-own.prefill_end // self.page_size) * self.page_size
        return min(*stops, *(each for each in own.due if each > written))

    def _save(self, table: BlockTable) -> tuple[PagePool, BlockTable]:
        """Nothing is preempted for a checkpoint, so one may go untaken."""
        pool, own = self.pool, table.recurrence
        assert own.slot is not None
        if (twin := self._find(table.keys, table.written)) is not None:
            return pool.touch(twin), table._replace(recurrence=own._replace(moving=table.written, owns_moving=False))
        if own.owns_moving and (earlier := self._find(table.keys, own.moving)) is not None:
            # It still serves if a preemption takes the pages after it.
            pool = pool.demote(earlier) if pool.shared else pool.forget(earlier)
        # Where the request left a shared prefix, others may start too. That stays in use for as long as it runs.
        parting = table.keys[(own.read_only if own.read_only < table.written else own.restored) // self.page_size]
        pool = _touched(pool, parting)
        if not pool.device.free and all(pool.prefixes.addresses[page] == parting for page in pool.device.idle.values()):
            return pool, table
        (pool, copy), depth = pool.take(own.slot), table.written // self.page_size
        pool = pool.publish(table.keys[depth], copy, depth).release(copy)
        own = own._replace(moving=table.written, owns_moving=table.written not in own.due)
        return _touched(pool, parting), table._replace(recurrence=own)

    def _find(self, keys: tuple[bytes, ...], position: int) -> int | None:
        return self.pool.prefixes.pages.get(keys[position // self.page_size]) if keys else None

    def _keys(self, table: BlockTable, boundaries: list[int]) -> tuple[bytes, ...]:
        """Those that the table knows."""
        indices = (each // self.page_size for each in boundaries)
        return tuple(table.keys[index] for index in indices if index < len(table.keys))


def _touched(pool: PagePool, key: bytes) -> PagePool:
    return pool if (page := pool.prefixes.pages.get(key)) is None else pool.touch(page)


def _of_base(table: BlockTable) -> BlockTable:
    """The table as the full layers have it, which may be ahead of the state."""
    return table._replace(written=max(table.written, table.recurrence.read_only), recurrence=Recurrence())
