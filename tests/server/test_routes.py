"""The real openai client gets from every route what the Python API gives."""

import base64
import json
import math

import numpy as np
import openai
import pydantic
import pytest

from mirjax import SamplingParams
from support.adapters import make_adapter
from support.chats import QUESTION, ROOMY
from support.checkpoints import make_vision_checkpoint
from support.engines import engine, eventually, greedy
from support.harness import evaluate, write_task
from support.images import asking, file_of, picture
from support.serving import ask, begin, metrics

# The client marks `/v1/completions` as deprecated.
pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
SAMPLED = {"max_tokens": 12, "n": 3, "seed": 5, "temperature": 0.9, "top_p": 0.95}
GREEDY = {"model": "tiny", "max_tokens": 8, "temperature": 0}
IDS = {"return_token_ids": True}
ENDLESS = {"ignore_eos": True}


def close_to(values):
    return pytest.approx(values, abs=1e-4)


def by_choice(chunks):
    choices = {}
    for chunk in chunks:
        for choice in chunk.choices:
            choices.setdefault(choice.index, []).append(choice)
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize("prompt", ["Hi é", ["Hi é", "Bye"], [5, 6, 7], [[5, 6, 7], [8]]])
def test_completions_whole_and_streamed_are_those_of_generate(llm, lenient_client, prompt):
    wanted = llm.generate(prompt, SamplingParams(**SAMPLED, top_k=40, min_p=0.001))
    request = {"model": "tiny", "prompt": prompt, "extra_body": IDS | {"top_k": 40, "min_p": 0.001}, **SAMPLED}
    whole = lenient_client.completions.create(**request)
    assert [(c.index, c.text, c.token_ids, c.prompt_token_ids, c.finish_reason) for c in whole.choices] == [
        (index, c.text, c.token_ids, c.prompt_token_ids, c.finish_reason) for index, c in enumerate(wanted)
    ]
    counts = sum(len(c.prompt_token_ids) for c in wanted[::3]), sum(len(c.token_ids) for c in wanted)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        *counts,
        sum(counts),
    )

    chunks = list(lenient_client.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for parts, completion in zip(by_choice(chunks), wanted, strict=True):
        assert "".join(part.text for part in parts) == completion.text
        assert [token for part in parts for token in part.token_ids] == completion.token_ids
        assert [part.finish_reason for part in parts] == [*[None] * len(parts[1:]), completion.finish_reason]


def test_chat_whole_and_streamed_is_that_of_chat(llm, client):
    wanted = llm.chat(QUESTION, SamplingParams(**SAMPLED, top_logprobs=2), chat_template_kwargs={"note": "!"})
    extra = IDS | {"chat_template_kwargs": {"note": "!"}}
    request = {"model": "tiny", "messages": QUESTION, "logprobs": True, "top_logprobs": 2, "extra_body": extra}
    whole = client.chat.completions.create(**request, **SAMPLED)
    streamed = by_choice(client.chat.completions.create(**request, **SAMPLED, stream=True))
    for choice, parts, completion in zip(whole.choices, streamed, wanted, strict=True):
        assert choice.message.content == "".join(part.delta.content or "" for part in parts) == completion.text
        assert choice.finish_reason == parts[-1].finish_reason == completion.finish_reason
        assert (choice.token_ids, choice.prompt_token_ids) == (completion.token_ids, completion.prompt_token_ids)
        assert parts[0].delta.role == "assistant"
        for entries in (choice.logprobs.content, [e for part in parts if part.logprobs for e in part.logprobs.content]):
            assert [entry.logprob for entry in entries] == close_to(completion.logprobs)
            tops = [top.logprob for entry in entries for top in entry.top_logprobs]
            assert tops == close_to([value for top in completion.top_logprobs for value in top.values()])
            spelt = b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace")
            assert spelt == llm.tokenizer.decode(completion.token_ids)


def test_the_defaults_are_the_protocols(llm, client):
    text = client.completions.create(model="tiny", prompt="Hi", seed=1, extra_body=ENDLESS).choices[0].text
    assert text == llm.generate("Hi", SamplingParams(max_tokens=16, seed=1, ignore_eos=True))[0].text
    chat = client.chat.completions.create(model="tiny", messages=QUESTION, extra_body=ENDLESS | {"max_length": 300})
    assert chat.usage.total_tokens == 300
    nucleus = client.completions.create(model="tiny", prompt="Hi", max_tokens=8, top_p=0, extra_body=ENDLESS)
    assert nucleus.choices[0].text == llm.generate("Hi", greedy())[0].text


def test_stops_biases_and_penalties_act_as_in_generate(llm, lenient_client):
    bias = {llm.tokenizer.convert_tokens_to_ids(letter): 30 for letter in "abc"}
    fields = {"max_tokens": 30, "seed": 3, "logit_bias": bias, "frequency_penalty": 1.5}
    fields["stop"] = ["never", llm.generate("Hi", SamplingParams(**fields))[0].text[6:11]]
    (wanted,) = llm.generate("Hi", SamplingParams(**fields))
    assert (wanted.finish_reason, bool(wanted.text)) == ("stop", True)
    request = {"model": "tiny", "prompt": "Hi", **fields}
    assert lenient_client.completions.create(**request).choices[0].text == wanted.text
    assert "".join(c.choices[0].text for c in lenient_client.completions.create(**request, stream=True)) == wanted.text


@pytest.mark.parametrize("stream", [False, True])
def test_echo_gives_the_prompts_text_and_logprobs(llm, lenient_client, stream):
    def echoed(**fields):
        fields = GREEDY | {"prompt": "Hé y", "echo": True, "logprobs": 2, "extra_body": ENDLESS} | fields
        response = lenient_client.completions.create(**fields, stream=stream)
        (choice,) = [chunk.choices[0] for chunk in response] if stream else response.choices
        return choice

    (wanted,) = llm.generate("Hé y", greedy(prompt_logprobs=True, top_logprobs=2))
    choice = echoed()
    assert choice.text == "Hé y" + wanted.text
    assert choice.logprobs.tokens[:6] == ["<s>", "H", r"bytes:\xc3", r"bytes:\xa9", " ", "y"]
    assert choice.logprobs.text_offset[:7] == [0, 0, 1, 1, 2, 3, 4]
    assert choice.logprobs.token_logprobs == close_to(wanted.prompt_logprobs + wanted.logprobs)
    assert choice.logprobs.top_logprobs[0] is None
    rows = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, choice.logprobs.top_logprobs, strict=True)
    for (name, logprob, top), likeliest in zip(
        list(rows)[1:], wanted.prompt_top_logprobs[1:] + wanted.top_logprobs, strict=True
    ):
        assert top[name] == logprob
        assert list(top.values())[:2] == close_to(list(likeliest.values()))

    alone = echoed(max_tokens=0, prompt=wanted.prompt_token_ids)
    assert (alone.text, alone.logprobs.token_logprobs) == ("<s>Hé y", close_to(wanted.prompt_logprobs))


