"""transformers as the judge of hook sites: its own values by forward hooks, and its forward pass with some replaced."""

import contextlib
from unittest import mock

import numpy as np

from support.judge import needs_torch
from support.oracle import reference


def _child(module, *names):
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


@needs_torch
def hooked_pass(model, tokens, patch=None, add=None, gradient_of=None):
    """Every site's value, and the log-probabilities after each token.

    `patch` is as in `SamplingParams`, with positions from 0. `add` has an array to add at each of some sites. With
    `gradient_of`, a token, the values are instead the gradients of its last log-probability.
    """
    import torch

    judge, seen = reference(model), {}

    def visit(site, value):
        """`value` is `[tokens, ...]`."""
        value = value.clone()
        if site in (add or {}):
            value += torch.tensor(add[site], dtype=torch.float32)
        for key, new in sorted((patch or {}).get(site, {}).items(), key=lambda item: isinstance(item[0], tuple)):
            new, position = torch.tensor(new, dtype=torch.float32), key[0] if isinstance(key, tuple) else key
            if site.endswith("attn_pattern"):
                value[key][..., : position + 1] = new[..., : position + 1] if new.ndim else new
            else:
                value[key] = new
        seen[site] = value
        if gradient_of is not None:
            value.retain_grad()
        return value

    def at_input(site, heads=None):
        def hook(module, inputs):
            value = inputs[0].reshape(len(tokens), *([heads, -1] if heads else [-1]))
            return visit(site, value).reshape(inputs[0].shape), *inputs[1:]

        return hook

    def at_output(site):
        def hook(module, inputs, output):
            value = output[0] if isinstance(output, tuple) else output
            value = visit(site, value.reshape(len(tokens), -1)).reshape(value.shape)
            return (value, *output[1:]) if isinstance(output, tuple) else value

        return hook

    # Eager attention passes its weights through dropout, which is the one place where they can be replaced.
    layer_now = []

    def dropout(value, *args, **kwargs):
        if value.ndim != 4:
            return value
        return visit(f"layers.{layer_now[-1]}.attn_pattern", value[0].transpose(0, 1)).transpose(0, 1)[None]

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.nn.functional, "dropout", dropout))
        stack.enter_context(torch.set_grad_enabled(gradient_of is not None))
        for number, block in enumerate(_child(judge.base_model, "layers", "h")):
            name, attention = f"layers.{number}.", _child(block, "self_attn", "attn", "attention", "linear_attn")
            heads = getattr(attention, "num_v_heads", judge.config.num_attention_heads)
            output = _child(attention, "o_proj", "c_proj", "dense", "out_proj")
            hooks = [
                block.register_forward_pre_hook(lambda *_, number=number: layer_now.append(number)),
                block.register_forward_pre_hook(at_input(name + "resid_pre")),
                output.register_forward_pre_hook(at_input(name + "head_out", heads)),
                attention.register_forward_hook(at_output(name + "attn_out")),
                block.register_forward_hook(at_output(name + "resid_post")),
            ]
            if (down := _child(block.mlp, "down_proj", "c_proj", "dense_4h_to_h")) is not None:
                hooks.append(down.register_forward_pre_hook(at_input(name + "mlp_act")))
            if getattr(block, "enable_moe_block", False):  # Gemma 4 sums its MLP and its experts in the block.
                hooks.append(block.post_feedforward_layernorm.register_forward_pre_hook(at_input(name + "mlp_out")))
            else:
                hooks.append(block.mlp.register_forward_hook(at_output(name + "mlp_out")))
            for hook in hooks:
                stack.callback(hook.remove)
        logprobs = judge(torch.tensor([list(tokens)]), use_cache=False).logits[0].log_softmax(-1)
        if gradient_of is not None:
            logprobs[-1, gradient_of].backward()
            judge.zero_grad()
    values = {site: (value if gradient_of is None else value.grad).numpy() for site, value in seen.items()}
    values |= {site: value.swapaxes(0, 1) for site, value in values.items() if site.endswith("attn_pattern")}
    return values, logprobs.detach().numpy()


def ran(completion):
    """The tokens that the model ran."""
    return completion.prompt_token_ids + completion.token_ids[:-1]


def assert_close(found, wanted, site=""):
    """Within 1e-4, on the scale of the site's values if they are larger than 1."""
    assert np.shape(found) == np.shape(wanted), site
    np.testing.assert_allclose(found, wanted, atol=1e-4 * max(np.abs(wanted).max(), 1), rtol=0, err_msg=site)


def assert_as_hooked(model, completion, patch=None, add=None):
    """The completion's log-probabilities, and all that it captured. Returns the judge's values."""
    assert completion.error is None
    values, logprobs = hooked_pass(model, ran(completion), patch, add)
    picked = logprobs[len(completion.prompt_token_ids) - 1 :][range(len(completion.token_ids)), completion.token_ids]
    np.testing.assert_allclose(completion.logprobs, picked, atol=1e-4, rtol=0)
    for site, found in (completion.activations or {}).items():
        assert_close(found, values[site], site)
    return values


def patches_everywhere(values, positions, seed=0):
    """A patch of every site in `values` at one of the positions: of a whole token, and of one head or channel."""
    generator, patch = np.random.default_rng(seed), {}
    for number, (site, value) in enumerate(values.items()):
        by_token = value.swapaxes(0, 1) if site.endswith("attn_pattern") else value
        whole, one = positions[number % len(positions)], positions[(number + 1) % len(positions)]
        # Weights stay on the keys that their query sees.
        changed = by_token * generator.uniform(0.5, 1.5, by_token.shape).astype(np.float32)
        patch[site] = {whole: changed[whole], (one, 1): changed[one, 1]}
    return patch
