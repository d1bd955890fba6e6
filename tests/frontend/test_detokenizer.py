import functools

import hypothesis
import hypothesis.strategies as st
from tokenizers import Tokenizer, decoders, models

from mirjax.frontend import Detokenizer
from support.checkpoints import byte_tokenizer


def sentencepiece():
    pieces = ["▁one", "▁two", "<0xE5>", "<0xAD>", "<0x97>", "<s>", "▁"]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


BYTES, PIECES = byte_tokenizer(), sentencepiece()


def stream(text, stops=(), prompt=""):
    """The pieces of `text`, fed a byte at a time, and how many bytes were read."""
    encode = functools.partial(BYTES.encode, add_special_tokens=False)
    detokenizer, pieces = Detokenizer(BYTES.decode, encode(prompt), stops), []
    for token in encode(text):
        stopped = detokenizer.add(token)
        pieces.append(detokenizer.take(final=stopped))
        if stopped:
            break
    else:
        pieces.append(detokenizer.take(final=True))
    assert "".join(pieces) == detokenizer.text
    return pieces


def test_a_split_character_comes_whole():
    assert stream("a字🙂", prompt="é字字") == ["a", "", "", "字", "", "", "", "🙂", ""]


def test_no_part_of_a_stop_string_is_emitted():
    assert stream("aEbENDc", ["END"]) == ["a", "", "Eb", "", "", ""]


def test_the_start_of_a_stop_string_comes_out_at_the_end():
    assert stream("aEN", ["END"]) == ["a", "", "", "EN"]


@hypothesis.settings(derandomize=True, deadline=None)
@hypothesis.given(st.text("ab 字🙂", max_size=20), st.lists(st.text("ab字", min_size=1, max_size=3), max_size=3))
def test_the_text_ends_before_the_first_stop_string_to_be_completed(text, stops):
    seen = next((text[:end] for end in range(len(text)) if any(stop in text[:end] for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(stream(text, stops)) == expected


def test_sentencepiece_keeps_its_spaces_and_joins_its_bytes():
    detokenizer, texts = Detokenizer(PIECES.decode, [0], ()), []
    for token in [1, 5, 0, 2, 3, 4, 2, 3, 4, 1]:
        detokenizer.add(token)
        texts.append(detokenizer.take(final=False))
    assert texts == [" two", "", " one", "", "", "字", "", "", "字", " two"]

    after_bytes = Detokenizer(PIECES.decode, [0, 2, 3, 4, 2, 3, 4], ())
    after_bytes.add(1)
    assert after_bytes.text == " two"


@hypothesis.settings(derandomize=True, deadline=None)
@hypothesis.given(st.booleans(), st.data())
def test_all_tokens_at_once_give_the_text_that_they_give_one_by_one(of_bytes, data):
    """Characters are broken anywhere, and SentencePiece then gives up on the whole run of bytes."""
    parts = [[0], [1], [2, 3, 4], [2], [3, 4], [5], [6]]
    if of_bytes:
        parts = [BYTES.encode(text, add_special_tokens=False)[cut:] for text in ("a", " b", "字") for cut in (0, 1)]
    decode = BYTES.decode if of_bytes else PIECES.decode
    runs = (data.draw(st.lists(st.sampled_from(parts), max_size=4)) for _ in range(3))
    prompt, first, rest = ([token for part in run for token in part] for run in runs)
    one_by_one, at_once = Detokenizer(decode, prompt, ()), Detokenizer(decode, prompt, ())
    for token in first + rest:
        one_by_one.add(token)
    for token in first:
        at_once.add(token)
    at_once.add_last(rest)
    assert at_once.text == one_by_one.text
