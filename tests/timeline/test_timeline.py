"""Timelines of simulated runs agree with the report and with the scheduler's own states, in every form."""

import collections
import itertools
import json
import sys

import numpy as np
import pytest
from PIL import Image

import mirjax
from mirjax.cli.main import main
from mirjax.simulation import Synthetic, TraceRequest, Uniform
from mirjax.timeline import PHASES, Recorder

CROWDED = {"page_size": 4, "num_pages": 40, "host_pages": 16, "max_num_batched_tokens": 16, "decode_headroom": 0}
TALKS = Synthetic(
    count=24, rate=300, prompt_tokens=Uniform(4, 24), output_tokens=Uniform(8, 40), turns=2, turn_gap_s=0.01
)
LAYOUTS = {
    "one": {},
    "replicas": {"data_parallel_size": 2, "preemption": "partial"},
    "split": {"data_parallel_size": 2, "prefill": {"data_parallel_size": 1}},
}


def run(trace=TALKS, **fields):
    return mirjax.simulate(trace, **CROWDED | {"timeline": True} | fields)


@pytest.fixture(scope="module")
def reports():
    return {name: run(**fields) for name, fields in LAYOUTS.items()}


def lives(timeline):
    each = collections.defaultdict(list)
    for stretch in timeline.stretches:
        if stretch.lane.engine != "prefill":
            each[stretch.request].append(stretch)
    return each


def test_every_phase_is_met(reports):
    assert {each.phase for report in reports.values() for each in report.timeline.stretches} == set(PHASES)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_request_is_in_one_phase_from_its_arrival_to_its_end(reports, layout):
    report = reports[layout]
    for request, record in enumerate(report.requests):
        own = lives(report.timeline)[request]
        assert all(a.end_s == b.start_s and a.lane == b.lane for a, b in itertools.pairwise(own))
        admitted = next(each for each in own if each.phase not in ("blocked", "waiting"))
        times = np.array([own[0].start_s, admitted.start_s, own[-1].end_s]) - record.arrival_s
        assert times == pytest.approx([0, record.queue_s, record.total_s])
        assert sum(each.phase == "preempted" for each in own) == record.preemptions
        if not record.preemptions:
            decode = next(each for each in own if each.phase == "decode")
            assert decode.start_s - record.arrival_s == pytest.approx(record.first_token_s)
    steps = [step for step in report.timeline.steps if step.engine != "prefill"]
    assert len(steps) == report.steps
    assert sum(step.prefill_tokens + step.decode_tokens for step in steps) == report.computed_tokens


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_has_the_phases_and_pages_of_every_state_at_a_step(layout, monkeypatch):
    """The recorder looks only at the requests that a change may have moved. This looks at all."""
    seen, observe = [], Recorder.observe

    def noting(recorder, command, transition):
        observe(recorder, command, transition)
        if any(plan.spans for plan in transition.plans):
            states = enumerate(transition.replicas.states)
            seen.extend((command.now, (recorder._engine, n), state) for n, state in states)

    monkeypatch.setattr(Recorder, "observe", noting)
    hurried = [TraceRequest(0.02, 30, 9, context_key="0/3", timeout_s=0.01 * n) for n in (1, 2, 90)]
    report = run([*TALKS, *hurried], **LAYOUTS[layout])
    timeline, names = report.timeline, {"prefill": "running", "decode": "running"}
    assert sum(each.finish_reason == "timeout" for each in timeline.endings) >= report.errors["timed_out"] > 0
    for now, lane, state in seen:
        during = (each for each in timeline.stretches if each.lane == lane and each.start_s <= now < each.end_s)
        assert {each.request: names.get(each.phase, each.phase) for each in during} == {
            key: own.phase for key, own in state.requests.items()
        }
        (uses,) = (uses for pool, uses in timeline.pages.items() if pool.lane == lane)
        use, pool = [use for use in uses if use.at_s <= now][-1], state.cache.pools[0]
        assert (40 - use.held - use.cached, use.cached, use.host) == (
            pool.free.size,
            len(pool.evictable),
            len(pool.host_evictable),
        )


def test_it_is_off_unless_asked_for_and_changes_nothing(reports, monkeypatch):
    monkeypatch.delattr(Recorder, "__init__")
    plain = run(timeline=False)
    assert plain.timeline is None
    assert plain == reports["one"] and plain.to_json() == reports["one"].to_json()


