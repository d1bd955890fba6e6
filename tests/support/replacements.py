"""Checkpoints with parts that mirjax does not run, and what transformers' Auto class makes of a folder."""

import transformers

from support.judge import needs_torch


@needs_torch
def save_reward_model(folder, base):
    transformers.AutoModelForSequenceClassification.from_pretrained(base, pad_token_id=0).save_pretrained(folder)
    return folder


@needs_torch
def causal_lm_state(folder):
    """The state of the class that `model_type` names. No tensor may be missing."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}
