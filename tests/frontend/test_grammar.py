import concurrent.futures
import json
import re

import jsonschema
import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from mirjax import InvalidArgumentError, SamplingParams
from mirjax.frontend.grammar import Grammars
from support.checkpoints import END, START, VOCAB
from support.schemas import SCHEMAS, record
from support.walks import BYTES, GRAMMARS, allowed, ids

LANGUAGES = [
    ({"regex": r" ?[a-z]{2,5}(/é|-[0-9]{1,3})?"}, r" ?[a-z]{2,5}(/é|-[0-9]{1,3})?"),
    ({"regex": " yes"}, " yes"),
    ({"choices": ["yes", "yes sir", "a.b"]}, r"yes|yes sir|a\.b"),
    ({"grammar": '?start: item ("+" item)?\nitem: /[0-9]/ | "(" /[ab]/ ")"'}, r"(\d|\([ab]\))(\+(\d|\([ab]\)))?"),
    ({"grammar": '# start: here\nroot ::= word "!"\nword ::= [a-c]{2} | "no"'}, r"([a-c]{2}|no)!"),
]


def after(text, stops=(END,), **fields):
    matcher = GRAMMARS.compile(SamplingParams(**fields), stops).start()
    for token in ids(text):
        matcher.add(token)
    return matcher


def walk(constraint, seed):
    """The tokens of a random output that is complete."""
    matcher, rng, tokens = constraint.start(), np.random.default_rng(seed), []
    while len(tokens) < 150:
        token = int(rng.choice(allowed(matcher.masks()[0])))
        assert matcher.error is None
        tokens += [token] * (token not in constraint.stop_tokens)
        if matcher.add(token):
            return tokens
    raise AssertionError("the output did not end")


def assert_languages_hold(tokenizer, grammars, context):
    """`context` is a text that the output is decoded behind."""
    before = tokenizer.encode(context)
    skipped = len(tokenizer.decode(before, skip_special_tokens=True))
    for fields, pattern in LANGUAGES:
        constraint = grammars.compile(SamplingParams(**fields), (tokenizer.eos_token_id,), before)
        for seed in range(8):
            tokens = walk(constraint, seed)
            assert not set(tokens) & set(tokenizer.all_special_ids)
            assert re.fullmatch(pattern, tokenizer.decode(before + tokens, skip_special_tokens=True)[skipped:])


@pytest.fixture(scope="module")
def pieces():
    """As Llama 2's: a leading space is dropped from a text, and unknown characters are spelt in bytes."""
    words = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁yes", "yes", "▁sir", "▁a", "a", "b"]
    inner = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    inner.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", unk_token="<unk>")


@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_outputs_meet_their_schema(schema):
    constraint = GRAMMARS.compile(SamplingParams(json_schema=schema), (END,))
    for seed in range(8):
        jsonschema.validate(json.loads(BYTES.decode(walk(constraint, seed))), schema)


@pytest.mark.parametrize("context", ["", "a b"])
def test_the_decoded_text_matches(pieces, context):
    for tokenizer in (BYTES, pieces):
        assert_languages_hold(tokenizer, Grammars(tokenizer, len(tokenizer)), context)


def test_a_piece_loses_its_space_only_at_the_start_of_a_text(pieces):
    grammars, spaced = Grammars(pieces, len(pieces)), pieces.convert_tokens_to_ids("▁yes")
    for context, expected in [([], True), ([pieces.eos_token_id], True), (pieces.encode("a"), False), (None, False)]:
        matcher = grammars.compile(SamplingParams(choices=["yes"]), (), context).start()
        assert (spaced in allowed(matcher.masks()[0])) == expected
        assert matcher.add(spaced) == expected


def test_json_takes_one_space_after_a_separator_and_no_other():
    schema = record(a={"type": "integer"}, b={"type": "integer"})
    for text in ('{"a": 1, "b": 2}', '{"a":1,"b":2}'):
        assert allowed(after(text, json_schema=schema).masks()[0]) == [END]
    for text in (" ", "{\n", '{"a":  ', '{"a": 1,  ', '{"a": 1 ', '{"a": 1, "b": 2} ', '{"b'):
        assert after(text[:-1], json_schema=schema).error is None
        assert after(text, json_schema=schema).error


