"""The table, the plots, the display and the command."""

import base64
import csv
import html
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import mirjax
from mirjax.cli.main import main
from mirjax.config import config_of
from mirjax.tools.sweeps.plots import draw
from mirjax.tools.sweeps.runs import index_of, runs_of
from mirjax.tools.sweeps.study import Study
from mirjax.tools.sweeps.targets import target_of

STUDIES = sorted((Path(__file__).parents[3] / "configs").glob("sweep_*.py"))


@pytest.fixture
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def csv_in(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_text_never_becomes_a_formula_and_numbers_stay_numbers(tmp_path, no_matplotlib):
    texts, harmless = ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", " =1"], 'a;b-1,"\nc=2'
    mirjax.sweep(lambda text: {"=echo": text, "loss": -1.5}, tmp_path, grid={"text": [*texts, harmless]})
    rows = csv_in(tmp_path)
    assert [row["text"] for row in rows] == [row["'=echo"] for row in rows] == [*(f"'{t}" for t in texts), harmless]
    assert (tmp_path / "results.csv").read_text().count(",-1.5,") == len(rows)


@pytest.mark.parametrize("delimiter", [";", "\t", ","])
def test_text_is_no_formula_wherever_a_spreadsheet_splits(delimiter, tmp_path, no_matplotlib):
    texts = ["ok;=1+1;z", "l1\n=2+2;", "a\t@b\t", "a; +1;", 'a;"-1;', "a\r\n\t=1;", "a;\n=1", ["a;=1;"]]
    mirjax.sweep(lambda n: {"x;=1;": texts[n]}, tmp_path, grid={"n": range(len(texts))})
    with (tmp_path / "results.csv").open(newline="") as file:
        cells = [cell for line in csv.reader(file, delimiter=delimiter) for cell in line]
    assert [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))] == []
    assert csv_in(tmp_path)[0]["x;'=1;"] == "ok;'=1+1;z"


def test_a_long_list_is_whole_in_json_lines_and_short_on_screen(tmp_path, no_matplotlib):
    results = mirjax.sweep(lambda: {"loss": {"curve": np.arange(100)}}, tmp_path)
    assert json.loads((tmp_path / "results.jsonl").read_text())["loss.curve"] == list(range(100))
    assert "[0, 1, 2" in repr(results) and "98, 99" not in repr(results)


def test_rows_are_flat_and_strict_json(tmp_path, no_matplotlib):
    def odd(limit):
        numbers = {"nan": np.nan, "inf": jnp.array(jnp.inf), "half": np.float32(0.5), "list": np.array([1, np.nan])}
        return {"in": numbers, "status": 7, "limit": 8}

    results = mirjax.sweep(odd, tmp_path, limit=float("inf"))
    for path in tmp_path.rglob("*.json*"):
        json.loads(path.read_text(), parse_constant=pytest.fail)
    wanted = {"in.nan": None, "in.inf": None, "in.half": 0.5, "in.list": [1.0, None], "limit": "inf"}
    assert (wanted | {"status": "done", "metrics.status": 7, "metrics.limit": 8}).items() <= results[0].items()


def test_with_no_matplotlib_the_table_comes_and_the_log_says_why(tmp_path, no_matplotlib, caplog):
    results = mirjax.sweep(lambda a: a, tmp_path, grid={"a": [1, 2]})
    assert len(csv_in(tmp_path)) == 2 and not (tmp_path / "results.png").exists()
    assert "mirjax[plot]" in caplog.text and "mirjax[plot]" in html.unescape(results._repr_html_())


def test_no_text_becomes_markup_in_a_notebook(tmp_path, no_matplotlib):
    def hostile(text):
        if text == "<i>":
            raise ValueError("<script>")
        return {"<img>": text}

    hostile.__name__ = "<u>"
    shown = mirjax.sweep(hostile, tmp_path / "<s>", grid={"text": ["<i>", "<em>$a$ [l](u) **b**"]})._repr_html_()
    for tag in ("i", "em", "script", "img", "u", "s"):
        assert f"<{tag}>" not in shown and f"<{tag}>" in html.unescape(shown)
    assert not set("$[*") & set(shown) and "$a$ [l](u) **b**</pre>" in html.unescape(shown)


