"""`EngineConfig.eviction`. Pages hold 4 tokens, and a request for one token caches just its prompt."""

import math

import jax
import numpy as np
import pytest

import mirjax
from mirjax.simulation import Block, TraceRequest
from support.machine import Machine
from support.machine_actions import IMAGES, STATE
from support.machine_views import cached, encoding, hit, prompt


def newest_first(page):
    return -page.last_used


def fill(machine, *names, length=4, **fields):
    for name in names:
        machine.complete(prompt(name, length), 1, **fields)


def sources(machine, *names):
    return [cached(machine, prompt(name, 4))[1] for name in names]


class Witness(list):
    """An order that keeps what it is told."""

    def __call__(self, page):
        self.append(page)
        return page.last_used


@pytest.mark.parametrize(("eviction", "gone"), [("lru", 0), ("lfu", 1), (newest_first, 2), (lambda page: 7, 0)])
def test_the_order_decides_what_is_evicted_and_ties_go_by_last_use(eviction, gone):
    machine = Machine(num_pages=3, eviction=eviction)
    fill(machine, 0, 0, 1, 2, 3)
    assert sources(machine, 0, 1, 2) == [None if name == gone else "device" for name in range(3)]


@pytest.mark.parametrize(
    ("eviction", "left"), [("lru", [None, "host", "host"]), (newest_first, ["host", "host", None])]
)
def test_the_host_tier_keeps_the_same_order(eviction, left):
    machine = Machine(host_pages=2, eviction=eviction)
    for name in range(3):
        fill(machine, name)
        machine.edit_cache("offload")
    assert sources(machine, 0, 1, 2) == left


def test_a_conversation_goes_last_until_it_is_released():
    machine = Machine(num_pages=3, eviction=newest_first)
    fill(machine, 0, 1)
    fill(machine, 2, context_key="ada")
    fill(machine, 3)
    assert sources(machine, 0, 1, 2) == ["device", None, "device"]
    machine.edit_cache("release_conversation")
    fill(machine, 4, length=8)
    assert sources(machine, 0, 2, 3) == ["device", None, None]


@pytest.mark.parametrize("eviction", [lambda page: page.last_used, lambda page: -math.inf])
def test_a_superseded_checkpoint_goes_first_and_not_to_the_host(eviction):
    machine = Machine(others=(STATE,), state_slots=4, host_pages=64, eviction=eviction)
    machine.complete(prompt(1, 9), 1)
    machine.complete(prompt(0, 9), 60)
    assert not machine.state.cache.pools[-1].host_evictable
    assert hit(machine.complete(prompt(1, 9), 1)) == (8, "device")


def test_a_low_rank_is_no_reason_to_skip_the_host():
    machine = Machine(host_pages=2, eviction=lambda page: -math.inf)
    fill(machine, 0)
    machine.edit_cache("offload")
    assert sources(machine, 0) == ["host"]


def test_the_facts_count_reuses_through_the_host_tier_and_start_anew_with_other_contents():
    told = Witness()
    machine = Machine(num_pages=3, host_pages=3, eviction=told)
    fill(machine, 0, length=8)
    assert told == [mirjax.PageFacts(last_used=0, reuses=0, depth=1), mirjax.PageFacts(1, 0, 0)]
    machine.complete([*prompt(0, 4), 1], 1)
    machine.edit_cache("offload")
    machine.complete([*prompt(0, 8), 1], 1)
    assert [page[1:] for page in told[-3:]] == [(0, 2), (1, 1), (2, 0)]
    fill(machine, 1, length=12)
    assert [page[1:] for page in told[-3:]] == [(0, 2), (0, 1), (0, 0)]


@pytest.mark.parametrize(
    ("model", "facts"),
    [
        ({"layers": (None, 4)}, {(1, 2)}),
        ({"others": (STATE,), "state_slots": 8}, {(1, 3)}),
        ({"others": (IMAGES,), "encoder_pages": 8}, {(0, 0), (0, 1)}),
    ],
)
def test_every_kind_of_pool_is_ranked_by_its_own_facts(model, facts):
    machine = Machine(eviction=lambda page: 100 * page.reuses + page.depth, **model)
    images = (encoding("a", 1, 6, 2),) * ("encoder_pages" in model)
    fill(machine, 0, 0, length=13, encodings=images)
    assert {divmod(age[1], 100) for age, _ in machine.state.cache.pools[-1].evictable.items()} == facts


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (lambda page: math.nan, "gave nan"),
        (lambda page: None, "gave None"),
        (lambda page: "1", "gave '1'"),
        (lambda page: (page.reuses, page.depth), r"gave \(0, 0\)"),
        (lambda page: 1 / page.reuses, "raised ZeroDivisionError"),
    ],
)
def test_an_answer_that_does_not_sort_is_an_error_that_names_the_page(order, cause):
    with pytest.raises(mirjax.InvalidArgumentError, match=rf"eviction must give a number.*reuses=0.*{cause}"):
        fill(Machine(eviction=order), 0)


@pytest.mark.parametrize("order", [lambda page: page.reuses > 0, lambda page: np.log1p(page.reuses)])
def test_a_truth_value_or_a_numpy_scalar_is_a_number_and_the_function_is_no_leaf(order):
    machine = Machine(eviction=order)
    fill(machine, 0)
    assert sources(machine, 0) == ["device"] and not any(map(callable, jax.tree.leaves(machine.state)))


@pytest.mark.parametrize("eviction", ["mru", None, 3])
def test_an_unknown_order_is_refused(eviction):
    with pytest.raises(mirjax.InvalidArgumentError, match="eviction must be lru, lfu or a function"):
        mirjax.EngineConfig(eviction=eviction)


def test_the_simulator_shows_that_a_loop_larger_than_the_pool_defeats_lru_and_not_its_opposite():
    trace = [TraceRequest(10.0 * turn, 16, 1, (Block(turn % 5, 16),)) for turn in range(20)]
    lru, mru = (mirjax.simulate(trace, page_size=16, num_pages=4, eviction=each) for each in ("lru", newest_first))
    assert lru.hit_rate == 0 and mru.hit_rate > 0.4
    assert '"eviction": "newest_first"' in mru.to_json()
