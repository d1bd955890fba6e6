"""`embed` gives the vectors of sentence-transformers for the folders that it saves, or names what it cannot honour."""

import json
import shutil

import numpy as np
import pytest

import mirjax
from mirjax.checkpoints import Source
from mirjax.cli.main import main
from mirjax.frontend import read_pooling, sentence_files
from mirjax.frontend.pooling import MODE_NAMES, POOLINGS
from mirjax.frontend.sentence_layers import ACTIVATIONS
from mirjax.request import Reading
from mirjax.runtime.pooling import pool_span, pooled_vector
from support.checkpoints import edit_json, make_vision_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint
from support.engines import engine, greedy, random_prompts
from support.sentence_models import activate, as_older_layout, encode, library_fields, save_sentence_model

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


def test_preemption_changes_no_mode(tiny, llm):
    crowded = engine(tiny, admission_reserve=0, decode_headroom=0)
    streams = [crowded.submit(prompt, greedy(20)) for prompt in random_prompts(90, 90, 90, seed=1)]
    while crowded.stats().computed_tokens < 280:
        crowded.step()
    # The text takes nearly every page that is left, so it loses them after a few chunks, when a stream grows.
    prompts = random_prompts(4 * crowded.stats().pages_free - 12)
    found = crowded.embed(prompts, pooling=POOLINGS)
    assert crowded.stats().preemptions and not any(stream.result().preemptions for stream in streams)
    assert_same(found, llm.embed(prompts, pooling=POOLINGS))


def test_exact_totals_have_the_same_bits_however_a_long_text_is_cut():
    states = np.random.default_rng(0).normal(50, 100, (40_000, 4)).astype(np.float32)
    reading = Reading(5, len(states), pooled=True, modes=POOLINGS)

    def pooled(size):
        spans = (range(start, min(start + size, reading.stop)) for start in range(reading.first, reading.stop, size))
        totals = [pool_span(reading, span, states[span.start : span.stop], exact=True) for span in spans]
        return pooled_vector(reading, totals).tobytes()

    assert pooled(len(states)) == pooled(512) == pooled(37)


def test_every_activation_is_torchs():
    values = np.concatenate([np.linspace(-9, 9, 37), [-800, 800]])
    for name, expected in activate(list(ACTIVATIONS), values).items():
        np.testing.assert_allclose(ACTIVATIONS[name](values), expected, atol=1e-9, err_msg=name)


def test_every_field_of_the_library_is_read_or_known_to_be_harmless(bert):
    fields = library_fields(bert)
    for module, keys in fields["modules"].items():
        assert not keys - sentence_files.READ_KEYS[module] - sentence_files.HARMLESS_KEYS.get(module, set()), module
    assert not fields["model"] - sentence_files.READ_MODEL_KEYS - sentence_files.HARMLESS_MODEL_KEYS
    assert not fields["modes"] - MODE_NAMES.keys()
    assert list(fields["flags"].items()) == list(sentence_files.MODE_FLAGS.items())
    assert fields["processing"] == {"common", "text", "chat_template", "image", "audio", "video"}


POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("sentence_bert_config", {"transformer_task": "fill-mask"}, "transformer_task must be .* 'fill-mask'"),
        ("sentence_bert_config", {"modality_config": POOLER}, "text.method_output_name must be .* 'pooler_output'"),
        ("sentence_bert_config", {"module_output_name": "sentence_embedding"}, "module_output_name must be"),
        ("sentence_bert_config", {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path must be null"),
        ("sentence_bert_config", {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers is 1"),
        ("sentence_bert_config", {"processor_kwargs": {"add_prefix_space": True}}, "add_prefix_space is True"),
        ("sentence_bert_config", {"processing_kwargs": {"text": {"split_special_tokens": True}}}, "text.split_special"),
        ("sentence_bert_config", {"processing_kwargs": {"text": {"truncation": "only_second"}}}, "only_second"),
        ("sentence_bert_config", {"a_new_key": 1}, "a_new_key is 1, which mirjax cannot honour"),
        ("config_sentence_transformers", {"model_type": "SparseEncoder"}, "model_type must be .* 'SparseEncoder'"),
        ("config_sentence_transformers", {"default_prompt_name": "other"}, "one of the prompts, but is 'other'"),
        ("config_sentence_transformers", {"truncate_dim": 0}, "truncate_dim must be a positive integer"),
        ("1_Pooling/config", {"pooling_mode": ["mean", "median"]}, "pooling_mode must be .*median"),
        ("2_Dense/config", {"activation_function": "mine.Tanh"}, "activation_function must be .*mine.Tanh"),
        ("2_Dense/config", {"module_input_name": "token_embeddings"}, "module_input_name must be"),
        ("2_Dense/config", {"out_features": 21}, "check that they belong together"),
        ("3_Normalize/config", {"module_output_name": "other"}, "module_output_name must be"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name(saved, tmp_path, file, values, message):
    edit_json(shutil.copytree(saved, tmp_path, dirs_exist_ok=True) / f"{file}.json", **values)
    with pytest.raises(mirjax.CheckpointError, match=message):
        read_pooling(Source.find(tmp_path), causal=False)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda modules: modules[0].update(type="custom_st.Transformer"), "custom_st.Transformer"),
        (lambda modules: modules[0].update(path="0_Transformer"), "Transformer in 0_Transformer"),
        (lambda modules: modules[2].update(path="../other"), "outside the checkpoint"),
        (lambda modules: modules.insert(1, modules.pop(2)), "Pooling after Dense"),
        (lambda modules: modules[2].update(path="1_Pooling"), r"no 1_Pooling/model\.safetensors"),
    ],
)
def test_a_list_of_modules_that_cannot_be_run_is_refused(saved, tmp_path, edit, message):
    modules = json.loads((shutil.copytree(saved, tmp_path, dirs_exist_ok=True) / "modules.json").read_text())
    edit(modules)
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(mirjax.CheckpointError, match=message):
        read_pooling(Source.find(tmp_path), causal=False)


def test_the_command_writes_over_no_file_and_to_no_address(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("mine.npy", np.arange(3))
    for output in ("mine.npy", "gs://bucket/out.npy", "absent/out.npy"):
        assert main(["embed", f"--model={saved}", "--prompt=a", f"--output={output}"]) == 2
    assert np.load("mine.npy").tolist() == [0, 1, 2] and len(list(tmp_path.iterdir())) == 1
