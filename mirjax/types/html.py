"""HTML for notebooks. Only this module writes tags, and every value passes through `_literal`, so text stays text."""

import base64
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

MOST_ROWS, MOST_CHARACTERS = 50, 2000
_CELL = "text-align:left;vertical-align:top;padding:2px 8px"
_TEXT = "margin:0;padding:0;border:0;background:none;color:inherit;font-size:inherit;white-space:pre-wrap"
# Bidirectional control marks, which would reorder the text around them.
_UNSEEN = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def card(title: str, *parts: str) -> str:
    """A titled box around `parts`, from the functions below. Its CSS classes turn off both generations of MathJax."""
    heading = f'<div style="font-weight:bold;padding:2px 8px">{_literal(title)}</div>'
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(parts)}</div>'


def facts(values: Mapping[str, Any]) -> str:
    """A two-column table, with a row for each value that is not None."""
    return _rows([_cell("th", name), _cell("td", value)] for name, value in values.items() if value is not None)


def table(columns: Sequence[str], rows: Sequence[Sequence[Any]], total: int | None = None) -> str:
    """A table of the first `MOST_ROWS` rows out of `total`. A column that has only None is left out."""
    shown, total = rows[:MOST_ROWS], len(rows) if total is None else total
    used = [index for index in range(len(columns)) if any(row[index] is not None for row in shown)]
    lines = [[_cell("th", columns[index]) for index in used], *([_cell("td", row[i]) for i in used] for row in shown)]
    body = _rows(lines) if shown else ""
    if total > len(shown):
        return body + text(f"and {total - len(shown):,} more")
    return body


def text(value: str, most: int = MOST_CHARACTERS) -> str:
    return f'<div style="padding:2px 8px">{_literal(value, most)}</div>'


def image(png: bytes, description: str) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img alt="{_escaped(description)}" style="max-width:100%" src="{source}">'


def folded(summary: str, part: str) -> str:
    return f"<details><summary>{_escaped(summary)}</summary>{part}</details>"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def _rows(rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr>{''.join(cells)}</tr>" for cells in rows)
    return f'<table style="margin:4px 0;table-layout:auto">{body}</table>'


def _cell(tag: str, value: Any) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool):
        value = f"{value:,}" if isinstance(value, int) or value >= 1000 else f"{value:.3g}"
    return f'<{tag} style="{_CELL}">{_literal("" if value is None else str(value))}</{tag}>'


def _literal(value: str, most: int = MOST_CHARACTERS) -> str:
    """Truncated, escaped text in a `pre`.

    MathJax reads the page after entities are decoded, so only a `pre` stops it.
    """
    if len(value) > most:
        value = f"{value[:most]}… ({len(value) - most:,} more characters)"
    # A parser drops a newline that comes first in a `pre`.
    if value.startswith("\n"):
        value = "\n" + value
    return f'<pre style="{_TEXT}">{_escaped(value)}</pre>'


def _escaped(value: str) -> str:
    """Escapes text, with its punctuation and newlines, since an exported notebook puts this HTML into Markdown."""
    return "".join(map(_character, value))


def _character(character: str) -> str:
    if character not in "\n\t" and (character in _UNSEEN or unicodedata.category(character) in ("Cc", "Cs")):
        return _escaped(character.encode("unicode_escape").decode())
    plain = character.isalnum() or character == " " or not character.isascii()
    return character if plain else f"&#{ord(character)};"
