"""A tiny model of every decoder family, with all that is particular to the family switched on."""

from support.checkpoints import HYBRID_FAMILIES, WINDOW, WINDOW_FAMILIES, make_checkpoint

FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
_FACTORS = [1.0, 1.5, 2.5]
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", FULL]}
_GEMMA4 = {
    "sliding_window": WINDOW,
    "head_dim": 8,
    "global_head_dim": 16,
    "vocab_size_per_layer_input": 300,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": 0.5},
    },
}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2},
}
DECODERS = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 20}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 32, "num_key_value_heads": 1, "attention_bias": True}),
    **WINDOW_FAMILIES,
    **HYBRID_FAMILIES,
    # With a third layer, the last bit of the weights moves a gradient by as much as the tolerance.
    "qwen3.5-moe": ("Qwen3_5Moe", HYBRID_FAMILIES["qwen3.5-moe"][1] | _TWO_LAYERS),
    "gpt2": ("GPT2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": ("GPTNeoX", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
    "olmo2": ("Olmo2", {"attention_bias": True}),
    "olmo3": (
        "Olmo3",
        {
            "sliding_window": WINDOW,
            "layer_types": [SLIDING, FULL],
            "rope_parameters": {SLIDING: {"rope_type": "default", "rope_theta": 50.0}, FULL: YARN},
        },
    ),
    "smollm3": ("SmolLM3", {"no_rope_layer_interval": 2, "pad_token_id": 0, "rope_theta": 50.0}),
    # Equal factors hold transformers to one set. Other tests tell the two sets apart.
    "phi3": (
        "Phi3",
        {
            "pad_token_id": 0,
            "partial_rotary_factor": 0.5,
            "original_max_position_embeddings": 16,
            "rope_scaling": {"rope_type": "longrope", "short_factor": _FACTORS, "long_factor": _FACTORS},
        },
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "ministral": ("Ministral", {"sliding_window": WINDOW, "layer_types": [FULL, SLIDING], "head_dim": 16}),
    "ministral3": ("Ministral3", {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    "gemma2": (
        "Gemma2",
        {
            "sliding_window": WINDOW,
            "head_dim": 16,
            "query_pre_attn_scalar": 24,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
    ),
    # The later layers share K and V, and both halves repeat, so that each is a scan.
    "gemma4": (
        "Gemma4",
        _GEMMA4
        | {
            "num_hidden_layers": 8,
            "layer_types": [SLIDING, FULL] * 4,
            "num_kv_shared_layers": 4,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 20,
        },
    ),
    "gemma4-moe": (
        "Gemma4",
        _GEMMA4
        | {
            "layer_types": [SLIDING, FULL],
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "gemma4-unified": ("Gemma4Unified", _GEMMA4 | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True}),
    "deepseek-v2": ("DeepseekV2", _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("DeepseekV3", _DEEPSEEK | {"q_lora_rank": 20, "attention_bias": True}),
}


def make_family(folder, name, **settings):
    family, usual = DECODERS[name]
    # torch gives no gradient to the padding token's row, and the tests' tokens leave out only 0.
    return make_checkpoint(folder, family, **{"tokenizer": False, "pad_token_id": 0} | usual | settings)
