"""Persistent containers: an update returns a new one and shares the rest with the old. All are pytrees.

rpds supplies the hash map and the list. Its maps iterate in another order in each process, so whatever is read in order
lives in a `SortedMap`. That and `PageMap` also change a batch of keys at once, for a small part of the cost of each.
"""

from __future__ import annotations

import abc
import bisect
import functools
import itertools
import math
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
from rpds import HashTrieMap, List

K = TypeVar("K")
V = TypeVar("V")

_WIDTH = 64
_SHARD_BITS = 6
_NO_SHARD: dict[int, Any] = {}
# A node is (keys, values). Above the leaves, each value is a node and its key is the least key in that node.
# They are lists only because a list is quicker to copy and then change. None changes once it is in a map.
_Node = tuple[list[Any], list[Any]]
# Changes a copy of a leaf's keys and values, for the batch's keys from a start to a stop.
_LeafEdit = Callable[[list[Any], list[Any], int, int], None]


class LazySequence(Sequence[V]):
    """A sequence whose items are built from arrays when they are first read. It compares and adds as a tuple."""

    @abc.abstractmethod
    def _build(self) -> Iterable[V]: ...

    @functools.cached_property
    def _items(self) -> tuple[V, ...]:
        return tuple(self._build())

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[V]:
        return iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and self._items == tuple(other)

    def __add__(self, other: Iterable[V]) -> tuple[V, ...]:
        return (*self, *other)

    def __radd__(self, other: tuple[V, ...]) -> tuple[V, ...]:
        return (*other, *self)

    def __repr__(self) -> str:
        return repr(self._items)


class PageMap(Mapping[int, V]):
    """A map from page numbers. Neighbouring pages share a small dict, which a batch copies once."""

    __slots__ = ("_shards", "_size")

    def __init__(self, shards: HashTrieMap[int, dict[int, V]] | None = None, size: int = 0) -> None:
        self._shards, self._size = HashTrieMap() if shards is None else shards, size

    @classmethod
    def of(cls, items: Iterable[tuple[int, V]]) -> PageMap[V]:
        return cls().insert_all(items)

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(itertools.chain.from_iterable(self._shards.values())))

    def __getitem__(self, page: int) -> V:
        return self._shards.get(page >> _SHARD_BITS, _NO_SHARD)[page]

    def __contains__(self, page: Any) -> bool:
        return page in self._shards.get(page >> _SHARD_BITS, _NO_SHARD)

    def __repr__(self) -> str:
        return f"PageMap({dict(self)})"

    def items(self) -> ItemsView[int, V]:
        """In the order of the pages."""
        return dict(sorted(itertools.chain.from_iterable(map(dict.items, self._shards.values())))).items()

    def get_all(self, pages: Iterable[int], default: Any = None) -> list[Any]:
        values, number, shard = [], -1, _NO_SHARD
        for page in pages:
            if page >> _SHARD_BITS != number:
                shard = self._shards.get(number := page >> _SHARD_BITS, _NO_SHARD)
            values.append(shard.get(page, default))
        return values

    def insert_all(self, items: Iterable[tuple[int, V]]) -> PageMap[V]:
        copies = _Copies(self._shards)
        for page, value in items:
            copies[page >> _SHARD_BITS][page] = value
        return self._with(copies)

    def remove_all(self, pages: Iterable[int]) -> PageMap[V]:
        copies = _Copies(self._shards)
        for page in pages:
            del copies[page >> _SHARD_BITS][page]
        return self._with(copies)

    def _with(self, copies: _Copies) -> PageMap[V]:
        if not copies:
            return self
        return PageMap(self._shards.update(dict(copies)), self._size - copies.copied + sum(map(len, copies.values())))


class _Copies(dict[int, dict[int, Any]]):
    """The shards that a batch changes, each copied when it is first read. `copied` counts their entries at the time."""

    def __init__(self, shards: HashTrieMap[int, dict[int, Any]]) -> None:
        self._shards, self.copied = shards, 0

    def __missing__(self, number: int) -> dict[int, Any]:
        shard = self[number] = self._shards.get(number, _NO_SHARD).copy()
        self.copied += len(shard)
        return shard


