"""`model_type` picks the family, as in transformers' Auto classes, and `architectures` says which head is stored."""

import shutil

import numpy as np
import pytest
import transformers

import mirjax
from mirjax.models import Settings, family_of, read_llama, registry
from support.checkpoints import edit_json, make_vision_checkpoint
from support.encoder_checkpoints import rename_tensors
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer

REMOTE = {"auto_map": {"AutoModel": "modeling.Qwen2BiModel", "AutoModelForCausalLM": "modeling.Qwen2ForCausalLM"}}


def family(model_type, architecture, **settings):
    return family_of(Settings({"model_type": model_type, "architectures": architecture and [architecture]} | settings))


def test_a_training_wrappers_name_loads(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", architectures=["FSDPLlamaForCausalLM"])
    assert_same_answer(tmp_path, engine(tmp_path).generate(random_prompts(9), greedy(1)))


@pytest.mark.parametrize(
    ("model_type", "architecture", "expected"),
    [
        ("llama", "LLaMAForCausalLM", "LlamaForCausalLM"),
        ("llama", "PeftModel", "LlamaForCausalLM"),
        ("llama", "Qwen2ForCausalLM", "LlamaForCausalLM"),
        ("llama", "FSDPLlamaModel", "LlamaModel"),
        ("llama", "LlamaForSequenceClassification", "LlamaModel"),
        ("mistral", "LlamaForCausalLM", "MistralForCausalLM"),
        ("ministral", None, "MinistralForCausalLM"),
        ("qwen3_moe", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM"),
        ("qwen3_5", "FSDPQwen3_5ForConditionalGeneration", "Qwen3_5ForConditionalGeneration"),
        ("qwen3_5_moe_text", "Qwen3_5MoeTextModel", "Qwen3_5MoeModel"),
        ("gemma3_text", "Gemma3TextModel", "Gemma3Model"),
        ("gpt2", "GPT2DoubleHeadsModel", "GPT2LMHeadModel"),
        ("gpt2", "GPT2Model", "GPT2Model"),
        (None, "GPT2LMHeadModel", "GPT2LMHeadModel"),
        ("gemma4_text", "Gemma4TextModel", "Gemma4Model"),
        ("t5", "T5WithLMHeadModel", "T5ForConditionalGeneration"),
        ("bert", "BertForPreTraining", "BertModel"),
        ("bert", "BertForTokenClassification", "BertModel"),
        ("xlm-roberta", "RobertaModel", "XLMRobertaModel"),
        (None, "RobertaForMaskedLM", "RobertaModel"),
    ],
)
def test_the_model_type_decides(model_type, architecture, expected):
    assert family(model_type, architecture) is registry.FAMILIES[expected]


@pytest.mark.parametrize(
    ("model_type", "architecture", "message"),
    [
        ("granite", "LlamaForCausalLM", "model_type 'granite' is not supported, and it decides"),
        ("gptj", "GPTJForCausalLM", "architecture GPTJForCausalLM is not supported.*Llama, "),
        ("gptj", None, "model_type 'gptj' is not supported"),
        ("t5", "T5EncoderModel", "T5EncoderModel is not supported.*T5ForConditionalGeneration"),
        (None, None, "model_type must be"),
        (["llama"], None, "model_type must be"),
    ],
)
def test_another_family_is_refused_by_name(model_type, architecture, message):
    with pytest.raises(mirjax.CheckpointError, match=message):
        family(model_type, architecture)


@pytest.mark.parametrize(
    ("model_type", "architecture", "settings", "can_work"),
    [
        ("granite", "GraniteForCausalLM", {}, True),
        ("gptj", "GPTJForCausalLM", {}, True),
        ("falcon", "FalconForCausalLM", {}, True),
        ("llava", "LlavaForConditionalGeneration", {}, True),
        ("falcon", "FalconForCausalLM", {"alibi": True}, False),
        ("granite", "GraniteForCausalLM", {"quantization_config": {"quant_method": "awq"}}, True),
        ("granite", "GraniteForSequenceClassification", {}, True),
        ("bloom", "BloomForCausalLM", {}, False),
        ("mamba", "MambaForCausalLM", {}, False),
        ("jamba", "JambaForCausalLM", {}, False),
        ("lfm2", "Lfm2ForCausalLM", {}, False),
        ("bart", "BartForConditionalGeneration", {}, False),
        ("whisper", "WhisperForConditionalGeneration", {}, False),
        ("deberta-v2", "DebertaV2ForSequenceClassification", {}, False),
        ("vit", "ViTModel", {}, False),
    ],
)
def test_a_refusal_suggests_register_model_only_where_that_can_work(model_type, architecture, settings, can_work):
    values = transformers.AutoConfig.for_model(model_type).to_dict() | settings
    with pytest.raises(mirjax.CheckpointError, match="is not supported") as refusal:
        family_of(Settings(values | {"architectures": [architecture]}))
    assert ("register_model" in str(refusal.value)) == can_work


def test_remote_code_gives_way_to_the_librarys_class_and_a_class_of_its_own_is_refused():
    assert family("qwen2", "Qwen2ForCausalLM", **REMOTE) is registry.FAMILIES["Qwen2ForCausalLM"]
    with pytest.raises(mirjax.CheckpointError, match=r"auto_map says that Qwen2BiModel is the checkpoint's own code"):
        family("qwen2", "Qwen2BiModel", **REMOTE)


def test_a_users_family_goes_by_its_name_and_may_read_any_key(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "_REGISTERED", {})
    mirjax.register_model("GraniteForCausalLM", read_llama)
    values = transformers.LlamaConfig().to_dict() | {"attention_chunk_size": 8, "sliding_window": 8, "is_causal": False}
    for model_type, architecture in [("llama", "GraniteForCausalLM"), ("granite", "FSDPGraniteForCausalLM")]:
        settings = Settings(values | {"model_type": model_type, "architectures": [architecture]})
        assert family_of(settings) is registry.FAMILIES["GraniteForCausalLM"]
        assert not family_of(settings).read(settings).causal


@pytest.mark.redundant
@pytest.mark.parametrize(("name", "architecture"), [("smolvlm", "Idefics3Model"), ("qwen3.5", "Qwen3_5Model")])
def test_a_multimodal_model_with_no_head_embeds(tmp_path, name, architecture):
    whole, prompts = make_vision_checkpoint(tmp_path / "whole", name), random_prompts(9)
    bare = shutil.copytree(whole, tmp_path / "bare")
    rename_tensors(bare, lambda name: [name.removeprefix("model.")] if name.startswith("model.") else [])
    edit_json(bare / "config.json", architectures=[architecture])
    np.testing.assert_array_equal(engine(bare).embed(prompts), engine(whole).embed(prompts))
