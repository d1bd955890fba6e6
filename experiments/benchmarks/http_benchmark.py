"""Throughput over HTTP with streaming clients, against `generate` on the same engine in the same run.

    pip install -e '.[serve,clients]'
    python experiments/benchmarks/http_benchmark.py
    python experiments/benchmarks/http_benchmark.py --client=openai

Both sides get the same texts, start from an empty KV cache, and take turns. A rate counts the generated tokens over the
whole call, with tokenizing and prefill. The clients are in another process on the same machine, so they share its
cores with the engine. The `aiohttp` client parses each event's JSON, and `openai` also builds its typed objects.
"""

import asyncio
import concurrent.futures
import json
import multiprocessing
import statistics
from typing import Any

from absl import app, flags

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
CONFIG = flags.DEFINE_string("config", "{}", "Fields of mirjax's config, as JSON.")
CLIENTS = flags.DEFINE_integer("clients", 64, "The streams at once. Each has one prompt.", 1)
CLIENT = flags.DEFINE_enum("client", "aiohttp", ["aiohttp", "openai"], "The library that reads the streams.")
PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 128, "About the length of each prompt.", 1)
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "The length of each output.", 1)
REPEATS = flags.DEFINE_integer("repeats", 5, "The timed rounds. Each side runs once in a round.", 1)
Output = tuple[str, int]


async def _with_aiohttp(url: str, bodies: list[dict[str, Any]]) -> list[Output]:
    import aiohttp

    async def stream(body: dict[str, Any]) -> Output:
        async with session.post(f"{url}/completions", json=body, raise_for_status=True) as response:
            events = [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]
        return "".join(event["choices"][0]["text"] for event in events[:-1]), events[-1]["usage"]["completion_tokens"]

    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout(total=None)}
    async with aiohttp.ClientSession(**unlimited) as session:
        return await asyncio.gather(*map(stream, bodies))


async def _with_openai(url: str, bodies: list[dict[str, Any]]) -> list[Output]:
    import openai

    async def stream(body: dict[str, Any]) -> Output:
        response = await client.completions.create(model=body["model"], prompt="", stream=True, extra_body=body)
        events = [event async for event in response]
        return "".join(event.choices[0].text for event in events[:-1]), events[-1].usage.completion_tokens

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=None) as client:
        return await asyncio.gather(*map(stream, bodies))


def stream_all(library: str, url: str, bodies: list[dict[str, Any]]) -> list[Output]:
    """Runs in the clients' process. Gives each stream's text, and its number of tokens."""
    return asyncio.run((_with_openai if library == "openai" else _with_aiohttp)(url, bodies))


def main(_: list[str]) -> None:
    # Imported here, so that the clients' process does not load JAX.
    from timing import summary, take_turns, usable_cores, wait_until_idle
    from workloads import token_prompts

    import mirjax

    fields = {"max_num_seqs": CLIENTS.value, "progress": False} | json.loads(CONFIG.value)
    sampling = {"max_tokens": NEW_TOKENS.value, "temperature": 0, "ignore_eos": True}
    clients = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mirjax.LLM(MODEL.value, **fields) as llm, llm.serve() as server, clients:
        llm.warmup()
        texts = list(map(llm.tokenizer.decode, token_prompts(llm.tokenizer, [PROMPT_TOKENS.value] * CLIENTS.value)))
        streaming = {"model": server.model, "stream": True, "stream_options": {"include_usage": True}}
        bodies = [{"prompt": text, **sampling, **streaming} for text in texts]
        outputs: dict[str, list[Output]] = {}

        def in_process() -> None:
            completions = llm.generate(texts, mirjax.SamplingParams(**sampling))
            outputs["generate"] = [(completion.text, len(completion.token_ids)) for completion in completions]

        def over_http() -> None:
            outputs["HTTP"] = clients.submit(stream_all, CLIENT.value, server.url, bodies).result()

        def start_cold(name: str) -> None:
            llm.clear_cache()
            wait_until_idle()

        seconds = take_turns({"generate": in_process, "HTTP": over_http}, 1 + REPEATS.value, start_cold)

    tokens = CLIENTS.value * NEW_TOKENS.value
    if any(sum(count for _, count in side) != tokens for side in outputs.values()):
        raise RuntimeError("the two sides did not generate the same number of tokens, so their rates do not compare")
    print(f"{MODEL.value} on {usable_cores()} cores, {CLIENTS.value} streams read by {CLIENT.value}.")
    print("Each figure is the median over the rounds, with the least and the most.")
    for name, times in seconds.items():
        print(f"{name:10}{summary([tokens / time for time in times[1:]], 0)} tokens/s")
    shares = [100 * ours / served for ours, served in zip(seconds["generate"][1:], seconds["HTTP"][1:], strict=True)]
    same = statistics.mean(one == other for one, other in zip(outputs["generate"], outputs["HTTP"], strict=True))
    print(f"HTTP reaches {summary(shares, 1)}% of generate's throughput. {same:.0%} of the texts are the same.")


if __name__ == "__main__":
    app.run(main)
