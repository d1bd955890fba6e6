"""The notebooks and the README's examples run as they are written, with a tiny model in SmolLM2's place."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import types
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

from mirjax import config
from mirjax.checkpoints import Source
from mirjax.cli.main import COMMANDS, main
from support.checkpoints import make_checkpoint
from support.marks import redundant
from support.notebooks import NOTEBOOKS, ROOT, code_cells, run_cell, session

pytestmark = pytest.mark.slow
README = (ROOT / "README.md").read_text(encoding="utf-8")
# How many results are shown as tables, and as pictures.
SHOWN = {"quick_start": (5, 0), "scheduler": (5, 3), "attention_sinks": (0, 2), "sweep": (3, 0), "grpo": (0, 1)}
SHOWN |= {"interpretability": (0, 3), "search": (0, 2)}
# The sweep's notebook extends a study, and is told what it did not run again.
WARNINGS = {"sweep": ["reused 6 of 8 runs"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1, max_position_embeddings=1024)


@pytest.fixture
def sandbox(model, tmp_path, monkeypatch, caplog):
    """Nothing is written outside it, and no request may fail. It gives a list for the warnings that are expected."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MIRJAX_MODEL", str(model))
    monkeypatch.setenv("MIRJAX_TOKENS", "300")
    monkeypatch.setattr("mirjax.engine.load.use_persistent_cache", lambda setting: None)
    monkeypatch.setattr(subprocess, "run", None)
    matplotlib.use("agg")
    expected = []
    yield expected
    plt.close("all")
    warnings = [each.getMessage() for each in caplog.get_records("call") if each.name == "mirjax"]
    assert len(warnings) == len(expected) and all(map(str.startswith, warnings, expected)), warnings


@pytest.mark.parametrize(
    "path",
    [path if path.stem == "quick_start" else redundant(path) for path in NOTEBOOKS],
    ids=lambda path: path.stem,
)
def test_a_notebook_runs(path, sandbox, tmp_path, monkeypatch):
    sandbox += WARNINGS.get(path.stem, [])
    with session(tmp_path) as shell:
        monkeypatch.setattr(plt, "show", lambda: shell.shown.append({"image/png": plt.gcf().canvas.draw()}))
        monkeypatch.setattr(plt, "install_repl_displayhook", lambda: None)
        for source in code_cells(path).values():
            run_cell(shell, source)
        counts = tuple(sum(kind in each for each in shell.shown) for kind in ("text/html", "image/png"))
        assert counts == SHOWN[path.stem]
        assert all(each.get("text/plain", "").count("False") == 0 for each in shell.shown if "text/html" not in each)


def test_notebooks_are_stored_with_no_outputs_and_one_install_cell():
    assert {path.stem for path in NOTEBOOKS} == set(SHOWN)
    for path in NOTEBOOKS:
        assert not any(
            cell.get("outputs") or cell.get("execution_count") for cell in json.loads(path.read_bytes())["cells"]
        )
        assert next(iter(code_cells(path).values())) == code_cells(NOTEBOOKS[0])["install"]


@pytest.mark.parametrize(
    ("jax", "hardware", "extras", "pins"),
    [
        ("0.10.2", "nvidia-smi", "plot", "jax==0.10.2\njaxlib==0.10.2\n"),
        ("0.12.1.dev3", "/dev/accel[0-9]*", "plot", "jax==0.12.1.dev3\njaxlib==0.12.1.dev3\n"),
        ("0.7.2", "nvidia-smi", "plot,cuda12", ""),
        ("0.10.1", "/dev/vfio/[0-9]*", "plot,tpu", ""),
        (None, None, "plot", ""),
    ],
)
def test_installing_keeps_a_supported_jax_and_otherwise_picks_the_extra(
    jax, hardware, extras, pins, monkeypatch, tmp_path
):
    calls, cell = [], code_cells(NOTEBOOKS[0])["install"]

    def pip(command, **_):
        calls.append((command[-1], Path(command[command.index("-c") + 1]).read_text()))
        return subprocess.CompletedProcess(command, int("absent" in command[-1]), stderr="no such file")

    installed = [types.SimpleNamespace(name=name, version=jax) for name in ("jax", "jaxlib") if jax]
    with monkeypatch.context() as patch:
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(importlib.metadata, "distributions", lambda: installed)
        patch.setattr("shutil.which", lambda name: name == hardware)
        patch.setattr("glob.glob", lambda pattern: pattern == hardware)
        patch.setattr(subprocess, "run", pip)
        patch.chdir(tmp_path)
        with pytest.raises(ValueError, match="set SOURCE"):
            exec(cell, {})
        exec(cell.replace('SOURCE = ""', 'SOURCE = "/my files/mirjax"'), {})
        with pytest.raises(RuntimeError, match="no such file"):
            exec(cell.replace('SOURCE = ""', 'SOURCE = "/absent"'), {})
        patch.chdir(NOTEBOOKS[0].parent)
        exec(cell, {})
    assert calls[0] == (f"mirjax[{extras}] @ file:///my%20files/mirjax", pins)
    assert calls[-1] == (f"mirjax[{extras}] @ {ROOT.resolve().as_uri()}", pins)


