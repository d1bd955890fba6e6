"""However a file was saved, it gives the rows of the clean one, and a bad row costs no other."""

import csv
import gzip
import io
import json
import logging
import os
import sys
import tracemalloc

import hypothesis
import pytest
from hypothesis import strategies as st

from mirjax.tools.batch import Generation, Scores, read_rows
from mirjax.types.errors import InvalidArgumentError

HEADER = "id,prompt,max_tokens,temperature,ignore_eos"
TABLE = [HEADER, 'a,"Hello, café",1200,0.5,true', 'b,"Two\nlines ""quoted""",8,,', "c,# Plain,,1.25,false"]
CLEAN = [
    ("a", {"prompt": "Hello, café", "max_tokens": 1200, "temperature": 0.5, "ignore_eos": True}),
    ("b", {"prompt": 'Two\nlines "quoted"', "max_tokens": 8}),
    ("c", {"prompt": "# Plain", "temperature": 1.25, "ignore_eos": False}),
]
OBJECTS = [json.dumps({"id": name, **fields}, ensure_ascii=False) for name, fields in CLEAN]
TEXTS = ["Hello, café", '# One; two; "three"', "  Indented"]


@pytest.fixture
def read(tmp_path):
    def read(lines, name="rows", *, end="\n", saved_as="utf-8", columns=Generation.COLUMNS, **options):
        path = tmp_path / name
        path.write_bytes("\n".join([*lines, ""]).replace("\n", end).encode(saved_as))
        return list(read_rows(path, columns, **options).iterator)

    return read


def content(rows):
    return [(row.id, row.error or row.fields) for row in rows]


def test_an_adapters_name_reads_alike_from_a_table_and_from_json(read):
    table = read(["prompt,LoRA", "Hi, Sql ", "Hi,", "Hi, ", "Hi,500", "Hi,500"], "rows.csv")
    objects = read([json.dumps({"prompt": "Hi", "lora": name}) for name in ("Sql", None, "", 500, 500.0, ["a"])])
    assert [row.fields.get("lora") for row in table] == ["Sql", None, None, "500", "500"]
    assert [row.digest for row in table] == [row.digest for row in objects[:-1]]
    assert "write an adapter's name" in objects[-1].error


