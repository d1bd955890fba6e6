"""Finds pages by their contents.

A page's address is its parent's key followed by its tokens, and its own key is the SHA-256 of that address.
So a key stands for the whole prefix and the weights, and is the same in every process. Sorted by address,
a parent's children lie together, and the one that shares most tokens with a query is next to that query.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

import numpy as np
from rpds import HashTrieMap

from mirjax.persistent import SortedMap
from mirjax.types.request import Tokens

_KEY_BYTES = 32
_TOKEN = np.dtype("<i8")


def address_of(parent: bytes, tokens: Tokens) -> bytes:
    return parent + tokens.astype(_TOKEN, copy=False).tobytes()


def key_of(address: bytes) -> bytes:
    return hashlib.sha256(address).digest()


def tokens_at(address: bytes) -> Tokens:
    return np.frombuffer(address, _TOKEN, offset=_KEY_BYTES)


class PrefixIndex(NamedTuple):
    """Pages by address and addresses by page, whole and partial pages alike."""

    pages: SortedMap[bytes, int] = SortedMap()
    addresses: HashTrieMap[int, bytes] = HashTrieMap()

    def add(self, address: bytes, page: int) -> PrefixIndex:
        """Lists `page` under an address that is not taken, and no longer under an earlier one."""
        pages = self.pages.remove(self.addresses[page]) if page in self.addresses else self.pages
        return PrefixIndex(pages.insert(address, page), self.addresses.insert(page, address))

    def discard(self, page: int) -> PrefixIndex:
        if (address := self.addresses.get(page)) is None:
            return self
        return PrefixIndex(self.pages.remove(address), self.addresses.remove(page))

    def closest_child(self, parent: bytes, tokens: Tokens) -> tuple[int | None, int]:
        """The child of `parent` that starts with the most of `tokens`, and how many; `(None, 0)` if none does."""
        best: tuple[int | None, int] = None, 0
        for address, page in self.pages.neighbours(address_of(parent, tokens)):
            if address.startswith(parent):
                theirs = tokens_at(address)[: len(tokens)]
                differs = np.flatnonzero(theirs != tokens[: len(theirs)])
                shared = int(differs[0]) if len(differs) else len(theirs)
                if shared > best[1]:
                    best = page, shared
        return best