def install_in(folder, name, version, module):
    """Leaves what pip would, in place of any other version in that folder."""
    for old in folder.glob(f"{name}-*.dist-info"):
        shutil.rmtree(old)
    (file := folder / module.replace(".", "/") / "__init__.py").parent.mkdir(parents=True, exist_ok=True)
    file.write_text("")
    (record := folder / f"{name}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (record / "RECORD").write_text(f"{file.relative_to(folder)},,\n")


@pytest.mark.parametrize(
    ("name", "module", "folder", "restarts"),
    [
        ("numbers_kit", "numbers_kit", "site", True),
        ("numbers_kit", "numbers_kit", "user", True),
        ("Pictures", "vendor_kit.pictures", "site", True),
        ("unused_kit", "unused_kit", "site", False),
        ("sounds", "vendor_kit.sounds", "site", False),
    ],
    ids=["replaced", "shadowed", "under another name", "never imported", "new in an imported namespace"],
)
def test_installing_asks_for_a_restart_if_it_replaces_what_the_kernel_has_imported(
    name, module, folder, restarts, tmp_path, monkeypatch
):
    for package in (("numbers_kit",) * 2, ("Pictures", "vendor_kit.pictures"), ("unused_kit",) * 2):
        install_in(tmp_path / "site", package[0], "1.0", package[1])
    (tmp_path / "user").mkdir()
    cell, kernel = code_cells(NOTEBOOKS[0])["install"].replace('SOURCE = ""', 'SOURCE = "/clone"'), {}

    def pip(command, **_):
        install_in(tmp_path / folder, name, "2.0", module)
        os.utime(tmp_path / folder, (0, 0))  # importlib lists a folder again only if its time has changed.
        return subprocess.CompletedProcess(command, 0)

    with monkeypatch.context() as patch:
        paths = [str(tmp_path / "user"), str(tmp_path / "site")]
        patch.setattr(importlib.metadata, "distributions", lambda: importlib.metadata.Distribution.discover(path=paths))
        for imported in ("numbers_kit", "vendor_kit", "vendor_kit.pictures"):
            patch.setitem(sys.modules, imported, types.ModuleType(imported))
        patch.setattr(importlib.util, "find_spec", lambda name: None)
        patch.setattr(subprocess, "run", pip)
        asking = pytest.raises(RuntimeError, match=f"replaced {name},.*restart")
        with asking if restarts else contextlib.nullcontext():
            exec(cell, kernel)
    if restarts:
        with pytest.raises(RuntimeError, match="restart"):
            exec(cell, kernel)  # Running the cell again is no restart.
    exec(cell, {})


def blocks(text, *languages):
    return re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands(text):
    """The arguments of each `mirjax` in a block, and of each that the prose gives with flags."""
    lines = [line for block in blocks(text, "bash", "sh") for line in block.replace("\\\n", " ").splitlines()]
    lines += re.findall(r"`(mirjax \w+\s+--[^`]*)`", text)
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"(\S*/)?mirjax ", line)]


@pytest.fixture
def readme_sandbox(sandbox, model, tmp_path, monkeypatch):
    """Smaller default batches leave fewer programs to compile."""
    find = Source.find
    monkeypatch.setattr(
        Source, "find", lambda name, *rest: find(model) if "SmolLM2" in str(name) else find(name, *rest)
    )
    monkeypatch.setitem(config.engine._PLATFORM_DEFAULTS, "cpu", (16, 4, 64))
    (tmp_path / "configs").symlink_to(ROOT / "configs")


def test_the_python_in_the_readme_runs(readme_sandbox, capsys):
    namespace = {"__name__": "readme"}
    for block in blocks(README, "python"):
        exec(compile(block, "README.md", "exec"), namespace)
    assert capsys.readouterr().out.strip()


def test_the_commands_in_the_readme_run(readme_sandbox):
    sample = (
        "```sh\nmake run\n.venv/bin/mirjax chat \\\n --prompt='a # b'  # c\n```\n`mirjax doctor`, `mirjax embed --x=1`"
    )
    assert commands(sample) == [["chat", "--prompt=a # b"], ["embed", "--x=1"]]
    assert set(re.findall(r"`mirjax (\w+)", README)) <= set(COMMANDS)
    assert commands(README)
    for arguments in commands(README):
        if arguments == ["bench", "--device"]:
            arguments.append("--only=gated_delta")  # The whole of it takes minutes, and has tests of its own.
        if not any(flag.startswith(("--target", "--check")) for flag in arguments):  # Each needs another process.
            assert main(arguments) == 0, arguments
