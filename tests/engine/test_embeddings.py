"""`embed` against transformers' hidden states, pooled as sentence-transformers pools them."""

import json
import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.types.errors import ErrorCode
from support.checkpoints import edit_json
from support.encoder_checkpoints import encoder_hidden, make_bert_checkpoint, rename_tensors
from support.engines import assert_idle, engine, greedy, random_prompts
from support.marks import redundant

POOLS = {
    "mean": lambda x: x.mean(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "max": lambda x: x.max(0),
    "weightedmean": lambda x: np.average(x, 0, np.arange(len(x)) + 1).astype(np.float32),
}
SIZES = {"max_num_batched_tokens": 64}


def expected(model, prompts, pooling="mean", normalize=False):
    vectors = np.array([POOLS[pooling](encoder_hidden(model, tokens)) for tokens in prompts])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True) if normalize else vectors


def assert_close(ours, theirs):
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return make_bert_checkpoint(tmp_path_factory.mktemp("bert"))


def with_files(model, folder, pooling, modules=("Transformer", "Pooling"), **files):
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "pool").mkdir(exist_ok=True)
    listed = [
        {"path": "pool" * (name == "Pooling"), "type": f"sentence_transformers.models.{name}"} for name in modules
    ]
    for name, values in {"modules": listed, "pool/config": pooling, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


@pytest.mark.parametrize("pooling", POOLS)
def test_an_encoder_reads_packed_texts_whole(bert, pooling):
    llm, prompts = engine(bert, **SIZES), random_prompts(1, 30, 9, 22, 64, 40, 5)
    assert_close(llm.embed(prompts, pooling=pooling), expected(bert, prompts, pooling))
    stats = llm.stats()
    assert (stats.steps, stats.computed_tokens, stats.generated_tokens, stats.pages_cached) == (3, 171, 0, 0)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("kernels", "fields"),
    [("on_cpus", {}), ("without_cpp", {}), redundant("on_cpus", {"tensor_parallel_size": 2, "scan_layers": False})],
)
def test_mpnet_adds_its_relative_bias_at_every_distance(tmp_path, request, kernels, fields):
    """The longest text is past the last bucket's edge, and token 1 is padding, which takes no position."""
    request.getfixturevalue(kernels)
    folder = make_bert_checkpoint(tmp_path, "MPNetForMaskedLM", max_position_embeddings=162)
    prompts = [*random_prompts(150, 1), [5, 1, 9, 1, 200, 7]]
    assert_close(engine(folder, max_num_batched_tokens=160, **fields).embed(prompts), expected(folder, prompts))


@pytest.mark.parametrize("pooling", POOLS)
def test_a_decoder_gives_one_vector_in_chunks_twice_and_after_generating_the_same_text(tiny, llm, pooling):
    prompts = random_prompts(75, 1, 12)
    first = llm.embed(prompts, pooling=pooling, normalize=True)
    assert not llm.stats().pages_cached and llm.stats().steps > 2
    llm.generate(prompts, greedy(2))
    for vectors in (first, llm.embed(prompts, pooling=pooling, normalize=True)):
        assert_close(vectors, expected(tiny, prompts, pooling, normalize=True))
    assert not llm.stats().cached_tokens


def test_a_decoder_that_is_stored_with_no_head_embeds_and_refuses_to_generate(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    rename_tensors(tmp_path, lambda name: [name.removeprefix("model.")] * name.startswith("model."))
    edit_json(tmp_path / "config.json", architectures=["LlamaModel"])
    llm, prompts = engine(tmp_path), random_prompts(9)
    assert_close(llm.embed(prompts), expected(tiny, prompts, "last"))
    with pytest.raises(mirjax.InvalidArgumentError, match="cannot generate; use embed"):
        llm.generate(prompts)


@pytest.mark.parametrize(
    "settings", [{"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, {"pooling_mode": "cls"}]
)
def test_the_folders_own_files_decide_unless_they_are_overridden(bert, tmp_path, settings):
    prompts = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
    files = {"sentence_bert_config": {"do_lower_case": True}, "config_sentence_transformers": prompts}
    llm = engine(with_files(bert, tmp_path, settings, ("Transformer", "Pooling", "Normalize"), **files), **SIZES)
    theirs, ours = ([llm.tokenizer.encode(text)] for text in ("q: hello", "hello"))
    assert_close(llm.embed("Hello"), expected(bert, theirs, "first", normalize=True))
    assert_close(llm.embed("Hello", pooling="mean", normalize=False, prefix=""), expected(bert, ours))


def test_text_is_cut_only_as_the_files_or_the_caller_say_and_that_is_reported(bert, tmp_path, caplog):
    llm = engine(with_files(bert, tmp_path, {}, sentence_bert_config={"max_seq_length": 12}), **SIZES)
    text = "abcdefghij" * 3
    for truncate, kept in [(None, 10), (True, 10), (22, 20), (False, 30)]:
        caplog.clear()
        with caplog.at_level(logging.WARNING, "mirjax"):
            _, cut = llm.embed(["ab", text], truncate=truncate, details=True)
        assert (cut.tokens, cut.truncated_tokens) == (kept + 2, 30 - kept)
        assert (f"cut to {kept + 2} tokens, first of them text 1" in caplog.text) == (kept < 30)
        assert_close(cut.vector, expected(bert, [llm.tokenizer.encode(text[:kept])])[0])
    plain = engine(bert, **SIZES)
    assert plain.embed(text * 3, details=True)[0].error_code == ErrorCode.TOO_LONG_FOR_MODEL
    assert plain.embed(text * 3, truncate=True, details=True)[0].tokens == 64


def test_a_bad_text_gives_a_row_of_nan_and_harms_no_other(bert, tmp_path, caplog):
    shutil.copytree(bert, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][299] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    llm = engine(tmp_path, **SIZES)
    vectors = llm.embed([[1, 299], [], [3, 4], [1000], "\ud800", [5] * 65])
    assert (
        np.isnan(vectors).all(1).tolist() == [True, True, False, True, True, True] and caplog.text.count("failed") == 5
    )
    assert_close(vectors[2:3], expected(bert, [[3, 4]]))
    assert llm.embed([]).shape == (0, 48)


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"pooling": {}, "modules": ("Transformer", "Pooling", "LSTM")}, {}, "LSTM"),
        ({"pooling": {}}, {"pooling": "sum"}, "pooling must be one of"),
        ({"pooling": {}}, {"truncate": 0}, "truncate must be"),
    ],
)
def test_what_cannot_be_honoured_is_named(bert, tmp_path, files, options, message):
    with pytest.raises(mirjax.MirjaxError, match=message):
        engine(with_files(bert, tmp_path, **files), **SIZES).embed("a", **options)


@pytest.mark.real_model
def test_minilm_gives_the_reference_vectors():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    llm = mirjax.LLM(name, compilation_cache=False, progress=False, dtype="float32", scan_layers=True)
    texts = ["This is an example sentence", "", "Ünïcödé 文字 🙂", "A long text goes on. " * 60]
    tokens = [llm.tokenizer.encode(text, truncation=True, max_length=256) for text in texts]
    assert len(tokens[-1]) == 256
    assert_close(llm.embed(texts), expected(name, tokens, normalize=True))
