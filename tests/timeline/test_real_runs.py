"""A real engine's timeline, and the names that JAX's profiler shows."""

import collections
import re

import jax
import pytest

import mirjax
from mirjax.runtime.programs import lower
from mirjax.simulation import TraceRequest
from support.engines import SMALL, engine, greedy, random_prompts

pytestmark = pytest.mark.xdist_group("engine.test_lifecycle")
LENGTHS, OUTPUT = (90, 80, 100, 70, 9, 5), 70


def phases(timeline):
    each = collections.defaultdict(list)
    for stretch in timeline.stretches:
        # On a virtual clock, one that is admitted as it arrives has not waited at all.
        each[stretch.request] += [stretch.phase] * (stretch.phase != "waiting")
    return each


def test_a_real_run_has_the_timeline_of_its_simulation_in_other_seconds(tiny):
    with (llm := engine(tiny, overlap=False)).timeline() as real:
        out = llm.generate([[n, *own] for n, own in enumerate(random_prompts(*LENGTHS))], greedy(OUTPUT))
    trace = [TraceRequest(0, length + 1, OUTPUT) for length in LENGTHS]
    simulated = mirjax.simulate(trace, timeline=True, max_model_len=256, **SMALL).timeline
    assert (real.simulated, simulated.simulated) == (False, True)
    assert phases(real) == phases(simulated) and "preempted" in {each.phase for each in real.stretches}
    assert [step[3:] for step in real.steps] == [step[3:] for step in simulated.steps]
    assert [[use[1:] for use in uses] for uses in real.pages.values()] == [
        [use[1:] for use in uses] for uses in simulated.pages.values()
    ]
    assert {each.request: each.output_tokens for each in real.endings} == {
        n: len(c.token_ids) for n, c in enumerate(out)
    }
    assert all(0 <= each.start_s < each.end_s <= real.duration_s for each in real.stretches)


def test_a_block_cuts_off_what_is_in_flight_and_costs_nothing_after(llm):
    first, second = (llm.submit(prompt, greedy(20)) for prompt in random_prompts(5, 6))
    llm.step()
    with pytest.raises(KeyError), llm.timeline() as timeline:
        llm.step()
        second.cancel()
        llm.step()
        raise KeyError
    first.result()
    assert [(each.request, each.phase, each.start_s) for each in timeline.stretches] == [
        (1, "decode", 0),
        (0, "decode", 0),
    ]
    assert timeline.stretches[1].end_s == timeline.duration_s and len(timeline.steps) == 2
    assert [(each.request, each.finish_reason) for each in timeline.endings] == [(1, "cancelled")]
    assert not llm._core._listeners


def test_a_pair_shows_both_sides_of_a_hand_over(tiny):
    with engine(tiny) as decode, engine(tiny) as prefill:
        decode.pair(prefill)
        with decode.timeline() as ours, prefill.timeline() as theirs:
            decode.generate(random_prompts(20), greedy(6))
    assert [*phases(ours).values(), *phases(theirs).values()] == [["receiving", "decode"], ["prefill", "remote"]]


def test_the_parts_of_a_step_are_named_in_its_program(tiny, without_cpp):
    runner = engine(tiny, scan_layers=False)._core.runner
    text = lower(runner.programs._program_specs[runner._buckets[0]], runner.placement.mesh).as_text(debug_info=True)
    names = re.findall(r'loc\("([^"]*/[^"]*)"', text)
    assert {"embed", "attention", "mlp", "logits", "sample"} <= {part for name in names for part in name.split("/")}
    products = [name for name in names if name.startswith("jit(step)") and name.endswith("dot_general")]
    assert products and all(re.search("/(attention|mlp|logits|sample)/", name) for name in products)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_profile_has_each_step_with_the_work_of_the_host_in_order(tiny, tmp_path, overlap):
    llm = engine(tiny, overlap=overlap)
    llm.generate(random_prompts(5), greedy(6))
    first = llm.stats().steps
    with jax.profiler.trace(tmp_path):
        llm.generate(random_prompts(5, seed=1), greedy(6))
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = [event for plane in profile.planes for line in plane.lines for event in line.events]
    steps, parts = (
        [each for each in events if each.name == "step"],
        ["schedule", "pack", "prepare", "dispatch", "device", "commit"],
    )
    expected = [parts[:4], parts, parts, ["schedule", *parts[4:]]] if overlap else [parts] * 3
    assert [dict(step.stats)["step_num"] for step in steps] == list(range(first, llm.stats().steps + overlap))
    for step, names in zip(steps, expected, strict=True):
        inside = (each for each in events if each.name in parts and step.start_ns <= each.start_ns <= step.end_ns)
        assert [each.name for each in sorted(inside, key=lambda each: each.start_ns)] == names
