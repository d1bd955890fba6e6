"""A bad request gets the protocol's error, which names the cause, and never a 500."""

import json

import hypothesis
import openai
import pytest
from hypothesis import strategies as st

from mirjax.server.protocol import PYTHON_FIELDS, RENAMED_FIELDS
from mirjax.types.params import PARAM_FIELDS
from support.chats import QUESTION, TOOLS
from support.engines import greedy
from support.marks import redundant
from support.serving import ask, events_of

pytestmark = pytest.mark.xdist_group("server")
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {
    CHAT: {"messages": QUESTION, "max_tokens": 3},
    TEXT: {"prompt": "Hi", "max_tokens": 3},
    "/v1/embeddings": {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


def said(content):
    return {"messages": [{"role": "user", "content": content}]}


def called(arguments):
    return {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]}


IMAGE_URL = "messages[0].content[0].image_url.url"
WRONG = [
    (TEXT, {"prompt": None}, "prompt", "prompt is None"),
    (TEXT, {"prompt": []}, "prompt", "at least 1 item"),
    (TEXT, {"prompt": [[1], [2, "a"]]}, "prompt[1][1]", "valid integer"),
    (TEXT, {"prompt": ["fine", ""]}, None, "the prompt is empty"),
    (TEXT, {"prompt": [10**6]}, None, "outside the vocabulary"),
    (TEXT, {"prompt": "a" * 5000, "stream": True}, None, "a context of 4096"),
    (TEXT, {"prompt": ["a"] * 9, "n": 128}, "prompt", "1152 choices, but the limit is 1024"),
    (TEXT, {"temperature": 2.5}, "temperature", "less than or equal to 2"),
    (TEXT, {"temperature": "1"}, "temperature", "valid number"),
    (TEXT, {"max_tokens": 0}, "max_tokens", "or set echo"),
    (TEXT, {"stop": ["a"] * 65}, "stop", "at most 64 items"),
    (TEXT, {"logit_bias": {"a": 1}}, None, "logit_bias must be"),
    (TEXT, {"top_kk": 3}, "top_kk", "did you mean 'top_k'"),
    (TEXT, {"add_special_tokens": False}, "add_special_tokens", "use `prompt` with token ids"),
    (TEXT, {"prompt_embeds": "a"}, "prompt_embeds", "nothing like that option of vLLM's"),
    (TEXT, {"prompt_token_ids": [1]}, "prompt_token_ids", "use `prompt`"),
    (TEXT, {"prompt": ["a"] * 500, "stop_token_ids": [1] * 5000}, None, "for each of 500 prompts"),
    (TEXT, {"min_p": 7}, None, "min_p must be"),
    (TEXT, {"lora": "poet"}, "lora", "give it as model"),
    (TEXT, {"suffix": "a"}, "suffix", "not supported"),
    (TEXT, {"best_of": 4}, "best_of", "ask for n choices"),
    (TEXT, {"regex": "(", "stream": True}, None, "regex cannot be enforced"),
    *((TEXT, {name: True}, name, "use the Python API") for name in PYTHON_FIELDS),
    (CHAT, {"messages": [{"role": "king", "content": "a"}]}, "messages[0].role", "'user'"),
    (CHAT, said(None), "messages[0].content", "is missing"),
    (CHAT, said([{"type": "image", "path": "a.png"}]), "messages[0].content[0]", "'image_url'"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "data:,"}}]), None, "reads text alone"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "data:,"}}] * 129), "messages", "the limit is 128"),
    (CHAT, said([{"type": "image_url", "image_url": {"url": "a.png"}}]), IMAGE_URL, "reads no file"),
    (CHAT, {"messages": QUESTION * 4097}, "messages", "at most 4096 items"),
    (CHAT, called("{"), "messages[0].tool_calls[0].function.arguments", "a JSON object as text"),
    (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
    (CHAT, {"tool_choice": "required"}, None, "there are no tools"),
    (CHAT, {"functions": []}, "functions", "give tools"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "is missing"),
    (CHAT, {"response_format": {"type": "json_object"}, "regex": "a"}, "response_format", "each constrain"),
    (CHAT, {"json_schema": {"$ref": "file:///schema.json"}}, None, "json_schema cannot be enforced"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "no variable"),
    ("/v1/embeddings", {"input": ["a", "a" * 5000]}, None, "input 1: "),
    ("/v1/embeddings", {"dimensions": 7}, "dimensions", "have 48 dimensions"),
    ("/v1/embeddings", {"top_k": 1}, "top_k", "unknown field"),
    ("/tokenize", {"messages": QUESTION}, "prompt", "either prompt or messages"),
    ("/detokenize", {"tokens": [-1]}, "tokens", "outside the vocabulary"),
]


