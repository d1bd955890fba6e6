"""Checks the output paths of a timeline's plot and trace. Each may overwrite only an earlier file of its kind."""

import copy
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any

from mirjax.output_guard import local_path, output_file, write_file
from mirjax.types.errors import InvalidArgumentError, MirjaxError

_MARK = "mirjax timeline"
_XMP = f'<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="{_MARK}"/>'
# For each image format, the arguments of `savefig` that embed the mark in the file.
_MARKS: dict[str, dict[str, Any]] = {
    **{form: {"metadata": {"Creator": _MARK}} for form in ("png", "svg", "svgz", "pdf", "eps", "ps")},
    **{form: {"pil_kwargs": {"comment": _MARK}} for form in ("jpg", "jpeg", "gif")},
    **{form: {"pil_kwargs": {"description": _MARK}} for form in ("tif", "tiff")},
    **{form: {"pil_kwargs": {"xmp": _XMP.encode()}} for form in ("webp", "avif")},
}


def trace_file(name: str, path: object) -> Path:
    return output_file(name, path, replaces=_is_trace, advice="it is no timeline's trace, so remove it or name another")


def plot_file(name: str, path: object) -> Path:
    if _format_of(local_path(name, path)) not in require_matplotlib().get_supported_filetypes():
        raise InvalidArgumentError(f"{path} names no format of picture; end it in .png, .svg or .pdf")
    advice = "nothing marks it as a timeline's plot, so remove it or name another"
    return output_file(name, path, replaces=_is_plot, advice=advice)


def save_plot(figure: Any, file: Path) -> None:
    form = _format_of(file)
    figure.savefig(picture := io.BytesIO(), format=form, **copy.deepcopy(_MARKS.get(form, {})))
    write_file(file, picture.getvalue())


def require_matplotlib() -> Any:
    """Returns matplotlib's `FigureCanvasBase`, or raises if matplotlib is not installed."""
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
    if _format_of(file) == "svgz":
        try:
            contents = gzip.decompress(contents)
        except (OSError, EOFError, zlib.error):
            return False
    return _MARK.encode() in contents
