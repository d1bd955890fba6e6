"""`load_model` gives transformers' logits and gradients, on packed and padded rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mirjax
from mirjax.checkpoints import load_weights
from mirjax.checkpoints.placing import default_mesh
from mirjax.models import weights_of
from mirjax.models.layers import dense_memory
from mirjax_kernels.recurrent import whole
from support.checkpoints import edit_json, make_mxfp4_checkpoints
from support.families import make_family
from support.gradients import COTANGENT, TOKENS, assert_as_in_transformers
from support.marks import redundant
from support.oracle import logits_and_gradients

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Rows span several blocks of queries and several chunks, and fill neither."""
    monkeypatch.setattr(dense_memory, "_QUERIES", 16)
    monkeypatch.setattr(whole, "_CHUNK", 8)


def load(folder, **options):
    return mirjax.load_model(folder, progress=False, **options)


@pytest.mark.parametrize("name", ["gemma3", redundant("qwen3-next")])
def test_rows_that_span_several_blocks_have_the_logits_and_gradients_of_transformers(tmp_path, name):
    folder = make_family(tmp_path, name)
    assert not assert_as_in_transformers(load(folder), folder)


@pytest.mark.redundant
def test_gpt_oss_trains_in_floats_and_its_mxfp4_experts_are_frozen(tmp_path):
    packed, plain = make_mxfp4_checkpoints(tmp_path, layer_types=["sliding_attention"] * 2)
    assert not assert_as_in_transformers(load(plain), plain)
    frozen = assert_as_in_transformers(model := load(packed), plain)
    assert frozen == {f"model.layers.{n}.mlp.experts.{name}_proj" for n in (0, 1) for name in ("gate_up", "down")}
    assert len({load_weights(load(packed), each, default_mesh(), progress=False) for each in (model, packed)}) == 1


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_weights_and_tokens_may_be_cut_as_the_user_likes(tmp_path, kind):
    folder = make_family(tmp_path, "qwen3-moe")
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[2:4])
    with jax.set_mesh(mesh):
        model = load(folder, sharding=lambda each: NamedSharding(mesh, PartitionSpec(*[None] * (each.ndim - 1), "x")))
        assert not any(weight.get_raw_value().is_fully_replicated for weight in weights_of(model))
        assert not assert_as_in_transformers(model, folder, jax.device_put(TOKENS, PartitionSpec("x")))


def test_one_row_with_its_own_positions_in_sixteen_bits_and_unrolled(tiny):
    model, tokens = load(tiny, dtype=jnp.bfloat16, scan_layers=False), TOKENS[0, :19]
    (expected,), _ = logits_and_gradients(tiny, [tokens], [COTANGENT[0, :19]])
    run = nnx.jit(lambda model, positions: model.logits(model.states(tokens, positions)))
    errors = [abs(run(model, positions) - expected).max() for positions in (np.arange(19) + 7, np.arange(19) * 2)]
    assert 1e-4 < errors[0] < 0.3 < errors[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1, 2], [3]],), "rows of tokens differ in length"),
        (([1.0],), "tokens must be integers"),
        (([],), "not empty"),
        (([1, 300],), "token 300 is outside the vocabulary"),
        (([1, 2], None, [[0, 0]]), r"segment_ids must have the shape of the tokens, \(2,\)"),
    ],
)
def test_bad_tokens_are_refused(tiny, arguments, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        load(tiny)(*arguments)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("T5ForConditionalGeneration", "of the T5 family"), ("BertModel", "Bert family"), ("LlamaModel", "no head")],
)
def test_what_is_no_text_decoder_is_refused(tmp_path, architecture, message):
    edit_json(tmp_path / "config.json", architectures=[architecture])
    with pytest.raises(mirjax.CheckpointError, match=message):
        load(tmp_path)
