"""A stored run is reused while all that it depended on is unchanged, and only then."""

import importlib
import json
import os
import random
import shutil
import sys
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest
from absl import flags
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.checkpoints import Source
from mirjax.fingerprint import describe
from mirjax.tools.sweeps.runs import runs_of
from mirjax.tools.sweeps.store import Store
from mirjax.tools.sweeps.study import Study
from mirjax.tools.sweeps.targets import target_of
from support.checkpoints import edit_json
from support.engines import SMALL, engine
from support.fixed_checkpoint import make_fixed_checkpoint

HERE = Path(__file__).parent
IMPORTS = """
import argparse, collections, dataclasses, enum, functools, os, re, threading, types
import jax, numpy as np, pandas
from absl import flags
from ml_collections import ConfigDict
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.setattr(mirjax.SweepResults, "_picture", lambda self: None)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(flags, "FLAGS", None)
    monkeypatch.setenv("SWEPT_RATE", "0")
    yield
    forget_modules()


def forget_modules():
    for name in ("swept_helpers", "swept_package", "swept_package.part"):
        sys.modules.pop(name, None)


def program(source, value):
    """The `target` of a program that is started anew, with the value in place of each `@@`."""
    forget_modules()
    Path("swept_package").mkdir(exist_ok=True)
    Path("swept_package/part.py").write_text(f"RATE = {value}")
    flags.FLAGS = flags.FlagValues()
    Path("swept_helpers.py").write_text(f"RATE = {value}\ndef rate(): return RATE\n")
    importlib.invalidate_caches()
    names = {"__name__": "user_program"}
    exec(IMPORTS + textwrap.dedent(source).replace("@@", str(value)), names)
    return names["target"]


FLAG = "RATE = flags.DEFINE_integer('rate', 0, '', flag_values=flags.FLAGS, module_name='user_program')\n"
FLAG += "FLAGS = flags.FLAGS\nFLAGS(['program', '--rate=@@'])\n"
READ_PARQUET = "from pyarrow import parquet\ndef target(): return parquet.read_table('{}')['a'][0].as_py()"
TOGGLE = "from pathlib import Path\nos.makedirs('d', exist_ok=True)\nPath('d/a.txt').write_text('2')\n"
TOGGLE += "if @@ == 1: os.remove('d/a.txt')\n"
READS = {
    "a flag": FLAG + "def target(): return FLAGS.rate",
    "a flag through absl": FLAG + "def target(): return flags.FLAGS.rate",
    "a flag's holder": FLAG + "def target(): return RATE.value",
    "a flag by its name": FLAG + "def target(): return FLAGS['rate'].value",
    "flags that are passed on": FLAG + "def read(given): return given.rate\ndef target(): return read(FLAGS)",
    "flags imported inside": FLAG + "def target():\n from absl.flags import FLAGS\n return FLAGS.rate",
    "a list": "DATA = [0, @@]\ndef target(): return sum(DATA)",
    "a list that it also adds to": "DATA = [@@]\ndef target():\n DATA.append(0)\n return sum(DATA)",
    "a list in a comprehension": "DATA = [@@]\ndef target(): return sum(DATA[0] for _ in range(1))",
    "one of two lists": "A, B = [@@], []\ndef target(first=True): return (A if first else B).copy()[0]",
    "a dict": "CONFIG = {'a': {'rate': @@}}\ndef target(): return CONFIG['a']['rate']",
    "an array": "DATA = np.array([0, @@])[::-1]\ndef target(): return DATA.sum()",
    "a data frame": "DATA = pandas.DataFrame({'a': [@@], 'b': ['x']})\ndef target(): return DATA.a[0]",
    "a deque": "DATA = collections.deque([@@])\ndef target(): return DATA[0]",
    "a pattern": "PATTERN = re.compile('a{@@}')\ndef target(): return PATTERN.match('aaaa').end()",
    "arguments": "ARGS = argparse.Namespace(rate=@@)\ndef target(): return ARGS.rate",
    "a ConfigDict": "CONFIG = ConfigDict({'rate': @@})\ndef target(): return CONFIG.rate",
    "a dataclass": "@dataclasses.dataclass\nclass C: rate: int = @@\ndef target(): return C().rate",
    "an enum's value": "class Mode(enum.Enum): A = @@\ndef target(): return Mode.A.value",
    "a constructor": "class C:\n def __init__(self): self.rate = @@\ndef target(): return C().rate",
    "an object's method": "class C:\n def __len__(self): return @@\nDATA = C()\ndef target(): return len(DATA)",
    "a constructor in a method": "class C:\n def __init__(self, a=@@): self.a = a\n def new(self): return C()\n"
    "DATA = C(0)\ndef target(): return DATA.new().a",
    "a global by its name": "RATE = @@\ndef target(): return globals()['RATE']",
    "a helper by its name": "def helper(): return @@\ndef target(name='helper'): return globals()[name]()",
    "slots": "class C: __slots__ = ('a',)\nDATA = C()\nDATA.a = @@\ndef target(): return DATA.a",
    "a helper": "def helper(): return @@\ndef target(): return helper()",
    "a helper's helper": "L = [@@]\ndef b(n): return a(0) if n else L[0]\ndef a(n): return b(n)\ntarget = lambda: a(1)",
    "a jitted helper": "@jax.jit\ndef helper(): return @@\ndef target(): return helper()",
    "a cached helper": "@functools.cache\ndef helper(): return @@\ndef target(): return helper()",
    "a library's function": "pick = [0, min, max][@@]\ndef target(): return pick(1, 2)",
    "a bound method": "get = {'a': @@}.get\ndef target(): return get('a')",
    "a module's helper": "import swept_helpers\ndef target(): return swept_helpers.rate()",
    "a helper imported inside": "def target():\n from swept_helpers import rate\n return rate()",
    "a package's module imported inside": "def target():\n from swept_package import part\n return part.RATE",
    "a captured list": "def make(data): return lambda: data[0]\ntarget = make([@@])",
    "a partial's object": "target = functools.partial(lambda given: given.a, types.SimpleNamespace(a=@@))",
    "a method's list": "class C:\n def run(self): return self.data[0]\nc = C()\nc.data = [@@]\ntarget = c.run",
    "the environment": "os.environ['SWEPT_RATE'] = '@@'\ndef target(): return int(os.getenv('SWEPT_RATE'))",
    "a dict's order": "D = {'a': 1, 'b': 2} if @@ == 1 else {'b': 2, 'a': 1}\ntarget = lambda: next(iter(D.values()))",
    "the order of numbers": "D = dict.fromkeys([@@, 3 - @@])\ndef target(): return next(iter(D))",
    "a mapped file": "np.uint8(@@).tofile('raw')\ndef target(): return np.memmap('RAW'.lower())[0]",
    "a Parquet file": "pandas.DataFrame({'a': [@@]}).to_parquet('d.parquet')\n" + READ_PARQUET.format("d.parquet"),
    "a Parquet folder": "os.makedirs('d/k=1', exist_ok=True)\n"
    + "pandas.DataFrame({'a': [@@]}).to_parquet('d/k=1/0.parquet')\n"
    + READ_PARQUET.format("d"),
    "a listing": TOGGLE + "def target(): return 1 + len(list(Path('D'.lower()).glob('*.txt')))",
    "a file that it names": TOGGLE + "def target(): return 1 + os.path.exists('d/a.txt')",
    "a file that it seeks": TOGGLE
    + "def target():\n try: return int(Path('d/A.TXT'.lower()).read_text())\n except OSError: return 1",
    "a file": "np.save('data.npy', @@)\ndef target(): return np.load('data.npy')",
}


@pytest.mark.parametrize("read", READS)
def test_a_function_runs_anew_when_what_it_reads_has_changed(read):
    sweeps = [mirjax.sweep(program(READS[read], value), "out") for value in (1, 2, 2, 1)]
    assert [results[0]["value"] for results in sweeps] == [1, 2, 2, 1]
    assert [results.reused for results in sweeps] == [0, 0, 1, 1]


IGNORED = {
    "another flag": FLAG + "flags.DEFINE_integer('lr', 1, '', flag_values=FLAGS)\ndef target(): return FLAGS.lr",
    "another argument": "ARGS = argparse.Namespace(rate=1, shard=@@)\ndef target(): return ARGS.rate",
    "another variable": "os.environ['SWEPT_RATE'] = '@@'\ndef target(): return len(os.environ.get('ABSENT', ''))",
    "a helper that it never calls": "def other(): return @@\ndef target(): return 1",
    "a list that it only adds to": "LOG = [@@]\ndef target():\n LOG.append(1)\n return 1",
    "a file that it writes": "def target():\n with open('a', 'a') as f: f.write('a')\n return len(open('a').read())",
    "a file that native code writes": "from safetensors.numpy import save_file\n"
    "save_file({'a': np.zeros(@@)}, 'a.bin')\n"
    "def target(): return save_file({'a': np.ones(9)}, 'a.bin') or 1",
    "a file that it updates": "open('a', 'a').write('a')\ndef target(): return open('a', 'r+').write('b' * 9)",
    "a file beside a module": "open('a@@', 'w').close()\ndef target(): return bool(__import__('swept_package'))",
    "a lock": "LOCK = threading.Lock()\ndef target():\n with LOCK: return 1",
    "a library's generator": "from random import seed, random\nseed(@@)\ndef target(): return seed(0) or random()",
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("other", IGNORED)
def test_a_run_is_reused_when_something_else_has_changed(other):
    assert [mirjax.sweep(program(IGNORED[other], value), "out").reused for value in (1, 2)] == [0, 1]


def test_a_value_that_cannot_be_read_counts_as_changed(caplog):
    source = "GONE = jax.numpy.zeros(1)\nGONE.delete()\ndef target(): return GONE.size"
    assert [mirjax.sweep(program(source, 1), "out").reused for _ in range(2)] == [0, 0]
    assert "counts as changed" in caplog.text


def test_only_the_runs_that_depended_on_a_changed_file_run_anew():
    source = "from pathlib import Path\nload = functools.cache(lambda path: Path(path).read_text())\n"
    source += "def target(path, seed): return int(load(path))"
    Path("b").write_text("5")
    for first, reused in ((1, 0), (2, 2)):
        Path("a").write_text(str(first))
        results = mirjax.sweep(program(source, 0), "out", grid={"path": ["a", "b"], "seed": [0, 1]})
        assert ([row["value"] for row in results], results.reused) == ([first, first, 5, 5], reused)


def test_a_function_runs_anew_when_what_a_field_names_has_changed(monkeypatch):
    def total(paths, variable):
        return float(load_file(paths[0])["a"].sum()) + int(os.environ[variable])

    for stored, variable, reused in ((1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 5, 0)):
        save_file({"a": np.array([stored])}, "a.safetensors")
        monkeypatch.setenv("SWEPT_RATE", str(variable))
        results = mirjax.sweep(total, "out", paths=[Path("a.safetensors")], variable="SWEPT_RATE")
        assert (results[0]["value"], results.reused) == (stored + variable, reused)


def test_the_order_of_a_dict_in_a_field_counts():
    results = mirjax.sweep(lambda d: next(iter(d.values())), grid={"d": [{"a": 1, "b": 2}, {"b": 2, "a": 1}]})
    assert [row["value"] for row in results] == [1, 2]


def test_a_users_results_that_look_like_a_sweeps_are_refused():
    Path("out").mkdir()
    Path("out/results.csv").write_text(mine := "run_id,status,loss\nexp1,ok,0.3\n")
    with pytest.raises(mirjax.InvalidArgumentError, match="a sweep would replace it"):
        mirjax.sweep(lambda: 1, "out")
    assert os.listdir("out") == ["results.csv"] and Path("out/results.csv").read_text() == mine


def test_a_policy_runs_anew_when_its_helper_has_changed():
    source = "import mirjax\ndef key(): return @@\nclass P(mirjax.Policy):\n def rank(self, request): return key()\n"
    policies = [program(source + "target = P()", value) for value in (1, 2, 1)]
    assert [mirjax.sweep("simulator", "out", limit=1, policy=policy).reused for policy in policies] == [0, 0, 1]


def test_generators_with_other_seeds_are_other_runs():
    results = mirjax.sweep(lambda r: r.random(), grid={"r": [random.Random(1), random.Random(2), random.Random(1)]})
    assert [row["value"] for row in results] == [random.Random(seed).random() for seed in (1, 2)]


def test_every_sweep_says_how_many_runs_it_reused(caplog):
    assert "2 done, 0 reused" in repr(mirjax.sweep(lambda a: a, "out", grid={"a": [1, 2]}))
    results = mirjax.sweep(lambda a: a, "out", grid={"a": [1, 2, 3]})
    assert "3 done, 2 reused" in repr(results) and "2 reused" in results._repr_html_()
    assert "reused 2 of 3 runs" in caplog.text


def name_of_a_run(target, **fields):
    study = Study.of(target).with_overrides(fields)
    return runs_of(study, target_of(study.target), Store("out"))[0].id


def flip_the_last_weight(model):
    """Its size and its time stay."""
    file = model / "model.safetensors"
    before, contents = file.stat(), file.read_bytes()
    file.write_bytes(contents[:-1] + bytes([contents[-1] ^ 128]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def add_pooling(model):
    (model / "1_Pooling").mkdir()
    (model / "modules.json").write_text('[{"path": "1_Pooling"}]')


@pytest.mark.parametrize(("target", "fields"), [("engine", {"prompts": ["a"]}), (lambda llm: 0, {})])
def test_a_model_goes_by_the_contents_of_its_files(target, fields):
    model = make_fixed_checkpoint(Path("model"), tokenizer=False)
    changes = [
        flip_the_last_weight,
        lambda model: (model / "tokenizer.json").write_text("{}"),
        lambda model: (model / "adapter_model.safetensors").write_text("a"),
        lambda model: edit_json(model / "generation_config.json", eos_token_id=1),
        add_pooling,
        lambda model: (model / "1_Pooling" / "config.json").write_text("{}"),
    ]
    names = [name_of_a_run(target, model="model", **fields)]
    for change in changes:
        change(model)
        names.append(name_of_a_run(target, model="model", **fields))
    assert len(set(names)) == len(names)
    os.utime(model / "model.safetensors")
    (model / "README.md").write_text("Notes")
    assert name_of_a_run(target, model="model", **fields) == names[-1]


def test_an_adapter_alone_goes_by_its_base_too():
    base = make_fixed_checkpoint(Path("base"), tokenizer=False)
    Path("adapter").mkdir()
    settings = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": "./base"}
    Path("adapter/adapter_config.json").write_text(json.dumps(settings))
    before = name_of_a_run("engine", model="adapter", prompts=["a"])
    flip_the_last_weight(base)
    assert name_of_a_run("engine", model="adapter", prompts=["a"]) != before


@pytest.mark.parametrize("kind", [dict, mirjax.SamplingParams])
def test_a_workloads_adapter_goes_by_its_contents(kind):
    make_fixed_checkpoint(Path("model"), tokenizer=False)
    Path("adapter").mkdir()
    names = []
    for alpha, weights in [(1, "a"), (2, "a"), (1, "b"), (1, "a")]:
        Path("adapter/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": alpha}))
        Path("adapter/adapter_model.safetensors").write_text(weights)
        names.append(name_of_a_run("engine", model="model", prompts=["a"], sampling=kind(lora="adapter")))
    assert len(set(names)) == 3 and names[0] == names[-1]


def test_runs_from_before_adapters_keep_their_names():
    model = make_fixed_checkpoint(Path("model"), tokenizer=False)
    fields = {"model": "model", "prompts": [[5, 6, 7]], "sampling": mirjax.SamplingParams(max_tokens=2)}
    assert name_of_a_run("engine", **fields, **SMALL | {"max_num_seqs": 1}) == "rc464a5c8978c0d2e"
    with jax.default_device(jax.devices("cpu")[0]), engine(model, attention="xla") as llm:
        assert describe(llm)["hash"] == "1750179d4b9b2c6e"


def test_an_engine_that_a_function_reads_goes_by_its_adapters():
    module, names = "model.layers.0.self_attn.q_proj", []
    with engine(make_fixed_checkpoint(Path("model"), tokenizer=False)) as shared:
        for scale in (1.0, 2.0, 1.0):
            factors = {f"{module}.lora_A.weight": np.ones((1, 48)), f"{module}.lora_B.weight": np.full((48, 1), scale)}
            shared.add_lora("a", factors)
            names.append(name_of_a_run(lambda: shared.score([1], [2], lora="a")[0].total))
    assert names[0] == names[2] != names[1]


def test_a_model_on_the_hub_goes_by_its_commit(monkeypatch):
    names = []
    monkeypatch.setattr(Source, "find", lambda name, revision: Source(name, Path("cached")))
    for commit in "aba":
        monkeypatch.setattr(Source, "commit", commit)
        names.append(name_of_a_run("engine", model="owner/name", prompts=["a"]))
    assert names[0] == names[2] != names[1]


def test_a_function_that_loads_a_model_itself_depends_on_its_weights():
    def vocabulary():
        return Source.find("model").read_json("config.json")["vocab_size"]

    model = make_fixed_checkpoint(Path("model"), tokenizer=False)
    assert [mirjax.sweep(vocabulary, "out").reused for _ in range(2)] == [0, 1]
    flip_the_last_weight(model)
    assert mirjax.sweep(vocabulary, "out").reused == 0
    (model / "README.md").write_text("Notes")
    assert mirjax.sweep(vocabulary, "out").reused == 1
    (model / "adapter_model.safetensors").write_text("a")
    assert mirjax.sweep(vocabulary, "out").reused == 0


def product(a, b=1):
    return {"product": a * b}


def test_a_functions_sweep_in_format_1_opens_whole_and_runs_anew():
    """The fixtures are never to be rewritten. A new format adds others."""
    folder = shutil.copytree(HERE / "format_1_function", Path("old"))
    table = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    assert mirjax.read_sweep(folder).rows == table and len(table) == 2
    results = mirjax.sweep(product, folder, grid={"a": [2, 3]})
    assert (results.reused, [row["product"] for row in results]) == (0, [2, 3])
    assert len(list((folder / "runs").iterdir())) == 4


def test_an_engines_sweep_in_format_1_resumes_on_the_checks_that_it_stored():
    model = make_fixed_checkpoint(Path("model"), tokenizer=False)
    shutil.copytree(HERE / "format_1_engine", "out")
    old = mirjax.read_sweep("out")
    assert [row["status"] for row in old] == ["done", "pending"]
    fields = {"model": "model", "prompts": [[5, 6, 7]], "sampling": {"max_tokens": 2}, **SMALL, "max_num_seqs": 1}
    results = mirjax.sweep("engine", "out", grid={"policy": ["latency", "balanced"]}, shard="0/2", **fields)
    assert (results.reused, results.records) == (1, old.records)
    os.utime(model / "model.safetensors")
    assert name_of_a_run("engine", policy="latency", **fields) != old[0]["run_id"]
