import dataclasses
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags

import mirjax
from mirjax.cli.sampling_flags import define_sampling, read_sampling
from support.generation import params_from_tensors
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
        {"logit_bias": {"five": 1}},
        {"sequence_bias": {(1,): 2.0}},
        {"sequence_bias": [[[1, 2], math.nan]]},
        {"sequence_bias": [1, 2]},
        {"no_repeat_ngram_size": -1},
        {"begin_suppress_tokens": [0.5]},
        {"forced_eos_token_id": range(9)},
        {"max_length": 0},
        {"n": True},
        {"stop": [""]},
        {"stop_token_ids": ["a"]},
        {"logprobs_mode": "cooked"},
        {"ignore_eos": "no"},
        {"json_schema": "{oops"},
        {"json_schema": "[]"},
        {"json_schema": {"const": 1j}},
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


PLAIN = {
    **{"return_routed_experts": True, "include_stop_str_in_output": True},
    **{"allowed_token_ids": [1, 2], "capture_positions": [0, -1]},
    **{"max_tokens": 9, "min_tokens": 1, "max_length": 20, "min_length": 3, "seed": 7, "n": 2, "top_logprobs": 3},
    **{"temperature": 0.5, "top_k": 4, "top_p": 0.5, "min_p": 0.25, "penalty_window": 8},
    **{"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    **{"no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 3, "begin_suppress_tokens": [1, 2]},
    **{"forced_bos_token_id": 1, "forced_eos_token_id": [2, 3], "stop_token_ids": 4, "processor_args": [0.5, 1.0]},
    **dict.fromkeys(("ignore_eos", "skip_special_tokens", "return_logits", "prompt_logprobs", "hidden_states"), True),
}


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_every_field_takes_an_array_and_keeps_plain_values(array):
    texts = {"stop": ["a", "b"], "logprobs_mode": "processed", "choices": ["c"], "lora": "d"}
    texts |= {"capture": ["e"], "bad_words": ["f"]}
    given = {name: array(value) for name, value in PLAIN.items()} | {name: np.array(v) for name, v in texts.items()}
    given["logit_bias"] = {"5": array(1.0), np.int8(6): array(-math.inf)}
    given["sequence_bias"] = [(array([1, 2]), array(0.5))]
    given["steering"] = {"-1": array([0.5, 2], jnp.bfloat16)}
    expected = {"logit_bias": {5: 1, 6: -math.inf}, "sequence_bias": {(1, 2): 0.5}, "steering": {-1: [0.5, 2]}}
    given |= {"patch": {"e": {"3": array([0.5, 2])}}, "hook_args": {"e": {"scale": array(2)}}}
    expected |= {"patch": {"e": {3: [0.5, 2]}}, "hook_args": {"e": {"scale": 2}}}
    found, plain = mirjax.SamplingParams(**given), mirjax.SamplingParams(**PLAIN, **texts, **expected)
    assert repr(vars(found)) == repr(vars(plain))
    assert vars(found).keys() - given.keys() == {"json_schema", "regex", "grammar"}


def test_a_jax_seed_and_a_json_key_are_accepted():
    params = mirjax.SamplingParams(seed=jnp.int32(7), logit_bias={"5": 1})
    assert repr((params.seed, params.logit_bias)) == "(7, {5: 1.0})"


def test_a_schema_and_a_pattern_may_come_from_numpy():
    assert mirjax.SamplingParams(json_schema={"enum": np.arange(2)}).json_schema == '{"enum": [0, 1]}'
    assert type(mirjax.SamplingParams(regex=np.str_("a")).regex) is str


def test_torchs_tensors_become_plain_values():
    fields = {"seed": 7, "temperature": 0.5, "ignore_eos": True, "stop_token_ids": 3, "hidden_states": [0, 1]}
    biases = {"logit_bias": {5: 0.5}, "sequence_bias": {(1, 2): -2}}
    vectors = {"processor_args": [0.5, -2], "steering": {0: [1, -4], 1: [0.5, -2]}}
    assert repr(vars(params_from_tensors())) == repr(vars(mirjax.SamplingParams(**fields, **biases, **vectors)))


def test_of_two_keys_that_name_one_token_the_later_counts():
    params = mirjax.SamplingParams(logit_bias={5: 1, "5": 2}, steering={"0": [1], 0: [2]})
    assert (params.logit_bias, params.steering) == ({5: 2}, {0: (2,)})


def test_a_random_key_is_no_seed():
    with pytest.raises(mirjax.InvalidArgumentError, match=r"^seed must be"):
        mirjax.SamplingParams(seed=jax.random.key(0))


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
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"items": {"uniqueItems": True}}}, "'uniqueItems' at #/items"),
        ({"json_schema": {"anyOf": [{"properties": {"a": {"not": {}}}}]}}, "at #/anyOf/0/properties/a"),
        ({"json_schema": {"type": "object", "minProperties": 2}}, "repeating a key"),
        ({"json_schema": {"const": math.nan}}, "would be rounded"),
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
