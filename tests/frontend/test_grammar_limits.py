import concurrent.futures
import json
import threading

import pydantic
import pytest

from mirjax import InvalidArgumentError, SamplingParams
from support.deep_grammars import chained_defs, chained_gbnf, chained_lark, member, nested
from support.walks import GRAMMARS, accepts


class Endless(pydantic.BaseModel):
    @classmethod
    def __get_pydantic_json_schema__(cls, schema, handler):
        return cls.__get_pydantic_json_schema__(schema, handler)


def merged_twice(reference):
    return {"properties": {name: reference | {"type": ["object", "null"]} for name in "ab"}}


DEPTH, NESTING, SIZE = "limit of 800", "limit of 120", "limit of 2,000,000"
EXCESSES = {
    "defs": ("json_schema", lambda: chained_defs(1000), DEPTH),
    "defs as text": ("json_schema", lambda: json.dumps(chained_defs(1000)), DEPTH),
    "defs through anyOf": ("json_schema", lambda: chained_defs(500, lambda inner: {"anyOf": [inner, True]}), DEPTH),
    "defs that are all named at the top": (
        "json_schema",
        lambda: chained_defs(1000) | {"anyOf": [{"$ref": f"#/$defs/d{index}"} for index in range(0, 1000, 10)]},
        DEPTH,
    ),
    "100,000 defs": ("json_schema", lambda: json.dumps(chained_defs(100_000)), SIZE),
    "nested dicts": ("json_schema", lambda: nested(5000, member), NESTING),
    "nested text": ("json_schema", lambda: '{"allOf": [' * 100_000 + "{}" + "]}" * 100_000, NESTING),
    "a class that pydantic cannot write": ("json_schema", lambda: Endless, NESTING),
    "a long string many times": ("json_schema", lambda: {"enum": ["a" * 100_000] * 100_000}, SIZE),
    "copies": ("json_schema", lambda: chained_defs(40, merged_twice), "limit of 500,000"),
    "keys": ("json_schema", lambda: {"required": list(map(str, range(6000)))}, "limit of 5,000"),
    "rules": ("grammar", lambda: chained_lark(1000), DEPTH),
    "terminals": ("grammar", lambda: chained_lark(1000, "T{}"), DEPTH),
    "100,000 rules": ("grammar", lambda: chained_lark(100_000), "limit of 25,000"),
    "rules in a block": ("grammar", lambda: f"start: %lark {{\n{chained_lark(1000)}\n}}", DEPTH),
    "inline JSON": ("grammar", lambda: f"start: %json {json.dumps(chained_defs(1000))}", DEPTH),
    "parentheses": ("grammar", lambda: "start: " + "(" * 100_000 + '"a"' + ")" * 100_000, NESTING),
    "parentheses for llguidance": ("grammar", lambda: "start: " + "(" * 40 + '"a"' + ")" * 40, "too deeply nested"),
    "negations": ("grammar", lambda: "start: " + "~" * 100_000 + '"a"', NESTING),
    "GBNF rules": ("grammar", lambda: chained_gbnf(1000), DEPTH),
    "GBNF parentheses": ("grammar", lambda: "root ::= " + "(" * 100_000 + '"a"' + ")" * 100_000, NESTING),
    "groups": ("regex", lambda: "(" * 1000 + "a" + ")" * 1000, "limit of llguidance's"),
    "a long regex": ("regex", lambda: r"\w" * 500_000, "limit of 250,000"),
    "repetitions": ("regex", lambda: "a?" * 20_000, "limit of 5,000"),
    "choices": ("choices", lambda: ["a" * 1000] * 3000, SIZE),
}


@pytest.mark.parametrize("name", EXCESSES)
def test_a_constraint_over_a_limit_is_built_and_then_refused_by_that_limit(name):
    kind, make, limit = EXCESSES[name]
    params = SamplingParams(**{kind: make()})
    with pytest.raises(InvalidArgumentError, match=f"^{kind} cannot be enforced: .*{limit}") as raised:
        GRAMMARS.compile(params, ())
    assert len(str(raised.value)) < 300


def test_width_and_recursion_are_no_depth():
    names = " ".join(f"r{index}" for index in range(900))
    rules = "".join(f'r{index}: "{index}" | "(" start ")"\n' for index in range(900))
    assert accepts("a", grammar=f'start: "a" | {names}\n{rules}')
    defs = {f"d{index}": {"enum": [index]} for index in range(900)}
    assert accepts("899", json_schema={"anyOf": [{"$ref": f"#/$defs/{name}"} for name in defs], "$defs": defs})


def test_the_deepest_constraints_compile_and_run_on_a_small_stack():
    deepest = [
        ("json_schema", chained_defs(790), "null"),
        ("json_schema", chained_defs(390, member), '{"a":' * 390 + "null" + "}" * 390),
        ("json_schema", nested(58, member), '{"a":' * 58 + "null" + "}" * 58),
        ("grammar", chained_lark(790, body='"a" {} "b"'), "a" * 790 + "x" + "b" * 790),
        ("grammar", chained_lark(790, "T{}", '"a" {} | "b"'), "a" * 790 + "x"),
        ("grammar", chained_gbnf(790), "x"),
        ("regex", "(a" * 80 + ")?" * 80, "a" * 80),
        ("choices", ["a" * count + "b" for count in range(200)], "a" * 199 + "b"),
    ]
    usual = threading.stack_size(256 << 10)
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            assert all(pool.map(lambda case: accepts(case[2], **{case[0]: case[1]}), deepest))
    finally:
        assert threading.stack_size(usual) == 256 << 10
