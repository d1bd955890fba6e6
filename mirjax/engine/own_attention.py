"""Sets up an engine for custom attention: rejects what it cannot support, and builds its cache spec."""

import numpy as np

from mirjax.config import EngineConfig
from mirjax.kv_cache.specs import AttentionSpec, CacheSpec, OwnSpec, RecurrentSpec
from mirjax.models import Model
from mirjax.runtime.own_attention import describe, rehearse
from mirjax.types.attention import LayerSpec
from mirjax.types.errors import InvalidArgumentError


def with_own_attention(
    config: EngineConfig, model: Model, dtype: np.dtype
) -> tuple[EngineConfig, tuple[CacheSpec, ...]]:
    """Returns the config with prefix caching off, and cache specs with the custom state in place of the KV cache."""
    if refusal := _refusal(config, model):
        raise InvalidArgumentError(f"attention of your own {refusal}, or set attention='auto'")
    shape, groups = model.config, []
    for cache_spec in model.cache_specs:
        if isinstance(cache_spec, AttentionSpec):
            length = config.max_model_len or shape.context
            layer = LayerSpec(
                cache_spec.heads, cache_spec.kv_heads, cache_spec.head_dim, dtype, length, cache_spec.window
            )
            numbers = [
                number for number, layer_config in enumerate(shape.layers) if layer_config.window == cache_spec.window
            ]
            groups.append(describe(config.attention, layer, numbers))
    spec = OwnSpec(config.attention, tuple(groups))
    rehearse(spec, scale=shape.attention_scale, sinks=model.abilities.attention_sinks)
    others = (other for other in model.cache_specs if not isinstance(other, AttentionSpec))
    return config.replace(enable_prefix_caching=False, enable_conversations=False, host_pages=0), (spec, *others)


def _refusal(config: EngineConfig, model: Model) -> str | None:
    if not model.abilities.decoder_only:
        name = type(model).__name__
        return f"takes one token at a time, but {name} has bidirectional attention; use a causal decoder-only model"
    if any(isinstance(spec, RecurrentSpec) for spec in model.cache_specs):
        return "needs a request's one slot of state, which this model's recurrent layers hold; use a model with none"
    if model.abilities.latent or model.abilities.shared_kv:
        lacks = "cache a latent" if model.abilities.latent else "share theirs"
        return f"takes each layer's own K and V, but this model's layers {lacks}; use another model"
    if config.speculation is not None:
        return "cannot take its state back when a draft is rejected; leave out speculation"
    if config.context_overflow == "slide":
        return "decides for itself what is in view, so its context cannot slide; set context_overflow='error'"
    if config.kv_cache_dtype != "auto":
        return "keeps its own state in place of the KV cache; leave out kv_cache_dtype"
    if config.deterministic:
        return "runs other code in a decode than in a prefill, so its last bits vary; set deterministic=False"
    return None
