"""Pages hold 4 tokens here. The machine checks every slot that is read, and every answer against the cold one."""

import hashlib
import random
import struct

import pytest

from mirjax import SamplingParams
from mirjax.kv_cache.coordinator import KVCacheCoordinator, KVCacheState
from mirjax.kv_cache.managers.base import Lookup
from mirjax.scheduler import Phase
from mirjax.types.request import Request, frozen_ints
from support.machine import Machine, make_config
from support.machine_views import cached, endings, hit, lengths, phases, prompt

PLAIN = Request.template(SamplingParams())


def cache_with(tokens, fingerprint):
    config, tokens = make_config(), frozen_ints(tokens)
    empty = KVCacheState.empty(config, fingerprint)
    cache = KVCacheCoordinator(config, empty)
    (table,) = cache.grow([empty.new_table(config, PLAIN)], [len(tokens)])
    return cache, cache.cache(table, tokens, len(tokens), tail=True)


def test_a_key_is_the_sha256_of_its_parents_key_and_its_tokens():
    keys = [hashlib.sha256(b"weights").digest()]
    for page in ([1, 2, 3, 4], [5, 6, 7, 70_000]):
        keys.append(hashlib.sha256(keys[-1] + struct.pack("<4q", *page)).digest())
    assert cache_with([1, 2, 3, 4, 5, 6, 7, 70_000, 9], b"weights")[1].keys == tuple(keys)


def test_other_weights_find_nothing_in_the_same_pool():
    cache, _ = cache_with(prompt(0, 10), b"old")
    tables = [KVCacheState.empty(make_config(), name).new_table(make_config(), PLAIN) for name in (b"old", b"new")]
    assert [cache.match(Lookup(table, frozen_ints(prompt(0, 12)), 11)).tokens for table in tables] == [10, 0]


def test_the_same_page_after_another_prefix_is_not_a_hit():
    machine = Machine()
    machine.complete(prompt(0, 4) + prompt(1, 4), 1)
    machine.complete(prompt(2, 4), 1)
    assert hit(machine.complete(prompt(2, 4) + prompt(1, 5))) == (4, "device")


def test_the_same_prompt_of_three_whole_pages_computes_its_last_token_again():
    machine = Machine()
    machine.complete(prompt(0, 12))
    machine.submit(prompt(0, 12))
    plan = machine.step()
    assert plan.spans[0][1:3] == (11, 1) and len(plan.moves) == 1
    machine.drain()
    assert machine.outputs[1] == machine.outputs[0] and hit(machine.ended[1]) == (11, "device")


@pytest.mark.parametrize("page_size", [1, 3, 4, 16])
def test_a_hit_is_the_longest_prefix_in_common_with_anything_computed(page_size):
    machine = Machine(page_size=page_size, num_pages=400)
    rng, computed, hits = random.Random(page_size), [[]], set()
    for _ in range(40):
        # These tokens sort differently as bytes and as numbers, and share leading bytes.
        tokens = rng.choice(computed)[: rng.randrange(14)] + rng.choices([0, 1, 256, 257], k=rng.randrange(1, 5))
        common = max(size for size in range(len(tokens)) if any(each[:size] == tokens[:size] for each in computed))
        state = machine.complete(tokens, 3)
        assert state.history.cached_tokens == common
        computed.append(state.tokens.tolist()[:-1])
        hits.add(common)
    assert len(hits) >= 8


def test_pages_are_published_as_they_are_written_generated_tokens_included():
    machine = Machine(max_num_batched_tokens=6)
    tokens = Machine().complete(prompt(0, 10), 20).tokens.tolist()
    machine.submit(prompt(0, 10), 20)
    machine.schedule()
    assert cached(machine, tokens) == (0, None)
    machine.commit()
    found = [cached(machine, tokens)[0]]
    for _ in range(4):
        machine.step()
        found.append(cached(machine, tokens)[0])
    assert found == [6, 10, 10, 12, 12]
    machine.cancel()
    assert cached(machine, tokens) == (13, "device")