def resaved(change=lambda cells: cells, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(map(change, csv.reader(TABLE)))
    return text.getvalue().splitlines()


def replaced(lines, *pairs):
    for old, new in pairs:
        assert any(old in line for line in lines)
        lines = [line.replace(old, new) for line in lines]
    return lines


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_format_is_told_by_its_content_with_any_line_end_and_byte_order_mark(read, end, saved_as):
    table, objects, texts = (read(lines, end=end, saved_as=saved_as) for lines in (TABLE, OBJECTS, TEXTS))
    assert content(table) == content(objects) == CLEAN
    assert [row.digest for row in table] == [row.digest for row in objects]
    assert [row.line for row in table] == [2, 3, 5]
    assert [row.fields for row in texts] == [{"prompt": text} for text in TEXTS]


SEMICOLONS = resaved(delimiter=";")
TABLES = {
    "semicolons": SEMICOLONS,
    "tabs": resaved(delimiter="\t"),
    "bars": resaved(delimiter="|"),
    "all quoted": resaved(quoting=csv.QUOTE_ALL),
    "columns reversed": resaved(lambda cells: cells[::-1]),
    "another column": resaved(lambda cells: [*cells, "note"]),
    "an index with no name": resaved(lambda cells: ["" if cells[0] == "id" else "7", *cells]),
    "trailing delimiters": resaved(lambda cells: [*cells, "", ""]),
    "short rows": replaced(TABLE, ("8,,", "8")),
    "spaces after commas": [
        HEADER.replace(",", ", "),
        'a, "Hello, café", 1200, 0.5, true',
        'b, "Two\nlines ""quoted""", 8, , ',
        "c, # Plain, , 1.25, false",
    ],
    "header in words": ["ID ,Prompt ,Max Tokens,TEMPERATURE,ignore-EOS", *TABLE[1:]],
    "text for prompt": replaced(TABLE, ("prompt", "Text")),
    "title": ["Questions for March,,,,", ",,,,", "Exported by,someone", "", *TABLE],
    "a title that names a column": ["Prompt", *TABLE],
    "sep line": ["sep=:", *resaved(delimiter=":")],
    "blank rows": [HEADER, "", TABLE[1], "   ", ",,,,", *TABLE[2:], ",,,,", ""],
    "joined": [*TABLE[:2], "\ufeff" + HEADER, *TABLE[2:]],
    "fenced": ["```csv", *TABLE, "```"],
    "german": replaced(SEMICOLONS, ("0.5", "0,5"), ("1.25", "1,25"), ("1200", "1.200")),
    "full-width digits": replaced(TABLE, ("0.5", "\uff10\uff0e\uff15")),
    "thousands": replaced(TABLE, ("1200", '"1,200"')),
    "floats and capitals": replaced(TABLE, ("1200", "1200.0"), ("0.5", "5E-01"), ("true", "TRUE"), ("false", " No")),
}


@pytest.mark.parametrize("name", ["rows.CSV", "rows"])
@pytest.mark.parametrize("variant", TABLES)
def test_a_table_is_read_as_spreadsheets_save_it(read, variant, name):
    assert content(read(TABLES[variant], name)) == CLEAN


@pytest.mark.parametrize(
    "lines",
    [
        ["// A note", "```json", OBJECTS[0], "  ", "\ufeff" + OBJECTS[1], "", OBJECTS[2], "```"],
        replaced(OBJECTS, ("1200", "1200.0"), (": 8", ': "8"'), ("0.5", '"0.5"'), ("true", '"True"')),
        replaced(OBJECTS, ('"prompt"', '"Prompt"'), ("max_tokens", "maxTokens"), ("é", "\\u00e9")),
        replaced(OBJECTS, ("}", ', "seed": null, "messages": null, "source": [1]}')),
    ],
    ids=["notes", "numbers", "keys", "nulls and others"],
)
def test_json_lines_are_read_as_people_write_them(read, lines):
    assert content(read(lines)) == CLEAN


def test_text_lines_lose_blank_lines_and_trailing_spaces_and_keep_their_numbers(read):
    rows = read(["", "One ", " \t", "{name} is two"])
    assert [(row.index, row.line, row.fields["prompt"]) for row in rows] == [(0, 2, "One"), (1, 4, "{name} is two")]


def test_the_flag_overrules_the_extension_which_overrules_the_content(read):
    as_texts = [{"prompt": line} for line in OBJECTS]
    assert [row.fields for row in read(OBJECTS, "rows.txt")] == as_texts
    assert [row.fields for row in read(OBJECTS, "rows.jsonl", form="text")] == as_texts
    assert content(read(resaved(delimiter="\t"), "unicode text.txt", saved_as="utf-16")) == CLEAN
    assert [row.fields["prompt"] for row in read(["audio, text, video"])] == ["audio, text, video"]


def test_with_one_column_a_comma_is_part_of_the_text(read):
    assert [row.fields["prompt"] for row in read(["prompt", "Yes, no; maybe", '"A, b"'])] == ["Yes, no; maybe", "A, b"]


def test_cells_hold_lists_as_json_or_as_pandas_writes_them(read):
    rows = read(
        [
            "messages;token_ids;stop;logit_bias",
            "[{'role': ' User', 'content': 'Hi'}];;[END];",
            ';[1, 2.0];"[""a"", ""b""]";{"5": "-inf"}',
        ]
    )
    assert [row.fields for row in rows] == [
        {"messages": [{"role": "user", "content": "Hi"}], "stop": "[END]"},
        {"token_ids": [1, 2], "stop": ["a", "b"], "logit_bias": {5: float("-inf")}},
    ]


def test_a_continuation_keeps_its_spaces(read):
    rows = read(["prompt,continuation", "France: , Paris", "A, "], columns=Scores.COLUMNS)
    assert [list(row.fields.values()) for row in rows] == [["France: ", " Paris"], ["A", " "]]


@hypothesis.settings(max_examples=60, deadline=None, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(st.lists(st.text('a ,;"\n\té#', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_whatever_the_csv_module_writes_comes_back(read, prompts, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([("id", "prompt"), *enumerate(prompts)])
    assert [row.fields["prompt"] for row in read([text.getvalue()], "rows.csv")] == prompts


@pytest.mark.parametrize(
    "line, cause",
    [
        ('x,"Never closed,8,0,true', "a quote is not closed"),
        ('x,"Hi" he said,8,0,true', "a quote is not closed"),
        ("x,Yes, no,8,0,true", "it has 6 cells, but the header has 5"),
        ("Total,,1208,,", "it has no prompt or messages or token_ids"),
        ("x,Hi,many,,", "max_tokens is 'many'"),
        ("x,Hi,2.000,,", "max_tokens is '2.000'"),
        ('x,Hi,,"1,200",', "temperature is '1,200'"),
        ("x,Hi,,#DIV/0!,", "temperature is '#DIV/0!'"),
        ("x,Hi,,,perhaps", "ignore_eos is 'perhaps'"),
        ('{"prompt": "Hi",}', "it is not JSON"),
        ('"Hi"', "is not a JSON object"),
        ('{"prompt": 5}', "prompt is 5"),
        ('{"prompt": null, "text": "Hi"}', "it has no prompt"),
        ('{"prompt": "Hi", "Prompt": "Ho"}', "it gives prompt twice"),
        ('{"prompt": "Hi", "token_ids": [1]}', "it has both prompt and token_ids"),
        ('{"messages": [1, 2]}', "messages is [1, 2]"),
        ('{"token_ids": [1.5]}', "an item of token_ids is 1.5"),
        ('{"prompt": "Hi", "id": [1]}', "id is a list"),
        pytest.param('{"prompt": "Hi", "tools": ' + "[" * 100_000, "it is not JSON", id="deep"),
    ],
)
@pytest.mark.parametrize("place", [1, 3])
def test_a_bad_row_has_its_line_number_and_costs_no_other(read, line, cause, place):
    lines = [*TABLE] if line[0] not in '{"' else ["", *OBJECTS]
    lines.insert(place + 1, line)
    rows = read(lines)
    bad = rows.pop(place)
    assert cause in bad.error and bad.line == "\n".join(lines[: place + 1]).count("\n") + 2
    assert content(rows) == CLEAN


@pytest.mark.parametrize("most_chars", [200, 100_000])
def test_a_quote_that_never_closes_costs_only_its_row(read, most_chars):
    rows = read(["id,prompt", 'x,"Open', *(f"{index},Row" for index in range(100))], most_chars=most_chars)
    assert "a quote is not closed" in rows[0].error
    assert content(rows[1:]) == [(str(index), {"prompt": "Row"}) for index in range(100)]


@pytest.mark.parametrize(
    "name, before, huge, after",
    [
        ("rows.txt", "", "a" * 100, "Next"),
        ("rows.jsonl", '{"prompt": "', "a" * 100, '"}\n{"prompt": "Next"}'),
        ("rows.csv", 'id,prompt\nx,"', "a" * 100, '\nand more"\ny,Next'),
        ("rows.csv", 'id,prompt\nx,"', "a" * 99 + "\n", '"\ny,Next'),
    ],
    ids=["text", "json", "a long line in a cell", "a cell of many lines"],
)
def test_a_huge_row_is_refused_without_being_held(tmp_path, name, before, huge, after):
    (tmp_path / name).write_text(before + huge * 50_000 + "\n" * (not before) + after)
    tracemalloc.start()
    try:
        bad, good = read_rows(tmp_path / name, Generation.COLUMNS, most_chars=1000).iterator
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert "longer than 1,000 characters" in bad.error and "--max_row_chars" in bad.error
    assert good.fields == {"prompt": "Next"}


def test_a_row_may_be_as_long_as_the_limit_which_is_past_that_of_the_csv_module(read):
    rows = read(["prompt", "a" * 200_000, "a" * 200_001], most_chars=200_000)
    assert [row.error is None for row in rows] == [True, False]


def test_windows_1252_is_never_guessed(read):
    rows = read(TABLE, saved_as="cp1252")
    assert "give --input_encoding, such as cp1252" in rows[0].error and content(rows[1:]) == CLEAN[1:]
    assert content(read(TABLE, saved_as="cp1252", encoding="cp1252")) == CLEAN
    assert content(read(TABLE, saved_as="utf-8-sig", encoding="cp1252")) == CLEAN


def test_an_unknown_field_is_named_once(read, caplog):
    with caplog.at_level(logging.WARNING, "mirjax"):
        read(["prompt,temprature", "Hi,0", "Ho,0"])
    (message,) = caplog.messages
    assert "'temprature'" in message and "did you mean 'temperature'" in message


@pytest.mark.parametrize(
    "name, data, cause",
    [
        ("rows.csv", b"", "holds no rows"),
        ("rows.csv", b"id,prompt\n,\n", "holds no rows"),
        ("rows.csv", b"id,question\n" + b"1,Hi\n" * 30, "no header names a column prompt"),
        ("rows.csv", b"prompt,Prompt\nHi,Ho", "line 1 has two columns prompt"),
        ("rows.json", b'[\n  {"prompt": "Hi"}\n]', "it is one JSON array"),
        ("rows", "Hello\nthere".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("rows.jsonl.gz", gzip.compress(b"{}", mtime=0), "compressed with gzip"),
        ("rows.xlsx", b"PK\x03\x04", "a workbook"),
    ],
)
def test_a_file_that_cannot_be_read_at_all_says_why(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidArgumentError, match=cause):
        read_rows(tmp_path / name, Generation.COLUMNS)


@pytest.mark.parametrize("start, more", [("", "{}\n"), ("", '{{"prompt": "{}"}}\n'), ("id,prompt\n", '1,"{}"\n')])
def test_a_row_from_a_pipe_needs_nothing_that_follows_it(monkeypatch, start, more):
    out, into = os.pipe()
    with open(out) as stdin, open(into, "w", buffering=1) as writer:
        # A read that would wait now fails.
        os.set_blocking(out, False)
        monkeypatch.setattr(sys, "stdin", stdin)
        writer.write(start + more.format("One"))
        rows = read_rows(None, Generation.COLUMNS)
        assert rows.pipe and next(rows.iterator).fields == {"prompt": "One"}
        writer.write(more.format("Two"))
        assert next(rows.iterator).fields == {"prompt": "Two"}


def test_a_prompt_that_names_columns_is_no_header(read):
    texts = ["What is JAX?", "Name a colour.", "Define these: token, prompt, temperature", "Last one"]
    assert [row.fields["prompt"] for row in read(texts)] == texts
    rows = read(["prompt", *texts], "rows.csv")
    assert [row.line for row in rows] == [2, 3, 4, 5] and rows[0].fields == {"prompt": texts[0]}


def test_a_list_on_the_first_line_costs_only_that_row(read):
    bad, *rest = read(['[{"role": "user", "content": "x"}]', *OBJECTS], "rows.jsonl")
    assert bad.error and content(rest) == CLEAN


def test_a_row_with_a_number_for_its_id_is_the_same_in_any_format(read):
    (ours,), (theirs,) = read(['{"id": 1, "prompt": "a"}']), read(["id,prompt", "1,a"])
    assert ours.digest == theirs.digest


@pytest.mark.parametrize(
    "lines",
    [
        ["id,job,type", "1,writer,text", "2,painter,image"],
        ["id,job,type", "a,painter,image", "b,Prompt,text"],
        ["id,job,type", "", "a,writer,text"],
        ["Jobs in March", "", "id,job,type", "a,text,"],
        [",job,type", "0,writer,text"],
        ["id,job,", "1,writer,text"],
        ["id;job;type", "a;audio, text, video;b"],
        ["id,note", 'a,"Two lines, of', "text", 'and more"'],
        ["field,type", "id,text"],
        ["type", "text", "image"],
        ["id, job, type", "a1,writer,text"],
        ["#id,job,type", "a,writer,text"],
        ["# id, job, type", "a,writer,text"],
        ["# of items,job,type", "3,writer,text"],
        [",type", "0,text", "1,image"],
        ["id,job,", "a,writer,text"],
        ['"job","type"', '"r1","writer","text"'],
        ["job,type", "writer,prompt"],
        ["id,body", '1,"line one', "", "text", 'more"'],
        ["id,body", '1,"line one', "prompt", 'more"'],
        ["question", "Compare image, text, audio", "Why?"],
    ],
    ids=lambda lines: "/".join(lines),
)
def test_a_row_that_holds_the_name_of_a_column_is_no_header(read, lines):
    with pytest.raises(InvalidArgumentError, match=r"no header names a column prompt.* could be a row under line"):
        read([*lines, lines[-1]], "rows.csv")


@pytest.mark.parametrize(
    "lines",
    [
        ["Questions, March 2024", "prompt,label", "Hi,a"],
        ["# Exported: Jan 5, 2024", "# Source: here", "text,label", "Hi,a"],
        ["Exported by,someone", "text,label,source", "Hi,a,b"],
        ["Exported by,someone", "", "id,prompt", "1,Hi"],
        ["Questions", "", "prompt", "Hi"],
        ["# Exported: today", "prompt", "Hi"],
        ["Questions", "prompt,2024", "Hi,a"],
        ["text,label", "Hi,prompt"],
        ["Survey, text, March", "id,prompt", "1,Hi"],
        ["Prompt", "id, prompt", "1, Hi"],
        ["Format,text", "id,prompt,label", "1,Hi,a"],
        ["# columns: id, prompt, seed", "# By Ann", "prompt,label", "Hi,a"],
        ["# id, prompt", "1, Hi"],
        ["#,prompt", "1,Hi"],
        ["My prompts", "prompt", "Hi"],
        ["Prompts, March", "id, prompt", "1, Hi"],
        ["Report\tMarch", "id,prompt", "1,Hi"],
        ["Report\tMarch", "text,label", "Hi,a"],
        ["My texts,,", "text,label,source", "Hi,a,b"],
        ["Exported,2026-01-01", "prompt,label", "Hi,a"],
        ["Author,Ann", "", "prompt,label", "Hi,a"],
        ['For 5" screens', "id,prompt", "1,Hi"],
    ],
    ids=lambda lines: "/".join(lines),
)
def test_a_title_that_is_no_row_of_the_table_is_passed_over(read, lines):
    assert [row.fields for row in read(lines, "rows.csv")] == [{"prompt": "Hi"}]


@pytest.mark.parametrize(
    ("name", "data", "encoding"),
    [
        ("rows.txt", b"One\nTw\xe2\x82\nThree", "utf-8"),
        ("rows.jsonl", b'{"text": "One"}\n{"text": "Two", "note": "\xff"}\n{"text": "Three"}', "utf-8"),
        ("rows.csv", b'prompt,note\nOne,\nTwo,"a\n\xff"\nThree,', "utf-8"),
        ("rows.txt", b"One\nTw\x81\nThree", "cp1252"),
        ("rows.txt", "One\nTw\ud800\nThree".encode("utf-16", "surrogatepass"), "utf-8"),
    ],
)
@pytest.mark.parametrize("chunk", [1, 1 << 16])
def test_a_byte_that_cannot_be_decoded_fails_its_row_alone(tmp_path, monkeypatch, name, data, encoding, chunk):
    monkeypatch.setattr("mirjax.formats.lines._CHUNK", chunk)
    (tmp_path / name).write_bytes(data)
    first, bad, last = read_rows(tmp_path / name, Generation.COLUMNS, encoding=encoding).iterator
    assert [first.fields, last.fields] == [{"prompt": "One"}, {"prompt": "Three"}] and "not valid" in bad.error


def test_a_line_end_or_a_character_may_fall_between_two_reads(read, monkeypatch):
    monkeypatch.setattr("mirjax.formats.lines._CHUNK", 1)
    rows = read(TABLE, "rows.csv", end="\r\n", saved_as="utf-8-sig")
    assert content(rows) == CLEAN and [row.line for row in rows] == [2, 3, 5]


def test_a_replacement_character_that_the_file_holds_is_text(read):
    assert read(["a\ufffd"])[0].fields == {"prompt": "a\ufffd"}


def test_utf_16_with_no_byte_order_mark_needs_its_byte_order(read):
    assert content(read(TABLE, saved_as="utf-16-le", encoding="utf-16-le")) == CLEAN
    with pytest.raises(InvalidArgumentError, match="such as utf-16-le"):
        read(TABLE, saved_as="utf-16-le", encoding="utf-16")
