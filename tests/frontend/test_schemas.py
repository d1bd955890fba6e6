"""Constraints as people bring them. Outputs are random walks over the masks, and jsonschema and `re` judge them."""

import datetime
import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLMatcher

from mirjax import InvalidArgumentError, SamplingParams
from support.random_schemas import escaped, random_schema, random_text
from support.schemas import BOOLEAN, NULL, record, string
from support.walks import accepts, outputs

DRAFT_3, DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (3, 4, 7))


def assert_outputs_validate(schema, count=8):
    draft = jsonschema.validators.validator_for(schema)
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    for text in outputs(count, json_schema=schema):
        validator.validate(json.loads(text))


def llguidance_takes(schema):
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def test_of_100_schemas_with_notes_all_that_llguidance_takes_are_taken_and_met():
    taken = 0
    for seed in range(100):
        schema = random_schema(seed)
        try:
            assert_outputs_validate(schema, 4)
            taken += 1
        except InvalidArgumentError as error:
            assert not llguidance_takes(schema), (seed, error)
        except jsonschema.ValidationError as error:
            pytest.fail(f"seed {seed}: {error}")
    assert taken >= 95


@pytest.mark.parametrize(
    "schema",
    [
        {"id": "http://example.com/a", "_format": "grid", **BOOLEAN},
        {"$schema": DRAFT_4, "id": {"type": "string"}, "required": True, **BOOLEAN},
        {"x-guidance": {"lenient": True, "whitespace_flexible": True}, "nullable": True, **BOOLEAN},
        {"uniqueItems": True, "if": NULL, "minContains": 2, "extends": NULL, "pattern": "(", **BOOLEAN},
        {"type": ["boolean", "array"], "maxItems": 0, "uniqueItems": False},
        {"$ref": "#/components/flag", "components": {"flag": BOOLEAN}, "$defs": {"unused": {"not": NULL}, "x": 3}},
        {"$ref": "#flag", "$defs": {"a": {"$anchor": "flag", **BOOLEAN}}},
        {"$schema": DRAFT_4, "allOf": [{"$ref": "#flag"}], "definitions": {"a": {"id": "#flag", **BOOLEAN}}},
        {"$id": "http://example.com/a", "$ref": "http://example.com/a#/$defs/a~1b", "$defs": {"a/b": BOOLEAN}},
        {"$ref": "b", "$defs": {"a": NULL, "b": {"$id": "b", "$ref": "#/$defs/a", "$defs": {"a": BOOLEAN}}}},
        {"default": float("inf"), **BOOLEAN},
        {"anyOf": [BOOLEAN, {"type": "array", "items": {"$ref": "#", "x-note": 1}}]},
    ],
)
def test_what_constrains_nothing_is_passed_over_and_every_reference_is_followed(schema):
    assert [accepts(text, json_schema=schema) for text in ("true", "null", " true")] == [True, False, False]


def test_a_misspelt_keyword_is_named_in_a_warning(caplog):
    SamplingParams(json_schema={"items": string(max_length=3), "_format": "table"})
    assert caplog.messages == [
        "the schema's keyword 'max_length' at #/items constrains nothing; did you mean 'maxLength'?"
    ]


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"$ref": "#/components/a", "components": {"a": {"not": NULL}}}, "'not' at #/components/a"),
        ({"$schema": DRAFT_4, "propertyNames": {"maxLength": 1}}, "'propertyNames' at #"),
        ({"$schema": DRAFT_3, "type": "integer", "divisibleBy": 3}, "'divisibleBy' at #"),
        ({"if": BOOLEAN, "else": NULL}, "'if' at #"),
        ({"enum": [1, 2**53 + 1]}, "9007199254740993 at # would be rounded"),
        ({"const": {"a": [10**30 + 1]}}, "would be rounded"),
        ({"type": "integer", "minimum": 1e30}, "beyond 64-bit integers"),
        ({"const": float("nan")}, "would be rounded"),
        ({"type": "number", "minimum": float("nan")}, "must be a number"),
        ({"type": "number", "multipleOf": float("inf")}, "must be a number"),
        ({"type": "integer", "multipleOf": 10**9}, "too many digits"),
        ({"pattern": "(?x) ^a\n b$"}, "on one line"),
        ({"properties": {"a\n": {"const": "\x1b"}}}, "allow only the named keys"),
    ],
)
def test_a_constraint_that_would_be_lost_is_refused(schema, reason):
    for fields in ({"json_schema": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        with pytest.raises(InvalidArgumentError, match=re.escape(reason)):
            SamplingParams(**fields)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"const": "x\x1by"}, r'"x\u001by"', '"xy"'),
        ({"enum": ["a\x7f", "b"]}, r'"a\u007f"', '"a"'),
        (string(pattern=r"^x\u001by$"), r'"x\u001by"', '"xy"'),
        ({"properties": {"a": {"const": "\x00"}}}, r'{"a":"\u0000","b":1}', r'{"a":"\u0000","\u0061":1}'),
        (
            {"properties": {"a": string(pattern=r"^[^\x00-\x1f]*$")}, "patternProperties": {"^x-": NULL}},
            '{"a":"b","x-":null}',
            r'{"a":"\n"}',
        ),
        (string(pattern='^[^"]+$'), r'"a\\b\n"', r'"a\"b"'),
        (string(pattern=r"^[^\\/]+$"), r'"a\"b"', r'"a\\b"'),
        (string(pattern=r"^\W\D$"), '"«é"', '"éé"'),
        (string(pattern=r"^[^\d]$"), '"é"', '"٣"'),
        (string(pattern=r"^[\w\W][^[\]]$"), '"éa"', '"a["'),
        ({"patternProperties": {'^[^"]$': NULL}, "additionalProperties": BOOLEAN}, r'{"\"":true}', r'{"\"":null}'),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "-0.5", "-0"),
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, "0.99", "1"),
        ({"type": "integer", "maximum": 2**53 + 3}, str(2**52), str(2**53 + 4)),
        ({"type": "integer", "exclusiveMinimum": 2**53}, str(2**54), str(2**53)),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, "12.5", "-1"),
        ({"$schema": DRAFT_4, "minimum": 1, "enum": [1, 2], "exclusiveMinimum": True}, "2", "1"),
        ({"prefixItems": [NULL], "additionalItems": True}, "[null,1]", "[1]"),
        ({"$schema": DRAFT_7, "items": [NULL], "allOf": [{}], "additionalItems": False}, "[null]", "[null,1]"),
        ({"$schema": DRAFT_7, "prefixItems": [{}], "items": NULL}, "[null]", "[1]"),
        ({"$schema": DRAFT_3, "properties": {"a": {"required": True}}}, '{"a":1}', "{}"),
        (string(format="date"), '"2024-02-29"', '"2100-02-29"'),
        (string(format="date"), '"0001-12-31"', '"0000-12-31"'),
        (string(format="date-time"), '"2000-02-29T23:59:59Z"', '"2000-02-29T10:00:60Z"'),
    ],
)
def test_no_invalid_output_is_allowed(schema, good, bad):
    for fields in ({"json_schema": schema}, {"grammar": f"start: %json {json.dumps(schema)}"}):
        assert accepts(good, **fields) and not accepts(bad, **fields)


