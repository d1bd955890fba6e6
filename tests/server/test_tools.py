"""Tool calls and reasoning come back the same from `llm.chat`, from `llm.stream` and through the openai client."""

import jsonschema
import openai
import pytest

import mirjax
from mirjax import SamplingParams
from support.chats import QUESTION, TOOLS, WEATHER, call, calls_of, published_template, saying, summed
from support.engines import greedy
from support.marks import redundant

pytestmark = pytest.mark.xdist_group("server")
OSLO, CLOCK = call("weather", city="Oslo", days=3), call("clock")
# What each family's model writes in three turns: a call, another, and the answer.
TURNS = {
    "qwen3": [
        '<think>\nLook.\n</think>\n\n<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 3}}\n'
        "</tool_call><|im_end|>",
        '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call><|im_end|>',
        "Wet at noon.<|im_end|>",
    ],
    "gptoss": [
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        '<|constrain|>json<|message|>{"city":"Oslo","days":3}<|call|>',
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>",
        "<|channel|>final<|message|>Wet at noon.<|return|>",
    ],
    "gemma4": [
        '<|channel>thought\nLook.\n<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:3}<tool_call|>'
        "<|tool_response>",
        "<|tool_call>call:clock{}<tool_call|><|tool_response>",
        "Wet at noon.<turn|>",
    ],
}
MESSAGES = [
    {"role": "assistant", "content": "", "reasoning_content": "Look.", "tool_calls": [OSLO]},
    {"role": "assistant", "content": "", "tool_calls": [CLOCK]},
    {"role": "assistant", "content": "Wet at noon."},
]
RESULTS = {"weather": "wet", "clock": "noon"}


def as_in_python(message):
    fields = {"reasoning_content": getattr(message, "reasoning_content", None), "tool_calls": calls_of(message)}
    return {"role": message.role, "content": message.content or ""} | {key: v for key, v in fields.items() if v}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "gptoss", redundant("gemma4")])
def test_a_loop_of_several_turns_with_tools(llm, client, speaking, family, stream):
    speaking(family)
    local, remote, variables = list(QUESTION), list(QUESTION), {"enable_thinking": True}
    for text, wanted in zip(TURNS[family], MESSAGES, strict=True):
        fields = saying(llm.tokenizer, local, text, tools=TOOLS, **variables)
        options = {"tools": TOOLS, "chat_template_kwargs": variables}
        extra = fields | {"chat_template_kwargs": variables, "return_token_ids": True}
        request = {"model": "tiny", "messages": remote, "tools": TOOLS, "extra_body": extra}
        if stream:
            pieces = list(llm.stream(local, SamplingParams(**fields), **options))
            completion = pieces[-1].completion
            assert summed(pieces) == wanted
            with client.chat.completions.stream(**request) as events:
                choice = events.get_final_completion().choices[0]
        else:
            (completion,) = llm.chat(local, SamplingParams(**fields), **options)
            choice = client.chat.completions.create(**request).choices[0]
            assert choice.prompt_token_ids == completion.prompt_token_ids
        assert as_in_python(choice.message) == completion.message == wanted
        assert choice.finish_reason == ("tool_calls" if "tool_calls" in wanted else "stop")

        local.append(completion.message)
        remote.append(choice.message)
        for made in choice.message.tool_calls or ():
            result = {"role": "tool", "name": made.function.name, "content": RESULTS[made.function.name]}
            local.append(result)
            remote.append(result | {"tool_call_id": made.id})
    assert all(result in llm.tokenizer.decode(completion.prompt_token_ids) for result in ("wet", "noon", "Oslo"))


def test_parallel_calls_stream_as_each_one_closes(llm, client, speaking):
    speaking("qwen3")
    text = TURNS["qwen3"][0].replace("<|im_end|>", "\n") + TURNS["qwen3"][1]
    request = {"model": "tiny", "messages": QUESTION, "tools": TOOLS, "stream": True}
    chunks = client.chat.completions.create(**request, extra_body=saying(llm.tokenizer, QUESTION, text, tools=TOOLS))
    sent = [calls for chunk in chunks if (calls := chunk.choices[0].delta.tool_calls)]
    assert [[(made.index, made.function.name) for made in calls] for calls in sent] == [
        [(0, "weather")],
        [(1, "clock")],
    ]
    assert sent[0][0].id != sent[1][0].id


