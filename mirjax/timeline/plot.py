"""Draws a timeline. Nothing here touches pyplot, so it needs no display and leaves no window open."""

import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from mirjax.timeline.records import PHASES, Lane, Pool, Records, Stretch, rows_of
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import as_float

# From Okabe and Ito's palette, whose colours most colour-blind readers can tell apart.
_COLOURS = {
    "blocked": "#777777",
    "waiting": "#cfcfcf",
    "prefill": "#e69f00",
    "decode": "#0072b2",
    "preempted": "#cc3311",
    "receiving": "#cc79a7",
    "remote": "#009e73",
}
# Counted in separate panels, since a long queue would dwarf the few requests that run.
_COUNTED = {"queued": ("preempted", "waiting", "blocked"), "running": ("decode", "prefill", "remote", "receiving")}
_PAGE_COLOURS = {"held": "#8585c2", "cached": "#d8d8f0", "host": "#00593f"}
_MOST_NAMED_ROWS = 40
# Requests share rows only if that saves this factor. A queue that backs up is clearest in the order of arrival.
_WORTH_PACKING = 8
_BINS = 800
_BESIDE: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.0, 1.0), "frameon": False, "borderaxespad": 0.2}
# Maps seconds to positions on the x axis.
Scale = Callable[[Any], np.ndarray]


