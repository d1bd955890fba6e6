"""A deterministic engine gives the same bits under every schedule, scores them alike, and agrees with transformers."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mirjax
from mirjax.config.parallel import Split
from mirjax.engine.deterministic import restrict
from mirjax.runtime import prompt_logprobs
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint, make_vision_checkpoint
from support.encoder_checkpoints import (
    assert_same_answer_seq2seq,
    encoder_hidden,
    make_bert_checkpoint,
    make_t5_checkpoint,
)
from support.engines import engine, greedy, random_prompts
from support.image_oracle import assert_same_answer_with_images
from support.images import asking, picture
from support.oracle import assert_same_answer
from support.schedules import bits_of, repeat
from support.sliding_oracle import sliding_logprobs

pytestmark = pytest.mark.slow
# With its output, it spans two blocks of keys.
(PROMPT,) = random_prompts(54)
RAW = mirjax.SamplingParams(max_tokens=20, seed=1, ignore_eos=True, top_logprobs=3)
COOL = dataclasses.replace(RAW, seed=2, temperature=0.7, logprobs_mode="processed")
SHAPED = dataclasses.replace(COOL, seed=3, top_k=50, top_p=0.9, repetition_penalty=1.2, frequency_penalty=0.3)
TIGHT = {"num_pages": 36, "host_pages": 64, "decode_headroom": 0, "admission_reserve": 0}
ROOMY = TIGHT | {"num_pages": 150, "max_num_seqs": 13, "max_num_batched_tokens": 21, "decode_steps": 1}


def exact(model, **fields):
    return engine(model, **TIGHT | fields, deterministic=True)


def assert_met(found, *events):
    assert not [event for event in events if not found.met[event]], found.met


def assert_scored_as_sampled(llm, prompt, raw, cool=None):
    llm.clear_cache()
    assert llm.score([prompt], [raw.token_ids])[0].token_logprobs == raw.logprobs
    if cool is not None:
        assert llm.score([prompt], [cool.token_ids], temperature=0.7)[0].token_logprobs == cool.logprobs


@pytest.mark.usual_code
def test_fifty_schedules_give_the_same_bits_when_compiled_as_for_users(tmp_path):
    jax.config.update("jax_disable_most_optimizations", False)
    sizes = {"hidden_size": 256, "intermediate_size": 600, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = make_checkpoint(tmp_path, tokenizer=False, **sizes, vocab_size=1003, tie_word_embeddings=True)
    engines = [exact(model), exact(model, **ROOMY), exact(model, preemption="partial", policy="prefill_first")]
    found = repeat(engines, PROMPT, [RAW, COOL, SHAPED], 50)
    assert found.variants == [1, 1, 1] and len(found.shapes) == 2
    assert_met(found, "preempted", "device", "host", None, "hit inside a page", "chunked", "beside a prefill", "row 8")
    raw, cool, _ = (own[0] for own in found.completions)
    assert_same_answer(model, [raw], greedy=False)

    for llm in engines[:2]:
        assert_scored_as_sampled(llm, PROMPT, raw, cool)
    (read,) = engines[1].generate([PROMPT + raw.token_ids], greedy(1, prompt_logprobs=True, top_logprobs=3))
    assert (read.prompt_logprobs[-20:], read.prompt_top_logprobs[-20:]) == (raw.logprobs, raw.top_logprobs)
    alone = engines[0].embed([PROMPT], pooling="mean")[0]
    np.testing.assert_array_equal(engines[1].embed([PROMPT[:5], PROMPT], pooling="mean")[1], alone)


def test_the_same_schedules_give_other_bits_with_the_flag_off(tiny):
    assert min(repeat([engine(tiny, max_num_seqs=2)], PROMPT, [RAW, COOL, SHAPED], 6).variants) > 1


def test_windows_sinks_and_experts_from_checkpoints_and_by_replay(tmp_path):
    family, settings = WINDOW_FAMILIES["gpt-oss"]
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    engines = [exact(model), exact(model, max_checkpoints=0, preemption="partial")]
    found = repeat(engines, PROMPT, [RAW, COOL], 16)
    assert found.variants == [1, 1]
    assert_met(found, "preempted", "device", "host", "chunked", "beside a prefill")
    assert engines[0].stats().restored_checkpoints and engines[1].stats().replays
    assert_scored_as_sampled(engines[0], PROMPT, *(own[0] for own in found.completions))
    assert_same_answer(model, found.completions[0][:1], greedy=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sliding_context(tiny, dtype):
    llm = exact(tiny, context_overflow="slide", max_model_len=20, dtype=dtype, scan_layers=True)
    found = repeat([llm], PROMPT, [RAW], 10)
    assert found.variants == [1] and llm.stats().restored_checkpoints and llm.stats().replays
    raw = found.completions[0][0]
    assert_scored_as_sampled(llm, PROMPT, raw)
    if dtype == "float32":
        wanted = sliding_logprobs(tiny, PROMPT + raw.token_ids, 20, 4)[-20:]
        np.testing.assert_allclose(raw.logprobs, wanted, atol=1e-4, rtol=0)


@pytest.mark.redundant
def test_drafts_change_no_bit(tiny):
    engines, likeliest = [exact(tiny), exact(tiny, speculation="ngram")], greedy(40, top_logprobs=1)
    narrow = dataclasses.replace(SHAPED, logit_bias={5: 12.0, 6: 12.0})
    found = repeat(engines, PROMPT, [likeliest, narrow], 7)
    assert found.variants == [1, 1] and 0 < engines[1].stats().accepted_drafts < engines[1].stats().drafts
    assert_same_answer(tiny, found.completions[0][-1:])


@pytest.mark.redundant
def test_recurrent_layers_and_images(tmp_path):
    model, images = make_vision_checkpoint(tmp_path, "qwen3.5"), [picture(40, 60, 0), picture(60, 28, 2)]
    llm = exact(model, num_pages=40, state_slots=12, encoder_pages=40, max_model_len=128)
    chat = asking("Which?", *images)
    found = repeat([llm], chat, [RAW, COOL], 10)
    assert found.variants == [1, 1] and llm.stats().restored_checkpoints
    assert_met(found, "preempted", "chunked", "beside a prefill")
    llm.clear_cache()
    beside = llm.chat([asking("", picture(24, 24, 1)), chat], RAW)[1]
    assert bits_of(beside) == bits_of(found.completions[0][0])
    assert_same_answer_with_images(model, [beside], [images], greedy=False)


@pytest.mark.redundant
def test_t5(tmp_path):
    model = make_t5_checkpoint(tmp_path, gated=True, tokenizer=False)
    llm, source = exact(model, max_model_len=64, num_pages=12, encoder_pages=40), PROMPT[:11]
    found = repeat([llm], source, [RAW], 8)
    assert found.variants == [1]
    assert_met(found, "preempted", "row 1")
    assert_scored_as_sampled(llm, source, found.completions[0][0])
    assert_same_answer_seq2seq(model, found.completions[0][:1], greedy=False)


def test_an_encoders_embeddings(tmp_path):
    model, texts = make_bert_checkpoint(tmp_path, tokenizer=False), random_prompts(5, 40, 21, 33)
    llm = exact(model, max_num_batched_tokens=128)
    together = llm.embed(texts, pooling="mean", normalize=False)
    assert llm.stats().steps == 1
    np.testing.assert_array_equal(together, [llm.embed([t], pooling="mean", normalize=False)[0] for t in texts])
    np.testing.assert_allclose(together, [encoder_hidden(model, each).mean(0) for each in texts], atol=1e-4, rtol=0)


@pytest.mark.usefixtures("on_cpus")
@pytest.mark.redundant
def test_replicas_that_cut_their_heads_and_share_their_experts(tmp_path):
    family, settings = WINDOW_FAMILIES["qwen3-moe"]
    settings = settings | {"num_experts": 8, "use_sliding_window": False}
    model = make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    sizes = {"tensor_parallel_size": 2, "data_parallel_size": 2, "expert_parallel_size": 4}
    llm = exact(model, **sizes, routing="round_robin", scan_layers=True)
    found = repeat([llm], PROMPT, [RAW], 6)
    assert found.variants == [1]
    assert_met(found, "replica 0", "replica 1")
    assert_scored_as_sampled(llm, PROMPT, found.completions[0][0])
    assert_same_answer(model, found.completions[0][:1], greedy=False)


def test_its_pages_never_mix_with_those_of_other_arithmetic(tiny, llm):
    ours, other_limits = exact(tiny), exact(tiny, decode_headroom=3, policy="latency")
    assert ours.state.cache.fingerprint == other_limits.state.cache.fingerprint != llm.state.cache.fingerprint
    assert ours.stats().steps == ours.stats().pages_cached == 0


@pytest.mark.parametrize("fault", ["a row of a tile", "the scorer"])
def test_an_engine_whose_compiler_breaks_the_promise_is_refused(tiny, monkeypatch, fault):
    def last_row_otherwise(model, hidden):
        return model.logits(hidden.at[-1].mul(1 + 1e-4 * jnp.cos(jnp.arange(hidden.shape[1]))))

    def scorer(*arguments):
        first, *rest = score(*arguments)
        return jnp.nextafter(first, 0), *rest

    score = prompt_logprobs._score_as_sampled
    if fault == "the scorer":
        monkeypatch.setattr(prompt_logprobs, "_score_as_sampled", scorer)
    else:
        monkeypatch.setattr(prompt_logprobs, "logits_apart", last_row_otherwise)
        monkeypatch.setattr(prompt_logprobs, "_score_as_sampled", lambda *arguments: score(*arguments))
    with pytest.raises(mirjax.InvalidArgumentError, match=r"is not deterministic for this model .* position \d+"):
        exact(tiny)


def test_what_would_not_repeat_is_refused_with_its_cause(tiny, tmp_path):
    with pytest.raises(mirjax.InvalidArgumentError, match="pallas_tpu cannot be deterministic"):
        exact(tiny, attention="pallas_tpu", interpret=True)
    family, settings = HYBRID_FAMILIES["qwen3.5"]
    with pytest.raises(mirjax.InvalidArgumentError, match="recurrent layers cannot check drafts"):
        exact(make_checkpoint(tmp_path, family, tokenizer=False, **settings), speculation="ngram")
    with pytest.raises(mirjax.InvalidArgumentError, match="deterministic must be"):
        mirjax.EngineConfig(deterministic="yes")

    def gpus(**sizes):
        return types.SimpleNamespace(platform="gpu", processes=[0], split=Split(**sizes))

    config = mirjax.EngineConfig(deterministic=True)
    assert restrict(config, gpus(replicas=4, devices=2, tensor=2), recurrent=False).attention == "xla"
    for sizes in ({"devices": 4, "tensor": 4}, {"replicas": 4, "experts": 4}):
        with pytest.raises(mirjax.InvalidArgumentError, match="a sum over 4 devices"):
            restrict(config, gpus(**sizes), recurrent=False)
    params = [greedy(), greedy(hidden_states=True), greedy(steering={1: np.ones(48)})]
    plain, *probing = exact(tiny).generate([PROMPT] * 3, params)
    assert plain.error is None and all("steering cannot be deterministic" in each.error for each in probing)
