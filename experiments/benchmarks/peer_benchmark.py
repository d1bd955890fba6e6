"""Decode and prefill by mirjax, llama.cpp and transformers, in one process, on the same prompts, cores and weights.

    pip install -e '.[peers]'    # builds llama.cpp for this machine, which takes minutes
    python experiments/benchmarks/peer_benchmark.py
    python experiments/benchmarks/peer_benchmark.py --dtype float16 --prefill_tokens=

For decode, every engine already holds the K/V of all but each prompt's last token, so a run is only decode steps.
Decoding is greedy. One tie that falls the other way changes the rest of an output, as happens often in 16 bits.
"""

import functools

from absl import app, flags
from peers import settings
from peers.contest import Engine, Mirjax, Tokens, compare, print_heading, print_rows
from peers.llama_cpp_peer import LlamaCppModel, LlamaCppPeer
from peers.transformers_peer import StaticBatches, load_transformers
from timing import take_turns
from workloads import token_prompts

PEERS = ["llama.cpp", "transformers"]
BATCH_SIZES = settings.define_numbers("batch_sizes", "1,8,32", "Requests that decode together.")
CONTEXT = flags.DEFINE_integer("context", 128, "The tokens that each holds at the start, in whole pages.", 1)
NEW_TOKENS = flags.DEFINE_integer("new_tokens", 32, "The length of each output.", 1)
DECODE_PEERS = settings.define_choices("decode_peers", PEERS[:1], PEERS)
PREFILL_TOKENS = settings.define_numbers("prefill_tokens", "128,2048", "Lengths of a prompt that runs alone.")
PREFILL_PEERS = settings.define_choices("prefill_peers", PEERS, PEERS)
FLASH_FROM = flags.DEFINE_integer(
    "flash_from", None, "From so long a prompt, llama.cpp gets its flash attention with no trial, to save time."
)


@functools.cache
def llama_model() -> LlamaCppModel:
    return LlamaCppModel(settings.MODEL.value, settings.DTYPE.value, settings.converted_folder())


@functools.cache
def torch_model() -> object:
    return load_transformers(settings.MODEL.value, settings.DTYPE.value)


def best_llama(prompt: Tokens, rows: int, *, decode: bool) -> LlamaCppPeer:
    """With or without flash attention. In a trial of decode, all slots get a copy of one prompt's K/V."""
    make = functools.partial(LlamaCppPeer, llama_model(), rows, len(prompt) + NEW_TOKENS.value)
    if FLASH_FROM.value is not None and len(prompt) >= FLASH_FROM.value:
        return make(flash=True)
    peers = [make(flash=False), make(flash=True)]
    for peer in peers if decode else ():
        peer.generate([prompt], [1])
    runs = {peer: functools.partial(peer.generate, [prompt] * rows, [2 if decode else 1] * rows) for peer in peers}
    seconds = take_turns(runs, 7, lambda peer: decode or peer.clear(), settings.SECONDS.value / 10)
    best, other = sorted(peers, key=lambda peer: min(seconds[peer]))
    other.close()
    best.clear()
    return best


def make_peers(names: list[str], prompts: list[Tokens], *, decode: bool) -> list[Engine]:
    makers = {
        "llama.cpp": lambda: best_llama(prompts[0], len(prompts), decode=decode),
        "transformers": lambda: StaticBatches(torch_model(), len(prompts)),
    }
    return [makers[name]() for name in names]


def time_decode(ours: Mirjax, size: int) -> None:
    prompts, lengths = token_prompts(ours.llm.tokenizer, [CONTEXT.value + 1] * size), [NEW_TOKENS.value] * size
    peers = make_peers(DECODE_PEERS.value, prompts, decode=True)
    for engine in (ours, *peers):
        engine.generate(prompts, [1] * size)  # Fills the cache.
        engine.generate(prompts, [2] * size)  # Compiles.
    before = ours.llm.stats().computed_tokens
    rows = compare(ours, peers, prompts, lengths, tokens=sum(lengths), cold=False, **settings.rounds())
    if (computed := ours.llm.stats().computed_tokens - before) != (wanted := len(rows[0].rates) * sum(lengths)):
        print(f"mirjax computed {computed} tokens for {wanted}, so its times are not those of decode alone.")
    print_rows(f"decode {size}", rows)


def time_prefill(ours: Mirjax, length: int) -> None:
    prompts, chunk = token_prompts(ours.llm.tokenizer, [length]), ours.llm.config.max_num_batched_tokens
    peers = make_peers(PREFILL_PEERS.value, prompts, decode=False)
    ours.clear()
    ours.generate([prompts[0][: chunk + length % chunk]], [1])  # Compiles.
    for peer in peers:
        peer.generate([prompts[0][:32]], [1])
    print_rows(f"prefill {length}", compare(ours, peers, prompts, [1], tokens=length, cold=True, **settings.rounds()))


def main(_: list[str]) -> None:
    llm = settings.load_mirjax()
    if CONTEXT.value % llm.config.page_size:
        raise app.UsageError(f"--context must be a multiple of the page size, {llm.config.page_size}")
    settings.print_setting(llm)
    print_heading()
    for size in BATCH_SIZES.value:
        time_decode(Mirjax(llm), int(size))
    for length in PREFILL_TOKENS.value:
        time_prefill(Mirjax(llm), int(length))


if __name__ == "__main__":
    app.run(main)
