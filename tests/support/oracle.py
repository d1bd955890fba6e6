"""transformers as the judge: one dense pass over the tokens that mirjax gave."""

import functools

import numpy as np
import transformers
from scipy.special import log_softmax

from support.judge import needs_torch

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"


@functools.lru_cache(maxsize=3)
def reference(model, dtype="float32"):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, **eager).eval()


@needs_torch
def dense_logits(model, completion, dtype="float32"):
    """The logits from which each generated token was to be picked."""
    import torch

    tokens = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    with torch.no_grad():
        return reference(model, dtype)(tokens, logits_to_keep=len(completion.token_ids)).logits[0].float().numpy()


@needs_torch
def sequence_logprobs(model, tokens, dtype="float32"):
    """The distribution after each of the tokens."""
    import torch

    with torch.no_grad():
        return reference(model, dtype)(torch.tensor([list(tokens)])).logits[0].float().log_softmax(-1).numpy()


def dense_logprobs(model, completion, dtype="float32"):
    return log_softmax(dense_logits(model, completion, dtype), -1)


@needs_torch
def assert_same_answer(model, completions, *, greedy=True):
    """Each log-probability is within the tolerance, and a greedy token is the likeliest but for a tie within it."""
    tolerance = 1e-3 if model in (REAL_MODEL, GPT2, PYTHIA) else 1e-4
    assert completions
    for completion in completions:
        assert completion.error is None
        expected = dense_logprobs(model, completion)
        picked = expected[np.arange(len(expected)), completion.token_ids]
        np.testing.assert_allclose(completion.logprobs, picked, atol=tolerance, rtol=0)
        if greedy:
            assert (expected.max(-1) - picked).max() <= tolerance


@needs_torch
def sixteen_bit_errors(model, completions, dtype):
    """The root mean square error against float32 of mirjax's log-probabilities, and of transformers' own."""
    ours, theirs = [], []
    for completion in completions:
        exact = dense_logprobs(model, completion)
        ours.append(log_softmax(completion.logits, -1) - exact)
        theirs.append(dense_logprobs(model, completion, dtype) - exact)
    return tuple(float(np.sqrt(np.mean(np.concatenate(errors) ** 2))) for errors in (ours, theirs))


@needs_torch
def processed_logprobs(params, logits, prompt, output, stop):
    """The distribution to sample from, by transformers' processors where it has them."""
    import torch

    x = torch.tensor(logits, dtype=torch.float64)[None]
    for token, value in (params.logit_bias or {}).items():
        x[0, token] += value
    window = params.penalty_window or 10**6
    x = transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)(
        torch.tensor([(prompt + output)[-window:]]), x
    )
    counts = torch.tensor(np.bincount(output[-window:], minlength=len(logits)))
    x = x - params.presence_penalty * (counts > 0) - params.frequency_penalty * counts
    if len(output) < params.min_tokens:
        x[0, stop] = -np.inf
    warpers = [transformers.TemperatureLogitsWarper(params.temperature)]
    warpers += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k > 0 else []
    warpers += [transformers.TopPLogitsWarper(params.top_p), transformers.MinPLogitsWarper(params.min_p)]
    return transformers.LogitsProcessorList(warpers)(None, x).log_softmax(-1)[0].numpy()


@needs_torch
def steered_pass(model, tokens, steering):
    """transformers' hidden states and log-probabilities, with a vector added to the input of some blocks."""
    import torch

    judge = reference(model)
    places = [*judge.model.layers, judge.model.norm]

    def adding(vector):
        return lambda module, inputs: (inputs[0] + torch.tensor(vector, dtype=torch.float32), *inputs[1:])

    hooks = [places[layer].register_forward_pre_hook(adding(vector)) for layer, vector in steering.items()]
    try:
        with torch.no_grad():
            output = judge(torch.tensor([list(tokens)]), output_hidden_states=True)
    finally:
        for hook in hooks:
            hook.remove()
    return [each[0].numpy() for each in output.hidden_states], output.logits[0].log_softmax(-1).numpy()


@needs_torch
def logits_and_gradients(model, sequences, cotangents):
    """Each sequence's logits, and the gradient of their sum under the cotangents, by transformers' parameter names."""
    import torch

    judge = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32", attn_implementation="eager")
    logits = [judge(torch.tensor(tokens)[None], use_cache=False).logits[0] for tokens in sequences]
    sum((each * torch.tensor(own)).sum() for each, own in zip(logits, cotangents, strict=True)).backward()
    return [each.detach().numpy() for each in logits], {name: p.grad.numpy() for name, p in judge.named_parameters()}


@needs_torch
def logprobs_over_kept_cache(old, new, tokens, computed):
    """Each later token's log-probability, if one model runs the first `computed` tokens and another takes its cache."""
    import torch

    ids = torch.tensor([tokens])
    with torch.no_grad():
        first = reference(old)(ids[:, :computed], use_cache=True)
        rest = reference(new)(ids[:, computed:-1], cache=first.cache)
    return torch.cat([first.logits, rest.logits], 1)[0].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].numpy()