def test_a_float_constant_is_written_exactly_or_refused():
    rng, written = random.Random(0), 0
    for value in (0.1, 3.141592653589793, 1e18, *(rng.random() for _ in range(60))):
        try:
            assert json.loads(*outputs(1, json_schema={"const": value})) == value
            written += 1
        except InvalidArgumentError as error:
            assert "would be rounded" in str(error)
    assert written > 45


def test_any_unicode_comes_out_as_it_went_in():
    for seed in range(40):
        rng = random.Random(seed)
        name, *texts = (random_text(rng, 6) for _ in range(4))
        values = {"const": {"const": texts[0]}, "enum": {"enum": texts}, name: {"const": {name: texts}}}
        assert_outputs_validate(record(**values, pattern=string(pattern=f"^{escaped(texts[1])}$")), 1)
        literal = json.dumps(name, ensure_ascii=False).replace("\x7f", r"\u007f")
        gbnf = "".join(f"\\U{ord(character):08x}" for character in name)
        forms = [("choices", [name]), ("regex", escaped(name)), ("grammar", f"start: {literal}")]
        for kind, source in [*forms, ("grammar", f'root ::= "{gbnf}"')]:
            assert outputs(1, **{kind: source}) == [name], (seed, source)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"grammar": r'root ::= "\u00e9ab" [\u0041] "\xe9\\u0041"'}, {r"éabAé\u0041"}),
        ({"grammar": 'root ::= [a&&b] "\t" # "\\u00'}, {"a\t", "&\t", "b\t"}),
        ({"regex": "(?x) a  # first\n b/ \\\n"}, {"ab/\n"}),
        ({"grammar": 'start: /%json [{]/ "%json {}" // %json {'}, {"%json {%json {}"}),
    ],
)
def test_escapes_and_comments_keep_their_meaning(fields, expected):
    assert set(outputs(12, **fields)) == expected


def test_a_regex_that_ends_with_a_backslash_is_refused():
    with pytest.raises(InvalidArgumentError, match="ends with a backslash"):
        SamplingParams(regex="a\\")


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"]
    born: datetime.date


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    share: float = pydantic.Field(gt=0, le=0.5)


class Home(pydantic.BaseModel, extra="forbid"):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    next_door: "Home | None" = None


def test_pydantic_reads_back_a_recursive_model_with_a_tagged_union():
    homes = [Home.model_validate_json(text) for text in outputs(30, json_schema=Home)]
    assert {home.pet.kind for home in homes} == {"cat", "dog"} and any(home.next_door for home in homes)


def test_properties_keep_their_order_around_a_reference():
    first, base = {"properties": {"a": NULL}}, {"$defs": {"base": {"properties": {"b": NULL}}}}
    rest = {"type": "object", "required": ["a", "b"], "maxProperties": 2, **base}
    assert list(json.loads(*outputs(1, json_schema={**first, "$ref": "#/$defs/base", **rest}))) == ["a", "b"]
    assert list(json.loads(*outputs(1, json_schema={"$ref": "#/$defs/base", **first, **rest}))) == ["b", "a"]


def test_a_schema_may_hold_numpy_values():
    assert SamplingParams(json_schema={"enum": np.arange(2), "maximum": np.int8(3)}).json_schema == json.dumps(
        {"enum": [0, 1], "maximum": 3}
    )
