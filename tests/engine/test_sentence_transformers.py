"""`embed` gives the vectors of sentence-transformers for the folders that it saves."""

import json
import shutil

import numpy as np
import pytest

import mirjax
from mirjax.cli.main import main
from support.checkpoints import WINDOW_FAMILIES, edit_json, make_checkpoint, make_vision_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint, rename_tensors
from support.engines import engine, greedy, random_prompts
from support.sentence_models import as_older_layout, encode, save_sentence_model

# The two files' engines have the same shapes, and so share their compiled steps.
pytestmark = pytest.mark.xdist_group("engine.test_embeddings")

TEXTS = ["A cat Sleeps.", "x", "ΟΔΟΣ </s> Ünï", "A text that is longer than one step of a decoder."]
ALL_MODES = ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean"]
PROMPTS = {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}
PARTS = "{% for m in messages %}[{{ m.role }}]{{ m.content[0].text }}{{ eos_token }}{% endfor %}{{ note }}"
BERT_SIZES = {"max_num_batched_tokens": 64}


def dense(inputs, outputs, **arguments):
    return "Dense", {"in_features": inputs, "out_features": outputs, **arguments}


def processing(**sections):
    return {"transformer": {"processing_kwargs": sections}}


ENCODERS = {
    "truncate_dim": {"layers": [("Normalize", {})], "truncate_dim": 10},
    "max": {"pooling": "max"},
    "dense": {"pooling": "cls", "layers": [dense(48, 20), ("Normalize", {})]},
    "every layer": {
        "pooling": ["max", "mean"],
        "layers": [
            dense(96, 30, activation_function="GELU", use_residual=True),
            ("Dropout", {}),
            ("LayerNorm", {"dimension": 30}),
            ("Normalize", {}),
            dense(30, 30, activation_function="Identity", use_residual=True, bias=False),
        ],
    },
    "prompt left out": {"pooling": ALL_MODES, "include_prompt": False, **PROMPTS},
    "max_length": processing(text={"max_length": 30, "add_special_tokens": False}, common={"max_length": 9}),
}
DECODERS = {
    "chat": {"pooling": "lasttoken"},
    "chat with a prompt": {"pooling": ALL_MODES, "include_prompt": False, **PROMPTS},
    "chat that is cut": processing(text={"max_length": 30}, chat_template={"add_generation_prompt": True, "note": "!"}),
    "chat that loses its end": processing(chat_template={"max_length": 20, "restore_suffix": False}),
    "chat in parts": {"transformer": {"processor_kwargs": {"chat_template": PARTS}, "max_seq_length": 24}, **PROMPTS},
    "text alone, prompt left out": {
        "pooling": ALL_MODES,
        "include_prompt": False,
        "transformer": {
            "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
            "module_output_name": "token_embeddings",
        },
        **PROMPTS,
    },
}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_bert_checkpoint(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    return save_sentence_model(tmp_path_factory.mktemp("saved"), bert, "mean", [dense(48, 20), ("Normalize", {})])


def assert_same(ours, theirs):
    assert ours.shape == theirs.shape and np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ENCODERS)
def test_an_encoders_folder_gives_the_librarys_vectors(bert, tmp_path, case):
    folder = save_sentence_model(tmp_path, bert, **ENCODERS[case])
    assert_same(engine(folder, **BERT_SIZES).embed(TEXTS), encode(folder, TEXTS))


@pytest.mark.parametrize("case", DECODERS)
def test_a_decoders_folder_gives_the_librarys_vectors_in_chunks(tiny, tmp_path, case):
    folder = save_sentence_model(tmp_path, tiny, **DECODERS[case])
    assert_same(engine(folder).embed(TEXTS), encode(folder, TEXTS))


def test_the_form_of_a_message_follows_from_the_template_if_the_folder_does_not_say(tiny, tmp_path):
    folder = save_sentence_model(tmp_path, tiny, **DECODERS["chat in parts"])
    entry = {"method": "forward", "method_output_name": "last_hidden_state"}
    edit_json(folder / "sentence_bert_config.json", modality_config={"text": entry, "message": entry})
    assert_same(engine(folder).embed(TEXTS, prefix="Other"), encode(folder, TEXTS, prompt="Other"))


@pytest.mark.redundant
def test_a_bidirectional_decoders_folder_gives_the_librarys_vectors(tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "in") / "config.json", is_causal=False)
    folder = save_sentence_model(tmp_path / "out", tmp_path / "in", ALL_MODES)
    assert_same(engine(folder, max_num_batched_tokens=64).embed(TEXTS), encode(folder, TEXTS))


def test_a_folder_like_embedding_gemmas_gives_the_librarys_vectors(tmp_path):
    base = make_checkpoint(tmp_path / "in", "Gemma3", **WINDOW_FAMILIES["gemma3"][1])
    rename_tensors(base, lambda name: [name.removeprefix("model.")])
    edit_json(base / "config.json", architectures=["Gemma3TextModel"], use_bidirectional_attention=True)
    (base / "chat_template.jinja").unlink()
    linear = {"activation_function": "Identity", "bias": False}
    layers = [dense(48, 96, **linear), dense(96, 48, **linear), ("Normalize", {})]
    folder = save_sentence_model(tmp_path / "out", base, "mean", layers, prompts={"query": "query: "})
    ours = engine(folder, max_num_batched_tokens=64).embed(TEXTS, prefix="query: ")
    assert_same(ours, encode(folder, TEXTS, prompt_name="query"))


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.redundant
def test_all_mpnet_gives_the_librarys_vectors():
    name, texts = "sentence-transformers/all-mpnet-base-v2", [*TEXTS, "", "A long text goes on. " * 70]
    with mirjax.LLM(name, compilation_cache=False, progress=False, dtype="float32") as llm:
        results = llm.embed(texts, details=True)
    assert results[-1].tokens == 384
    assert_same(np.array([result.vector for result in results]), encode(name, texts))


