"""The rule of a sliding context as one dense attention function inside transformers' own model."""

import transformers

from support.judge import needs_torch


@needs_torch
def sliding_logprobs(model, tokens, context, keep):
    """The log-probability of each token but the first."""
    import torch

    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32", attn_implementation="eager")
    rope = network.model.rotary_emb
    frequencies = (rope.inv_freq if hasattr(rope, "inv_freq") else rope.full_attention_inv_freq).double()
    t = torch.arange(len(tokens))[:, None]
    p = t.T

    def attention(module, q, k, v, mask, scaling, sliding_window=None, **_):
        q, (k, v) = q.double(), (each.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores, visible = q @ k.mT, t - p < (sliding_window or context - keep)
        if not sliding_window:
            # Turns each query back from t to min(t, context - 1).
            turned = torch.complex(*q.chunk(2, -1)) * torch.exp(1j * (t.clamp(max=context - 1) - t) * frequencies)
            scores = torch.where(p < keep, torch.cat([turned.real, turned.imag], -1) @ k.mT, scores)
            visible |= p < keep
        scores = (scores * scaling).masked_fill(~visible | (p > t), -torch.inf)
        sinks = getattr(module, "sinks", torch.tensor([-torch.inf])).double()[:, None, None]
        weights = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
        return (weights @ v).float().transpose(1, 2), None

    transformers.AttentionInterface.register("sliding", attention)
    network.config._attn_implementation = "sliding"
    with torch.no_grad():
        logprobs = network(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return logprobs[torch.arange(len(tokens) - 1), tokens[1:]].numpy()
