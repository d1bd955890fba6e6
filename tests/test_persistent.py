import bisect
import functools
import random

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rpds import HashTrieMap, List

from mirjax import persistent
from mirjax.persistent import LazySequence, PageMap, SortedMap


def assert_agrees(mapping, plain, probes):
    items = sorted(plain.items())
    keys = [key for key, _ in items]
    assert list(mapping.items()) == items
    assert list(mapping.values()) == [value for _, value in items]
    assert len(mapping) == len(plain) and bool(mapping) == bool(plain)
    assert not items or mapping.first() == items[0]
    for key in probes:
        at = bisect.bisect(keys, key)
        assert mapping.get(key) == plain.get(key)
        assert mapping.neighbours(key) == items[max(at - 1, 0) : at + 1]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30)), min_size=20, max_size=120))
def test_every_version_of_a_deep_map_agrees_with_a_dict(edits):
    versions = [(SortedMap(), {})]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(persistent, "_WIDTH", 3)
        for value, (remove, key) in enumerate(edits):
            mapping, plain = versions[-1]
            if remove and key in plain:
                versions.append((mapping.remove(key), {k: v for k, v in plain.items() if k != key}))
            else:
                versions.append((mapping.insert(key, value), plain | {key: value}))
    for mapping, plain in versions:
        assert_agrees(mapping, plain, range(-1, 32))


@pytest.mark.parametrize("kind", [SortedMap, PageMap])
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 150), unique=True, max_size=60)), min_size=4))
def test_every_version_of_a_map_that_changes_in_batches_agrees_with_a_dict(kind, edits):
    versions = [(kind(), {})]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(persistent, "_WIDTH", 3)
        for value, (remove, keys) in enumerate(edits):
            mapping, plain = versions[-1]
            if remove:
                kept = {key: plain[key] for key in plain if key not in keys}
                versions.append((mapping.remove_all(key for key in keys if key in plain), kept))
            else:
                versions.append((mapping.insert_all((key, value) for key in keys), plain | dict.fromkeys(keys, value)))
    probes = range(-1, 152)
    for mapping, plain in versions:
        if kind is SortedMap:
            assert_agrees(mapping, plain, probes)
        else:
            assert (list(mapping.items()), list(mapping), len(mapping)) == (
                sorted(plain.items()),
                sorted(plain),
                len(plain),
            )
            assert mapping.get_all(probes) == list(map(plain.get, probes))
            assert [key for key in probes if key in mapping] == sorted(plain)


@pytest.mark.parametrize("order", [sorted, reversed, lambda keys: random.Random(0).sample(keys, len(keys))])
def test_a_map_grows_to_three_levels_and_empties_again(order):
    keys = list(order(range(0, 12_000, 2)))
    plain = {key: -key for key in keys}
    mapping = full = functools.reduce(lambda grown, item: grown.insert(*item), plain.items(), SortedMap())
    assert full._height == 2
    for count, key in enumerate(keys):
        if count % 1000 == 999:
            assert_agrees(mapping, plain, range(-1, 12_001, 37))
        mapping = mapping.remove(key)
        del plain[key]
    assert_agrees(mapping, {}, [0])
    assert mapping._height == 0
    assert_agrees(full, {key: -key for key in keys}, range(-1, 12_001, 37))


@pytest.mark.parametrize("size", [0, 3, 200])
@pytest.mark.parametrize("key", [-1, 1, 1001])
def test_removing_a_missing_key_is_a_key_error(size, key):
    with pytest.raises(KeyError):
        SortedMap.of((2 * each, each) for each in range(size)).remove(key)


def test_an_update_shares_every_leaf_but_one():
    before = SortedMap.of((key, key) for key in range(1000))
    after = before.insert(500, "new")
    assert before._height == 1
    assert sum(old is not new for old, new in zip(before._root[1], after._root[1], strict=True)) == 1


def test_maps_are_equal_by_their_items_whatever_their_history():
    items = [(key, str(key)) for key in range(200)]
    assert SortedMap.of(items) == SortedMap.of(reversed(items))
    assert SortedMap.of(items) != SortedMap.of(items).insert(3, "other")
    assert SortedMap.of(items) != dict(items)


@pytest.mark.parametrize("build", [SortedMap.of, lambda items: HashTrieMap(dict(items))])
def test_a_map_is_a_pytree_with_its_leaves_in_the_order_of_the_keys(build):
    mapping = build([("c", 3), ("a", 1), ("b", 2)])
    paths = [(jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(mapping)]
    assert paths == [("['a']", 1), ("['b']", 2), ("['c']", 3)]
    assert jax.tree.map(lambda leaf: -leaf, mapping) == build([("a", -1), ("b", -2), ("c", -3)])


def test_a_lazy_sequence_is_built_once_when_it_is_read_and_then_acts_as_a_tuple():
    built = []

    class Squares(LazySequence):
        def __len__(self):
            return 3

        def _build(self):
            built.append(self)
            return (number**2 for number in range(3))

    squares = Squares()
    assert squares and squares != () and not built
    assert squares == (0, 1, 4) and squares[1:] == (1, 4) and len(built) == 1
    assert sum([squares, squares], ()) == squares + squares == (0, 1, 4) * 2


def test_a_list_is_a_pytree():
    assert jax.tree.map(lambda leaf: -leaf, List([3, 1, 2])) == List([-3, -1, -2])
