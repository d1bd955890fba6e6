"""A family from a user's own script: the one in docs/guides/custom-models.md, run as it stands there."""

import re
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import mirjax
from mirjax.models import read_llama, registry
from support.checkpoints import make_checkpoint
from support.engines import engine, greedy, random_prompts
from support.oracle import assert_same_answer, sequence_logprobs

DOCS = (Path(__file__).parents[2] / "docs" / "guides" / "custom-models.md").read_text(encoding="utf-8")
(SCRIPT,) = (code for code in re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL) if "register_model" in code)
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


def test_a_name_in_use_is_taken_over_only_on_request(tiny):
    mirjax.register_model("Own", read_llama)
    for name in ("Own", "LlamaForCausalLM"):
        with pytest.raises(mirjax.InvalidArgumentError, match=f"{name} is registered already"):
            mirjax.register_model(name, lambda settings: {})
    mirjax.register_model("LlamaForCausalLM", lambda settings: {}, replace=True)
    with pytest.raises(mirjax.InvalidArgumentError, match="read must give a ModelConfig"):
        engine(tiny)


@pytest.mark.parametrize("arguments", [(7, read_llama), ("Own", "llama"), ("Own", read_llama, nnx.Module)])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(mirjax.InvalidArgumentError, match="must be"):
        mirjax.register_model(*arguments)
