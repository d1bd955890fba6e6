"""Snapshots and batch outputs store a digest of the model's config, so it must stay what the first release computed."""

import pytest

from mirjax.checkpoints.fingerprint import config_digest
from mirjax.models import Settings, empty_model

SIZES = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
}
DIGESTS = {
    "LlamaForCausalLM": "1b6e1da402765dcd56a2e79273b08ca9",
    "MistralForCausalLM": "0e1f6585a1747a151cad4a2ac78da2f4",
    "Qwen2ForCausalLM": "12e10e0a4ffd4f8f2a6f3e8481da759a",
    "Qwen3ForCausalLM": "ee036d4a34372a381c247a7caec15c9a",
    "Qwen3MoeForCausalLM": "a0f7d0db5941ae620a2d5dc9b060a081",
    "Qwen3NextForCausalLM": "59a1e64cdc9f7c803358c6ebbef1701d",
    "Qwen3_5ForCausalLM": "d59768934a48cd9c27395dd57a9abded",
    "Qwen3_5MoeForCausalLM": "97796a4097ffdcec40559eb730a632a9",
    "Gemma3ForCausalLM": "3c96f85b5da437596735d50da3dc4e11",
    "GptOssForCausalLM": "c827e4566966ce4c4d645a7742c1e6cf",
    "BertModel": "376ace72007da73f0d5ba8b6308e413c",
}


@pytest.mark.parametrize("architecture", DIGESTS)
def test_a_config_has_the_digest_that_stored_files_expect(architecture):
    model = empty_model(Settings(SIZES | {"architectures": [architecture]}))
    assert config_digest(model, model.config).hex() == DIGESTS[architecture]
