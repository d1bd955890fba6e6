"""Mooncake's JSON Lines: a time in milliseconds, two lengths, and an id for each block of the prompt."""

import math
import re
from typing import Any

from mirjax.formats.json_lines import json_object
from mirjax.formats.spellings import plain_name
from mirjax.simulation.lines import FilePath, Lines, at_line, require_decoded
from mirjax.simulation.traces.fields import output_count, token_count
from mirjax.simulation.workload import Block, TraceRequest
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_float

_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")
_INTEGER = re.compile(r"0|-?[1-9]\d{0,99}")


def read_mooncake(path: FilePath, lines: Lines, block_tokens: int) -> list[TraceRequest]:
    requests = []
    for number, line in lines:
        with at_line(path, number):
            requests.append(_request(json_object(require_decoded(line)), block_tokens))
    return requests


def _request(fields: dict[str, Any], block_tokens: int) -> TraceRequest:
    fields = {plain_name(key): value for key, value in fields.items()}
    if missing := [key for key in _KEYS if plain_name(key) not in fields]:
        raise InvalidArgumentError(f"it has no {' or '.join(missing)}; give each request {', '.join(_KEYS)}")
    time, prompt, output, ids = (fields[plain_name(key)] for key in _KEYS)
    length = token_count("input_length", prompt)
    return TraceRequest(
        _seconds(time), length, output_count("output_length", output), _blocks(ids, length, block_tokens)
    )


def _seconds(timestamp: Any) -> float:
    try:
        milliseconds = float(timestamp) if isinstance(timestamp, str) else as_float(timestamp)
    except ValueError:
        milliseconds = math.nan
    if not math.isfinite(milliseconds):
        raise InvalidArgumentError(f"timestamp is {timestamp!r:.60}; write a number of milliseconds")
    return milliseconds / 1000


def _blocks(ids: Any, length: int, block_tokens: int) -> list[Block]:
    if not isinstance(ids, list) or not all(type(hash_id) in (int, float, str) for hash_id in ids):
        raise InvalidArgumentError(f"hash_ids is {ids!r:.60}; write a list of numbers or strings")
    starts = range(0, length, block_tokens)
    if len(ids) != len(starts):
        raise InvalidArgumentError(
            f"it has {len(ids)} hash_ids, but {length} tokens in blocks of {block_tokens} need {len(starts)}; "
            "correct the line, or give read_trace the block_tokens of this trace"
        )
    return [
        Block(_name(hash_id), min(block_tokens, length - start)) for hash_id, start in zip(ids, starts, strict=True)
    ]


def _name(hash_id: int | float | str) -> int | float | str:
    """`7`, `7.0` and `"7"` are one id."""
    if isinstance(hash_id, str):
        return int(hash_id) if _INTEGER.fullmatch(hash_id) else hash_id
    return int(hash_id) if hash_id % 1 == 0 else hash_id
