"""Finds pages by their contents.

A page's address is its parent's key followed by its tokens, and its own key is the SHA-256 of that address.
So a key stands for the whole prefix and the weights, and is the same in every process.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from rpds import HashTrieMap

from mirjax.persistent import PageMap, SortedMap
from mirjax.types.request import Tokens

_KEY_BYTES = 32
_TOKEN = np.dtype("<i8")


def address_of(parent: bytes, tokens: Tokens) -> bytes:
    return parent + tokens.astype(_TOKEN, copy=False).tobytes()


def hash_chain(parent: bytes, tokens: Tokens, page_size: int) -> tuple[list[bytes], list[bytes]]:
    """The address and the key of each whole page of `tokens`, which follow the page with the key `parent`."""
    data, page_bytes = address_of(b"", tokens), page_size * _TOKEN.itemsize
    addresses, keys = [], []
    for stop in range(page_bytes, len(data) + 1, page_bytes):
        addresses.append(address := parent + data[stop - page_bytes : stop])
        keys.append(parent := key_of(address))
    return addresses, keys


def key_of(address: bytes) -> bytes:
    return hashlib.sha256(address).digest()


def tokens_at(address: bytes) -> Tokens:
    return np.frombuffer(address, _TOKEN, offset=_KEY_BYTES)


class PrefixIndex(NamedTuple):
    """Pages by address and addresses by page, whole and partial pages alike.

    Attributes:
        first_children: A page for each parent's key. Most parents have only one child.
        siblings: Every other page, by address. So a parent's children lie together, and the one that shares most
            tokens with a query is next to that query.
    """

    addresses: PageMap[bytes] = PageMap()
    first_children: HashTrieMap[bytes, int] = HashTrieMap()
    siblings: SortedMap[bytes, int] = SortedMap()

    def find(self, address: bytes) -> int | None:
        page = self.first_children.get(address[:_KEY_BYTES])
        if page is not None and self.addresses[page] == address:
            return page
        return self.siblings.get(address)

    def add(self, addresses: Sequence[bytes], pages: Sequence[int]) -> PrefixIndex:
        """Lists pages that are not listed, under addresses that are not taken."""
        first_children: dict[bytes, int] = {}
        siblings = []
        for address, page in zip(addresses, pages, strict=True):
            if (parent := address[:_KEY_BYTES]) in self.first_children or parent in first_children:
                siblings.append((address, page))
            else:
                first_children[parent] = page
        return PrefixIndex(
            self.addresses.insert_all(zip(pages, addresses, strict=True)),
            self.first_children.update(first_children),
            self.siblings.insert_all(siblings),
        )

    def discard(self, pages: Sequence[int]) -> PrefixIndex:
        """Without these pages, whether or not they were listed."""
        first_children, listed, siblings = self.first_children, [], []
        for page, address in zip(pages, self.addresses.get_all(pages), strict=True):
            if address is None:
                continue
            listed.append(page)
            if first_children.get(parent := address[:_KEY_BYTES]) == page:
                first_children = first_children.remove(parent)
            else:
                siblings.append(address)
        if not listed:
            return self
        return PrefixIndex(self.addresses.remove_all(listed), first_children, self.siblings.remove_all(siblings))

    def closest_child(self, parent: bytes, tokens: Tokens) -> tuple[int | None, int]:
        """The child of `parent` that starts with the most of `tokens`, and how many; `(None, 0)` if none does."""
        query = address_of(parent, tokens)
        candidates = self.siblings.neighbours(query)
        if (first := self.first_children.get(parent)) is not None:
            # Of equally good children, the choice must not depend on which of them came first.
            candidates = SortedMap.of([*candidates, (self.addresses[first], first)]).neighbours(query)
        best: tuple[int | None, int] = None, 0
        for address, page in candidates:
            if address.startswith(parent):
                theirs = tokens_at(address)[: len(tokens)]
                differs = np.flatnonzero(theirs != tokens[: len(theirs)])
                shared = int(differs[0]) if len(differs) else len(theirs)
                if shared > best[1]:
                    best = page, shared
        return best
