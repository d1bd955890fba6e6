"""Readers of public request traces."""

import dataclasses
import itertools

from mirjax.simulation.lines import FilePath, read_lines
from mirjax.simulation.traces.azure import read_azure
from mirjax.simulation.traces.mooncake import read_mooncake
from mirjax.simulation.workload import TraceRequest
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import is_integer


def read_trace(path: FilePath, *, block_tokens: int = 512) -> list[TraceRequest]:
    """The requests of a Mooncake or an Azure trace, in the order of arrival and from 0 seconds.

    The format is detected from the content, not the file's name. Each Mooncake hash id stands for `block_tokens`
    tokens.
    """
    if not is_integer(block_tokens) or block_tokens < 1:
        raise InvalidArgumentError(f"block_tokens must be an integer of at least 1, but is {block_tokens!r}")
    lines = read_lines(path)
    requests = []
    if first := next(lines, None):
        rows = itertools.chain([first], lines)
        is_json = first[1].lstrip().startswith(("{", "["))
        requests = read_mooncake(path, rows, block_tokens) if is_json else read_azure(path, rows)
    if not requests:
        raise InvalidArgumentError(f"{path} holds no requests; give a Mooncake or an Azure trace with at least one")
    requests.sort(key=lambda request: request.arrival_s)
    start = requests[0].arrival_s
    if not start:
        return requests
    return [dataclasses.replace(request, arrival_s=request.arrival_s - start) for request in requests]
