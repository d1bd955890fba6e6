"""Parses the token counts in a trace."""

from mirjax.formats.spellings import whole_number
from mirjax.types.errors import InvalidArgumentError

_MOST_TOKENS = 2**31 - 1


def token_count(name: str, value: object) -> int:
    count = whole_number(value)
    if count is None or not 0 <= count <= _MOST_TOKENS:
        raise InvalidArgumentError(
            f"{name} is {value!r:.60}, which is no clear count of tokens; write a whole number in digits alone"
        )
    return count


def output_count(name: str, value: object) -> int:
    """An output length of at least 1: a request with no output still ran its prefill, which samples one token."""
    return max(token_count(name, value), 1)
