"""A LoRA adapter is merged as it loads, to what peft's own forward pass gives, or is refused by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import mirjax
from mirjax.checkpoints import Source, check_weights, open_weights
from mirjax.checkpoints.load import build_for
from mirjax.config.parallel import Split
from mirjax.models import Settings, family_of
from support.adapters import TOKENS, beside, lora_fields, make_adapter, transformers_outputs
from support.checkpoints import (
    HYBRID_FAMILIES,
    WINDOW_FAMILIES,
    byte_tokenizer,
    edit_json,
    make_checkpoint,
    make_mxfp4_checkpoints,
    make_vision_checkpoint,
)
from support.encoder_checkpoints import make_bert_checkpoint, make_t5_checkpoint
from support.engines import engine, greedy
from support.splits import loaded

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def opened(folder):
    source = Source.find(folder)
    model, tensors = build_for(Settings(source.read_json("config.json")), source, np.dtype("float32"), True)
    return model, check_weights(model, tensors)


def merged_outputs(adapter, folder):
    """What transformers answers with the tensors that mirjax would load, so that no program is compiled."""
    from mirjax.checkpoints.load import settings_for

    (model, tensors), config = opened(adapter), Source.find(adapter).read_json("config.json")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings_for(Settings(config), tensors).values))
    whole = {model.public_name(name): np.array(tensors.read_whole(name)) for name in tensors.entries}
    save_file(whole, folder / "model.safetensors", {"format": "pt"})
    return transformers_outputs(folder)


def assert_merges_as_peft(base, tmp_path, **fields):
    expected = make_adapter(tmp_path / "adapter", base, **fields)
    np.testing.assert_allclose(merged_outputs(tmp_path / "adapter", tmp_path / "merged"), expected, atol=1e-4)
    assert np.abs(transformers_outputs(base) - expected[:, :300]).max() > 0.01


def assert_answers(llm, logits):
    (completion,) = llm.generate([TOKENS], greedy(1))
    assert list(completion.token_ids) == [logits[-1].argmax()]
    np.testing.assert_allclose(completion.logprobs, [log_softmax(logits[-1]).max()], atol=1e-4)


@pytest.fixture
def folder(lora, tmp_path):
    return shutil.copytree(lora[0], tmp_path / "adapter")


def test_an_adapter_beside_a_model_is_merged_into_that_model(tiny, lora, tmp_path):
    both = beside(tiny, lora[0], tmp_path / "both")
    edit_json(both / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    assert_answers(engine(both), lora[1])


def test_an_adapter_alone_loads_on_its_base_and_as_new_weights(tiny, lora):
    llm, plain = engine(lora[0]), engine(tiny)
    assert_answers(llm, lora[1])
    assert llm.tokenizer.encode("ab") == plain.tokenizer.encode("ab")
    assert llm.state.cache.fingerprint != plain.state.cache.fingerprint
    plain.update_weights(lora[0])
    assert plain.state.cache.fingerprint == llm.state.cache.fingerprint


def test_an_adapter_on_the_hub_takes_its_base_at_the_named_revision(tiny, tied, lora, folder, hub):
    hub.publish("owner/base", tied)
    hub.publish("owner/base", tiny, "trained-on")
    edit_json(folder / "adapter_config.json", base_model_name_or_path="owner/base", revision="trained-on")
    # transformers, too, passes over a model that is beside an adapter on the hub.
    shutil.copy(tied / "config.json", folder), shutil.copy(tied / "model.safetensors", folder)
    assert_answers(engine(hub.publish("owner/adapter", folder)), lora[1])


def test_an_adapter_brings_its_whole_tokenizer_or_none(tiny, folder):
    (folder / "chat_template.jinja").write_text("mine")
    with pytest.raises(mirjax.CheckpointError, match=r"has chat_template\.jinja, but no vocabulary"):
        Source.find(folder).fetch_tokenizer()
    byte_tokenizer().save_pretrained(folder)
    files = Source.find(folder).fetch_settings()
    assert (files["tokenizer.json"].parent, files["config.json"].parent) == (folder, tiny)
    assert Source.find(folder).fetch_tokenizer() == folder
    assert "adapter_config.json" not in files


@pytest.mark.parametrize(
    "fields",
    [
        {"use_rslora": True, "rank_pattern": {"layers.1.mlp.down_proj": 5}, "alpha_pattern": {"^model.*q_proj": 7}},
        {"use_dora": True, "target_modules": ["embed_tokens", "lm_head", "k_proj", "up_proj"]},
        {"fan_in_fan_out": True, "lora_bias": True, "target_modules": ["q_proj"], "bias": "all"},
        {"target_modules": "all-linear", "exclude_modules": ["o_proj"], "init_lora_weights": "gaussian"},
        {"layers_to_transform": [1], "layers_pattern": "layers", "modules_to_save": ["norm", "0.mlp"]},
        {"target_modules": r".*\.embed_tokens"},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["lm_head"], "vocab": 304},
        {"target_modules": ["embed_tokens"], "vocab": 304},
        {"trainable_token_indices": [3, 200]},
        {"trainable_token_indices": [301, 3], "vocab": 304},
        {"trainable_token_indices": {"embed_tokens": [3], "lm_head": [4, 5]}},
        {"target_modules": [], "target_parameters": ["v_proj.weight"]},
    ],
    ids=str,
)
def test_each_option_gives_pefts_logits_on_a_tied_model(tied, tmp_path, fields):
    assert_merges_as_peft(tied, tmp_path, **fields)


def family(name):
    kind, settings = (WINDOW_FAMILIES | HYBRID_FAMILIES)[name]
    return lambda folder: make_checkpoint(folder, kind, tokenizer=False, **settings)


def old_t5(folder):
    """Its config says nothing of the head's scale but through the tie."""
    make_t5_checkpoint(folder, tie_word_embeddings=True)
    edit_json(folder / "config.json", "scale_decoder_outputs", tie_word_embeddings=True)
    return folder


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (family("qwen3-moe"), {"target_modules": "all-linear"}),
        (
            family("gpt-oss"),
            {"target_parameters": ["0.mlp.experts.down_proj", "experts.gate_up_proj", "router.weight"]},
        ),
        (family("gemma3"), {"target_modules": ["embed_tokens", "v_proj"]}),
        (family("qwen3.5"), {"target_modules": "all-linear"}),
        (old_t5, {"target_modules": ["q", "wo", "lm_head"]}),
        (make_bert_checkpoint, {"target_modules": ["query", "dense", "word_embeddings"]}),
    ],
    ids=["qwen3-moe", "gpt-oss", "gemma3", "qwen3.5", "t5", "bert"],
)
def test_other_families_give_pefts_outputs(tmp_path, make, fields):
    assert_merges_as_peft(make(tmp_path / "base"), tmp_path, **fields)


