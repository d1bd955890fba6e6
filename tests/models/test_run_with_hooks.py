"""The sites of `load_model`'s model have transformers' values and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import mirjax
from support.engines import random_prompts
from support.families import DECODERS, make_family
from support.hook_oracle import assert_close, hooked_pass, patches_everywhere
from support.marks import redundant

pytestmark = pytest.mark.slow
TOKENS, OTHER = random_prompts(21, 21)


@pytest.mark.parametrize("family", [name if name == "gpt2" else redundant(name) for name in DECODERS])
def test_every_site_and_patch_and_the_gradient_at_every_site(tmp_path, family):
    folder = make_family(tmp_path, family)
    model, (clean, _) = mirjax.load_model(folder, dtype="float32"), hooked_pass(folder, TOKENS)
    patch = patches_everywhere(clean, [3, 11, 20])

    def metric(perturb, model):
        logits, activations = model.run_with_hooks(TOKENS, capture=list(clean), patch=patch, perturb=perturb)
        return jax.nn.log_softmax(logits)[-1, 7], (jax.nn.log_softmax(logits), activations)

    gradients, (logprobs, found) = jax.jit(jax.grad(metric, has_aux=True))(jax.tree.map(np.zeros_like, clean), model)
    wanted, wanted_logprobs = hooked_pass(folder, TOKENS, patch)
    assert_close(logprobs, wanted_logprobs)
    for site, gradient in hooked_pass(folder, TOKENS, patch, gradient_of=7)[0].items():
        assert_close(found[site], wanted[site], site)
        # A perturbation comes before the patch, and a weight counts only where its query can see.
        by_token = gradient.swapaxes(0, 1) if site.endswith("attn_pattern") else gradient
        for key in patch[site]:
            by_token[key] = 0
        assert_close(gradients[site], gradient * (clean[site] > 0) if site.endswith("pattern") else gradient, site)


def test_a_batch_takes_functions_and_whole_patches_and_has_gradients_in_both(tiny):
    model, site, edited = mirjax.load_model(tiny, dtype="float32"), "layers.1.resid_post", "layers.0.mlp_out"
    clean, other = hooked_pass(tiny, TOKENS)[0], hooked_pass(tiny, OTHER)[0]

    def metric(model, scale, heads):
        hooks = {edited: lambda x, context: x * scale, site: lambda x, context: (x, context.logits(x))}
        patch = {"layers.0.head_out": heads}
        logits, activations = model.run_with_hooks([TOKENS, OTHER], capture=site, patch=patch, hooks=hooks)
        return jax.nn.log_softmax(logits)[0, -1, 7], (logits, activations[site])

    heads = jnp.stack([clean["layers.0.head_out"], other["layers.0.head_out"]])
    (by_scale, by_heads), (logits, lens) = nnx.jit(jax.grad(metric, (1, 2), has_aux=True))(model, 1.0, heads)
    gradients = hooked_pass(tiny, TOKENS, gradient_of=7)[0]
    assert_close(lens, logits)
    assert_close(jax.nn.log_softmax(logits[1]), hooked_pass(tiny, OTHER)[1])
    assert_close(by_scale, (gradients[edited] * clean[edited]).sum())
    assert_close(by_heads[0], gradients["layers.0.head_out"])
    assert not by_heads[1].any()

    for message, fields in {
        "one of resid_pre": {"capture": "layers.0.z"},
        "there are 21 positions": {"patch": {site: {21: 0}}},
        r"must broadcast to \(21, 48\)": {"perturb": {site: np.ones(5)}},
    }.items():
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            model.run_with_hooks(TOKENS, **fields)
