import json

import numpy as np
import pytest

from mirjax.simulation import DEVICES, MODELS, Fit, Roofline, Step, TraceRequest, read_steps, simulate, write_steps
from mirjax.types.errors import InvalidArgumentError

LLAMA, H100 = MODELS["llama-3.1-8b"], DEVICES["h100"]
# Llama-3.1-8B by hand. A layer has Q and O, K and V, and three MLP matrices.
LAYERS = 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336)
HEAD = 4096 * 128256
TOKEN_BYTES = 128 * 1024
FLOPS, BANDWIDTH = 0.6 * 989e12, 0.8 * 3350e9

PREFILL = Step(trips=1, tokens=2048, samples=1, attended=2048 * 2049 // 2, read_tokens=2048)
DECODE = Step(trips=1, tokens=32, samples=32, attended=32_000, read_tokens=32_000)
PRICES = {"trips": 4e-3, "tokens": 2e-5, "samples": 5e-5, "attended": 1e-9, "read_tokens": 5e-8}


def measured(count=200, noise=0.0):
    random = np.random.default_rng(0)
    steps = [Step(*random.integers(1, [9, 2048, 256, 10**7, 10**5]).tolist()) for _ in range(count)]
    return [step._replace(seconds=true_seconds(step) * random.lognormal(0, noise)) for step in steps]


def true_seconds(step):
    return 2e-3 + sum(price * getattr(step, name) for name, price in PRICES.items())


@pytest.mark.parametrize(
    "name, billions",
    [
        ("llama-3.1-8b", 8.03),
        ("llama-3.1-70b", 70.55),
        ("llama-3.2-1b", 1.236),
        ("llama-3.2-3b", 3.213),
        ("qwen3-8b", 8.19),
        ("smollm2-135m", 0.1345),
    ],
)
def test_a_preset_has_the_published_number_of_weights(name, billions):
    assert MODELS[name].weights == pytest.approx(billions * 1e9, rel=1e-3)


def test_a_prefill_is_bound_by_arithmetic():
    by_hand = 1e-3 + (2 * 2048 * LAYERS + 2 * HEAD + 4 * PREFILL.attended * 32 * 4096) / FLOPS
    assert Roofline(LLAMA, H100).seconds(PREFILL) == pytest.approx(by_hand)
    assert by_hand == pytest.approx(0.0510, abs=1e-4)


def test_a_decode_is_bound_by_memory():
    by_hand = 1e-3 + (2 * (LAYERS + HEAD) + 32_000 * TOKEN_BYTES) / BANDWIDTH
    assert Roofline(LLAMA, H100).seconds(DECODE) == pytest.approx(by_hand)
    assert by_hand == pytest.approx(0.0082, abs=1e-4)


def test_a_copy_reads_and_writes_and_a_host_move_crosses_the_bus():
    moves = Step(0, 0, 0, 0, 0, copied_tokens=640, host_tokens=64)
    by_hand = 1e-3 + 2 * 640 * TOKEN_BYTES / BANDWIDTH + 64 * TOKEN_BYTES / 50e9
    assert Roofline(LLAMA, H100).seconds(moves) == pytest.approx(by_hand)


@pytest.mark.parametrize(
    "fields, flops, bandwidth",
    [
        ({}, 989e12, 3350e9),
        ({"device": "A100"}, 312e12, 2039e9),
        ({"device": "v5e", "num_devices": 4}, 4 * 197e12, 4 * 819e9),
        ({"device": "v6e"}, 918e12, 1640e9),
        ({"dtype": "float32"}, 989e12 / 2, 3350e9 / 2),
    ],
)
def test_a_lone_request_takes_a_prefill_and_a_decode_on_the_roofline(fields, flops, bandwidth):
    [record] = simulate([TraceRequest(0, 2048, 2)], **fields).requests
    prefill = (2 * 2048 * LAYERS + 2 * HEAD + 4 * PREFILL.attended * 32 * 4096) / (0.6 * flops)
    decode = (2 * (LAYERS + HEAD) + 2049 * TOKEN_BYTES) / (0.8 * bandwidth)
    assert (record.first_token_s, record.per_token_s) == pytest.approx((1e-3 + prefill, 1e-3 + decode))


def test_a_fit_finds_the_prices_that_made_the_times():
    fit = Fit.of(measured())
    assert fit.overhead_s == pytest.approx(2e-3)
    assert fit.prices == pytest.approx(PRICES)
    assert fit.seconds(PREFILL) == pytest.approx(true_seconds(PREFILL))
    assert str(fit) == "fit to 200 steps, median error 0.0%, no price for copied_tokens, host_tokens"


def test_a_fit_withstands_noise_and_steps_that_compiled():
    fit = Fit.of([*measured(noise=0.05), PREFILL._replace(seconds=30), DECODE._replace(seconds=20)])
    assert fit.seconds(PREFILL) == pytest.approx(true_seconds(PREFILL), rel=0.05)
    assert fit.median_error == pytest.approx(0.6745 * 0.05, rel=0.25)  # The median of a half-normal.


def test_more_work_never_takes_less_time():
    fit = Fit.of(Step(1, tokens, 1, 0, 0, seconds=1 / tokens) for tokens in range(1, 20))
    assert fit.seconds(Step(1, 100, 1, 0, 0)) >= fit.seconds(Step(1, 1, 1, 0, 0)) > 0


def test_a_fit_needs_enough_steps_with_work_and_a_time():
    with pytest.raises(InvalidArgumentError, match=r"at least 8 steps .* but got 7"):
        Fit.of([*measured(7), PREFILL, Step(0, 0, 0, 0, 0, seconds=1)])


def test_a_file_of_steps_sets_the_clock(tmp_path):
    write_steps(tmp_path / "steps.jsonl", measured())
    report = simulate([TraceRequest(0, 2048, 1)], cost=tmp_path / "steps.jsonl")
    assert report.duration_s == pytest.approx(true_seconds(PREFILL))
    assert report.cost.startswith("fit to 200 steps")


def test_steps_are_stored_one_a_line_with_a_version(tmp_path):
    path, steps = tmp_path / "steps.jsonl", [Step(1, 2, 3, 4, 5, 6, 7, 0.5), Step(*np.arange(7), np.float32(0.25))]
    write_steps(path, steps)
    assert read_steps(path) == steps
    assert path.read_text().splitlines()[0] == (
        '{"format_version": 1, "trips": 1, "tokens": 2, "samples": 3, "attended": 4, "read_tokens": 5, '
        '"copied_tokens": 6, "host_tokens": 7, "seconds": 0.5}'
    )


def test_a_file_with_no_steps_is_named(tmp_path):
    (tmp_path / "steps.jsonl").write_text("# The run failed.\n")
    with pytest.raises(InvalidArgumentError, match=r"steps\.jsonl holds no steps"):
        read_steps(tmp_path / "steps.jsonl")


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"cannot write .*missing"):
        write_steps(tmp_path / "missing" / "steps.jsonl", [DECODE])


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"format_version": 2}, "format_version is 2"),
        ({"tokens": None}, "tokens is None"),
        ({"seconds": -1}, "seconds is -1"),
        ({"seconds": float("inf")}, "seconds is inf"),
    ],
)
def test_a_bad_step_is_named_by_its_line(tmp_path, change, cause):
    good = {"format_version": 1, **DECODE._asdict()}
    path = tmp_path / "steps.jsonl"
    path.write_text(f"{json.dumps(good)}\n\n{json.dumps(good | change)}\n")
    with pytest.raises(InvalidArgumentError, match=f"line 3: {cause}"):
        read_steps(path)