def test_a_convolution_of_an_image_encoder_is_merged(tmp_path):
    base, name = make_vision_checkpoint(tmp_path / "base", "smolvlm"), "model.vision_model.embeddings.patch_embedding"
    make_adapter(tmp_path / "adapter", base, target_modules=["patch_embedding"])
    a, b = (tensor for _, tensor in sorted(load_file(tmp_path / "adapter/adapter_model.safetensors").items()))
    expected = load_file(base / "model.safetensors")[f"{name}.weight"] + 1.5 * np.tensordot(b[..., 0, 0], a, 1)
    np.testing.assert_allclose(opened(tmp_path / "adapter")[1].read_whole(f"{name}.weight"), expected, atol=1e-6)


def test_any_box_has_the_bits_of_the_whole_merged_tensor(tied, tmp_path, monkeypatch):
    fields = {"target_modules": ["embed_tokens", "up_proj"], "use_dora": True, "r": 37}
    make_adapter(tmp_path, tied, **fields)
    whole = opened(tmp_path)[1]
    for name in ("model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"):
        expected = whole.read_whole(name)
        with monkeypatch.context() as patch:
            patch.setattr("mirjax.checkpoints.merged._STRIP_VALUES", 100)
            for box in [(slice(7, 8), slice(0, 48)), (slice(11, 70), slice(5, 6)), (slice(40, 80),)]:
                np.testing.assert_array_equal(opened(tmp_path)[1].read(name, box), expected[box])


