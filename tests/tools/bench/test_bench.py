"""`mirjax bench --device` and `--tune` at tiny sizes. No test depends on how long anything takes."""

import dataclasses
import importlib.util
import json
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from mirjax import EngineConfig
from mirjax.cli.main import main
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets
from mirjax.runtime.programs import lower
from mirjax.runtime.step import DeviceState, step_program
from mirjax.tools.bench import (
    KINDS,
    Options,
    Peaks,
    Report,
    Setup,
    attention,
    engine,
    kernels,
    models,
    peaks_of,
    processes,
    setup,
    suite,
    transformers_peer,
    trial,
    worker,
)
from mirjax.tools.bench.models import ModelCase
from mirjax.tools.bench.report import Row
from mirjax.tools.bench.setup import ENGINES, KERNELS, Experts, Heads, Spans
from mirjax.tools.bench.trial import Backends, Cost, Outcome
from mirjax.tools.bench.tuner import fastest
from mirjax.tools.bench.weights import RandomWeights
from mirjax.tools.planning.targets import AbsentPlacement
from mirjax_kernels.attention import tuning, xla
from mirjax_kernels.quantized.weight import INT8, MXFP4

HEADS, DECODE = Heads(4, 2, 8), Spans(2, 1, 21)
LAYERS = 2, 32, 32, HEADS, 128
LLAMA = models.llama(*LAYERS)
MODELS = {
    "start": LLAMA,
    "dense": LLAMA,
    "experts": models.qwen3_moe(*LAYERS, experts=4, chosen=2),
    "hybrid": models.qwen3_5(*LAYERS, delta_heads=HEADS, period=2),
    "mxfp4": models.gpt_oss(*LAYERS, experts=4, chosen=2, window=8),
}
TINY = dataclasses.replace(
    setup.CPU,
    calls=2,
    heads=HEADS,
    paged=(DECODE,),
    skewed=(DECODE, Spans(1, 1, 70)),
    sink_heads=HEADS,
    window=8,
    sink=(Spans(1, 12, 20),),
    cross=(DECODE,),
    packed_heads=Heads(2, 2, 8),
    packed=(Spans(2, 9, 9),),
    delta_heads=HEADS,
    delta=(DECODE,),
    experts=(Experts(3, 4, 2, 32, 64, MXFP4), Experts(3, 4, 2, 32, 16, INT8)),
    grouped=(Experts(3, 4, 2, 32, 16),),
    models={kind: ModelCase("tiny", fields, 2, 1, 1) for kind, fields in MODELS.items()},
    checked=Spans(1, 20, 20),
    engine=(Spans(1, 1, 17), Spans(1, 17, 17)),
    passes=3,
    tuning=(DECODE, Spans(1, 8, 8)),
)
WIDE = {"tiles": 8, "queries": 1, "keys": 256}
KEY = tuning.Key("cpu", "xla", "decode", *HEADS, 16, "float32")
# No limit of time is ever near.
DEVICE = "--device", "--minutes=100", "--config.compilation_cache=False"
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpus")]


@pytest.fixture
def here(monkeypatch, tmp_path):
    """Workers run in this process, at tiny sizes. All that they are given and say is still pickled."""

    def run_worker(work, listener, log):
        stdout = sys.stdout

        def send(message):
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stdout", stdout)
                listener.receive(pickle.loads(pickle.dumps(message)))

        pickle.loads(pickle.dumps(work))(send)

    monkeypatch.setattr(processes, "run_worker", run_worker)
    monkeypatch.setattr(setup, "CPU", TINY)
    monkeypatch.setattr(trial, "_SHORTEST_SAMPLE_S", 1e-9)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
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


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.delenv("TORCH_PYTHON", raising=False)
    absent = types.SimpleNamespace(util=types.SimpleNamespace(find_spec=lambda _: None))
    monkeypatch.setattr(transformers_peer, "importlib", absent)


def rows_of(out):
    """The rest of each row, by its work and who did it."""
    lines = (line for line in out.splitlines() if line[41:42] == " " and "  " in line)
    return {(line[:42].strip(), line[42:59].strip()): line[59:].split() for line in lines}


def fake_jobs(monkeypatch, here, trials, peers=None):
    problem = attention.Problem(here, HEADS, DECODE)
    backends = Backends("op", tuple(trials))
    job = kernels.Job("gated_delta", "x", problem.cost, backends, lambda name: trials[name](), peers or {})
    monkeypatch.setattr(kernels, "kernel_jobs", lambda *_: [job])


