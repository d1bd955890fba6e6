"""Requests of a trace's lengths that all arrive at once, served by mirjax, llama.cpp, transformers and OpenVINO.

    pip install -e '.[peers]'
    python experiments/benchmarks/serving_benchmark.py --trace AzureLLMInferenceTrace_conv.csv

Every second prompt starts with the same text, within its own length. Each run starts with empty caches, and its rate
counts the generated tokens. Every setting that is listed for a peer gets a row of its own.
"""

import re
from typing import Any

from absl import app, flags
from peers import settings
from peers.contest import Engine, Mirjax, Tokens, compare, print_heading, print_rows
from peers.llama_cpp_peer import LlamaCppModel, LlamaCppPeer
from peers.openvino_peer import OpenVinoPeer
from peers.transformers_peer import ContinuousBatches, StaticBatches, load_transformers
from workloads import token_prompts

from mirjax.simulation import read_trace

TRACE = flags.DEFINE_string("trace", None, "The Azure conversation trace, or another.", required=True)
REQUESTS = flags.DEFINE_integer("requests", 128, "So many from its start.", 1)
DIVISOR = flags.DEFINE_integer("divisor", 8, "Divides their lengths.", 1)
PREFIX_TOKENS = flags.DEFINE_integer("prefix_tokens", 64, "The length of the shared text.", 0)
LLAMA_CPP = flags.DEFINE_list("llama_cpp", "16+flash", "Slots, each with any of +flash and +unified.")
STATIC = settings.define_numbers("static", "16", "Sizes of transformers' sorted batches.")
CONTINUOUS = settings.define_numbers("continuous", "128", "Tokens a step for transformers' continuous batching.")
OPENVINO = settings.define_numbers("openvino", "", "Tokens a step for OpenVINO GenAI, which runs with no prefix cache.")
flags.register_validator(
    LLAMA_CPP,
    lambda values: all(re.fullmatch(r"[1-9]\d*(\+flash|\+unified)*", value) for value in values),
    "it takes settings such as 16,32+flash+unified",
)


def workload(tokenizer: Any) -> tuple[list[Tokens], list[int]]:
    """The prompts, and the lengths of their outputs."""
    requests = read_trace(TRACE.value)[: REQUESTS.value]
    sizes = [max(request.prompt_tokens // DIVISOR.value, 1) for request in requests]
    prefix, *prompts = token_prompts(tokenizer, [PREFIX_TOKENS.value, *sizes])
    for prompt in prompts[::2]:
        shared = min(len(prefix), len(prompt) - 1)
        prompt[:shared] = prefix[:shared]
    return prompts, [max(request.output_tokens // DIVISOR.value, 1) for request in requests]


def make_peers(length: int) -> list[Engine]:
    model, peers = (settings.MODEL.value, settings.DTYPE.value), list[Engine]()
    if LLAMA_CPP.value:
        llama = LlamaCppModel(*model, settings.converted_folder())
        for slots, *options in (setting.split("+") for setting in LLAMA_CPP.value):
            peers.append(LlamaCppPeer(llama, int(slots), length, **dict.fromkeys(options, True)))
    if STATIC.value or CONTINUOUS.value:
        source = load_transformers(*model)
        peers += [StaticBatches(source, int(size)) for size in STATIC.value]
        peers += [ContinuousBatches(source, int(tokens)) for tokens in CONTINUOUS.value]
    for tokens in OPENVINO.value:
        peers.append(OpenVinoPeer(*model, settings.converted_folder(), REQUESTS.value, length, step_tokens=int(tokens)))
    return peers


def main(_: list[str]) -> None:
    if OPENVINO.value and settings.DTYPE.value != "float32":
        raise app.UsageError(f"OpenVINO is compared only in float32, not {settings.DTYPE.value}; leave out --openvino")
    ours = Mirjax(llm := settings.load_mirjax())
    prompts, lengths = workload(llm.tokenizer)
    peers = make_peers(max(map(len, prompts)) + max(lengths))
    llm.warmup()
    for engine in (ours, *peers):
        engine.generate(prompts[:2], [2] * len(prompts[:2]))

    settings.print_setting(llm)
    print_heading()
    before = llm.stats().cached_tokens
    rows = compare(ours, peers, prompts, lengths, tokens=sum(lengths), cold=True, **settings.rounds())
    print_rows(f"{len(prompts)} requests", rows)
    cached = (llm.stats().cached_tokens - before) // len(rows[0].rates)
    print(f"The prompts have {sum(map(len, prompts))} tokens, of which mirjax's cache supplied {cached}.")


if __name__ == "__main__":
    app.run(main)