def test_a_plot_has_a_line_for_each_series_with_seeds_averaged(tmp_path):
    pytest.importorskip("matplotlib")
    grid = {"seed": [0, 2], "size": [4, 1, 2], "name": ["$\\bad$", "_b"]}
    results = mirjax.sweep(lambda size, name, seed: {"y": size * len(name) + seed}, tmp_path, grid=grid)
    figure = results.plot()
    lines = [line.get_xydata().tolist() for line in figure.axes[0].lines]
    assert lines == [[[1, 7], [2, 13], [4, 25]], [[1, 3], [2, 5], [4, 9]]]
    assert [text.get_text() for text in figure.legends[0].texts] == ["name = $\\bad$", "name = _b"]
    assert [bar.get_height() for bar in results.plot("y", x="name").axes[0].patches] == [25, 9, 7, 3, 13, 5]
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert base64.b64decode(results._repr_html_().split("base64,")[1].split('"')[0]).startswith(b"\x89PNG")
    with pytest.raises(mirjax.InvalidArgumentError, match="did you mean 'size'"):
        results.plot(x="sizes")


@pytest.mark.parametrize("x", ["model", "size"])
def test_long_model_names_are_whole_and_overlap_nothing(x):
    names = ["SmolLM2-135M-Instruct", "Qwen3-30B-A3B-Thinking-2507-FP8", "DeepSeek-R1-Distill-Llama-70B-quantized.w8a8"]
    rows = [{"model": f"/data/runs/{name}", "size": size, "speed": 5.0} for name in names for size in (1, 2)]
    figure = draw(rows, ["model", "size"], x, ["speed"], "A sweep")
    figure.draw_without_rendering()
    (axes,) = figure.axes
    labels = axes.get_yticklabels() if x == "model" else figure.legends[0].get_texts()
    assert [label.get_text().replace("\n", "").removeprefix("model = ") for label in labels] == names
    boxes = [label.get_window_extent() for label in labels]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert all(box.count_overlaps([axes.bbox, *boxes]) == 1 for box in boxes)
    assert axes.bbox.width > 0.5 * figure.bbox.width


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_a_shipped_study_expands_to_valid_configs(path):
    study = Study.of(path)
    target = target_of(study.target)
    runs = runs_of(study, target)
    assert len(runs) == len(list(study.expand())) > 4
    assert index_of(study, target, runs)["swept"] == list(study.grid)
    for run in runs:
        config_of({name: value for name, value in run.config.items() if hasattr(mirjax.EngineConfig, name)})
    if study.target == "simulator":
        (row,) = mirjax.sweep("simulator", **runs[0].config, limit=2)
        assert row["completed"] == 2 and set(study.plot_metrics) <= set(row)


def test_the_command_runs_shards_with_overrides_and_builds_the_table(tmp_path, capsys, no_matplotlib):
    config, output = tmp_path / "study.py", f"--output={tmp_path}"
    config.write_text(
        "def get_config():\n"
        "    return {'target': lambda a, b, c: a / b + c['d'], 'c': {'d': 0}, 'grid': {'a': [1, 2], 'b': [1, 2]}}"
    )
    command = ["sweep", f"--config={config}", output, "--config.a=8", "--config.grid.b=[2,4,0]", "--config.c.d", "1"]
    assert main([*command, "--shard=1/2"]) == 0
    assert "1 done, 2 pending" in capsys.readouterr().out
    assert main([*command, "--shard=0/2"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err
    (tmp_path / "results.csv").unlink()
    assert main(["sweep", output]) == 1
    assert [row["value"] for row in csv_in(tmp_path)] == ["5.0", "3.0", ""]
    for wrong in ([*command, "--config.e=1"], [*command, "--shard=1"], command[:2], ["sweep", f"{output}/none"]):
        assert main(wrong) == 2
