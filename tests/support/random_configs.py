"""Draws a `config.json` for each decoder family, in any of the spellings that transformers reads."""

import json
import random

from support.checkpoints import SIZES, make_checkpoint
from support.families import DECODERS, FULL, SLIDING

_ORIGINAL = "original_max_position_embeddings"


class Draw(random.Random):
    def flag(self):
        return self.random() < 0.5

    def of(self, *choices):
        return self.choice(choices)

    def flags(self, *names):
        return {name: self.flag() for name in names}

    def some(self, **values):
        """Each key is left out a third of the time, so that its default counts too."""
        return {name: value for name, value in values.items() if self.random() < 2 / 3}


def _sizes(draw):
    heads = draw.of(2, 4, 6)
    return {
        "hidden_size": heads * draw.of(8, 16),
        "intermediate_size": draw.randint(20, 70),
        "num_hidden_layers": draw.randint(1, 5),
        "num_attention_heads": heads,
        "num_key_value_heads": draw.of(1, 2, heads),
        "pad_token_id": 0,
        **draw.some(tie_word_embeddings=draw.flag(), rms_norm_eps=draw.of(1e-6, 1e-2)),
    }


def _scaling(draw):
    factor, original = draw.of(2.0, 4.0), draw.of(16, 32)
    yarn = draw.some(beta_fast=8.0, beta_slow=2.0, mscale=0.8, mscale_all_dim=1.3)
    return draw.of(
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": factor},
        {"rope_type": "yarn", "factor": factor, _ORIGINAL: original, **yarn},
        {"rope_type": "llama3", "factor": factor, _ORIGINAL: original, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    )


def _rope(draw, scaling=None):
    theta, scaling = draw.some(rope_theta=draw.of(50.0, 3000.0)), scaling or _scaling(draw)
    return draw.of({"rope_parameters": scaling | theta}, {"rope_scaling": scaling} | theta)


def _rope_by_type(draw):
    nested = {kind: _scaling(draw) | {"rope_theta": draw.of(50.0, 3000.0)} for kind in (FULL, SLIDING)}
    return draw.of({"rope_parameters": nested}, draw.some(rope_scaling=_scaling(draw), rope_theta=200.0))


def _head_dim(draw):
    return {"head_dim": draw.of(8, 12, 24)}


def _windows(draw, layers):
    kinds = [draw.of(FULL, SLIDING) for _ in range(layers)]
    return {"sliding_window": draw.randint(2, 20), **draw.some(layer_types=kinds)}


def _one_window(draw):
    return {"sliding_window": draw.of(None, draw.randint(2, 20))}


def _llama(draw, sizes):
    return _rope(draw) | draw.some(**_head_dim(draw), **draw.flags("attention_bias", "mlp_bias"))


def _qwen(draw, sizes):
    layers = sizes["num_hidden_layers"]
    window = {"use_sliding_window": draw.flag(), "sliding_window": 7, "max_window_layers": draw.randint(0, layers)}
    return _rope(draw) | _head_dim(draw) | window | draw.some(attention_bias=draw.flag())


def _experts(draw, count="num_experts"):
    return {count: draw.randint(3, 6), "num_experts_per_tok": draw.randint(1, 3)}


def _qwen_experts(draw):
    return _experts(draw) | {"moe_intermediate_size": draw.randint(5, 20)}


def _sparse_layers(draw):
    return draw.some(norm_topk_prob=draw.flag(), decoder_sparse_step=draw.of(1, 2), mlp_only_layers=[0])


def _hybrid(draw, sizes):
    """With more recurrent layers, the last bit of the weights moves the output by as much as the tolerance."""
    kinds = [draw.of(FULL, "linear_attention") for _ in range(draw.randint(1, 2))] + [FULL]
    recurrent = {"linear_num_key_heads": 2, "linear_num_value_heads": draw.of(2, 4)}
    recurrent |= {f"linear_{name}_head_dim": draw.of(8, 12) for name in ("key", "value")}
    optional = draw.some(linear_conv_kernel_dim=draw.randint(2, 5), attention_bias=draw.flag())
    layers = {"num_hidden_layers": len(kinds), "layer_types": draw.sample(kinds, len(kinds))}
    return {**layers, "head_dim": 32, **recurrent, **optional}


def _hybrid_experts(draw):
    return _qwen_experts(draw) | {"shared_expert_intermediate_size": draw.randint(5, 20)}


def _gpt2(draw, sizes):
    flags = draw.flags("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "reorder_and_upcast_attn")
    activation = draw.of("gelu", "gelu_new", "relu", "silu")
    return draw.some(n_inner=draw.randint(20, 70), activation_function=activation, layer_norm_epsilon=1e-2, **flags)


def _neox(draw, sizes):
    share, theta = draw.of(0.25, 0.5, 1.0), draw.of(50.0, 3000.0)
    new = {"rope_parameters": _scaling(draw) | draw.some(rope_theta=theta, partial_rotary_factor=share)}
    rope = draw.of(new, draw.some(rotary_pct=share, rotary_emb_base=theta, rope_scaling=_scaling(draw)))
    flags = draw.flags("use_parallel_residual", "attention_bias")
    return rope | draw.some(hidden_act=draw.of("gelu", "gelu_fast", "relu"), layer_norm_eps=1e-2, **flags)


def _smollm3(draw, sizes):
    rotates = [int(draw.flag()) for _ in range(sizes["num_hidden_layers"])]
    flags = draw.flags("use_sliding_window", "attention_bias", "mlp_bias")
    return _rope(draw) | draw.some(no_rope_layers=rotates, no_rope_layer_interval=2, sliding_window=6, **flags)


def _phi3(draw, sizes):
    """transformers picks LongRoPE's factors by a sequence's length, so here the two lists are equal."""
    share = draw.of(0.5, 0.75, 1.0)
    pairs = int(sizes["hidden_size"] // sizes["num_attention_heads"] * share) // 2
    factors = [draw.uniform(1, 4) for _ in range(pairs)]
    long = {
        draw.of("type", "rope_type"): draw.of("longrope", "su", "yarn"),
        "short_factor": factors,
        "long_factor": factors,
    }
    scaling = draw.of({"rope_type": "default"}, long | draw.some(factor=3.0, attention_factor=1.2))
    return _rope(draw, scaling) | _one_window(draw) | {"partial_rotary_factor": share, _ORIGINAL: draw.of(16, 64)}


def _ministral3(draw, sizes):
    scaling = _scaling(draw) | {_ORIGINAL: draw.of(8, 16), "llama_4_scaling_beta": draw.of(0.0, 0.1, 0.6)}
    return {"rope_parameters": scaling | {"rope_theta": 500.0}} | _head_dim(draw) | _one_window(draw)


def _gemma(draw, sizes):
    optional = draw.some(attention_bias=draw.flag(), query_pre_attn_scalar=draw.randint(8, 40))
    return _head_dim(draw) | _windows(draw, sizes["num_hidden_layers"]) | optional


def _gemma2(draw, sizes):
    caps = {name: draw.of(None, 1.5, 4.0) for name in ("attn_logit_softcapping", "final_logit_softcapping")}
    return _gemma(draw, sizes) | _rope(draw) | draw.some(**caps)


def _gemma4(draw, sizes):
    shared = draw.randint(0, 3)
    own = draw.sample([FULL, SLIDING], 2) + [draw.of(FULL, SLIDING) for _ in range(draw.randint(0, 1))]
    kinds = own + [draw.of(FULL, SLIDING) for _ in range(shared)] if shared else [*own, FULL]
    full = draw.of(_scaling(draw), {"rope_type": "proportional", "partial_rotary_factor": draw.of(0.25, 0.5)})
    ropes = {FULL: full | {"rope_theta": 500.0}, SLIDING: {"rope_type": "default", "rope_theta": 50.0}}
    flags = draw.flags("attention_bias", "attention_k_eq_v", "use_double_wide_mlp", "enable_moe_block")
    return {
        **_head_dim(draw),
        "num_hidden_layers": len(kinds),
        "layer_types": kinds,
        "num_kv_shared_layers": shared,
        "sliding_window": draw.randint(2, 20),
        "global_head_dim": draw.of(8, 16, 32),
        "hidden_size_per_layer_input": draw.of(0, 14, 24),
        "vocab_size_per_layer_input": draw.of(300, 320),
        "num_experts": draw.randint(3, 6),
        "top_k_experts": draw.randint(1, 3),
        "moe_intermediate_size": draw.randint(5, 20),
        **draw.some(rope_parameters=ropes, num_global_key_value_heads=draw.of(1, 2), final_logit_softcapping=2.0),
        **flags,
    }


def _deepseek(draw, sizes):
    groups, size = draw.randint(1, 4), draw.randint(2, 4)
    chosen_groups = draw.randint(1, groups)
    return _rope(draw) | {
        "num_key_value_heads": sizes["num_attention_heads"],
        "kv_lora_rank": 2 * draw.randint(2, 10),
        "q_lora_rank": draw.of(None, draw.randint(4, 20)),
        "qk_nope_head_dim": 2 * draw.randint(2, 6),
        "qk_rope_head_dim": draw.of(4, 8),
        "v_head_dim": draw.randint(3, 12),
        "n_routed_experts": groups * size,
        "n_group": groups,
        "topk_group": chosen_groups,
        "num_experts_per_tok": draw.randint(1, min(chosen_groups * size, 4)),
        "moe_intermediate_size": draw.randint(5, 20),
        "first_k_dense_replace": draw.randint(0, 2),
        **draw.some(n_shared_experts=draw.randint(1, 3), routed_scaling_factor=0.7, attention_bias=draw.flag()),
    }


def _deepseek_v2(draw, sizes):
    method = draw.of("greedy", "group_limited_greedy")
    return _deepseek(draw, sizes) | draw.some(topk_method=method, mlp_bias=draw.flag())


def _mixtral(draw):
    return _head_dim(draw) | _one_window(draw) | _experts(draw, "num_local_experts")


def _gpt_oss(draw, sizes):
    optional = draw.some(swiglu_limit=2.0, attention_bias=draw.flag())
    windows = _windows(draw, sizes["num_hidden_layers"])
    return _rope(draw) | _head_dim(draw) | windows | _experts(draw, "num_local_experts") | optional


# By transformers' name for the family.
DRAWS = {
    "Llama": _llama,
    "Qwen2": _qwen,
    "Qwen3": _qwen,
    "Qwen3Moe": lambda draw, sizes: _qwen(draw, sizes) | _qwen_experts(draw) | _sparse_layers(draw),
    "Qwen3Next": lambda draw, sizes: _hybrid(draw, sizes) | _hybrid_experts(draw) | _sparse_layers(draw),
    "Qwen3_5": _hybrid,
    "Qwen3_5Moe": lambda draw, sizes: _hybrid(draw, sizes) | _hybrid_experts(draw),
    "GptOss": _gpt_oss,
    "Mistral": lambda draw, sizes: _rope(draw) | _one_window(draw) | draw.some(**_head_dim(draw)),
    "Ministral": lambda draw, sizes: _rope(draw) | _head_dim(draw) | _windows(draw, sizes["num_hidden_layers"]),
    "Ministral3": _ministral3,
    "Mixtral": lambda draw, sizes: _rope(draw) | _mixtral(draw),
    "GPT2": _gpt2,
    "GPTNeoX": _neox,
    "Olmo2": lambda draw, sizes: _rope(draw) | draw.some(**_head_dim(draw), attention_bias=draw.flag()),
    "Olmo3": lambda draw, sizes: _rope_by_type(draw) | _windows(draw, sizes["num_hidden_layers"]),
    "SmolLM3": _smollm3,
    "Phi3": _phi3,
    "Gemma2": _gemma2,
    "Gemma3": lambda draw, sizes: _gemma(draw, sizes) | _rope_by_type(draw) | draw.some(rope_local_base_freq=30.0),
    "Gemma4": _gemma4,
    "Gemma4Unified": _gemma4,
    "DeepseekV2": _deepseek_v2,
    "DeepseekV3": lambda draw, sizes: (
        _deepseek(draw, sizes) | draw.some(**draw.flags("rope_interleave", "norm_topk_prob"))
    ),
}
assert DRAWS.keys() == {family for family, _ in DECODERS.values()}


def make_random_checkpoint(folder, family, seed):
    """Its `config.json` has the keys as they were drawn, and not as transformers would save them."""
    draw = Draw(f"{family} {seed}")
    sizes = _sizes(draw)
    fields = SIZES | sizes | DRAWS[family](draw, sizes)
    make_checkpoint(folder, family, seed=seed, tokenizer=False, **fields)
    saved = json.loads((folder / "config.json").read_text())
    fields |= {name: saved[name] for name in ("architectures", "model_type")}
    (folder / "config.json").write_text(json.dumps(fields))
    return fields