@pytest.fixture(scope="module")
def many():
    return run(Synthetic(count=250, rate=50, prompt_tokens=8, output_tokens=4)).timeline


def test_the_trace_has_the_same_with_no_overlap_on_a_track(reports, many, tmp_path):
    for timeline, most_tracks in (reports["split"].timeline, 51), (many, 12):
        timeline.save_trace(tmp_path / "trace.json")
        trace = json.loads((tmp_path / "trace.json").read_text())
        assert (trace["otherData"]["format_version"], trace["otherData"]["simulated"]) == (1, True)
        slices, tracks = [each for each in trace["traceEvents"] if each["ph"] == "X"], collections.defaultdict(list)
        assert sorted(
            (each["args"]["request"], each["ts"], each["name"]) for each in slices if each["name"] != "step"
        ) == sorted((each.request, round(each.start_s * 1e6), each.phase) for each in timeline.stretches)
        for each in slices:
            tracks[each["pid"], each["tid"]].append(each)
        assert len(tracks) <= most_tracks
        assert all(a["ts"] + a["dur"] <= b["ts"] for own in tracks.values() for a, b in itertools.pairwise(own))
        held = [each["args"]["held"] for each in trace["traceEvents"] if each["ph"] == "C"]
        assert held == [use.held for uses in timeline.pages.values() for use in uses]


def bars(figure):
    return {each.get_label(): [path.get_extents() for path in each.get_paths()] for each in figure.axes[0].collections}


def area(panel, label):
    (values, edges, below), *_ = (each.get_data() for each in panel.patches if each.get_label() == label)
    return np.sum((values - below) * np.diff(edges))


def test_the_plot_has_a_bar_for_each_stretch_and_the_area_of_the_pages(reports):
    timeline = reports["replicas"].timeline
    for replica in (None, 1):
        figure, own = timeline.plot(replica=replica), [s for s in timeline.stretches if replica in (None, s.lane[1])]
        for phase, boxes in bars(figure).items():
            assert sorted((box.x0, box.x1) for box in boxes) == sorted(s[3:] for s in own if s.phase == phase)
        assert len({box.y0 for boxes in bars(figure).values() for box in boxes}) == len({s.request for s in own})
        pools = [uses for pool, uses in timeline.pages.items() if replica in (None, pool.lane.replica)]
        page_seconds = sum(a.held * (b.at_s - a.at_s) for uses in pools for a, b in itertools.pairwise(uses))
        assert area(figure.axes[-1], "held") == pytest.approx(page_seconds)


def test_many_requests_share_rows_and_are_counted_until_one_zooms_in(many):
    figure = many.plot()
    assert len({box.y0 for box in bars(figure)["decode"]}) < 12
    decoding = sum(each.end_s - each.start_s for each in many.stretches if each.phase == "decode")
    assert area(figure.axes[2], "decode") == pytest.approx(decoding)
    first = many.plot(axis="steps", between=(0, 10)).axes[0]
    assert [label.get_text() for label in first.get_yticklabels()][:3] == ["0", "1", "2"]


def test_a_title_is_never_read_as_a_formula(reports, monkeypatch):
    monkeypatch.setattr(reports["one"].timeline, "title", r"$\no_such_command{$")
    assert reports["one"].timeline._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"axis": "tokens"}, "axis must be"),
        ({"axis": "steps"}, "steps of one engine"),
        ({"between": (2, 1)}, "a later end"),
        ({"replica": 2}, "no replica 2"),
        ({"path": "run.json"}, "end it in .png"),
    ],
)
def test_a_bad_option_is_named(reports, options, cause):
    with pytest.raises(mirjax.InvalidArgumentError, match=cause):
        reports["split"].timeline.plot(**options)


def test_the_command_writes_both_and_without_matplotlib_says_so_before_it_runs(tmp_path, capsys, monkeypatch):
    plot, trace = tmp_path / "run.png", tmp_path / "run.json"
    assert main(["simulate", "--limit=5", f"--plot={plot}", f"--perfetto={trace}"]) == 0
    assert Image.open(plot).width == 1000 and json.loads(trace.read_text())["traceEvents"]
    capsys.readouterr()
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", None)
    assert main(["simulate", "--limit=5", f"--plot={plot}"]) == 1
    out, error = capsys.readouterr()
    assert not out and "needs matplotlib" in error
    assert main(["simulate", "--limit=5", f"--perfetto={trace}"]) == 0
