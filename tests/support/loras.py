"""What transformers with peft answers, with an adapter that stays apart from its base."""

import functools
import warnings

import numpy as np
import transformers

from support.judge import needs_torch
from support.oracle import reference


@functools.lru_cache(maxsize=4)
def _with_peft(base, adapter):
    import peft

    if adapter is None:
        return reference(base)
    config = transformers.AutoConfig.from_pretrained(base)
    model = getattr(transformers, config.architectures[0]).from_pretrained(base, attn_implementation="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def _logprobs(model, tokens, temperature=1.0):
    import torch

    ids = torch.tensor(list(map(int, tokens)))
    return (model(input_ids=ids[None]).logits[0, :-1] / temperature).log_softmax(-1), ids[1:]


@needs_torch
def peft_logprobs(base, adapter, tokens):
    """The log-probability of each token after the first, and the highest at each of those positions."""
    logprobs, targets = _logprobs(_with_peft(base, adapter), tokens)
    return logprobs.gather(1, targets[:, None])[:, 0].detach().numpy(), logprobs.max(1).values.detach().numpy()


def assert_as_with_peft(base, adapter, completion, tolerance=1e-4):
    """A greedy completion has peft's tokens and log-probabilities."""
    assert completion.error is None
    picked, best = peft_logprobs(base, adapter, completion.prompt_token_ids + completion.token_ids)
    count = len(completion.token_ids)
    np.testing.assert_allclose(completion.logprobs, picked[-count:], atol=tolerance, rtol=0)
    assert (best - picked)[-count:].max() <= tolerance


@needs_torch
def peft_gradients(base, adapter, sequences, cotangents, temperature):
    """Each sequence's log-probabilities, and their weighted sum's gradient by the adapter's names."""
    import torch

    model, found = _with_peft(base, adapter), []
    model.zero_grad()
    for tokens, cotangent in zip(sequences, cotangents, strict=True):
        logprobs, targets = _logprobs(model, tokens, temperature)
        picked = logprobs.gather(1, targets[:, None])[:, 0]
        (picked * torch.tensor(cotangent[1:])).sum().backward()
        found.append(np.pad(picked.detach().numpy(), (1, 0)))
    named = model.named_parameters()
    return found, {name.replace(".default", ""): each.grad.numpy() for name, each in named if each.grad is not None}


@needs_torch
def transformers_routing(folder, tokens):
    """Each token's experts in every layer, in ascending order."""
    import torch

    model = reference(folder)
    with torch.no_grad():
        logits = model(torch.tensor([list(tokens)]), output_router_logits=True).router_logits
    return np.sort(torch.stack(logits, 1).topk(model.config.num_experts_per_tok).indices.numpy(), -1)
