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
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, edit_json, make_checkpoint, make_mxfp4_checkpoints
from support.oracle import logits_and_gradients

pytestmark = pytest.mark.slow
# Sequences that are shorter than a convolution and longer than a window, an id that comes back, and padding.
IDS = np.array([np.repeat([0, 1, 0, -1], [19, 2, 11, 5]), np.repeat([-1, 4], [3, 34])])
SEQUENCES = np.s_[0, :19], np.s_[0, 19:21], np.s_[0, 21:32], np.s_[1, 3:]
# 0 is Gemma's padding token, whose row torch gives no gradient from its own uses.
TOKENS = np.where(IDS < 0, -1, np.random.default_rng(0).integers(1, 256, size=IDS.shape))
COTANGENT = (np.random.default_rng(1).normal(size=(*IDS.shape, 300)) * (IDS >= 0)[..., None]).astype(np.float32)
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "llama": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3", {"head_dim": 16, "num_key_value_heads": 1}),
    **{name: WINDOW_FAMILIES[name] for name in ("mistral", "gemma3", "qwen3-moe")},
    **{name: (HYBRID_FAMILIES[name][0], HYBRID_FAMILIES[name][1] | _TWO_LAYERS) for name in ("qwen3-next", "qwen3.5")},
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Rows span several blocks of queries and several chunks, and fill neither."""
    monkeypatch.setattr(dense_memory, "_QUERIES", 16)
    monkeypatch.setattr(whole, "_CHUNK", 8)


def load(folder, **options):
    return mirjax.load_model(folder, progress=False, **options)


def logits_and_gradient_model(model, tokens=TOKENS):
    graph, params, frozen = nnx.split(model, nnx.Param, ...)

    def loss(params, tokens):
        logits = nnx.merge(graph, params, frozen)(tokens, segment_ids=IDS)
        return (logits * COTANGENT).sum(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True)).lower(params, tokens).compile()(params, tokens)
    return np.asarray(logits), nnx.merge(graph, gradients, frozen)


def by_expert(gradients):
    """transformers holds the Qwen families' experts fused."""
    for name, each in gradients.items():
        prefix, _, last = name.rpartition(".")
        if not prefix.endswith(".experts") or f"{name}_bias" in gradients or last.endswith("_bias"):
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
    found, by_name = mirjax.tensors_of(gradients), dict(by_expert(by_name))
    for name in found.keys() & by_name.keys():
        np.testing.assert_allclose(found[name], by_name[name], atol=1e-4 * abs(by_name[name]).max(), err_msg=name)
    return by_name.keys() - found.keys()


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_and_gradients_are_those_of_transformers(tmp_path, name):
    folder = make_checkpoint(tmp_path, FAMILIES[name][0], tokenizer=False, **FAMILIES[name][1])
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
    folder = make_checkpoint(tmp_path, FAMILIES["qwen3-moe"][0], tokenizer=False, **FAMILIES["qwen3-moe"][1])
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
