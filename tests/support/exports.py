"""transformers as the judge of the folders that `convert` writes."""

import json

import numpy as np
import transformers
from safetensors.numpy import load_file

from support.checkpoints import END, START, byte_tokenizer, randomize
from support.judge import needs_torch

TOKENS = [START, *range(3, 40, 3), END]


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def stored_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def _load(folder, **options):
    config = read_config(folder)
    if "quantization_config" in config:
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    return getattr(transformers, config["architectures"][0]).from_pretrained(folder, **options)


@needs_torch
def as_transformers_loads(folder):
    """The logits, or the hidden states of a model with no head, and its whole state. Every key must be in place."""
    import torch

    model, report = _load(folder, dtype="float32", attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    inputs = {"input_ids": torch.tensor([TOKENS])}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        outputs = model.float().eval()(**inputs)[0][0].numpy()
    return outputs, {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def assert_loads_the_same(folder, original):
    (outputs, state), (expected_outputs, expected_state) = map(as_transformers_loads, (folder, original))
    np.testing.assert_equal(state, expected_state)
    np.testing.assert_allclose(outputs, expected_outputs, atol=1e-5, rtol=0, equal_nan=False)


@needs_torch
def loaded_dtype(folder):
    """The dtype that transformers chooses by default."""
    return str(_load(folder).dtype).removeprefix("torch.")


@needs_torch
def save_decoder_with_no_head(folder, original):
    model = transformers.AutoModel.from_pretrained(original)
    randomize(model, 1).save_pretrained(folder)
    return folder


@needs_torch
def save_with_adapter(folder, merged, original):
    """Writes the original with a LoRA adapter beside it, and into `merged` what peft makes of the two."""
    import peft
    import torch

    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    model.save_pretrained(folder)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    adapted.merge_and_unload().save_pretrained(merged)


def save_named_templates(folder, templates):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder)
