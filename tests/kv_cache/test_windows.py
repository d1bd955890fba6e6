"""The window kind on the stand-in device, which checks every slot that is read. Pages hold four tokens."""

import pytest

import mirjax
from mirjax.kv_cache.specs import AttentionSpec
from support.machine import Machine
from support.machine_device import NAN_TOKEN
from support.machine_views import hit, prompt, step_until

# Two layers with a window of 8, so a replay is 1 + 2 * 7 tokens.
MIXED, WINDOWS_ALONE, REPLAY = (None, 8, None, 8), (8, 8), 15
SLIDE = {"context_overflow": "slide", "max_model_len": 12, "keep_tokens": 4}


@pytest.fixture(params=[MIXED, WINDOWS_ALONE], ids=["mixed", "windows alone"])
def layers(request):
    return request.param


def methods(machine):
    return machine.state.counters.restored_checkpoints, machine.state.counters.replays


def most_held(machine):
    return max(len(span.state.table.windows.pages[0]) for plan in machine.plans for span in plan.spans)


def test_a_request_holds_its_window_and_one_chunk(layers):
    machine = Machine(layers=layers, max_num_batched_tokens=16)
    machine.complete(prompt(0, 70), 50)
    assert most_held(machine) == (8 + 16) // 4 + 1
    machine.plans = machine.plans[-40:]
    assert most_held(machine) == 8 // 4 + 1


def test_with_no_full_layer_a_request_may_outgrow_the_pool():
    machine = Machine(layers=WINDOWS_ALONE, num_pages=3)
    assert machine.complete(prompt(0, 70), 50).outcome.finish_reason == "length"


def test_a_window_that_no_request_can_outgrow_needs_no_pool():
    assert [(pool.window, pool.layers) for pool in Machine(layers=(None, 128, 127)).config.pools] == [
        (None, 2),
        (127, 1),
    ]


@pytest.mark.parametrize(("length", "restored"), [(41, 40), (40, 36)])
def test_a_repeat_restores_the_last_boundary_before_the_final_token(layers, length, restored):
    machine = Machine(layers=layers)
    machine.complete(prompt(0, length), 30)
    assert machine.plans[0].spans[0].length == length  # The checkpoint fell inside the chunk.
    assert hit(machine.complete(prompt(0, length))) == (restored, "device") and methods(machine) == (1, 0)


def test_a_continuation_restores_the_last_boundary_that_decoding_passed(layers):
    machine = Machine(layers=layers)
    first = machine.complete(prompt(0, 10), 29)
    assert hit(machine.complete([*first.tokens.tolist(), 1, 2])) == (36, "device") and methods(machine) == (1, 0)


def test_a_running_request_has_one_checkpoint_that_moves_with_it(layers):
    machine = Machine(layers=layers)
    machine.submit(prompt(0, 10), 60)
    step_until(machine, lambda: len(machine.outputs[0]) == 41)
    assert len(machine.state.cache.pools[-1].prefixes.addresses) == 2 + 2  # And the prompt's.
    assert hit(machine.complete(prompt(0, 10) + machine.outputs[0])) == (48, "device") and methods(machine) == (1, 0)


def test_a_scored_prompt_is_all_computed_and_leaves_its_checkpoint(layers):
    machine = Machine(layers=layers)
    assert [hit(machine.complete(prompt(0, 41), 30, prompt_logprobs=each))[0] for each in (True, True, False)] == [
        0,
        0,
        40,
    ]


def test_with_preemption_off_a_decode_reserves_no_chunk():
    machine = Machine(layers=MIXED, preemption="off")
    machine.complete(prompt(0, 5), 100)
    assert most_held(machine) == 8 // 4 + 2


def test_a_prompt_that_diverges_replays_and_leaves_a_checkpoint_there(layers):
    machine = Machine(layers=layers)
    machine.complete(prompt(0, 90))
    assert hit(machine.complete(prompt(0, 42) + prompt(1, 30))) == (40 - REPLAY, "device")
    assert hit(machine.complete(prompt(0, 41) + prompt(2, 30))) == (40, "device") and methods(machine) == (1, 1)


@pytest.mark.parametrize(("shared", "start", "used"), [(12, 0, (0, 0)), (32, 20, (1, 0)), (60, 45, (0, 1))])
def test_the_cheapest_of_recompute_checkpoint_and_replay_is_taken(layers, shared, start, used):
    machine = Machine(layers=layers)
    machine.complete(prompt(0, 21), 1)
    machine.complete(prompt(0, 90), 1)
    before = methods(machine)
    assert hit(machine.complete(prompt(0, shared) + prompt(1, 9)))[0] == start
    assert tuple(after - earlier for after, earlier in zip(methods(machine), before, strict=True)) == used