def test_products_of_rounded_factors_do_not_depend_on_the_order_of_the_sum():
    from mirjax.checkpoints.merged import _on_grid

    exact = np.random.default_rng(0).lognormal(0, 2, (2, 40, 512))
    left, right = _on_grid(exact, axis=2)
    np.testing.assert_array_equal(left @ right.T, sum(np.outer(left[:, k], right[:, k]) for k in range(511, -1, -1)))
    assert np.all(np.abs(left - exact[0]) <= 2**-22 * exact[0].max(1, keepdims=True))


@pytest.mark.redundant
def test_a_split_model_has_the_same_fingerprint(lora):
    assert loaded(lora[0], Split(devices=2, tensor=2))[1] == loaded(lora[0], Split())[1]


def test_a_16_bit_base_is_merged_before_it_is_rounded(tmp_path):
    base = make_checkpoint(tmp_path / "base", dtype="bfloat16", tokenizer=False)
    expected = make_adapter(tmp_path / "adapter", base)
    edit_json(base / "config.json", dtype="float32")  # So that transformers, the judge, rounds nothing either.
    np.testing.assert_allclose(merged_outputs(tmp_path / "adapter", tmp_path / "merged"), expected, atol=1e-4)


@pytest.mark.redundant
def test_a_trainer_gets_the_merged_model(lora):
    np.testing.assert_allclose(mirjax.load_model(lora[0])(np.array(TOKENS)), lora[1], atol=1e-4)


def test_a_delta_for_each_expert_merges_as_one_for_all_of_them(tmp_path):
    """transformers 4 had a module for each expert, and adapters from then name those."""
    base, adapter = family("qwen3-moe")(tmp_path / "base"), tmp_path / "adapter"
    expected, tensors = make_adapter(adapter, base, target_modules=["down_proj"]), {}
    for name, factor in load_file(adapter / "adapter_model.safetensors").items():
        for expert in range(6):
            part = factor[2 * expert : 2 * expert + 2] if "lora_A" in name else factor[:, expert::6]
            tensors[name.replace("experts.", f"experts.{expert}.down_proj.")] = part.copy()
    save_file(tensors, adapter / "adapter_model.safetensors")
    edit_json(adapter / "adapter_config.json", "target_parameters", target_modules=["down_proj"])
    np.testing.assert_allclose(merged_outputs(adapter, tmp_path / "merged"), expected, atol=1e-4)


def test_convert_merges_an_adapter_once(lora, tmp_path):
    merged = mirjax.convert(lora[0], tmp_path / "merged", format="safetensors", progress=False)
    assert not (merged / "adapter_config.json").exists()
    np.testing.assert_allclose(transformers_outputs(merged), lora[1], atol=1e-4)


@pytest.mark.redundant
def test_an_adapter_serves_as_a_draft_in_int8_and_in_a_snapshot(tiny, lora, folder, tmp_path):
    merged = mirjax.convert(folder, tmp_path / "merged", progress=False)
    for model, fields in [(None, {"quantization": "int8"}), (tiny, {})]:
        prints = {
            engine(model or each, **fields or {"speculation": str(each)}).state.cache.fingerprint
            for each in (folder, merged)
        }
        assert len(prints) == 1
    engine(folder).save(tmp_path / "snapshot")
    assert_answers(mirjax.LLM.restore(tmp_path / "snapshot"), lora[1])
    make_adapter(folder, tiny, seed=1)
    with pytest.raises(mirjax.SnapshotError, match="needs other weights"):
        mirjax.LLM.restore(tmp_path / "snapshot")


@pytest.mark.redundant
def test_an_adapter_on_converted_weights_still_finds_their_damage(tiny, lora, folder, tmp_path):
    base = mirjax.convert(tiny, tmp_path / "base", progress=False)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    assert loaded(folder, Split())[1] == loaded(lora[0], Split())[1]
    manifest = json.loads((base / "mirjax_weights.json").read_text())
    manifest["tensors"]["model.layers.0.self_attn.q_proj.weight"]["checksum"][0] ^= 1
    edit_json(base / "mirjax_weights.json", **manifest)
    with pytest.raises(mirjax.CheckpointError, match=r"q_proj.* is damaged"):
        opened(folder)


