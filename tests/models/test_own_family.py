"""Families from a user's script, two of which run as they stand in docs/guides/custom-models.md."""

import dataclasses
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file
from scipy.special import log_softmax

import mirjax
from mirjax.models import Axis, Block, Decoder, Layer, Settings, empty_model, read_llama, registry
from support.checkpoints import SIZES, make_checkpoint
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer, sequence_logprobs

DOCS = (Path(__file__).parents[2] / "docs" / "guides" / "custom-models.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)
SCRIPT, LATENT_SCRIPT = (code for code in EXAMPLES if "mirjax.register_model(" in code)
FACTORS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0}


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "_REGISTERED", {})


def test_granite_runs_in_an_engine_and_alone_after_its_cell_was_run_twice(tmp_path):
    folder, prompts = make_checkpoint(tmp_path, "Granite", tokenizer=False, **FACTORS), random_prompts(9, 14)
    with pytest.raises(mirjax.CheckpointError, match=r"GraniteForCausalLM is not supported.*register_model"):
        engine(folder)
    for _ in range(2):
        exec(SCRIPT, {"__name__": "__main__"})
    assert_same_answer(folder, engine(folder, tensor_parallel_size=2).generate(prompts, greedy(4)))
    logits = nnx.jit(lambda model: model(prompts[0]))(mirjax.load_model(folder, progress=False))
    np.testing.assert_allclose(log_softmax(logits, -1), sequence_logprobs(folder, prompts[0]), atol=1e-4)


def test_a_family_composes_other_norms_attention_and_tensor_names(tmp_path):
    folder, prompts = make_checkpoint(tmp_path, "GPTNeoX", hidden_size=64, tokenizer=False), random_prompts(9, 14)
    runpy.run_path(str(Path(__file__).with_name("gpt_neox.py")))
    assert_same_answer(folder, engine(folder, tensor_parallel_size=2).generate(prompts, greedy(4)))
    model = mirjax.load_model(folder, progress=False)
    logits = nnx.jit(lambda model: model(prompts[0]))(model)
    np.testing.assert_allclose(log_softmax(logits, -1), sequence_logprobs(folder, prompts[0]), atol=1e-4)
    assert dict(mirjax.tensors_of(model)).keys() == load_file(folder / "model.safetensors").keys()


@pytest.mark.redundant
def test_a_family_may_have_latent_attention(tmp_path):
    sizes = {"kv_lora_rank": 16, "q_lora_rank": 20, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
    folder = make_checkpoint(tmp_path, "Youtu", tokenizer=False, num_key_value_heads=4, **sizes)
    exec(LATENT_SCRIPT, {"__name__": "__main__"})
    assert_same_answer(folder, engine(folder, tensor_parallel_size=2).generate(random_prompts(9, 14), greedy(4)))


def test_a_family_may_have_learned_positions_in_place_of_rope(tmp_path):
    """The reference is a Llama whose RoPE does not rotate, with the same table added to its input."""
    import torch
    import transformers

    class Learned(Decoder):
        def setup(self, scope):
            super().setup(scope)
            self.table = scope.weight({"model.positions": (self.config.context, self.config.width)})

        def embed_tokens(self, tokens, positions, features):
            return super().embed_tokens(tokens, positions, features) + self.table[...][positions]

    def read(settings):
        config = read_llama(settings)
        return dataclasses.replace(config, layers=(Layer(rope=None),) * len(config.layers))

    folder, (prompt,) = make_checkpoint(tmp_path, tokenizer=False), random_prompts(14)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    reference.model.rotary_emb.inv_freq.zero_()
    table = np.random.default_rng(0).normal(size=(256, 48)).astype(np.float32)
    save_file(load_file(folder / "model.safetensors") | {"model.positions": table}, folder / "positions.tmp")
    (folder / "positions.tmp").replace(folder / "model.safetensors")
    mirjax.register_model("LlamaForCausalLM", read, Learned, replace=True)

    (completion,) = engine(folder).generate([prompt], greedy(4))
    tokens = torch.tensor([*prompt, *completion.token_ids])
    with torch.no_grad():
        inputs = reference.model.embed_tokens(tokens) + torch.from_numpy(table[: len(tokens)])
        expected = log_softmax(reference(inputs_embeds=inputs[None]).logits[0, -5:-1].numpy(), -1)
    np.testing.assert_allclose(completion.logprobs, expected[range(4), completion.token_ids], atol=1e-4)
    with pytest.raises(mirjax.InvalidArgumentError, match="absolute positions cannot slide"):
        engine(folder, context_overflow="slide")


def test_a_family_with_its_own_kind_of_layer_is_not_made_bidirectional():
    @dataclasses.dataclass(frozen=True)
    class Scaled(Layer):
        scale: float = 2.0

    mirjax.register_model("Own", lambda settings: dataclasses.replace(read_llama(settings), layers=(Scaled(None),)))
    with pytest.raises(mirjax.CheckpointError, match="is_causal must be true in a family with its own subclass"):
        empty_model(Settings(SIZES | {"architectures": ["Own"], "is_causal": False}))


def test_the_axes_of_a_familys_weights_limit_its_tensor_parallel_sizes():
    class TwoGates(Block):
        def __init__(self, scope, config, layer):
            super().__init__(scope, config, layer)
            self.gates = scope.weight({"gates": (Axis("heads", 2),)})

    class Gated(Decoder):
        block = TwoGates

    mirjax.register_model("Plain", read_llama)
    mirjax.register_model("Gated", read_llama, Gated)
    models = (empty_model(Settings(SIZES | {"architectures": [name]})) for name in ("Plain", "Gated"))
    assert [model.tensor_parallel_sizes() for model in models] == [[1, 2, 4], [1, 2]]


def test_a_name_of_the_users_is_taken_over_only_on_request_and_a_built_in_one_with_a_warning(tiny, caplog):
    mirjax.register_model("Own", read_llama)
    with pytest.raises(mirjax.InvalidArgumentError, match="Own is registered already"):
        mirjax.register_model("Own", lambda settings: {})
    mirjax.register_model("Olmo2ForCausalLM", read_llama)
    assert registry.FAMILIES["Olmo2ForCausalLM"].build is Decoder
    assert "your Olmo2ForCausalLM takes the place of the built-in one" in caplog.text
    mirjax.register_model("LlamaForCausalLM", lambda settings: {}, replace=True)
    with pytest.raises(mirjax.InvalidArgumentError, match="read must give a ModelConfig"):
        engine(tiny)


@pytest.mark.parametrize("arguments", [(7, read_llama), ("Own", "llama"), ("Own", read_llama, nnx.Module)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(mirjax.InvalidArgumentError, match="must be"):
        mirjax.register_model(*arguments)
