"""Weights leave a model under the checkpoint's names, and enter one from a dict or another model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

import mirjax
from mirjax.checkpoints import Source, check_weights, load_weights, tensors_of
from mirjax.config.parallel import Split
from mirjax.models import Settings, family_of, weights_of
from support.checkpoints import HYBRID_FAMILIES, make_checkpoint, make_mxfp4_checkpoints, make_vision_checkpoint
from support.encoder_checkpoints import make_t5_checkpoint
from support.marks import redundant
from support.splits import loaded, mesh_of

pytestmark = pytest.mark.slow
ONE, NORM, EMBEDDING = Split(), "model.layers.1.input_layernorm.weight", "model.embed_tokens.weight"


def empty(folder, split=ONE, dtype="float32", scan_layers=True, **changes):
    family = family_of(settings := Settings(Source.find(folder).read_json("config.json") | changes))
    return family.build(family.read(settings), jnp.dtype(dtype), scan_layers=scan_layers, split=split)


def fill(model, source):
    return load_weights(model, source, mesh_of(model.split), progress=False)


def values_of(model):
    return [np.asarray(weight[...]) for weight in weights_of(model)]


def assert_equal(found, expected):
    np.testing.assert_equal(jax.tree.map(np.asarray, found), expected)


@pytest.fixture
def stored(tiny):
    return load_file(tiny / "model.safetensors")


def qwen3_next(folder):
    family, settings = HYBRID_FAMILIES["qwen3-next"]
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
    return make_checkpoint(folder, family, **settings | layers | {"moe_intermediate_size": 25, "vocab_size": 299})


@pytest.mark.parametrize(
    ("make", "split"),
    [
        redundant(qwen3_next, Split(devices=4, tensor=4, experts=2)),
        (lambda folder: make_mxfp4_checkpoints(folder, num_hidden_layers=1)[0], Split(1, 4, 2, 2)),
        (lambda folder: make_vision_checkpoint(folder, "smolvlm"), ONE),
        (make_t5_checkpoint, ONE),
    ],
    ids=["qwen3-next", "mxfp4", "smolvlm", "t5"],
)
def test_tensors_come_out_as_in_the_files_and_go_back_in(tmp_path, make, split):
    model, fingerprint = loaded(folder := make(tmp_path), split)
    tensors, again = tensors_of(model), empty(folder, split)
    assert_equal(tensors, load_file(folder / "model.safetensors"))
    assert fill(again, tensors) == fingerprint
    assert_equal(values_of(again), values_of(model))


def test_a_split_model_gives_cut_tensors_unless_a_mesh_is_named(tiny):
    model, _ = loaded(tiny, Split(devices=2, tensor=2))
    assert tensors_of(model)[EMBEDDING].addressable_data(0).shape == (150, 48)
    assert tensors_of(model, mesh_of(ONE))[EMBEDDING].devices() == {jax.devices("cpu")[0]}


def test_every_kind_of_source_gives_the_same_weights_and_fingerprint(tiny, stored):
    expected, trainer = empty(tiny, dtype="bfloat16"), empty(tiny, scan_layers=False)
    fingerprint, _ = fill(expected, tiny), fill(trainer, stored)
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[5:7])
    cut, by_rows = nnx.clone(trainer), NamedSharding(mesh, PartitionSpec("x"))
    nnx.update(cut, jax.device_put(nnx.state(cut), by_rows))
    wide = {name: each.astype(np.float64) for name, each in stored.items()}
    for source in (wide, trainer, cut, jax.device_put(stored, by_rows)):
        model = empty(tiny, dtype="bfloat16")
        with jax.set_mesh(mesh):
            assert fill(model, source) == fingerprint
        assert_equal(values_of(model), values_of(expected))


def test_fused_experts_are_taken_from_a_dict(tmp_path):
    stored = load_file((folder := qwen3_next(tmp_path)) / "model.safetensors")
    split, prefix = Split(devices=4, tensor=4, experts=2), "model.layers.2.mlp.experts"
    gate, up, down = (
        np.stack([stored.pop(f"{prefix}.{expert}.{name}_proj.weight") for expert in range(6)])
        for name in ("gate", "up", "down")
    )
    stored |= {f"{prefix}.gate_up_proj": np.concatenate([gate, up], 1), f"{prefix}.down_proj": down}
    assert fill(empty(folder, split), stored) == loaded(folder, split)[1]


def test_nothing_is_shared_with_the_source_and_a_second_load_compiles_nothing(tiny, stored, caplog):
    first, second, third = (empty(tiny, scan_layers=False) for _ in range(3))
    given = {name: each.copy() for name, each in stored.items()}
    fill(first, given), fill(second, first), fill(third, tensors := tensors_of(second))
    buffers = [weight[...] for model in (first, second, third) for weight in weights_of(model)] + [*tensors.values()]
    assert len({each.unsafe_buffer_pointer() for each in buffers}) == len(buffers)
    for each in given.values():
        each[...] = 0
    with jax.log_compiles():
        fill(second, first), fill(third, tensors_of(second)), fill(first, given)
    assert "Compiling" not in caplog.text
    assert_equal(tensors_of(third), stored)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda each: each.pop(NORM), f"lacks the tensor {NORM}"),
        (lambda each: each.update({NORM[:-1]: each.pop(NORM)}), f"{NORM[:-1]}, which.*did you mean '{NORM}'"),
        (lambda each: each.update(step=np.ones(1)), "the tensor step, which the model has no place for"),
        (lambda each: each.update({NORM: np.ones(5)}), rf"{NORM}.*\(5,\).*\(48,\)"),
        (lambda each: each.update({NORM: np.ones(48, np.int32)}), f"{NORM} is int32"),
        (lambda each: each.update({NORM: [1.0] * 48}), f"{NORM}' is a list"),
        (lambda each: each.update({NORM: jnp.ones(48)}) or each[NORM].delete(), f"{NORM} has been deleted"),
        (lambda each: each.update({NORM.removeprefix("model."): np.ones(48)}), "are one tensor of the model, but"),
    ],
)
def test_a_bad_tensor_is_named_before_any_weight_is_set(tiny, stored, change, message):
    change(stored)
    with pytest.raises((mirjax.CheckpointError, mirjax.InvalidArgumentError), match=message):
        fill(model := empty(tiny), stored)
    assert all(isinstance(weight.get_raw_value(), jax.ShapeDtypeStruct) for weight in weights_of(model))


def test_a_tied_model_takes_a_head_only_if_it_equals_the_embedding(tiny, stored):
    tied = empty(tiny, tie_word_embeddings=True)
    check_weights(tied, stored | {"lm_head.weight": jnp.asarray(stored[EMBEDDING])})
    for source in (stored, tiny, loaded(tiny, ONE)[0]):
        with pytest.raises(mirjax.CheckpointError, match=r"lm_head\.weight that differs"):
            check_weights(tied, source)


def test_a_model_that_was_donated_or_never_loaded_is_refused(tiny):
    donated, _ = loaded(tiny, ONE)
    donated.embedding[...].delete()
    for source, message in [(donated, f"{EMBEDDING} has been deleted"), (empty(tiny), "ShapeDtypeStruct"), (7, "int")]:
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            check_weights(empty(tiny), source)
