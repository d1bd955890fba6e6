"""Checks the paths of a timeline's plot and trace. Each replaces an earlier one of its kind, and no other file."""

import io
import re
from pathlib import Path
from typing import Any

from mirjax.errors import InvalidArgumentError, MirjaxError
from mirjax.output_guard import local_path, output_file, write_file

_MARK = "mirjax timeline"
_MARKED_FORMATS = ("png", "svg", "pdf", "eps", "ps")
# The first release left no mark. Its plots are matplotlib's, 10 inches wide, and no whole number of inches high.
_UNMARKED = {
    rb"IHDR\0\0\x03\xe8(?P<bytes>....)": 100,
    rb'<svg [^>]*width="720pt" height="(?P<digits>[\d.]+)pt"': 72,
    rb"/MediaBox \[ 0 0 720 (?P<digits>[\d.]+) \]": 72,
}


def trace_file(name: str, path: object) -> Path:
    return output_file(name, path, replaces=_is_trace, advice="it is no timeline's trace, so remove it or name another")


def plot_file(name: str, path: object) -> Path:
    if _format_of(local_path(name, path)) not in require_matplotlib().get_supported_filetypes():
        raise InvalidArgumentError(f"{path} names no format of picture; end it in .png, .svg or .pdf")
    return output_file(name, path, replaces=_is_plot, advice="it is no timeline's plot, so remove it or name another")


def save_plot(figure: Any, file: Path) -> None:
    form = _format_of(file)
    mark = {"metadata": {"Creator": _MARK}} if form in _MARKED_FORMATS else {}
    if form in ("jpg", "jpeg"):
        mark = {"pil_kwargs": {"comment": _MARK}}
    figure.savefig(picture := io.BytesIO(), format=form, **mark)
    write_file(file, picture.getvalue())


def require_matplotlib() -> Any:
    """Returns the base class of its canvases."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise MirjaxError("a plot needs matplotlib; install it, or mirjax with its plot extra") from error
    return FigureCanvasBase


def _format_of(file: Path) -> str:
    return file.suffix[1:].lower()


def _is_trace(file: Path) -> bool:
    with file.open("rb") as opened:
        opened.seek(max(file.stat().st_size - 4096, 0))
        return re.search(rb'"otherData": \{"format_version": \d+, "title": .*"simulated": ', opened.read()) is not None


def _is_plot(file: Path) -> bool:
    contents = file.read_bytes()
    if _MARK.encode() in contents:
        return True
    for pattern, per_inch in _UNMARKED.items():
        if b"Matplotlib" in contents and (found := re.search(pattern, contents, re.DOTALL)):
            height = int.from_bytes(found[1]) if found.lastgroup == "bytes" else float(found[1])
            return height % per_inch != 0
    return False
