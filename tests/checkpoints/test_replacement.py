"""Weights that are given for a model mean what they mean in transformers and peft, and `convert` loses none of them."""

import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import mirjax
from support.adapters import beside, make_adapter, transformers_outputs
from support.checkpoints import byte_tokenizer, edit_json, make_checkpoint
from support.encoder_checkpoints import make_bert_checkpoint
from support.engines import engine
from support.exports import read_config, stored_tensors
from support.replacements import save_reward_model


def export(model, folder, **options):
    return mirjax.convert(model, folder, format="safetensors", progress=False, **options)


def fingerprint(llm):
    return llm.state.cache.fingerprint


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """Another model of the tiny one's shapes."""
    return make_checkpoint(tmp_path_factory.mktemp("tuned"), seed=5)


@pytest.fixture(scope="module")
def misnamed(tiny, tuned, tmp_path_factory):
    """An adapter that names the tiny model, and peft's logits with it on the tuned one."""
    folder = tmp_path_factory.mktemp("misnamed")
    logits = make_adapter(folder, tuned, seed=1)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny))
    return folder, logits


@pytest.fixture(scope="module")
def resized(tiny, tmp_path_factory):
    """An adapter with added tokens and its own tokenizer, and peft's logits with it."""
    folder, tokenizer = tmp_path_factory.mktemp("resized"), byte_tokenizer()
    logits = make_adapter(folder, tiny, vocab=304)
    tokenizer.add_tokens(["<new>"])
    tokenizer.chat_template = "trained"
    tokenizer.save_pretrained(folder)
    return folder, logits


def test_an_adapter_as_weights_is_merged_into_the_named_model(tuned, lora, misnamed, tmp_path):
    adapter = shutil.copytree(misnamed[0], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/no/longer/there")
    merged = export(tuned, tmp_path / "out", weights=adapter)
    np.testing.assert_allclose(transformers_outputs(merged), misnamed[1], atol=1e-4)

    trainable = mirjax.tensors_of(mirjax.load_model(tuned, weights=misnamed[0]))
    np.testing.assert_equal({name: np.asarray(tensor) for name, tensor in trainable.items()}, stored_tensors(merged))

    expected, llm = fingerprint(engine(merged)), engine(tuned, weights=lora[0])
    assert fingerprint(llm) != expected
    llm.update_weights(misnamed[0])
    assert fingerprint(llm) == expected


def test_an_adapter_as_weights_replaces_the_one_that_the_model_came_with(tuned, lora, misnamed, tmp_path):
    alone = shutil.copytree(lora[0], tmp_path / "alone")
    edit_json(alone / "adapter_config.json", base_model_name_or_path=str(tuned))
    expected = stored_tensors(export(tuned, tmp_path / "expected", weights=misnamed[0]))
    for model in (alone, beside(tuned, lora[0], tmp_path / "both")):
        np.testing.assert_equal(stored_tensors(export(model, f"{model}-out", weights=misnamed[0])), expected)


def test_an_adapter_is_refused_where_it_is_unclear_which_weights_it_is_for(tiny, tuned, lora, tmp_path):
    later = shutil.copytree(lora[0], tmp_path / "later")
    edit_json(later / "adapter_config.json", base_model_name_or_path=str(lora[0]))
    with pytest.raises(mirjax.CheckpointError, match="has an adapter too, so it is unclear"):
        export(lora[0], tmp_path / "out", weights=later)

    llm = engine(tiny, weights=tuned)
    with pytest.raises(mirjax.InvalidArgumentError, match=r"other weights than those of .* unclear"):
        llm.update_weights(lora[0])
    llm.update_weights(tiny)
    llm.update_weights(lora[0])
    llm.update_weights(load_file(tuned / "model.safetensors"))
    with pytest.raises(mirjax.InvalidArgumentError, match="unclear"):
        llm.update_weights(lora[0])


def test_convert_takes_the_tokenizer_of_an_adapter_that_is_given_as_weights(tiny, resized, tmp_path):
    folder = export(tiny, tmp_path, weights=resized[0])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.chat_template == "trained" and "<new>" in tokenizer.get_vocab()
    np.testing.assert_allclose(transformers_outputs(folder), resized[1], atol=1e-4)


def test_weights_that_were_trained_from_an_adapter_keep_its_added_tokens(tiny, resized, tmp_path):
    merged = export(resized[0], tmp_path / "merged")
    tensors = stored_tensors(merged)
    for name, weights in {"dict": tensors, "folder": merged}.items():
        folder = export(resized[0], tmp_path / name, weights=weights)
        assert read_config(folder)["vocab_size"] == 304
        np.testing.assert_equal(stored_tensors(folder), tensors)
    assert read_config(export(resized[0], tmp_path / "base", weights=tiny))["vocab_size"] == 300
    with pytest.raises(mirjax.CheckpointError, match=r"config\.json implies \(300, "):
        export(tiny, tmp_path / "refused", weights=tensors)


@pytest.mark.redundant
def test_a_model_from_an_adapter_with_added_tokens_is_saved_and_served(resized, tmp_path):
    model = mirjax.load_model(resized[0])
    np.testing.assert_allclose(transformers_outputs(export(resized[0], tmp_path, weights=model)), resized[1], atol=1e-4)
    assert engine(resized[0], weights=model).vocab_size == 304


@pytest.mark.parametrize("head", ["classifier.weight", "score.weight"])
def test_a_dict_may_have_the_task_head_that_its_checkpoint_has(tiny, tmp_path, head):
    if head == "score.weight":
        source = save_reward_model(tmp_path / "in", tiny)
    else:
        source = make_bert_checkpoint(tmp_path / "in", "BertForSequenceClassification", num_hidden_layers=1)
    trained = {name: tensor * 2 for name, tensor in stored_tensors(source).items()}
    np.testing.assert_equal(stored_tensors(export(source, tmp_path / "out", weights=trained)), trained)
    with pytest.raises(mirjax.CheckpointError, match=rf"{head} .* has shape \(1, "):
        export(source, tmp_path / "labels", weights=trained | {head: trained[head][:1]})
    with pytest.raises(mirjax.CheckpointError, match=r"value\.weight, which the model has no place for"):
        export(source, tmp_path / "unknown", weights=trained | {"value.weight": trained[head]})


@pytest.mark.redundant
def test_an_engine_takes_the_state_of_a_reward_model(tiny, tmp_path):
    state = stored_tensors(save_reward_model(tmp_path, tiny))
    llm = engine(tmp_path, weights=state)
    llm.update_weights(state)
    assert fingerprint(llm) == fingerprint(engine(tmp_path))
