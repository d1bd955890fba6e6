"""A request's block table, which says what it holds in every pool, and the prefix hit that it may start from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.kv_cache.prefix_index import address_of, hash_chain
from mirjax.kv_cache.specs import Kind
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens, frozen_ints

Pages = Int[np.ndarray, " pages"]


class Windows(NamedTuple):
    """A running request's share of the sliding-window layers.

    Attributes:
        pages: In each window pool, its kept first pages and then its latest ones.
        reach: The positions that it has been promised room for.
        prefill_end: Its length when it was admitted.
        first_key: Where its replay began, if it had one. The window layers have nothing before that.
        jump: Where its replay will begin, once it has computed its kept pages.
        exact_from: The first page boundary at which it may leave a checkpoint.
        due: The page boundaries at which it leaves a checkpoint in passing.
    """

    pages: tuple[Pages, ...] = ()
    reach: int = 0
    prefill_end: int = 0
    first_key: int = 0
    jump: int = 0
    exact_from: int = 0
    due: tuple[int, ...] = ()


class Recurrence(NamedTuple):
    """A running request's share of the recurrent layers.

    Attributes:
        slot: The page of the recurrent pool that holds its state.
        prefill_end, due: As in `Windows`.
        restored: The position of the checkpoint that it began at.
        moving: The position of its latest checkpoint.
        owns_moving: It took that one only in passing, so the next supersedes it.
        planned: The position of a checkpoint that a step in flight will reach, or 0. `copy` is the page that it holds
            for that checkpoint, if there was one to take.
    """

    slot: int | None = None
    prefill_end: int = 0
    due: tuple[int, ...] = ()
    restored: int = 0
    moving: int = 0
    owns_moving: bool = False
    planned: int = 0
    copy: int | None = None


class Encoded(NamedTuple):
    """The pages for an encoder's outputs. They are `ready` once a committed step, or the cache, has filled them."""

    encoding: Encoding
    pages: Pages
    ready: bool


