"""Adapters that peft makes, what peft answers with them, and torch's other ways to store weights."""

import contextlib
import dataclasses
import json
import shlex
import shutil
import warnings
from unittest import mock

import transformers

from support.judge import needs_torch

TOKENS = [5, 3, 200, 7, 299, 4, 90, 3]


def _model(folder, **options):
    architecture = json.loads((folder / "config.json").read_text())["architectures"][0]
    return getattr(transformers, architecture).from_pretrained(folder, **options)


def _outputs(model):
    import torch

    tokens = torch.tensor([TOKENS])
    targets = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model.eval()(input_ids=tokens, **targets)[0][0].float().numpy()


@needs_torch
def make_adapter(folder, base, *, vocab=None, seed=0, kind="LoraConfig", **fields):
    """Saves an adapter with every trained parameter changed. Returns peft's unmerged logits for `TOKENS`."""
    import peft
    import torch

    torch.manual_seed(seed)
    model = _model(base, dtype=torch.float32)
    if vocab:
        model.resize_token_embeddings(vocab, mean_resizing=False)
    defaults = {"r": 2, "lora_alpha": 3, "target_modules": ["q_proj", "down_proj"]} if kind == "LoraConfig" else {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = peft.get_peft_model(model, getattr(peft, kind)(**defaults | fields))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(folder)
    return _outputs(model)


@needs_torch
def transformers_outputs(folder):
    """The logits for `TOKENS`, or the hidden states of a model with no head."""
    return _outputs(_model(folder))


@needs_torch
def hidden_states(folder):
    return _outputs(transformers.AutoModel.from_pretrained(folder))


@needs_torch
def lora_fields():
    """Each field of peft's config, and whether peft marks it as a variant with its own forward pass."""
    import peft

    return {field.name: "is_lora_variant" in field.metadata for field in dataclasses.fields(peft.LoraConfig)}


@needs_torch
def pickle_weights(folder):
    """Replaces each safetensors file with what earlier releases wrote, which includes a tied head."""
    import torch
    from safetensors.torch import load_file

    def renamed(text):
        return text.replace(".safetensors", ".bin").replace('"model-', '"pytorch_model-')

    for path in list(folder.glob("*.safetensors")):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        if path.name == "model.safetensors":
            tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        torch.save(tensors, folder / renamed(path.name if "adapter" in path.name else f"pytorch_{path.name}"))
        path.unlink()
    if (index := folder / "model.safetensors.index.json").exists():
        (folder / "pytorch_model.bin.index.json").write_text(renamed(index.read_text()))
        index.unlink()
    return folder


def beside(base, adapter, folder):
    """One folder with a model and an adapter for it."""
    shutil.copytree(base, folder)
    return shutil.copytree(adapter, folder, dirs_exist_ok=True)


@needs_torch
def run_python_command(command):
    """Runs `python -c ...` in this process, which has imported torch already."""
    python, flag, program, *arguments = shlex.split(command)
    assert (python, flag) == ("python", "-c")
    with contextlib.chdir("."), mock.patch("sys.argv", [flag, *arguments]):
        exec(program, {})
