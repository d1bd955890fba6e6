"""Replies are parsed back into the messages that published chat templates wrote them from."""

import dataclasses
import json
import random

import pydantic
import pytest
from transformers.utils.chat_parsing import parse_response

from mirjax import CheckpointError, Completion, InvalidArgumentError, Piece, SamplingParams, Timings
from mirjax.frontend import Frontend
from mirjax.frontend.reply_formats import format_of
from support.chats import ENDS, FAMILIES, QUESTION, TOOLS, call, make_chat_checkpoint, published_template, summed

REASONING = ("qwen3", "qwen3_5_think", "gemma4", "gptoss")
PARALLEL = ("qwen2_5", "qwen3", "qwen3_5_think", "gemma4")
OSLO = call("weather", city="Oslo", days=3)
HERMES_OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n</tool_call>'


@pytest.fixture(scope="module")
def frontend(tmp_path_factory):
    folder = make_chat_checkpoint(tmp_path_factory.mktemp("chat"))
    return Frontend(folder, *(json.loads((folder / f"{name}config.json").read_text()) for name in ("generation_", "")))


def read(frontend, family, params=None, messages=QUESTION, **options):
    frontend.tokenizer.chat_template = published_template(family)
    source = frontend.read_chat(messages, params or SamplingParams(), **{"tools": TOOLS} | options)
    assert source.refusal is None
    return source


def written_by_template(frontend, source, message, **variables):
    """The tokens that the chat template writes for a reply, up to the first that ends a turn."""
    tokenizer = frontend.tokenizer
    message = message | ({"thinking": message["reasoning_content"]} if "reasoning_content" in message else {})
    tokens = tokenizer.apply_chat_template([*QUESTION, message], tools=TOOLS, return_dict=False, **variables)
    assert tokens[: len(source.token_ids)] == source.token_ids
    reply, ends = tokens[len(source.token_ids) :], tokenizer.convert_tokens_to_ids(ENDS)
    return reply[: 1 + next(index for index, token in enumerate(reply) if token in ends)]


def parse(frontend, source, reply, reason="stop"):
    """The message of a reply, which must be the same whole, token by token and in random pieces."""
    tokens = frontend.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
    messages, draw = [], random.Random(0)
    for most in (1, 3, 9):
        text, parser, pieces, start = frontend.detokenizer(source), frontend.reply_parser(source), [], 0
        while (stop := start + draw.randint(1, most)) < len(tokens):
            for token in tokens[start:stop]:
                text.add(token)
            pieces.append(parser.piece(Piece(text.take(), tokens[start:stop], [], 0)))
            start = stop
        for token in tokens[start:]:
            (text.add_end if token in source.request.stop_tokens else text.add)(token)
        fields = {"logprobs": [], "prompt_token_ids": [], "prompt_index": 0, "sample_index": 0}
        ended = Completion(text=text.output, token_ids=tokens, finish_reason=reason, timings=Timings(0, 0, 0), **fields)
        pieces.append(parser.piece(Piece(ended.text[text.taken :], tokens[start:], [], 0, ended)))
        messages += [summed(pieces), pieces[-1].completion.message, frontend.reply_parser(source).whole(ended).message]
    assert all(message == messages[0] for message in messages)
    return messages[0]


