"""The shapes of the models that the engines are measured on: published ones, and small ones for a CPU."""

from typing import Any, NamedTuple

import numpy as np

from mirjax.models import Decoder, Settings, family_of


class ModelCase(NamedTuple):
    """A model whose depth can be cut to any multiple of its `period`.

    Attributes:
        fields: Its `config.json`.
        fixed_s, layer_s: An estimate of the time to build and measure an engine. Most of it is compilation.
    """

    name: str
    fields: dict[str, Any]
    period: int
    fixed_s: float
    layer_s: float

    @property
    def layers(self) -> int:
        return self.fields["num_hidden_layers"]

    @property
    def seconds(self) -> float:
        return self.fixed_s + self.layers * self.layer_s

    def cut(self, layers: int) -> "ModelCase":
        return self._replace(fields=self.fields | {"num_hidden_layers": layers})

    def build(self, dtype: np.dtype) -> Decoder:
        """The model, with shapes in place of weights."""
        settings = Settings(self.fields)
        family = family_of(settings)
        model = family.build(family.read(settings), dtype, scan_layers=True)
        assert isinstance(model, Decoder)
        return model

    def deepest(self, dtype: np.dtype, weight_bytes: float, seconds: float) -> "ModelCase | None":
        """The deepest cut within these bytes and seconds, or the shallowest if none is quick enough.

        None if even that one's weights do not fit.
        """
        for layers in range(self.layers, 0, -self.period):
            cut = self.cut(layers)
            if (cut.seconds <= seconds or layers <= self.period) and cut.build(dtype).weight_bytes <= weight_bytes:
                return cut
        return None


def _sizes(layers: int, width: int, mlp_width: int, heads: tuple[int, int, int], vocab: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "vocab_size": vocab,
        "tie_word_embeddings": False,
    }


def llama(*sizes: Any) -> dict[str, Any]:
    """A `config.json` from the layers, hidden size, MLP size, `(heads, kv_heads, head_dim)` and vocabulary size."""
    return _sizes(*sizes) | {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 131072,
        "rope_theta": 500_000.0,
        "rms_norm_eps": 1e-5,
    }


def qwen3_moe(*sizes: Any, experts: int, chosen: int) -> dict[str, Any]:
    """As for `llama`. The MLP's width is that of an expert."""
    return _sizes(*sizes) | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "max_position_embeddings": 40960,
        "rope_theta": 1_000_000.0,
        "moe_intermediate_size": sizes[2],
        "num_experts": experts,
        "num_experts_per_tok": chosen,
        "norm_topk_prob": True,
    }


def gpt_oss(*sizes: Any, experts: int, chosen: int, window: int = 128) -> dict[str, Any]:
    """As for `qwen3_moe`, with the experts in MXFP4."""
    return _sizes(*sizes) | {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_local_experts": experts,
        "num_experts_per_tok": chosen,
        "sliding_window": window,
        "quantization_config": {"quant_method": "mxfp4"},
    }


def qwen3_5(*sizes: Any, delta_heads: tuple[int, int, int], period: int = 4) -> dict[str, Any]:
    """As for `llama`, with the gated delta rule's `(value_heads, key_heads, head_dim)`."""
    return _sizes(*sizes) | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "max_position_embeddings": 262144,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000.0, "partial_rotary_factor": 0.25},
        "full_attention_interval": period,
        "linear_num_value_heads": delta_heads[0],
        "linear_num_key_heads": delta_heads[1],
        "linear_key_head_dim": delta_heads[2],
        "linear_value_head_dim": delta_heads[2],
    }


# A GPU's step compiles in about a second for each layer, and an engine compiles four steps side by side. The fixed
# part has the self-check of each kernel that no earlier engine used.
_LLAMA_8B = llama(32, 4096, 14336, (32, 8, 128), 128256)
_QWEN3_30B = qwen3_moe(48, 2048, 768, (32, 4, 128), 151936, experts=128, chosen=8)
_QWEN3_5_9B = qwen3_5(32, 4096, 12288, (16, 4, 256), 248320, delta_heads=(32, 16, 128))
_GPT_OSS_20B = gpt_oss(24, 2880, 2880, (64, 8, 64), 201088, experts=32, chosen=4)
PUBLISHED = {
    "start": ModelCase("Llama-3.1-8B", _LLAMA_8B, 4, 30, 1.5),
    "dense": ModelCase("Llama-3.1-8B", _LLAMA_8B, 4, 20, 1.75),
    "experts": ModelCase("Qwen3-30B-A3B", _QWEN3_30B, 2, 32, 2.25),
    "hybrid": ModelCase("Qwen3.5-9B", _QWEN3_5_9B, 4, 32, 2.25),
    "mxfp4": ModelCase("gpt-oss-20b", _GPT_OSS_20B, 2, 32, 2.25),
}

_SMALL_LLAMA = llama(4, 576, 1536, (9, 3, 64), 49152)
SMALL = {
    "start": ModelCase("a small Llama", _SMALL_LLAMA, 1, 10, 1),
    "dense": ModelCase("a small Llama", _SMALL_LLAMA, 1, 15, 1),
    "experts": ModelCase(
        "a small Qwen3-MoE", qwen3_moe(4, 512, 256, (8, 2, 64), 32768, experts=32, chosen=4), 1, 20, 1
    ),
    "hybrid": ModelCase("a small Qwen3.5", qwen3_5(4, 512, 1536, (4, 2, 128), 32768, delta_heads=(8, 4, 64)), 4, 30, 1),
    "mxfp4": ModelCase("a small gpt-oss", gpt_oss(4, 512, 512, (8, 2, 64), 32768, experts=16, chosen=4), 2, 25, 1),
}