def test_admission_counts_what_the_window_layers_must_compute():
    machine = Machine(layers=MIXED, policy="cache_aware", max_num_seqs=1, max_checkpoints=0)
    machine.complete(prompt(0, 60))
    replayed, cold = machine.submit(prompt(0, 60)), machine.submit(prompt(1, 10))
    machine.drain()
    assert list(machine.ended)[1:] == [cold, replayed]


def test_nothing_is_published_until_a_replay_ends(layers):
    machine = Machine(layers=layers, max_num_batched_tokens=5)
    machine.complete(prompt(0, 90))
    before = [len(pool.prefixes.addresses) for pool in machine.state.cache.pools]
    machine.submit(prompt(0, 40) + prompt(1, 9))
    machine.step(), machine.step()
    machine.cancel()
    assert methods(machine) == (0, 1) and [len(pool.prefixes.addresses) for pool in machine.state.cache.pools] == before


def test_a_checkpoint_that_is_only_planned_is_no_hit(layers):
    machine = Machine(layers=layers)
    machine.submit(prompt(0, 41))
    machine.schedule()
    second = machine.submit(prompt(0, 41))
    assert second not in [span.state.id for span in machine.schedule().spans] and methods(machine) == (0, 0)
    machine.drain()
    assert hit(machine.ended[second]) == (40, "device")


def test_a_batch_with_one_prefix_replays_it_once(layers):
    machine = Machine(layers=layers)
    for own in range(1, 6):
        machine.submit(prompt(0, 48) + prompt(own, 40), 1)
    machine.drain()
    assert methods(machine) == (3, 1) and machine.state.counters.computed_tokens == 48 + REPLAY + 5 * 40


def test_checkpoints_are_bounded_and_the_least_recently_used_goes(layers):
    machine = Machine(layers=layers, max_checkpoints=2)
    for name in (0, 1, 0, 2):
        machine.complete(prompt(name, 41), 1)
    assert [hit(machine.complete(prompt(name, 41), 1))[0] for name in (0, 2, 1)] == [40, 40, 40 - REPLAY]


def test_a_checkpoint_comes_back_from_the_host(layers):
    machine = Machine(layers=layers, host_pages=32)
    machine.complete(prompt(0, 41), 1)
    machine.edit_cache("offload")
    machine.step()
    assert hit(machine.complete(prompt(0, 41), 1)) == (40, "host") and machine.paths["window_from_host"] == 2
    machine.edit_cache("clear")
    assert hit(machine.complete(prompt(0, 41), 1)) == (0, None)


def test_a_conversations_checkpoint_outlives_newer_ones(layers):
    machine = Machine(layers=layers, max_checkpoints=2)
    machine.complete(prompt(0, 41), 1, context_key="a")
    for name in (1, 2, 3):
        machine.complete(prompt(name, 21), 1)
    assert hit(machine.complete(prompt(0, 50), 1, context_key="a")) == (40, "conversation")


def test_a_private_conversation_leaves_nothing_once_released(layers):
    machine = Machine(layers=layers, enable_prefix_caching=False)
    assert [hit(machine.complete(prompt(0, n), 9, context_key="a"))[0] for n in (21, 41)] == [0, 20]
    machine.edit_cache("release_conversation", "a")
    assert all(pool.free.size == pool.num_pages for pool in machine.state.cache.pools)
    assert hit(machine.complete(prompt(0, 41), context_key="a")) == (0, None)


@pytest.mark.parametrize(("caching", "used"), [(True, (1, 0)), (False, (0, 1))])
def test_partial_preemption_resumes_from_what_is_left(caching, used):
    machine = Machine(layers=MIXED, num_pages=24, preemption="partial", enable_prefix_caching=caching)
    machine.submit(prompt(0, 47), 4), machine.submit(prompt(1, 45), 30)
    step_until(machine, lambda: machine.state.preempted)
    assert len(machine.state.requests[1].table.pages) == 11
    machine.drain()
    assert methods(machine) == used


def test_a_full_window_pool_preempts_and_everyone_finishes():
    machine = Machine(layers=(None, 16), window_pages=8, preemption="partial")
    for name in range(3):
        machine.submit(prompt(name, 6), 40)
    machine.drain()
    assert machine.state.counters.preemptions and machine.state.counters.completed == 3


def test_a_request_that_overflows_leaves_no_checkpoint(layers):
    machine = Machine(layers=layers)
    assert machine.complete(prompt(0, 21), 30, nan_after=20).outcome.code == "not_finite"
    assert not machine.state.cache.pools[-1].prefixes.addresses and NAN_TOKEN in machine.outputs[0]


