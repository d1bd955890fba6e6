"""What one request holds in the cache, and what it could reuse."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mirjax.request import frozen_ints


class BlockTable(NamedTuple):
    """A request's pages, in the order of its tokens.

    Attributes:
        pages: Position `p` lives in `pages[p // page_size]`.
        written: The positions whose K and V a committed step wrote, or the cache supplied.
        keys: The root key, then the key of each whole page written. Empty if the request is not cached.
        context_key: The conversation that keeps these pages afterwards.
    """

    pages: Int[np.ndarray, " pages"] = frozen_ints(())
    written: int = 0
    keys: tuple[bytes, ...] = ()
    context_key: str | None = None


class Match(NamedTuple):
    """The longest prefix that a request need not compute. It is valid only for the cache that gave it.

    Attributes:
        tokens: Its length, with what the request's table already holds.
        source: `device`, `host` or `conversation`; None if it adds nothing to the table.
        pages: Whole pages that it adds.
        keys: Their keys.
        partial: A page that starts with the rest of it.
        next_page: The address of the whole page that would lengthen it.
    """

    tokens: int
    source: str | None = None
    pages: tuple[int, ...] = ()
    keys: tuple[bytes, ...] = ()
    partial: int | None = None
    next_page: bytes | None = None