@pytest.mark.redundant
def test_an_engine_unties_and_resizes_for_an_adapter(tied, tmp_path):
    logits = make_adapter(tmp_path, tied, modules_to_save=["lm_head"], vocab=304)
    llm = engine(tmp_path)
    assert llm.vocab_size == 304
    assert_answers(llm, logits)


def test_every_field_of_pefts_config_is_judged():
    from mirjax.checkpoints.adapter_config import HARMLESS, HONOURED, REFUSED

    fields = lora_fields()
    assert fields.keys() <= HONOURED | HARMLESS | REFUSED.keys()
    assert len(HONOURED) + len(HARMLESS) + len(REFUSED) == len(HONOURED | HARMLESS | REFUSED.keys())
    assert {name for name, variant in fields.items() if variant} - REFUSED.keys() <= {"use_dora", "init_lora_weights"}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3', but only LORA"),
        ({"peft_type": None}, "has no peft_type"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights is 'pissa_niter_4'.*merge_and_unload"),
        ({"alora_invocation_tokens": [3]}, r"alora_invocation_tokens is \[3\]"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"r": 4}, "gives the rank 4"),
        ({"lora_alpha": "big"}, "lora_alpha must be a number"),
        ({"use_dora": True}, "no lora_magnitude_vector"),
        ({"target_modules": ["q_proj"]}, "down_proj.*leave out"),
        ({"layers_to_transform": 0}, r"layers\.1\..*leave out"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern is no regular expression"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path must be"),
        ({"base_model_name_or_path": "/no/such/base"}, "no folder /no/such/base.*set base_model_name_or_path"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(folder, fields, message):
    edit_json(folder / "adapter_config.json", **fields)
    with pytest.raises(mirjax.CheckpointError, match=message):
        engine(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{QUERY}.lora_B.weight"), "no lora_B beside it"),
        (lambda tensors: tensors.update({f"{QUERY}.lora_E": np.ones(2)}), "lora_E.*has no use"),
        (lambda tensors: tensors.update({f"{QUERY}.lora_A.weight": np.ones((2, 7))}), r"\(2, 7\), does not fit"),
        (lambda tensors: tensors.update({"base_model.model.score.weight": np.ones(2)}), "score.weight.*no place"),
        (lambda tensors: tensors.update({n.replace(".0.", ".9."): t for n, t in tensors.items()}), r"\.9\..*no place"),
        (lambda tensors: tensors.clear(), "holds no tensor"),
    ],
)
def test_no_tensor_of_an_adapter_is_passed_over(folder, change, message):
    tensors = load_file(folder / "adapter_model.safetensors")
    change(tensors)
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(mirjax.CheckpointError, match=message):
        engine(folder)


def test_a_part_that_is_not_run_is_reported(tmp_path, caplog):
    make_adapter(tmp_path / "adapter", make_bert_checkpoint(tmp_path / "base"), target_modules=["dense"])
    opened(tmp_path / "adapter")
    assert caplog.text.count("pooler.dense.lora_A") == 1


def test_what_cannot_be_merged_is_refused(tiny, lora, folder, tmp_path):
    both = beside(tiny, lora[0], tmp_path / "both")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(both))
    with pytest.raises(mirjax.CheckpointError, match="has an adapter too"):
        engine(folder)
    (both / "adapter_model.safetensors").unlink()
    with pytest.raises(mirjax.CheckpointError, match=r"no adapter_model\.safetensors"):
        engine(both)
    make_adapter(folder, make_t5_checkpoint(tmp_path / "t5"), target_modules=["shared"])
    with pytest.raises(mirjax.CheckpointError, match="only some of the encoder, the decoder"):
        engine(folder)

    packed, plain = make_mxfp4_checkpoints(tmp_path, num_hidden_layers=1)
    make_adapter(folder, plain, target_parameters=["down_proj"])
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(packed))
    with pytest.raises(mirjax.CheckpointError, match="stores in MXFP4"):
        open_weights(folder, family_of(Settings(Source.find(packed).read_json("config.json"))))