def test_a_streamed_echo_comes_once_and_first(llm, lenient_client):
    chunks = lenient_client.completions.create(**GREEDY, prompt="Hi", echo=True, stream=True, extra_body=ENDLESS)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hi" + llm.generate("Hi", greedy())[0].text


def test_usage_counts_cached_tokens(llm, client):
    llm.clear_cache()
    request = GREEDY | {"messages": [{"role": "user", "content": "cache me " * 6}]}
    first, second = (client.chat.completions.create(**request).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens_details.cached_tokens == llm.chat(request["messages"], greedy())[0].cached_tokens > 0


def test_response_format_is_enforced(llm, client):
    class Verdict(pydantic.BaseModel):
        model_config = pydantic.ConfigDict(extra="forbid")
        wet: bool

    parsed = client.chat.completions.parse(model="tiny", messages=QUESTION, response_format=Verdict, temperature=0)
    (wanted,) = llm.chat(QUESTION, SamplingParams(json_schema=Verdict, temperature=0))
    assert parsed.choices[0].message.parsed == Verdict.model_validate_json(wanted.text)
    closing = {llm.tokenizer.convert_tokens_to_ids("}"): 100}
    anything = client.chat.completions.create(
        model="tiny", messages=QUESTION, response_format={"type": "json_object"}, logit_bias=closing
    )
    assert json.loads(anything.choices[0].message.content) == {}
    chosen = client.completions.create(model="tiny", prompt="Hi", extra_body={"choices": ["yes", "no"]})
    assert chosen.choices[0].text in ("yes", "no")


@pytest.mark.parametrize("encoding", [openai.omit, "float"])
def test_embeddings_are_those_of_embed(llm, lenient_client, encoding):
    texts, options = ["a", "bc é", "d", "efg", "hi", "jk"], {"pooling": "mean", "normalize": True}
    found = lenient_client.embeddings.create(model="tiny", input=texts, encoding_format=encoding, extra_body=options)
    wanted = llm.embed(texts, details=True, **options)
    np.testing.assert_allclose([item.embedding for item in found.data], [item.vector for item in wanted], atol=1e-5)
    assert [item.index for item in found.data] == list(range(6))
    assert found.usage.prompt_tokens == sum(item.tokens for item in wanted)
    (by_ids,) = lenient_client.embeddings.create(model="tiny", input=[3, 4], encoding_format=encoding).data
    np.testing.assert_allclose(by_ids.embedding, llm.embed([3, 4])[0], atol=1e-5)


def test_tokenize_gives_the_ids_that_a_request_would_have(llm, server, client):
    def post(path, **body):
        return client.post(server.url.removesuffix("/v1") + path, body=body, cast_to=object)

    ids = llm.generate("Hé", greedy(1))[0].prompt_token_ids
    assert post("/tokenize", prompt="Hé") == {"tokens": ids, "count": 4, "max_model_len": 4096}
    assert post("/tokenize", prompt="Hé", add_special_tokens=False)["tokens"] == ids[1:]
    assert post("/tokenize", prompt="a" * 9000)["count"] == 9001
    assert post("/tokenize", messages=QUESTION)["tokens"] == llm.chat(QUESTION, greedy(1))[0].prompt_token_ids
    assert post("/detokenize", tokens=ids) == {"prompt": "<s>Hé"}


def test_health_and_metrics_follow_the_engine_and_hold_no_clients_text(llm, server, client):
    root = server.url.removesuffix("/v1")
    assert client.get(f"{root}/health", cast_to=object) == {"status": "ok"}
    assert "mirjax_running" in client.get(f"{root}/metrics", cast_to=str)
    before = metrics(server)
    client.completions.create(**GREEDY, prompt="Hi", extra_body=ENDLESS)
    assert (
        ask(server, "/v1/models/evil%22%0A")[0] == ask(server, "/v1/completions", {"model": "evil", "prompt": "a"})[0]
    )
    after = metrics(server)
    grown = {key: value - before.get(key, 0) for key, value in after.items()}
    assert grown["mirjax_generated_tokens_total",] == 8
    assert grown["mirjax_time_to_first_token_seconds_count",] == 1
    for labels in (("/v1/completions", "200"), ("/v1/completions", "404"), ("other", "404")):
        assert grown["mirjax_http_requests_total", *labels] == 1
    assert after["mirjax_pages_free",] == llm.stats().pages_free
    assert "evil" not in str(after)


def test_an_adapter_is_a_model_name(chat_checkpoint, tmp_path):
    """No step runs, so nothing is compiled."""
    make_adapter(tmp_path, chat_checkpoint, r=4, target_modules=["q_proj"])
    with engine(chat_checkpoint, **ROOMY) as llm:
        server = llm.serve(name="base")
        llm.add_lora("poet", tmp_path)
        client = openai.OpenAI(base_url=server.url, api_key="none", _strict_response_validation=True)
        assert [model.id for model in client.models.list()] == ["base", "poet"]
        assert client.models.retrieve("poet").parent == "base"
        with llm._core.paused("test"):
            with begin(server, "/v1/completions", {"model": "poet", "prompt": "Hi"}):
                eventually(lambda: llm.state.requests)
                (queued,) = llm.state.requests.values()
                assert queued.request.lora.digest.hex() == llm.loras["poet"]
            eventually(lambda: not llm.state.requests)


@pytest.mark.redundant
def test_an_adapters_name_gives_its_answers(chat_checkpoint, tmp_path):
    make_adapter(tmp_path, chat_checkpoint, r=4, target_modules=["q_proj", "v_proj"])
    with engine(chat_checkpoint, **ROOMY) as llm:
        server = llm.serve()
        client = openai.OpenAI(base_url=server.url, api_key="none", _strict_response_validation=True)
        llm.add_lora("team/poet", tmp_path)
        assert [model.id for model in client.models.list()] == [server.model, "team/poet"]
        assert client.models.retrieve("team/poet").parent == server.model == str(chat_checkpoint)

        request = GREEDY | {"prompt": "Hi", "extra_body": ENDLESS}
        adapted, base = (client.completions.create(**request | {"model": name}) for name in ("team/poet", server.model))
        assert adapted.model == "team/poet"
        assert adapted.choices[0].text == llm.generate("Hi", greedy(lora="team/poet"))[0].text != base.choices[0].text
        llm.remove_lora("team/poet")
        with pytest.raises(openai.NotFoundError, match="there is no model 'team/poet'"):
            client.completions.create(**request | {"model": "team/poet"})
    with pytest.raises(openai.APIConnectionError):  # Closing the engine closed its server.
        client.with_options(max_retries=0).models.list()


@pytest.mark.redundant
def test_an_image_comes_inline_and_never_from_a_path_or_a_url(tmp_path):
    def asked(url, **more):
        parts = [{"type": "image_url", "image_url": {"url": url, **more}}, {"type": "text", "text": "What?"}]
        response = client.chat.completions.create(**GREEDY, messages=[{"role": "user", "content": parts}])
        return response.choices[0].message.content

    file, other = file_of(picture()), tmp_path / "other.png"
    other.write_bytes(file_of(picture(seed=1)))
    with engine(make_vision_checkpoint(tmp_path / "model", "smolvlm")) as llm, llm.serve(name="tiny") as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        inline = f"data:image/png;base64,{base64.b64encode(file).decode()}"
        (wanted,) = llm.chat(asking("What?", file), greedy(ignore_eos=False))
        assert asked(inline) == asked(inline, path=str(other)) == wanted.text
        for url in (str(other), other.as_uri(), f"{server.url}/models", f" {inline}"):
            with pytest.raises(openai.BadRequestError, match="fetches no URL and reads no file"):
                asked(url)
        with pytest.raises(openai.BadRequestError, match="damaged"):
            asked(inline[:222])


def test_the_harnesss_local_completions_gives_the_scores_of_the_model_in_process(
    chat_checkpoint, llm, server, tmp_path
):
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from mirjax.evaluation import MirjaxLM

    rows = [{"q": f"{index} owl é", "options": ["red", "a stone", "río"], "gold": index % 3} for index in range(6)]
    choose = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}
    write_task(tmp_path, "choose", rows, doc_to_text="Q: {{q}}\nA:", **choose)
    write_task(tmp_path, "read", rows, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="q")
    generation = {"until": ["\n\n"], "max_gen_toks": 6}
    write_task(tmp_path, "write", rows, doc_to_text="Q: {{q}}", doc_to_target="q", generation_kwargs=generation)

    remote = LocalCompletionsAPI(
        base_url=f"{server.url}/completions",
        model="tiny",
        tokenizer=str(chat_checkpoint),
        tokenizer_backend="huggingface",
        add_bos_token=True,
        batch_size=4,
    )
    tasks = ("choose", "read", "write")
    found, wanted = (evaluate(model, tmp_path, tasks) for model in (remote, MirjaxLM(llm, add_bos_token=True)))
    for task in tasks:
        assert found[task][0] == pytest.approx(wanted[task][0], rel=1e-4)
        for one, other in zip(found[task][1], wanted[task][1], strict=True):
            if isinstance(other, str):  # A completion's text leaves out bytes at its end that make no character.
                assert one == other.rstrip("\N{REPLACEMENT CHARACTER}")
            else:
                assert one == pytest.approx(other, abs=1e-3)
    assert math.isfinite(found["read"][0]["bits_per_byte"])
