"""The engine computes what each of tunix's models does, before and after its weights change."""

import functools
import logging

import jax.numpy as jnp
import pytest
import qwix
from flax import nnx
from tunix.models.gemma import model as gemma2
from tunix.models.llama3 import model as llama3

import mirjax
from support.tunix_models import (
    FAMILIES,
    assert_on_policy,
    make_actor,
    make_tokenizer,
    randomize,
    rollout_config,
    rollout_of,
    with_lora,
)

CONFIG = rollout_config(return_logprobs=True, seed=0)


def sync(rollout, actor, kind, seed):
    rollout.update_params(nnx.state(randomize(actor, kind, seed), kind), (kind,))


@pytest.mark.parametrize("family", FAMILIES)
def test_full_weights_give_the_trainers_logprobs(family):
    with rollout_of(actor := make_actor(family)) as rollout:
        assert_on_policy(rollout, actor, CONFIG)
        sync(rollout, actor, nnx.Param, seed=1)
        assert_on_policy(rollout, actor, CONFIG)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama-tied"}))
def test_an_adapter_gives_the_trainers_logprobs_and_leaves_the_base_alone(family, monkeypatch):
    with rollout_of(actor := with_lora(make_actor(family))) as rollout:
        monkeypatch.delattr(mirjax.LLM, "update_weights")
        sync(rollout, actor, nnx.LoRAParam, seed=1)
        assert_on_policy(rollout, actor, CONFIG)


def test_each_module_takes_the_rank_and_alpha_of_its_first_rule():
    actor = with_lora(
        make_actor(),
        qwix.LoraRule(module_path=".*", op_names=("conv_general_dilated",), rank=1, alpha=50.0),
        qwix.LoraRule(module_path="layers/0/.*q_proj", rank=20, alpha=5.0),
        qwix.LoraRule(module_path=".*q_proj|.*down_proj", rank=2, alpha=7.0),
    )
    with rollout_of(randomize(actor, nnx.LoRAParam, seed=1)) as rollout:
        assert_on_policy(rollout, actor, CONFIG)


@pytest.mark.parametrize(("family", "path"), [("llama", ".*lm_head|.*v_proj"), ("qwen3-moe", ".*router")])
def test_an_adapter_that_cannot_stay_apart_is_merged_into_the_first_base(family, path):
    with rollout_of(actor := with_lora(make_actor(family), module_path=path)) as rollout:
        for seed in (1, 2):
            sync(rollout, actor, nnx.LoRAParam, seed)
        assert rollout.lora is None
        assert_on_policy(rollout, actor, CONFIG)


@pytest.mark.parametrize("qtype", ["nf4", "int8"])
def test_qlora_samples_from_the_quantised_base(qtype):
    actor = with_lora(make_actor(), weight_qtype=qtype, tile_size=16)
    with rollout_of(randomize(actor, nnx.LoRAParam, seed=1)) as rollout:
        assert_on_policy(rollout, actor, CONFIG)


def test_an_ignored_rope_theta_is_reported_and_the_documented_fix_is_followed(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING, "mirjax"), rollout_of(make_actor()):
        assert "ignores its rope_theta of 500 and uses 1000000" in caplog.text
    caplog.clear()
    monkeypatch.setattr(llama3, "apply_rope", functools.partial(llama3.apply_rope, rope_theta=500))
    # A config that no other test has traced with the old `apply_rope`.
    config = llama3.ModelConfig(**vars(FAMILIES["llama"][1]) | {"norm_eps": 1e-4})
    monkeypatch.setitem(FAMILIES, "fixed", (llama3.Llama3, config))
    with rollout_of(actor := make_actor("fixed")) as rollout:
        assert_on_policy(rollout, actor, CONFIG)
    assert "rope_theta" not in caplog.text


def test_the_engine_takes_the_actors_dtype():
    actor = make_actor()
    nnx.update(actor, nnx.map_state(lambda _, variable: variable[...].astype(jnp.bfloat16), nnx.state(actor)))
    for config, wanted in [(rollout_config(), "bfloat16"), (rollout_config(data_type=jnp.float32), "float32")]:
        rollout = mirjax.tunix.Rollout(
            rollout_actor=actor, tokenizer=make_tokenizer(), mesh=None, rollout_config=config
        )
        with rollout.llm:
            assert rollout.llm.config.dtype == wanted


def _gemma2():
    return nnx.eval_shape(lambda: gemma2.Gemma(gemma2.ModelConfig.gemma2_2b(), rngs=nnx.Rngs(0)))


def _with_attribute(name, value):
    setattr(actor := make_actor(), name, value)
    return actor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_gemma2, "config from tunix.models.gemma.model, which mirjax cannot run"),
        (lambda: _with_attribute("value_head", nnx.Param(jnp.ones(3))), "a weight at value_head"),
        (lambda: _with_attribute("extra", nnx.LoRAParam(jnp.ones(3))), "no qwix LoraProvider"),
        (lambda: with_lora(make_actor(), weight_qtype="int8", act_qtype="int8"), "leave act_qtype out"),
    ],
)
def test_an_actor_that_the_engine_cannot_repeat_is_refused(make, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message), rollout_of(make()):
        pass
