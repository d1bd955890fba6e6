"""Pages hold 4 tokens here, and a request for one token caches just its prompt."""

import pytest

from mirjax.scheduler import Phase
from support.machine import Machine
from support.machine_views import cached, hit, lengths, phases, prompt, start_order


def conversations(machine):
    return list(machine.state.cache.pools[0].conversations.order.values())


@pytest.mark.parametrize("overlap", [False, True])
def test_turns_run_one_at_a_time_and_in_order_whatever_their_priority(overlap):
    machine = Machine(policy="priority")
    for name, key in enumerate("aaba"):
        machine.submit(prompt(name, 4), context_key=key, priority=-name)
    assert phases(machine) == [Phase.WAITING, Phase.BLOCKED, Phase.WAITING, Phase.BLOCKED]
    machine.drain(overlap)
    assert start_order(machine) == [2, 0, 1, 3]
    assert all(len(lengths(plan).keys() - {2}) <= 1 for plan in machine.plans)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("length", [1, 6, 10])
def test_each_turn_reuses_all_that_the_last_one_computed(length, shared):
    machine = Machine(enable_prefix_caching=shared)
    tokens = machine.complete(prompt(0, length), 3, context_key="a").tokens.tolist()
    for turn in range(1, 4):
        state = machine.complete(tokens + prompt(turn, 2), 3, context_key="a")
        assert hit(state) == (len(tokens) - 1, "conversation")
        tokens = state.tokens.tolist()


def test_a_hit_is_the_conversations_only_if_it_starts_with_that_conversations_pages():
    machine = Machine(host_pages=16)
    machine.complete(prompt(0, 8), 1, context_key="a")
    assert hit(machine.complete(prompt(0, 9), 1)) == (8, "device")
    machine.complete(prompt(1, 8), 1, context_key="b")
    assert hit(machine.complete(prompt(0, 9), 1, context_key="b")) == (8, "device")
    machine.edit_cache("offload")
    assert hit(machine.complete(prompt(0, 9), 1, context_key="a")) == (8, "host")


@pytest.mark.parametrize(("release", "left"), [(False, [8, 0]), (True, [0, 8])])
def test_a_conversations_pages_are_evicted_last_until_it_is_released(release, left):
    machine = Machine(num_pages=4)
    machine.complete(prompt(0, 8), 1, context_key="a")
    machine.complete(prompt(1, 8), 1)
    if release:
        machine.edit_cache("release_conversation", "a")
    machine.complete(prompt(2, 8), 1)
    assert [cached(machine, prompt(name, 8))[0] for name in (0, 1)] == left


def test_a_conversation_never_keeps_a_request_out_of_the_pool():
    machine = Machine(num_pages=4)
    machine.complete(prompt(0, 16), 1, context_key="a")
    machine.submit(prompt(1, 12), 1)
    assert lengths(machine.step()) == {1: 12}
    assert hit(machine.complete(prompt(0, 16), 1, context_key="a")) == (4, "conversation")


def test_a_full_host_keeps_a_conversations_pages_before_newer_ones():
    machine = Machine(max_cached_pages=0, host_pages=2)
    machine.complete(prompt(0, 8), 1, context_key="a")
    machine.complete(prompt(1, 8), 1)
    assert [cached(machine, prompt(name, 8)) for name in (0, 1)] == [(8, "host"), (0, None)]


def test_a_page_of_two_conversations_is_kept_until_both_are_released():
    machine = Machine(num_pages=4)
    for key in "ab":
        machine.complete(prompt(0, 8), 1, context_key=key)
    machine.edit_cache("release_conversation", "a")
    for name in (1, 2):
        machine.complete(prompt(name, 8), 1)
    assert [cached(machine, prompt(name, 8))[0] for name in (0, 1)] == [8, 0]


def test_past_the_limit_the_conversation_with_the_oldest_turn_is_released():
    machine = Machine(max_conversations=2)
    for name, key in enumerate("abac"):
        machine.complete(prompt(name, 4), context_key=key)
    assert conversations(machine) == ["a", "c"]


def test_conversations_are_released_one_by_one_or_all_at_once():
    machine = Machine()
    for name, key in enumerate("abc"):
        machine.complete(prompt(name, 8), 1, context_key=key)
    machine.edit_cache("release_conversation", "b")
    machine.edit_cache("release_conversation", "unknown")
    assert conversations(machine) == ["a", "c"]
    machine.edit_cache("release_conversation")
    assert conversations(machine) == []
    assert hit(machine.complete(prompt(0, 9), context_key="a")) == (8, "device")


def test_with_conversations_off_a_context_key_is_ignored():
    machine = Machine(enable_conversations=False)
    machine.submit(prompt(0, 8), context_key="a")
    machine.submit(prompt(1, 8), context_key="a")
    assert lengths(machine.step()) == {0: 8, 1: 8}
    machine.drain()
    assert hit(machine.complete(prompt(0, 9), context_key="a")) == (8, "device") and conversations(machine) == []


def test_with_the_shared_cache_off_a_conversation_reuses_only_its_own_pages():
    machine = Machine(enable_prefix_caching=False)
    hits = [hit(machine.complete(prompt(0, 9), context_key=key)) for key in ("a", "b", None, "a")]
    assert hits == [(0, None), (0, None), (0, None), (8, "conversation")]


def test_with_the_shared_cache_off_release_frees_the_pages_of_every_turn():
    machine = Machine(enable_prefix_caching=False)
    for name in (0, 1):
        machine.complete(prompt(name, 9), context_key="a")
    machine.edit_cache("release_conversation", "a")
    assert machine.state.cache.pools[0].free.size == machine.config.num_pages
    assert hit(machine.complete(prompt(0, 9), context_key="a")) == (0, None)


def test_with_both_off_nothing_is_reused():
    machine = Machine(enable_prefix_caching=False, enable_conversations=False)
    assert [hit(machine.complete(prompt(0, 9), context_key="a")) for _ in range(2)] == [(0, None)] * 2
