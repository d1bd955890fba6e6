"""Sweeps of functions and of the simulator: what runs, what is stored, and what a second call does."""

import dataclasses
import enum
import functools
import json
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

import mirjax
from mirjax.simulation import Synthetic
from mirjax.tools.sweeps.store import Store
from support.processes import child, say

CALLS = []
TRACE = {"count": 12, "turns": 2, "prompt_tokens": 100, "output_tokens": 10}


@pytest.fixture(autouse=True)
def no_pictures(monkeypatch):
    """Each takes far longer than its sweep."""
    monkeypatch.setattr(mirjax.SweepResults, "_picture", lambda self: None)
    CALLS.clear()


def product(a, b=1):
    CALLS.append((a, b))
    return {"product": a * b}


def column(results, name):
    return [row[name] for row in results]


def table_in(folder):
    return [json.loads(line) for line in (Path(folder) / "results.jsonl").read_text().splitlines()]


def test_each_entry_of_the_list_meets_each_point_of_the_grid():
    grid = {"a": range(2), "b": np.array([10, 20])}
    results = mirjax.sweep(lambda a, b, c, d: a + b + c + d, d=1000, grid=grid, runs=[{"c": 100}, {"c": 200}])
    assert column(results, "value") == [1110, 1120, 1111, 1121, 1210, 1220, 1211, 1221]
    assert (results.swept, results.metrics, results.folder) == (["a", "b", "c"], ["value"], None)


def test_a_field_that_overrides_a_config_stops_being_swept():
    config = ConfigDict({"target": product, "grid": {"a": [1, 2], "b": [3, 4]}})
    assert column(mirjax.sweep(config, b=10), "product") == [10, 20]
    assert column(mirjax.sweep(config, **{"grid.b": [5]}), "product") == [5, 10]
    assert column(mirjax.sweep(product, a=9, grid={"a": [1, 2]}), "product") == [1, 2]


@pytest.mark.parametrize("trace", [TRACE, Synthetic(**TRACE)])
def test_simulated_runs_equal_direct_simulations(trace, tmp_path):
    results = mirjax.sweep("simulator", tmp_path, trace=trace, grid={"trace.rate": [1, 50], "page_size": [16, 64]})
    assert results.swept == ["trace.rate", "page_size"]
    for row, record in zip(results, results.records, strict=True):
        report = mirjax.simulate(Synthetic(**TRACE, rate=row["trace.rate"]), page_size=row["page_size"])
        assert row["hit_rate"] == report.hit_rate > 0
        assert row["first_token_s.p99"] == report.first_token_s.p99
        assert record["resolved"]["num_pages"] == report.config.num_pages
        assert record["resolved"]["trace"]["turn_gap_s"] == 10
        assert (record["seed"], record["versions"]["numpy"], record["device"]["kind"]) == (0, np.__version__, "cpu")
    assert table_in(tmp_path) == results.rows == mirjax.read_sweep(tmp_path).rows


def test_the_seed_draws_the_workload():
    results = mirjax.sweep("simulator", trace={"count": 4}, grid={"seed": [1, 2]})
    wanted = [sum(request.prompt_tokens for request in Synthetic(count=4, seed=seed)) for seed in (1, 2)]
    assert column(results, "prompt_tokens") == wanted


def test_a_grid_that_is_extended_or_reordered_reuses_its_runs(tmp_path):
    mirjax.sweep(product, tmp_path, grid={"a": [2, 3]})
    results = mirjax.sweep(product, tmp_path, grid={"b": [5, 1], "a": [3, 2, 3]})
    assert CALLS == [(2, 1), (3, 1), (3, 5), (2, 5)]
    assert column(results, "product") == column(table_in(tmp_path), "product") == [15, 10, 3, 2]


def scaled(factor):
    return lambda a: a * factor


def test_a_changed_field_or_function_is_run_again(tmp_path):
    targets = [scaled(2), scaled(3), lambda a: a + 4, lambda a: a + 5]
    targets += [functools.partial(lambda a, b: a * b, b=b) for b in (7, 8)]
    assert [mirjax.sweep(each, tmp_path, a=1)[0]["value"] for each in targets] == [2, 3, 5, 6, 7, 8]
    assert mirjax.sweep(scaled(2), tmp_path, a=2)[0]["value"] == 4
    mirjax.sweep(scaled(2), tmp_path, a=1)
    assert len(list((tmp_path / "runs").iterdir())) == 7