def test_two_requests_that_continue_one_partial_page_get_a_page_each():
    machine = Machine()
    first = machine.complete(prompt(0, 6), 1).table.pages.tolist()
    machine.submit([*prompt(0, 6), 1])
    machine.submit([*prompt(0, 6), 2])
    plan = machine.step()
    in_place, copied = (span.state.table.pages.tolist() for span in plan.spans)
    assert in_place == first and copied[0] == first[0] and plan.moves == ((first[1], copied[1], 0),)
    machine.drain()
    assert hit(machine.ended[1]) == hit(machine.ended[2]) == (6, "device")


def test_a_request_that_leaves_a_page_halfway_copies_it_and_the_original_stays():
    machine = Machine()
    machine.complete(prompt(0, 8), 1)
    assert hit(machine.complete([*prompt(0, 6), 1, 2])) == (6, "device")
    assert machine.paths["copy_on_write"] == 1 and cached(machine, prompt(0, 8)) == (8, "device")


def test_a_hit_that_needs_the_whole_pool_takes_over_the_page_that_it_would_copy():
    machine = Machine(num_pages=2)
    machine.complete(prompt(0, 8), 1)
    assert hit(machine.complete([*prompt(0, 6), 1, 2], 1)) == (6, "device")
    assert machine.paths["copy_on_write"] == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [16, 64])
def test_a_batch_with_one_long_prefix_computes_it_once(budget, overlap):
    machine = Machine(max_num_batched_tokens=budget)
    for name in range(1, 7):
        machine.submit(prompt(0, 40) + prompt(name, 3), 1)
    machine.drain(overlap)
    assert machine.state.counters.computed_tokens == 40 + 6 * 3


@pytest.mark.parametrize("length", [16, 18])
def test_samples_of_one_prompt_share_its_pages(length):
    machine = Machine()
    for seed in range(4):
        machine.submit(prompt(0, length), 8, seed=seed)
    assert [lengths(machine.step()) for _ in range(2)] == [{0: length}, {0: 1, 1: 1, 2: 1, 3: 1}]
    assert list(machine.state.cache.pools[0].ref_counts.values()).count(4) == (length - 1) // 4
    machine.drain()
    assert len({tuple(output) for output in machine.outputs}) == 4


def test_a_request_with_another_prefix_does_not_wait_behind_a_follower():
    machine = Machine()
    for name in (0, 0, 1):
        machine.submit(prompt(name, 12))
    assert lengths(machine.step()) == {0: 12, 2: 12}


@pytest.mark.parametrize("overlap", [False, True])
def test_a_follower_takes_over_from_a_leader_that_is_cancelled_in_mid_prefill(overlap):
    machine = Machine(max_num_batched_tokens=6)
    machine.submit(prompt(0, 20))
    machine.submit(prompt(0, 20))
    machine.step()
    machine.step(overlap)
    machine.cancel([0])
    machine.drain(overlap)
    assert endings(machine) == ["cancelled", "length"]
    assert hit(machine.ended[1]) == (6 if overlap else 12, "device")


@pytest.mark.parametrize("preemption", ["whole", "partial"])
def test_equal_prompts_agree_when_the_first_is_preempted_in_mid_prefill(preemption):
    machine = Machine(num_pages=6, max_num_batched_tokens=6, preemption=preemption)
    machine.submit(prompt(1, 3), 4)
    machine.submit(prompt(0, 20), 2)
    machine.submit(prompt(0, 20), 2)
    for _ in range(3):
        machine.step()
    assert phases(machine) == [Phase.RUNNING, Phase.PREEMPTED, Phase.WAITING] and not machine.outputs[1]
    machine.drain()
    assert machine.outputs[1] == machine.outputs[2] and hit(machine.ended[2]) == (19, "device")


def test_with_the_shared_cache_off_nothing_is_kept_and_nobody_waits():
    machine = Machine(enable_prefix_caching=False)
    machine.submit(prompt(0, 12))
    machine.submit(prompt(0, 12))
    assert lengths(machine.step()) == {0: 12, 1: 12}
    machine.drain()
    assert hit(machine.complete(prompt(0, 12))) == (0, None)
    assert machine.state.cache.pools[0].free.size == machine.config.num_pages
