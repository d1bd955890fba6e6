"""Messages, in the forms that people have them, give the tokens that transformers gives."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import mirjax
from mirjax import ErrorCode
from mirjax.frontend.limits import MOST_PROMPT_CHARS
from mirjax.frontend.prompts import classified_of, conversations_of, prompts_of
from support.engines import engine, greedy
from support.oracle import assert_same_answer

TOOL = {"type": "function", "function": {"name": "add"}}
PARTS = [{"type": "text", "text": "one "}, {"type": "text", "text": "two"}]
LOOP = "{% for m in messages %}[{{ m.role }}]BODY{% endfor %}"
EACH_PART = "{% for part in m.content %}{{ part.text | trim }};{% endfor %}"


def prompt_of(llm, messages, template=None, **options):
    (completion,) = llm.chat(messages, greedy(1), chat_template_kwargs={"chat_template": template}, **options)
    assert completion.error is None
    return llm.tokenizer.decode(completion.prompt_token_ids)


@pytest.mark.parametrize(
    "body", [EACH_PART, "{% if m.content is string %}{{ m.content }}{% else %}" + EACH_PART + "{% endif %}"]
)
def test_a_template_that_reads_parts_gets_them(llm, body):
    template = LOOP.replace("BODY", body)
    messages = [{"role": role, "content": PARTS} for role in ("system", "user")]
    expected = llm.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    assert prompt_of(llm, messages, template) == expected == "[system]one;two;[user]one;two;"


@pytest.mark.parametrize(
    "body", ["{{ m.content }}", "{{ '' + m.content }}", "{% if m.content is string %}{{ m.content }}{% endif %}"]
)
def test_a_template_that_would_print_or_drop_parts_gets_their_lines(llm, body):
    assert prompt_of(llm, [{"role": "user", "content": PARTS}], LOOP.replace("BODY", body)) == "[user]one \ntwo"


def test_a_template_may_read_the_parts_of_only_some_roles(llm):
    template = LOOP.replace(
        "BODY", "{% if m.role == 'user' %}" + EACH_PART + "{% else %}{{ '' + m.content }}{% endif %}"
    )
    messages = [{"role": role, "content": PARTS} for role in ("system", "user")]
    assert prompt_of(llm, messages, template) == "[system]one \ntwo[user]one;two;"


def test_a_template_that_reads_one_part_gets_the_parts_and_a_dropped_one_gives_a_warning(llm):
    template = LOOP.replace("BODY", "{{ m.content[0].text }}")
    assert prompt_of(llm, [{"role": "user", "content": PARTS[:1]}], template) == "[user]one "
    with pytest.warns(UserWarning, match="only the first part of a user message"):
        assert prompt_of(llm, [{"role": "user", "content": PARTS}], template) == "[user]one "


def test_a_part_keeps_its_type_and_its_other_keys(llm):
    template = LOOP.replace("BODY", "{% for p in m.content %}{{ p.type }}/{{ p.language }}/{{ p.text }};{% endfor %}")
    messages = [{"role": "user", "content": [{"type": "thinking", "text": "hm"}, PARTS[1] | {"language": "cs"}]}]
    assert prompt_of(llm, messages, template) == "[user]thinking//hm;text/cs/two;"
    assert "takes only text" in llm.chat(messages, greedy(1))[0].error


def test_a_tables_empty_cell_is_an_absent_key(llm):
    table = pd.DataFrame([{"role": "user", "content": "a"}, {"role": "user", "content": "b", "name": "Bo"}])
    assert prompt_of(llm, table.to_dict("records"), LOOP.replace("BODY", "{{ m.name }}")) == "[user][user]Bo"


def test_conversations_from_parquet_are_the_same_as_lists(llm, tmp_path):
    template = LOOP.replace("BODY", EACH_PART + "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}{% endif %}")
    messages = [{"role": "user", "content": PARTS}, {"role": "assistant", "content": PARTS, "tool_calls": [TOOL]}]
    pd.DataFrame({"messages": [messages] * 2, "tools": [[TOOL]] * 2}).to_parquet(tmp_path / "chats.parquet")
    table, expected = pd.read_parquet(tmp_path / "chats.parquet"), prompt_of(llm, messages, template)
    assert isinstance(table.messages[0][0]["content"], np.ndarray)
    assert prompt_of(llm, table.messages[0], template) == expected
    options = {"chat_template_kwargs": {"chat_template": template}}
    completions = [*llm.chat(table.messages, greedy(1), **options)]
    completions.append(llm.submit(table.messages[1], greedy(1), **options).result())
    assert [llm.tokenizer.decode(completion.prompt_token_ids) for completion in completions] == [expected] * 3
    assert prompt_of(llm, table.messages[0], tools=table.tools[0]) == prompt_of(llm, messages, tools=[TOOL])


@pytest.mark.parametrize("content", [float("nan"), b"Hi", pd.NA])
def test_content_that_a_template_would_print_as_python_does_is_refused(llm, content):
    bad, good = llm.chat([[{"role": "user", "content": text}] for text in (content, "Hi")], greedy(1))
    assert bad.error_code == ErrorCode.INVALID_PROMPT and repr(content) in bad.error and good.error is None


def test_tools_that_the_template_never_reads_give_a_warning(llm):
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.warns(UserWarning, match="chat template never reads tools"):
        prompt_of(llm, messages, LOOP.replace("BODY", "{{ m.content }}"), tools=[TOOL])
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert "[add]" in prompt_of(llm, messages, tools=[TOOL])


def test_array_scalars_serve_wherever_numbers_do(tiny):
    import torch

    with engine(tiny, page_size=jnp.int32(4), max_num_seqs=torch.tensor(4), progress=jnp.bool_(False)) as llm:
        assert (type(llm.config.page_size), type(llm.config.max_num_seqs), llm.config.progress) == (int, int, False)
        prompts = [list(jnp.arange(1, 4)), list(torch.arange(1, 4)), torch.arange(1, 4), jnp.arange(1, 4)]
        prompts.append(mirjax.Prompt(token_ids=[1, 2, 3], priority=jnp.int32(1), timeout_s=jnp.bfloat16(64)))
        completions = [*llm.generate(prompts, greedy(1)), *llm.generate(prompts[0], greedy(1))]
        assert [completion.prompt_token_ids for completion in completions] == [[1, 2, 3]] * 6
        assert llm.score([1, 2], [3], torch.tensor(2.0)) == llm.score([1, 2], [3], 2.0)
        assert llm.stats(jnp.int32(0)).completed == 8


@pytest.mark.parametrize("characters", [50_000_000, MOST_PROMPT_CHARS // 2])
def test_a_huge_text_is_refused_before_it_is_tokenized_whole(tiny, llm, monkeypatch, characters):
    huge, encode, tokenized = "word " * (characters // 5), llm.tokenizer.encode, []

    def counting(text, **options):
        tokenized.append(len(text))
        assert sum(tokenized) < 1_000_000
        return encode(text, **options)

    monkeypatch.setattr(llm.tokenizer, "encode", counting)
    generated = llm.generate([huge, "Hi"], greedy())
    chatted = llm.chat([[{"role": "user", "content": text}] for text in (huge, "Hi")], greedy())
    scored, embedded = llm.score([huge, "Hi"], "!"), llm.embed([huge, "Hi"], details=True)
    for bad, good in (generated, chatted, scored, llm.score("Hi", [huge, "!"]), embedded):
        assert bad.error_code == ErrorCode.TOO_LONG_FOR_MODEL and "characters" in bad.error and good.error is None
    assert_same_answer(tiny, [generated[1], chatted[1]])
    for side in ("right", "left"):
        monkeypatch.setattr(llm.tokenizer, "truncation_side", side)
        cut, short = llm.embed([f"start {huge} end", f"start {huge[:100]} end"], truncate=12)
        np.testing.assert_allclose(cut, short, atol=1e-5)


@pytest.mark.parametrize("read", [prompts_of, classified_of, conversations_of])
def test_a_whole_table_is_refused_since_its_items_are_the_names_of_its_columns(read):
    with pytest.raises(mirjax.InvalidArgumentError, match="a DataFrame is a table"):
        read(pd.DataFrame({"query": ["a"], "passage": ["b"]}))
