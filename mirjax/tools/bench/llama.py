"""Llama's forward pass as a dense formula in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_HEAD_ROWS = 16_384


class DenseLlama:
    """`fields` is its `config.json`. Every layer has the first one's `weights`, so only one is widened to float32."""

    def __init__(self, fields: Mapping[str, Any], weights: Mapping[str, np.ndarray]) -> None:
        self._fields, self._weights, first = fields, weights, "model.layers.0."
        self._layer = {
            name.split(".")[-2]: array.astype(np.float32).T for name, array in weights.items() if name.startswith(first)
        }

    def logits(self, tokens: np.ndarray, count: int) -> np.ndarray:
        """Those after each of the last `count` tokens."""
        layer, x = self._layer, self._weights["model.embed_tokens.weight"][tokens].astype(np.float32)
        for _ in range(self._fields["num_hidden_layers"]):
            normed = self._norm(x) * layer["input_layernorm"]
            x = x + self._attend(*(normed @ layer[f"{name}_proj"] for name in "qkv")) @ layer["o_proj"]
            normed = self._norm(x) * layer["post_attention_layernorm"]
            gates = normed @ layer["gate_proj"]
            x = x + (gates / (1 + np.exp(-gates)) * (normed @ layer["up_proj"])) @ layer["down_proj"]
        x = self._norm(x[-count:]) * self._weights["model.norm.weight"].astype(np.float32)
        head = self._weights["lm_head.weight"]
        strips = np.split(head, range(_HEAD_ROWS, len(head), _HEAD_ROWS))
        return np.concatenate([x @ strip.astype(np.float32).T for strip in strips], axis=1)

    def _attend(self, *projected: np.ndarray) -> np.ndarray:
        length, kv_heads, dim = len(projected[0]), self._fields["num_key_value_heads"], self._fields["head_dim"]
        q, k, v = (array.reshape(length, kv_heads, -1, dim).transpose(1, 2, 0, 3) for array in projected)
        scores = np.where(np.tri(length, dtype=bool), self._rotate(q) @ self._rotate(k).mT / dim**0.5, -np.inf)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (weights / weights.sum(-1, keepdims=True) @ v).transpose(2, 0, 1, 3).reshape(length, -1)

    def _norm(self, x: np.ndarray) -> np.ndarray:
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self._fields["rms_norm_eps"])

    def _rotate(self, x: np.ndarray) -> np.ndarray:
        length, dim = x.shape[-2:]
        frequencies = self._fields["rope_theta"] ** (-np.arange(0, dim, 2) / dim)
        angles = (np.arange(length)[:, None] * frequencies).astype(np.float32)
        (first, second), cos, sin = np.split(x, 2, axis=-1), np.cos(angles), np.sin(angles)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