class BlockTable(NamedTuple):
    """A request's pages, in the order of its tokens.

    Attributes:
        pages: In the full-attention layers, position `p` lives in `pages[p // page_size]`.
        num_computed_tokens: The positions whose K and V a committed step wrote, or the prefix cache supplied.
        read_only: The positions that the full-attention layers got from the prefix cache, if window or recurrent
            layers had to start earlier. Those are computed again, but not written again.
        keys: The root hash, and then the hash of each whole computed page. Empty if the request is not cached.
        context_key: The conversation that keeps these pages afterwards.
        encodings: The request's images, or its encoder's source.
        encoded: While it runs, those of them that it has yet to read.
        position_salts: What changes its K and V from some position on, as `Request.position_salts` gives it.
    """

    pages: Pages = frozen_ints(())
    num_computed_tokens: int = 0
    read_only: int = 0
    keys: tuple[bytes, ...] = ()
    context_key: str | None = None
    windows: Windows = Windows()
    recurrence: Recurrence = Recurrence()
    encodings: tuple[Encoding, ...] = ()
    encoded: tuple[Encoded, ...] = ()
    position_salts: tuple[tuple[int, int], ...] = ()

    def salted(self, tokens: Tokens) -> Tokens:
        """The tokens as the prefix cache knows them: one at a salted position becomes a negative hash."""
        if not self.position_salts:
            return tokens
        positions, salts = np.array(self.position_salts, np.int64).T
        named, reached = tokens.astype(np.int64), positions < len(tokens)
        named[positions[reached]] = (named[positions[reached]] ^ salts[reached]) | np.int64(-(2**63))
        return named

    def unencoded(self, num_scheduled_tokens: int) -> list[Encoded]:
        """What the encoder has yet to do, if plans cover so many positions."""
        computed = self.num_computed_tokens
        return [
            encoded
            for encoded in self.encoded
            if not encoded.ready and not encoded.encoding.is_read(computed, num_scheduled_tokens)
        ]

    def address(self, tokens: Tokens, index: int, page_size: int) -> bytes:
        """The prefix-cache address of the request's page at `index`."""
        return address_of(self.keys[index], tokens[index * page_size : (index + 1) * page_size])

    def hash_pages(self, tokens: Tokens, stop: int, page_size: int) -> tuple[list[bytes], list[bytes]]:
        """The addresses and the keys of the whole pages before position `stop` that have no key yet."""
        start = (len(self.keys) - 1) * page_size
        if not self.keys or stop < start + page_size:
            return [], []
        return hash_chain(self.keys[-1], tokens[start:stop], page_size)

    def pages_by_pool(self, pools: Sequence[PoolSpec]) -> list[Any]:
        """A running request's pages in each pool. Image features have none, since tokens name their rows."""
        pages: list[Any] = [self.pages] if pools[0].kind is Kind.FULL else []
        pages += self.windows.pages
        for pool in pools[len(pages) :]:
            if pool.kind is Kind.RECURRENT:
                pages.append([self.recurrence.slot])
            else:
                pages.append(self.encoded[0].pages if pool.kind is Kind.CROSS else [])
        return pages

    def has_pages_of(self, earlier: "BlockTable") -> bool:
        """Whether it still has the very pages of an earlier table of its request, in every pool."""
        same_kinds = self.windows is earlier.windows and self.recurrence is earlier.recurrence
        return self.pages is earlier.pages and self.encoded is earlier.encoded and same_kinds

    def unshared(self) -> "BlockTable":
        """The same pages with no keys and no checkpoints to come, so that nothing of them enters the prefix cache."""
        recurrence = self.recurrence._replace(due=(), restored=0, moving=0, owns_moving=False)
        return self._replace(keys=(), windows=self.windows._replace(due=()), recurrence=recurrence)

    def first_pool_alone(self, pool: PoolSpec) -> "BlockTable":
        """The table for a draft model, whose one `pool` has the page numbers of this table's first."""
        windows = self.windows._replace(pages=() if pool.kind is Kind.FULL else self.windows.pages[:1])
        return BlockTable(self.pages, self.num_computed_tokens, self.read_only, windows=windows)

    def lacking(self, pools: Sequence[PoolSpec], length: int) -> tuple[range, ...]:
        """The places in `pages_by_pool` that a prefill engine must fill, for the table to have `length` positions."""

        def places(pool: PoolSpec) -> range:
            if pool.kind is Kind.FULL:
                return range(max(self.num_computed_tokens, self.read_only) // pool.page_size, pool.pages_for(length))
            if pool.kind is Kind.WINDOW:
                return range(pool.pages_for(length) - pool.dropped(length))
            if pool.kind is Kind.CROSS:
                return range(0 if self.encoded[0].ready else len(self.encoded[0].pages))
            return range(1 if pool.kind is Kind.RECURRENT else 0)

        return tuple(map(places, pools))


class Match(NamedTuple):
    """A prefix-cache hit: how much of a waiting request need not be computed. It is valid until the cache changes.

    Attributes:
        tokens: The positions that it skips, with those that its table already holds.
        position: The first position that it computes. That is `tokens`, unless a replay jumps ahead later.
        prefix: The positions that match in the full-attention layers. Other layers may have to start earlier.
        source: `device`, `host` or `conversation`; None if it adds nothing to the table.
        pages, keys: The whole pages that it adds, and their keys.
        partial: A cached page that starts with the rest of the prefix.
        awaits: The addresses that would lengthen it, if another request cached them.
        method: `checkpoint` or `replay`, if window or recurrent layers start from one.
        windows, window_pages: How the window layers start, and each pool's cached pages for that.
        recurrence: How the recurrent layers start.
        encodes: An encoder has to run for the rest.
        agreed: False if a manager has cut `position` back from where one before it would start.
    """

    tokens: int
    position: int
    prefix: int
    source: str | None = None
    pages: tuple[int, ...] = ()
    keys: tuple[bytes, ...] = ()
    partial: int | None = None
    awaits: tuple[bytes, ...] = ()
    method: str | None = None
    windows: Windows | None = None
    window_pages: tuple[tuple[int, ...], ...] = ()
    recurrence: Recurrence | None = None
    encodes: bool = False
    agreed: bool = True

    @staticmethod
    def of(tokens: int, **fields: Any) -> "Match":
        """A hit after which all layers go on from the same position."""
        return Match(tokens, tokens, tokens, **fields)
