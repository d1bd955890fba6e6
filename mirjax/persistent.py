"""Persistent containers: an update returns a new one and shares the rest with the old. All are pytrees.

rpds supplies the hash map and the list. Its maps iterate in another order in each process, so whatever is
read in order lives in a `SortedMap`, which rpds lacks.
"""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import jax
from rpds import HashTrieMap, List

K = TypeVar("K")
V = TypeVar("V")

_WIDTH = 64
# A node is (keys, values). Above the leaves, each value is a node and its key is the least key in that node.
_Node = tuple[tuple[Any, ...], tuple[Any, ...]]


class SortedMap(Generic[K, V]):
    """A B+ tree. An update copies one path of small tuples; a node goes when it is empty."""

    __slots__ = ("_height", "_root", "_size")

    def __init__(self, root: _Node = ((), ()), height: int = 0, size: int = 0) -> None:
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
            keys, values = values[max(bisect.bisect(keys, key) - 1, 0)]  # type: ignore[call-overload]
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
    """The entries that stand for `node` in its parent: none if it is empty, and two if it is too wide."""
    keys, values = node
    if len(keys) <= _WIDTH:
        return (keys[:1], (node,)) if keys else node
    half = len(keys) // 2
    return (keys[0], keys[half]), ((keys[:half], values[:half]), (keys[half:], values[half:]))


def _splice(node: _Node, start: int, stop: int, entries: _Node) -> _Node:
    keys, values = node
    return keys[:start] + entries[0] + keys[stop:], values[:start] + entries[1] + values[stop:]


def _insert(node: _Node, height: int, key: Any, value: Any) -> tuple[_Node, bool]:
    at = bisect.bisect(node[0], key)
    if not height:
        exists = at > 0 and node[0][at - 1] == key
        return _splice(node, at - exists, at, ((key,), (value,))), not exists
    at = max(at, 1)
    child, added = _insert(node[1][at - 1], height - 1, key, value)
    return _splice(node, at - 1, at, _parent_of(child)), added


def _remove(node: _Node, height: int, key: Any) -> _Node:
    at = bisect.bisect(node[0], key)
    if at == 0 or (not height and node[0][at - 1] != key):
        raise KeyError(key)
    entries = _parent_of(_remove(node[1][at - 1], height - 1, key)) if height else ((), ())
    return _splice(node, at - 1, at, entries)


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
