"""Many clients at once, a fifth of which leave or send bad bodies, harm neither each other nor the server."""

import asyncio
import gc
import json
import logging
import random

import psutil
import pytest

from mirjax import Handle, SamplingParams
from support.engines import eventually
from support.marks import redundant
from support.serving import address, in_progress, metrics, raw_request

pytestmark = [pytest.mark.xdist_group("server"), pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BAD_BODIES = [
    b'{"prompt": ',
    b"[]",
    b'{"prompt": [999999]}',
    b'{"prompt": "a", "regex": "("}',
    b'{"prompt": "a", "n": 0}',
]
FAULTS = ("bad body", "half a body", "leaves at once", "leaves mid-stream")


def make_cases(llm, count):
    """Each case's text, whether it is a chat, and its sampling parameters; and its tokens alone, from a cold cache."""
    draw, cases = random.Random(0), []
    for index in range(count):
        text = draw.choice(["", "A shared beginning, over a page long. "]) + "".join(draw.choices("abcé ", k=9))
        fields = {"max_tokens": draw.randint(1, 16), "seed": index, "temperature": draw.choice([0, 1])}
        prompt = [{"role": "user", "content": text}] if index % 2 else text
        llm.clear_cache()
        cases.append((prompt, fields, llm.submit(prompt, SamplingParams(**fields)).result()))
    return cases


async def behave(client, case, stream):
    prompt, fields, cold = case
    request = {"model": "tiny", "stream": stream, "extra_body": {"return_token_ids": True}, **fields}
    if isinstance(prompt, str):
        response = await client.completions.create(prompt=prompt, **request)
    else:
        response = await client.chat.completions.create(messages=prompt, **request)
    parts = [chunk.choices[0] async for chunk in response] if stream else response.choices
    texts = (
        part.text if isinstance(prompt, str) else (part.delta if stream else part.message).content for part in parts
    )
    assert [token for part in parts for token in getattr(part, "token_ids", ())] == cold.token_ids
    assert ("".join(filter(None, texts)), parts[-1].finish_reason) == (cold.text, cold.finish_reason)


async def misbehave(server, fault, draw):
    endless = {"prompt": "Go on", "max_tokens": 4000, "ignore_eos": True, "stream": fault == "leaves mid-stream"}
    data = raw_request(TEXT, draw.choice(BAD_BODIES) if fault == "bad body" else json.dumps(endless).encode())
    reader, writer = await asyncio.open_connection(*address(server))
    writer.write(data[:-9] if fault == "half a body" else data)
    await writer.drain()
    if fault == "bad body":
        assert (await reader.readline()).startswith(b"HTTP/1.1 400")
    elif fault == "leaves mid-stream":
        await reader.readuntil(b"data: ")
    else:
        await asyncio.sleep(draw.random() / 50)
    writer.transport.abort()


async def crowd(server, cases, clients, requests):
    import openai

    numbers, draw = iter(range(requests)), random.Random(1)

    async def one_client():
        for number in numbers:
            if number % 5 == 4:
                await misbehave(server, FAULTS[number // 5 % len(FAULTS)], draw)
            else:
                await behave(client, draw.choice(cases), stream=draw.random() < 0.5)

    async with openai.AsyncOpenAI(base_url=server.url, api_key="none", max_retries=0) as client:
        await asyncio.gather(*(one_client() for _ in range(clients)))


def memory(llm, server):
    """The process's bytes and its Python objects, once the server is idle."""
    eventually(lambda: not in_progress(server) and not llm.state.requests and not llm.stats().pages_in_use)
    llm.clear_cache()
    gc.collect()
    objects = gc.get_objects()
    assert not [item for item in objects if type(item) is Handle and item._loop is llm._loop]
    return psutil.Process().memory_info().rss, len(objects)


@pytest.mark.parametrize(("clients", "requests"), [(32, 80), redundant(256, 2000)])
def test_every_good_request_gets_its_cold_answer_and_nothing_is_left(llm, server, caplog, clients, requests):
    caplog.set_level(logging.ERROR, "mirjax")  # pytest would keep a record of each refusal.
    cases = make_cases(llm, requests // 10)
    full = requests > 100
    if full:  # The first crowd brings threads, buffers and programs to their working size.
        asyncio.run(crowd(server, cases, clients, requests // 2))
        bytes_before, objects_before = memory(llm, server)

    asyncio.run(crowd(server, cases, clients, requests))
    bytes_after, objects_after = memory(llm, server)
    assert not [key for key in metrics(server) if key[0] == "mirjax_http_requests_total" and key[2].startswith("5")]
    assert not caplog.records
    if full:
        print(f"growth: {(bytes_after - bytes_before) / 2**20:.1f} MiB, {objects_after - objects_before} objects")
        assert bytes_after - bytes_before < 16 * 2**20
        assert objects_after - objects_before < requests // 2
