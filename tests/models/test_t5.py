import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from mirjax.kv_cache.specs import AttentionSpec, CrossSpec
from mirjax.models import Settings
from mirjax.models.families import t5
from mirjax.models.families.t5 import distance_buckets
from mirjax.types.errors import CheckpointError
from support.encoder_checkpoints import (
    T5_SIZES,
    load_family,
    make_t5_checkpoint,
    packed,
    rename_tensors,
    seq2seq_logprobs,
    t5_buckets,
)

# Both pass the bias's greatest distance, which is 12.
SOURCE, OUTPUT = np.random.default_rng(0).integers(300, size=40).tolist(), list(range(100, 130))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseMemory:
    """One sequence. Both stores are `[2, layers, tokens, heads, dim]`, and a chunk starts at `start`."""

    own: jax.Array
    source: jax.Array
    start: jax.Array

    def attend(self, layer, q, k, v, *, scale, bias):
        positions, reach = self.start + jnp.arange(len(q)), bias.shape[1] // 2
        own = self.own.at[:, layer, positions].set(jnp.stack([k, v]))
        ahead = jnp.arange(own.shape[2]) - positions[:, None]
        added = jnp.where(ahead <= 0, bias[:, ahead.clip(-reach, reach) + reach], -jnp.inf)
        return dense(q * scale, *own[:, layer], added), dataclasses.replace(self, own=own)

    def cross(self, layer, q, *, scale):
        return dense(q * scale, *self.source[:, layer], 0)


def dense(q, k, v, added):
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k, precision="highest") + added)
    return jnp.einsum("hqk,khd->qhd", weights, v, precision="highest")


@nnx.jit
def decode(model, tokens, memory):
    hidden, memory = model.hidden(tokens, memory.start + jnp.arange(len(tokens)), memory)
    return jax.nn.log_softmax(model.logits(hidden)), memory.own


def logprobs(model, source, output):
    """The source is packed among others. The output runs in two chunks, so the second reads what the first left."""
    tokens, _, starts, lens = packed([[3, 4, 5], source, [6]], len(source) + 12)
    k, v = nnx.jit(type(model.encoder).__call__)(model.encoder, (tokens,), starts, lens)
    cross = np.stack([k, v])[:, :, starts[1] : starts[1] + len(source)]
    own, inputs = np.zeros((2, len(k), len(output), *k.shape[2:]), k.dtype), [model.config.start_token, *output[:-1]]
    results = []
    for chunk in np.split(np.arange(len(output)), 2):
        result, own = decode(model, np.array(inputs)[chunk], DenseMemory(np.asarray(own), cross, chunk[0]))
        results.append(result)
    return np.concatenate(results)


def test_dense_act_fn_overrides_the_activation_of_feed_forward_proj(tmp_path):
    make_t5_checkpoint(tmp_path, gated=True, num_layers=1, num_decoder_layers=1, dense_act_fn="silu")
    expected = seq2seq_logprobs(tmp_path, SOURCE, OUTPUT)
    np.testing.assert_allclose(logprobs(load_family(t5, t5.T5, tmp_path), SOURCE, OUTPUT), expected, atol=1e-4)


def test_flan_t5_matches_transformers(tmp_path):
    make_t5_checkpoint(tmp_path, gated=True)
    model = load_family(t5, t5.T5, tmp_path)
    assert model.cache_specs == (AttentionSpec(2, 4, 4, 8), CrossSpec(2, 4, 4, 8))
    expected = seq2seq_logprobs(tmp_path, SOURCE, OUTPUT)
    np.testing.assert_allclose(logprobs(model, SOURCE, OUTPUT), expected, rtol=0, atol=1e-4)


def test_t5_matches_transformers_under_its_old_tensor_names(tmp_path):
    make_t5_checkpoint(tmp_path, num_layers=1)
    expected = seq2seq_logprobs(tmp_path, SOURCE, OUTPUT)
    bias = "decoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
    names = {"shared.weight": ["decoder.embed_tokens.weight"], bias: [bias, bias.replace("0.Self", "1.EncDec")]}
    rename_tensors(tmp_path, lambda name: names.get(name, [name]))
    model = load_family(t5, t5.T5, tmp_path, scan_layers=False)
    np.testing.assert_allclose(logprobs(model, SOURCE, OUTPUT), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("causal", [False, True])
def test_every_distance_is_in_the_bucket_that_transformers_gives_it(causal):
    sizes = [(count, reach) for count in (4, 7, 32, 64, 320) for reach in (64, 100, 128, 256, 800) if reach > count]
    for (count, reach), expected in zip(sizes, t5_buckets(sizes, causal), strict=True):
        np.testing.assert_array_equal(np.pad(distance_buckets(count, reach, causal=causal), reach, "edge"), expected)


@pytest.mark.parametrize(
    ("fields", "tied", "scale"),
    [({}, True, 48**-0.5), ({"tie_word_embeddings": False}, False, 1), ({"scale_decoder_outputs": False}, True, 1)],
)
def test_the_head_is_scaled_if_tied_unless_the_config_says_otherwise(fields, tied, scale):
    config = t5.read(Settings(T5_SIZES | fields))
    assert (config.tied_head, config.head_scale) == (tied, scale)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("feed_forward_proj", "gated-mish"),
        ("dense_act_fn", "mish"),
        ("is_causal", False),
        ("decoder_start_token_id", 300),
        ("relative_attention_num_buckets", 3),
        ("relative_attention_max_distance", 4),
        ("relative_attention_max_distance", 10**9),
        ("num_decoder_layers", 10**6),
        ("d_kv", None),
    ],
)
def test_a_field_that_cannot_run_is_named(field, value):
    with pytest.raises(CheckpointError, match=f"{field} must be"):
        t5.read(Settings(T5_SIZES | {field: value}))
