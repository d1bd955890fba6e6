"""A request is prefilled by one scheduler and decoded by another. Pages hold 4 tokens."""

import pytest

from mirjax import scheduler
from mirjax.kv_cache.block_table import Windows
from mirjax.scheduler import Phase, Result
from mirjax.scheduler.schedule import schedule_together
from mirjax.types.errors import ErrorCode
from mirjax.types.request import Reading
from support.machine import Machine
from support.machine_actions import CROSS
from support.machine_pair import Pair
from support.machine_views import cached, encoding, endings, hit, lengths, phases, prompt


def pair_of(prefill=(), **fields):
    """`prefill` has the fields in which that side differs."""
    return Pair(Machine(**fields), Machine(**fields | dict(prefill)))


def until_remote(pair):
    for _ in range(2):
        pair.step(pages=0)
    assert (phases(pair.decode), phases(pair.prefill)) == ([Phase.RECEIVING], [Phase.REMOTE])


def computed(pair):
    return [side.state.counters.computed_tokens for side in (pair.prefill, pair.decode)]


def held(machine):
    return len(machine.state.cache.pools[0].ref_counts)


def test_one_side_computes_the_prompt_and_the_other_the_rest():
    pair = pair_of()
    pair.submit(prompt(0, 10), 5)
    pair.drain()
    assert computed(pair) == [10, 4] and pair.copies == {0: 3} and len(pair.decode.outputs[0]) == 5
    assert pair.decode.state.counters.handovers == pair.prefill.state.counters.completed == 1


def test_room_is_reserved_before_the_prefill_side_hears_of_a_request():
    pair = pair_of(num_pages=4, prefill={"num_pages": 64})
    pair.submit(prompt(0, 10), 2)
    pair.submit(prompt(1, 10), 2)
    for _ in range(5):
        pair.step(pages=0)
    assert phases(pair.decode) == [Phase.RECEIVING, Phase.WAITING] and held(pair.decode) == 3
    assert len(pair.prefill.requests) == 1
    pair.drain()
    assert pair.decode.state.counters.handovers == 2


def test_whole_pages_that_the_decode_side_has_are_skipped():
    pair = pair_of()
    pair.decode.complete(prompt(0, 10), 1)
    pair.submit(prompt(0, 15))
    pair.drain()
    assert pair.copies == {1: 2} and hit(pair.decode.ended[1]) == (8, "device")


def test_n_samples_cause_one_hand_over():
    pair = pair_of()
    for seed in range(3):
        pair.submit(prompt(0, 10), seed=seed)
    pair.drain()
    assert pair.copies == {0: 3} and [hit(pair.decode.ended[each])[0] for each in (1, 2)] == [9, 9]


def test_a_source_is_encoded_on_the_prefill_side_once_though_the_target_has_one_token():
    pair = pair_of(others=(CROSS,), encoder_pages=8)
    for seed in range(2):
        pair.submit([1], seed=seed, encodings=(encoding("source", None, 9, 9),))
    pair.drain()
    assert [side.state.counters.encodings for side in (pair.prefill, pair.decode)] == [1, 0]
    assert pair.copies == {0: 1 + 3}


def test_a_request_that_samples_nothing_ends_on_arrival_with_all_its_prompt_cached():
    pair = pair_of()
    pair.submit(prompt(0, 10), reading=Reading(0, 9), samples=False)
    pair.drain()
    assert endings(pair.decode) == ["stop"] and computed(pair) == [10, 0]
    assert pair.decode.ended[0].table.num_computed_tokens == cached(pair.decode, prompt(0, 10))[0] == 10


@pytest.mark.parametrize("side", ["decode", "prefill"])
def test_a_cancel_frees_its_own_side_at_once_and_the_other_when_it_hears(side):
    pair = pair_of()
    pair.submit(prompt(0, 10))
    until_remote(pair)
    pair.relay(pages=1)
    getattr(pair, side).cancel([0])
    assert held(getattr(pair, side)) == 0
    pair.drain()
    assert endings(pair.prefill) == [ErrorCode.CANCELLED]
    assert endings(pair.decode) == [ErrorCode.CANCELLED if side == "decode" else "length"]
    assert computed(pair) == [10, 0 if side == "decode" else 13]


def test_a_deadline_ends_a_request_in_both_phases():
    pair = pair_of()
    pair.submit(prompt(0, 10), timeout=9)
    until_remote(pair)
    for side in (pair.decode, pair.prefill):
        side.step()
        side.now = scheduler.waits_until(side.state)
        assert side.now == 9
        side.step()
        assert endings(side) == [ErrorCode.TIMED_OUT] and held(side) == 0


def test_when_leases_run_out_the_prefill_side_lets_go_and_the_decode_side_computes_the_prompt():
    pair = pair_of(peer_timeout_s=20)
    pair.submit(prompt(0, 10))
    until_remote(pair)
    pair.prefill.step()
    assert [scheduler.waits_until(side.state) for side in (pair.decode, pair.prefill)] == [20, 22]
    pair.decode.now, pair.prefill.now = 19, 21
    assert not pair.decode.step().spans and not pair.prefill.step().events
    assert lengths(pair.decode.step()) == {0: 10}
    pair.prefill.step()
    assert "peer_timeout_s" in pair.prefill.ended[0].outcome.message and held(pair.prefill) == 0
    pair.drain()
    assert endings(pair.decode) == ["length"] and pair.decode.state.counters.failed_handovers == 1


@pytest.mark.parametrize("side", ["decode", "prefill"])
def test_a_failed_step_on_either_side_makes_the_decode_side_compute_the_prompt(side):
    pair = pair_of()
    pair.submit(prompt(0, 10))
    until_remote(pair)
    pair.relay(pages=1)
    failing = getattr(pair, side)
    failing.submit(prompt(1, 4))
    failing.step(fail=True)
    pair.drain()
    assert endings(pair.prefill)[0] == (ErrorCode.CANCELLED if side == "decode" else ErrorCode.DEVICE_FAILURE)
    assert endings(pair.decode)[0] == "length" and pair.decode.state.counters.failed_handovers == 1


def test_a_broken_link_spoils_nothing_that_was_cached():
    pair = pair_of()
    pair.decode.complete(prompt(0, 10), 1)
    pair.submit(prompt(0, 15))
    until_remote(pair)
    pair.sever()
    assert cached(pair.decode, prompt(0, 10))[0] == 10 and lengths(pair.decode.step()) == {1: 7}
    pair.drain()
    assert endings(pair.decode) == ["length", "length"] and endings(pair.prefill) == [ErrorCode.TIMED_OUT]


def test_late_news_changes_nothing():
    machine = Machine()
    machine.submit(prompt(0, 10))
    machine.step()
    for request_id in (0, 1):
        for change, news in ((scheduler.recompute, ()), (scheduler.receive, (Windows(), Result((1,))))):
            state, events = change(machine.config, machine.state, request_id, *news)
            assert state is machine.state and not events


def test_replicas_that_are_scheduled_together_have_one_pace():
    decoding, prefilling, idle = (Machine(decode_steps=4) for _ in range(3))
    decoding.submit(prompt(0, 4), 20)
    decoding.step()
    prefilling.submit(prompt(1, 4), 20)

    def paces(*machines):
        planned = schedule_together(decoding.config, [machine.state for machine in machines], 0.0)
        return [(plan.trips, [span.samples for span in plan.spans]) for _, plan in planned]

    assert paces(decoding, idle) == [(4, [4]), (4, [])]
    assert paces(decoding, prefilling, idle) == [(1, [1]), (1, [1]), (1, [])]
