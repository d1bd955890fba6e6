"""A deterministic trainer gives the very bits that a deterministic engine sampled with."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import mirjax
from mirjax.training import exact
from mirjax.training.exact_check import require_equal_bits
from support.checkpoints import HYBRID_FAMILIES, WINDOW_FAMILIES, make_checkpoint
from support.engines import SMALL, engine, random_prompts

pytestmark = [pytest.mark.slow, pytest.mark.usual_code, pytest.mark.usefixtures("on_cpus")]
PROMPTS, NEW, TEMPERATURE = random_prompts(21, 3, 10), 12, 0.8


def trainer(folder, config, **options):
    model = mirjax.load_model(folder, deterministic=True, config=config, progress=False, **options)
    generator = np.random.default_rng(0)
    adapter = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda p: p + generator.normal(0, 0.1, p.shape).astype(np.float32), adapter))
    return model


def rollouts(llm, loras):
    """The same prompts under each of the adapters, in one batch."""
    fields = {
        "max_tokens": NEW,
        "temperature": TEMPERATURE,
        "logprobs_mode": "processed",
        "ignore_eos": True,
        "seed": 0,
    }
    params = [mirjax.SamplingParams(lora=lora, **fields) for lora in loras for _ in PROMPTS]
    completions = llm.generate(PROMPTS * len(loras), params)
    return [completions[at : at + len(PROMPTS)] for at in range(0, len(params), len(PROMPTS))]


def packed(completions):
    """Two rows, with padding before and after. Also the sampler's log-probabilities, and where they lie."""
    tokens, ids, sampled = np.zeros((2, 41), np.int32), np.full((2, 41), -1), np.full((2, 41), np.nan, np.float32)
    for number, (each, (row, start)) in enumerate(zip(completions, [(0, 2), (1, 0), (1, 15)], strict=True)):
        sequence = each.prompt_token_ids + each.token_ids
        end = start + len(sequence)
        tokens[row, start:end], ids[row, start:end], sampled[row, end - NEW : end] = sequence, number, each.logprobs
    return tokens, ids, sampled


def logprobs_and_gradient(model, tokens, ids):
    def loss(model):
        logprobs = model.logprobs(tokens, segment_ids=ids, temperature=TEMPERATURE)
        return logprobs.sum(), logprobs

    return nnx.jit(nnx.grad(loss, has_aux=True))(model)[::-1]


def assert_equal_bits(model, completions, *, gradient=False):
    tokens, ids, sampled = packed(completions)
    if gradient:
        logprobs, gradients = logprobs_and_gradient(model, tokens, ids)
        usual = nnx.clone(model)
        usual.exact = None
        for ours, theirs in zip(
            *map(jax.tree.leaves, (gradients, logprobs_and_gradient(usual, tokens, ids)[1])), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, atol=1e-4 * abs(theirs).max())
            assert np.any(ours)
    else:
        logprobs = nnx.jit(lambda model: model.logprobs(tokens, segment_ids=ids, temperature=TEMPERATURE))(model)
    np.testing.assert_array_equal(np.where(np.isnan(sampled), np.nan, logprobs), sampled)


def assert_on_policy(folder, fields, *, gradient=False, **options):
    """With and without an adapter. The trainer is told nothing of the engine's limits."""
    config = {name: (SMALL | fields)[name] for name in ("dtype", "page_size", *fields)}
    lora, full = trainer(folder, config, lora=mirjax.LoRA(3, 5), **options), trainer(folder, config, **options)
    with engine(folder, deterministic=True, **fields) as llm:
        llm.add_lora("other", trainer(folder, config, lora=mirjax.LoRA(seed=1), **options))
        llm.add_lora("policy", lora)
        _, with_adapter, without = rollouts(llm, ["other", "policy", None])
    assert with_adapter[0].logprobs != without[0].logprobs
    assert_equal_bits(lora, with_adapter, gradient=gradient)
    assert_equal_bits(full, without)


def test_a_dense_model_with_its_gradient(tiny):
    assert_on_policy(tiny, {}, gradient=True)


@pytest.mark.redundant
def test_a_model_with_windows_and_experts(tmp_path):
    family, settings = WINDOW_FAMILIES["gpt-oss"]
    assert_on_policy(make_checkpoint(tmp_path, family, tokenizer=False, **settings), {})


@pytest.mark.redundant
@pytest.mark.parametrize("name", ["gemma3", "qwen3-moe", "qwen3-next"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_other_families_and_float32_master_weights(tmp_path, name, dtype):
    family, settings = (WINDOW_FAMILIES | HYBRID_FAMILIES)[name]
    folder = make_checkpoint(tmp_path, family, tokenizer=False, **settings)
    assert_on_policy(folder, {"dtype": dtype}, gradient=(name, dtype) == ("qwen3-moe", "float32"))


@pytest.mark.redundant
def test_with_the_matmuls_that_accelerators_run(tiny, without_cpp):
    assert_on_policy(tiny, {"max_loras": 2})
    with engine(tiny, deterministic=True) as llm, pytest.raises(mirjax.InvalidArgumentError, match="max_loras=1"):
        llm.add_lora("policy", {})


@pytest.mark.redundant
@pytest.mark.parametrize(("kind", "size"), [(AxisType.Auto, 2), (AxisType.Explicit, 1)])
def test_a_sharded_trainer_and_a_sharded_engine(tiny, kind, size):
    mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4])

    def sharding(like):
        return NamedSharding(mesh, PartitionSpec(*[None] * (like.ndim - 1), "x"))

    with jax.set_mesh(mesh):
        assert_on_policy(tiny, {"tensor_parallel_size": size}, gradient=True, sharding=sharding)


def test_the_check_at_start_passes_and_catches_a_trainer_that_rounds_otherwise(tiny, monkeypatch):
    config = {"page_size": 4}
    require_equal_bits(trainer(tiny, config, lora=mirjax.LoRA(2)))
    monkeypatch.setattr(exact, "log_softmax", lambda logits, temperature: jax.nn.log_softmax(logits * (1 + 2e-7)))
    with pytest.raises(mirjax.InvalidArgumentError, match="the trainer does not repeat the engine"):
        require_equal_bits(trainer(tiny, config, lora=mirjax.LoRA(2)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config": {}}, "give both, or neither"),
        ({"deterministic": True, "quantization": "int8"}, "not known to repeat exactly"),
        ({"deterministic": True, "config": {"activation_dtype": "int8"}}, "does not round its activations"),
        ({"deterministic": True, "config": {"tensor_parallel_size": 2}}, "sharding over such a mesh"),
        ({"deterministic": True, "scan_layers": False, "config": {"scan_layers": True}}, "leave one of them out"),
    ],
)
def test_what_the_engine_could_not_match_is_refused(tiny, options, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        mirjax.load_model(tiny, progress=False, **options)
