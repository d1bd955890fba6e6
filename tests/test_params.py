import dataclasses
import json
import math

import numpy as np
import pytest
from absl import flags

import mirjax
from mirjax.cli.sampling_flags import define_sampling, read_sampling
from support.schemas import Pet


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"min_tokens": 9, "max_tokens": 8},
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "hot"},
        {"top_k": -2},
        {"top_p": 0},
        {"top_p": 1.1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"frequency_penalty": math.inf},
        {"penalty_window": 0},
        {"logit_bias": {-1: 0.0}},
        {"logit_bias": {1: math.inf}},
        {"n": True},
        {"stop": [""]},
        {"stop_token_ids": ["a"]},
        {"logprobs_mode": "cooked"},
        {"ignore_eos": "no"},
        {"json_schema": "{oops"},
        {"json_schema": "[]"},
        {"json_schema": {"const": math.nan}},
        {"json_schema": dict},
        {"regex": ""},
        {"grammar": 3},
        {"choices": []},
        {"choices": "yes"},
        {"choices": ["a", ""]},
    ],
    ids=str,
)
def test_an_invalid_parameter_is_named_when_it_is_built(fields):
    with pytest.raises(ValueError, match=f"^{next(iter(fields))} must be .*, but is "):
        mirjax.SamplingParams(**fields)


def test_numpy_values_from_a_sweep_become_plain_ones():
    params = mirjax.SamplingParams(max_tokens=np.int64(3), top_p=np.float32(0.5), stop="END")
    assert (type(params.max_tokens), type(params.top_p), params.stop) == (int, float, ("END",))


@pytest.mark.parametrize("fields", [{}, {"text": "a", "token_ids": [1]}, {"token_ids": [1.5]}, {"text": b"a"}])
def test_a_prompt_is_text_or_integers(fields):
    with pytest.raises(mirjax.InvalidArgumentError):
        mirjax.Prompt(**fields)


def test_a_misspelt_parameter_suggests_the_nearest():
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        mirjax.SamplingParams(max_new_tokens=3)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)" + "b" * 999}, "look-around"),
        ({"choices": ["\ud800"]}, "surrogates"),
        ({"grammar": "start: thing"}, 'unknown name: "thing"'),
        ({"grammar": "root ::= thing"}, "'thing' not found"),
        ({"grammar": "start: <[3]>"}, "names a token"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"type": "string", "format": "colour"}}, "Unknown format"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"items": {"uniqueItems": True}}}, "'uniqueItems' at #/items"),
        ({"json_schema": {"anyOf": [{"properties": {"a": {"maxlength": 3}}}]}}, "at #/anyOf/0/properties/a"),
        ({"json_schema": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "repeating a key"),
        ({"json_schema": {"$ref": "other.json"}}, "nothing is fetched"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_with_the_reason(fields, reason):
    with pytest.raises(mirjax.InvalidArgumentError, match=f"^{next(iter(fields))} cannot be enforced: ") as raised:
        mirjax.SamplingParams(**fields)
    assert reason in str(raised.value) and len(str(raised.value)) < 300


def test_there_is_at_most_one_constraint():
    assert mirjax.SamplingParams(regex="a").constrained and not mirjax.SamplingParams().constrained
    with pytest.raises(mirjax.InvalidArgumentError, match="regex and choices"):
        mirjax.SamplingParams(regex="a", choices=["a"])


def test_constrained_params_are_values():
    schema, choices = Pet.model_json_schema(), ["b", "a"]
    forms = [mirjax.SamplingParams(json_schema=each) for each in (schema, json.dumps(schema, indent=1), Pet)]
    chosen = mirjax.SamplingParams(choices=choices)
    schema["properties"].clear()
    choices.clear()
    assert len({*forms, dataclasses.replace(forms[0]), chosen, dataclasses.replace(chosen)}) == 2
    assert list(json.loads(forms[0].json_schema)["properties"]) == ["name", "kind", "owner"]
    assert chosen.choices == ("b", "a")


def from_flags(*arguments):
    values = flags.FlagValues()
    define_sampling(values)
    values(["mirjax", *arguments])
    return read_sampling(values, mirjax.SamplingParams())


def test_constraint_flags_keep_their_text():
    assert from_flags("--regex=123").regex == "123"
    assert from_flags("--choices=1", "--choices=true").choices == ("1", "true")


@pytest.mark.parametrize(("name", "text"), [("json_schema", '{"const": "-inf"}'), ("grammar", 'root ::= "é"')])
def test_a_schema_or_grammar_flag_takes_text_or_a_file(tmp_path, name, text):
    (path := tmp_path / "rules").write_text(text, encoding="utf-8")
    assert getattr(from_flags(f"--{name}={text}"), name) == getattr(from_flags(f"--{name}={path}"), name) == text
    with pytest.raises(mirjax.InvalidArgumentError, match="No such file"):
        from_flags(f"--{name}={tmp_path / 'missing'}")