def test_a_schema_has_no_way_round_it():
    assert after('{"b":2}', json_schema={"properties": {"a": {"const": 1}}}).add(END)
    assert after(r'{"\u0061":2}', json_schema={"properties": {"a": {"const": 1}}}).error
    old = {"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}
    assert allowed(after("", json_schema=old).masks()[0]) == ids("1")


def test_stop_tokens_are_allowed_exactly_at_a_complete_match():
    a, b, c = ids("abc")
    assert allowed(after("a", (END, c), regex="a[bc]+").masks()[0]) == [b]
    assert allowed(after("ab", (END, c), regex="a[bc]+").masks()[0]) == [b, c, END]
    assert allowed(after("ab", (), regex="a[bc]+").masks()[0]) == [b, c]
    assert allowed(after("", regex="a?").masks()[0]) == [a, END]
    early = after("a", regex="ab")
    assert not early.add(END) and "not allowed" in early.error


def test_an_output_is_complete_when_nothing_can_follow():
    matcher = after("", (), choices=["a", 'a"\x7f\n'])
    assert [matcher.add(token) for token in ids('a"\x7f\n')] == [False, False, False, True]
    assert matcher.masks().any() and matcher.error is None


@pytest.mark.parametrize("size", [280, VOCAB, 333])
def test_special_and_padding_tokens_are_never_allowed(size):
    masks = Grammars(BYTES, size).compile(SamplingParams(regex="(?s).+"), ()).start().masks()
    assert (masks.dtype, masks.shape) == (np.uint32, (1, -(-size // 32)))
    assert [token for token in allowed(masks[0]) if token >= START] == list(range(END + 1, min(size, VOCAB)))


@pytest.mark.parametrize("fields", [{"regex": "[ab]{3,5}"}, {"grammar": "start: x\nx[max_tokens=9]: /[ab]{3,5}/"}])
@pytest.mark.parametrize(
    ("text", "drafts", "valid"), [("", "abxa", 2), ("a", "bab", 3), ("a", "babab", 3), ("aba", "</s>a", 0)]
)
def test_each_draft_has_the_mask_of_the_text_up_to_it(fields, text, drafts, valid):
    matcher = after(text, **fields)
    expected = [after(text + drafts[:count], **fields).masks()[0] for count in range(valid + 1)]
    for _ in range(2):
        np.testing.assert_array_equal(matcher.masks(ids(drafts)), expected)
    matcher.add(*ids("b"))
    np.testing.assert_array_equal(matcher.masks(), after(text + "b", **fields).masks())
    assert matcher.error is None


def test_a_limit_fails_the_output_that_reaches_it_but_not_a_draft():
    rules = [f"r{index}" for index in range(2100)]
    grammar = f'start: "a" ("c" | "b" wide)\nwide: {" | ".join(rules)}\n'
    grammar += "".join(f'{rule}: "x" {rule} | "{rule}"\n' for rule in rules)
    matcher = after("a", grammar=grammar)
    assert len(matcher.masks(ids("bx"))) == 1 and matcher.error is None
    assert matcher.add(*ids("c"))
    matcher = after("ab", grammar=grammar)
    row = allowed(matcher.masks()[0])
    assert row and END not in row and not matcher.add(row[0])
    assert "max is 2000" in matcher.error and len(matcher.error) < 300


def test_a_missing_character_is_refused_or_reported():
    (brace,) = ids("{")
    grammars = Grammars(BYTES, brace)
    with pytest.raises(InvalidArgumentError, match=r"^json_schema .* lacks a character"):
        grammars.compile(SamplingParams(json_schema={"type": "object"}), ())
    matcher = grammars.compile(SamplingParams(regex=r"a\{"), ()).start()
    assert not matcher.add(*ids("a")) and matcher.masks().any()
    assert "lacks a character" in matcher.error


def test_a_checkpoint_with_no_tokenizer_is_refused():
    with pytest.raises(InvalidArgumentError, match="no tokenizer"):
        Grammars(None, VOCAB).compile(SamplingParams(regex="a"), ())


def test_the_latest_grammars_are_kept():
    grammars, counts = Grammars(BYTES, VOCAB, capacity=2), []
    for seed, regex in enumerate("abacab"):
        grammars.compile(SamplingParams(regex=regex, seed=seed), (END + seed,))
        counts.append(grammars.compilations)
    assert counts == [1, 2, 2, 3, 3, 4]


def test_threads_share_one_compilation():
    grammars, params = Grammars(BYTES, VOCAB), SamplingParams(json_schema=SCHEMAS[4])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda seed: walk(grammars.compile(params, ()), seed), range(8)))
    assert outputs == [walk(GRAMMARS.compile(params, ()), seed) for seed in range(8)]
    assert grammars.compilations == 1


@pytest.mark.real_model
def test_smollm2s_tokens_spell_what_is_asked():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    grammars = Grammars(tokenizer, 49152)
    assert_languages_hold(tokenizer, grammars, "Say:")
    for seed, schema in enumerate(SCHEMAS):
        tokens = walk(grammars.compile(SamplingParams(json_schema=schema), (tokenizer.eos_token_id,)), seed)
        jsonschema.validate(json.loads(tokenizer.decode(tokens)), schema)


@pytest.mark.real_model
def test_t5s_tokens_spell_what_they_can():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    grammars = Grammars(tokenizer, 32128)
    for context in ("", "Say:"):
        assert_languages_hold(tokenizer, grammars, context)
    with pytest.raises(InvalidArgumentError, match="lacks a character"):
        grammars.compile(SamplingParams(json_schema={"type": "object"}), (tokenizer.eos_token_id,), ())
