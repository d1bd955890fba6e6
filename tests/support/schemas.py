"""Varied JSON schemas, each so bounded that a random model finishes it within 150 bytes."""

from typing import Literal

import pydantic


class Owner(pydantic.BaseModel, extra="forbid"):
    age: int = pydantic.Field(ge=0, le=120)


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=5, description="What it answers to.")
    kind: Literal["cat", "dog"]
    owner: Owner | None = None


def record(*optional, **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def integer(least, most, **more):
    return {"type": "integer", "minimum": least, "maximum": most, **more}


def string(**bounds):
    return {"type": "string", **bounds}


def array(items, least, most):
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


BOOLEAN, NULL = {"type": "boolean"}, {"type": "null"}
SCHEMAS = [
    BOOLEAN,
    integer(-500, 500),
    string(minLength=2, maxLength=8),
    {"enum": ["red", "reddish", 7, None, [1, 2], {"a": True}]},
    record(name=string(maxLength=6), age=integer(0, 120), member=BOOLEAN),
    record(outer=record(inner=record(leaf=integer(1, 9), flag=BOOLEAN), gap=NULL)),
    record("b", "c", "d", a=BOOLEAN, b=integer(0, 9), c=string(maxLength=3), d=NULL),
    array(integer(-99, 99), 2, 6),
    array(array(BOOLEAN, 1, 3), 0, 3),
    array(record(id=integer(0, 99), tag={"enum": ["x", "y"]}), 1, 3),
    {"type": "array", "prefixItems": [string(maxLength=3), integer(0, 9), NULL], "items": False, "minItems": 3},
    record(value={"anyOf": [string(maxLength=4), integer(10, 20), array(NULL, 0, 2)]}),
    {"oneOf": [record(op={"const": "add"}, n=integer(1, 5)), record(op={"const": "say"}, text=string(maxLength=4))]},
    record(n={"allOf": [integer(0, 100), integer(50, 200, multipleOf=7)]}, maybe={"type": ["boolean", "null"]}),
    {
        "$defs": {"point": record(x=integer(-9, 9), y=integer(-9, 9))},
        **record(start={"$ref": "#/$defs/point"}, end={"$ref": "#/$defs/point"}),
    },
    record(share={"type": "number", "minimum": -1.5, "exclusiveMaximum": 2, "multipleOf": 0.25}),
    record(code=string(pattern="^[A-Z]{2}-[0-9]{3,5}$"), colour=string(pattern="^#[0-9a-f]{6}$")),
    record(id=string(format="uuid"), host=string(format="ipv4"), day=string(format="date")),
    record(größe={"enum": ["小", "大", "🙂"]}, имя=string(pattern="^[α-ω]{2,4}$")),  # noqa: RUF001
    record(**{'say "hi"': {"const": "a\\b\n"}, "not": BOOLEAN}),
    Pet.model_json_schema(),
]