def assistant(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def replies_of(family):
    thought = {"reasoning_content": "Hm, a < b.\n\nSo {look}."} if family in REASONING else {}
    nested = call("clock", zone={"name": 'São "P"', "hours": [1, -2.5]}) if family != "qwen3_5_think" else call("clock")
    yield assistant("It rains in 東京.\n\n  Take a <coat>.", **(thought if family != "gemma4" else {}))
    yield assistant(tool_calls=[OSLO], **thought)
    yield assistant(tool_calls=[nested], **thought)
    if family in PARALLEL:
        yield assistant(tool_calls=[OSLO, call("clock"), call("weather", city="7", days=7)], **thought)
    if family.startswith("qwen"):
        yield assistant("Let me look.", tool_calls=[OSLO], **thought)


@pytest.mark.parametrize("skip_special_tokens", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_parses_to_the_message_that_the_template_wrote_it_from(frontend, family, skip_special_tokens):
    variables = {"enable_thinking": True}
    params = SamplingParams(skip_special_tokens=skip_special_tokens)
    source = read(frontend, family, params, chat_template_kwargs=variables)
    template, decode = format_of(frontend.tokenizer.chat_template).template, frontend.tokenizer.decode
    for message in replies_of(family):
        tokens = written_by_template(frontend, source, message, **variables)
        assert parse(frontend, source, tokens) == message
        whole = parse_response(decode(tokens), template, prefix=decode(source.token_ids), tools=TOOLS)
        assert whole | {"content": whole.get("content", "").strip()} == message


@pytest.mark.parametrize(
    "family", ["qwen3_instruct_2507", "qwen3_vl", "qwen3_5_nothink", "qwen3_6", "llama3_2", "gemma4_v3", "gemma4_v5"]
)
def test_the_other_releases_of_a_familys_template_are_recognised(frontend, family):
    source = read(frontend, family, chat_template_kwargs={"enable_thinking": True})
    thinks = frontend.tokenizer.decode(source.token_ids).endswith("<think>\n")
    message = assistant(tool_calls=[OSLO], **({"reasoning_content": "Hm."} if thinks else {}))
    assert parse(frontend, source, written_by_template(frontend, source, message, enable_thinking=True)) == message


@pytest.mark.parametrize(
    ("family", "reply", "message"),
    [
        (
            "gptoss",
            "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo",'
            '"days":3}<|call|>',
            assistant("Wait.", reasoning_content="Look.", tool_calls=[OSLO]),
        ),
        (
            "llama3_1",
            '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo", "days": "3"}}'
            "<|eom_id|>",
            assistant(tool_calls=[OSLO]),
        ),
        ("gptoss", "<|channel|>final <|constrain|>JSON<|message|>{}<|return|>", assistant("{}")),
        ("gptoss", "Plain words.<|return|>", assistant("Plain words.")),
        ("gemma4", "<|channel>thought\nHm.<turn|>", assistant(reasoning_content="Hm.")),
        ("qwen3_5_think", "Hm.<|im_end|>", assistant(reasoning_content="Hm.")),
        ("qwen2_5", "<think>Hm.</think>No.", assistant("<think>Hm.</think>No.")),
        ("qwen3", HERMES_OSLO.replace("3", "NaN"), assistant(HERMES_OSLO.replace("3", "NaN"))),
        ("llama3_1", '{"answer": 4}<|eot_id|>', assistant('{"answer": 4}')),
        ("llama3_1", 'Say {"name": "a", "parameters": {}}', assistant('Say {"name": "a", "parameters": {}}')),
        ("gemma4", "<|channel>thought\nHm.<channel|>No.<turn|>", assistant("No.", reasoning_content="Hm.")),
        ("deepseek_r1_distill", "Hm.\n</think>\n\nNo.", assistant("No.", reasoning_content="Hm.")),
        (
            "qwen3",
            f"<tool_call>{{oops</tool_call>\n{HERMES_OSLO}",
            assistant("<tool_call>{oops</tool_call>", tool_calls=[OSLO]),
        ),
        ("qwen3", "Use a <think> tag. 42", assistant("Use a <think> tag. 42")),
        ("qwen3", "\n<think>Hm.</think>A <think> tag.", assistant("A <think> tag.", reasoning_content="Hm.")),
        ("deepseek_r1_distill", "Hm.</think>A <think> tag.", assistant("A <think> tag.", reasoning_content="Hm.")),
        ("qwen3", "    return 1\n", assistant("    return 1")),
        ("qwen3", "<think>Hm.</think>\n \n  x = 1", assistant("  x = 1", reasoning_content="Hm.")),
        ("llama3_1", "    return 1<|eot_id|>", assistant("    return 1")),
        ("qwen3", "<tool_call>[1]</tool_call>", assistant("<tool_call>[1]</tool_call>")),
        ("qwen3", f"<think>{HERMES_OSLO}</think>No.", assistant("No.", reasoning_content=HERMES_OSLO)),
    ],
)
def test_what_models_write_beside_their_templates_is_parsed_and_nothing_is_lost(frontend, family, reply, message):
    options = {"tools": None} if family == "deepseek_r1_distill" else {}
    source = read(frontend, family, chat_template_kwargs={"enable_thinking": True}, **options)
    assert parse(frontend, source, reply) == message


def test_an_argument_in_a_tag_has_the_type_that_its_schema_refers_to(frontend):
    class Place(pydantic.BaseModel):
        within: "Place | None" = None

    class Trip(pydantic.BaseModel):
        start: Place
        end: Place | None

    schema = Trip.model_json_schema()
    schema["$defs"] |= {"Days": {"type": "integer"}, "Circle": {"anyOf": [{"$ref": "#/$defs/Circle"}] * 2}}
    schema["properties"] |= {
        name.lower(): {"allOf": [{"$ref": f"#/$defs/{name}"}]} for name in ("Days", "Circle", "No")
    }
    source = read(
        frontend, "qwen3_5_think", tools=[{"type": "function", "function": {"name": "go", "parameters": schema}}]
    )
    written = {"start": '{"within": {}}', "end": "null", "days": "3", "circle": "3", "no": "3"}
    tags = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in written.items())
    message = parse(frontend, source, f"</think><tool_call>\n<function=go>\n{tags}</function>\n</tool_call>")
    assert message == assistant(tool_calls=[call("go", start={"within": {}}, end=None, days=3, circle="3", no="3")])


def test_a_call_that_is_cut_off_is_content(frontend):
    source, cut = read(frontend, "qwen3_5_think"), "<tool_call>\n<function=weather>\n<parameter=city>\nOs"
    assert parse(frontend, source, f"Hm.</think>{cut}", "length") == assistant(cut, reasoning_content="Hm.")


def test_a_special_token_that_is_spelt_out_stays_text(frontend):
    source, encode = read(frontend, "gptoss"), frontend.tokenizer.encode
    tokens = encode("<|channel|>final<|message|>", add_special_tokens=False)
    tokens += encode("Write <|end|> there.", add_special_tokens=False, split_special_tokens=True)
    assert parse(frontend, source, tokens) == assistant("Write <|end|> there.")


def test_without_tools_or_with_none_chosen_a_call_is_content(frontend):
    hidden, absent = read(frontend, "qwen3", tool_choice="none"), read(frontend, "qwen3", tools=None)
    assert hidden.token_ids == absent.token_ids
    assert parse(frontend, hidden, HERMES_OSLO) == parse(frontend, absent, HERMES_OSLO) == assistant(HERMES_OSLO)


def test_without_parallel_calls_the_first_counts(frontend):
    source = read(frontend, "qwen3", parallel_tool_calls=False)
    assert parse(frontend, source, HERMES_OSLO + HERMES_OSLO.replace("3", "4")) == assistant(tool_calls=[OSLO])


def test_a_constrained_output_is_content_even_if_the_template_opens_a_thought(frontend):
    source = read(frontend, "qwen3_5_think", SamplingParams(json_schema={"type": "object"}))
    assert parse(frontend, source, '{"a": "</think>"}') == assistant('{"a": "</think>"}')


def test_a_continued_message_has_only_what_is_new(frontend):
    source = read(frontend, "qwen2_5", messages=[*QUESTION, assistant("It")], continue_final_message=True)
    assert parse(frontend, source, " rains.") == assistant(" rains.")


def test_a_checkpoints_own_response_template_comes_first(frontend, monkeypatch):
    calls = {"open": "<|python_tag|>", "close": "<|end|>", "content": "python-call-list"}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {}}
    monkeypatch.setattr(frontend.tokenizer, "response_template", {"start_anchor": "assistant\n", "fields": fields})
    reply = "((Hm.))Wait.<|python_tag|>[weather(city='Oslo', days=3), clock()]<|end|>"
    wanted = assistant("Wait.", reasoning_content="Hm.", tool_calls=[OSLO, call("clock")])
    assert parse(frontend, read(frontend, "qwen3"), reply) == wanted

    monkeypatch.setattr(frontend.tokenizer, "response_template", {"fields": fields})
    with pytest.raises(CheckpointError, match=r"response_template is not valid.*start_anchor"):
        read(frontend, "qwen3")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tool_needs_only_a_name(frontend, family):
    source = read(frontend, family, tools=[{"type": "function", "function": {"name": "ring_the_bell"}}])
    assert "ring_the_bell" in frontend.tokenizer.decode(source.token_ids)