class Picture(Figure):
    """A figure that a notebook shows whether or not pyplot was ever imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png")
        return buffer.getvalue()


def draw(records: Records, axis: str, between: tuple[float, float] | None, replica: int | None) -> Picture:
    lanes = [lane for lane in records.lanes if replica in (None, lane.replica)]
    if not lanes:
        raise InvalidArgumentError(f"the timeline has no replica {replica!r}; count from 0")
    if not records.stretches:
        raise InvalidArgumentError("the timeline has no requests; run some inside its block, and plot after that")
    scale = _scale(records, axis)
    low, high = _range(between) if between is not None else scale([0, records.duration_s])
    edges = np.linspace(low, high, _BINS + 1)

    places = scale([stretch[3:] for stretch in records.stretches])
    seen = {stretch.request for stretch, (a, b) in zip(records.stretches, places, strict=True) if a < high and b > low}
    bands = {
        lane: [stretch for stretch in records.stretches if stretch.lane == lane and stretch.request in seen]
        for lane in lanes
    }
    count = sum(len({stretch.request for stretch in band}) for band in bands.values())
    crowded, engines = count > _MOST_NAMED_ROWS, list(dict.fromkeys(lane.engine for lane in lanes))
    pools: dict[tuple[str, str], list[Pool]] = {}
    for pool in records.pages:
        if pool.lane in lanes:
            pools.setdefault((pool.lane.engine, pool.name), []).append(pool)

    top = max(3.6, 0.5 * len(lanes)) if crowded else max(1.8, 0.2 * (count + len(lanes)))
    count_panels = len(engines) * len(_COUNTED) if crowded else 0
    heights = [top, *[0.9] * count_panels, *[1.4] * len(pools)]
    figure = Picture(figsize=(10, sum(heights) + 0.9), dpi=100, layout="constrained")
    panels = list(figure.subplots(len(heights), sharex=True, height_ratios=heights))
    kind = "simulated" if records.simulated else "measured"
    panels[0].set_title(f"{records.title} ({kind})", parse_math=False, usetex=False, loc="left")
    panels[-1].set(xlim=(low, high), xlabel=axis)
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=axis == "steps"))
    _draw_requests(panels.pop(0), records, bands, scale, crowded=crowded)
    if crowded:
        for engine in engines:
            stretches = [stretch for lane, band in bands.items() if lane.engine == engine for stretch in band]
            for group in _COUNTED:
                _draw_counts(panels.pop(0), engine, group, stretches, scale, edges)
    for panel, same_pools in zip(panels, pools.values(), strict=True):
        _draw_pages(panel, records, same_pools, scale, edges)
    figure.align_ylabels()
    return figure


def _scale(records: Records, axis: str) -> Scale:
    if axis == "seconds":
        return lambda seconds: np.asarray(seconds, float)
    if axis != "steps":
        raise InvalidArgumentError(f"axis must be 'seconds' or 'steps', but is {axis!r:.80}")
    if len({step.engine for step in records.steps}) != 1:
        raise InvalidArgumentError("an axis of steps needs the steps of one engine; use axis='seconds'")
    times = np.ravel([(step.start_s, step.end_s) for step in records.steps])
    return lambda seconds: np.asarray(np.interp(seconds, times, (np.arange(len(times)) + 1) // 2))


def _range(between: Any) -> tuple[float, float]:
    ends = list(map(as_float, between)) if isinstance(between, list | tuple) else []
    if len(ends) != 2 or not -np.inf < ends[0] < ends[1] < np.inf:
        raise InvalidArgumentError(f"between must be a start and a later end, but is {between!r:.80}")
    return ends[0], ends[1]


def _draw_requests(panel: Any, records: Records, bands: dict[Lane, list[Stretch]], scale: Scale, crowded: bool) -> None:
    rows = {lane: rows_of(band, packed=True) for lane, band in bands.items()}
    saving = sum(map(len, rows.values())) / max(sum(len(set(lane_rows.values())) for lane_rows in rows.values()), 1)
    if not (packed := crowded and saving >= _WORTH_PACKING):
        rows = {lane: rows_of(band, packed=False) for lane, band in bands.items()}
    sizes = [max(lane_rows.values(), default=0) + 1 for lane_rows in rows.values()]
    gap, thin = max(0.6, sum(sizes) / 50), sum(sizes) > 80
    row_of, first = dict[tuple[Lane, int], float](), 0.0
    for (lane, lane_rows), size in zip(rows.items(), sizes, strict=True):
        row_of |= {(lane, request): first + row for request, row in lane_rows.items()}
        if len(records.lanes) > 1:
            name = str(lane).replace(", ", ",\n")
            panel.text(
                -0.05, first + size / 2 - 0.5, name, transform=panel.get_yaxis_transform(), ha="right", va="center"
            )
        if first:
            panel.axhline(first - 0.5 - gap / 2, color="black", linewidth=0.6)
        first += size + gap

    shown, half = [], 0.5 if thin else 0.4
    # The briefest phases go on top, where their neighbours' blurred edges do not hide them.
    for phase in ("waiting", "blocked", "decode", "preempted", "receiving", "remote", "prefill"):
        if in_phase := [stretch for band in bands.values() for stretch in band if stretch.phase == phase]:
            x, y = scale([stretch[3:] for stretch in in_phase]), np.array([row_of[stretch[:2]] for stretch in in_phase])
            corners = np.stack([x[:, [0, 0, 1, 1]], y[:, None] + [-half, half, half, -half]], axis=-1)
            style = {"facecolors": _COLOURS[phase], "linewidths": 0, "antialiased": not thin, "snap": False}
            panel.add_collection(PolyCollection(list(corners), label=phase, rasterized=thin, **style))
            if (x[:, 1] > x[:, 0]).any():
                shown.append(phase)
    keys: list[Any] = [Patch(color=_COLOURS[phase], label=phase) for phase in PHASES if phase in shown]
    if failed := [e for e in records.endings if e.finish_reason not in ("stop", "length") and e[:2] in row_of]:
        marks = scale([ending.at_s for ending in failed]), [row_of[ending[:2]] for ending in failed]
        keys += panel.plot(*marks, "x", color="black", markersize=2 if thin else 6, label="failed or\ncancelled")
    panel.legend(handles=keys, **_BESIDE)
    panel.set_ylim(first - gap - 0.4, -0.6)
    panel.set_yticks(*([[]] if crowded else [list(row_of.values()), [str(request) for _, request in row_of]]))
    if len(records.lanes) == 1:
        order = f"sharing {sizes[0]:,} rows" if packed else "in order of arrival"
        panel.set_ylabel(f"{len(row_of):,} requests,\n{order}" if crowded else "request")


def _draw_counts(
    panel: Any, engine: str, group: str, stretches: Sequence[Stretch], scale: Scale, edges: np.ndarray
) -> None:
    layers = {}
    for phase in _COUNTED[group]:
        if times := [stretch[3:] for stretch in stretches if stretch.phase == phase]:
            places = scale(times).ravel()
            order = np.argsort(places, kind="stable")
            layers[phase] = _means(places[order], np.tile([1, -1], len(times))[order].cumsum(), edges)
    _stack(panel, edges, layers, _COLOURS)
    panel.set_ylabel(f"{engine}:\n{group}" if engine else group)
    panel.set_ylim(0, max(panel.get_ylim()[1], 1))
    panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _draw_pages(panel: Any, records: Records, pools: Sequence[Pool], scale: Scale, edges: np.ndarray) -> None:
    tables = [np.array(records.pages[pool]).T for pool in pools]
    held, cached, host = (
        sum(_means(scale(table[0]), table[column], edges) for table in tables) for column in (1, 2, 3)
    )
    _stack(panel, edges, {"held": held, "cached": cached}, _PAGE_COLOURS)
    keys: list[Any] = [Patch(color=_PAGE_COLOURS[name], label=name) for name in ("cached", "held")]
    if pools[0].host_pages:
        keys.insert(0, panel.stairs(host, edges, baseline=None, color=_PAGE_COLOURS["host"], lw=1.5, label="on host"))
    size, most = sum(pool.pages for pool in pools), max(np.max(held + cached), np.max(host), 1)
    # A pool that stays nearly empty would be a flat line under its limit.
    if near := size < 3 * most:
        keys.insert(0, panel.axhline(size, color="black", linewidth=0.8, linestyle="--", label=f"pool of {size:,}"))
    else:
        keys.insert(0, Line2D([], [], linestyle="none", label=f"pool of {size:,}"))
    panel.legend(handles=keys, **_BESIDE)
    engine, name = pools[0].lane.engine, pools[0].name
    label = "pages" if name == "full" else f"{name}\npages"
    panel.set_ylabel(f"{engine}:\n{label}" if engine else label)
    panel.set_ylim(0, 1.08 * (max(most, size) if near else most))
    panel.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _stack(panel: Any, edges: np.ndarray, layers: dict[str, Any], colours: dict[str, str]) -> None:
    below = np.zeros(len(edges) - 1)
    for name, values in layers.items():
        panel.stairs(below + values, edges, baseline=below, fill=True, color=colours[name], linewidth=0, label=name)
        below = below + values


def _means(places: np.ndarray, values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The mean of a step function between each pair of `edges`, which is all that a pixel can show.

    The function is `values[i]` from `places[i]` onwards.
    """
    places = np.append(places, max(places[-1], edges[-1]))
    areas = np.concatenate([[0], np.cumsum(values * np.diff(places))])
    return np.diff(np.interp(edges, places, areas)) / np.diff(edges)
