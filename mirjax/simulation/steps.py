"""The work in one step, counted the same way for a simulated plan and a measured one."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.formats.json_lines import json_object
from mirjax.output_guard import output_file, starts_with, write_file
from mirjax.scheduler import Plan, Result, Results
from mirjax.simulation.lines import FilePath, at_line, read_lines, require_decoded
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_float

FORMAT_VERSION = 1


class Step(NamedTuple):
    """What a step did. Each count is a sum over its trips.

    Attributes:
        trips: Passes through the model.
        tokens: Positions computed.
        samples: Positions whose logits were computed.
        attended: Pairs of a query and a key that it sees.
        read_tokens: Positions whose K and V were read; a span reads its context once a trip.
        copied_tokens: Slots in the pages copied within the device.
        host_tokens: Slots in the pages moved to or from the host.
        seconds: How long it took, if it was measured.
    """

    trips: int
    tokens: int
    samples: int
    attended: int
    read_tokens: int
    copied_tokens: int = 0
    host_tokens: int = 0
    seconds: float = 0.0

    @staticmethod
    def of(config: ResolvedConfig, plan: Plan, seconds: float = 0.0, results: Sequence[Result] | None = None) -> "Step":
        """Without `results`, each span is taken to give all its samples, as it does unless a stop token comes."""
        spans, context = plan.spans, config.max_model_len
        samples = spans.samples if results is None else Results.of(results).counts
        passes = np.maximum(samples, 1)
        counts = spans.lengths + passes - 1
        ends = spans.starts + counts
        host = sum(max(move.source, move.target) >= config.num_pages for move in plan.moves)
        return Step(
            trips=int(passes.max(initial=0)),
            tokens=int(counts.sum()),
            samples=int(samples.sum()),
            # A position attends to all up to itself, and each pass reads one more than the pass before it.
            attended=_keys_seen(ends, counts, context),
            read_tokens=_keys_seen(ends, passes, context),
            copied_tokens=(len(plan.moves) - host) * config.page_size,
            host_tokens=host * config.page_size,
            seconds=seconds,
        )


def _keys_seen(ends: np.ndarray, counts: np.ndarray, context: int) -> int:
    """By the last `counts` positions before `ends`, in all. Past a context that slides, each sees just that many."""
    past = np.minimum(np.maximum(ends - context, 0), counts)
    ends, counts = ends - past, counts - past
    return int(past.sum() * context + counts @ (2 * ends - counts + 1) // 2)


def write_steps(path: FilePath, steps: Iterable[Step]) -> None:
    """Writes JSON Lines. Each line has the format's version, so files can be joined end to end."""
    records = ({"format_version": FORMAT_VERSION, **step._asdict()} for step in steps)
    lines = (json.dumps(record, allow_nan=False, default=np.generic.item) + "\n" for record in records)
    write_file(steps_file("path", path), "".join(lines).encode())


def steps_file(name: str, path: FilePath) -> Path:
    """Checks a path for steps. They replace only earlier steps."""
    ours = starts_with(rb'\{"format_version": \d+, "trips": ')
    return output_file(name, path, replaces=ours, advice="it holds no measured steps, so remove it or name another")


def read_steps(path: FilePath) -> list[Step]:
    steps = []
    for number, line in read_lines(path):
        with at_line(path, number):
            steps.append(_step(json_object(require_decoded(line))))
    if not steps:
        raise InvalidArgumentError(f"{path} holds no steps; record some with mirjax bench --record_steps")
    return steps


def _step(fields: dict[str, Any]) -> Step:
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        raise InvalidArgumentError(
            f"format_version is {version!r}, but measured steps have {FORMAT_VERSION}; record them again"
        )
    for name in Step._fields:
        if not 0 <= as_float(fields.get(name)) < math.inf:
            raise InvalidArgumentError(
                f"{name} is {fields.get(name)!r}, not a number of at least 0; correct or remove the line"
            )
    return Step(*(fields[name] for name in Step._fields))