def test_gpt_oss_sees_the_reasoning_of_its_earlier_call(frontend):
    messages = [*QUESTION, assistant(reasoning_content="Look.", tool_calls=[OSLO]), {"role": "tool", "content": "wet"}]
    source = read(frontend, "gptoss", messages=messages)
    assert "<|channel|>analysis<|message|>Look.<|end|>" in frontend.tokenizer.decode(source.token_ids)


def accepts(frontend, source, text):
    """Whether the grammar allows every token of the text, and then an end."""
    matcher = source.constraint.start()
    for token in [*frontend.tokenizer.encode(text, add_special_tokens=False), source.request.stop_tokens[0]]:
        if not int(matcher.masks()[0][token // 32]) >> token % 32 & 1:
            return False
        if matcher.add(token):
            return True
    return False


NOTE = {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}, "required": ["text"]}}


@pytest.mark.parametrize(
    ("family", "thought", "form"),
    [
        ("qwen2_5", "", '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'),
        ("qwen3", "<think>\nHm.</think>\n\n", '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'),
        ("qwen3_5_think", "Hm.\n</think>\n\n", '<tool_call>\n{"name": "NAME", "arguments": ARGS}\n</tool_call>'),
        ("llama3_1", "", '{"name": "NAME", "parameters": ARGS}'),
        ("gemma4", "<|channel>thought\nHm.<channel|>", "<|tool_call>call:NAMEARGS<tool_call|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGS",
        ),
    ],
)
def test_a_forced_call_has_the_familys_own_tokens_and_meets_its_schema(frontend, family, thought, form):
    def written(name, arguments):
        return form.replace("NAME", name).replace("ARGS", arguments)

    tricky = json.dumps({"text": f"{form.partition('ARGS')[2] or '<|end|>'} }}"})  # It holds the call's closing text.
    tools, variables = (
        [*TOOLS, {"type": "function", "function": NOTE | {"description": "-"}}],
        {"enable_thinking": True},
    )
    source = read(frontend, family, tools=tools, tool_choice="required", chat_template_kwargs=variables)
    reasoning, reply = {"reasoning_content": "Hm."} if thought else {}, thought + written("note", tricky)
    calls = [call("note", **json.loads(tricky))]
    if family in PARALLEL:
        reply, calls = reply + ("" if family == "gemma4" else "\n") + written("clock", "{}"), [*calls, call("clock")]
    assert accepts(frontend, source, reply)
    assert parse(frontend, source, reply) == assistant(tool_calls=calls, **reasoning)

    assert accepts(frontend, source, thought + written("weather", '{"city": "Oslo", "days": 3}'))
    for wrong in (written("weather", '{"city": "Rome", "days": 3}'), written("other", "{}"), "No.", ""):
        assert not accepts(frontend, source, thought + wrong)
    choice = {"type": "function", "function": {"name": "clock"}}
    named = read(frontend, family, tools=tools, tool_choice=choice, chat_template_kwargs=variables)
    assert accepts(frontend, named, thought + written("clock", "{}"))
    assert not accepts(frontend, named, thought + written("note", tricky))


