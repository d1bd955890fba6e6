"""Names and counts, in the spellings that editors and spreadsheets give them."""

import re

from mirjax.checks import as_float
from mirjax.errors import InvalidArgumentError

_MOST_TOKENS = 2**31 - 1
# One mark between all groups of three. A lone `.000` or `,000` could as well be a fraction, so it is left out.
_GROUPED = re.compile(r"(?!\d+[.,]000$)[1-9]\d{0,2}([,.' \xa0\u202f\u2019])\d{3}(\1\d{3})*")
_WHOLE = re.compile(r"\+?(\d{1,12})([.,](?!000$)0+)?")
_SCIENTIFIC = re.compile(r"\d[.,](\d+)[eE]\+?(\d\d?)")


def plain_name(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[\W_]", "", name).lower()


def token_count(name: str, value: object) -> int:
    count = as_float(value)
    if isinstance(value, str):
        if whole := _WHOLE.fullmatch(value.strip()):
            count = float(whole[1])
        elif _GROUPED.fullmatch(value.strip()):
            count = float(re.sub(r"\D", "", value))
        elif (scientific := _SCIENTIFIC.fullmatch(value.strip())) and len(scientific[1]) >= int(scientific[2]):
            # With fewer digits than that, a spreadsheet may have rounded it.
            count = float(value.replace(",", "."))
    if not (0 <= count <= _MOST_TOKENS and count.is_integer()):
        raise InvalidArgumentError(
            f"{name} is {value!r:.60}, which is no clear count of tokens; write a whole number in digits alone"
        )
    return int(count)


def output_count(name: str, value: object) -> int:
    """A request that gave nothing still ran its prompt, and that samples one token."""
    return max(token_count(name, value), 1)
