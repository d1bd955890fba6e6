"""Runs one sequence through transformers on the CPU. It is a script for a process of its own.

Nothing imports it, since torch's CUDA libraries clash with JAX's, and it imports nothing of mirjax. Its arguments are a
JSON file with the task, and the `.npz` file to write. `comparison.py` is the other side.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

_JITTER = 2**-21


def _load(task: dict[str, Any], dtype: str) -> Any:
    where = {"revision": task["revision"], "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(task["base"], **where)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # transformers would pick the factors by the sequence's length.
        rope["short_factor"] = rope["long_factor"] = rope["short_factor" if task["short_rope"] else "long_factor"]
    if not task["generates"]:
        kind = transformers.AutoModelForSequenceClassification if task["classifies"] else transformers.AutoModel
    elif config.is_encoder_decoder:
        kind = transformers.AutoModelForSeq2SeqLM
    elif type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        kind = transformers.AutoModelForImageTextToText
    else:
        kind = transformers.AutoModelForCausalLM
    # Only the eager code has every option, such as a soft cap, and takes every size.
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = kind.from_pretrained(task["base"], config=config, dtype=dtype, **eager, **where)
    if task["adapter"]:
        model.load_adapter(task["adapter"])
    return model.eval()


def _run(model: Any, task: dict[str, Any]) -> dict[str, Any]:
    prompt, output = torch.tensor([task["prompt"]]), torch.tensor([task["output"]], dtype=torch.long)
    if not task["generates"]:
        if not task["classifies"]:
            return {"embedding": model(input_ids=prompt).last_hidden_state[0].float().mean(0)}
        result = model(input_ids=prompt, output_hidden_states=True)
        return {"embedding": result.hidden_states[-1][0].float().mean(0), "labels": result.logits[0].float()}
    if model.config.is_encoder_decoder:
        logits, targets = model(input_ids=prompt, labels=output).logits[0], output[0]
        states: Any = ()
    else:
        tokens = torch.cat([prompt, output], 1)
        result = model(input_ids=tokens[:, :-1], output_hidden_states=True, use_cache=False)
        logits, targets, states = result.logits[0], tokens[0, 1:], result.hidden_states
    logprobs = logits.float().log_softmax(-1).gather(1, targets[:, None])[:, 0]
    return {"logprobs": logprobs} | {str(layer): each[0].float() for layer, each in enumerate(states)}


def _rounded(model: Any, task: dict[str, Any]) -> Any:
    """A model whose distance from the float32 one shows how much rounding in the engine's dtype explains.

    In float32, each weight moves by a few units in the last place, which is what rounding in a matmul amounts to.
    """
    if task["dtype"] != "float32":
        return _load(task, task["dtype"])
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.mul_(1 + _JITTER * torch.randn(weight.shape, generator=generator))
    return model


def _main(task_file: str, result_file: str) -> None:
    task = json.loads(Path(task_file).read_text(encoding="utf-8"))
    with torch.no_grad():
        model = _load(task, "float32")
        arrays = {f"exact/{name}": values.numpy() for name, values in _run(model, task).items()}
        arrays |= {f"rounded/{name}": values.numpy() for name, values in _run(_rounded(model, task), task).items()}
    np.savez(result_file, version=transformers.__version__, **arrays)


if __name__ == "__main__":
    import torch
    import transformers

    _main(*sys.argv[1:])
