"""`Timeline`: the records of a run, and the ways to look at them."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from mirjax.errors import InvalidArgumentError, MirjaxError
from mirjax.timeline.perfetto import trace_of
from mirjax.timeline.records import Records

FilePath = str | os.PathLike[str]


class Timeline(Records):
    """From `llm.timeline()` or `simulate(timeline=True)`. A notebook shows it as its plot."""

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
            path: Also saves it there, in the format that the name ends in.
            axis: With `steps`, every step is as wide as the next, so one that compiled does not fill the picture.
            between: Shows only this range of the axis.
            replica: Shows only this one. Otherwise each has a band of requests, and their pages are summed.
        """
        require_plots(path)
        from mirjax.timeline.plot import draw

        figure = draw(self, axis, between, replica)
        if path is not None:
            try:
                figure.savefig(Path(path).expanduser())
            except OSError as error:
                raise InvalidArgumentError(f"cannot write {path}: {error.strerror}; check the path") from None
        return figure

    def save_trace(self, path: FilePath) -> None:
        """Writes Chrome's JSON trace format, which Perfetto opens."""
        try:
            Path(path).expanduser().write_text(json.dumps(trace_of(self), allow_nan=False), encoding="utf-8")
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {path}: {error.strerror}; check the path") from None

    def __repr__(self) -> str:
        requests, kind = len({each.request for each in self.stretches}), "simulated" if self.simulated else "measured"
        return f"Timeline({self.title!r}, {requests} requests, {len(self.steps)} steps, {self.duration_s:.3g} s {kind})"

    def _repr_png_(self) -> bytes | None:
        return self.plot()._repr_png_() if self.stretches and importlib.util.find_spec("matplotlib") else None


def require_plots(path: FilePath | None = None) -> None:
    """Raises if no plot could be drawn, or none in the format of `path`."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise MirjaxError("a plot needs matplotlib; install it, or mirjax with its plot extra") from error
    if path is not None and Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidArgumentError(f"{path} names no format of picture; end it in .png, .svg or .pdf")
