"""Replicas, and a split into prefill and decode. Times are worked out by hand, at a second a step or a token."""

import json

import pytest

from mirjax.cli.main import main
from mirjax.config import EngineConfig
from mirjax.simulation import Block, Synthetic, TraceRequest, Uniform, simulate
from mirjax.types.errors import InvalidArgumentError, OutOfMemoryError

PAGE_BYTES = 4 * 128 * 1024
SMALL = {"page_size": 4, "decode_headroom": 0, "admission_reserve": 0, "decode_steps": 1}


class PerStep:
    def seconds(self, step):
        return 1.0


class PerToken:
    def seconds(self, step):
        return step.tokens


def split(trace, prefill=(), **fields):
    """The link carries a page a second, and adds half a second."""
    link = {"transfer_bandwidth": PAGE_BYTES, "transfer_latency_s": 0.5}
    return simulate(trace, prefill=dict(prefill), cost=PerStep(), **SMALL | link | fields)


def times(report):
    return [(record.first_token_s, record.total_s) for record in report.requests]


@pytest.fixture(scope="module")
def two_replicas():
    trace = [TraceRequest(0, 9, 1, [Block("a", 9)]), TraceRequest(0, 2, 3), TraceRequest(20, 9, 1, [Block("a", 8)])]
    return simulate(trace, data_parallel_size=2, cost=PerToken(), num_pages=8, **SMALL)


def test_a_step_takes_as_long_as_its_slowest_replica(two_replicas):
    assert times(two_replicas) == [(9, 9), (9, 11), (1, 1)]
    assert (two_replicas.steps, two_replicas.busy_s, two_replicas.computed_tokens) == (4, 12, 14)


def test_the_report_has_each_replica_and_the_imbalance(two_replicas):
    stored = json.loads(two_replicas.to_json())
    assert stored["replicas"] == [
        {
            "requests": 2,
            "computed_tokens": 10,
            "busy_s": 10,
            "prompt_tokens": 18,
            "cached_tokens": 8,
            "hit_rate": 8 / 18,
        },
        {"requests": 1, "computed_tokens": 4, "busy_s": 4, "prompt_tokens": 2, "cached_tokens": 0, "hit_rate": 0},
    ]
    assert stored["imbalance"] == pytest.approx({"requests": 2 / 1.5, "computed_tokens": 10 / 7, "busy_s": 10 / 7})
    assert str(two_replicas).splitlines()[-8:] == [
        "Replicas: 2 of h100 (PerToken)",
        "pool of each   8 pages of 4 tokens (0.0 GiB)",
        "routing        affinity",
        "steps          4 (busy 12.00 s)",
        "replica             requests     computed      busy, s     hit rate",
        "0                          2           10        10.00       44.44%",
        "1                          1            4         4.00        0.00%",
        "most / mean             1.33         1.43         1.43",
    ]


def test_affinity_doubles_the_hits_of_round_robin_and_keeps_the_load_even():
    workload = Synthetic(
        count=400, rate=400, prefix_tokens=512, prefixes=80, prompt_tokens=Uniform(16, 96), output_tokens=4
    )
    affinity, blind = (simulate(workload, data_parallel_size=8, routing=name) for name in ("affinity", "round_robin"))
    assert affinity.completed == blind.completed == 400
    assert affinity.hit_rate >= 2 * blind.hit_rate > 0
    assert max(affinity.imbalance.requests, affinity.imbalance.computed_tokens) <= 1.25


def test_tensor_parallel_size_is_num_devices():
    trace = [TraceRequest(0, 99, 3)]
    assert simulate(trace, tensor_parallel_size=4) == simulate(trace, num_devices=4) != simulate(trace)
    assert simulate(trace, EngineConfig(tensor_parallel_size=4), num_devices=4).device == "4 x h100"


def test_a_split_prefills_on_one_engine_transfers_and_decodes_on_the_other():
    report = split([TraceRequest(0, 7, 3)])
    assert times(report) == [(1 + 2.5, 1 + 2.5 + 2)]
    assert (report.prefill.computed_tokens, report.computed_tokens, report.output_tokens) == (7, 2, 3)
    assert (report.handovers, report.failed_handovers, report.transferred_bytes) == (1, 0, 2 * PAGE_BYTES)
    assert report.transfer_s.mean == 2.5
    assert "hand-overs     1 (0 failed" in str(report)


def test_transfers_share_the_link():
    report = split([TraceRequest(0, 8, 1), TraceRequest(0, 12, 1)], {"data_parallel_size": 2}, data_parallel_size=2)
    assert times(report) == [(3.5, 3.5), (6.5, 6.5)]
    assert (report.transfer_s.mean, report.transfer_s.max) == (4, 5.5)


def test_a_long_prefill_does_not_hold_up_a_decode():
    trace = [TraceRequest(0, 4, 20), TraceRequest(8, 100, 1)]
    alone = simulate(trace, cost=PerToken(), **SMALL)
    apart = simulate(trace, cost=PerToken(), prefill={}, **SMALL)
    assert (alone.requests[0].per_token_s, apart.requests[0].per_token_s) == pytest.approx((119 / 19, 1))


def test_only_the_pages_that_the_decode_side_lacks_are_sent():
    blocks = ([Block("a", 12)], [Block("a", 10)], [Block("a", 12)])
    report = split([TraceRequest(20 * index, 12, 1, own) for index, own in enumerate(blocks)])
    # The last request lacks a single position, which is computed in place.
    assert (report.handovers, report.transferred_bytes, report.computed_tokens) == (2, (3 + 1) * PAGE_BYTES, 1)
    assert report.prefill.replicas[0].cached_tokens == 10


