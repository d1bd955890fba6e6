"""`SweepResults`: a sweep's table, with its text, HTML and plots."""

import collections
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mirjax.tools.sweeps.plots import NoMatplotlibError, as_png, draw, is_number
from mirjax.tools.sweeps.store import Store
from mirjax.tools.sweeps.table import Row, as_csv, as_json_lines, shown, table_of
from mirjax.types import html
from mirjax.types.checks import suggestion
from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")
_MOST_METRICS, _MOST_ROWS = 6, 100


class SweepResults(Sequence[Row]):
    """A row for each run, in the sweep's order.

    Attributes:
        rows: Dicts with the same keys, flat but for metrics that are lists. `status` is `done`, `failed` or `pending`.
        records: All that each run stored, or None for one that is pending.
        swept, metrics: The names of those columns.
        folder: Where it is stored, if anywhere.
        reused: How many runs the sweep took from the folder and did not run. None if the folder was only read.
    """

    def __init__(self, index: Mapping[str, Any], records: Sequence[dict[str, Any] | None], folder: Path | None) -> None:
        self._index, self.records, self.folder = index, list(records), folder
        self.reused: int | None = None
        self.rows, self.swept, self.metrics = table_of(index, records)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows if row["status"] == "failed"]

    def to_pandas(self) -> Any:
        import pandas  # type: ignore[import-untyped, unused-ignore]

        return pandas.DataFrame(self.rows)

    def plot(self, metrics: str | Sequence[str] | None = None, x: str | None = None) -> Any:
        """A matplotlib figure with a panel for each metric, against the field `x`."""
        metrics = [metrics] if isinstance(metrics, str) else metrics or self._numeric(self._chosen())
        if not self.swept or not metrics:
            raise InvalidArgumentError("a plot needs a field that is swept, and a run that gave a number")
        first = next((name for name in self.swept if name != "seed"), "seed")
        x = x or (self._index["plot_x"] if self._index["plot_x"] in self.swept else first)
        for name, known in ((x, self.swept), *((metric, self._numeric(self.metrics)) for metric in metrics)):
            if name not in known:
                raise InvalidArgumentError(f"{name!r} cannot be plotted there; {suggestion(name, known)}")
        return draw(self.rows, self.swept, x, metrics, self._title())

    def __repr__(self) -> str:
        header, lines = self._cells()
        widths = [max(len(line[n]) for line in (header, *lines)) for n in range(len(header))]
        table = ["  ".join(map(str.rjust, line, widths)) for line in (header, *lines)]
        if len(self) > len(lines):
            table.append(f"and {len(self) - len(lines):,} more")
        return "\n".join([shown(self._title()), *table, *self._notes()])

    def _repr_html_(self) -> str:
        parts, notes = [html.table(*self._cells(), total=len(self))], self._notes()
        try:
            if picture := self._picture():
                parts.append(html.image(picture, "The metrics, plotted"))
        except NoMatplotlibError as error:
            notes.append(str(error))
        return html.card(shown(self._title()), *parts, *map(html.text, notes))

    def write(self, store: Store) -> None:
        """Writes the table as CSV and JSON Lines, and the plot as PNG."""
        store.require_writable()
        store.write("results.csv", as_csv(self.rows))
        store.write("results.jsonl", as_json_lines(self.rows))
        if self.metrics and (absent := [name for name in self._index["plot_metrics"] if name not in self.metrics]):
            logger.warning("no run gave %r of plot_metrics; %s", absent[0], suggestion(absent[0], self.metrics))
        try:
            picture = self._picture()
        except NoMatplotlibError as error:
            logger.warning("the table is written, but %s", error)
            picture = None
        if picture is None:
            (store.folder / "results.png").unlink(missing_ok=True)  # It would show other runs than the table.
        else:
            store.write("results.png", picture)

    def _picture(self) -> bytes | None:
        return as_png(self.plot()) if self.swept and self._numeric(self._chosen()) else None

    def _chosen(self) -> list[str]:
        """The metrics to show: those of `plot_metrics` that some run gave, or else the first few."""
        return [name for name in self._index["plot_metrics"] if name in self.metrics] or self.metrics[:_MOST_METRICS]

    def _numeric(self, metrics: Sequence[str]) -> list[str]:
        return [name for name in metrics if any(is_number(row[name]) for row in self.rows)]

    def _title(self) -> str:
        def listed(column: str) -> str:
            return ", ".join(dict.fromkeys(str(row[column]) for row in self.rows if row.get(column) is not None))

        target = self._index["target"]
        if target == "simulator":
            return f"Simulated: {listed('model')} on {listed('device')}"
        what = f"Measured: {listed('model')}" if target == "engine" else target
        return f"{what} on {listed('ran_on')}" if listed("ran_on") else what

    def _cells(self) -> tuple[list[str], list[list[str]]]:
        columns = [*self.swept, *self._chosen()]
        if not self.metrics or any(row["status"] != "done" for row in self.rows):
            columns.append("status")
        lines = [
            [shown("None" if row[name] is None and name in self.swept else row[name]) for name in columns]
            for row in self.rows[:_MOST_ROWS]
        ]
        return list(map(shown, columns)), lines

    def _notes(self) -> list[str]:
        counts = collections.Counter(row["status"] for row in self.rows)
        summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        if self.reused is not None:
            summary += f", {self.reused} reused"
        errors = collections.Counter(row["error"] for row in self.failed)
        notes = [f"{count} failed with {error:.300}" for error, count in errors.most_common(5)]
        return list(map(shown, [*notes, summary + (f", in {self.folder}" if self.folder else "")]))