def broken():
    raise RuntimeError("no such\ninstruction")


def test_a_cpu_checks_every_kernel_on_each_back_end_and_claims_no_share(bench, tmp_path):
    code, out, _ = bench(*DEVICE, f"--only={','.join(KERNELS)}")
    checked = {key for key, cells in rows_of(out).items() if re.fullmatch(r".*e[-+]\d\d", cells[-1])}
    assert (code, {work.split()[0] for work, _ in checked}) == (0, set(KERNELS)), out
    for work in ("paged_attention decode 2 x 21 + 70", "routed_experts 3 x 2 of 4, int8", "grouped_matmul 3 x 2 of 4"):
        assert {(work, "native"), (work, "xla")} <= checked
    assert ("paged_attention decode 2 x 21", "jax dense") in checked
    assert re.search("No pallas_gpu for .*gated_delta", out) and "none failed" in out
    assert "%" not in out and "aim" not in out and "--only" not in out and not list(tmp_path.iterdir())


@pytest.mark.parametrize("kinds", [("experts",), pytest.param(ENGINES, marks=pytest.mark.redundant)], ids=",".join)
def test_the_start_comes_first_and_transformers_agrees_with_the_engines(bench, kinds):
    if not (os.environ.get("TORCH_PYTHON") or importlib.util.find_spec("torch")):
        pytest.skip("it needs torch")
    code, out, _ = bench(*DEVICE, f"--only={','.join(kinds)},start")
    rows = rows_of(out)
    assert code == 0 and list(rows)[1] == ("start, 2 layers", "mirjax"), out
    assert re.search(r"built in [\d.]+ s, first token [\d.]+ s later; a pool of [\d,]+ tokens for 64 .* GiB", out)
    assert "attention=native, moe_backend=native" in out and "no cache" not in out
    for kind in kinds:
        assert float(rows[f"{kind}, 2 layers, log-probabilities", "transformers"][-1]) < 1e-4
        for work in (f"{kind}, 2 layers, decode 1 x 17", f"{kind}, 2 layers, prefill 1 x 17"):
            assert float(rows[work, "mirjax"][0]) > 0 and rows[work, "transformers"][-2:] == ["as", "fast"]


@pytest.mark.parametrize(
    ("kind", "judge"),
    [
        ("dense", "NumPy"),
        ("experts", "load_model"),
        pytest.param("hybrid", "load_model", marks=pytest.mark.redundant),
        pytest.param("mxfp4", "load_model", marks=pytest.mark.redundant),
    ],
)
def test_without_torch_a_pass_with_no_cache_is_the_judge(bench, no_torch, kind, judge):
    code, out, _ = bench(*DEVICE, f"--only={kind}")
    assert code == 0 and out.count("torch") == 1 and "No transformers" in out, out
    assert ("recurrent_backend=xla" in out) == (kind == "hybrid")
    assert float(rows_of(out)[f"{kind}, 2 layers, log-probabilities", judge][-1]) < 1e-4


def test_an_engine_with_one_wrong_weight_fails_the_run(bench, no_torch, monkeypatch):
    def with_a_fault(folder, config, weights):
        name = "model.layers.1.self_attn.k_proj.weight"
        return right(folder, config, weights=weights | {name: 0 * weights[name]})

    right = engine.LLM
    monkeypatch.setattr(engine, "LLM", with_a_fault)
    code, out, _ = bench(*DEVICE, "--only=dense")
    assert code == 1 and "WRONG:" in rows_of(out)["dense, 2 layers, log-probabilities", "NumPy"]


@pytest.mark.parametrize(
    ("script", "share", "words"),
    [
        ("raise SystemExit('no luck')", 1, "transformers failed: no luck"),
        ("import time; time.sleep(1e4)", 0, "stopped"),
    ],
    ids=["fails", "hangs"],
)
def test_a_peer_that_fails_or_hangs_leaves_our_rows_to_another_judge(
    bench, monkeypatch, tmp_path, script, share, words
):
    (tmp_path / "peer.py").write_text(script)
    monkeypatch.setenv("TORCH_PYTHON", sys.executable)
    monkeypatch.setattr(transformers_peer, "_SCRIPT", tmp_path / "peer.py")
    monkeypatch.setattr(suite, "_PEER_SHARE", share)
    code, out, _ = bench(*DEVICE, "--only=dense")
    assert code == 0 and words in out and ("dense, 2 layers, log-probabilities", "NumPy") in rows_of(out), out


