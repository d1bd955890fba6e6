"""What a config leaves out takes transformers' default, and what cannot be honoured is refused by name."""

import copy

import pytest
import transformers

import mirjax
from mirjax.models import Settings, empty_model, model_config
from support.checkpoints import SIZES

GEMMA_3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}
BARE = {name: value for name, value in SIZES.items() if name != "max_position_embeddings"}
TOWER = {"depth": 1, "out_hidden_size": 48}


def read(model_type, **settings):
    return model_config(Settings({"model_type": model_type} | settings))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("gpt_oss", BARE),
        ("mistral", BARE),
        ("gemma3_text", {}),
        ("gemma3", {"text_config": GEMMA_3_4B}),
        ("qwen3_moe", BARE | {"use_sliding_window": True}),
        ("qwen2", BARE | {"use_sliding_window": True, "num_hidden_layers": 30}),
        ("qwen3", BARE | {"use_sliding_window": True, "max_window_layers": 0}),
    ],
)
def test_omitted_settings_take_the_defaults_of_transformers(model_type, settings):
    config = read(model_type, **settings)
    assert any(layer.window for layer in config.layers)
    assert config == read(**transformers.AutoConfig.for_model(model_type, **settings).to_dict())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_next", {}),
        ("qwen3_next", {"rope_theta": 1e7, "partial_rotary_factor": 0.5, "full_attention_interval": 3}),
        ("qwen3_5_text", {}),
        ("qwen3_5_moe_text", {}),
        ("qwen3_5", {"text_config": {"tie_word_embeddings": True}, "vision_config": {"out_hidden_size": 4096}}),
        ("qwen3_5_moe", {"text_config": {}, "vision_config": {"out_hidden_size": 2048}}),
        ("idefics3", {"text_config": {"tie_word_embeddings": True, "vocab_size": 130000}, "scale_factor": 7}),
        ("smolvlm", {"text_config": {}, "vision_config": {"image_size": 64}, "image_token_id": 5}),
    ],
)
def test_hybrid_and_image_models_take_the_defaults_of_transformers(model_type, settings):
    config = read(model_type, **settings)
    theirs = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    assert config == read(**theirs.to_dict())
    assert (config.tied_head, config.vision is not None) == (theirs.tie_word_embeddings, "text_config" in settings)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {}) for name in ("llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_moe", "gpt_oss", "t5")),
        *((name, {}) for name in ("bert", "roberta", "xlm-roberta")),
        ("qwen3", {"num_attention_heads": 64}),
        ("qwen3_moe", {"num_experts": 16, "num_local_experts": 32}),
        ("gpt_oss", {"num_experts": 16, "num_local_experts": 32}),
        ("t5", {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3, "head_dim": 8}),
        ("t5", {"feed_forward_proj": "gated-silu"}),
        ("qwen3_5", {"text_config": {}, "vision_config": {"out_hidden_size": 4096, "num_attention_heads": 8}}),
        ("gemma3_text", {"use_bidirectional_attention": True, "sliding_window": 513}),
    ],
)
def test_sizes_and_aliases_are_read_as_transformers_reads_them(model_type, settings):
    theirs = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))
    assert read(model_type, **settings) == read(**theirs.to_dict())


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": True, "is_decoder": False, "attention_chunk_size": None, "per_layer_config": {}},
        {"sliding_window": 256},
        {"sliding_window": 8, "layer_types": ["full_attention"] * 2},
        {"a_vendors_key": {"of": "any kind"}, "auto_map": {"AutoConfig": "configuration.Config"}},
    ],
)
def test_a_key_that_changes_nothing_is_accepted(settings):
    assert read("llama", **SIZES | settings) == read("llama", **SIZES)


@pytest.mark.parametrize(("architecture", "vision"), [("ForCausalLM", TOWER), ("ForConditionalGeneration", None)])
def test_qwen3_5_may_be_for_text_alone(architecture, vision):
    values = {"model_type": "qwen3_5", "architectures": [f"Qwen3_5{architecture}"], "text_config": {}}
    assert empty_model(Settings(values | {"vision_config": vision})).encoder is None


