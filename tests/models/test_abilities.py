"""What each kind of model says that it can do."""

import dataclasses

import pytest

import mirjax
from mirjax.models import Settings, empty_model, family_of

DECODER = {"generate", "score", "embed", "train", "hidden_states"}
VISION = {"text_config": {}, "vision_config": {"depth": 1, "out_hidden_size": 4096}}


def abilities(**values):
    family = family_of(settings := Settings(values))
    return family.abilities(family.read(settings))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"model_type": "llama"}, DECODER),
        ({"model_type": "llama", "architectures": ["LlamaModel"]}, {"embed", "hidden_states"}),
        ({"model_type": "qwen2", "is_causal": False}, {"embed", "train", "hidden_states", "encoder_only"}),
        ({"model_type": "gpt_oss"}, DECODER | {"attention_sinks"}),
        ({"model_type": "qwen3_5", **VISION}, DECODER | {"images", "recurrent"}),
        ({"model_type": "bert"}, {"embed", "encoder_only", "absolute_positions"}),
        ({"model_type": "t5"}, {"generate", "score", "encoder_decoder", "relative_bias"}),
    ],
)
def test_a_family_states_its_abilities_before_a_model_is_built(values, expected):
    assert {name for name, value in dataclasses.asdict(abilities(**values)).items() if value is True} == expected


def test_a_refusal_gives_the_reason_and_the_calls_that_work():
    with pytest.raises(mirjax.InvalidArgumentError, match=r"cannot embed; use generate or score$"):
        abilities(model_type="t5").require("embed")
    with pytest.raises(mirjax.InvalidArgumentError, match=r"cannot score, as is_causal .* bidirectional; use embed$"):
        abilities(model_type="llama", is_causal=False).without_head("it has no head").require("score")


def test_a_bidirectional_decoder_asks_for_no_kv_cache():
    assert empty_model(Settings({"model_type": "llama", "is_causal": False})).cache_specs == ()
