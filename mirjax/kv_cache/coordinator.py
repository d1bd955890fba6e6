"""The scheduler's whole view of the KV cache. It never asks which kinds of layer a model has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mirjax.kv_cache.block_table import BlockTable, Match, Windows
from mirjax.kv_cache.managers.base import CacheConfig, Lookup, Manager
from mirjax.kv_cache.managers.encoder import EncoderCacheManager
from mirjax.kv_cache.managers.full import FullAttentionManager
from mirjax.kv_cache.managers.prefix_hashes import REMEMBERED_PAGES, PrefixHashIndex
from mirjax.kv_cache.managers.recurrent import RecurrentStateManager
from mirjax.kv_cache.managers.window import SlidingWindowManager
from mirjax.kv_cache.page_pool import Move, PoolState
from mirjax.kv_cache.prefix_index import key_of
from mirjax.kv_cache.specs import Kind
from mirjax.types.request import Request, Tokens

# For each manager, a number of pages in each of its pools.
Need = list[tuple[int, ...]]
_NO_MATCH = Match.of(0)


class KVCacheState(NamedTuple):
    """The KV cache's bookkeeping, as an immutable value.

    Attributes:
        pools: One for each of the config's `pools`.
        prefix_hashes: That of `PrefixHashIndex`, in a model with no full-attention layers.
        fingerprint: Stands for the weights in every key.
        max_tokens: The longest that one request can grow, alone.
    """

    pools: tuple[PoolState, ...]
    prefix_hashes: PoolState | None
    fingerprint: bytes
    max_tokens: int

    @staticmethod
    def empty(config: CacheConfig, fingerprint: bytes) -> KVCacheState:
        pools = tuple(PoolState.empty(spec.pages, spec.host_pages) for spec in config.pools)
        hashes = None if config.pools[0].kind is Kind.FULL else PoolState.empty(REMEMBERED_PAGES)
        return KVCacheState(pools, hashes, fingerprint, min(spec.max_tokens for spec in config.pools))

    def keeps(self, context_key: str) -> bool:
        """Whether anything is kept for the conversation."""
        return any(context_key in pool.conversations.latest for pool in (*self.pools, self.prefix_hashes) if pool)

    def new_table(self, config: CacheConfig, request: Request) -> BlockTable:
        """An empty block table. Its root key covers the weights and the request's salt, so equal keys mean equal K/V.

        With prefix caching off, each conversation has a root of its own, and other requests have none.
        """
        context_key = request.context_key if config.enable_conversations else None
        if not request.cacheable or not (config.enable_prefix_caching or context_key is not None):
            return BlockTable(encodings=request.encodings)
        scope = b"" if config.enable_prefix_caching else f"conversation {context_key!a}".encode()
        root = key_of(self.fingerprint + request.salt + scope)
        return BlockTable(
            keys=(root,), context_key=context_key, encodings=request.encodings, position_salts=request.position_salts
        )


class KVCacheCoordinator:
    """Builds the next `KVCacheState`, by calling one manager for each kind of layer. `Manager` describes the methods.

    The first manager says how far a prompt matches. So it comes first when pages are found, and last when they go.
    Managers see a request's tokens only as its table has `salted` them.
    """

    def __init__(self, config: CacheConfig, state: KVCacheState) -> None:
        self._config, self._initial, self.managers = config, state, _managers(config, state)
        self._all_pools = [pool for manager in self.managers for pool in manager.pools]
        self._pools = self._all_pools[-len(state.pools) :]

    def state(self) -> KVCacheState:
        hashes = self._initial.prefix_hashes and self._all_pools[0].state()
        pools = tuple([pool.state() for pool in self._pools])
        return KVCacheState(pools, hashes, self._initial.fingerprint, self._initial.max_tokens)

    @property
    def rewinds(self) -> bool:
        return all(manager.rewinds for manager in self.managers)

    def new_table(self, request: Request) -> BlockTable:
        return self._initial.new_table(self._config, request)

    def match(self, lookup: Lookup) -> Match:
        """The longest prefix that a waiting request can skip. Looking changes nothing."""
        lookup = lookup._replace(tokens=lookup.table.salted(lookup.tokens))
        while True:
            match = _NO_MATCH
            for manager in self.managers:
                match = manager.match(lookup, match)
            if match.agreed:
                return match
            # Window and recurrent layers must start at one position, so all look again from the earlier.
            lookup = lookup._replace(usable=match.position)

    def seen(self, lookup: Lookup) -> int:
        lookup = lookup._replace(tokens=lookup.table.salted(lookup.tokens))
        return sum(manager.seen(lookup) for manager in self.managers)

    def coming(self, table: BlockTable, tokens: Tokens) -> list[bytes]:
        tokens = table.salted(tokens)
        return [address for manager in self.managers for address in manager.coming(table, tokens)]

    def bounds(self, table: BlockTable) -> tuple[int, int]:
        room, horizon = self.managers[0].bounds(table)
        for manager in self.managers[1:]:
            room, horizon = map(min, (room, horizon), manager.bounds(table))
        return room, horizon

    def need_to_admit(self, table: BlockTable, tokens: int, match: Match) -> Need:
        return [manager.need([table], [tokens], match) for manager in self.managers]

    def need_to_grow(self, tables: Sequence[BlockTable], tokens: Sequence[int]) -> Need:
        return [manager.need(tables, tokens, None) for manager in self.managers]

    def fits(self, need: Need, reserve: float = 0) -> bool:
        return all(manager.fits(pages, reserve) for manager, pages in zip(self.managers, need, strict=True))

    def waiters_help(self, need: Need) -> bool:
        """Whether full-attention pages are short. Only those stay with a request after a partial preemption."""
        return not self.managers[0].fits(need[0], 0)

    def admit(self, table: BlockTable, tokens: int, match: Match) -> BlockTable:
        """Gives a waiting request the pages of its hit, and then room for so many positions."""
        table = table._replace(num_computed_tokens=match.position, keys=table.keys + match.keys)
        for manager in self.managers:
            table = manager.adopt(table, match)
        return self.grow([table], [tokens])[0]

    def grow(self, tables: Sequence[BlockTable], tokens: Sequence[int]) -> Sequence[BlockTable]:
        for manager in self.managers:
            tables = manager.grow(tables, tokens)
        return tables

    def cache(self, table: BlockTable, tokens: Tokens, num_computed_tokens: int, *, tail: bool) -> BlockTable:
        """Records that so many positions are committed. The table may come back with more, if a replay jumps ahead."""
        computed = range(table.num_computed_tokens, num_computed_tokens)
        table, tokens = table._replace(num_computed_tokens=num_computed_tokens), table.salted(tokens)
        for manager in self.managers:
            table = manager.cache(table, tokens, computed, tail)
        return table

    def share(self, table: BlockTable, tokens: Tokens) -> None:
        """Makes all that a running request has computed reusable now, without waiting for its next page boundary."""
        self.managers[0].share(table, table.salted(tokens))

    def plan_ahead(self, table: BlockTable, position: int) -> BlockTable:
        for manager in self.managers:
            table = manager.plan_ahead(table, position)
        return table

    def receive(self, table: BlockTable, tokens: Tokens, theirs: Windows) -> BlockTable:
        table, tokens = table._replace(num_computed_tokens=len(tokens)), table.salted(tokens)
        for manager in self.managers:
            table = manager.receive(table, tokens, theirs)
        return table

    def retract(self, table: BlockTable, tokens: Tokens, trusted: int) -> BlockTable:
        tokens = table.salted(tokens)
        for manager in reversed(self.managers):
            table = manager.retract(table, tokens, trusted)
        return table

    def release(self, table: BlockTable, tokens: Tokens) -> BlockTable:
        """Gives back every page. What was computed stays cached, and a conversation keeps it."""
        return self._release(table, tokens, None)

    def shrink(self, table: BlockTable, tokens: Tokens, wanted: Need | None) -> BlockTable:
        """A partial preemption: of the full-attention pages, it gives back only what `wanted` lacks, from the tail."""
        return self._release(table, tokens, wanted[0][0] if wanted else 0)

    def release_conversation(self, context_key: str | None = None) -> None:
        """Ends one conversation, or all. Its pages become ordinary cached ones, or free if nothing is shared."""
        for pool in self._all_pools:
            pool.release_conversation(context_key)

    def offload(self) -> None:
        """Evicts every cached page from the device, to the host as far as it has room."""
        for pool in self._pools:
            pool.evict_down_to(0)

    def clear(self) -> None:
        """Forgets all that is cached. Requests keep the pages that they hold."""
        for pool in self._all_pools:
            pool.forget_all()

    def drain_moves(self) -> tuple[Move, ...]:
        """Hands over the copies that must run before the next step."""
        pools = ((number, pool) for number, pool in enumerate(self._pools) if pool.sources)
        return tuple(move for number, pool in pools for move in pool.drain_moves(number))

    def _release(self, table: BlockTable, tokens: Tokens, until: int | None) -> BlockTable:
        tokens = table.salted(tokens)
        for manager in reversed(self.managers):
            table = manager.release(table, tokens, until)
        return table


def _managers(config: CacheConfig, state: KVCacheState) -> tuple[Manager, ...]:
    """In the order of the config's pools."""
    pools = list(zip(config.pools, state.pools, strict=True))
    managers: list[Manager] = []
    if state.prefix_hashes is None:
        managers.append(FullAttentionManager(config, pools.pop(0)[1]))
    else:
        managers.append(PrefixHashIndex(config, state.prefix_hashes))
    if windows := [(spec, pool) for spec, pool in pools if spec.kind is Kind.WINDOW]:
        # A replay is inexact at first, which a recurrent state would never forget.
        replays = all(spec.kind is not Kind.RECURRENT for spec, _ in pools)
        managers.append(SlidingWindowManager(config, windows, replays=replays))
    for spec, pool in pools[len(windows) :]:
        if spec.kind is Kind.RECURRENT:
            managers.append(RecurrentStateManager(config, spec, pool))
        else:
            managers.append(EncoderCacheManager(config, pool))
    return tuple(managers)