def test_a_wrong_or_broken_kernel_gets_no_time_and_fails_the_run_but_a_peer_does_not(here, bench, monkeypatch):
    def zeros():
        problem = attention.Problem(here, HEADS, DECODE)
        return trial.Trial(lambda _, q: (q * 0, None), None, (problem.q,), problem.error, 1)

    fake_jobs(monkeypatch, here, {"zeros": zeros, "broken": broken}, {"peer": broken})
    code, out, _ = bench(*DEVICE, "--only=gated_delta")
    peer, wrong, failed = (rows_of(out)["gated_delta x", name] for name in ("peer", "zeros", "broken"))
    assert (peer[:2], wrong[:9]) == (["cannot", "run:"], [*"-------", "1.0e+00", "WRONG:"])
    assert (code, failed) == (1, ["FAILED:", "RuntimeError:", "no", "such", "instruction"]) and "2 FAILED" in out
    assert "in broken" in Path(out.split()[-1]).read_text()


def test_a_kernel_that_kills_the_device_ends_the_run_with_one_failure(here, bench, monkeypatch):
    def fatal():
        monkeypatch.setattr(jax, "device_put", lambda *_, **__: broken())
        raise RuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    fake_jobs(monkeypatch, here, {"fatal": fatal, "later": broken})
    code, out, _ = bench(*DEVICE, "--only=gated_delta")
    assert code == 1 and "FAILED: RuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS" in out and "later" not in out
    assert "since gated_delta x by fatal left the device dead.\nFor the rest, run again with --only=gated_delta." in out


@pytest.mark.parametrize(("error", "words"), [(processes.ChildError("signal 11"), "crashed"), (TimeoutError(), "hung")])
def test_a_worker_that_crashes_or_hangs_ends_the_run_and_keeps_its_rows(bench, monkeypatch, error, words):
    def run_worker(work, listener, log):
        for message in (Row("start", "mirjax", remark="fine"), worker.Finished("start"), worker.Began("dense", "x", 1)):
            listener.receive(message)
        raise error

    monkeypatch.setattr(processes, "run_worker", run_worker)
    code, out, _ = bench(*DEVICE)
    assert (code, out.count("FAILED:"), rows_of(out)["start", "mirjax"]) == (1, 1, ["fine"])
    assert f"since dense by x {words}." in out and f"--only={','.join(KINDS[1:])}." in out


@pytest.mark.parametrize(
    ("end", "error"), [("os.kill(os.getpid(), 9)", "signal 9"), ("1 / 0", "ZeroDivision"), ("", "")]
)
def test_a_real_worker_is_heard_until_it_dies_or_is_killed(tmp_path, monkeypatch, end, error):
    def receive(message):
        heard.append(message)
        listener.deadline = math.inf if end else 0

    code = f"def work(send):\n print('noise', flush=True)\n send(os.getpid())\n {end}\n time.sleep(1e4)"
    (tmp_path / "some_work.py").write_text(f"import os, time\n{code}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "some_work", raising=False)
    heard, listener = [], types.SimpleNamespace(deadline=math.inf, receive=receive)
    with pytest.raises(processes.ChildError if end else TimeoutError) as raised:
        processes.run_worker(importlib.import_module("some_work").work, listener, tmp_path / "log")
    assert error in str(raised.value) and "noise" in (tmp_path / "log").read_text()
    with pytest.raises(ProcessLookupError):
        os.kill(*heard, 0)


@pytest.mark.parametrize(
    ("minutes", "code", "words"),
    [(1e-12, 1, "stopped at the time limit"), pytest.param(100, 0, "Ran 1 of mirjax's", marks=pytest.mark.redundant)],
)
def test_the_command_itself_starts_neither_jax_nor_torch(minutes, code, words):
    program = (
        "import sys; from jax._src import xla_bridge; from mirjax.cli.main import main;"
        f"code = main(['bench', '--device', '--only=cross_attention', '--repeats=1', '--minutes={minutes}']);"
        "print(code, xla_bridge.backends_are_initialized(), 'torch' in sys.modules)"
    )
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    out = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True).stdout
    assert words in out and out.endswith(f"{code} False False\n")


@pytest.mark.parametrize(("flag", "skipped"), [("--minutes=1e-12", 24), ("--only=", 0)])
def test_a_run_of_nothing_fails(bench, flag, skipped):
    code, out, _ = bench("--device", flag)
    assert (code, out.count("out of time")) == (1, skipped) and "Nothing ran." in out
    assert (f"--only={','.join(KINDS)}, with a larger --minutes" in out) == bool(skipped)