def test_a_python_function_can_be_forced(frontend):
    def add(a: int):
        """Adds.

        Args:
            a: A number.
        """

    source = read(frontend, "llama3_1", tools=[add], tool_choice="required")
    assert accepts(frontend, source, '{"name": "add", "parameters": {"a": 1}}')
    assert not accepts(frontend, source, '{"name": "add", "parameters": {"a": "1"}}')


def test_a_users_own_grammar_still_cannot_use_special_tokens(frontend):
    read(frontend, "gptoss", tool_choice="required")
    assert not accepts(frontend, read(frontend, "gptoss", SamplingParams(choices=["<|channel|>"])), "<|channel|>")


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tool_choice": "any"}, "tool_choice must be 'auto', 'none', 'required' or"),
        ({"tool_choice": "required", "tools": None}, "there are no tools; give tools"),
        ({"tool_choice": {"function": {"name": "wether"}}}, "did you mean 'weather'"),
        ({"tool_choice": "required", "tools": [{"name": 'a"b'}]}, "a tool needs a name"),
        ({"tool_choice": "required", "tools": [{"name": "a", "parameters": {"type": "array"}}]}, "an object's schema"),
        ({"tool_choice": "required", "continue_final_message": True}, "leave out continue_final_message"),
        ({"parallel_tool_calls": "no"}, "parallel_tool_calls must be True or False"),
    ],
)
def test_a_wrong_tool_choice_raises(frontend, options, problem):
    with pytest.raises(InvalidArgumentError, match=problem):
        read(frontend, "qwen3", **options)


def test_a_call_that_cannot_be_forced_is_refused(frontend):
    frontend.tokenizer.chat_template, params = published_template("qwen3"), SamplingParams()
    both = frontend.read_chat(QUESTION, dataclasses.replace(params, regex="a"), tools=TOOLS, tool_choice="required")
    assert "already constrain the output" in both.refusal.message
    tool = {"name": "a", "parameters": {"properties": {"b": {"uniqueItems": True}}}}
    assert "uniqueItems" in frontend.read_chat(QUESTION, params, tools=[tool], tool_choice="required").refusal.message
