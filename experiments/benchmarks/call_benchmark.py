"""Whole calls from an empty KV cache: each of mirjax's modes against the peers whose weights have as many bits.

    pip install -e '.[peers]' && make openvino-venv
    python experiments/benchmarks/call_benchmark.py
    python experiments/benchmarks/call_benchmark.py --modes w8a8,int8 --peers llama.cpp:Q8_0,llama.cpp:Q8_0+flash

A rate counts the generated tokens over the whole call, prefill included. Every setting that is listed for a peer gets
a row of its own. The limit is the least time in which this machine could do that mode's work: see `machine_limit.py`.
"""

import contextlib

import jax
import numpy as np
import transformers
from absl import app, flags
from machine_limit import Costs, Peaks, costs_of, least_seconds, measure_peaks
from peers import settings
from peers.contest import Engine, Mirjax, Tokens, print_heading, print_rows, rows_against, time_engines
from peers.modes import MODES, PeerSetting, bits_of, define_parsed, fields_of
from timing import summary, usable_cores, wait_until_idle
from workloads import token_prompts

BEST_PEERS = "openvino:float32+1024,openvino:int8+1024,llama.cpp:Q8_0+flash,llama.cpp:Q4_0+flash"
OURS = define_parsed("modes", "float32,w8a8,w8a8+kv_int8,w4a8", fields_of, f"Any of {', '.join(MODES)}, or as a+b.")
PEERS = define_parsed("peers", BEST_PEERS, PeerSetting.parse, "Each is ENGINE:WEIGHTS, with any +OPTION.")
BATCH_SIZES = settings.define_numbers("batch_sizes", "1,8,32", "The prompts in a call.")
PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 128, "The length of each prompt.", 1)
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "The length of each output.", 1)
_WARM_UP_SIZE = 8


def start_mirjax(mode: str, most_requests: int) -> Mirjax:
    ours = Mirjax(settings.load_mirjax(max_num_seqs=most_requests, **fields_of(mode)), f"mirjax {mode}")
    ours.llm.warmup()
    return ours


def measure_limit(ours: Mirjax, mode: str) -> tuple[Costs, Peaks]:
    config, part = ours.llm.config, ours.llm._core.runner.parts[0]
    cache_bytes = sum(pages.nbytes for pages in jax.tree.leaves(part.allocate().pages))
    costs = costs_of(
        transformers.AutoConfig.from_pretrained(settings.MODEL.value),
        part.weights.model.weight_bytes,
        cache_bytes / (config.num_pages * config.page_size),
        integer="activation_dtype" in fields_of(mode),
    )
    wait_until_idle()
    peaks = measure_peaks(int(costs.weight_bytes))
    print(f"{ours.name} reads {costs.weight_bytes / 1e6:.0f} MB of weights. This machine does {peaks}.")
    return costs, peaks


def warm_up(engine: Engine, prompts: list[Tokens]) -> None:
    """A full prefill step and a full decode step, as OpenVINO builds kernels for each shape when it first meets it."""
    engine.generate(few := prompts[:_WARM_UP_SIZE], [2] * len(few))
    engine.generate([prompt[:1] for prompt in prompts], [2] * len(prompts))


def time_calls(limits: dict[Mirjax, tuple[Costs, Peaks]], peer_settings: list[PeerSetting], size: int) -> None:
    """`limits` has each of mirjax's modes. They all take turns with the peers, so each peer is timed only once."""
    prompts = token_prompts(next(iter(limits)).llm.tokenizer, [PROMPT_TOKENS.value] * size)
    lengths, tokens = [NEW_TOKENS.value] * size, NEW_TOKENS.value * size
    with contextlib.ExitStack() as stack:
        peers: list[Engine] = []
        for setting in peer_settings:
            length = PROMPT_TOKENS.value + NEW_TOKENS.value
            peer = setting.start(settings.MODEL.value, settings.converted_folder(), size, length)
            peers.append(stack.enter_context(contextlib.closing(peer)))
        for engine in (*limits, *peers):
            warm_up(engine, prompts)
        runs = time_engines([*limits, *peers], prompts, lengths, cold=True, **settings.rounds())
    for ours, (costs, peaks) in limits.items():
        print_rows(f"batch {size}", rows_against(ours, peers, runs, tokens))
        least = least_seconds(costs, peaks, size, PROMPT_TOKENS.value, NEW_TOKENS.value)
        reached = f"{ours.name} reaches {summary(100 * least / np.array(runs[ours].seconds), 0)}% of it"
        print(f"{'':14}{'the limit of this machine':44}{tokens / least:28.1f}    {reached}", flush=True)


def main(_: list[str]) -> None:
    if settings.DTYPE.value != "float32" and 32 in map(bits_of, OURS.value):
        raise app.UsageError(f"--dtype={settings.DTYPE.value} needs quantised weights; take float32 out of --modes")
    sizes, peer_settings = list(map(int, BATCH_SIZES.value)), list(map(PeerSetting.parse, PEERS.value))
    work = f"{PROMPT_TOKENS.value} prompt and {NEW_TOKENS.value} new tokens"
    print(f"{settings.MODEL.value} in {settings.DTYPE.value}, calls of {work}, measured on {usable_cores()} threads.")
    print("Each figure is the median over the rounds, with the least and the most.")
    for bits in dict.fromkeys(map(bits_of, OURS.value)):
        print()
        engines = {mode: start_mirjax(mode, max(sizes, default=1)) for mode in OURS.value if bits_of(mode) == bits}
        limits = {ours: measure_limit(ours, mode) for mode, ours in engines.items()}
        print_heading()
        for size in sizes:
            time_calls(limits, [setting for setting in peer_settings if setting.bits == bits], size)
        for ours in engines.values():
            ours.llm.close()


if __name__ == "__main__":
    app.run(main)