@pytest.mark.parametrize(("path", "fields", "param", "problem"), WRONG, ids=[problem for *_, problem in WRONG])
def test_a_wrong_field_gets_400_with_its_name_and_the_cause(server, path, fields, param, problem):
    status, body, _ = ask(server, path, VALID[path] | fields)
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert problem in body["error"]["message"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"a":' * 5000])
def test_a_body_that_is_no_json_object_gets_400(server, body):
    status, answer, _ = ask(server, TEXT, body)
    assert (status, answer["error"]["message"][:30]) == (400, "the body must be a JSON object")


def test_the_client_raises_the_error_of_each_status(server, client):
    def error_of(kind, **fields):
        with pytest.raises(kind) as caught:
            client.chat.completions.create(**{"model": "tiny", **VALID[CHAT], **fields})
        return caught.value

    assert error_of(openai.NotFoundError, model="tinny").code == "model_not_found"
    assert error_of(openai.BadRequestError, **said("a" * 5000)).code == "context_length_exceeded"
    assert error_of(openai.APIStatusError, extra_body={"timeout_s": 0}).status_code == 408
    assert error_of(openai.BadRequestError, n=0).request_id.startswith("req_")
    status, body, headers = ask(server, TEXT)
    assert (status, headers["allow"], set(body["error"])) == (405, "POST", {"message", "type", "param", "code"})


def test_an_error_in_a_stream_is_its_last_event(client):
    with pytest.raises(openai.APIError, match="timeout_s"):
        list(client.chat.completions.create(model="tiny", **VALID[CHAT], stream=True, extra_body={"timeout_s": 0}))


def test_every_sampling_parameter_is_a_field_unless_it_is_refused(server):
    document = ask(server, "/openapi.json")[1]
    for path in (CHAT, TEXT):
        assert set(schema_of(document, path)["properties"]) >= set(PARAM_FIELDS) - {*PYTHON_FIELDS, *RENAMED_FIELDS}


def schema_of(document, path):
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


EXTREMES = [0, -1, 2**31, 2**63, -(2**63) - 1, 10**400, 1e308, -1e308, 5e-324, "", "\0", "💥\r\n", [], {}, [[]], True]
JUNK = st.recursive(
    st.sampled_from(EXTREMES) | st.integers(-2, 400) | st.text(max_size=5) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["1", "type", "é"]), inner, max_size=2),
    max_leaves=4,
)
# A large value would only make the request long.
LENGTHS = {"max_tokens", "max_completion_tokens"}


@pytest.mark.parametrize("examples", [15, redundant(1000)])
@pytest.mark.parametrize("path", VALID)
def test_no_body_drawn_from_the_published_schema_gets_a_500(llm, server, speaking, path, examples):
    from hypothesis_jsonschema import from_schema

    speaking("qwen3")
    document, statuses = ask(server, "/openapi.json")[1], set()
    fields = schema_of(document, path)["properties"]
    names = sorted(set(fields) - LENGTHS - ({"steering"} if examples < 100 else set()))  # It has programs of its own.
    values = {
        name: st.deferred(lambda name=name: from_schema(fields[name] | {"components": document["components"]}))
        for name in names
    }
    base = VALID[path] | ({"tools": TOOLS[1:]} if path == CHAT and examples > 100 else {})
    before = llm.generate("Hi", greedy())[0].token_ids

    @hypothesis.seed(22)
    @hypothesis.settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(st.data())
    def check(data):
        chosen = data.draw(st.lists(st.sampled_from(names), max_size=3, unique=True))
        body = base | {name: data.draw(values[name] | JUNK, label=name) for name in chosen}
        status, answer, _ = ask(server, path, json.dumps(body).encode())
        statuses.add(status)
        assert status < 500, answer
        for value in events_of(answer) if isinstance(answer, str) else [answer]:
            json.dumps(value, allow_nan=False)
            assert value.get("error", {}).get("type") != "server_error"
            assert status == 200 or value["error"]["message"]

    check()
    assert statuses >= {200, 400}
    assert (llm.generate("Hi", greedy())[0].token_ids, llm.stats().failed_steps) == (before, 0)


@pytest.mark.redundant
def test_no_extreme_value_of_any_field_gets_a_500(llm, server):
    document = ask(server, "/openapi.json")[1]
    wrapped = [form for value in EXTREMES for form in (value, [value], {"1": value}, [[[1, 2], value]])]
    for path, base in VALID.items():
        for name in schema_of(document, path)["properties"]:
            for value in wrapped:
                status, answer, _ = ask(server, path, base | {name: value})
                assert status < 500, (path, name, value, answer)
    assert llm.stats().failed_steps == 0