def test_a_constant_that_the_function_reads_counts_and_its_comments_do_not(tmp_path):
    for factor, comment in ((2, ""), (3, ""), (3, "# Scales.\n")):
        cell = {}
        exec(f"{comment}FACTOR = {factor}\ndef scale(a): return a * FACTOR", cell)
        assert mirjax.sweep(cell["scale"], tmp_path, a=1)[0]["value"] == factor
    assert len(list((tmp_path / "runs").iterdir())) == 2


@dataclasses.dataclass
class Rates:
    lr: float
    lock: object = dataclasses.field(default_factory=threading.Lock)


def as_argument(setting):
    return functools.partial(lambda given: 0, given=setting), {}


def as_default(setting):
    return lambda given=setting: 0, {}


def as_class_attribute(setting):
    return lambda policy: 0, {"policy": type("Weighted", (mirjax.Policy,), {"W": setting})()}


def runs_stored_after(sweeps, folder):
    for target, fields in sweeps:
        assert not mirjax.sweep(target, folder, **fields).failed
    return len(list((folder / "runs").iterdir()))


@pytest.mark.parametrize("held", [as_argument, as_default, as_class_attribute])
def test_a_changed_setting_that_comes_with_code_is_run_again(held, tmp_path):
    def settings(n):
        mode = enum.Enum("Mode", ["A", "B"])(n)
        return [Rates(n), mirjax.SamplingParams(temperature=n / 4), mode, {n}, {0: n}, [Rates(n)], scaled(n)]

    assert runs_stored_after(map(held, [*settings(1), *settings(2), *settings(1)]), tmp_path) == 14


@pytest.mark.parametrize("kind", [property, functools.cached_property])
def test_a_changed_property_is_run_again(kind, tmp_path):
    assert runs_stored_after((as_class_attribute(kind(scaled(n))) for n in (1, 2, 1)), tmp_path) == 2


def test_a_setting_may_hold_itself_or_a_log(tmp_path):
    log, lock, loop = [], threading.Lock(), []
    loop += [loop, lambda: (log.append(1), lock)]
    for _ in range(2):
        assert runs_stored_after([as_argument(loop)], tmp_path) == 1
        log.append("more")


def test_configs_that_become_one_run_give_a_warning(caplog):
    assert len(mirjax.sweep(lambda a: 0, a=1, grid={"seed": [0, 1]})) == 2 and not caplog.text
    assert len(mirjax.sweep(lambda a: 0, runs=[{"a": 1}] * 3)) == 1 and "sweep seed" in caplog.text


def test_values_that_print_alike_are_different_runs():
    class Ranked(mirjax.Policy):
        def __init__(self, sign):
            self.sign = sign

        def rank(self, request):
            return super().rank(request) + self.sign * len(request.prompt)

    first = Ranked(1)

    class Ranked(mirjax.Policy):
        def __init__(self, sign):
            self.sign = sign

    long, other = np.zeros(5000), np.where(np.arange(5000) == 2500, 1.0, 0.0)
    values = [1, True, "1", "inf", float("inf"), {1: 2}, {"1": 2}, long, other, scaled([1]), scaled([2])]
    values += [first, Ranked(1), Ranked(-1), jax.random.key(0), jax.random.key(1), np.array(["a"])]
    assert len(mirjax.sweep(lambda a: 0, grid={"a": [*values, scaled([2]), Ranked(-1), long.copy()]})) == len(values)


def test_a_trace_file_that_changed_is_run_again(tmp_path):
    trace = tmp_path / "trace.jsonl"
    for length in (10, 20):
        trace.write_text(json.dumps({"timestamp": 0, "input_length": length, "output_length": 2, "hash_ids": [0]}))
        assert mirjax.sweep("simulator", tmp_path, trace=trace)[0]["prompt_tokens"] == length


def test_no_run_sees_what_another_did_to_a_value():
    def grow(items, a):
        items.append(a)
        return len(items)

    assert column(mirjax.sweep(grow, items=[], grid={"a": [1, 2]}), "value") == [1, 1]