@pytest.mark.parametrize(
    ("model_type", "settings", "specs"),
    [
        ("mistral", {"sliding_window": None}, [(None, 2)]),
        ("mistral", {"layer_types": ["sliding_attention", "full_attention"]}, [(None, 1), (4096, 1)]),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, [(None, 2)]),
        ("qwen2", {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0}, [(None, 2)]),
        ("gemma3_text", {"num_hidden_layers": 62}, [(None, 10), (4096, 52)]),
    ],
)
def test_cache_specs_count_the_layers_of_each_window(model_type, settings, specs):
    model = empty_model(Settings({"model_type": model_type} | SIZES | settings))
    assert [(spec.window, spec.layers) for spec in model.cache_specs] == specs


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping must be null"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping must be null"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation must be gelu_pytorch_tanh"),
        ("gemma3_text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters must be split"),
        ("gemma3_text", {"rope_scaling": {"factor": 8.0}}, "rope_type must be given with a factor"),
        ("gemma3", {"text_config": "small"}, "text_config must be an object"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types must be .* each of the 2 layers"),
        ("gpt_oss", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types must be"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window must be a positive integer"),
        ("gpt_oss", {"num_local_experts": 3}, "num_experts_per_tok must be at most the 3 experts"),
        ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "hidden_size must be a multiple of 32"),
        ("gpt_oss", {"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ("gpt_oss", {"quantization_config": {"quant_method": "fp8"}}, "in floats or in mxfp4"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp4"}}, "quantized with mxfp4"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types must be absent"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window must be true"),
        ("mistral", {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor must be 1"),
        ("qwen3_next", {}, "layer_types must be a list with at least one full_attention layer"),
        ("qwen3_next", {"layer_types": ["full_attention", "sliding_attention"]}, "must be .* or linear_attention"),
        ("qwen3_next", {"linear_num_key_heads": 5}, "linear_num_key_heads must be a divisor of the 32"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim must be at least 2"),
        ("qwen3_next", {"head_dim": 12}, "partial_rotary_factor must be .* whole pairs"),
        ("qwen3_next", {"partial_rotary_factor": 2}, "partial_rotary_factor must be a share"),
        ("qwen3_next", {"num_hidden_layers": 4, "is_causal": False}, "is_causal must be true .* recurrent layers"),
        ("gpt_oss", {"is_causal": False}, "is_causal must be true in a model with attention sinks"),
        ("qwen2", {"is_causal": None}, "is_causal must be true or false"),
        ("bert", {"is_causal": True}, "is_causal must be false"),
        ("gemma3", {"text_config": {}, "is_causal": False}, "is_causal must be absent here; move it into text_config"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention must be false"),
        ("gemma3_text", {"use_bidirectional_attention": True, "is_causal": True}, "is_causal must be false"),
        ("gemma3", {"text_config": {"quantization_config": {"quant_method": "gptq"}}}, "quantized with gptq"),
        ("llama", {"sliding_window": 8}, "sliding_window must be null in a Llama"),
        ("llama", {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config must be absent"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size must be absent"),
        ("llama", {"configuration_files": ["config.4.0.0.json"]}, "configuration_files must be absent"),
        ("llama", {"is_encoder_decoder": True}, "is_encoder_decoder must be false"),
        ("qwen2", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters must be one set"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(model_type, settings, message):
    with pytest.raises(mirjax.CheckpointError, match=message):
        read(model_type, **SIZES | settings)


@pytest.mark.parametrize(
    ("model_type", "section", "settings", "message"),
    [
        ("qwen3_5", "text_config", {"rope_parameters": {"mrope_section": [1, 2]}}, "mrope_section must be a list"),
        ("qwen3_5", "text_config", {"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved must be true"),
        ("qwen3_5", "vision_config", {"out_hidden_size": 50}, "out_hidden_size must be 48"),
        ("qwen3_5", "vision_config", {"num_heads": 64}, "num_heads must be .* a multiple of 4"),
        ("qwen3_5", "vision_config", {"num_position_embeddings": 24}, "num_position_embeddings must be a square"),
        ("qwen3_5", "vision_config", {"deepstack_visual_indexes": [0]}, "deepstack_visual_indexes must be empty"),
        ("qwen3_5", "vision_config", {"hidden_act": "silu"}, "hidden_act must be gelu_pytorch_tanh"),
        ("qwen3_5", "vision_config", {"patch_size": [4, 8]}, "patch_size must be a positive integer"),
        ("qwen3_5", "vision_config", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type must be axial"),
        ("qwen3_5", None, {"image_token_id": 300}, "image_token_id must be one of the 300 token ids"),
        ("qwen3_5", "text_config", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config must be absent"),
        ("smolvlm", "text_config", {"is_causal": False}, "is_causal must be true in a model with an image encoder"),
        ("smolvlm", "text_config", {"model_type": "qwen2"}, "model_type must be llama"),
        ("smolvlm", "vision_config", {"num_attention_heads": 5}, "num_attention_heads must be a divisor"),
        ("smolvlm", "vision_config", {"num_channels": 1}, "num_channels must be 3"),
        ("smolvlm", "vision_config", {"image_size": 16}, "image_size must be at least a patch"),
        ("smolvlm", None, {"scale_factor": 2}, "scale_factor must be a divisor of the 7 patches"),
    ],
)
def test_a_bad_setting_of_an_image_model_is_named_with_its_section(model_type, section, settings, message):
    text = SIZES | {"num_hidden_layers": 4}
    good = {"text_config": text, "vision_config": TOWER, "image_token_id": 5, "scale_factor": 1}
    with pytest.raises(mirjax.CheckpointError, match=f"json, {section}.{message}" if section else f"json, {message}"):
        read(model_type, **good | ({section: good[section] | settings} if section else settings))
