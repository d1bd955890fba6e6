"""`mirjax bench --device` and `--tune` at tiny sizes. No test depends on how long anything takes."""

import dataclasses
import json
import math
import re

import jax
import numpy as np
import pytest

from mirjax import EngineConfig
from mirjax.bench import Peaks, Report, Setup, attention, engine, peaks_of, setup, suite, trial
from mirjax.bench.llama import RandomLlama
from mirjax.bench.report import Row
from mirjax.bench.setup import Experts, Heads, Spans
from mirjax.bench.trial import Cost, Outcome
from mirjax.bench.tuner import fastest
from mirjax.cli.main import main
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets
from mirjax.runtime.programs import lower
from mirjax.runtime.step import DeviceState, step_recipe
from mirjax.simulation.presets import ModelSpec
from mirjax_kernels.attention import tuning, xla

HEADS, DECODE = Heads(4, 2, 8), Spans(2, 1, 21)
TINY = dataclasses.replace(
    setup.CPU,
    calls=2,
    model=ModelSpec("tiny", 2, 32, 64, *HEADS, 128, 2048),
    paged=(DECODE,),
    sink_heads=HEADS,
    window=8,
    sink=(Spans(1, 12, 20),),
    cross=(DECODE,),
    packed_heads=Heads(2, 2, 8),
    packed=(Spans(2, 9, 9),),
    delta_heads=HEADS,
    delta=(DECODE,),
    experts=(Experts(3, 4, 2, 32, mxfp4=True),),
    engine=(Spans(1, 16, 16), Spans(1, 1, 17)),
    new_tokens=3,
    tuning=(DECODE, Spans(1, 8, 8)),
)
WIDE = {"tiles": 8, "queries": 1, "keys": 256}
KEY = tuning.Key("cpu", "xla", "decode", *HEADS, 16, "float32")
pytestmark = pytest.mark.usefixtures("on_cpus")


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(setup, "CPU", TINY)
    monkeypatch.setattr(trial, "_SHORTEST_SAMPLE_S", 1e-9)
    return Setup.here(EngineConfig(), 1)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(tmp_path / "tiles.json"))
    yield tuning.path()
    tuning._from_file.cache_clear()
    tuning._IN_FORCE.set_global(None)


@pytest.fixture
def bench(here, capsys):
    return lambda *flags: (main(["bench", "--repeats=1", *flags]), *capsys.readouterr())


def test_a_cpu_checks_every_kernel_and_an_engine_and_claims_no_share(bench, monkeypatch):
    monkeypatch.setattr(suite, "IMPLEMENTATIONS", ("native",))  # It compiles far sooner than xla.
    code, out, _ = bench("--device", "--config.compilation_cache=False")
    kinds = {line.split()[0] for line in out.splitlines() if re.search(r"e[-+]\d\d$", line)}
    ops = "paged_attention sink_attention cross_attention packed_attention gated_delta routed_experts engine"
    assert (code, kinds) == (0, set(ops.split())), out
    assert all(words in out for words in ("jax dense", "engine prefill 1 x 16", "engine decode 1 x 17", "none failed"))
    assert "%" not in out and "aim" not in out


def test_a_wrong_or_broken_kernel_gets_no_time_and_fails_the_run_but_a_peer_does_not(here, bench, monkeypatch):
    def broken():
        raise RuntimeError("no such\ninstruction")

    def zeros():
        return trial.Trial(lambda _, q: (q * 0, None), None, (problem.q,), problem.error, 1)

    problem = attention.Problem(here, HEADS, DECODE)
    job = suite.Job("work", problem.cost, {"zeros": zeros, "broken": broken}, {"peer": broken})
    monkeypatch.setattr(suite, "kernel_jobs", lambda _: [job])
    monkeypatch.setattr(suite, "IMPLEMENTATIONS", ())
    monkeypatch.setattr(suite, "_run_engine", lambda *_: None)
    code, out, _ = bench("--device")
    peer, wrong, failed = (
        line.split()[2:] for line in out.splitlines() if line.startswith("work  ") and "ms" not in line
    )
    assert (peer[:2], wrong[:9]) == (["cannot", "run:"], [*"-------", "1.0e+00", "WRONG:"])
    assert (code, failed) == (1, ["FAILED:", "RuntimeError:", "no", "such", "instruction"]) and "2 FAILED" in out


def test_nothing_starts_when_the_time_is_up(bench, monkeypatch):
    monkeypatch.setattr(suite, "IMPLEMENTATIONS", ("xla",))
    code, out, _ = bench("--device", "--minutes=1e-12")
    assert (code, out.count("out of time")) == (0, 9) and "Ran 0 " in out and "9 more need a larger --minutes" in out


