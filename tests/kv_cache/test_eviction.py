"""Eviction and the host tier. Pages hold 4 tokens, and a request for one token caches just its prompt."""

from support.machine import Machine
from support.machine_views import cached, hit, prompt


def fill(machine, *names, length=8):
    for name in names:
        machine.complete(prompt(name, length), 1)


def kept(machine, *names):
    return [cached(machine, prompt(name, 8))[0] for name in names]


def test_nothing_is_evicted_while_a_page_is_free():
    machine = Machine(num_pages=6)
    fill(machine, 0, 1, 2)
    assert kept(machine, 0, 1, 2) == [8, 8, 8] and machine.state.cache.pools[0].free.size == 0


def test_the_least_recently_used_goes_first_and_its_tail_before_its_head():
    machine = Machine(num_pages=6)
    fill(machine, 0, 1, 2)
    left = []
    for name in (3, 4, 5):
        fill(machine, name, length=4)
        left.append(kept(machine, 0, 1, 2))
    assert left == [[4, 8, 8], [0, 8, 8], [0, 4, 8]]


def test_a_hit_counts_as_a_use():
    machine = Machine(num_pages=7)
    fill(machine, 0, 1, 2)
    assert hit(machine.complete(prompt(0, 9), 1)) == (8, "device")
    fill(machine, 3)
    assert kept(machine, 0, 1, 2) == [8, 0, 8]


def test_being_copied_counts_as_a_use():
    machine = Machine(num_pages=5)
    fill(machine, 0, 1)
    assert hit(machine.complete([*prompt(0, 6), 1], 1)) == (6, "device")
    fill(machine, 2)
    assert kept(machine, 0, 1) == [8, 0]


def test_a_shared_page_stays_until_its_last_holder_has_gone():
    machine = Machine(max_cached_pages=0)
    machine.submit(prompt(0, 9), 20)
    machine.submit(prompt(0, 9), 20)
    machine.step()
    machine.step()
    assert sorted(machine.state.cache.pools[0].ref_counts.values()) == [1, 1, 2, 2]
    machine.cancel([0])
    assert kept(machine, 0) == [8]
    machine.cancel([1])
    assert kept(machine, 0) == [0]


def test_the_device_limit_evicts_nothing_until_it_is_passed():
    machine = Machine(max_cached_pages=5)
    fill(machine, 0, 1)
    fill(machine, 2, length=4)
    assert kept(machine, 0, 1, 2) == [8, 8, 4]
    fill(machine, 3, length=4)
    assert kept(machine, 0, 1, 2, 3) == [4, 8, 4, 4]


def test_evicted_pages_go_to_the_host_in_one_plan_and_come_back_on_a_hit():
    machine = Machine(num_pages=3, host_pages=8)
    fill(machine, 0, 1, length=12)
    assert sorted(target for _, target, _ in machine.plans[-1].moves) == [3, 4, 5]
    assert hit(machine.complete(prompt(0, 12), 1)) == (11, "host")
    assert machine.paths["from_host"] == 3
    assert [cached(machine, prompt(name, 12)) for name in (0, 1)] == [(12, "device"), (12, "host")]


def test_a_full_device_and_a_full_host_swap_pages_within_one_plan():
    machine = Machine(num_pages=3, host_pages=3)
    fill(machine, 0, 1, length=10)
    assert hit(machine.complete(prompt(0, 11), 1)) == (10, "host")
    sources, targets, _ = zip(*machine.plans[-1].moves, strict=True)
    assert sorted(sources) == sorted(targets) == list(range(6))
    assert hit(machine.complete(prompt(1, 11), 1)) == (10, "host")


def test_a_full_host_drops_its_least_recently_used_tail():
    machine = Machine(max_cached_pages=0, host_pages=3)
    fill(machine, 0, 1)
    assert [cached(machine, prompt(name, 8)) for name in (0, 1)] == [(4, "host"), (8, "host")]


def test_offload_moves_every_idle_page_and_leaves_those_in_use():
    machine = Machine(host_pages=8)
    fill(machine, 0)
    machine.submit(prompt(1, 8))
    machine.step()
    machine.edit_cache("offload")
    assert [cached(machine, prompt(name, 8)) for name in (0, 1)] == [(8, "host"), (8, "device")]
    assert not machine.state.cache.pools[0].evictable and len(machine.step().moves) == 2


def test_an_idle_engine_plans_the_moves_of_an_offload_once():
    machine = Machine(host_pages=8)
    fill(machine, 0)
    machine.edit_cache("offload")
    plan = machine.step()
    assert len(plan.moves) == 2 and not plan.spans and not machine.step().has_work


def test_a_hit_before_an_offload_has_run_reads_the_pages_where_they_still_are():
    machine = Machine(host_pages=8)
    fill(machine, 0)
    machine.edit_cache("offload")
    assert hit(machine.complete(prompt(0, 9))) == (8, "host")
    assert machine.paths["from_host"] == 0


def test_offload_with_no_host_tier_frees_the_pages():
    machine = Machine(num_pages=4)
    fill(machine, 0)
    machine.edit_cache("offload")
    assert kept(machine, 0) == [0] and machine.state.cache.pools[0].free.size == 4


def test_clear_empties_both_tiers_and_ends_conversations():
    machine = Machine(num_pages=4, host_pages=4)
    fill(machine, 0, 1)
    machine.complete(prompt(2, 8), 1, context_key="a")
    assert kept(machine, 0, 1, 2) == [8, 8, 8]
    machine.edit_cache("clear")
    pool = machine.state.cache.pools[0]
    assert kept(machine, 0, 1, 2) == [0, 0, 0]
    assert (pool.free.size, pool.host_free.size, len(pool.conversations.order)) == (4, 4, 0)


def test_a_running_request_outlives_clear_and_its_pages_are_cached_when_it_ends():
    machine = Machine()
    machine.submit(prompt(0, 8))
    machine.step()
    machine.edit_cache("clear")
    assert kept(machine, 0) == [0]
    machine.drain()
    assert kept(machine, 0) == [8] and machine.state.counters.computed_tokens == 11
