"""The sampling parameters and outputs that people know from vLLM."""

import numpy as np
import pytest
import transformers

import mirjax
from support.engines import greedy, random_prompts
from support.oracle import dense_logits, dense_logprobs

PROMPT = "The capital of France is"


def test_only_allowed_tokens_are_sampled_beside_a_request_with_none(tiny, llm):
    allowed = [5, 17, 40, 41]
    params = [greedy(allowed_token_ids=allowed, logit_bias={41: -np.inf, 9: 100}), greedy()]
    limited, free = llm.generate([PROMPT] * 2, params)
    assert limited.token_ids == [allowed[index] for index in dense_logprobs(tiny, limited)[:, allowed[:3]].argmax(1)]
    assert not set(free.token_ids) <= set(allowed)
    (sampled,) = llm.generate(PROMPT, greedy(60, temperature=50, allowed_token_ids=allowed, seed=0))
    assert set(sampled.token_ids) == set(allowed)

    wrong = [greedy(allowed_token_ids=[10**6]), greedy(allowed_token_ids=5, stop_token_ids=5, min_tokens=2)]
    outside, banned = llm.generate([PROMPT] * 2, wrong)
    assert "outside the vocabulary" in outside.error and "ban all of allowed_token_ids" in banned.error
    for fields in ({"allowed_token_ids": []}, {"bad_words": [" "]}, {"bad_words": "a" * 10**6}):
        with pytest.raises(mirjax.InvalidArgumentError, match=next(iter(fields))):
            greedy(**fields)


@pytest.mark.slow
def test_bad_words_are_banned_as_transformers_bans_their_tokens(tiny, llm):
    import torch

    letters = [llm.tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "abcd "]
    (free,) = llm.generate(PROMPT, greedy(30, allowed_token_ids=letters))
    first, pair = (
        free.text.strip()[0],
        next(word[:2] for word in free.text.replace(free.text.strip()[0], " ").split() if word[1:]),
    )
    (banned,) = llm.generate(PROMPT, greedy(30, allowed_token_ids=letters, bad_words=[first, pair]))
    assert first not in banned.text and pair not in banned.text

    ids = [
        llm.tokenizer.encode(space + word, add_special_tokens=False) for word in (first, pair) for space in ("", " ")
    ]
    tokens, processor = list(banned.prompt_token_ids), transformers.NoBadWordsLogitsProcessor(ids, None)
    for logits, token in zip(dense_logits(tiny, banned), banned.token_ids, strict=True):
        assert token == letters[processor(torch.tensor([tokens]), torch.tensor(logits)[None])[0, letters].argmax()]
        tokens.append(token)


def test_a_completion_says_what_stopped_it_and_can_keep_that(llm):
    letters = [llm.tokenizer.encode(letter, add_special_tokens=False)[0] for letter in "abcdefgh"]

    def params(**fields):
        return greedy(20, allowed_token_ids=letters, temperature=9, seed=0, **fields)

    (whole,) = llm.generate(PROMPT, params())
    assert (whole.prompt, whole.stop_reason) == (PROMPT, None)
    assert whole.cumulative_logprob == pytest.approx(sum(whole.logprobs))
    stop, token = whole.text[6:9], whole.token_ids[4]
    at, token_at = whole.text.index(stop), whole.token_ids.index(token)
    for fields, reason, cut, kept in (
        ({"stop": ["zz", stop]}, stop, at, at + 3),
        ({"stop_token_ids": token}, token, token_at, token_at + 1),
        ({"stop_token_ids": token, "stop": "zz"}, token, token_at, token_at + 1),
    ):
        (plain,) = llm.generate(PROMPT, params(**fields))
        pieces = list(llm.stream(PROMPT, params(**fields, include_stop_str_in_output=True)))
        assert (plain.stop_reason, plain.text) == (reason, whole.text[:cut])
        assert pieces[-1].completion.stop_reason == reason
        assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == whole.text[:kept]

    end = mirjax.SamplingParams(allowed_token_ids=llm.tokenizer.eos_token_id)
    (ended,) = llm.generate(random_prompts(3), end)
    assert (ended.finish_reason, ended.stop_reason, ended.prompt) == ("stop", None, None)
