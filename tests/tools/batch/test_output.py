"""The output is strict, in order, and continues from wherever it was cut."""

import json

import numpy as np
import pytest

from mirjax.tools.batch import Output, Row
from mirjax.tools.batch.rows import Rows
from mirjax.types.errors import InvalidArgumentError

ROWS = [Row(index, index + 1, f"é{index}", {"n": n}, f"h{index}") for index, n in enumerate([1, 3, 2])]


def records(row):
    return [{"prompt_index": row.index, "error": "bad" if row.index == 0 else None}] * row.fields["n"]


def run(path, rows=ROWS, settings="h", **options):
    with Output(str(path), **options) as output:
        left = list(output.begin(Rows("rows", iter(rows), False), settings))
        for row in left:
            output.put(row, records(row))
    return left, output


@pytest.fixture
def path(tmp_path):
    run(tmp_path / "out.jsonl")
    return tmp_path / "out.jsonl"


def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(path):
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size] + b"\0" * (size % 3))
        left, output = run(path, resume=True)
        lines = whole[:size].count(b"\n")
        assert left == ROWS[(lines >= 1) + (lines >= 4) + (lines >= 6) :]
        assert (path.read_bytes(), output.rows, output.failed) == (whole, 3, 1)


def test_rows_are_flushed_in_order_as_soon_as_they_can_be(path):
    whole, counts = path.read_bytes(), []
    with Output(str(path), overwrite=True) as output:
        output.begin(Rows("rows", iter(ROWS), False), "h")
        for index in (0, 2, 1):
            output.put(ROWS[index], records(ROWS[index]))
            counts.append((path.read_bytes().count(b"\n"), output.held_bytes > 0))
    assert counts == [(1, False), (1, True), (6, False)] and path.read_bytes() == whole


@pytest.mark.parametrize(
    "change, options, cause",
    [
        (bytes, {"resume": False}, "exists; give --resume"),
        (bytes, {"settings": "other"}, "other settings"),
        (bytes, {"rows": [ROWS[0], ROWS[1]._replace(digest="x")]}, "its line 2 does not answer line 2"),
        (bytes, {"rows": ROWS[:2]}, "has more rows than"),
        (lambda data: data.split(b"\n", 1)[1], {}, "lost or gained rows"),
        (lambda data: data.replace(b'"batch_format": 2', b'"batch_format": 3'), {}, "is in format 3"),
        (lambda data: data.replace(b"\n", b"\n{\n", 1), {}, "damaged at line 2"),
        (lambda data: b"My notes", {}, "not the output of a batch"),
        (lambda data: b'{"text": "Hi"}\n', {}, "not the output of a batch"),
    ],
)
def test_an_output_that_is_refused_stays_as_it_was(path, change, options, cause):
    path.write_bytes(before := change(path.read_bytes()[:-5]))
    with pytest.raises(InvalidArgumentError, match=cause):
        run(path, **{"resume": True} | options)
    assert path.read_bytes() == before


def test_two_runs_cannot_write_one_file(path):
    with Output(str(path), resume=True), pytest.raises(InvalidArgumentError, match="another run is writing"):
        Output(str(path), resume=True)


def test_a_record_is_strict_json_on_one_line_of_utf8(path):
    odd = {"text": "é\u2028\x85\udcff\n", "logits": {3: np.array([[0.5, -np.inf]], np.float32)}, "all": (float("nan"),)}
    with Output(str(path), overwrite=True) as output:
        output.begin(Rows("rows", iter(ROWS), False), "h")
        output.put(ROWS[0], [{"error": None} | odd])
    (line,) = path.read_bytes().decode().splitlines()
    record = json.loads(line, parse_constant=pytest.fail)
    assert [record[name] for name in odd] == ["é\u2028\x85\ufffd\n", {"3": [[0.5, None]]}, [None]]
