import random

import hypothesis
import hypothesis.strategies as st
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models

from mirjax import Prompt, SamplingParams
from mirjax.frontend import Detokenizer, Frontend
from mirjax.frontend.tokenizer import Saved
from support.random_schemas import random_text
from support.walks import BYTES

BROKEN = "\N{REPLACEMENT CHARACTER}"
FALLBACK = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = ["▁one", "▁two", "▁", "▁▁", "a", ".", "字", BROKEN]


def tokenizer_of(pieces, *steps):
    inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate([*pieces, "<s>", "</s>"])}, []))
    inner.decoder = decoders.Sequence(list(steps))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")


SPACES, FUSED = decoders.Replace("▁", " "), (decoders.ByteFallback(), decoders.Fuse())
LLAMA = tokenizer_of([*FALLBACK, *WORDS], SPACES, *FUSED, decoders.Strip(" ", 1))
TOKENIZERS = {
    "byte-level": BYTES,
    "llama": LLAMA,
    "gemma": tokenizer_of([*FALLBACK, *WORDS], SPACES, *FUSED),
    "metaspace": tokenizer_of(WORDS, decoders.Metaspace()),
    "metaspace-fallback": tokenizer_of([*FALLBACK, *WORDS], decoders.ByteFallback(), decoders.Metaspace()),
    "wordpiece": tokenizer_of(["one", "do", "not", "##s", "##字", ".", "'", "n't", "'s"], decoders.WordPiece()),
}


def spelt(tokenizer, text):
    """A token for each byte."""
    if tokenizer is BYTES:
        return BYTES.encode(text, add_special_tokens=False)
    return tokenizer.convert_tokens_to_ids([FALLBACK[byte] for byte in text.encode()])


def pieces_of(tokenizer, prompt, tokens, stops=(), *, skip=True):
    """As the engine makes them: one detokenizer looks for stop strings, and the reader's takes its last text."""
    finder, reader = (Detokenizer.of(tokenizer, prompt, stops, skip_special_tokens=skip) for _ in range(2))
    pieces = []
    for token in tokens:
        if finder.add(token):
            break
        reader.add(token, may_stop=False)
        pieces.append(reader.take())
    pieces.append(finder.output[reader.taken :])
    assert "".join(pieces) == finder.output
    return pieces


def stream(text, stops=(), prompt="", *, skip=True):
    """The pieces of `text`, fed a byte or a special token at a time."""
    return pieces_of(BYTES, spelt(BYTES, prompt), spelt(BYTES, text), stops, skip=skip)


def test_a_split_character_comes_whole():
    assert stream("a字🙂", prompt="é字字") == ["a", "", "", "字", "", "", "", "🙂", ""]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_spaces_are_cleaned_up_where_transformers_does_so(kind):
    pieces = ["▁do", "▁", "▁n", "'", "t", "s", "ve", ".", ",", "▁.", "▁'"]
    if kind == "bpe":
        inner = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    else:
        inner = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces]))
    inner.decoder = decoders.Metaspace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, clean_up_tokenization_spaces=True)
    assert "".join(pieces_of(tokenizer, [], [0, 9])) == ("do ." if kind == "bpe" else "do.")
    for seed in range(300):
        tokens = [0, *random.Random(seed).choices(range(len(pieces)), k=12)]
        assert "".join(pieces_of(tokenizer, [], tokens)) == tokenizer.decode(tokens), seed
        assert "".join(pieces_of(tokenizer, [], tokens, ["o."])) == tokenizer.decode(tokens).partition("o.")[0], seed


def test_no_part_of_a_stop_string_is_emitted():
    assert stream("aEbENDc", ["END"]) == ["a", "", "Eb", "", "", ""]


def test_the_start_of_a_stop_string_comes_out_at_the_end():
    assert stream("aEN", ["END"]) == ["a", "", "", "EN"]


