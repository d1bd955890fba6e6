import dataclasses
import itertools
import json
import random

import numpy as np
import pytest

from mirjax.config import POLICIES, EngineConfig
from mirjax.scheduler import Phase, Plan, Policy, Result
from mirjax.scheduler.commands import Schedule
from mirjax.simulation import Block, Step, Synthetic, TraceRequest, Uniform, simulate
from mirjax.types.errors import InvalidArgumentError, OutOfMemoryError

CROWD = Synthetic(count=40, rate=None, prompt_tokens=Uniform(2, 20), output_tokens=Uniform(5, 40), prefix_tokens=6)
TIGHT = {"page_size": 4, "decode_headroom": 0, "admission_reserve": 0}


class OneSecond:
    """A cost model that keeps the steps that it is asked about."""

    def __init__(self):
        self.steps = []

    def seconds(self, step):
        self.steps.append(step)
        return 1.0


def test_a_step_counts_the_work_of_chunks_and_of_every_trip():
    cost = OneSecond()
    simulate([TraceRequest(0, 6, 4)], cost=cost, max_num_batched_tokens=4, max_num_seqs=1)
    assert cost.steps == [
        Step(trips=1, tokens=4, samples=0, attended=1 + 2 + 3 + 4, read_tokens=4),
        Step(trips=1, tokens=2, samples=1, attended=5 + 6, read_tokens=6),
        Step(trips=3, tokens=3, samples=3, attended=7 + 8 + 9, read_tokens=7 + 8 + 9),
    ]


def test_a_measured_step_counts_only_the_trips_before_a_stop():
    config = simulate([TraceRequest(0, 1, 1)]).config
    starts, ones = np.array([9, 19]), np.ones(2, int)
    plan = Plan(dataclasses.replace(Plan().spans, slots=ones, starts=starts, lengths=ones, samples=8 * ones))
    step = Step.of(config, plan, 0.25, [Result((1, 2)), Result((1,))])
    assert step == Step(trips=2, tokens=3, samples=3, attended=10 + 11 + 20, read_tokens=10 + 11 + 20, seconds=0.25)


def test_copies_and_host_moves_are_charged():
    def request(arrival, name, shared):
        return TraceRequest(arrival, 8, 1, [Block(name, shared)])

    copies, moves = OneSecond(), OneSecond()
    simulate([request(0, "a", 8), request(9, "a", 6)], cost=copies, **TIGHT)
    assert [(step.copied_tokens, step.host_tokens) for step in copies.steps] == [(0, 0), (4, 0)]

    trace = [request(0, "a", 4), request(9, "b", 4), request(18, "a", 4)]
    report = simulate(trace, cost=moves, num_pages=2, host_pages=8, **TIGHT)
    assert [(step.copied_tokens, step.host_tokens) for step in moves.steps] == [(0, 0), (0, 8), (0, 8 + 4)]
    assert report.cached_by_source == {"host": 4}


@pytest.fixture(scope="module")
def report():
    """One at a time, at a second a step: the second request waits for the first, and the last finds it idle."""
    trace = [
        TraceRequest(100, 8, 3, [Block("a", 8)]),
        TraceRequest(100.5, 12, 2, [Block("a", 5)]),
        TraceRequest(101, 64, 1),
        TraceRequest(109, 5, 1),
    ]
    return simulate(trace, cost=OneSecond(), max_num_seqs=1, decode_steps=1, max_model_len=64, num_pages=16, **TIGHT)


def test_latencies_follow_the_virtual_clock(report):
    times = [(each.arrival_s, each.queue_s, each.first_token_s, each.total_s) for each in report.requests]
    assert times == [(0, 0, 1, 3), (0.5, 2.5, 3.5, 4.5), (1, None, None, 0), (9, 0, 1, 1)]


def test_the_table_is_labelled_simulated(report):
    assert str(report).splitlines() == [
        "Simulated: llama-3.1-8b on h100 (OneSecond)",
        "",
        "pool           16 pages of 4 tokens (0.0 GiB)",
        "policy         balanced",
        "completed      3",
        "failed         1 (too_long_for_model 1)",
        "prompt tokens  25",
        "cached tokens  5 (device 5)",
        "hit rate       20.00%",
        "output tokens  6",
        "steps          6",
        "preemptions    0",
        "duration       10.00 s (arrivals 9.00 s, busy 6.00 s)",
        "throughput     0.6 output tokens/s, 0.30 requests/s",
        "",
        "latency, ms             mean          p50          p90          p99          max",
        "queue                  833.3          0.0      2,000.0      2,450.0      2,500.0",
        "first token          1,833.3      1,000.0      3,000.0      3,450.0      3,500.0",
        "per token            1,000.0      1,000.0      1,000.0      1,000.0      1,000.0",
        "total                2,833.3      3,000.0      4,200.0      4,470.0      4,500.0",
    ]


