"""Prompts, chat templates, generation configs and stops, through the engine."""

import shutil

import numpy as np
import pytest

import mirjax
from support.checkpoints import END, START, edit_json
from support.engines import engine, greedy, tokens_of

HELLO = [{"role": "user", "content": "Hi"}]
# Only letters, so that every token is one character.
LETTERS = dict.fromkeys(range(64, 90), 50.0)


def prompt_text(llm, completions):
    return [llm.tokenizer.decode(completion.prompt_token_ids) for completion in completions]


def test_every_form_of_a_prompt_gives_the_same_completion(llm):
    ids = llm.tokenizer.encode("Hi")
    forms = ["Hi", "<s>Hi", ids, tuple(ids), np.array(ids), mirjax.Prompt("Hi"), mirjax.Prompt(token_ids=ids)]
    alone = [llm.generate(form, greedy())[0] for form in forms]
    together = llm.generate(iter(forms), greedy())
    assert [each.prompt_token_ids for each in alone + together] == [[START, *ids[1:]]] * 14
    assert tokens_of(alone + together) == [alone[0].token_ids] * 14
    assert [each.prompt_index for each in together] == list(range(7))
    assert llm.generate([]) == []


def test_a_chat_template_that_writes_the_start_token_gives_one(llm):
    assert prompt_text(llm, llm.chat(HELLO, greedy())) == ["<s>user: Hi</s>assistant:"]


def test_chat_takes_many_conversations_tools_and_template_variables(llm):
    tool = {"type": "function", "function": {"name": "add"}}
    parts = [{"role": "user", "content": [{"type": "text", "text": "Yo"}]}]
    completions = llm.chat([HELLO, parts], greedy(), tools=[tool], chat_template_kwargs={"note": "!"})
    assert prompt_text(llm, completions) == [f"<s>[add]!user: {word}</s>assistant:" for word in ("Hi", "Yo")]


def test_chat_can_go_on_inside_the_last_message(llm):
    completions = llm.chat([*HELLO, {"role": "assistant", "content": "Once"}], greedy(), continue_final_message=True)
    assert prompt_text(llm, completions) == ["<s>user: Hi</s>assistant: Once"]


def test_a_conversation_that_the_template_refuses_harms_no_other(llm):
    refused, empty, fine = llm.chat([[{"role": "judge", "content": "Hi"}], [], HELLO], greedy())
    assert "no judges" in refused.error and "empty" in empty.error
    assert fine.finish_reason == "length"


def test_a_stream_joins_to_its_completion(llm):
    *pieces, last = llm.stream(HELLO, greedy(40))
    (whole,) = llm.chat(HELLO, greedy(40))
    assert len(pieces) > 5 and all(piece.completion is None for piece in pieces)
    assert "".join(piece.text for piece in [*pieces, last]) == last.completion.text == whole.text
    assert [token for piece in [*pieces, last] for token in piece.token_ids] == whole.token_ids
    assert whole.text == llm.tokenizer.decode(whole.token_ids, skip_special_tokens=True).rstrip("\ufffd")


def test_a_stop_string_over_three_tokens_is_never_streamed(llm):
    fields = {"max_tokens": 30, "logit_bias": LETTERS, "seed": 1}
    text = llm.generate("a", mirjax.SamplingParams(**fields))[0].text
    stop = text[7:10]
    assert text.find(stop) == 7

    before = llm.stats().generated_tokens
    pieces = list(llm.stream("a", mirjax.SamplingParams(**fields, stop=["never", stop])))
    done = pieces[-1].completion
    assert "".join(piece.text for piece in pieces) == done.text == text[:7]
    assert (done.finish_reason, len(done.token_ids), len(done.logprobs)) == ("stop", 10, 10)
    assert llm.stats().generated_tokens - before == 10
    assert llm.generate("a", mirjax.SamplingParams(**fields, stop=stop, min_tokens=10))[0].text == text


@pytest.mark.parametrize("others", [0, 20])
def test_a_stop_token_ends_the_output_and_has_no_text(llm, others):
    free = llm.generate("a", greedy(12, logit_bias=LETTERS, presence_penalty=9))[0]
    stops = [*range(others), free.token_ids[6]]
    (done,) = llm.generate("a", greedy(12, logit_bias=LETTERS, presence_penalty=9, stop_token_ids=stops))
    assert (done.token_ids, done.text, done.finish_reason) == (free.token_ids[:7], free.text[:6], "stop")


def test_the_end_token_waits_for_min_tokens_and_can_be_ignored(llm):
    def run(**fields):
        return llm.generate("a", mirjax.SamplingParams(max_tokens=9, logit_bias={END: 99}, **fields))[0]

    assert (run().token_ids, run().text) == ([END], "")
    assert run(min_tokens=6).token_ids.index(END) == 6
    assert run(ignore_eos=True).text == ""
    assert run(ignore_eos=True, skip_special_tokens=False).text == "</s>" * 9


def test_the_generation_config_gives_defaults_only_without_params_but_always_its_end_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=5, eos_token_id=[END, 7])
    llm = engine(folder, seed=0)
    assert tokens_of(llm.generate("a")) == tokens_of(llm.generate("a", greedy(5)))
    assert (
        len({tuple(tokens) for tokens in tokens_of(llm.generate("a", mirjax.SamplingParams(max_tokens=5, n=3)))}) == 3
    )
    assert llm.generate("a", mirjax.SamplingParams(logit_bias={7: 99}))[0].token_ids == [7]


def test_token_ids_need_no_tokenizer(tiny, tmp_path):
    llm = engine(shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")))
    (completion,) = llm.generate([1, 2], greedy())
    assert (llm.tokenizer, completion.text, len(completion.token_ids)) == (None, "", 8)
    with pytest.raises(mirjax.InvalidArgumentError, match="a text prompt needs a tokenizer"):
        llm.generate("Hi")


def test_a_chat_takes_the_queues_options(llm):
    assert llm.submit(HELLO, greedy(), timeout_s=0).result().finish_reason == "timeout"
    with pytest.raises(mirjax.InvalidArgumentError, match="did you mean 'priority'"):
        llm.chat(HELLO, greedy(), prio=1)


def test_a_lone_stream_compiles_nothing_after_its_first_piece(llm):
    counts = {llm.stats().compilations for _ in llm.stream("a long enough prompt", greedy())}
    assert len(counts) == 1
