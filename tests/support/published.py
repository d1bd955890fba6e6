"""The sizes of published models, as their `config.json` gives them."""

import copy

from support.checkpoints import GPT_OSS_20B

LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
SMALL = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
SMALL |= {"tie_word_embeddings": True}
MODELS = {"llama-8b": LLAMA_3 | LARGE, "llama-3b": LLAMA_3 | SMALL, "gpt-oss-20b": GPT_OSS_20B}
# The other sizes of Qwen3.5-9B are its family's defaults.
QWEN_TEXT = {"max_position_embeddings": 262144, "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}}
MODELS["qwen3.5-9b"] = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": QWEN_TEXT}
MODELS["qwen3.5-9b"] |= {"vision_config": {"out_hidden_size": 4096}}
MODELS["llama-70b"] = LLAMA_3 | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MODELS["llama-70b"] |= {"num_hidden_layers": 80}
MODELS["gpt-oss-120b"] = GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}
MODELS["gpt-oss-120b"] |= {"layer_types": ["sliding_attention", "full_attention"] * 18}
MODELS["qwen3-8b"] = LARGE | {"architectures": ["Qwen3ForCausalLM"], "vocab_size": 151936, "num_key_value_heads": 8}
MODELS["qwen3-8b"] |= {"intermediate_size": 12288, "num_hidden_layers": 36, "max_position_embeddings": 40960}
MODELS["qwen3-30b"] = {"architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 151936, "max_position_embeddings": 40960}
MODELS["qwen3-30b"] |= {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}
MODELS["qwen3-30b"] |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
MODELS["qwen3-30b"] |= {"moe_intermediate_size": 768, "norm_topk_prob": True}
MODELS["gemma3-12b"] = {"architectures": ["Gemma3ForCausalLM"], "hidden_size": 3840, "intermediate_size": 15360}
MODELS["gemma3-12b"] |= {"num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 8}
MODELS["gemma3-12b"] |= {"vocab_size": 262208, "sliding_window": 1024}
_GEMMA4 = {"architectures": ["Gemma4ForCausalLM"], "final_logit_softcapping": 30.0}
MODELS["gemma4-e2b"] = _GEMMA4 | {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
MODELS["gemma4-e2b"] |= {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
MODELS["gemma4-e2b"] |= {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
MODELS["gemma4-26b"] = _GEMMA4 | {"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16}
MODELS["gemma4-26b"] |= {"num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
MODELS["gemma4-26b"] |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
MODELS["gemma4-26b"] |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "max_position_embeddings": 262144}
MODELS["deepseek-v2-lite"] = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "first_k_dense_replace": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "max_position_embeddings": 163840,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "mscale": 0.707,
        "mscale_all_dim": 0.707,
        "original_max_position_embeddings": 4096,
    },
}


def cut_to(name, layers):
    """A model's config with only its first layers, or with all if that is None."""
    settings = copy.deepcopy(MODELS[name])
    if layers is not None:
        text = settings.get("text_config", settings)
        text["num_hidden_layers"] = layers
        if "layer_types" in text:
            text["layer_types"] = text["layer_types"][:layers]
    return settings
