"""`load_model(lora=...)` trains what peft trains, and what it saves is what peft loads."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mirjax
from mirjax.models import weights_of
from support.adapters import make_adapter
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint, make_vision_checkpoint
from support.engines import engine, greedy, random_prompts
from support.families import DECODERS
from support.loras import assert_as_with_peft, peft_gradients, peft_logprobs
from support.marks import redundant
from support.oracle import sequence_logprobs

IDS = np.array([np.repeat([0, 1, -1], [19, 7, 3]), np.repeat([-1, 4], [3, 26])])
SEQUENCES = np.s_[0, :19], np.s_[0, 19:26], np.s_[1, 3:]
TOKENS = np.random.default_rng(0).integers(1, 256, size=IDS.shape)
COTANGENT = np.random.default_rng(1).normal(size=IDS.shape).astype(np.float32)
_TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def load(folder, **options):
    return mirjax.load_model(folder, progress=False, **options)


def trained(model, seed=0):
    """As if after some steps."""
    generator = np.random.default_rng(seed)
    params = nnx.state(model, nnx.Param)
    nnx.update(model, jax.tree.map(lambda p: p + generator.normal(0, 0.1, p.shape).astype(np.float32), params))
    return model


def addresses(arrays):
    return {array.unsafe_buffer_pointer() for array in jax.tree.leaves(arrays)}


def assert_as_in_peft(model, base, adapter, tokens=TOKENS):
    graph, params, frozen = nnx.split(model, nnx.Param, ...)

    def loss(params, frozen, tokens):
        logprobs = nnx.merge(graph, params, frozen).logprobs(tokens, segment_ids=IDS, temperature=0.7)
        return (logprobs * COTANGENT).sum(), logprobs

    gradients, logprobs = jax.jit(jax.grad(loss, has_aux=True))(params, frozen, tokens)
    by_sequence = ([each[at] for at in SEQUENCES] for each in (TOKENS, COTANGENT))
    expected, by_name = peft_gradients(base, adapter, *by_sequence, 0.7)
    logprobs = np.asarray(logprobs)
    np.testing.assert_allclose(np.concatenate([logprobs[at] for at in SEQUENCES]), np.concatenate(expected), atol=1e-4)
    assert not logprobs[IDS < 0].any()
    ours = mirjax.lora_tensors(nnx.merge(graph, gradients, frozen))
    assert ours.keys() == by_name.keys()
    for name, gradient in by_name.items():
        np.testing.assert_allclose(ours[name], gradient, atol=1e-4 * abs(gradient).max(), rtol=0, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        (("Llama", {}), ["k_proj", "o_proj", "up_proj"]),
        redundant(("Qwen3Next", HYBRID_FAMILIES["qwen3-next"][1] | _TWO_LAYERS), "all-linear"),
        pytest.param(WINDOW_FAMILIES["gemma3"], "all-linear", marks=pytest.mark.redundant),
        pytest.param(WINDOW_FAMILIES["qwen3-moe"], ["gate", "down_proj", "q_proj"], marks=pytest.mark.redundant),
        pytest.param(
            WINDOW_FAMILIES["gpt-oss"],
            ["v_proj", "experts.gate_up_proj", "experts.down_proj"],
            marks=pytest.mark.redundant,
        ),
        (DECODERS["deepseek-v2"], ["kv_b_proj", "q_proj"]),
        *(redundant(DECODERS[name], "all-linear") for name in ("gpt2", "phi3", "gemma4")),
    ],
    ids=["llama", "qwen3-next", "gemma3", "qwen3-moe", "gpt-oss", "deepseek-v2", "gpt2", "phi3", "gemma4"],
)
def test_a_saved_adapter_loads_in_peft_and_has_its_gradients(tmp_path, family, targets):
    base = make_checkpoint(tmp_path / "base", family[0], tokenizer=False, **family[1])
    model = trained(load(base, lora=mirjax.LoRA(4, 6, targets)))
    assert_as_in_peft(model, base, mirjax.save_lora(model, tmp_path / "adapter"))
    again = load(base, lora=tmp_path / "adapter")
    jax.tree.map(np.testing.assert_array_equal, *(nnx.to_pure_dict(nnx.state(each)) for each in (model, again)))


@pytest.mark.slow
def test_training_goes_on_from_an_adapter_that_differs_by_layer(tiny, tmp_path):
    patterns = {"rank_pattern": {"1.self_attn.q_proj": 5}, "alpha_pattern": {"0.mlp.down_proj": 0.7}}
    make_adapter(tmp_path / "first", tiny, exclude_modules=["1.mlp.down_proj"], use_rslora=True, **patterns)
    model = load(tiny, lora=tmp_path / "first")
    assert_as_in_peft(model, tiny, tmp_path / "first")
    saved = mirjax.save_lora(model, tmp_path / "second")
    np.testing.assert_allclose(
        *(peft_logprobs(tiny, each, TOKENS[0]) for each in (saved, tmp_path / "first")), atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.redundant)])
def test_the_base_and_the_batch_may_be_sharded(tiny, tmp_path, kind):
    make_adapter(tmp_path, tiny)
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[2:4])
    with jax.set_mesh(mesh):
        last_axis = lambda each: NamedSharding(mesh, PartitionSpec(*[None] * (each.ndim - 1), "x"))  # noqa: E731
        model = load(tiny, lora=tmp_path, sharding=last_axis)
        assert_as_in_peft(model, tiny, tmp_path, jax.device_put(TOKENS, PartitionSpec("x")))


@pytest.mark.redundant
@pytest.mark.slow
def test_the_adapter_of_a_multimodal_model_has_the_names_that_transformers_has(tmp_path):
    base = make_vision_checkpoint(tmp_path / "base", "smolvlm")
    model = trained(load(base, lora=mirjax.LoRA(2)))
    expected, _ = peft_logprobs(base, mirjax.save_lora(model, tmp_path / "adapter"), TOKENS[0])
    np.testing.assert_allclose(model.logprobs(TOKENS[0])[1:], expected, atol=1e-4)


def test_only_the_adapter_trains_and_a_new_one_changes_nothing(tiny):
    model = load(tiny, lora=mirjax.LoRA(4, targets=["q_proj", "v_proj"]), dtype="bfloat16")
    params = [each for _, each in nnx.to_flat_state(nnx.state(model, nnx.Param))]
    assert [(type(each), each.dtype) for each in params] == [(nnx.LoRAParam, jnp.float32)] * 4
    plain, merged = (mirjax.tensors_of(each) for each in (load(tiny, dtype="bfloat16"), model))
    jax.tree.map(np.testing.assert_array_equal, plain, merged)
    unrolled = load(tiny, lora=mirjax.LoRA(4, targets=r".*\.[qv]_proj"), scan_layers=False)
    jax.tree.map(np.testing.assert_array_equal, *map(mirjax.lora_tensors, (model, unrolled)))


def test_convert_and_the_engine_merge_a_live_model_or_take_its_adapter(tiny, tmp_path):
    model = trained(load(tiny, lora=mirjax.LoRA(4, 8)))
    adapter, tokens = mirjax.save_lora(model, tmp_path / "adapter"), TOKENS[0].tolist()
    config = json.loads((adapter / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["base_model_name_or_path"]) == (4, 8, str(tiny))
    merged = mirjax.convert(tiny, tmp_path / "merged", weights=model, format="safetensors", progress=False)
    found = sequence_logprobs(merged, tokens[:-1])[np.arange(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(found, peft_logprobs(tiny, adapter, tokens)[0], atol=1e-4)
    with engine(tiny, max_loras=2) as llm:
        llm.add_lora("live", model)
        llm.add_lora("saved", adapter)
        assert llm.loras["live"] == llm.loras["saved"]
        with pytest.raises(mirjax.InvalidArgumentError, match="requests for 'live' would apply it again"):
            llm.update_weights(model)
        llm.remove_lora("live")
        llm.remove_lora("saved")
        llm.update_weights(model)
        with pytest.raises(mirjax.InvalidArgumentError, match="applied twice"):
            llm.add_lora("live", model)
        assert_as_with_peft(tiny, adapter, llm.generate(random_prompts(9), greedy())[0])
    with pytest.raises(mirjax.InvalidArgumentError, match="exists and holds"):
        mirjax.save_lora(model, adapter)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", [None, pytest.param("int8", marks=pytest.mark.redundant)])
def test_a_shared_base_is_not_copied_and_outlives_the_engine(tiny, quantization):
    model = trained(load(tiny, lora=mirjax.LoRA(4), quantization=quantization))
    with engine(tiny, weights=model, share_weights=True) as llm:
        assert addresses(llm._core.runner.weights.arrays) == addresses(weights_of(model))
        assert llm.config.quantization == quantization
        llm.add_lora("policy", model)
        (completion,) = llm.generate(random_prompts(9), greedy(lora="policy"))
        if quantization is None:
            assert_as_with_peft(tiny, None, llm.generate(random_prompts(9), greedy())[0])
            with engine(tiny) as copied:
                assert llm.state.cache.fingerprint == copied.state.cache.fingerprint
    logprobs = model.logprobs(completion.prompt_token_ids + completion.token_ids)
    np.testing.assert_allclose(logprobs[9:], completion.logprobs, atol=1e-4)


def test_the_engine_follows_a_base_that_a_step_has_moved_and_no_other(tiny, tmp_path):
    model, other = (trained(load(tiny, lora=mirjax.LoRA(4))) for _ in range(2))
    nnx.update(other, jax.tree.map(jnp.negative, nnx.state(other)))
    with engine(tiny, weights=model, share_weights=True) as llm:

        def shares():
            return addresses(llm._core.runner.weights.arrays) == addresses(weights_of(model))

        nnx.jit(lambda model: None, graph_updates=False)(model)
        assert shares()
        nnx.jit(lambda model: None)(model)
        llm.add_lora("other", other)
        assert not shares() and addresses(llm._core.runner.weights.arrays).isdisjoint(addresses(weights_of(other)))
        handle = llm.submit(random_prompts(9)[0], greedy(20))
        llm.step()
        llm.add_lora("policy", model)
        assert shares() and not handle.done()
        assert_as_with_peft(tiny, None, handle.result())
        llm.save(tmp_path)
    with pytest.raises(mirjax.SnapshotError, match="share_weights=True"):
        mirjax.LLM.restore(tmp_path, weights=model)
    with mirjax.LLM.restore(tmp_path, weights=model, share_weights=True) as llm:
        assert shares() and llm.loras.keys() == {"other", "policy"}


def test_a_model_whose_adapter_is_merged_cannot_be_added_too_unless_that_was_new(tiny):
    model = load(tiny, lora=mirjax.LoRA(4))
    with engine(tiny, weights=model) as llm:
        llm.add_lora("policy", trained(model))
    with engine(tiny, weights=model) as llm, pytest.raises(mirjax.InvalidArgumentError, match="applied twice"):
        llm.add_lora("policy", model)


def test_a_deterministic_engine_does_not_share_a_base_in_another_dtype_than_the_trainer_repeats(tiny):
    model = load(tiny, lora=mirjax.LoRA(2), deterministic=True, config={"dtype": "bfloat16"})
    with pytest.raises(mirjax.InvalidArgumentError, match="an engine in bfloat16, but its base is in float32"):
        engine(tiny, weights=model, share_weights=True, deterministic=True)


def test_sharing_refuses_what_it_cannot_read_in_place(tiny):
    model = load(tiny, lora=mirjax.LoRA(2))
    for weights, fields, message in (
        (load(tiny), {}, "needs a frozen base"),
        (None, {}, "needs a frozen base"),
        (model, {"dtype": "bfloat16"}, "dtype is 'bfloat16', but the shared model has 'float32'"),
        (model, {"tensor_parallel_size": 2}, "use only replicas"),
    ):
        with pytest.raises(mirjax.InvalidArgumentError, match=message):
            engine(tiny, weights=weights, share_weights=True, **fields)
    with engine(tiny, weights=model, share_weights=True) as llm:
        jax.jit(lambda state: jax.tree.map(jnp.negative, state), donate_argnums=0)(nnx.state(model))
        with pytest.raises(mirjax.InvalidArgumentError, match="shared base has been deleted"):
            llm.generate([[1, 2]])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"targets": ["q_porj"]}, "'q_porj' matches no projection.*q_proj"),
        ({"targets": "q_proj"}, r"give a list, as \['q_proj'\]"),
        ({"targets": ["lm_head"]}, "no projection in the model's blocks"),
        ({"targets": []}, "targets"),
        ({"rank": 0}, "rank"),
    ],
)
def test_a_bad_adapter_is_refused(tiny, fields, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        load(tiny, lora=mirjax.LoRA(**fields))


def test_flaxs_own_lora_is_refused_with_the_way_that_works(tiny):
    model = load(tiny)
    mlp = model.stacks[0].blocks[0].mlp
    mlp.down = nnx.LoRA(80, 2, 48, base_module=mlp.down, rngs=nnx.Rngs(0))
    for use in (lambda: model([1, 2]), lambda: mirjax.tensors_of(model)):
        with pytest.raises(mirjax.InvalidArgumentError, match=r"load_model\(id, lora="):
            use()
