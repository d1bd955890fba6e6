"""Parses column names and numbers as editors and spreadsheets write them."""

import re
import unicodedata

from mirjax.types.values import as_float, is_integer

# One mark between all groups of three. A lone `.000` or `,000` could as well be a fraction, so it is left out.
_GROUPED = re.compile(r"(?!\d+[.,]000$)[1-9]\d{0,2}([,.' \xa0\u202f\u2019])\d{3}(\1\d{3}){0,5}")
_WHOLE = re.compile(r"([-+]?\d{1,80})([.,](?!000$)0+)?")
_SCIENTIFIC = re.compile(r"\d(?:[.,](\d{1,14}))?[eE]\+?(\d\d?)")
_THOUSANDS_OR_FRACTION = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def plain_name(name: str) -> str:
    """Normalises a name, so that `Context Tokens`, `context_tokens` and `ContextTokens` are equal."""
    return re.sub(r"[\W_]", "", name).lower()


def whole_number(value: object) -> int | None:
    """The value as an integer, or None if it is not clearly one."""
    if not isinstance(value, str):
        return int(value) if is_integer(value) or as_float(value).is_integer() else None  # type: ignore[call-overload]
    text = value.strip()
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    if _GROUPED.fullmatch(text):
        return int(re.sub(r"\D", "", text))
    # With fewer digits than that, a spreadsheet may have rounded it.
    if (scientific := _SCIENTIFIC.fullmatch(text)) and len(scientific[1] or "") >= int(scientific[2]):
        return whole_number(float(text.replace(",", ".")))
    return None


def real_number(value: object) -> float | None:
    """Parses a number with a decimal point or a decimal comma. None if it is ambiguous, as `1,200` is, or no number."""
    if not isinstance(value, str):
        return as_float(value) if type(value) in (int, float) else None
    text = unicodedata.normalize("NFKC", value).strip()
    try:
        return None if _THOUSANDS_OR_FRACTION.fullmatch(text) else float(text.replace(",", "."))
    except ValueError:
        return None
