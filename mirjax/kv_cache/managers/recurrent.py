"""Recurrent layers: a page of state for each running request, and copies of it as checkpoints.

A checkpoint goes by the key of the prefix that it has absorbed. Nobody holds it, so the pool evicts, offloads and keeps
it like any cached page. A span ends where one is due, and the copy is a move that the next plan starts with. If that
plan is made before the commit, the request holds the copy until the commit gives it its key.
"""

from collections.abc import Callable, Sequence

from mirjax.kv_cache.block_table import BlockTable, Match, Recurrence
from mirjax.kv_cache.managers.base import CacheConfig, Lookup, Manager
from mirjax.kv_cache.page_pool import PagePool, PoolState
from mirjax.kv_cache.pool_spec import MOST_POSITIONS, PoolSpec
from mirjax.types.request import Tokens

# A long prompt leaves a checkpoint after every so many steps' worth of tokens, for the case that it is preempted.
_STEPS_A_STRIDE = 4


class RecurrentStateManager(Manager):
    """A request starts at the latest checkpoint within its matched prefix, whose pages are read-only until then.

    Admission leaves `spare` pages to checkpoints. A full batch would otherwise hold them all, and nothing would hit.
    """

    rewinds = False

    def __init__(self, config: CacheConfig, spec: PoolSpec, state: PoolState) -> None:
        self.pool, self.page_size = PagePool(state, config, config.max_checkpoints), config.page_size
        self.pools, self.shared = (self.pool,), config.enable_prefix_caching
        self.stride = spec.pages_for(_STEPS_A_STRIDE * config.max_num_batched_tokens) * config.page_size
        self.spare = min(spec.pages // 4, self.pool.max_cached) if self.shared else 0

    def match(self, lookup: Lookup, match: Match) -> Match:
        table, size = lookup.table, self.page_size
        if lookup.remote:
            return match._replace(tokens=0, position=0, source=None, recurrence=Recurrence(None, len(lookup.tokens)))
        keys, end = table.keys + match.keys, match.prefix // size * size
        start = next(
            (at for at in range(match.position // size * size, 0, -size) if self._find(keys, at) is not None), 0
        )
        # Where this prompt leaves what was seen, and where its repeat, another image or another question would start.
        # A repeat starts at the first position that it needs, which for a score is the end of the context.
        partings = [end, lookup.usable]
        if table.encodings:
            partings += table.encodings[0].readers.start, table.encodings[-1].readers.stop
        boundaries = {parting // size * size for parting in partings} if keys and self.pool.max_cached else set()
        due, found = tuple(sorted(at for at in boundaries if at > start)), self._find(keys, start)
        return match._replace(
            tokens=start,
            position=start,
            source=None if found is None else "host" if self.pool.on_host(found) else match.source,
            awaits=match.awaits + ((keys[end // size],) if end in due else ()),
            method="checkpoint" if start else None,
            recurrence=Recurrence(None, len(lookup.tokens), due, restored=start),
            agreed=match.windows is None or start == match.position,
        )

    def need(self, tables: Sequence[BlockTable], tokens: Sequence[int], match: Match | None) -> tuple[int, ...]:
        return (0 if match is None else 1,)

    def fits(self, need: tuple[int, ...], reserve: float) -> bool:
        return not need[0] or need[0] + self.spare <= self.pool.available

    def adopt(self, table: BlockTable, match: Match) -> BlockTable:
        assert match.recurrence is not None
        if (checkpoint := self._find(table.keys, match.position)) is None:
            (slot,) = self.pool.take(1)
        else:
            self.pool.reuse(checkpoint)
            slot = self.pool.take_copy(self.pool.source_of(checkpoint))
        return table._replace(read_only=match.prefix, recurrence=match.recurrence._replace(slot=slot))

    def cache(self, table: BlockTable, tokens: Tokens, computed: range, tail: bool) -> BlockTable:
        recurrence = table.recurrence
        if recurrence.planned:
            table = table._replace(recurrence=recurrence._replace(planned=0, copy=None))
            if computed.stop == recurrence.planned:
                return self._save(table, lambda: recurrence.copy, spare=recurrence.copy)
            self._drop(recurrence.copy)  # The step stopped early, so the copy is of another position.
        elif computed.stop == self._next_checkpoint(table, computed.start):
            # No span has passed the checkpoint, so the state is that of just this position.
            return self._save(table, lambda: self._copy_state(table, computed.stop))
        return table

    def plan_ahead(self, table: BlockTable, position: int) -> BlockTable:
        if table.recurrence.planned or position != self._next_checkpoint(table, table.num_computed_tokens):
            return table
        if not self.pool.free.size and (earlier := self._superseded(table)) is not None:
            self.pool.demote(earlier)  # Or the copy would evict another prompt's checkpoint.
        planned = table.recurrence._replace(planned=position, copy=self._copy_state(table, position))
        return table._replace(recurrence=planned)

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        size = self.page_size
        self.pool.forget_addresses(table.keys[trusted // size + 1 : table.num_computed_tokens // size + 1])
        return table

    def release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        recurrence = table.recurrence
        if recurrence.slot is None:
            return table
        passed = {at for at in recurrence.due if at <= table.num_computed_tokens}
        checkpoints = sorted({recurrence.restored, *passed, recurrence.moving} - {0})
        if table.context_key is not None and (keys := self._keys(table, checkpoints)):
            self.pool.keep_conversation(table.context_key, keys)
        self._drop(recurrence.copy)
        self.pool.release([recurrence.slot])
        return table._replace(recurrence=Recurrence())

    def bounds(self, table: BlockTable) -> tuple[int, int]:
        return MOST_POSITIONS, self._next_checkpoint(table, table.recurrence.planned or table.num_computed_tokens)

    def coming(self, table: BlockTable, tokens: Tokens) -> tuple[bytes, ...]:
        return self._keys(table, [at for at in table.recurrence.due if at > table.num_computed_tokens])

    def _next_checkpoint(self, table: BlockTable, position: int) -> int:
        if not table.keys or not self.pool.max_cached:
            return MOST_POSITIONS
        recurrence, size = table.recurrence, self.page_size
        if (boundary := (position // size + 1) * size) >= recurrence.prefill_end:
            return boundary
        stops = (position // self.stride + 1) * self.stride, -(-recurrence.prefill_end // size) * size
        return min(*stops, *(at for at in recurrence.due if at > position))

    def _save(self, table: BlockTable, copy_state: Callable[[], int | None], spare: int | None = None) -> BlockTable:
        """Caches a checkpoint at the table's position. If there is one already, a `spare` copy is given back."""
        pool, recurrence, position = self.pool, table.recurrence, table.num_computed_tokens
        if (twin := self._find(table.keys, position)) is not None:
            pool.touch(twin)
            self._drop(spare)
            return table._replace(recurrence=recurrence._replace(moving=position, owns_moving=False))
        if (earlier := self._superseded(table)) is not None:
            if self.shared:
                pool.demote(earlier)  # It still serves if a preemption takes the pages after it.
            else:
                pool.forget([earlier])
        if (copy := copy_state()) is None:
            return table
        depth = position // self.page_size
        pool.cache([table.keys[depth]], [copy], depth)
        pool.release([copy])
        self._touch(self._parting(table, position))
        return table._replace(
            recurrence=recurrence._replace(moving=position, owns_moving=position not in recurrence.due)
        )

    def _superseded(self, table: BlockTable) -> int | None:
        """The page of the checkpoint that the request took in passing, which its next one replaces."""
        return self._find(table.keys, table.recurrence.moving) if table.recurrence.owns_moving else None

    def _copy_state(self, table: BlockTable, position: int) -> int | None:
        """A held page that the next plan fills with the state. Nothing is preempted for one, so there may be none."""
        pool, parting = self.pool, self._parting(table, position)
        assert table.recurrence.slot is not None
        self._touch(parting)
        if not pool.free.size and all(pool.prefixes.addresses[page] == parting for page in pool.evictable.values()):
            return None
        return pool.take_copy(table.recurrence.slot)

    def _parting(self, table: BlockTable, position: int) -> bytes:
        """The key at which the request left a shared prefix. Others may start there too, so that stays in use."""
        left_at = table.read_only if table.read_only < position else table.recurrence.restored
        return table.keys[left_at // self.page_size]

    def _drop(self, copy: int | None) -> None:
        if copy is not None:
            self.pool.release([copy])

    def _touch(self, key: bytes) -> None:
        if (page := self.pool.find(key)) is not None:
            self.pool.touch(page)

    def _find(self, keys: tuple[bytes, ...], position: int) -> int | None:
        return self.pool.find(keys[position // self.page_size]) if keys else None

    def _keys(self, table: BlockTable, boundaries: list[int]) -> tuple[bytes, ...]:
        """The keys at those of the boundaries that the table has reached."""
        indices = (boundary // self.page_size for boundary in boundaries)
        return tuple(table.keys[index] for index in indices if index < len(table.keys))
