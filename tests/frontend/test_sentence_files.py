"""The reader of sentence-transformers' files knows each of that library's keys, and pooling is exact in any chunks."""

import json
import shutil

import numpy as np
import pytest

import mirjax
from mirjax.checkpoints import Source
from mirjax.frontend import read_pooling, sentence_files
from mirjax.frontend.pooling import MODE_NAMES, POOLINGS
from mirjax.frontend.sentence_layers import ACTIVATIONS
from mirjax.runtime.pooling import pool_span, pooled_vector
from mirjax.types.request import Reading
from support.checkpoints import edit_json
from support.encoder_checkpoints import make_bert_checkpoint
from support.sentence_models import activate, library_fields, save_sentence_model

# In the process that has imported sentence-transformers already.
pytestmark = pytest.mark.xdist_group("engine.test_embeddings")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, layers = tmp_path_factory.mktemp("saved"), [("Dense", {"in_features": 48, "out_features": 20})]
    bert = make_bert_checkpoint(folder / "bert")
    return save_sentence_model(folder / "sentences", bert, "mean", [*layers, ("Normalize", {})])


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


def test_every_field_of_the_library_is_read_or_known_to_be_harmless(saved):
    fields = library_fields(saved)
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
