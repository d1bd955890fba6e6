"""Runs a model without an engine, on a dense memory, which compiles far sooner."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mirjax.checkpoints import Source, Tensors, load_weights
from mirjax.kv_cache.specs import AttentionSpec, RecurrentSpec
from mirjax.models import Settings, family_of
from mirjax.runtime import Placement


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMemory:
    """One sequence. `stores[window or 0]` is `[layers, 2, tokens, kv_heads, dim]`, and a chunk starts at `start`.

    `states` holds each recurrent layer's matrices, and the latest inputs of its convolution.
    """

    stores: dict
    states: tuple
    start: jax.Array
    keep_tokens: int = dataclasses.field(metadata={"static": True})

    def attend(self, layer, q, k, v, *, scale, window=None, sinks=None, kept_q=None):
        assert kept_q is None or window is None
        store = self.stores[window or 0]
        # Unlike a slice, this drops a layer that is out of range, which then shows.
        store = store.at[layer, :, self.start + jnp.arange(len(q))].set(jnp.stack([k, v], 1).astype(store.dtype))
        keys, values = jnp.repeat(store[layer], q.shape[1] // k.shape[1], axis=2)
        columns = jnp.arange(len(keys))
        scores = jnp.einsum("qhd,khd->hqk", q, keys, precision="highest")
        if kept_q is not None:
            kept = jnp.einsum("qhd,khd->hqk", kept_q, keys, precision="highest")
            scores = jnp.where(columns < self.keep_tokens, kept, scores)
        back = self.start + jnp.arange(len(q))[:, None] - columns
        scores = jnp.where((back >= 0) & (back < (window or len(keys))), scores * scale, -jnp.inf)
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        total = total if sinks is None else jnp.logaddexp(total, sinks[:, None, None])
        out = jnp.einsum("hqk,khd->qhd", jnp.exp(scores - total), values, precision="highest")
        return out, dataclasses.replace(self, stores=self.stores | {window or 0: store})

    def recur(self, layer, x, log_decay, beta, conv_weight):
        def step(carry, token):
            (matrix, earlier), (x, log_decay, beta) = carry, token
            heads, key_dim, value_dim = matrix.shape
            inputs = jnp.concatenate([earlier, x[None]])
            qk, v = jnp.split(jax.nn.silu((inputs * conv_weight).sum(0)), [len(x) - heads * value_dim])
            qk = qk.reshape(2, -1, key_dim, 1)
            q, k = jnp.repeat(qk / jnp.sqrt((qk**2).sum(2, keepdims=True) + 1e-6), heads // qk.shape[1], axis=1)
            matrix *= jnp.exp(log_decay)[:, None, None]
            matrix += k * (beta[:, None] * (v.reshape(heads, -1) - (k * matrix).sum(1)))[:, None]
            return (matrix, inputs[1:]), (q * matrix).sum(1) * key_dim**-0.5

        last, out = jax.lax.scan(step, tuple(each[layer] for each in self.states), (x, log_decay, beta))
        states = tuple(each.at[layer].set(own) for each, own in zip(self.states, last, strict=True))
        return out, dataclasses.replace(self, states=states)


def _empty_stores(model, length):
    stores = {
        spec.window or 0: np.zeros((spec.layers, 2, length, spec.kv_heads, spec.head_dim), np.float32)
        for spec in model.cache_specs
        if isinstance(spec, AttentionSpec)
    }
    states = tuple(
        np.zeros((spec.layers, *shape), np.float32)
        for spec in model.cache_specs
        if isinstance(spec, RecurrentSpec)
        for shape in [(spec.value_heads, spec.key_dim, spec.value_dim), (spec.taps - 1, spec.channels)]
    )
    return stores, states


def _load(folder, *, dtype="float32", scan_layers=False):
    source = Source.find(folder)
    family = family_of(settings := Settings(source.read_json("config.json")))
    model = family.build(family.read(settings), jnp.dtype(dtype), scan_layers=scan_layers)
    load_weights(model, Tensors(source), Placement.default().sharding.mesh, progress=False)
    return model


def _logprobs(model, tokens, positions=None, kept_positions=None, *, live=None, features=None, keep_tokens=0):
    """In two chunks, so that the second reads what each layer left under its index."""
    graph, weights = nnx.split(model)

    @jax.jit
    def run(weights, stores, start, tokens, positions, kept_positions, live, features):
        model = nnx.merge(graph, weights)
        memory = DenseMemory(*stores, start, keep_tokens)
        hidden, memory = model.hidden(tokens, positions.T, memory, kept_positions, live=live, features=features)
        return jax.nn.log_softmax(model.logits(hidden)), (memory.stores, memory.states)

    stores = jax.device_put(_empty_stores(model, len(tokens)), Placement.default().sharding)
    positions = np.arange(len(tokens)) if positions is None else positions
    inputs = np.array(tokens), positions.T, kept_positions, live, features
    outputs = []
    for chunk in np.split(np.arange(len(tokens)), 2):
        output, stores = run(weights, stores, chunk[0], *(None if each is None else each[chunk] for each in inputs))
        outputs.append(output)
    return np.concatenate(outputs)


@pytest.fixture
def load():
    return _load


@pytest.fixture
def logprobs():
    return _logprobs


@pytest.fixture
def empty_memory():
    return lambda model, length: DenseMemory(*jax.tree.map(jnp.asarray, _empty_stores(model, length)), 0, 0)