@pytest.mark.parametrize(
    ("kinds", "gib", "depths"),
    [
        (KINDS, 71, {"start": 32, "dense": 16, "experts": 10, "hybrid": 8, "mxfp4": 10}),
        (("dense",), 71, {"dense": 32}),
        pytest.param(("start", "experts", "hybrid"), 10, {"start": 12, "experts": 2}, marks=pytest.mark.redundant),
    ],
    ids=["all on an H100", "one engine", "a small device"],
)
def test_depths_are_cut_to_the_time_and_the_memory(here, monkeypatch, tmp_path, kinds, gib, depths):
    def record(kind, case, _):
        found[kind] = case.layers
        return Outcome()

    found = {}
    monkeypatch.setattr(setup, "CPU", setup.ACCELERATOR)
    monkeypatch.setattr(Placement, "free_bytes", lambda _: gib * 2**30)
    monkeypatch.setattr(engine, "_start", record)
    monkeypatch.setattr(engine, "_measure", record)
    monkeypatch.setattr(kernels, "kernel_jobs", lambda *_: [])
    suite.run_suite(Options(EngineConfig(dtype="bfloat16"), 1, 480, kinds), Report(Peaks(), tmp_path / "log"))
    assert found == depths


@pytest.mark.parametrize(
    ("kind", "billions"), [("dense", 8.03), ("experts", 30.53), ("hybrid", 8.95), ("mxfp4", 20.91)]
)
def test_the_models_have_the_published_numbers_of_weights(kind, billions):
    dtype = np.dtype("float16")
    tensors = RandomWeights.of(models.PUBLISHED[kind].build(dtype), dtype).tensors
    counts = {name: math.prod(shape) for name, (_, _, shape) in tensors.items() if not name.endswith("_scales")}
    total = sum(2 * count if name.endswith("_blocks") else count for name, count in counts.items())
    assert total / 1e9 == pytest.approx(billions, abs=0.01)


def test_shares_follow_the_work_and_only_a_known_peak(capsys):
    real = Setup(None, EngineConfig(dtype="bfloat16", page_size=64), setup.ACCELERATOR, 1)
    decode, prefill = (attention.Problem(real, real.sizes.heads, each).cost for each in real.sizes.paged[:2])
    assert decode.bytes == 2**29 + 2**19 and prefill.flops == 4 * 4096 * math.comb(2049, 2)
    llama, placement = Settings(models.PUBLISHED["dense"].fields), AbsentPlacement(Placement.default().devices)
    config, model = blueprint(llama, engine.config_for(real).replace(attention="xla"), placement)[:2]
    assert engine.cost(config, model, Spans(1, 1, 2048), 64).bytes == pytest.approx(15.01e9 + 2080 * 2**17, rel=1e-3)
    report = Report(peaks_of("NVIDIA H100 80GB HBM3"), None)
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
    monkeypatch.setattr("mirjax.tools.bench.tuner.measure", measure)
    monkeypatch.setattr(xla, "candidates", lambda *_: [xla.Tiling(**WIDE)])
    tuning.store(file, {other: WIDE, KEY._replace(phase="prefill"): WIDE})
    (file.parent / "config.json").write_text(json.dumps(LLAMA))
    code, out, _ = bench("--tune", f"--model={file.parent}", "--config.attention=xla")
    assert code == 0 and tuning.load(file) == tuning.Table().updated({other: WIDE, KEY: WIDE}), out
    assert checked.count(False) == 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_only_a_deterministic_step_ignores_the_table(deterministic):
    placement, asked = Placement.default(), EngineConfig(attention="xla", num_pages=9, deterministic=deterministic)
    config, model = blueprint(Settings(LLAMA), asked, placement)[:2]
    program_spec = step_program(config, model, placement, DeviceState.shapes(config, model, "cpu"), buckets(config)[0])
    with tuning.using(tuning.Table().updated({KEY: WIDE})):
        assert ("x2x2x256xf32>" in lower(program_spec, placement.mesh).as_text()) != deterministic


@pytest.mark.parametrize(
    ("flags", "table", "message"),
    [
        ("--device --model=x", None, "--model does nothing with --device"),
        ("--tune --max_tokens=9", None, "--max_tokens does nothing with --tune"),
        ("--peak_gbps=9", None, "without --device"),
        ("--only=dense", None, "--only does nothing without --device"),
        ("--device --only=dense,moe", None, "has no 'moe'; use any of start, dense, experts, hybrid, mxfp4, paged_"),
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
