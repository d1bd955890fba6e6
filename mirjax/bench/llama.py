"""A Llama of any size with random weights, and its forward pass as a dense formula in NumPy."""

from typing import Any

import numpy as np

from mirjax.bench.trial import noise
from mirjax.simulation.presets import ModelSpec

_THETA, _EPSILON = 500_000.0, 1e-5
_HEAD_ROWS = 16_384


class RandomLlama:
    """Every layer has the same values, so the host holds one layer. An engine still keeps a copy for each."""

    def __init__(self, spec: ModelSpec, dtype: np.dtype) -> None:
        self.spec, rng, width = spec, np.random.default_rng(0), spec.width
        shapes = {
            "self_attn.q_proj": (spec.heads * spec.head_dim, width),
            "self_attn.k_proj": (spec.kv_heads * spec.head_dim, width),
            "self_attn.v_proj": (spec.kv_heads * spec.head_dim, width),
            "self_attn.o_proj": (width, spec.heads * spec.head_dim),
            "mlp.gate_proj": (spec.mlp_width, width),
            "mlp.up_proj": (spec.mlp_width, width),
            "mlp.down_proj": (width, spec.mlp_width),
        }
        self._layer = {name: noise(rng, shape, dtype, shape[1] ** -0.5) for name, shape in shapes.items()}
        self._table = noise(rng, (spec.vocab, width), dtype, width**-0.5)

    def config(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": spec.layers,
            "hidden_size": spec.width,
            "intermediate_size": spec.mlp_width,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "vocab_size": spec.vocab,
            "max_position_embeddings": spec.context,
            "tie_word_embeddings": spec.tied_embeddings,
            "rope_theta": _THETA,
            "rms_norm_eps": _EPSILON,
        }

    def weights(self) -> dict[str, np.ndarray]:
        ones = np.ones(self.spec.width, self._table.dtype)
        layer = self._layer | {"input_layernorm": ones, "post_attention_layernorm": ones}
        named = {f"model.layers.{n}.{name}": each for n in range(self.spec.layers) for name, each in layer.items()}
        named |= {"model.embed_tokens": self._table, "model.norm": ones}
        named |= {} if self.spec.tied_embeddings else {"lm_head": self._table}
        return {f"{name}.weight": each for name, each in named.items()}

    def logprobs(self, tokens: list[int], count: int) -> np.ndarray:
        """Of the last `count` tokens, in float32."""
        q, k, v, output, gate, up, down = (each.astype(np.float32).T for each in self._layer.values())
        x = self._table[tokens[:-1]].astype(np.float32)
        for _ in range(self.spec.layers):
            normed = _norm(x)
            x = x + self._attend(normed @ q, normed @ k, normed @ v) @ output
            normed = _norm(x)
            gates = normed @ gate
            x = x + (gates / (1 + np.exp(-gates)) * (normed @ up)) @ down
        strips = np.split(self._table, range(_HEAD_ROWS, self.spec.vocab, _HEAD_ROWS))
        logits = np.concatenate([_norm(x[-count:]) @ each.astype(np.float32).T for each in strips], axis=1)
        return logits[np.arange(count), tokens[-count:]] - np.log(np.exp(logits).sum(1))

    def _attend(self, *projected: np.ndarray) -> np.ndarray:
        length, dim = len(projected[0]), self.spec.head_dim
        q, k, v = (each.reshape(length, self.spec.kv_heads, -1, dim).transpose(1, 2, 0, 3) for each in projected)
        scores = np.where(np.tri(length, dtype=bool), _rotate(q) @ _rotate(k).mT / dim**0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).transpose(2, 0, 1, 3).reshape(length, -1)


def _norm(x: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + _EPSILON)


def _rotate(x: np.ndarray) -> np.ndarray:
    length, dim = x.shape[-2:]
    angles = (np.arange(length)[:, None] * _THETA ** (-np.arange(0, dim, 2) / dim)).astype(np.float32)
    (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