def test_a_sliding_context_sends_only_its_window():
    report = split([TraceRequest(0, 40, 9)], context_overflow="slide", max_model_len=16, keep_tokens=4)
    assert (report.handovers, report.transferred_bytes, report.output_tokens) == (1, 4 * PAGE_BYTES, 9)


def test_a_prefill_holds_its_pages_until_they_are_pulled():
    assert times(split([TraceRequest(0, 8, 1)] * 2, {"num_pages": 2})) == [(3.5, 3.5), (7, 7)]


def test_a_request_that_the_prefill_side_refuses_is_computed_by_the_decode_side():
    report = split([TraceRequest(0, 12, 2)], {"num_pages": 2})
    assert times(report) == [(1, 2)]
    assert (report.handovers, report.failed_handovers, report.computed_tokens, report.transfer_s) == (0, 1, 13, None)


@pytest.mark.parametrize("decode_s, prefill_s, first_token_s", [(3, 300, 3 + 1), (300, 3, 1 + 3 + 1)])
def test_a_lease_that_ends_on_either_side_makes_the_decode_side_compute(decode_s, prefill_s, first_token_s):
    report = split([TraceRequest(0, 40, 1)], {"peer_timeout_s": prefill_s}, peer_timeout_s=decode_s)
    assert times(report) == [(first_token_s, first_token_s)]
    assert (report.completed, report.handovers, report.failed_handovers) == (1, 0, 1)


def test_a_request_that_the_decode_side_gives_up_is_cancelled_on_the_prefill_side():
    slow = {"max_num_batched_tokens": 4, "peer_timeout_s": 300}
    report = split([TraceRequest(0, 40, 1)], slow, peer_timeout_s=2.5)
    assert (report.prefill.computed_tokens, report.transferred_bytes, report.completed) == (3 * 4, 0, 1)


def test_a_request_that_times_out_in_line_for_the_link_takes_none_of_it():
    report = split([TraceRequest(0, 12, 1), TraceRequest(0, 40, 1, timeout_s=2), TraceRequest(0, 4, 1)])
    assert times(report) == [(4.5, 4.5), (None, 2), (5.5, 5.5)]
    assert (report.errors, report.failed_handovers, report.transferred_bytes) == ({"timed_out": 1}, 1, 4 * PAGE_BYTES)


@pytest.mark.parametrize("preemption", ["whole", "partial"])
@pytest.mark.parametrize("peer_timeout_s", [4, 300])
def test_a_crowded_split_completes_every_request(preemption, peer_timeout_s):
    lengths = {"prompt_tokens": Uniform(2, 12), "output_tokens": Uniform(5, 25), "prefix_tokens": 6}
    workload = Synthetic(count=40, rate=None, turns=2, **lengths)
    fields = {"num_pages": 24, "data_parallel_size": 2, "preemption": preemption, "peer_timeout_s": peer_timeout_s}
    report = split(workload, {"num_pages": 16, "data_parallel_size": 3}, **fields)
    assert (report.completed, report.output_tokens) == (40, sum(each.output_tokens for each in workload))
    assert report.preemptions and report.handovers and bool(report.failed_handovers) == (peer_timeout_s == 4)
    assert sum(each.requests for each in report.prefill.replicas) == report.handovers + report.failed_handovers


def test_the_command_takes_a_layout(capsys):
    flags = ["simulate", "--limit=4", "--num_devices=2", "--config.data_parallel_size=2", "--json"]
    link = ["--transfer_bandwidth=1e18", "--transfer_latency_s=7"]
    assert main([*flags, *link, "--prefill=device=v6e,num_devices=4,data_parallel_size=3"]) == 0
    stored = json.loads(capsys.readouterr().out)
    layouts = [
        (each["device"], len(each["replicas"]), each["config"]["page_size"]) for each in (stored, stored["prefill"])
    ]
    assert layouts == [("2 x h100", 2, 64), ("4 x v6e", 3, 64)]
    assert (stored["handovers"], stored["transfer_s"]["max"]) == (4, pytest.approx(7))

    assert main(["simulate", "--limit=1", "--prefill="]) == 0 and "Prefill: 1 of h100" in capsys.readouterr().out
    assert main(["simulate", "--prefill=2"]) == 2 and "write NAME=VALUE" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"num_devices": 2, "tensor_parallel_size": 4}, "num_devices is 2 and tensor_parallel_size is 4"),
        ({"prefill": {"num_devices": 2, "tensor_parallel_size": 4}}, "in prefill, num_devices is 2 and"),
        ({"prefill": 2}, "prefill must be a dict"),
        ({"prefill": {"num_page": 2}}, "in prefill, unknown config field 'num_page'"),
        ({"prefill": {"page_size": 8}}, "the prefill engine has pages of 8 tokens"),
        ({"prefill": {"dtype": "float32"}}, "give both the same page_size, dtype"),
        ({"prefill": {"context_overflow": "slide"}}, "4 tokens kept"),
        ({"prefill": {"device": "v5e"}}, "in prefill, the weights of"),
        ({"transfer_bandwidth": 0}, "transfer_bandwidth must be"),
        ({"transfer_latency_s": -1}, "transfer_latency_s must be"),
    ],
)
def test_an_invalid_layout_is_explained(arguments, message):
    with pytest.raises((InvalidArgumentError, OutOfMemoryError), match=message):
        simulate([TraceRequest(0, 4, 1)], **arguments)