def test_the_json_is_labelled_simulated_and_has_a_version(report):
    stored = json.loads(report.to_json())
    assert EngineConfig(**stored.pop("config")) == EngineConfig(**report.config.to_dict())
    assert stored == {
        "format_version": 1,
        "simulated": True,
        "model": "llama-3.1-8b",
        "device": "h100",
        "cost": "OneSecond",
        "pool_bytes": 64 * 128 * 1024,
        "pool_fits": True,
        "completed": 3,
        "failed": 1,
        "errors": {"too_long_for_model": 1},
        "prompt_tokens": 25,
        "cached_tokens": 5,
        "cached_by_source": {"device": 5},
        "hit_rate": 0.2,
        "output_tokens": 6,
        "computed_tokens": (8 + 2) + (12 - 5 + 1) + 5,
        "steps": 6,
        "preemptions": 0,
        "trace_s": 9,
        "duration_s": 10,
        "busy_s": 6,
        "replicas": [
            {
                "requests": 4,
                "computed_tokens": 23,
                "busy_s": 6,
                "prompt_tokens": 25,
                "cached_tokens": 5,
                "hit_rate": 0.2,
            }
        ],
        "imbalance": {"requests": 1, "computed_tokens": 1, "busy_s": 1},
        "prefill": None,
        "handovers": 0,
        "failed_handovers": 0,
        "transferred_bytes": 0,
        "transfer_s": None,
        "requests_per_s": 0.3,
        "output_tokens_per_s": 0.6,
        "queue_s": pytest.approx({"mean": 2.5 / 3, "p50": 0, "p90": 2, "p99": 2.45, "max": 2.5}),
        "first_token_s": pytest.approx({"mean": 5.5 / 3, "p50": 1, "p90": 3, "p99": 3.45, "max": 3.5}),
        "per_token_s": {"mean": 1, "p50": 1, "p90": 1, "p99": 1, "max": 1},
        "total_s": pytest.approx({"mean": 8.5 / 3, "p50": 3, "p90": 4.2, "p99": 4.47, "max": 4.5}),
    }


def test_a_run_in_which_nothing_completes_still_reports():
    report = simulate([TraceRequest(0, 0, 1), TraceRequest(0, 9, 1), TraceRequest(0, 10**9, 1)], num_pages=2, **TIGHT)
    stored = json.loads(report.to_json())
    assert stored["errors"] == {"invalid_prompt": 1, "too_large_for_pool": 1, "too_long_for_model": 1}
    assert (stored["hit_rate"], stored["first_token_s"]) == (0, None)
    assert str(report).splitlines()[-1].split() == ["total", *"-----"]