class SortedMap(Generic[K, V]):
    """A B+ tree. An update copies the small nodes on the paths to its keys, and a node goes when it is empty."""

    __slots__ = ("_height", "_root", "_size")

    def __init__(self, root: _Node = ([], []), height: int = 0, size: int = 0) -> None:
        self._root, self._height, self._size = root, height, size

    @classmethod
    def of(cls, items: Iterable[tuple[K, V]]) -> "SortedMap[K, V]":
        return cls().insert_all(items)

    def __len__(self) -> int:
        return self._size

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SortedMap) and list(self.items()) == list(other.items())

    def __repr__(self) -> str:
        return f"SortedMap({dict(self.items())})"

    def items(self) -> Iterator[tuple[K, V]]:
        """In the order of the keys, and lazily."""
        return _items(self._root, self._height)

    def values(self) -> Iterator[V]:
        return (value for _, value in self.items())

    def first(self) -> tuple[K, V]:
        return _first(self._root, self._height)

    def get(self, key: K) -> V | None:
        keys, values = self._root
        for _ in range(self._height):
            keys, values = values[bisect.bisect(keys, key, 1) - 1]  # type: ignore[call-overload]
        at = bisect.bisect(keys, key) - 1  # type: ignore[call-overload]
        return values[at] if at >= 0 and keys[at] == key else None

    def neighbours(self, key: K) -> list[tuple[K, V]]:
        """The last item at or before `key` and the first after it, where they exist."""
        (keys, values), after = self._root, []
        for height in range(self._height, -1, -1):
            at = bisect.bisect(keys, key)  # type: ignore[call-overload]
            if at < len(keys):
                after = [_first((keys[at : at + 1], values[at : at + 1]), height)]
            if at == 0:
                return after
            if height:
                keys, values = values[at - 1]
        return [(keys[at - 1], values[at - 1]), *after]

    def insert(self, key: K, value: V) -> "SortedMap[K, V]":
        return self.insert_all([(key, value)])

    def remove(self, key: K) -> "SortedMap[K, V]":
        return self.remove_all([key])

    def insert_all(self, items: Iterable[tuple[K, V]]) -> "SortedMap[K, V]":
        """The keys must differ from each other. One that the map has already gets the new value."""
        if not (ordered := sorted(items)):
            return self
        new_keys, new_values = zip(*ordered, strict=True)
        size = self._size + len(new_keys)

        def insert_in_leaf(keys: list[Any], values: list[Any], start: int, stop: int) -> None:
            nonlocal size
            while start < stop:
                at = bisect.bisect_left(keys, new_keys[start])
                if at < len(keys) and keys[at] == new_keys[start]:
                    del keys[at], values[at]
                    size -= 1
                # All that come before the leaf's next key go in together.
                end = stop if at == len(keys) else bisect.bisect_left(new_keys, keys[at], start, stop)
                keys[at:at], values[at:at] = new_keys[start:end], new_values[start:end]
                start = end

        nodes = _edited(self._root, self._height, new_keys, 0, len(new_keys), insert_in_leaf)
        return SortedMap(*_root_of(nodes, self._height), size)

    def remove_all(self, keys: Iterable[K]) -> "SortedMap[K, V]":
        if not (gone := sorted(keys)):  # type: ignore[type-var]
            return self

        def remove_from_leaf(keys: list[Any], values: list[Any], start: int, stop: int) -> None:
            at = 0
            for key in gone[start:stop]:
                if keys[at : at + 1] != [key]:  # Keys tend to go in runs.
                    at = bisect.bisect_left(keys, key, at)  # type: ignore[call-overload]
                    if keys[at : at + 1] != [key]:
                        raise KeyError(key)
                del keys[at], values[at]

        nodes = _edited(self._root, self._height, gone, 0, len(gone), remove_from_leaf)
        return SortedMap(*_root_of(nodes, self._height), self._size - len(gone))


def _items(node: _Node, height: int) -> Iterator[tuple[Any, Any]]:
    if height:
        return (item for child in node[1] for item in _items(child, height - 1))
    return zip(*node, strict=True)


def _first(node: _Node, height: int) -> tuple[Any, Any]:
    for _ in range(height):
        node = node[1][0]
    return node[0][0], node[1][0]


def _edited(node: _Node, height: int, batch: Sequence[Any], start: int, stop: int, edit: _LeafEdit) -> list[_Node]:
    """The nodes that take this one's place, once the leaves with the sorted `batch[start:stop]` have been edited."""
    keys, values = node[0].copy(), node[1].copy()
    if not height:
        edit(keys, values, start, stop)
        return _split(keys, values)
    while start < stop:  # From the right, so that no index has moved.
        at = bisect.bisect(keys, batch[stop - 1], 1) - 1
        first = bisect.bisect_left(batch, keys[at], start, stop) if at else start
        children = _edited(values[at], height - 1, batch, first, stop, edit)
        keys[at : at + 1], values[at : at + 1] = [child[0][0] for child in children], children
        stop = first
    return _split(keys, values)


def _split(keys: list[Any], values: list[Any]) -> list[_Node]:
    """As few nodes as can hold these entries, of even width."""
    if len(keys) <= _WIDTH:
        return [(keys, values)] if keys else []
    width = math.ceil(len(keys) / math.ceil(len(keys) / _WIDTH))
    return [(keys[at : at + width], values[at : at + width]) for at in range(0, len(keys), width)]


def _root_of(nodes: list[_Node], height: int) -> tuple[_Node, int]:
    """The root of the lowest tree with these nodes, and its height."""
    if not nodes:
        return ([], []), 0
    while len(nodes) > 1:
        nodes, height = _split([node[0][0] for node in nodes], nodes), height + 1
    (root,) = nodes
    while height and len(root[0]) == 1:
        root, height = root[1][0], height - 1
    return root, height


def _flatten_map(mapping: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    items = sorted(mapping.items(), key=lambda item: item[0])
    return [(jax.tree_util.DictKey(key), value) for key, value in items], tuple(key for key, _ in items)


jax.tree_util.register_pytree_with_keys(
    SortedMap, _flatten_map, lambda keys, values: SortedMap.of(zip(keys, values, strict=True))
)
jax.tree_util.register_pytree_with_keys(
    PageMap, _flatten_map, lambda keys, values: PageMap.of(zip(keys, values, strict=True))
)
jax.tree_util.register_pytree_with_keys(
    HashTrieMap, _flatten_map, lambda keys, values: HashTrieMap(dict(zip(keys, values, strict=True)))
)
jax.tree_util.register_pytree_node(List, lambda items: (tuple(items), None), lambda _, items: List(items))
