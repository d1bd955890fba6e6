"""Restricts a schema's numbers to those that llguidance holds exactly.

It parses each as a float, not always the nearest.
"""

import decimal
import functools
import json
import math
from typing import Any

from mirjax.types.values import is_missing

_FLOAT_INTEGERS = 2**53
# llguidance builds a range from 64-bit integers.
_LARGEST_BOUND = 9 * 10**18
# It keeps ten times a remainder in 32 bits.
_LARGEST_STEP = 4 * 10**8
# One in the 15th digit is more than llguidance's error in reading a number.
_DIGITS = decimal.Context(prec=15, Emin=-16)


def is_exact(number: float) -> bool:
    """Whether llguidance reproduces this constant exactly."""
    if isinstance(number, int) and abs(number) <= _FLOAT_INTEGERS:
        return True
    return abs(number) < 2**63 and _written(json.dumps(number)) == number


def safe_number(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema's keywords for a number."""
    if (step := schema.get("multipleOf")) is None:
        return _safe_bounds(schema)
    if isinstance(step, int | float) and not isinstance(step, bool):
        if isinstance(step, float) and not math.isfinite(step):
            raise ValueError(f"multipleOf must be a number, but is {step}")
        digits = decimal.Decimal(repr(step)).normalize()
        if abs(digits.scaleb(max(-int(digits.as_tuple().exponent), 0))) > _LARGEST_STEP:
            raise ValueError(f"multipleOf is {step!r:.40}, which has too many digits; use a string with a pattern")
    return _safe_bounds(schema) | {"multipleOf": step}


def _safe_bounds(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema's bounds on a number, moved inwards where llguidance would allow a number outside them."""
    bounds: dict[str, Any] = {}
    for closed, exclusive, inwards in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        given = {key: schema[key] for key in (closed, exclusive) if key in schema}
        # In draft 4, the exclusive keyword is a flag on the other.
        if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and closed in given:
            given[exclusive] = given.pop(closed)
        for key, bound in given.items():
            if isinstance(bound, bool) or not isinstance(bound, int | float) or is_missing(bound):
                raise ValueError(f"{key} must be a number, but is {bound!r:.40}")
        if not given:
            continue
        key = max(given, key=lambda key: (given[key] * inwards, key == exclusive))
        bound = given[key]
        if abs(bound) > _LARGEST_BOUND:
            if bound * inwards > 0:
                raise ValueError(f"{key} is {bound!r:.40}, beyond 64-bit integers; use a string with a pattern")
            bounds[closed] = -inwards * _LARGEST_BOUND
        # On the side nearer to zero, llguidance may allow an exclusive bound itself, as in 0 < x <= 0.5.
        elif (key == exclusive and bound * inwards >= 0) or not _is_exact_bound(bound, key == exclusive):
            bounds[closed] = _moved(bound, inwards)
        else:
            bounds[key] = bound
    return bounds


def _is_exact_bound(bound: float, exclusive: bool) -> bool:
    if abs(bound) < _FLOAT_INTEGERS:
        return is_exact(bound)
    return not exclusive and float(bound) == bound and is_exact(float(bound))


def _moved(bound: float, direction: int) -> float:
    step = _DIGITS.next_plus if direction > 0 else _DIGITS.next_minus
    rounding = decimal.ROUND_CEILING if direction > 0 else decimal.ROUND_FLOOR
    rounded = decimal.Context(prec=_DIGITS.prec, rounding=rounding).create_decimal(repr(bound))
    return float(step(rounded))


@functools.lru_cache(maxsize=4096)
def _written(number: str) -> Any:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(f'{{"const": {number}}}', {"whitespace_flexible": False})
    return json.loads(LLMatcher(_byte_tokenizer(), grammar, log_level=0).compute_ff_bytes() or "null")


@functools.cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
