"""Small engines and prompts. Engines of equal shapes share their compiled steps, so tests keep to few shapes."""

import time

import numpy as np

import mirjax

SMALL = {
    "dtype": "float32",
    "page_size": 4,
    "num_pages": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "decode_steps": 4,
    "compilation_cache": False,
    "progress": False,
}


def engine(model, **fields):
    return mirjax.LLM(model, **SMALL | fields)


def greedy(max_tokens=8, **fields):
    return mirjax.SamplingParams(**{"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True} | fields)


def random_prompts(*lengths, seed=0, vocab=256):
    generator = np.random.default_rng(seed)
    return [generator.integers(vocab, size=length).tolist() for length in lengths]


def tokens_of(completions):
    return [completion.token_ids for completion in completions]


def run_by_hand(llm, prompts, params):
    """The completions, and every plan that made them."""
    handles, plans = [llm.submit(prompt, params) for prompt in prompts], []
    while llm.state.requests:
        plans.append(llm.step())
    return [handle.result() for handle in handles], plans


def eventually(holds, patience_s=120):
    """For what another thread or process brings about."""
    deadline = time.monotonic() + patience_s
    while not holds():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def assert_idle(llm):
    stats = llm.stats()
    assert (stats.waiting, stats.running, stats.preempted, stats.pages_in_use, stats.bytes_in_use) == (0,) * 5
    assert (stats.window_pages_in_use, stats.state_slots_in_use, stats.encoder_pages_in_use) == (0,) * 3
    assert stats.pages_free + stats.pages_cached == llm.config.num_pages * llm.config.data_parallel_size
    assert (stats.remote, stats.receiving) == (0, 0)
