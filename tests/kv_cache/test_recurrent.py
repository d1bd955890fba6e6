"""The recurrent kind on the stand-in device, which checks the state that every span starts from. A page is 4."""

import pytest

from mirjax.config import EngineConfig
from mirjax.kv_cache.specs import AttentionSpec, RecurrentSpec
from mirjax.types.request import Reading
from support.machine import Machine
from support.machine_actions import STATE
from support.machine_device import CRASH_TOKEN, NAN_TOKEN
from support.machine_views import cached, endings, hit, lengths, prompt, step_until


def hybrid(**fields):
    return Machine(**{"others": (STATE,), "state_slots": 8} | fields)


def slots(machine):
    return machine.state.cache.pools[-1]


@pytest.mark.parametrize(("length", "restored"), [(41, 40), (40, 36)])
def test_a_checkpoint_that_is_due_inside_a_chunk_ends_it_and_serves_a_repeat(length, restored):
    machine = hybrid()
    machine.complete(prompt(0, length), 30)
    assert [lengths(plan)[0] for plan in machine.plans[:2]] == [restored, length - restored]
    assert hit(machine.complete(prompt(0, length))) == (restored, "device")


def test_a_checkpoint_that_is_planned_but_not_committed_is_no_hit():
    machine = hybrid()
    machine.submit(prompt(0, 21))
    machine.step(overlap=True)
    assert machine.flights and cached(machine, prompt(0, 20))[0] == 0
    second = machine.submit(prompt(0, 21))
    machine.drain(overlap=True)
    assert hit(machine.ended[second]) == (20, "device")


def test_of_prompts_with_one_prefix_the_second_leaves_the_checkpoint_for_the_rest():
    machine = hybrid()
    for name in range(1, 5):
        machine.submit(prompt(0, 22) + prompt(name, 9))
    machine.drain()
    assert [machine.ended[each].history.cached_tokens for each in range(4)] == [0, 0, 20, 20]


def test_decoding_supersedes_its_own_checkpoints_before_it_evicts_another():
    machine = hybrid(state_slots=4, host_pages=64)
    machine.complete(prompt(1, 9), 1)
    first = machine.complete(prompt(0, 9), 60)
    assert not slots(machine).host_evictable
    assert hit(machine.complete([*first.tokens.tolist(), 1], 1)) == (68, "device")
    assert hit(machine.complete(prompt(1, 9), 1)) == (8, "device")


def test_decodes_that_are_planned_ahead_in_a_full_pool_evict_no_other_prompts_checkpoint():
    machine = hybrid(max_num_seqs=4, state_slots=12, num_pages=128)
    for name in (1, 2):
        machine.complete(prompt(name, 9), 1)
    for name in range(3, 7):
        machine.submit(prompt(name, 3), 40)
    machine.drain(overlap=True)
    assert slots(machine).free.untouched == 12, "the pool was never full"
    assert [hit(machine.complete(prompt(name, 9), 1)) for name in (2, 1)] == [(8, "device")] * 2


@pytest.mark.parametrize("state_slots", [8, 16, 24])
def test_a_full_batch_that_decodes_does_not_lose_a_shared_prefixs_checkpoint(state_slots):
    machine = hybrid(state_slots=state_slots, max_num_seqs=16, num_pages=256)
    for name in range(1, 33):
        machine.submit(prompt(0, 20) + prompt(name, 5), 8 + 5 * name % 13)
    machine.drain()
    assert max(len(plan.spans) for plan in machine.plans) == min(state_slots * 3 // 4, 16)
    assert [machine.ended[each].history.cached_tokens for each in range(2, 32)] == [20] * 30


def test_continuations_of_a_context_start_from_the_checkpoint_at_its_end():
    machine = hybrid()
    for name in range(1, 5):
        machine.submit(prompt(0, 22) + prompt(name, 9), reading=Reading(21, 30), samples=False)
    machine.drain()
    assert [machine.ended[each].history.cached_tokens for each in range(4)] == [0, 20, 20, 20]


def test_tokens_past_a_stop_string_are_in_no_checkpoint():
    output = hybrid().complete(prompt(0, 5), 9).tokens.tolist()[5:]
    machine = hybrid(decode_steps=8)
    stopped = machine.complete(prompt(0, 5), 9, stop_string=tuple(output[:2]))
    assert len(stopped.tokens) == 7 and machine.paths["cut_by_stop_string"]
    assert hit(machine.complete(prompt(0, 5) + output)) == (4, "device")


def test_a_long_prompt_that_is_preempted_resumes_from_a_checkpoint_of_its_own():
    machine = hybrid(num_pages=29, max_num_batched_tokens=4, page_size=4)
    machine.submit(prompt(0, 4), 40)
    machine.submit(prompt(1, 85), 1)
    step_until(machine, lambda: machine.state.preempted)
    reached = max(span.start + span.length for plan in machine.plans for span in plan.spans if span.state.id == 1)
    machine.plans.clear()
    machine.drain()
    resumed = next(span.start for plan in machine.plans for span in plan.spans if span.state.id == 1)
    assert reached - 16 < resumed <= reached < 84 and resumed % 16 == 0


def test_slots_limit_admission_and_come_back_on_every_way_out():
    machine = hybrid(state_slots=2)
    for tokens, fields in [([1, NAN_TOKEN], {}), ([CRASH_TOKEN], {}), ([2], {"timeout": 12}), ([3], {}), ([4], {})]:
        machine.submit(tokens, 30, **fields)
    step_until(machine, lambda: 3 in machine.state.running)
    machine.cancel([3])
    machine.drain()
    assert endings(machine) == ["not_finite", "device_failure", "timed_out", "cancelled", "length"]
    assert max(len(plan.spans) for plan in machine.plans) == slots(machine).available == 2


def test_a_conversations_checkpoint_outlasts_others_and_goes_when_it_is_released():
    machine = hybrid(state_slots=4)
    first = machine.complete(prompt(0, 9), 9, context_key="a")
    for name in range(1, 5):
        machine.complete(prompt(name, 9), 1)
    assert hit(machine.complete([*first.tokens.tolist(), 1], 1, context_key="a")) == (16, "conversation")
    private = hybrid(enable_prefix_caching=False)
    private.complete(prompt(0, 9), 30, context_key="a")
    assert len(slots(private).evictable) == 2
    private.edit_cache("release_conversation", "a")
    assert not slots(private).evictable


def test_with_no_checkpoints_nothing_is_cut_and_nothing_is_skipped():
    machine = hybrid(max_checkpoints=0)
    assert [hit(machine.complete(prompt(0, 21), 1)) for _ in range(2)] == [(0, None)] * 2
    assert len(machine.plans) == 2


def test_by_default_both_pools_fill_at_about_the_same_number_of_requests():
    specs = [AttentionSpec(8, 16, 4, 256), RecurrentSpec(24, 16, 32, 128, 128, 4)]
    config = EngineConfig().resolve("gpu", context=2**18, token_bytes=2**15, spare_bytes=30 * 2**30, specs=specs)
    assert config.state_slots / 2 == pytest.approx(config.num_pages * config.page_size / 8192, rel=0.02)
    assert 0.99 < sum(pool.pages * pool.page_bytes for pool in config.pools) / (30 * 2**30) <= 1