def test_a_failed_run_is_recorded_and_is_retried_only_on_request(tmp_path):
    (broken := tmp_path / "broken").touch()

    def fragile(a):
        if a == 2 and (tmp_path / "broken").exists():
            raise RuntimeError("no luck")
        return product(a)

    run = functools.partial(mirjax.sweep, fragile, tmp_path, grid={"a": [1, 2, 3]})
    results = run()
    assert column(results, "product") == [1, None, 3]
    assert column(results.failed, "error") == ["RuntimeError: no luck"]
    assert "in fragile" in results.records[1]["traceback"]
    broken.unlink()
    assert column(run(), "status") == ["done", "failed", "done"]
    assert column(run(retry_failed=True), "product") == [1, 2, 3]
    assert CALLS == [(1, 1), (3, 1), (2, 1)]


def test_a_workload_that_cannot_run_fails_with_its_cause():
    results = mirjax.sweep("simulator", trace=TRACE, page_size=16, grid={"num_pages": [0, 1, 100]})
    assert column(results, "status") == ["failed", "failed", "done"]
    assert "num_pages must be" in results[0]["error"] and "every request failed" in results[1]["error"]


def test_ctrl_c_is_no_failure(tmp_path):
    (tmp_path / "pressed").touch()

    def stopped(a):
        if a == 2 and (pressed := tmp_path / "pressed").exists():
            pressed.unlink()
            raise KeyboardInterrupt
        return product(a)

    with pytest.raises(KeyboardInterrupt):
        mirjax.sweep(stopped, tmp_path, grid={"a": [1, 2, 3]})
    assert column(table_in(tmp_path), "status") == ["done", "pending", "pending"]
    assert column(mirjax.sweep(stopped, tmp_path, grid={"a": [1, 2, 3]}), "product") == [1, 2, 3]
    assert len(CALLS) == 3


def test_a_run_that_exits_has_failed():
    results = mirjax.sweep(lambda a: a or sys.exit(3), grid={"a": [0, 1]})
    assert column(results, "error") == ["SystemExit: 3", None]


def test_runs_that_end_the_process_hold_up_no_other(tmp_path):
    class Crash(BaseException):
        """Nothing catches it."""

    mended = tmp_path / "mended"

    def fatal(a):
        CALLS.append(a)
        if a == 1 or (a == 2 and not mended.exists()):
            raise Crash
        return a

    for attempt in range(4):
        if attempt == 3:
            mended.touch()
        with pytest.raises(Crash):
            mirjax.sweep(fatal, tmp_path, grid={"a": [1, 2, 3]})
    assert CALLS == [1, 2, 3, 1, 2, 1]
    assert column(mirjax.read_sweep(tmp_path), "value") == [None, 2, 3]
    assert table_in(tmp_path)[2]["status"] == "done"


def simulated(page_size, policy, seed):
    CALLS.append((page_size, seed))
    report = mirjax.simulate(Synthetic(**TRACE, seed=seed), page_size=page_size, policy=policy)
    return {"hit_rate": report.hit_rate, "total_s": report.total_s.p50}


class Shortest(mirjax.Policy):
    def rank(self, request):
        # A set's order differs between processes, and a run's name must not.
        return 0 if request.context_key in {"0/0", "0/1", "1/0", "1/1"} else len(request.prompt)


def six_runs(folder):
    return mirjax.sweep(simulated, folder, policy=Shortest(), grid={"page_size": [8, 16, 32], "seed": [0, 1]})


def hang_in_the_third_run(folder):
    simulate = mirjax.simulate

    def held(*arguments, **options):
        if len(CALLS) == 3:
            say("in the third run")
            input()
        return simulate(*arguments, **options)

    mirjax.simulate = held
    six_runs(folder)


def test_a_killed_sweep_resumes_to_the_results_of_an_unbroken_one(tmp_path):
    with child(hang_in_the_third_run, str(tmp_path / "killed")) as running:
        running.hear()
    assert running.process.returncode == -9
    assert column(mirjax.read_sweep(tmp_path / "killed"), "status") == ["done"] * 2 + ["pending"] * 4
    six_runs(tmp_path / "killed")
    assert CALLS == [(16, 1), (32, 0), (32, 1), (16, 0)]
    six_runs(tmp_path / "whole")
    killed, whole = ([row | {"wall_s": 0} for row in table_in(tmp_path / name)] for name in ("killed", "whole"))
    assert killed == whole and column(whole, "status") == ["done"] * 6


