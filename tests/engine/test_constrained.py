"""Grammars on a random model, which on its own would match none of them."""

import itertools
import json
import re

import jsonschema
import numpy as np
import pytest

import mirjax
from mirjax import SamplingParams
from mirjax.types.errors import ErrorCode
from support.checkpoints import END, START
from support.deep_grammars import chained_defs, chained_lark
from support.engines import assert_idle, engine, greedy, run_by_hand
from support.oracle import assert_same_answer, processed_logprobs
from support.schemas import SCHEMAS

PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}


def schema_of(each):
    return each if isinstance(each, dict | bool) else each.model_json_schema()


@pytest.mark.xdist_group("ngram")
@pytest.mark.slow
@pytest.mark.redundant
def test_200_samples_validate_with_penalties_and_drafts_and_drafts_change_none(tiny, llm):
    schemas = list(itertools.islice(itertools.cycle(SCHEMAS.values() if isinstance(SCHEMAS, dict) else SCHEMAS), 200))
    params = [
        SamplingParams(json_schema=each, max_tokens=150, seed=seed, **PENALTIES if seed % 2 else {})
        for seed, each in enumerate(schemas)
    ]
    # A prompt with the schema's own words in it gives the lookup something to find.
    prompts = [json.dumps(schema_of(each))[:100] for each in schemas]
    drafting = engine(tiny, speculation="ngram")
    completions = drafting.generate(prompts, params)
    for schema, completion in zip(schemas, completions, strict=True):
        assert completion.finish_reason == "stop"
        jsonschema.validate(json.loads(completion.text), schema_of(schema))
    assert 0 < drafting.stats().accepted_drafts < drafting.stats().drafts
    assert drafting._frontend.grammars.compilations == len(SCHEMAS)
    assert [each.token_ids for each in llm.generate(prompts[:30], params[:30])] == [
        e.token_ids for e in completions[:30]
    ]
    assert_idle(drafting)


def test_each_kind_shares_a_batch_with_a_free_request_and_leaves_it_alone(tiny, llm):
    kinds = {
        r"[a-c]{3}-\d\d": {"regex": r"[a-c]{3}-[0-9]{2}"},
        r"yes|yes sir|née": {"choices": ["yes", "yes sir", "née"]},
        r"\((x|y){4}\)": {"grammar": 'start: "(" ITEM ITEM ITEM ITEM ")"\nITEM: "x" | "y"'},
        r"[01]{5}!": {"grammar": 'root ::= [01] [01] [01] [01] [01] "!"'},
    }
    free = llm.submit("Go", greedy(30))
    handles = [llm.submit("Go", SamplingParams(seed=0, **each)) for each in kinds.values()]
    plans = [llm.step() for _ in range(40)]
    assert any(len({span.state.request.params.constrained for span in plan.spans}) == 2 for plan in plans)
    for pattern, handle in zip(kinds, handles, strict=True):
        assert re.fullmatch(pattern, handle.result().text) and handle.result().finish_reason == "stop"
    assert_same_answer(tiny, [free.result()])
    assert_same_answer(tiny, [handle.result() for handle in handles], greedy=False)


def test_penalties_count_the_prompt_as_usual_under_a_grammar(llm):
    params = SamplingParams(regex="[a-f]{8}", seed=0, logprobs_mode="processed", return_logits=True, **PENALTIES)
    (completion,) = llm.generate("abc", params)
    allowed = llm.tokenizer.encode("abcdef", add_special_tokens=False)
    for index, token in enumerate(completion.token_ids):
        row = processed_logprobs(
            params, completion.logits[index], completion.prompt_token_ids, completion.token_ids[:index], []
        )
        assert completion.logprobs[index] == pytest.approx(row[token] - np.logaddexp.reduce(row[allowed]), abs=1e-4)
    assert len(completion.token_ids) == 8


def test_a_cut_says_length_and_the_grammar_wins_over_bans(llm):
    (a,) = llm.tokenizer.encode("a", add_special_tokens=False)
    params = [
        SamplingParams(regex="a{9}", max_tokens=4),
        SamplingParams(regex="a{4}", max_tokens=4),
        SamplingParams(regex="aa", min_tokens=5, logit_bias={a: -np.inf}),
        SamplingParams(regex="a+", min_tokens=3, logit_bias={END: 100}),
    ]
    found = [(each.text, each.finish_reason) for each in llm.generate(["x"] * 4, params)]
    assert found == [("aaaa", "length"), ("aaaa", "stop"), ("aa", "stop"), ("aaa", "stop")]


def test_a_preempted_request_keeps_its_place_in_the_grammar(tiny):
    llm = engine(tiny, num_pages=20, decode_headroom=0, max_num_seqs=2)
    completions, _ = run_by_hand(llm, ["a", "b"], SamplingParams(regex="([a-c]-){30}", seed=1))
    assert completions[1].preemptions and all(re.fullmatch("([a-c]-){30}", each.text) for each in completions)


def test_a_grammar_that_cannot_be_met_is_refused_before_it_is_queued(llm):
    with pytest.raises(mirjax.InvalidArgumentError, match="regex"):
        SamplingParams(regex="(")
    (a,) = llm.tokenizer.encode("a", add_special_tokens=False)
    params = [SamplingParams(regex="a", stop_token_ids=[a]), SamplingParams(regex="ba", stop_token_ids=[a]), greedy(2)]
    at_once, later, fine = llm.generate(["x"] * 3, params)
    assert at_once.error_code == later.error_code == ErrorCode.INVALID_PARAMS and fine.error is None
    assert at_once.timings.queue_s is None and later.text == "b" and "regex cannot be met" in later.error


def test_a_grammar_that_is_too_deep_fails_alone(llm):
    params = [SamplingParams(grammar=chained_lark(100_000)), SamplingParams(json_schema=chained_defs(1000)), greedy(2)]
    *refused, fine = llm.generate(["x"] * 3, params)
    assert all(out.error_code == ErrorCode.INVALID_PARAMS and "than the limit of" in out.error for out in refused)
    assert fine.error is None and len(fine.token_ids) == 2


def test_control_and_replacement_characters_reach_the_text(llm):
    params = [SamplingParams(json_schema={"const": "x\x1by", "id": "note"}), SamplingParams(choices=["a\ufffd"])]
    const, choice = llm.generate(["x"] * 2, params)
    assert (json.loads(const.text), const.finish_reason) == ("x\x1by", "stop")
    assert (choice.text, choice.finish_reason) == ("a\ufffd", "stop")


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_as_a_stop_string_stops(llm, skip):
    fields = {"logit_bias": {START: 100}, "skip_special_tokens": skip, "max_tokens": 4}
    handle = llm.submit("x", SamplingParams(stop="<s>", **fields))
    assert [piece.text for piece in handle] == [""]
    assert (handle.result().token_ids, handle.result().finish_reason) == ([START], "stop")
    ending = {"logit_bias": {ord("A") - 33: 50, START: 40}, "frequency_penalty": 30, "stop_token_ids": [START]}
    texts = [llm.generate("x", greedy(4, stop=stop, **ending))[0].text for stop in ("A<s>", "B<s>")]
    assert texts == ["", "A"]
    (fragment,) = llm.generate("x", SamplingParams(stop="s>", **fields))
    assert (fragment.text, fragment.finish_reason) == (("", "length") if skip else ("<", "stop"))
