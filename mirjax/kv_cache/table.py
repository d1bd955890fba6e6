"""What one request holds in the cache, and what it could reuse."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.kv_cache.index import address_of, key_of
from mirjax.kv_cache.pool import PagePool
from mirjax.persistent import record
from mirjax.types.encoding import Encoding
from mirjax.types.request import Tokens, frozen_ints


@record
class Windows(NamedTuple):
    """A running request's share of the window layers.

    Attributes:
        pages: In each window pool, its kept pages and then its latest ones.
        reach: The positions that it has been promised room for.
        prefill_end: Its tokens when it was admitted.
        read_only: The positions that the full layers had when it was admitted.
        first_key: Where its replay began, if it had one. The window layers have nothing before that.
        jump: Where its replay will begin, once it has computed its kept pages.
        exact_from: The first page boundary at which it may leave a checkpoint.
        due: The page boundaries at which it leaves a checkpoint in passing.
    """

    pages: tuple[Int[np.ndarray, " pages"], ...] = ()
    reach: int = 0
    prefill_end: int = 0
    read_only: int = 0
    first_key: int = 0
    jump: int = 0
    exact_from: int = 0
    due: tuple[int, ...] = ()


@record
class Recurrence(NamedTuple):
    """A running request's share of the recurrent layers.

    Attributes:
        slot: Holds its state.
        prefill_end, read_only, due: As in `Windows`.
        restored: The position of the checkpoint that it began at.
        moving: That of its latest checkpoint.
        owns_moving: It took that one only in passing, so the next supersedes it.
    """

    slot: int | None = None
    prefill_end: int = 0
    read_only: int = 0
    due: tuple[int, ...] = ()
    restored: int = 0
    moving: int = 0
    owns_moving: bool = False


class Encoded(NamedTuple):
    """The pages for an encoding's outputs. They are `ready` once a committed step, or the cache, has filled them."""

    encoding: Encoding
    pages: Int[np.ndarray, " pages"]
    ready: bool


@record
class BlockTable(NamedTuple):
    """A request's pages, in the order of its tokens.

    Attributes:
        pages: In the full layers, position `p` lives in `pages[p // page_size]`.
        written: The positions whose K and V a committed step wrote, or the cache supplied.
        keys: The root key, then the key of each whole page written. Empty if the request is not cached.
        context_key: The conversation that keeps these pages afterwards.
        encodings: All that the request has.
        encoded: While it runs, those of them that it has yet to read.
    """

    pages: Int[np.ndarray, " pages"] = frozen_ints(())
    written: int = 0
    keys: tuple[bytes, ...] = ()
    context_key: str | None = None
    windows: Windows = Windows()
    recurrence: Recurrence = Recurrence()
    encodings: tuple[Encoding, ...] = ()
    encoded: tuple[Encoded, ...] = ()

    @staticmethod
    def new(
        pool: PagePool, fingerprint: bytes, context_key: str | None, encodings: tuple[Encoding, ...]
    ) -> "BlockTable":
        """With the shared cache off, each conversation has a root of its own, and other requests have none.

        A source that every position attends to enters the root, so nothing is shared between different sources.
        """
        context_key = context_key if pool.max_conversations else None
        if not pool.shared and context_key is None:
            return BlockTable(encodings=encodings)
        salt = "" if pool.shared else f"conversation {context_key!a}"
        sources = b"".join(each.digest for each in encodings if each.start is None)
        root = key_of(fingerprint + sources + salt.encode())
        return BlockTable(keys=(root,), context_key=context_key, encodings=encodings)

    @property
    def read_only(self) -> int:
        """The positions that the full layers must not write, while other layers catch up with them."""
        return max(self.windows.read_only, self.recurrence.read_only)

    def unencoded(self, planned: int) -> list[Encoded]:
        """What the encoder has yet to do, if plans cover so many positions."""
        return [each for each in self.encoded if not each.ready and not each.encoding.is_read(self.written, planned)]

    def address(self, tokens: Tokens, index: int, page_size: int) -> bytes:
        return address_of(self.keys[index], tokens[index * page_size : (index + 1) * page_size])

    def next_page(self, tokens: Tokens, page_size: int) -> tuple[bytes, ...]:
        """The address of the first page that has no key yet, if the request is cached."""
        return (self.address(tokens, len(self.keys) - 1, page_size),) if self.keys else ()

    def extended(self, tokens: Tokens, written: int, page_size: int) -> tuple["BlockTable", list[bytes]]:
        """The table with `written` positions and a key for each whole page, and the addresses of the new ones."""
        keys, addresses = self.keys, []
        if 0 < len(keys) <= written // page_size:
            chain = [keys[-1]]
            for start in range((len(keys) - 1) * page_size, written - page_size + 1, page_size):
                addresses.append(address_of(chain[-1], tokens[start : start + page_size]))
                chain.append(key_of(addresses[-1]))
            keys += tuple(chain[1:])
        return self._replace(written=written, keys=keys), addresses


class Resume(NamedTuple):
    """How window layers begin: the `position`, the request's share of them, and each pool's cached `pages`."""

    position: int
    windows: Windows
    pages: tuple[tuple[int, ...], ...]


class Match(NamedTuple):
    """The longest prefix that a request need not compute. It is valid only for the cache that gave it.

    Attributes:
        tokens: The positions that it skips, with what its table already holds.
        source: `device`, `host` or `conversation`; None if it adds nothing to the table.
        pages: Whole pages that it adds.
        keys: Their keys.
        partial: A page that starts with the rest of it.
        awaits: What would lengthen it, if another request published that.
        method: `checkpoint` or `replay`, if window or recurrent layers start from one.
        resume, recurrence: How those layers begin.
        encodes: An encoder has to run for the rest.
    """

    tokens: int
    source: str | None = None
    pages: tuple[int, ...] = ()
    keys: tuple[bytes, ...] = ()
    partial: int | None = None
    awaits: tuple[bytes, ...] = ()
    method: str | None = None
    resume: Resume | None = None
    recurrence: Recurrence | None = None
    encodes: bool = False

    @property
    def position(self) -> int:
        """The first that the request computes."""
        return self.tokens if self.resume is None else self.resume.position