def test_a_write_that_is_cut_off_changes_nothing(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    store = Store(tmp_path)
    store.write("record", b"old")
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        store.write("record", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_damaged_record_is_run_again(tmp_path, caplog):
    first = mirjax.sweep(product, tmp_path, grid={"a": [1, 2]})[0]["run_id"]
    (tmp_path / "runs" / f"{first}.json").write_text('{"format_version": 1, "id')
    assert column(mirjax.sweep(product, tmp_path, grid={"a": [1, 2]}), "product") == [1, 2]
    assert CALLS == [(1, 1), (2, 1), (1, 1)] and "damaged" in caplog.text


@pytest.mark.parametrize("shards", [3, 9])
def test_shards_at_once_cover_every_run_once(shards, tmp_path):
    def shard(index):
        return mirjax.sweep(product, tmp_path, shard=f"{index}/{shards}", grid={"a": range(7)})

    with ThreadPoolExecutor(shards) as pool:
        list(pool.map(shard, range(shards)))
    assert sorted(CALLS) == [(a, 1) for a in range(7)]
    assert column(table_in(tmp_path), "product") == list(range(7))


def test_a_slow_shard_leaves_no_stale_table(tmp_path, monkeypatch):
    run = functools.partial(mirjax.sweep, product, tmp_path, grid={"a": [1, 2]})
    write = mirjax.SweepResults.write

    def overtaken(results, store):
        monkeypatch.setattr(mirjax.SweepResults, "write", write)
        run(shard=(1, 2))
        write(results, store)

    monkeypatch.setattr(mirjax.SweepResults, "write", overtaken)
    run(shard=(0, 2))
    assert column(table_in(tmp_path), "product") == [1, 2]


def test_a_folder_of_the_first_format_opens_and_resumes(tmp_path):
    """The fixture is never to be rewritten. A new format adds another."""
    folder = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "old")
    results = mirjax.read_sweep(folder)
    assert column(results, "status") == ["done", "failed", "pending"]
    assert (results[0]["page_size"], results[0]["completed"], results[0]["prompt_tokens"]) == (16, 2, 20)
    assert "page_size must be" in results[1]["error"]
    trace = {"count": 2, "prompt_tokens": 10, "output_tokens": 2}
    resumed = mirjax.sweep("simulator", folder, trace=trace, grid={"page_size": [16, 0, 32]})
    assert resumed.records[:2] == results.records[:2] and resumed[2]["status"] == "done"


def test_a_folder_of_a_later_format_is_left_alone(tmp_path):
    (tmp_path / "sweep.json").write_text('{"format_version": 3}')
    with pytest.raises(mirjax.InvalidArgumentError, match="upgrade"):
        mirjax.sweep(product, tmp_path, a=1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ['{"format_version": 3}']


@pytest.mark.parametrize(
    ("config", "fields", "message"),
    [
        ("simulate", {}, "did you mean 'simulator'"),
        ("simulator", {"grid": {"pagesize": [1]}}, "did you mean 'page_size'"),
        ("simulator", {"grid": {"policy": "latency"}}, "must be a list"),
        ("simulator", {"grid": {"policy": []}}, "at least one value"),
        ("simulator", {"runs": {"policy": "latency"}}, "a list of dicts"),
        ("simulator", {"runs": [{"seed": 1}], "grid": {"seed": [2]}}, "in only one"),
        ("simulator", {"trace": Synthetic(), "trace.rat": 1}, "did you mean 'rate'"),
        ("simulator", {"trace": {"rat": 1}}, "did you mean 'rate'"),
        ("simulator", {"trace": iter(Synthetic(count=1))}, "cannot be stored"),
        ("simulator", {"plot_x": "seeds"}, "did you mean 'seed'"),
        ("simulator", {"shard": "2/2"}, "from 0 to N-1"),
        ("engine", {"prompts": ["a"]}, "needs model"),
        ("engine", {"model": "m"}, "either prompts or trace"),
        (product, {"b": 1}, "needs a"),
        (product, {"a": 1, "c": 1}, "unknown config field 'c'"),
    ],
)
def test_a_mistake_in_the_sweep_is_found_before_any_run(config, fields, message, tmp_path):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        mirjax.sweep(config, tmp_path, **fields)
    assert not list(tmp_path.iterdir())