def test_hits_are_the_longest_prefix_shared_with_any_earlier_prompt(tmp_path):
    draw, prompts, lines = random.Random(0), [], []
    for index in range(40):
        path = "".join(draw.choices("ab", k=draw.randint(1, 4)))
        ids, length = [path[: end + 1] for end in range(len(path))], 512 * len(path) - draw.choice([0, 100, 511])
        prompts.append([ids[position // 512] for position in range(length)])
        lines.append({"timestamp": 9000 * index, "input_length": length, "output_length": 3, "hash_ids": ids})
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def shared(one, other):
        return len(list(itertools.takewhile(bool, map(str.__eq__, one, other))))

    hits = [
        max((shared(prompt[:-1], earlier) for earlier in prompts[:index]), default=0)
        for index, prompt in enumerate(prompts)
    ]

    report = simulate(tmp_path / "trace.jsonl", page_size=96)
    assert [record.cached_tokens for record in report.requests] == hits
    assert report.hit_rate == sum(hits) / sum(map(len, prompts))
    assert simulate(tmp_path / "trace.jsonl", enable_prefix_caching=False).hit_rate == 0


@pytest.mark.parametrize("num_pages", [6, 12, 30])
def test_hits_in_a_small_pool_are_those_of_a_plain_lru_list(num_pages):
    draw, trace, oldest_first, hits = random.Random(0), [], [], []
    for index in range(80):
        path = "".join(draw.choices("abc", k=draw.randint(1, 4)))
        pages = [*(path[: end + 1] for end in range(len(path))), index]
        trace.append(TraceRequest(index, 4 * len(pages), 1, [Block(page, 4) for page in pages]))
        hits.append(4 * len(list(itertools.takewhile(oldest_first.__contains__, pages))))
        oldest_first = ([page for page in oldest_first if page not in pages] + pages[::-1])[-num_pages:]

    report = simulate(trace, num_pages=num_pages, **TIGHT)
    assert [record.cached_tokens for record in report.requests] == hits
    assert 0 < report.hit_rate < simulate(trace, **TIGHT).hit_rate


def test_an_azure_trace_runs_with_no_hits(tmp_path):
    rows = ["TIMESTAMP,ContextTokens,GeneratedTokens", "2024-03-20 10:00:00.25,300,20", "2024-03-20 10:00:02.75,300,9"]
    (tmp_path / "trace.csv").write_text("\r\n".join(rows))
    report = simulate(str(tmp_path / "trace.csv"))
    assert (report.completed, report.prompt_tokens, report.output_tokens) == (2, 600, 29)
    assert (report.trace_s, report.cached_tokens) == (2.5, 0)


def test_the_newer_of_two_requests_that_outgrow_the_pool_is_preempted_and_recomputed():
    report = simulate([TraceRequest(0, 4, 12)] * 2, num_pages=4, decode_steps=1, enable_prefix_caching=False, **TIGHT)
    assert [record.preemptions for record in report.requests] == [0, 1]
    # Each runs 15 positions, and the second loses the two pages that it had filled.
    assert (report.preemptions, report.computed_tokens, report.output_tokens) == (1, 15 + 15 + 8, 24)


@pytest.mark.parametrize("preemption", ["whole", "partial", "off"])
@pytest.mark.parametrize("policy", POLICIES)
def test_preemptions_are_the_times_that_a_running_request_went_back_to_wait(monkeypatch, policy, preemption):
    seen = []

    schedule = Schedule.apply

    def watched(command, config, before):
        after, *_ = transition = schedule(command, config, before)
        seen.extend(each for each in before.states[0].running if after.find(each)[1].phase is Phase.PREEMPTED)
        return transition

    monkeypatch.setattr(Schedule, "apply", watched)
    report = simulate(CROWD, num_pages=30, policy=policy, preemption=preemption, **TIGHT)
    assert [record.preemptions for record in report.requests] == [seen.count(each) for each in range(CROWD.count)]
    assert report.preemptions == len(seen)
    assert bool(seen) == (preemption != "off")
    assert (report.completed, report.output_tokens) == (CROWD.count, sum(each.output_tokens for each in CROWD))


def test_priorities_and_timeouts_reach_the_scheduler():
    trace = [TraceRequest(0, 4, 1, priority=2), TraceRequest(0, 4, 1, priority=3, timeout_s=1.5), TraceRequest(0, 4, 1)]
    report = simulate(trace, cost=OneSecond(), policy="priority", max_num_seqs=1)
    assert [record.first_token_s for record in report.requests] == [2, None, 1]
    assert report.errors == {"timed_out": 1}


def test_a_users_own_policy_runs_and_is_named():
    class ShortestFirst(Policy):
        def rank(self, request):
            return len(request.prompt)

    trace = [TraceRequest(0, length, 1) for length in (9, 3, 6)]
    report = simulate(trace, EngineConfig(policy=ShortestFirst()), cost=OneSecond(), max_num_seqs=1)
    assert [record.first_token_s for record in report.requests] == [3, 1, 2]
    assert json.loads(report.to_json())["config"]["policy"] == "ShortestFirst"


@pytest.mark.parametrize("time_scale, arrivals", [(1, [0, 4]), (0.5, [0, 2]), (0, [0, 0])])
def test_limit_takes_the_earliest_and_time_scale_stretches_them(time_scale, arrivals):
    report = simulate([TraceRequest(time, time, 1) for time in (30, 14, 10)], limit=2, time_scale=time_scale)
    assert [record.arrival_s for record in report.requests] == arrivals
    assert [record.prompt_tokens for record in report.requests] == [10, 14]


def test_limit_ends_an_endless_trace():
    assert simulate((TraceRequest(time, 4, 1) for time in itertools.count()), limit=3).completed == 3


def test_the_default_pool_is_what_the_weights_leave_and_a_larger_one_is_flagged():
    trace = [TraceRequest(0, 4, 1)]
    pages = int((0.9 * 80 * 2**30 - 2 * 8_029_995_008) // (64 * 128 * 1024))
    fitting, larger = simulate(trace), simulate(trace, num_pages=pages + 1)
    assert (fitting.config.num_pages, fitting.pool_fits, larger.pool_fits) == (pages, True, False)
    assert "more than the device has room for" in str(larger)


def test_weights_that_do_not_fit_say_how_many_devices_would_do():
    with pytest.raises(OutOfMemoryError, match="raise num_devices to at least 10,"):
        simulate("synthetic", model="llama-3.1-70b", device="v5e", num_devices=9)
    assert simulate("synthetic", limit=1, model="llama-3.1-70b", device="v5e", num_devices=10).device == "10 x v5e"


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"model": "llama-3.1-8"}, "did you mean 'llama-3.1-8b'"),
        ({"device": "abacus"}, "use one of h100, a100, v5e, v6e"),
        ({"num_devices": 0}, "num_devices must be"),
        ({"limit": 0}, "limit must be"),
        ({"time_scale": -1}, "time_scale must be"),
        ({"page_sise": 8}, "did you mean 'page_size'"),
        ({"config": {"page_size": 8}}, "config must be"),
        ({"cost": 0.5}, "cost must be"),
        ({"cost": type("Backwards", (), {"seconds": lambda self, step: -1})()}, "the cost model gave -1"),
        ({"trace": 7}, "trace must be"),
        ({"trace": []}, "holds no requests"),
        ({"trace": [(0, 4, 1)]}, "item 0 of the trace"),
    ],
)
def test_an_invalid_argument_is_explained(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        simulate(**{"trace": [TraceRequest(0, 4, 1)]} | arguments)
