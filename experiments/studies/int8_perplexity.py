"""The perplexity of each quantised mode, and of the peers' modes, on the same pieces of Python's reference manual.

    python experiments/studies/int8_perplexity.py
    python experiments/studies/int8_perplexity.py --modes float32,w4a8 --peers llama.cpp:Q4_0+flash

The peers need `pip install -e '.[peers]'` and `make openvino-venv`. Each mode's perplexity is divided by that of
float32, and by that of every peer whose weights have as many bits.
"""

import contextlib
import math
import sys
from pathlib import Path
from pydoc_data import topics

import numpy as np
import transformers
from absl import app, flags

import mirjax
from mirjax_kernels.files import cache_home

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from peers.modes import MODES, PeerSetting, bits_of, define_parsed, fields_of

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-360M-Instruct", "A hub id or a folder.")
PIECES = flags.DEFINE_integer("pieces", 8, "How many pieces to score, spread evenly over the manual.", 1)
LENGTH = flags.DEFINE_integer("length", 512, "The tokens in each.", 2)
OURS = define_parsed("modes", ",".join(MODES), fields_of, "mirjax's modes. Join several with + to combine them.")
PEERS = define_parsed("peers", "", PeerSetting.parse, "Such as llama.cpp:Q8_0+flash or openvino:int8.")
CONVERTED = flags.DEFINE_string("converted_dir", str(cache_home() / "peers"), "Keeps the peers' converted weights.")


def manual_pieces() -> list[list[int]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL.value)
    tokens = tokenizer("\n".join(dict.fromkeys(topics.topics.values())), verbose=False).input_ids
    starts = np.linspace(0, len(tokens) - LENGTH.value, PIECES.value, dtype=int)
    return [tokens[start : start + LENGTH.value] for start in starts]


def our_losses(mode: str, pieces: list[list[int]]) -> np.ndarray:
    """The mean negative log-probability of each piece."""
    with mirjax.LLM(MODEL.value, dtype="float32", max_num_seqs=2, progress=False, **fields_of(mode)) as llm:
        scores = llm.score([piece[:1] for piece in pieces], [piece[1:] for piece in pieces])
    return np.array([-np.mean(score.token_logprobs) for score in scores])


def peer_losses(name: str, pieces: list[list[int]]) -> np.ndarray:
    peer = PeerSetting.parse(name).start(MODEL.value, Path(CONVERTED.value), 1, LENGTH.value)
    with contextlib.closing(peer):
        return np.array([-np.mean(peer.score(piece)) for piece in pieces])


def print_row(name: str, losses: dict[str, np.ndarray], rivals: list[str]) -> None:
    row = f"{name:24}{math.exp(losses[name].mean()):10.3f}"
    if name != "float32" and "float32" in losses:
        excess = losses[name] - losses["float32"]
        row += f"    {math.exp(excess.mean()):.4f} ({math.exp(excess.min()):.4f} to {math.exp(excess.max()):.4f})"
    ratios = [f"{math.exp((losses[name] - losses[rival]).mean()):.4f} of {rival}" for rival in rivals]
    print(f"{row:68}{', '.join(ratios)}".rstrip(), flush=True)


def main(_: list[str]) -> None:
    peers = {name: PeerSetting.parse(name) for name in PEERS.value}
    if any(peer.engine == "transformers" for peer in peers.values()):
        raise app.UsageError("transformers has no quantised mode here, and equals float32; leave it out of --peers")
    pieces, losses = manual_pieces(), dict[str, np.ndarray]()
    print(f"{MODEL.value}, measured on {PIECES.value} pieces of {LENGTH.value} tokens.")
    print(f"{'mode':24}{'perplexity':10}    {'over float32 (by piece)':30}over the peers")
    if "float32" in OURS.value:
        losses["float32"] = our_losses("float32", pieces)
        print_row("float32", losses, [])
    for name in peers:
        losses[name] = peer_losses(name, pieces)
        print_row(name, losses, [])
    for mode in OURS.value:
        if mode not in losses:
            losses[mode] = our_losses(mode, pieces)
            print_row(mode, losses, [name for name, peer in peers.items() if peer.bits == bits_of(mode)])


if __name__ == "__main__":
    app.run(main)
