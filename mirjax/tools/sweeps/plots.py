"""Plots a sweep: a panel for each metric against one swept field, a series for each other field, seeds averaged."""

import collections
import io
import itertools
import math
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from mirjax.tools.sweeps.table import Row, shown
from mirjax.types.errors import MirjaxError

_MOST_TICKS = 10
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "figure.constrained_layout.h_pad": 0.1,
    "figure.constrained_layout.w_pad": 0.12,
}
# These stay distinct under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_MARKERS, _DASHES, _HATCHES = "osD^v", ("-", "--", ":", "-."), ("", "//", "..", "xx")


class NoMatplotlibError(MirjaxError, ImportError):
    """The `plot` extra is not installed."""


def draw(rows: Sequence[Row], swept: Sequence[str], x: str, metrics: Sequence[str], title: str) -> Any:
    """A matplotlib figure of `metrics` against the field `x`."""
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise NoMatplotlibError("plots need matplotlib; install mirjax[plot]") from error

    names = _series_fields(rows, swept, x)
    series = collections.defaultdict(list)
    for row in rows:
        series[", ".join(f"{name} = {_label(name, row[name])}" for name in names)].append(row)
    across = math.ceil(len(metrics) / (down := math.ceil(len(metrics) / 3)))
    if len({tuple(row[name] for name in (x, *names)) for row in rows}) < len(rows):
        title += "; mean and range over seeds"
    longest = max(map(len, series))
    legend_columns = max(1, min(len(series), across * 48 // (longest + 8)))
    legend_rows = math.ceil(len(series) / legend_columns) if names else 0
    height = 3.1 * down + 0.4 + 0.25 * legend_rows
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(4.2 * across, 6), height), layout="constrained")
        for index, metric in enumerate(metrics):
            _panel(figure.add_subplot(down, across, index + 1), rows, series, x, metric)
        figure.suptitle(textwrap.fill(shown(title), max(45 * across, 60)), fontsize=11)
        if names:
            axes = figure.axes[0]
            handles = axes.containers if axes.patches else axes.lines
            figure.legend(handles, list(series), loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def as_png(figure: Any) -> bytes:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _series_fields(rows: Sequence[Row], swept: Sequence[str], x: str) -> list[str]:
    """The swept fields that tell series apart. One that earlier fields determine is left out."""

    def groups(names: Sequence[str]) -> int:
        return len({tuple(row[name] for name in names) for row in rows})

    names = [x]
    for name in swept:
        if name != "seed" and groups([*names, name]) > groups(names):
            names.append(name)
    return names[1:]


def _panel(axes: Any, rows: Sequence[Row], series: dict[str, list[Row]], x: str, metric: str) -> None:
    values = list(dict.fromkeys(row[x] for row in rows))
    numeric = all(map(is_number, values))
    values = sorted(values) if numeric else values
    places = _places(axes, values) if numeric else list(range(len(values)))
    labels = [textwrap.fill(_label(x, value), 24) for value in values]
    if not numeric or len(values) <= _MOST_TICKS:
        crowded = max(map(len, labels)) * len(labels) > 42
        slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        axes.set_xticks(places, labels, parse_math=False, **slant)
        axes.set_xticks([], minor=True)

    width, plotted = 0.8 / len(series), list[Any]()
    for index, series_rows in enumerate(series.values()):
        samples = [
            [row[metric] for row in series_rows if row[x] == value and _plottable(row[metric])] for value in values
        ]
        means, lows, highs = (
            [statistic(sample) if sample else math.nan for sample in samples]
            for statistic in (statistics.fmean, min, max)
        )
        cycle, colour, at = index // len(_COLOURS), _COLOURS[index % len(_COLOURS)], places
        if numeric:
            marker, dashes = _MARKERS[index % len(_MARKERS)], _DASHES[cycle % len(_DASHES)]
            axes.plot(at, means, color=colour, marker=marker, linestyle=dashes, fillstyle="none", clip_on=False)
        else:
            at = [place - 0.4 + width * (index + 0.5) for place in places]
            axes.bar(at, means, width, color=colour, hatch=_HATCHES[cycle % len(_HATCHES)], edgecolor="white")
        axes.vlines(at, lows, highs, color=colour if numeric else "black", linewidth=1.2)
        plotted += itertools.chain(*samples)

    # The y axis starts at zero, so that small differences look small. A wide range gets a log scale.
    if plotted and min(plotted) > 0 and max(plotted) > 50 * min(plotted):
        axes.set_yscale("log")
        axes.yaxis.get_major_locator().set_params(subs=(1, 3) if max(plotted) < 1e4 * min(plotted) else (1,))
        axes.yaxis.set_minor_formatter("")
    elif plotted and min(plotted) >= 0:
        axes.set_ylim(0, 1.1 * max(plotted) or 1)
    axes.yaxis.set_major_formatter(lambda value, _: shown(float(value)))
    axes.set_title(f"{shown(metric)} (log scale)" if axes.get_yscale() == "log" else shown(metric), fontsize=10)
    axes.set_xlabel(shown(x))
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)


def _places(axes: Any, values: list[Any]) -> list[Any]:
    """The x positions of numeric values. It switches to a log scale if they grow by factors."""
    positive = [value for value in values if value > 0]
    gaps = [after - before for before, after in itertools.pairwise(values)]
    if values[0] >= 0 and len(positive) > 2 and max(gaps) > 3 * min(gaps):
        if values[0] > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=positive[0], linscale=0.4)
        axes.xaxis.set_major_formatter(lambda value, _: shown(float(value)))
    return values


def _plottable(value: Any) -> bool:
    return isinstance(value, int | float)


def _label(name: str, value: Any) -> str:
    if name.endswith("bytes") and is_number(value) and value >= 2**20:
        return f"{value / 2**30:.4g} GiB" if value >= 2**30 else f"{value / 2**20:.4g} MiB"
    return "None" if value is None else f"{value:,}" if type(value) is int else shown(value)
