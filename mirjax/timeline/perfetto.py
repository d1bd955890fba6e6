"""A timeline in Chrome's trace event format: a process for each lane, with its requests, steps and page counters."""

from collections.abc import Iterator
from typing import Any

from mirjax.timeline.records import Lane, Records, rows_of

FORMAT_VERSION = 1
# Above this many requests, they share tracks, since a viewer shows only a limited number at a time.
_MOST_TRACKS = 200
_STEPS = 1


def trace_of(records: Records) -> dict[str, Any]:
    events = [
        {"pid": pid, **event} for pid, lane in enumerate(records.lanes, start=1) for event in _events(records, lane)
    ]
    about = {"format_version": FORMAT_VERSION, "title": records.title, "simulated": records.simulated}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


def _events(records: Records, lane: Lane) -> Iterator[dict[str, Any]]:
    title = f"{lane} (simulated)" if records.simulated else str(lane)
    yield {"ph": "M", "name": "process_name", "args": {"name": title}}
    yield {"ph": "M", "name": "thread_name", "tid": _STEPS, "args": {"name": "steps"}}
    for step in records.steps:
        if step.engine == lane.engine:
            tokens = {"prefill_tokens": step.prefill_tokens, "decode_tokens": step.decode_tokens}
            yield _slice("step", _STEPS, step.start_s, step.end_s, tokens)

    stretches = [stretch for stretch in records.stretches if stretch.lane == lane]
    packed = len({stretch.request for stretch in stretches}) > _MOST_TRACKS
    tracks = {request: _STEPS + 1 + row for request, row in rows_of(stretches, packed=packed).items()}
    for tid, request in {tid: request for request, tid in tracks.items()}.items():
        name = "requests" if packed else f"request {request}"
        yield {"ph": "M", "name": "thread_name", "tid": tid, "args": {"name": name}}
    facts = {
        ending.request: dict(zip(ending._fields[3:], ending[3:], strict=True))
        for ending in records.endings
        if ending.lane == lane
    }
    for stretch in sorted(stretches, key=lambda stretch: stretch.start_s):
        about = {"request": stretch.request, **facts.get(stretch.request, {})}
        yield _slice(stretch.phase, tracks[stretch.request], stretch.start_s, stretch.end_s, about)

    for pool, uses in records.pages.items():
        if pool.lane != lane:
            continue
        for use in uses:
            counts = {"held": use.held, "cached": use.cached} | ({"host": use.host} if pool.host_pages else {})
            yield {"ph": "C", "name": f"{pool.name} pages", "ts": _microseconds(use.at_s), "args": counts}


def _slice(name: str, tid: int, start_s: float, end_s: float, about: dict[str, Any]) -> dict[str, Any]:
    start, end = _microseconds(start_s), _microseconds(end_s)
    return {"ph": "X", "name": name, "tid": tid, "ts": start, "dur": end - start, "args": about}


def _microseconds(seconds: float) -> int:
    """Rounds to whole microseconds, since a viewer drops a slice that overlaps its neighbour by a rounding error."""
    return round(seconds * 1e6)