@pytest.mark.redundant
def test_a_multimodal_folder_gives_the_librarys_vectors_for_texts(tmp_path):
    folder = save_sentence_model(tmp_path / "out", make_vision_checkpoint(tmp_path / "in", "smolvlm"), **PROMPTS)
    assert_same(engine(folder).embed(TEXTS), encode(folder, TEXTS))


def test_the_layout_of_published_models_gives_the_librarys_vectors(bert, tmp_path):
    folder = save_sentence_model(tmp_path, bert, ["max", "mean"], [dense(96, 20), ("Normalize", {})])
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False, "pooling_mode_max_tokens": True}
    tokenizer = {"model_max_length": 18, "truncation_side": "left"}
    as_older_layout(folder, flags, max_seq_length=12, do_lower_case=True, tokenizer_args=tokenizer)
    (folder / "sentence_bert_config.json").rename(folder / "sentence_roberta_config.json")
    edit_json(folder / "tokenizer_config.json", extra_special_tokens=["<SEP>"])
    config = json.loads((folder / "tokenizer.json").read_text())
    config["model"]["vocab"]["<SEP>"] = config["model"]["vocab"].pop("w299")
    edit_json(folder / "tokenizer.json", model=config["model"])
    texts = [*TEXTS, "A<SEP>ΟΔΟΣ"]
    assert_same(engine(folder, **BERT_SIZES).embed(texts), encode(folder, texts))


def test_the_callers_options_apply_around_the_folders_layers(saved, tmp_path):
    edit_json(
        shutil.copytree(saved, tmp_path, dirs_exist_ok=True) / "config_sentence_transformers.json", truncate_dim=8
    )
    llm = engine(tmp_path, **BERT_SIZES)
    assert_same(llm.embed(TEXTS, normalize=np.True_), encode(tmp_path, TEXTS, normalize_embeddings=True))
    modules = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps(modules[:-1]))
    assert_same(llm.embed(TEXTS, normalize=False, truncate=np.int64(60)), encode(tmp_path, TEXTS))
    assert llm.embed([]).shape == (0, 8) and np.isnan(llm.embed([[1000], [1]])).sum(1).tolist() == [8, 0]
    with pytest.raises(mirjax.InvalidArgumentError, match="Dense module takes 48 values, but gets 96"):
        llm.embed("a", pooling=["mean", "max"])


def test_a_text_that_the_template_refuses_fails_alone(tiny, tmp_path):
    template = "{{ raise_exception('no x') if messages[0].content == 'x' else messages[0].content }}"
    folder = save_sentence_model(tmp_path, tiny, transformer={"processor_kwargs": {"chat_template": template}})
    bad, good = engine(folder).embed(["x", TEXTS[0] * 2], details=True)
    assert "no x" in bad.error
    assert_same(good.vector, encode(folder, TEXTS[0] * 2))


def test_a_prefix_that_is_left_out_needs_a_text_after_it(tiny, tmp_path):
    folder = save_sentence_model(tmp_path, tiny, **DECODERS["text alone, prompt left out"])
    bad, good = engine(folder).embed(["", "y"], details=True)
    assert "no token follows the prefix" in bad.error and good.error is None


@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_a_converted_folder_keeps_its_modules(saved, tmp_path, format):
    folder = mirjax.convert(saved, tmp_path, format=format)
    ours = engine(folder, **BERT_SIZES).embed(TEXTS)
    assert_same(ours, encode(folder if format == "safetensors" else saved, TEXTS))
    assert_same(ours, encode(saved, TEXTS))


@pytest.mark.redundant
def test_preemption_changes_no_mode(tiny, llm):
    crowded = engine(tiny, admission_reserve=0, decode_headroom=0)
    streams = [crowded.submit(prompt, greedy(20)) for prompt in random_prompts(90, 90, 90, seed=1)]
    while crowded.stats().computed_tokens < 280:
        crowded.step()
    # The text takes nearly every page that is left, so it loses them after a few chunks, when a stream grows.
    prompts = random_prompts(4 * crowded.stats().pages_free - 12)
    found = crowded.embed(prompts, pooling=ALL_MODES)
    assert crowded.stats().preemptions and not any(stream.result().preemptions for stream in streams)
    assert_same(found, llm.embed(prompts, pooling=ALL_MODES))


def test_the_command_writes_over_no_file_and_to_no_address(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("mine.npy", np.arange(3))
    for output in ("mine.npy", "gs://bucket/out.npy", "absent/out.npy"):
        assert main(["embed", f"--model={saved}", "--prompt=a", f"--output={output}"]) == 2
    assert np.load("mine.npy").tolist() == [0, 1, 2] and len(list(tmp_path.iterdir())) == 1
