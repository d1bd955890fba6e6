"""Constraints of any depth."""


def member(inner):
    return {"type": "object", "properties": {"a": inner}, "required": ["a"], "additionalProperties": False}


def nested(count, wrap):
    schema = {"type": "null"}
    for _ in range(count):
        schema = wrap(schema)
    return schema


def chained_defs(count, wrap=lambda inner: inner):
    defs = {f"d{index}": wrap({"$ref": f"#/$defs/d{index + 1}"}) for index in range(count)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{count}": {"type": "null"}}}


def chained_lark(count, name="r{}", body="{}"):
    rules = (f"{name.format(index)}: {body.format(name.format(index + 1))}\n" for index in range(count))
    return f'start: {name.format(0)}\n{"".join(rules)}{name.format(count)}: "x"'


def chained_gbnf(count):
    rules = (f"r{index} ::= r{index + 1}\n" for index in range(count))
    return f'root ::= r0\n{"".join(rules)}r{count} ::= "x"'
