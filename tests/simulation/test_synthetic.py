import numpy as np
import pytest

from mirjax.simulation import Block, LogNormal, Synthetic, TraceRequest, Uniform, simulate
from mirjax.types.errors import InvalidArgumentError


def lengths(workload):
    return [(each.prompt_tokens - workload.prefix_tokens, each.output_tokens) for each in workload]


def test_a_seed_gives_one_workload_and_another_seed_another():
    workload = Synthetic(count=50, turns=3, prefix_tokens=8, prefixes=4, seed=1)
    assert list(workload) == list(workload) == list(Synthetic(**vars(workload)))
    assert lengths(workload) != lengths(Synthetic(**vars(workload) | {"seed": 2}))


def test_the_rate_and_the_prefixes_leave_the_lengths_as_they_were():
    assert lengths(Synthetic(count=50)) == lengths(Synthetic(count=50, rate=None, prefix_tokens=30, prefixes=3))


def test_arrivals_are_a_poisson_process_of_the_given_rate():
    gaps = np.diff([each.arrival_s for each in Synthetic(count=2000, rate=4)])
    assert gaps.min() >= 0
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.25, 0.25), rel=0.1)


def test_lengths_follow_their_distributions():
    workload = Synthetic(count=2000, prompt_tokens=LogNormal(200, sigma=0.5, most=600), output_tokens=Uniform(3, 5))
    prompts, outputs = np.transpose(lengths(workload))
    assert np.percentile(prompts, [50, 84.13]) == pytest.approx([200, 200 * np.exp(0.5)], rel=0.06)
    assert prompts.max() == 600
    assert set(outputs) == {3, 4, 5}


def test_each_shared_prefix_is_computed_once():
    workload = Synthetic(count=30, rate=None, prompt_tokens=5, output_tokens=2, prefix_tokens=32, prefixes=3)
    assert simulate(workload, page_size=8).cached_tokens == (30 - 3) * 32


def test_a_turn_reuses_the_earlier_prompts_and_outputs():
    report = simulate(Synthetic(count=3, turns=3, prompt_tokens=10, output_tokens=5), page_size=4)
    # A turn's last token is sampled but never run, so the cache lacks it.
    assert [(each.prompt_tokens, each.cached_tokens) for each in report.requests] == [(10, 0), (25, 14), (40, 29)]
    assert report.cached_by_source == {"conversation": 43}


def test_the_name_synthetic_takes_its_count_from_the_limit_and_its_seed_from_the_config():
    assert simulate("synthetic", limit=5).requests == simulate(Synthetic(count=5)).requests
    assert simulate("synthetic", limit=5, seed=3).requests == simulate(Synthetic(count=5, seed=3)).requests
    # Nearly every prompt is refused at this length, which keeps a long workload quick.
    assert len(simulate("synthetic", limit=1001, max_model_len=2).requests) == 1001


@pytest.mark.parametrize(
    "build, field",
    [
        (lambda: Synthetic(count=0), "count"),
        (lambda: Synthetic(rate=0), "rate"),
        (lambda: Synthetic(output_tokens="long"), "output_tokens"),
        (lambda: Uniform(5, 4), "most"),
        (lambda: LogNormal(10, sigma=-1), "sigma"),
        (lambda: TraceRequest(float("nan"), 4, 1), "arrival_s"),
        (lambda: TraceRequest(0, 4, 0), "output_tokens"),
        (lambda: TraceRequest(0, 4, 1, [Block("a", 5)]), "prompt_tokens"),
    ],
)
def test_an_invalid_workload_names_the_field(build, field):
    with pytest.raises(InvalidArgumentError, match=f"^{field} must be"):
        build()