def test_a_sliding_context_holds_constant_memory_and_ends_at_max_tokens():
    machine = Machine(**SLIDE, max_num_batched_tokens=8)
    state = machine.complete(prompt(0, 100), 200)
    assert (state.outcome.finish_reason, len(state.tokens), most_held(machine)) == ("length", 300, 6)
    assert len(machine.complete(prompt(1, 30), None).tokens) == 30 + 12


def test_a_sliding_context_is_reused_at_a_checkpoint_and_by_replay():
    machine = Machine(**SLIDE)
    machine.complete(prompt(0, 101), 1)
    assert [hit(machine.complete(prompt(0, n) + prompt(n, 9)))[0] for n in (101, 60)] == [100, 60 - 8]


def test_a_replay_whose_kept_pages_are_gone_computes_them_and_jumps():
    machine = Machine(**SLIDE, max_checkpoints=0)
    machine.complete(prompt(0, 101), 1)
    assert hit(machine.complete(prompt(0, 101), 1))[0] == 100 - 8 - 4 and methods(machine) == (0, 1)
    assert [plan.spans[0][1:3] for plan in machine.plans[-2:]] == [(0, 4), (92, 9)]


def test_a_match_may_end_within_the_kept_pages():
    machine = Machine(**SLIDE | {"keep_tokens": 9})
    assert [hit(machine.complete(prompt(0, 4)))[0] for _ in range(2)] == [0, 0]


def gpt_oss_20b(**fields):
    specs = [AttentionSpec(12, 64, 8, 64), AttentionSpec(12, 64, 8, 64, 128)]
    sizes = {"context": 131072, "token_bytes": 24 * 2 * 8 * 64 * 2, "spare_bytes": 16 * 2**30, "specs": specs}
    return mirjax.EngineConfig(**fields).resolve("gpu", **sizes)


@pytest.mark.parametrize("fields", [{}, {"cache_bytes": 16 * 2**30}])
def test_the_default_split_fills_both_pools_at_about_the_same_load(fields):
    full, window = gpt_oss_20b(**fields).pools
    assert 0.99 < sum(pool.pages * pool.page_bytes for pool in (full, window)) / 2**34 <= 1
    requests = full.pages // (8192 // 64)
    assert 1 <= window.pages / (requests * window.peak(1)) <= 2


def gemma_4b(spare_bytes, **fields):
    specs = [AttentionSpec(5, 8, 4, 256), AttentionSpec(29, 8, 4, 256, 1024)]
    sizes = {"context": 131072, "token_bytes": 34 * 2 * 4 * 256 * 2, "spare_bytes": spare_bytes, "specs": specs}
    return mirjax.EngineConfig(**fields).resolve("gpu", **sizes)


@pytest.mark.parametrize("overflow", ["error", "slide"])
def test_a_whole_context_fits_if_it_can(overflow):
    pools = gemma_4b(3 * 2**30, context_overflow=overflow).pools
    assert all(pool.max_tokens >= 131072 for pool in pools)
    assert sum(pool.pages * pool.page_bytes for pool in pools) <= 3 * 2**30


def test_the_window_pool_follows_num_pages_in_proportion():
    default = gemma_4b(40 * 2**30)
    assert abs(gemma_4b(0, num_pages=default.num_pages).window_pages - default.window_pages) <= 2
    assert default.replace(cache_bytes=2**30).window_pages is None


@pytest.mark.parametrize("page_size", [16, 64, 128])
def test_at_the_shapes_of_gpt_oss_a_decode_holds_about_half_the_bytes(page_size):
    sizes = {"max_model_len": 8300, "max_num_batched_tokens": 2048, "num_pages": 600, "decode_steps": 8}
    machine = Machine(layers=(None, 128) * 12, page_size=page_size, decode_headroom=16, **sizes)
    machine.submit(prompt(0, 8184), 30)
    step_until(machine, lambda: len(machine.state.requests[0].tokens) > 8192)
    assert 12 * page_size * sum(len(pool.ref_counts) for pool in machine.state.cache.pools) <= 0.55 * 24 * 8192


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window_pages": 2}, "a window of 128 tokens needs 3 pages to slide, but its pool has 2; raise window_pages"),
        ({"context_overflow": "slide", "max_model_len": 512, "num_pages": 8}, "needs 10 pages.*raise num_pages"),
        ({"context_overflow": "slide", "max_model_len": 4}, "keep_tokens is 4, which leaves no window"),
        ({"window_pages": 1000, "cache_bytes": 2**30}, "window_pages=1000 takes .* leaves none"),
        ({"context_overflow": "wrap"}, "context_overflow must be"),
    ],
)
def test_a_pool_or_a_context_that_cannot_slide_is_refused(fields, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        gpt_oss_20b(**fields)
