"""A Llama with random weights, so small that what is left to measure is the engine."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

VOCAB, WIDTH, LAYERS = 256, 64, 2
_MATRICES = (*(f"self_attn.{part}_proj" for part in "qkvo"), *(f"mlp.{part}_proj" for part in ("gate", "up", "down")))


def flops(tokens: int) -> int:
    """The FLOPs of the matmuls and of causal attention, for one request of `tokens` tokens."""
    return LAYERS * 2 * WIDTH * (len(_MATRICES) * WIDTH * tokens + tokens**2)


@contextlib.contextmanager
def tiny_checkpoint() -> Iterator[Path]:
    """A temporary checkpoint folder. Its tokenizer has a word for each token."""
    generator = np.random.default_rng(0)
    shapes = {"embed_tokens": (VOCAB, WIDTH), "norm": (WIDTH,)}
    for layer in range(LAYERS):
        shapes |= {f"layers.{layer}.{name}": (WIDTH, WIDTH) for name in _MATRICES}
        shapes |= {f"layers.{layer}.{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
    weights = {
        f"model.{name}.weight": generator.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 2**17,
        "tie_word_embeddings": True,
    }
    tokenizer = Tokenizer(models.BPE({f"Ġw{token}": token for token in range(VOCAB)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(weights, folder / "model.safetensors")
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
        yield folder
