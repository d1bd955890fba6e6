"""A model that is split among devices gives the answer of one device, and each device holds its share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

import mirjax
from mirjax.config.parallel import AXES, REPLICA_AXES, Split
from mirjax.kv_cache.specs import AttentionSpec, FeatureSpec, RecurrentSpec
from mirjax.models import (
    Settings,
    empty_model,
    family_of,
    partition_specs,
    weights_of,
)
from support.checkpoints import (
    GPT_OSS_20B,
    HYBRID_FAMILIES,
    WINDOW_FAMILIES,
    make_checkpoint,
    make_mxfp4_checkpoints,
    make_vision_checkpoint,
)
from support.encoder_checkpoints import BERT_SIZES, make_bert_checkpoint, packed
from support.splits import loaded, mesh_of

pytestmark = pytest.mark.slow
TOKENS = np.random.default_rng(0).integers(299, size=(2, 12))
TOKENS[0, :2] = 0, 298
FOUR = Split(devices=4, tensor=4)


def on_each_device(model, function, *inputs):
    """`inputs` have a row for each replica, and the result has one for each device."""
    graph, state = nnx.split(model)
    weights, structure = jax.tree.flatten(state)

    def run(weights, inputs):
        return function(nnx.merge(graph, structure.unflatten(weights)), *(each[0] for each in inputs))[None]

    specs = partition_specs(model), PartitionSpec(REPLICA_AXES)
    run = jax.shard_map(run, mesh=mesh_of(model.split), in_specs=specs, out_specs=PartitionSpec(AXES), check_vma=False)
    return jax.jit(run).lower(weights, inputs), (weights, inputs)


def assert_same_as_one_device(folder, split, function, *inputs):
    (whole, expected_print), (model, found_print) = (loaded(folder, each) for each in (Split(), split))
    program, (weights, _) = on_each_device(whole, function, *(each[:1] for each in inputs))
    alone = program.compile()
    expected = [alone(weights, tuple(each[[replica]] for each in inputs))[0] for replica in range(split.replicas)]
    program, arguments = on_each_device(model, function, *(each[: split.replicas] for each in inputs))
    found = np.asarray(program.compile()(*arguments))
    np.testing.assert_allclose(found, np.repeat(expected, split.devices, axis=0), atol=1e-4, rtol=0)
    assert found_print == expected_print
    assert sum(weight[...].addressable_shards[-1].data.nbytes for weight in weights_of(model)) == model.weight_bytes
    return model, found, program.as_text()


@pytest.fixture
def forward(empty_memory):
    def run(model, tokens, live=None, features=None):
        memory, positions = empty_memory(model, len(tokens)), jnp.arange(len(tokens))
        return model.logits(model.hidden(tokens, positions, memory, live=live, features=features)[0])

    return run


def test_a_dense_model_in_which_only_the_query_heads_divide(tmp_path, forward):
    settings = {"vocab_size": 299, "intermediate_size": 81, "attention_bias": True, "mlp_bias": True}
    model, found, program = assert_same_as_one_device(make_checkpoint(tmp_path, **settings), FOUR, forward, TOKENS)
    assert np.isfinite(found).all() and found.shape == (4, 12, 299)
    assert model.cache_specs == (AttentionSpec(2, 1, 1, 12),)
    # One for the embedding, and two in the layer under scan. Only the logits are gathered.
    assert (program.count("stablehlo.all_reduce"), program.count("stablehlo.all_gather")) == (3, 1)


def test_gemma_with_a_tied_head_and_image_features(tmp_path, forward):
    family, settings = WINDOW_FAMILIES["gemma3"]
    folder, tokens = make_checkpoint(tmp_path, family, **settings, vocab_size=299), np.where(TOKENS % 3, TOKENS, -1)
    features = np.where(tokens[..., None] < 0, np.random.default_rng(0).normal(size=(2, 12, 48)), np.nan)
    inputs = tokens, np.ones_like(tokens, bool), features.astype(np.float32)
    assert np.isfinite(assert_same_as_one_device(folder, FOUR, forward, *inputs)[1]).all()


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return make_mxfp4_checkpoints(tmp_path_factory.mktemp("gpt-oss"), num_hidden_layers=1)


@pytest.mark.parametrize(("floats", "split"), [(False, FOUR), (True, Split(devices=6, tensor=2, experts=3))])
def test_experts_that_are_cut_within(gpt_oss, forward, floats, split):
    """In MXFP4, an expert has three blocks to share out."""
    assert np.isfinite(assert_same_as_one_device(gpt_oss[floats], split, forward, TOKENS)[1]).all()


def test_replicas_that_share_experts_keep_their_nan_and_padding_to_themselves(gpt_oss, forward):
    tokens, live = np.stack([*TOKENS, np.full(12, -1)]), np.arange(36).reshape(3, 12) % 5 > 0
    inputs = tokens, live, np.full((3, 12, 64), np.nan, np.float32)
    _, found, _ = assert_same_as_one_device(gpt_oss[0], Split(3, 2, 2, 6), forward, *inputs)
    assert np.isfinite(found[:4]).all() and np.isnan(found[4:]).all()


def test_interleaved_recurrent_layers_with_fewer_key_heads_than_devices(tmp_path, forward):
    family, settings = HYBRID_FAMILIES["qwen3-next"]
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    folder = make_checkpoint(tmp_path, family, **settings | layers | {"moe_intermediate_size": 25})
    model, found, _ = assert_same_as_one_device(folder, Split(devices=4, tensor=4, experts=2), forward, TOKENS)
    assert np.isfinite(found).all() and model.cache_specs[1] == RecurrentSpec(2, 1, 1, 16, 12, taps=4)


@pytest.mark.redundant
def test_an_image_encoder_with_fewer_heads_than_devices(tmp_path):
    folder = make_vision_checkpoint(tmp_path, "qwen3.5")
    patches = np.random.default_rng(0).normal(size=(1, 16, 216)).astype(np.float32)
    where = np.dstack([*np.indices((4, 4)), np.full((4, 4, 2), 4)]).reshape(1, 16, 4)

    def encode(model, *inputs):
        return model.encoder(inputs, np.array([0]), np.array([16]))

    model, found, _ = assert_same_as_one_device(folder, FOUR, encode, patches, where)
    assert np.isfinite(found).all() and model.cache_specs[-1] == FeatureSpec(48)


def test_bert(tmp_path):
    folder = make_bert_checkpoint(tmp_path, vocab_size=299, intermediate_size=81)
    inputs = (each[None] for each in packed(TOKENS, 32))
    _, found, _ = assert_same_as_one_device(folder, FOUR, lambda model, *own: model.encode(*own), *inputs)
    assert np.isfinite(found).all()


LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
}
GPT_OSS_120B = GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128, "layer_types": None}
QWEN_9B = {"model_type": "qwen3_5", "text_config": {}, "vision_config": {"out_hidden_size": 4096}}
FLAN_T5_XXL = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 4096,
    "d_kv": 64,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
}


def shapes_of(values, split):
    family = family_of(settings := Settings(values))
    return family.build(family.read(settings), jnp.dtype("bfloat16"), scan_layers=True, split=split)


@pytest.mark.parametrize(
    ("values", "split"),
    [
        (LLAMA_70B, Split(1, 8, 8)),
        *((GPT_OSS_120B, Split(1, size, size, groups)) for size in (4, 8) for groups in (1, 2, size)),
        (QWEN_9B, FOUR),
        (FLAN_T5_XXL, Split(1, 8, 8)),
    ],
)
def test_a_device_holds_its_share_of_a_real_model(values, split):
    assert 1 <= shapes_of(values, split).weight_bytes * split.devices / shapes_of(values, Split()).weight_bytes <= 1.1


@pytest.mark.parametrize(
    ("values", "tensor", "experts"),
    [
        (LLAMA_70B | {"num_attention_heads": 24, "num_key_value_heads": 6, "head_dim": 8}, [1, 2, 3, 6, 12, 24], [1]),
        (GPT_OSS_20B | {"num_local_experts": 6}, [1, 2, 4, 8, 16, 32, 64], [1, 2, 3, 6]),
        (QWEN_9B | {"text_config": {"linear_num_key_heads": 2, "linear_num_value_heads": 12}}, [1, 2, 4], [1]),
        ({"model_type": "qwen3_next", "num_experts": 15}, [1, 2, 4, 8, 16], [1, 3, 5, 15]),
        (FLAN_T5_XXL | {"num_heads": 6}, [1, 2, 3, 6], [1]),
        (BERT_SIZES | {"model_type": "bert"}, [1, 2, 4], [1]),
    ],
)
def test_the_sizes_that_a_model_allows(values, tensor, experts):
    model = empty_model(Settings(values))
    assert (model.tensor_parallel_sizes(), model.expert_parallel_sizes()) == (tensor, experts)
    with pytest.raises(mirjax.InvalidArgumentError, match="heads cannot be cut 5 ways"):
        shapes_of(values, Split(1, 5, 5))
