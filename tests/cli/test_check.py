"""`mirjax doctor --check` compares a model with transformers, and names the first layer that differs."""

import sys

import pytest

import mirjax
from mirjax.cli.main import main
from mirjax.models import registry
from support.adapters import make_adapter
from support.checkpoints import make_checkpoint
from support.classifiers import make_reward_model
from support.encoder_checkpoints import make_bert_checkpoint, make_t5_checkpoint
from support.engines import SMALL
from support.families import make_family
from support.marks import redundant
from support.oracle import PYTHIA

pytestmark = pytest.mark.slow
# A family of the user's own, whose third block has a fault.
FAULTY = """
import mirjax
from mirjax.models import Block, Decoder, read_llama


class FaultyBlock(Block):
    def __call__(self, x, place, memory):
        x, memory = super().__call__(x, place, memory)
        return x * (1 + 0.01 * (place.number == 2)), memory


class Faulty(Decoder):
    block = FaultyBlock


mirjax.register_model("LlamaForCausalLM", read_llama, Faulty, replace=True)


def get_config():
    return {}
"""


def check(capsys, model, *flags):
    small = (f"--config.{name}={value}" for name, value in (SMALL | {"max_num_seqs": 1}).items())
    status = main(["doctor", f"--model={model}", "--check", *small, "--prompt_tokens=30", *flags])
    return status, "".join(capsys.readouterr())


def test_it_names_the_first_layer_of_a_users_family_that_differs(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "_REGISTERED", {})
    (tmp_path / "family.py").write_text(FAULTY)
    model = make_checkpoint(tmp_path / "model", num_hidden_layers=4)
    status, output = check(capsys, model, f"--config={tmp_path / 'family.py'}")
    assert status == 1 and "DIFFERS first in layer 2: its relative error is 0.01," in output


@pytest.mark.redundant
def test_it_names_a_classifiers_head_that_differs(tmp_path, capsys, monkeypatch):
    classify = mirjax.LLM.classify
    monkeypatch.setattr(mirjax.LLM, "classify", lambda llm, prompts: classify(llm, prompts) * 1.01)
    status, output = check(capsys, make_reward_model(tmp_path))
    assert status == 1 and "DIFFERS first in the classifier's head: its relative error is 0.01," in output


def with_adapter(folder):
    make_adapter(folder / "adapter", make_checkpoint(folder / "base"))
    return folder / "adapter"


def with_long_rope(folder):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [3.0] * 3}
    return make_family(folder, "phi3", rope_scaling=rope, original_max_position_embeddings=128)


@pytest.mark.parametrize(
    ("make", "flags"),
    [
        redundant(lambda folder: make_family(folder, "gemma4"), [], id="gemma4"),
        redundant(lambda folder: make_family(folder, "gpt2"), ["--config.dtype=bfloat16"], id="bfloat16"),
        redundant(with_long_rope, [], id="longrope"),
        redundant(make_checkpoint, ["--config.deterministic"], id="deterministic"),
        redundant(with_adapter, [], id="adapter"),
        redundant(make_t5_checkpoint, [], id="t5"),
        redundant(make_bert_checkpoint, ["--config.max_num_batched_tokens=64"], id="bert"),
        redundant(make_reward_model, [], id="reward model"),
    ],
)
def test_a_right_model_agrees(tmp_path, capsys, make, flags):
    status, output = check(capsys, make(tmp_path), *flags)
    assert status == 0 and "agrees, with relative errors of at most" in output


@pytest.mark.redundant
@pytest.mark.real_model
@pytest.mark.parametrize(
    ("dtype", "expected"), [("float32", (0, "agrees")), ("bfloat16", (1, "INCONCLUSIVE from layer"))]
)
def test_a_model_that_magnifies_rounding_agrees_only_where_a_fault_would_show(capsys, dtype, expected):
    status, output = check(capsys, PYTHIA, f"--config.dtype={dtype}", "--prompt_tokens=128")
    assert status == expected[0] and expected[1] in output


@pytest.mark.redundant
def test_a_model_that_transformers_cannot_run_is_an_error_with_its_cause(tiny, tmp_path, capsys):
    status, output = check(capsys, mirjax.convert(tiny, tmp_path / "orbax", progress=False))
    assert status == 1 and "transformers cannot run this model" in output and "model.safetensors" in output


@pytest.mark.parametrize(
    ("flag", "message"), [("--target=h100", "give one"), ("--config.quantization=int8", "takes no quantization")]
)
def test_what_cannot_be_compared_is_refused_at_once(capsys, flag, message):
    status, output = check(capsys, "absent", flag)
    assert status == 2 and message in output


def test_without_torch_it_says_how_to_get_it(capsys, monkeypatch):
    monkeypatch.delenv("TORCH_PYTHON", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    status, output = check(capsys, "absent")
    assert status == 2 and "--check needs torch" in output
    monkeypatch.setenv("TORCH_PYTHON", "no-such-python")
    status, output = check(capsys, "absent")
    assert status == 2 and "TORCH_PYTHON is no-such-python, which is no program" in output
