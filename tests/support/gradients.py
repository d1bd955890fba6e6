"""Compares a model's logits and gradients with transformers', on packed and padded rows."""

import jax
import numpy as np
from flax import nnx

import mirjax
from mirjax.models import weights_of
from support.oracle import logits_and_gradients

# Sequences that are shorter than a convolution and longer than a window, an id that comes back, and padding.
IDS = np.array([np.repeat([0, 1, 0, -1], [19, 2, 11, 5]), np.repeat([-1, 4], [3, 34])])
SEQUENCES = np.s_[0, :19], np.s_[0, 19:21], np.s_[0, 21:32], np.s_[1, 3:]
# 0 is Gemma's padding token, whose row torch gives no gradient from its own uses.
TOKENS = np.where(IDS < 0, -1, np.random.default_rng(0).integers(1, 256, size=IDS.shape))
COTANGENT = (np.random.default_rng(1).normal(size=(*IDS.shape, 300)) * (IDS >= 0)[..., None]).astype(np.float32)


def logits_and_gradient_model(model, tokens=TOKENS):
    graph, params, frozen = nnx.split(model, nnx.Param, ...)

    def loss(params, tokens):
        logits = nnx.merge(graph, params, frozen)(tokens, segment_ids=IDS)
        return (logits * COTANGENT).sum(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True)).lower(params, tokens).compile()(params, tokens)
    return np.asarray(logits), nnx.merge(graph, gradients, frozen)


def by_expert(gradients, model):
    """transformers holds all experts fused, where most checkpoints have tensors for each."""
    fused = {name for weight in weights_of(model) for name in weight.layout.tensors()}
    for name, each in gradients.items():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts") or name in fused or f"{name}_blocks" in fused:
            yield name, each
            continue
        parts = ("gate", "up") if last == "gate_up_proj" else ("down",)
        for expert, own in enumerate(each):
            for part, rows in zip(parts, np.split(own, len(parts)), strict=True):
                yield f"{prefix}.{expert}.{part}_proj.weight", rows


def assert_as_in_transformers(model, folder, tokens=TOKENS):
    """Returns the names that have no gradient."""
    logits, gradients = logits_and_gradient_model(model, tokens)
    expected, by_name = logits_and_gradients(folder, *([each[at] for at in SEQUENCES] for each in (TOKENS, COTANGENT)))
    np.testing.assert_allclose(np.concatenate([logits[at] for at in SEQUENCES]), np.concatenate(expected), atol=1e-4)
    assert np.isfinite(logits).all() and not np.asarray(gradients.embedding[...])[:, model.config.width :].any()
    found = {model.stored_name(name): each for name, each in mirjax.tensors_of(gradients).items()}
    by_name = dict(by_expert({model.stored_name(name): each for name, each in by_name.items()}, model))
    for name in found.keys() & by_name.keys():
        np.testing.assert_allclose(found[name], by_name[name], atol=1e-4 * abs(by_name[name]).max(), err_msg=name)
    return by_name.keys() - found.keys()