@hypothesis.settings(derandomize=True, deadline=None)
@hypothesis.given(st.text("ab 字🙂", max_size=20), st.lists(st.text("ab字", min_size=1, max_size=3), max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    seen = next((text[:end] for end in range(len(text)) if any(stop in text[:end] for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    for tokenizer in (BYTES, TOKENIZERS["gemma"]):
        assert "".join(pieces_of(tokenizer, [], spelt(tokenizer, text), stops)) == expected


@pytest.mark.parametrize(
    ("text", "stop", "hidden", "shown"),
    [
        ("ab<s>cd", "<s>", "ab", "ab"),
        ("a</s>b<s>c", "<s>", "ab", "a</s>b"),
        ("aab<s>c", "ab<s>", "a", "a"),
        ("a<s>b<s>cde", "<s>cd", "ab", "a<s>b"),
        ("xa<s>b</s>c", "a<s>b</s>", "x", "x"),
        ("a<s>b<s><s>c", "<s><s>", "ab", "a<s>b"),
        ("ab<s>c", "a<s>", "abc", "ab<s>c"),
        ("a<s>bsc", "s", "ab", "a<"),
        ("a<s>b", "a<", "ab", ""),
        ("xa<s>bc", "ab", "x", "xa<s>bc"),
    ],
)
def test_a_stop_string_matches_a_hidden_special_token_only_as_a_whole(text, stop, hidden, shown):
    assert ["".join(stream(text, [stop], skip=skip)) for skip in (True, False)] == [hidden, shown]


def test_a_stop_string_that_came_too_early_does_not_stop_later():
    for text, stop in [("a<s>", "a<s>"), ("<s>a", "<s>a"), ("<s>", "<s>"), ("ab", "ab")]:
        detokenizer = Detokenizer.of(BYTES, [], [stop], skip_special_tokens=True)
        for token in spelt(BYTES, text):
            detokenizer.add(token, may_stop=False)
        assert not any(detokenizer.add(token) for token in spelt(BYTES, "</s>x"))
        assert [detokenizer.add(token) for token in spelt(BYTES, text)][-1]


@pytest.mark.parametrize("specials", [1, 9])
def test_a_word_after_an_emoji_and_special_tokens_keeps_its_space(tmp_path, specials):
    one, two, start = LLAMA.convert_tokens_to_ids(["▁one", "▁two", "<s>"])
    prompt = [one, *spelt(LLAMA, "🙂"), *[start] * specials]
    LLAMA.save_pretrained(tmp_path)
    config = transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).to_dict()
    frontend = Frontend(tmp_path, {}, config)
    detokenizer = frontend.detokenizer(frontend.read(Prompt(token_ids=prompt), SamplingParams()))
    detokenizer.add(two)
    assert detokenizer.text == " two"
    assert "".join(pieces_of(LLAMA, [], [*prompt, two])) == "one🙂 two"


def test_a_run_of_byte_tokens_is_held_until_it_ends():
    (two,) = LLAMA.convert_tokens_to_ids(["▁two"])
    assert pieces_of(LLAMA, [two], [*spelt(LLAMA, "é"), two]) == ["", "", "é two", ""]
    assert pieces_of(LLAMA, [two], [*spelt(LLAMA, "é"), 0xFF, two]) == ["", "", "", f"{BROKEN * 3} two", ""]


@pytest.mark.parametrize("tokenizer", [BYTES, LLAMA])
def test_only_the_character_that_is_cut_is_left_out(tokenizer):
    for text in ("🙂🙂", f"a{BROKEN}"):
        for tokens in (spelt(tokenizer, text), spelt(tokenizer, f"{text}字")[:-1]):
            at_once = Detokenizer.of(tokenizer, [], (), skip_special_tokens=True)
            at_once.add_last(tokens)
            assert at_once.text == "".join(pieces_of(tokenizer, [], tokens)) == text


def test_a_character_that_the_prompt_begins_is_the_outputs():
    for tokenizer in (BYTES, LLAMA):
        tokens = [*tokenizer.convert_tokens_to_ids(["a"]), *spelt(tokenizer, "字b")]
        assert "".join(pieces_of(tokenizer, tokens[:3], tokens[3:])) == "字b"


def random_tokens(rng, tokenizer, *, broken):
    """Words, special tokens, ids beyond the tokenizer's, any Unicode in bytes, and with `broken` parts of that."""
    has_bytes = len(tokenizer) > 256
    tokens = []
    for _ in range(rng.randint(0, 6)):
        kinds = [[rng.randrange(256 if has_bytes else 0, len(tokenizer))], [len(tokenizer) + 3]]
        kinds += [[rng.choice(tokenizer.all_special_ids)] * rng.randint(1, 5)]
        if has_bytes:
            text = spelt(tokenizer, random_text(rng, 2))
            kinds += [text, text, rng.choice([text[1:], text[:-1]]) if broken else text]
        tokens += rng.choice(kinds)
    return tokens


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_text_is_the_tokenizers_own_streamed_or_whole(name):
    tokenizer = TOKENIZERS[name]
    backend = tokenizer.backend_tokenizer
    for seed in range(250):
        rng = random.Random(seed)
        skip, used = rng.random() < 0.7, rng.choice([tokenizer, Saved(backend, None, None)])
        prompt, tokens = random_tokens(rng, tokenizer, broken=False), random_tokens(rng, tokenizer, broken=True)
        before = backend.decode(prompt, skip)
        if backend.decode(prompt + tokens, skip).endswith(BROKEN):
            tokens += tokenizer.convert_tokens_to_ids(["."])
        expected = backend.decode(prompt + tokens, skip)[len(before) :]
        at_once = Detokenizer.of(used, prompt, (), skip_special_tokens=skip)
        at_once.add_last(tokens)
        assert at_once.text == "".join(pieces_of(used, prompt, tokens, skip=skip)) == expected, (seed, prompt, tokens)
