"""Runs mirjax, transformers and llama.cpp in one process, on the same prompts, cores and float32 weights.

    pip install -e '.[peers]'    # builds llama.cpp for this machine, which takes minutes
    python experiments/peer_benchmark.py

The engines take turns within each repeat, so a noisy machine slows all alike. Decoding is greedy, and the
table says on what share of the tokens each peer agrees with mirjax.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from absl import app, flags
from peers.llama_cpp_peer import LlamaCppPeer
from peers.run import Run
from peers.transformers_peer import TransformersPeer

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama checkpoint with plain RoPE.")
BATCH_SIZES = flags.DEFINE_list("batch_sizes", "1,8,32", "Requests that arrive together.")
PROMPT_TOKENS = flags.DEFINE_integer("prompt_tokens", 128, "The length of each prompt.")
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 64, "The length of each output.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Runs to take the median of.")


def run_mirjax(llm: mirjax.LLM, prompts: np.ndarray, new_tokens: int) -> Run:
    """Times take in the scheduler, sampling and the detokenizer. A step with any prefill counts as prefill."""
    llm.clear_cache()
    params = mirjax.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    handles = [llm.submit(prompt, params) for prompt in prompts]
    prefill_s = decode_s = decoded = 0.0
    while llm.state.requests:
        started = time.perf_counter()
        spans = llm.step().spans
        if all(span.state.decoding for span in spans):
            decode_s, decoded = decode_s + time.perf_counter() - started, decoded + sum(s.samples for s in spans)
        else:
            prefill_s += time.perf_counter() - started
    return Run(prompts.size / prefill_s, decoded / decode_s, np.array([h.result().token_ids for h in handles]))


def main(_: list[str]) -> None:
    # XLA uses every core that the process may, so the peers get as many. `taskset` limits all three.
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count()
    sizes, new_tokens = [int(size) for size in BATCH_SIZES.value], NEW_TOKENS.value
    llm = mirjax.LLM(MODEL.value, dtype="float32", progress=False)
    reference = TransformersPeer(MODEL.value, threads)
    with tempfile.TemporaryDirectory() as folder:
        llama = LlamaCppPeer(reference.model, Path(folder) / "model.gguf", threads)
    engines = {"mirjax": lambda *job: run_mirjax(llm, *job), "transformers": reference.run, "llama.cpp": llama.run}

    print(f"Measured in float32 on {threads} threads: tokens a second, and in brackets mirjax's ratio to that.")
    print(f"{'batch':>5}  {'engine':14}{'prefill':>16}{'decode':>16}{'same tokens':>14}")
    for size in sizes:
        prompts = np.random.default_rng(size).integers(llm.vocab_size, size=(size, PROMPT_TOKENS.value))
        run_mirjax(llm, prompts, new_tokens)  # Compiles.
        repeats = [{name: run(prompts, new_tokens) for name, run in engines.items()} for _ in range(REPEATS.value)]
        for name in engines:
            cells = []
            for rate in ("prefill_rate", "decode_rate"):
                ours, theirs = (statistics.median(getattr(r[each], rate) for r in repeats) for each in ("mirjax", name))
                cells.append(f"{theirs:.1f} ({ours / theirs:.2f})")
            same = (repeats[0][name].tokens == repeats[0]["mirjax"].tokens).mean()
            print(f"{size:5}  {name:14}{cells[0]:>16}{cells[1]:>16}{same:14.1%}", flush=True)


if __name__ == "__main__":
    app.run(main)
