"""Persistent containers: an update returns a new one and shares the rest with the old. All are pytrees.

rpds supplies the hash map and the list. Its maps iterate in another order in each process, so whatever is
read in order lives in a `SortedMap`, which rpds lacks.
"""

from __future__ import annotations

import abc
import bisect
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import jax
from rpds import HashTrieMap, List

K = TypeVar("K")
V = TypeVar("V")

_WIDTH = 64
# A node is (keys, values). Above the leaves, each value is a node and its key is the least key in that node.
# They are lists only because a list is quicker to copy and then change. None changes once it is in a map.
_Node = tuple[list[Any], list[Any]]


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


class SortedMap(Generic[K, V]):
    """A B+ tree. An update copies one path of small nodes; a node goes when it is empty."""

    __slots__ = ("_height", "_root", "_size")

    def __init__(self, root: _Node = ([], []), height: int = 0, size: int = 0) -> None:
        self._root, self._height, self._size = root, height, size

    @classmethod
    def of(cls, items: Iterable[tuple[K, V]]) -> "SortedMap[K, V]":
        result = cls()
        for key, value in items:
            result = result.insert(key, value)
        return result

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
        root, added = _insert(self._root, self._height, key, value)
        if len(root[0]) > _WIDTH:
            return SortedMap(_parent_of(root), self._height + 1, self._size + added)
        return SortedMap(root, self._height, self._size + added)

    def remove(self, key: K) -> "SortedMap[K, V]":
        root, height = _remove(self._root, self._height, key), self._height
        while height and len(root[0]) == 1:
            root, height = root[1][0], height - 1
        return SortedMap(root, height, self._size - 1)


def _items(node: _Node, height: int) -> Iterator[tuple[Any, Any]]:
    if height:
        return (item for child in node[1] for item in _items(child, height - 1))
    return zip(*node, strict=True)


def _first(node: _Node, height: int) -> tuple[Any, Any]:
    for _ in range(height):
        node = node[1][0]
    return node[0][0], node[1][0]


def _parent_of(node: _Node) -> _Node:
    """The two entries that stand for a node that is too wide."""
    (keys, values), half = node, _WIDTH // 2
    return [keys[0], keys[half]], [(keys[:half], values[:half]), (keys[half:], values[half:])]


def _insert(node: _Node, height: int, key: Any, value: Any) -> tuple[_Node, bool]:
    keys, values = node[0], node[1].copy()
    if not height:
        at = bisect.bisect(keys, key)
        if at and keys[at - 1] == key:
            values[at - 1] = value
            return (keys, values), False
        keys = keys.copy()
        keys.insert(at, key)
        values.insert(at, value)
        return (keys, values), True
    at = bisect.bisect(keys, key, 1) - 1
    child, added = _insert(values[at], height - 1, key, value)
    if len(child[0]) <= _WIDTH:
        return _with_child(keys, values, at, child), added
    keys = keys.copy()
    keys[at : at + 1], values[at : at + 1] = _parent_of(child)
    return (keys, values), added


def _remove(node: _Node, height: int, key: Any) -> _Node:
    keys, values = node[0], node[1].copy()
    at = bisect.bisect(keys, key) - 1
    if at < 0 or (not height and keys[at] != key):
        raise KeyError(key)
    if height and (child := _remove(values[at], height - 1, key))[0]:
        return _with_child(keys, values, at, child)
    keys = keys.copy()
    del keys[at], values[at]
    return keys, values


def _with_child(keys: list[Any], values: list[Any], at: int, child: _Node) -> _Node:
    """`values` is the caller's own copy. The keys stay shared unless the child's least one has changed."""
    values[at] = child
    if keys[at] is not child[0][0]:
        keys = keys.copy()
        keys[at] = child[0][0]
    return keys, values


def _flatten_map(mapping: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    items = sorted(mapping.items(), key=lambda item: item[0])
    return [(jax.tree_util.DictKey(key), value) for key, value in items], tuple(key for key, _ in items)


jax.tree_util.register_pytree_with_keys(
    SortedMap, _flatten_map, lambda keys, values: SortedMap.of(zip(keys, values, strict=True))
)
jax.tree_util.register_pytree_with_keys(
    HashTrieMap, _flatten_map, lambda keys, values: HashTrieMap(dict(zip(keys, values, strict=True)))
)
jax.tree_util.register_pytree_node(List, lambda items: (tuple(items), None), lambda _, items: List(items))
