"""`Timeline`: the records of a run, and the ways to look at them."""

import importlib.util
import json
import os
from typing import Any

from mirjax.output_guard import write_file
from mirjax.timeline.files import plot_file, require_matplotlib, save_plot, trace_file
from mirjax.timeline.perfetto import trace_of
from mirjax.timeline.records import Records

FilePath = str | os.PathLike[str]


class Timeline(Records):
    """A run's request phases and page usage, from `llm.timeline()` or `simulate(timeline=True)`.

    A notebook displays it as its plot.
    """

    def plot(
        self,
        path: FilePath | None = None,
        *,
        axis: str = "seconds",
        between: tuple[float, float] | None = None,
        replica: int | None = None,
    ) -> Any:
        """A matplotlib figure of the requests by phase, and of each pool's pages.

        Args:
            path: Also saves the figure there, in the format of the extension. It overwrites only a timeline's plot.
            axis: `seconds`, or `steps` to give all steps one width, so that a compilation does not fill the picture.
            between: Shows only this range of the axis.
            replica: Shows only this one. Otherwise each has a band of requests, and their pages are summed.
        """
        require_matplotlib()
        file = None if path is None else plot_file("path", path)
        from mirjax.timeline.plot import draw

        figure = draw(self, axis, between, replica)
        if file is not None:
            save_plot(figure, file)
        return figure

    def save_trace(self, path: FilePath) -> None:
        """Writes Chrome's JSON trace format, which Perfetto opens. It replaces only a timeline's trace."""
        write_file(trace_file("path", path), json.dumps(trace_of(self), allow_nan=False).encode())

    def __repr__(self) -> str:
        requests, kind = (
            len({stretch.request for stretch in self.stretches}),
            "simulated" if self.simulated else "measured",
        )
        return f"Timeline({self.title!r}, {requests} requests, {len(self.steps)} steps, {self.duration_s:.3g} s {kind})"

    def _repr_png_(self) -> bytes | None:
        return self.plot()._repr_png_() if self.stretches and importlib.util.find_spec("matplotlib") else None
