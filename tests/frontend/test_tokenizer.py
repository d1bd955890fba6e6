"""A saved tokenizer reads and writes text as transformers does, and never outlives the files that it came from."""

import io
import shutil

import pytest
import sentencepiece
import transformers

from mirjax.checkpoints import Source
from mirjax.frontend.tokenizer import Saved, Tokenizer
from support.checkpoints import byte_tokenizer, edit_json
from support.engines import engine, greedy

TEXTS = ["", "Hi", " 2024 é 漢字🙂\r\n\tx .", "<s>a</s> <|im_end|>[SEP]<extra_id_0>", "long " * 600]


@pytest.fixture
def start(tmp_path):
    """Gives the tokenizer as a new process would have it."""
    byte_tokenizer().save_pretrained(tmp_path)
    return lambda folder=tmp_path, cache=tmp_path / "cache": Tokenizer(folder, None, cache)


def assert_saved_equals_transformers(start, *folder):
    theirs, ours = start(*folder).plain, start(*folder).plain
    assert isinstance(theirs, transformers.TokenizersBackend) and isinstance(ours, Saved)
    assert (ours.bos_token_id, ours.eos_token_id) == (theirs.bos_token_id, theirs.eos_token_id)
    for text in TEXTS:
        for special in (False, True):
            ids = theirs.encode(text, add_special_tokens=special, verbose=False)
            assert ours.encode(text, add_special_tokens=special) == ids
            options = {"skip_special_tokens": special, "clean_up_tokenization_spaces": False}
            assert ours.decode([*ids, 10**6], **options) == theirs.decode([*ids, 10**6], **options)


def test_each_edit_of_a_file_reaches_the_next_process(start, tmp_path):
    for edit in ({}, {"eos_token": "<s>"}, {"split_special_tokens": True}):
        edit_json(tmp_path / "tokenizer_config.json", **edit)
        assert_saved_equals_transformers(start)


def test_a_checkpoint_with_only_a_sentencepiece_model_reads_text_as_sentencepiece_does(tiny, tmp_path):
    words = ["the cat sat on the mat", "a dog ran to the cat", "mats and dogs"]
    options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 290, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_writer=(model := io.BytesIO()), minloglevel=2, **options
    )
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny / name, tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(model.getvalue())
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode("the dog é", add_bos=True)
    assert engine(tmp_path).generate("the dog é", greedy(1))[0].prompt_token_ids == expected


@pytest.mark.real_model
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "sentence-transformers/all-MiniLM-L6-v2"]
)
def test_a_published_tokenizer_is_saved_exactly(start, name):
    assert_saved_equals_transformers(start, Source.find(name).fetch_tokenizer())


@pytest.mark.parametrize("damage", [lambda data: data[:20], lambda data: data.replace(b'"A":32', b'"A":33')])
def test_a_damaged_copy_is_made_again(start, tmp_path, damage):
    assert start().plain
    (path,) = (tmp_path / "cache").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert_saved_equals_transformers(start)


def test_a_cache_that_cannot_be_written_only_costs_time(start, tmp_path):
    assert start(cache=tmp_path / "tokenizer.json" / "cache").plain.encode("Hi") == byte_tokenizer().encode("Hi")


def test_a_class_that_does_more_than_its_backend_is_not_saved(start, monkeypatch):
    class Shouting(transformers.TokenizersBackend):
        def _decode(self, *arguments, **options):
            return super()._decode(*arguments, **options).upper()

    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", Shouting.from_pretrained)
    assert all(isinstance(start().plain, Shouting) for _ in range(2))


def test_a_change_to_the_transformers_tokenizer_counts_and_is_not_saved(start):
    before, tokenizer = start().plain.encode("Hi"), start()
    assert isinstance(tokenizer.plain, Saved)
    tokenizer.whole.add_tokens(["Hi"])
    assert tokenizer.plain.encode("Hi") != before == start().plain.encode("Hi")