def test_shares_follow_the_work_and_only_a_known_peak(capsys):
    real = Setup(None, EngineConfig(dtype="bfloat16", page_size=64), setup.ACCELERATOR, 1)
    decode, prefill = (attention.Problem(real, real.sizes.heads, each).cost for each in real.sizes.paged[::2])
    assert decode.bytes == 2**29 + 2**19 and prefill.flops == 4 * 4096 * math.comb(2049, 2)
    assert engine.cost(real, Spans(1, 1, 2048), int8=False).bytes == pytest.approx(15.01e9 + 2112 * 2**17, rel=1e-3)
    report = Report(peaks_of("NVIDIA H100 80GB HBM3"))
    report.add(Row("a", "b", Outcome((decode.bytes / 3015e9,)), decode, aim="decode"))
    report.add(
        Row("a", "b", Outcome((prefill.flops / 494.5e12,)), prefill, peer_s=prefill.flops / 989e12, aim="prefill")
    )
    report.add(Row("a", "b", Outcome((1.0,)), Cost(1, 989e12, np.dtype("float32")), aim="prefill"))
    report.add(Row("a", "b", Outcome((1.0,)), decode._replace(bytes=4000e9), aim="decode"))
    met, missed, wide, absurd = capsys.readouterr().out.splitlines()
    assert "90.0%" in met and "meets the aim of 85%" in met and "100.0%" not in wide and "aim" not in wide
    assert "50.0%   0.50x" in missed and "misses the aim of 70%" in missed and "over the peak" in absurd
    assert peaks_of("NVIDIA H100") == peaks_of("cpu") == Peaks(None, None)


@pytest.mark.parametrize(
    ("times", "deadline", "winner"),
    [
        ({1: [(9, 9)], 2: [(5, 5), (5, 5)], 3: [(8, 8)]}, math.inf, 2),
        ({1: [(9.8, 9.8)]}, math.inf, None),
        ({1: [(1, 12)], 2: [(8, 8), (8, 8)]}, math.inf, 2),
        ({1: [(5, 5), (10, 10)]}, math.inf, None),
        ({1: [(1, "wrong")], 2: [(8, 8), (8, 8)]}, math.inf, 2),
        ({1: [(8, 8), (8, 8)], 2: []}, 0, 1),
    ],
    ids=["best", "small gain", "slow somewhere", "luck", "wrong", "out of time"],
)
def test_tiles_must_be_right_and_clearly_faster_twice(times, deadline, winner):
    races = {keys: iter(each) for keys, each in times.items()}

    def time_with(tiles):
        seconds = (10, 10) if tiles is None else next(races[tiles["keys"]])
        return [Outcome((1,), error=math.nan) if each == "wrong" else Outcome((each,)) for each in seconds]

    assert fastest([{"keys": keys} for keys in times], time_with, deadline) == (winner and {"keys": winner})


def test_tuning_reads_only_the_config_and_stores_the_winner_under_the_models_shape(bench, file, monkeypatch):
    def measure(each, *arguments, timed):
        """Decodes really run. The clock favours the tiles that they were traced with."""
        if len(each.inputs[0]) != DECODE.requests:
            checked.append(timed)
            return Outcome((1.0,))
        outcome = trial.measure(each, *arguments, timed=False)
        return outcome._replace(
            seconds=(0.5 if "1,256]" in str(jax.make_jaxpr(each.run)(each.state, *each.inputs)) else 1,)
        )

    checked, other = [], KEY._replace(device="TPU v6 lite")
    monkeypatch.setattr("mirjax.bench.tuner.measure", measure)
    monkeypatch.setattr(xla, "candidates", lambda *_: [xla.Tiling(**WIDE)])
    tuning.store(file, {other: WIDE, KEY._replace(phase="prefill"): WIDE})
    (file.parent / "config.json").write_text(json.dumps(RandomLlama(TINY.model, np.float32).config()))
    code, out, _ = bench("--tune", f"--model={file.parent}", "--config.attention=xla")
    assert code == 0 and tuning.load(file) == tuning.Table().updated({other: WIDE, KEY: WIDE}), out
    assert checked.count(False) == 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_only_a_deterministic_step_ignores_the_table(deterministic):
    placement, asked = Placement.default(), EngineConfig(attention="xla", num_pages=9, deterministic=deterministic)
    config, model = blueprint(Settings(RandomLlama(TINY.model, np.float32).config()), asked, placement)[:2]
    recipe = step_recipe(config, model, placement, DeviceState.shapes(config, model, "cpu"), buckets(config)[0])
    with tuning.using(tuning.Table().updated({KEY: WIDE})):
        assert ("x2x2x256xf32>" in lower(recipe, placement.mesh).as_text()) != deterministic


@pytest.mark.parametrize(
    ("flags", "table", "message"),
    [
        ("--device --model=x", None, "--model does nothing with --device"),
        ("--tune --max_tokens=9", None, "--max_tokens does nothing with --tune"),
        ("--peak_gbps=9", None, "without --device"),
        ("--device --minutes=nan", None, "minutes must be a number above 0"),
        ("--device --config.tensor_parallel_size=2", None, "cannot take tensor_parallel_size=2"),
        ("--tune --config.deterministic", None, "a deterministic engine takes no tuned tiles"),
        ("--tune --device", None, "MIRJAX_TILES is empty"),
        ("--tune --device", "notes", "no usable table"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(bench, request, flags, table, message):
    if table:
        request.getfixturevalue("file").write_text(table)
    code, out, err = bench(*flags.split())
    assert (code, out) == (2, "") and message in err and err.count("\n") == 1
