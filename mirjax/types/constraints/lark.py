"""Writes choices, a regex, GBNF or Lark as the Lark that llguidance reads, within the limits on depth."""

import json
import re
from collections.abc import Sequence

from mirjax.types.constraints import limits
from mirjax.types.constraints.json_schema import enforceable

# A closing quote is optional in these, so that a text that lacks one is still read in one pass.
_GBNF_TOKEN = re.compile(
    r"""\#[^\r\n]*+
    | (?P<text> "(?:[^"\\]++|\\.)*+"? | \[(?:[^\]\\]++|\\.)*+\]? )
    | (?P<name> [\w-]++ ) (?P<defined> \s*+::= )?
    | (?P<open> \( ) | (?P<close> \) )""",
    re.VERBOSE | re.DOTALL,
)
_LARK_TOKEN = re.compile(
    r"""(?:\#|//)[^\n]*+ | "(?:[^"\\]++|\\.)*+"?i? | <[^<>\s]++>
    | (?P<pattern> /(?:[^/\\]++|\\.)*+/?[imslux]*+ )
    | (?P<block> %(?:json|regex|llguidance) ) \s*+ (?=\{)
    | (?P<nested> %lark \s*+ \{ )
    | (?P<name> %(?:ignore|if) | _?[a-z][_a-z0-9-]*+ | _?[A-Z][_A-Z0-9-]*+ )
    | (?P<open> [(\[{] ) | (?P<close> [)\]}] )
    | (?P<negations> ~[~\s]*+ )
    | (?P<newline> \n ) | \|""",
    re.VERBOSE | re.DOTALL,
)
_GBNF_CHARACTER = re.compile(r"\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})|\\.|([\x00-\x1f\x7f&~])", re.DOTALL)


def from_choices(choices: Sequence[str]) -> str:
    # As one terminal, thousands of choices stay within the parser's limits.
    quoted = (json.dumps(choice, ensure_ascii=False).replace("\x7f", r"\u007f") for choice in dict.fromkeys(choices))
    return f"start: CHOICE\nCHOICE: {' | '.join(quoted)}"


def from_regex(pattern: str) -> str:
    """Wraps a regex in Lark.

    Unlike llguidance's `regex_to_lark`, it keeps line breaks, which match nothing under `(?x)`.
    """
    limits.check_pattern(pattern)
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("it ends with a backslash; write \\\\ to match one")
    escapes = {"/": r"\/", "\\\n": r"\n"}
    return "start: /{}/".format(re.sub(r"(?s)\\.|/", lambda match: escapes.get(match[0], match[0]), pattern))


def from_grammar(text: str) -> str:
    return _checked_lark(_from_gbnf(text) if re.search(r"(?m)^[ \t]*+[\w-]++\s*+::=", text) else text)


def _from_gbnf(text: str) -> str:
    """Converts GBNF to Lark. It checks the depth first, since the converter's time is quadratic in that."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    references: dict[str, list[tuple[str, int]]] = {}
    named: list[tuple[str, int]] = []
    level = 0
    for token in _GBNF_TOKEN.finditer(text):
        if token["defined"]:
            named = references[token["name"]] = []
            limits.check_count(len(references), limits.MAX_RULES, "rules")
        elif token["name"]:
            named.append((token["name"], level + 1))
        elif token["open"]:
            level += 1
            limits.check_nesting(level)
        elif token["close"]:
            level = max(level - 1, 0)
    limits.check_chains(references, sorted(references, key=lambda name: name != "root"))
    return gbnf_to_lark(_GBNF_TOKEN.sub(_respelt, text))


def _respelt(token: re.Match[str]) -> str:
    r"""A GBNF string or class, in spellings that keep their meaning in Lark.

    The converter drops the zeros of `\u00e9`, which then takes in the letters after it. In Rust's classes, `&&` and
    `~~` are operators.
    """

    def spelling(match: re.Match[str]) -> str:
        if match.lastindex is None:
            return match[0]
        character = match[3] or chr(int(match[match.lastindex], 16))
        return rf"\x{ord(character):02x}" if character.isascii() else character

    return _GBNF_CHARACTER.sub(spelling, token[0]) if token["text"] else token[0]


def _checked_lark(text: str) -> str:
    """Checks the depth, and rewrites each `%json` block as a schema of its own would be."""
    # A rule is known by its name and by where its `%lark` block starts, since each block has names of its own.
    references: dict[tuple[int, str], list[tuple[tuple[int, str], int]]] = {}
    named: list[tuple[tuple[int, str], int]] = []
    # For each open bracket, the block and the rule to go back to.
    brackets: list[tuple[int, list[tuple[tuple[int, str], int]]]] = []
    parts, copied, position, block, starts_line = [], 0, 0, 0, True
    while token := _LARK_TOKEN.search(text, position):
        position, kind = token.end(), token.lastgroup
        if kind == "name" and starts_line:
            named = references.setdefault((block, token[0]), [])
            limits.check_count(len(references), limits.MAX_RULES, "rules")
        elif kind == "name":
            named.append(((block, token[0]), len(brackets) + 1))
        elif kind in ("open", "nested"):
            brackets.append((block, named))
            limits.check_nesting(len(brackets))
            block = position if kind == "nested" else block
        elif kind == "close" and brackets:
            block, named = brackets.pop()
        elif kind == "pattern":
            limits.check_pattern(token[0])
        elif kind == "negations":
            limits.check_nesting(token[0].count("~"))
        elif kind == "block":
            start, position = position, limits.json_end(text, position)
            if token["block"] == "%json":
                parts += [text[copied:start], _json_block(text[start:position])]
                copied = position
        starts_line = kind in ("newline", "nested")
    limits.check_chains(references, sorted(references, key=lambda rule: rule[1] not in ("%ignore", "start")))
    return "".join([*parts, text[copied:]])


def _json_block(text: str) -> str:
    """Rewrites a `%json` block.

    It keeps its whitespace options and its line count, so later errors name the right line.
    """
    schema = json.loads(text)
    return "\n" * text.count("\n") + enforceable(schema, schema.get("x-guidance", {}))
