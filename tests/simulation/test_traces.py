import gzip
import json
import re

import pytest

from mirjax.simulation import Block, TraceRequest, read_trace
from mirjax.types.errors import InvalidArgumentError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
ROWS = ["2024-03-20 23:59:58.5000000,1374,44", "2024-03-21 00:00:01.7500000,96,109"]
AZURE = [TraceRequest(0, 1374, 44), TraceRequest(3.25, 96, 109)]


def mooncake(**fields):
    return json.dumps({"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]} | fields)


@pytest.fixture
def write(tmp_path):
    def write(*lines, end="\n", encoding="utf-8"):
        path = tmp_path / "trace"
        path.write_bytes("".join(line + end for line in lines).encode(encoding))
        return path

    return write


def test_a_mooncake_id_is_512_tokens_and_the_last_is_the_rest(write):
    path = write(mooncake(), mooncake(timestamp=1500, input_length=1024, output_length=7, hash_ids=[0, 2]))
    assert read_trace(path) == [
        TraceRequest(0, 600, 5, [Block(0, 512), Block(1, 88)]),
        TraceRequest(1.5, 1024, 7, [Block(0, 512), Block(2, 512)]),
    ]


def test_an_id_is_the_same_as_a_number_and_as_text(write):
    first, second = read_trace(write(mooncake(hash_ids=[7, 8]), mooncake(hash_ids=["7", 8.0])))
    assert first.blocks == second.blocks


def test_a_mooncake_trace_is_read_with_notes_and_numbers_in_other_forms(write):
    other = mooncake(timestamp="20", input_length=600.0, output_length="5", source="web")
    assert read_trace(write("// A note", "```", mooncake(), " ", other, "```")) == read_trace(
        write(mooncake(), mooncake(timestamp=20))
    )


def test_block_tokens_reads_a_trace_of_smaller_blocks(write):
    [request] = read_trace(write(mooncake(input_length=20)), block_tokens=16)
    assert request.blocks == (Block(0, 16), Block(1, 4))


def test_requests_come_in_the_order_of_arrival_from_zero(write):
    times = [9000, 7000, 7000]
    path = write(*(mooncake(timestamp=time, output_length=place) for place, time in enumerate(times, start=1)))
    assert [(each.arrival_s, each.output_tokens) for each in read_trace(path)] == [(0, 2), (0, 3), (2, 1)]


def test_a_request_with_no_output_samples_one_token(write):
    assert read_trace(write(mooncake(output_length=0)))[0].output_tokens == 1
    assert read_trace(write(HEADER, "2024-03-20 10:00:00,8,0"))[0].output_tokens == 1


@pytest.mark.parametrize("end", ["\r\n", "\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_formats_are_read_with_any_line_end_and_encoding(write, end, encoding):
    assert read_trace(write(HEADER, *ROWS, end=end, encoding=encoding)) == AZURE
    requests = read_trace(write(mooncake(), "", mooncake(timestamp=20), end=end, encoding=encoding))
    assert [each.arrival_s for each in requests] == [0, 0.02]


@pytest.mark.parametrize(
    "lines",
    [
        [line.replace(",", ";") for line in (HEADER, *ROWS)],
        [line.replace(",", "\t") for line in (HEADER, *ROWS)],
        ["Requests in March", "", HEADER, ROWS[0], ",,", "# a note", ROWS[1]],
        [HEADER, ROWS[0], "\ufeff" + HEADER, ROWS[1]],
        [HEADER + ",,", ROWS[0] + ",,", ROWS[1] + ",,"],
        [
            "id,generated_tokens,Context Tokens,Timestamp",
            "a,44,1374,2024-03-20 10:00:00",
            "b,109,96,2024-03-20 10:00:03.25",
        ],
        [HEADER, '2024-03-20T10:00:00Z,"1,374",44.0', "2024-03-20T12:00:03.25+02:00, 96, 1.09E+02"],
        [HEADER, "3/20/2024 11:59:58.5 PM,1374,44", "3/21/2024 12:00:01.75 AM,96,109"],
        [HEADER.replace(",", ";"), "20.03.2024 23:59:58,5;1.374;44", "21.03.2024 00:00:01,75;96;109"],
        [HEADER, "20 Mar 2024 23:59:58.5,1374,44", '"March 21, 2024 00:00:01.75",96,109'],
        ["sep=;", *(line.replace(",", ";") for line in (HEADER, *ROWS))],
        ["```csv", *(line.replace(",", ", ") for line in (HEADER, *ROWS)), "```"],
        [HEADER + ",note", ROWS[0] + ',"two', 'lines"', ROWS[1] + ","],
    ],
    ids=[
        *("semicolons", "tabs", "title", "joined", "empty columns", "other columns", "zones", "american", "german"),
        *("month names", "sep line", "pasted", "a note of two lines"),
    ],
)
def test_an_azure_trace_is_read_as_spreadsheets_save_it(write, lines):
    assert read_trace(write(*lines)) == AZURE


@pytest.mark.parametrize(
    "line, cause",
    [
        (mooncake()[:-5], "it is not JSON"),
        ("[1, 2]", "is not a JSON object"),
        ('{"timestamp": 0, "hash_ids": []}', "it has no input_length or output_length"),
        (mooncake(timestamp="noon"), "timestamp is 'noon'"),
        (mooncake(timestamp=float("nan")), "timestamp is nan"),
        (mooncake(input_length=-1), "input_length is -1"),
        (mooncake(input_length=600.5), "input_length is 600.5"),
        (mooncake(output_length=True), "output_length is True"),
        (mooncake(output_length=None), "output_length is None"),
        (mooncake(hash_ids=[[0], 1]), "hash_ids is [[0], 1]"),
        (mooncake(hash_ids=[0]), "it has 1 hash_ids, but 600 tokens in blocks of 512 need 2"),
    ],
)
def test_a_bad_mooncake_line_is_named_by_its_number(write, line, cause):
    path = write(mooncake(), "", "# blank lines and comments count", line, mooncake())
    with pytest.raises(InvalidArgumentError, match=re.escape(f"{path}, line 4: ") + ".*" + re.escape(cause)):
        read_trace(path)


@pytest.mark.parametrize(
    "line, cause",
    [
        ("2024-03-21 00:00:00,5", "GeneratedTokens is ''"),
        ("2024-03-21 00:00:00,1,374,5", "it has 4 cells, but the header has 3"),
        ("2024-03-21 00:00:00,many,5", "ContextTokens is 'many'"),
        ("2024-03-21 00:00:00,,5", "ContextTokens is ''"),
        ("2024-03-21 00:00:00,2.000,5", "ContextTokens is '2.000', which is no clear count"),
        ("2024-03-21 00:00:00,1.26E+05,5", "ContextTokens is '1.26E+05', which is no clear count"),
        ("2024-03-21 00:00:00,8,-5", "GeneratedTokens is '-5'"),
        ("2024-02-30 00:00:00,8,5", "TIMESTAMP is '2024-02-30 00:00:00'"),
        ("59:58.5,8,5", "TIMESTAMP is '59:58.5'"),
    ],
)
def test_a_bad_azure_line_is_named_by_its_number(write, line, cause):
    path = write(HEADER, ROWS[0], "", line, ROWS[1], end="\r\n")
    with pytest.raises(InvalidArgumentError, match=re.escape(f"{path}, line 4: {cause}")):
        read_trace(path)


def test_dates_that_could_start_with_the_day_or_the_month_are_refused_only_if_it_matters(write):
    one_day = write(HEADER, "01/02/2024 10:00:00,8,5", "01/02/2024 10:00:07,8,5")
    assert read_trace(one_day)[1].arrival_s == 7
    with pytest.raises(InvalidArgumentError, match=r"line 3: .* may start with the day or the month"):
        read_trace(write(HEADER, "01/02/2024 10:00:00,8,5", "02/02/2024 10:00:00,8,5"))


def test_a_header_that_lacks_a_column_names_it(write):
    with pytest.raises(InvalidArgumentError, match=r"line 2: .* one column each for GeneratedTokens;"):
        read_trace(write("A title", "TIMESTAMP,ContextTokens", "2024-03-21 00:00:00,5"))


@pytest.mark.parametrize("lines", [[], ["", " "], [HEADER]])
def test_a_file_with_no_requests_is_refused(write, lines):
    with pytest.raises(InvalidArgumentError, match="holds no requests"):
        read_trace(write(*lines))


def test_a_file_that_is_missing_or_packed_says_so(tmp_path):
    path = tmp_path / "trace.jsonl.gz"
    with pytest.raises(InvalidArgumentError, match=r"cannot read .*trace\.jsonl\.gz"):
        read_trace(path)
    path.write_bytes(gzip.compress(mooncake().encode()))
    with pytest.raises(InvalidArgumentError, match="compressed with gzip"):
        read_trace(path)


def test_a_byte_that_cannot_be_decoded_is_named_by_its_line(write):
    """Two ids that differed only in such bytes would otherwise be one, and share their prefix."""
    lines = [mooncake(hash_ids=[0, "?"]).replace("?", letter) for letter in "éè"]
    with pytest.raises(InvalidArgumentError, match="line 2: it is not valid utf-8"):
        read_trace(write("# Café", *lines, encoding="cp1252"))
    with pytest.raises(InvalidArgumentError, match="line 3: it is not valid utf-8"):
        read_trace(write("Café", HEADER + ",note", ROWS[0] + ",é", encoding="cp1252"))
