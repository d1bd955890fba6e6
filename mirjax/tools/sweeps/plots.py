"""Plots a sweep: a panel for each metric against one swept field, a series for each other field, seeds averaged."""

import collections
import io
import itertools
import math
import os
import statistics
import textwrap
from collections.abc import Sequence
from typing import Any

from mirjax.tools.sweeps.table import Row, shown
from mirjax.types.errors import MirjaxError

_MOST_TICKS = 10
# The characters that fit side by side under a panel, in a line of a label, and in a line of the legend for each panel.
_PANEL_CHARS, _LABEL_CHARS, _LEGEND_CHARS = 42, 36, 48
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
    labels = {name: _labels(name, [row[name] for row in rows]) for name in (x, *names)}
    across = math.ceil(len(metrics) / (down := math.ceil(len(metrics) / 3)))
    for row in rows:
        name = ", ".join(f"{field} = {labels[field][row[field]]}" for field in names)
        series[textwrap.fill(name, max(across * _LEGEND_CHARS, 64))].append(row)
    if len({tuple(row[name] for name in (x, *names)) for row in rows}) < len(rows):
        title += "; mean and range over seeds"
    legend_columns = max(1, min(len(series), across * _LEGEND_CHARS // (max(map(len, series)) + 8)))
    legend_lines = math.ceil(sum(name.count("\n") + 1 for name in series) / legend_columns) if names else 0
    # Names that do not fit side by side get horizontal bars, and a column of their own on the left.
    longest = max(map(len, labels[x].values()))
    sideways = not all(map(is_number, labels[x])) and longest * len(labels[x]) > _PANEL_CHARS
    bars = len(labels[x]) * max(0.17 * math.ceil(longest / _LABEL_CHARS) + 0.1, 0.1 * len(series))
    width = max(4.2 * across, 6) + (0.08 * min(longest, _LABEL_CHARS) if sideways else 0)
    height = max(bars + 1 if sideways else 0, 3.1) * down + 0.4 + 0.25 * legend_lines
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        for index, metric in enumerate(metrics):
            axes = figure.add_subplot(down, across, index + 1)
            _panel(axes, series, x, labels[x], metric, sideways=sideways)
            if sideways and index % across:
                axes.set(yticklabels=[], ylabel="")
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


def _panel(
    axes: Any, series: dict[str, list[Row]], x: str, labels: dict[Any, str], metric: str, *, sideways: bool
) -> None:
    numeric = all(map(is_number, labels))
    values = sorted(labels) if numeric else list(labels)
    places = _places(axes, values) if numeric else list(range(len(values)))
    field_axis, metric_axis = (axes.yaxis, axes.xaxis) if sideways else (axes.xaxis, axes.yaxis)
    if not numeric or len(values) <= _MOST_TICKS:
        texts = [textwrap.fill(labels[value], _LABEL_CHARS) for value in values]
        crowded = not sideways and max(map(len, texts)) * len(texts) > _PANEL_CHARS
        slant = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
        field_axis.set_ticks(places, texts, parse_math=False, **slant)
        field_axis.set_ticks([], minor=True)
    field_axis.set_inverted(sideways)
    bar, range_line = (axes.barh, axes.hlines) if sideways else (axes.bar, axes.vlines)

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
            bar(at, means, width, color=colour, hatch=_HATCHES[cycle % len(_HATCHES)], edgecolor="white")
        range_line(at, lows, highs, color=colour if numeric else "black", linewidth=1.2)
        plotted += itertools.chain(*samples)

    # The metric's axis starts at zero, so that small differences look small. A wide range gets a log scale.
    direction, title = metric_axis.axis_name, shown(metric)
    if plotted and min(plotted) > 0 and max(plotted) > 50 * min(plotted):
        axes.set(**{f"{direction}scale": "log"})
        metric_axis.get_major_locator().set_params(subs=(1, 3) if max(plotted) < 1e4 * min(plotted) else (1,))
        metric_axis.set_minor_formatter("")
        title += " (log scale)"
    elif plotted and min(plotted) >= 0:
        axes.set(**{f"{direction}lim": (0, 1.1 * max(plotted) or 1)})
    metric_axis.set_major_formatter(lambda value, _: shown(float(value)))
    axes.set_title(title, fontsize=10)
    field_axis.set_label_text(shown(x))
    axes.grid(axis=direction, alpha=0.3)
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


def _labels(name: str, values: Sequence[Any]) -> dict[Any, str]:
    """The label of each distinct value. Hub ids and paths lose the owner or the folders that they all share."""
    labels = {value: _label(name, value) for value in values}
    shared = os.path.commonprefix([label.rstrip("/") for label in labels.values()])  # noqa: RUF071
    return {value: label[shared.rfind("/") + 1 :] for value, label in labels.items()}


def _label(name: str, value: Any) -> str:
    if name.endswith("bytes") and is_number(value) and value >= 2**20:
        return f"{value / 2**30:.4g} GiB" if value >= 2**30 else f"{value / 2**20:.4g} MiB"
    return "None" if value is None else f"{value:,}" if type(value) is int else shown(value)