def test_a_stop_string_ends_the_message_where_it_ends_the_text(llm, speaking):
    speaking("gptoss")
    params = SamplingParams(**saying(llm.tokenizer, QUESTION, TURNS["gptoss"][2]), stop=" noon")
    wanted = {"role": "assistant", "content": "Wet at"}
    assert llm.chat(QUESTION, params)[0].message == summed(llm.stream(QUESTION, params)) == wanted


def hurried(llm):
    """Biases that end a random model's thoughts, and its calls after the first."""
    ends = ["</think>", "<channel|>", "<|end|>", "</s>"]
    return dict.fromkeys(llm.tokenizer.convert_tokens_to_ids(ends), 20)


@pytest.mark.parametrize(
    "family", [None, "qwen3_5_think", "gptoss", *map(redundant, ("llama3_1", "gemma4", "qwen2_5"))]
)
def test_a_model_of_random_weights_is_forced_to_call(llm, client, speaking, family):
    if family is not None:
        speaking(family)
    fields = {"max_tokens": 300, "n": 3, "seed": 1, "logit_bias": hurried(llm)}
    for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
        wanted = llm.chat(QUESTION, SamplingParams(**fields), tools=TOOLS, tool_choice=choice)
        found = client.chat.completions.create(
            model="tiny", messages=QUESTION, tools=TOOLS, tool_choice=choice, **fields
        )
        for answer, completion in zip(found.choices, wanted, strict=True):
            assert (answer.finish_reason, answer.message.content) == ("tool_calls", None)
            assert as_in_python(answer.message) == completion.message
            for made in calls_of(answer.message):
                if made != CLOCK or choice != "required":
                    assert made["function"]["name"] == "weather"
                    jsonschema.validate(made["function"]["arguments"], WEATHER["function"]["parameters"])


def test_a_forced_call_in_flight_goes_on_after_a_restore(llm, speaking, tmp_path):
    speaking("gptoss")
    params = SamplingParams(max_tokens=300, seed=1, logit_bias=hurried(llm))
    handle = llm.submit(QUESTION, params, tools=TOOLS, tool_choice="required")
    while not llm.stats().running or llm.step().spans.samples.sum() == 0:
        llm.step()
    llm.save(tmp_path)
    assert not handle.done()
    with mirjax.LLM.restore(tmp_path) as restored:
        assert restored.handles()[0].result().message == handle.result().message
    assert handle.result().message["tool_calls"]


def test_a_fork_of_a_forced_call_is_one_too_under_other_params(llm, speaking):
    speaking("gptoss")
    params = SamplingParams(max_tokens=300, seed=1, logit_bias=hurried(llm))
    parent = llm.submit(QUESTION, params, tools=TOOLS, tool_choice="required")
    wanted = parent.result().message
    assert wanted["tool_calls"] and parent.fork(at=3, params=params)[0].result().message == wanted


def test_only_a_chat_has_a_message(llm):
    (chat,), (text,) = llm.chat(QUESTION, greedy()), llm.generate("Hi", greedy())
    assert (chat.message, text.message) == ({"role": "assistant", "content": chat.text}, None)


@pytest.mark.redundant
@pytest.mark.real_model
def test_a_published_model_fills_a_forced_call_from_the_question():
    with mirjax.LLM("HuggingFaceTB/SmolLM2-360M-Instruct", num_pages=64, progress=False) as llm, llm.serve() as server:
        llm.tokenizer.chat_template = published_template("qwen2_5")
        client = openai.OpenAI(base_url=server.url, api_key="none")
        messages = [{"role": "user", "content": "What is the weather in Oslo for the next 2 days?"}]
        request = {"model": server.model, "messages": messages, "tools": [WEATHER], "temperature": 0, "max_tokens": 64}
        reply = client.chat.completions.create(**request, tool_choice="required", parallel_tool_calls=False).choices[0]
        assert calls_of(reply.message) == [call("weather", city="Oslo", days=2)]
