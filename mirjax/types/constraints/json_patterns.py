"""Rewrites a schema's patterns, so that llguidance allows no string that a validator would reject."""

import re

from mirjax.types.constraints import limits

# The control characters that JSON spells only with \u, as they are and as a pattern escapes them.
NEEDS_U = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_ESCAPED_CONTROL = re.compile(r"\\[av]|(?i:\\(?:x|u00|u000000)(?:[01][0-9a-f]|7f)|\\[xu]\{0*(?:1?[0-9a-f]|7f)\})")
_ESCAPE = r"\\[pP](?:\{[^{}]*+\}|\w)|\\."
_MEMBER = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]++:\]|.", re.DOTALL)
# The closing bracket is optional, so that a pattern that lacks one is still read in one pass.
_CLASS_OR_ESCAPE = re.compile(
    rf"{_ESCAPE}|\[(?P<negated>\^?+)(?P<members>\]?+(?:\[:\^?[a-z]++:\]|\\.|[^\]\\])*+)(?P<closed>\]?)", re.DOTALL
)
# In JSON Schema, \d and \w are ASCII. In Python and pydantic they are these, so their opposites must leave these out.
_UNICODE = {r"\d": r"\p{Nd}", r"\w": r"\p{Alphabetic}\p{N}\p{M}\p{Pc}"}


def needs_u(pattern: str) -> bool:
    r"""Whether it names a character that JSON spells only with \u."""
    return bool(NEEDS_U.search(pattern) or _ESCAPED_CONTROL.search(pattern))


def safe_pattern(pattern: str, *, for_keys: bool) -> str:
    """Rewrites a pattern for llguidance.

    With `for_keys` it matches the same strings, since a key that does not match falls under another schema.
    """
    limits.check_pattern(pattern)
    if re.search(r"\(\?[imsuUR]*+x", pattern) and re.search(r"[\t\n\r]", pattern):
        raise ValueError(f"the pattern {pattern!r:.40} is laid out with (?x); write it on one line")
    return _CLASS_OR_ESCAPE.sub(lambda match: _safe_class(match, for_keys=for_keys), pattern)


def _safe_class(match: re.Match[str], *, for_keys: bool) -> str:
    if match["closed"]:
        negated, members = match["negated"], _MEMBER.findall(match["members"])
    elif match[0].startswith((r"\D", r"\W", r"\p", r"\P")):
        negated, members = "", [match[0]]
    else:
        return match[0]
    # Rust reads these as operators on classes, and JSON Schema as themselves.
    members = [f"\\{member}" if member in ("[", "&", "~") else member for member in members]
    for short, wide in _UNICODE.items():
        if for_keys or {short, short.upper()} <= set(members):
            continue
        old, new = (short, wide) if negated else (short.upper(), f"[^{wide}]")
        members = [new if member == old else member for member in members]
    text = f"[{negated}{''.join(members)}]"
    # llguidance adds " and \ to any class that has every control character, so one is taken out.
    if negated or needs_u(text) or re.search(r"\\[pP]|\[[:^]", text):
        return rf"[{text}&&[^\x00]]"
    return text
