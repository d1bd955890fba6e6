"""Describes a tunix model as a transformers `config.json`, from which an engine is built.

The description is of what tunix computes, which is not always what the published checkpoint says. An engine built from
the checkpoint would then sample from another policy than the one that is trained.
"""

import inspect
import logging
import sys
from collections.abc import Callable
from typing import Any

from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")
Config = dict[str, Any]


def config_json(actor: Any) -> Config:
    """Everything in the config but the context length, which a tunix model does not have."""
    config: Any = getattr(actor, "config", None)
    if (describe := _FAMILIES.get(type(config).__module__)) is None:
        raise InvalidArgumentError(
            f"the actor is a {type(actor).__name__} with a config from {type(config).__module__}, which mirjax cannot "
            f"run for tunix; use a model from {', '.join(_FAMILIES)}, or rollout_engine='vanilla'"
        )
    return {
        "hidden_size": config.embed_dim,
        "intermediate_size": config.hidden_dim,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
    } | describe(actor)


def _llama(actor: Any) -> Config:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": actor.config.vocab_size,
        "rms_norm_eps": actor.config.norm_eps,
        "rope_theta": _applied_rope_theta(actor),
        "tie_word_embeddings": actor.config.weight_tying,
    }


def _qwen2(actor: Any) -> Config:
    return {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "vocab_size": actor.config.vocab_size,
        "rms_norm_eps": actor.config.norm_eps,
        "rope_theta": actor.config.rope_theta,
        "tie_word_embeddings": actor.config.use_tied_embedding,
    }


def _qwen3(actor: Any) -> Config:
    dense = _qwen2(actor) | {"rope_theta": _applied_rope_theta(actor)}
    if actor.config.num_experts is None:
        return dense | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    return dense | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": actor.config.num_experts,
        "num_experts_per_tok": actor.config.num_experts_per_tok,
        "moe_intermediate_size": actor.config.hidden_dim,
        "norm_topk_prob": True,
    }


def _gemma3(actor: Any) -> Config:
    config, layers = actor.config, [layer.attn for layer in actor.layers]

    def rope(theta: float, factor: float) -> Config:
        return {"rope_type": "linear", "rope_theta": theta, "factor": factor}

    return {
        "architectures": ["Gemma3ForCausalLM"],
        "model_type": "gemma3_text",
        "vocab_size": config.num_embed,
        "query_pre_attn_scalar": round(layers[0].query_pre_attn_scalar ** -2),
        "sliding_window": config.sliding_window_size,
        "layer_types": [
            "full_attention" if layer.attn_type.name == "GLOBAL" else "sliding_attention" for layer in layers
        ],
        "rope_parameters": {
            "full_attention": rope(config.global_base_frequency, config.global_scale_factor),
            "sliding_attention": rope(config.local_base_frequency, config.local_scale_factor),
        },
    }


def _applied_rope_theta(actor: Any) -> float:
    """In tunix 0.1.7, Llama's and Qwen3's attention never read `rope_theta`, so the default of `apply_rope` applies."""
    attention, stated = type(actor.layers[0].attn), actor.config.rope_theta
    if "rope_theta" in attention.block.__code__.co_names:
        return stated
    apply_rope = sys.modules[attention.__module__].apply_rope
    applied = inspect.signature(apply_rope).parameters["rope_theta"].default
    if applied != stated:
        logger.warning(
            "%s ignores its rope_theta of %d and uses %d, so the rollouts do too; docs/guides/tunix.md has a fix",
            *(attention.__module__, stated, applied),
        )
    return applied


_FAMILIES: dict[str, Callable[[Any], Config]] = {
    "tunix.models.llama3.model": _llama,
    "tunix.models.qwen2.model": _qwen2,
    "tunix.models.qwen3.model": _qwen3,
    "tunix.models.gemma3.model": _gemma3,
}
