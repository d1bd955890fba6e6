"""`beam_search` finds transformers' beams, with their scores."""

import json
import re
import shutil

import pytest
import transformers

import mirjax
from support.engines import assert_idle, engine, random_prompts, tokens_of
from support.families import make_family
from support.judge import needs_torch
from support.marks import redundant
from support.oracle import GPT2, assert_same_answer

PROMPTS = random_prompts(7, 18, 1)
# With so many end tokens, beams end at every length, and a beam's likeliest tokens may all be ends.
ENDS = list(range(0, 300, 7))


@needs_torch
def their_beams(model, prompt, width, max_tokens, length_penalty):
    import torch

    config = transformers.AutoConfig.from_pretrained(model)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    found = kind.from_pretrained(model, dtype="float32").generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        **{"num_beams": width, "num_return_sequences": width, "max_new_tokens": max_tokens, "do_sample": False},
        **{"length_penalty": length_penalty, "return_dict_in_generate": True, "output_scores": True},
    )
    start, lengths = 1 if config.is_encoder_decoder else len(prompt), (found.beam_indices >= 0).sum(1).tolist()
    beams = [row[start : start + length] for row, length in zip(found.sequences.tolist(), lengths, strict=True)]
    return beams, found.sequences_scores.tolist()


def assert_their_beams(model, llm, prompts, width, max_tokens, length_penalty=1.0, tolerance=1e-4):
    found = llm.beam_search(prompts, width, max_tokens, length_penalty)
    assert [(beam.prompt_index, beam.sample_index) for beam in found] == [
        (index, rank) for index in range(len(prompts)) for rank in range(width)
    ]
    for index in range(len(prompts)):
        ours = found[index * width : (index + 1) * width]
        beams, scores = their_beams(model, ours[0].prompt_token_ids, width, max_tokens, length_penalty)
        assert tokens_of(ours) == beams
        assert [beam.beam_score for beam in ours] == pytest.approx(scores, abs=tolerance, rel=1e-5)
    assert_idle(llm)
    return found


def with_generation_config(model, folder, **values):
    shutil.copytree(model, folder)
    (folder / "generation_config.json").write_text(json.dumps(values | {"pad_token_id": 0}))
    return folder


@pytest.fixture(scope="module")
def ending(tiny, tmp_path_factory):
    return with_generation_config(tiny, tmp_path_factory.mktemp("ending") / "model", eos_token_id=ENDS)


@pytest.mark.parametrize(("width", "penalty"), [(3, 1.0), (4, 0.0), (2, 2.5), redundant(3, -1.0), redundant(25, 1.0)])
def test_beams_that_end_early_under_a_length_penalty(ending, width, penalty):
    found = assert_their_beams(ending, engine(ending), PROMPTS, width, 10, penalty)
    assert any(beam.finish_reason == "stop" and len(beam.token_ids) < 10 for beam in found)
    assert all((beam.finish_reason == "stop") == (beam.token_ids[-1] in ENDS) for beam in found)
    assert_same_answer(ending, found, greedy=False)


def test_a_prompt_is_computed_once_and_each_beam_one_token_a_round(tiny, llm):
    found = assert_their_beams(tiny, llm, PROMPTS[1:2], 4, 9)
    assert llm.stats().computed_tokens == 18 + 4 * 8
    assert found[0].text == llm.tokenizer.decode(found[0].token_ids) and found[0].top_logprobs is None
    greedy = mirjax.SamplingParams(max_tokens=9, temperature=0)
    assert tokens_of(llm.beam_search(PROMPTS, 1, 9)) == tokens_of(llm.generate(PROMPTS, greedy))


@pytest.mark.redundant
def test_the_checkpoints_bans_and_forced_tokens_apply_as_in_transformers(tiny, tmp_path):
    rules = {"no_repeat_ngram_size": 1, "min_new_tokens": 3, "suppress_tokens": list(range(100, 200))}
    forced = {"forced_eos_token_id": ENDS[1], "forced_bos_token_id": 9}
    model = with_generation_config(tiny, tmp_path / "model", eos_token_id=ENDS[:10], **rules, **forced)
    assert_their_beams(model, engine(model), PROMPTS, 3, 6)


@pytest.mark.redundant
@pytest.mark.parametrize("family", ["gemma3", "qwen3-next"])
def test_windows_and_recurrent_layers(tmp_path, family):
    model = make_family(tmp_path, family)
    assert_their_beams(model, engine(model), PROMPTS[:2], 3, 12)


@pytest.mark.redundant
@pytest.mark.real_model
@pytest.mark.parametrize("model", [GPT2, "google-t5/t5-small"])
def test_a_published_model(model):
    prompts = ["translate English to German: The house is wonderful.", "The capital of France is"]
    assert_their_beams(model, engine(model, max_model_len=64), prompts, 4, 14, tolerance=1e-3)


def test_a_constraint_holds_in_every_beam_and_a_bad_prompt_fails_alone(tiny):
    llm = engine(tiny, max_waiting=2)
    found = llm.beam_search([[10**6], PROMPTS[0]], 3, 8, params=mirjax.SamplingParams(regex="[a-f]{2,3}"))
    assert all("outside the vocabulary" in beam.error for beam in found[:3])
    assert all(re.fullmatch("[a-f]{2,3}", beam.text) for beam in found[3:]) and len(found) == 6
    steps = llm.stats().steps
    assert len(llm.beam_search(PROMPTS[0], 2, 8, params=mirjax.SamplingParams(stop_token_ids=range(300)))) == 2
    assert llm.stats().steps == steps + 1
    for arguments in ((0, 4), (2, 0), (2, 4, float("nan"))):
        with pytest.raises(mirjax.InvalidArgumentError, match=r"beam_width|max_tokens|length_penalty"):
            llm.beam_search(PROMPTS, *arguments)
    assert_idle(llm)
