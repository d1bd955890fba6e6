"""What a config leaves out takes transformers' default, and what cannot be honoured is refused by name."""

import jax.numpy as jnp
import pytest
import transformers

import mirjax
from mirjax.models import Decoder, Settings, model_config
from support.checkpoints import SIZES

GEMMA_3_4B = {
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}
BARE = {name: value for name, value in SIZES.items() if name != "max_position_embeddings"}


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
    model = Decoder(read(model_type, **SIZES | settings), jnp.dtype("float32"), scan_layers=True)
    assert [(spec.window, spec.layers) for spec in model.cache_specs] == specs


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention must be false"),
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
        ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp4"}}, "quantized with mxfp4"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers must be a list"),
        ("qwen3_moe", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types must be absent"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 2}, "use_sliding_window must be true"),
        ("mistral", {"num_hidden_layers": 10**9}, "num_hidden_layers must be at most"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(model_type, settings, message):
    with pytest.raises(mirjax.CheckpointError, match=message):
        read(model_type, **SIZES | settings)
