"""An engine on a quantised checkpoint gives transformers' answer for the dequantised weights."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

import mirjax
from mirjax.cli.main import main
from mirjax.models import weights_of
from mirjax_kernels.native import library
from support.adapters import make_adapter
from support.checkpoints import make_checkpoint, make_vision_checkpoint
from support.engines import SMALL, engine, greedy, random_prompts, tokens_of
from support.families import make_family
from support.loras import assert_as_with_peft, peft_gradients
from support.marks import redundant
from support.oracle import assert_same_answer, sixteen_bit_errors
from support.quantized_checkpoints import make_awq, make_compressed, make_fp8
from support.quantized_models import PROJECTIONS, packed_modules

pytestmark = pytest.mark.slow
ONE = {"max_num_seqs": 1}
PROMPTS = random_prompts(20)
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False}
FORMATS = {
    "fp8": lambda source, folder: make_fp8(source, folder, (32, 32)),
    "fp8 by tensor": lambda source, folder: make_fp8(source, folder, None),
    "awq": lambda source, folder: make_awq(source, folder, 8),
    "int4": lambda source, folder: make_compressed(source, folder, INT4),
    "int8": lambda source, folder: make_compressed(source, folder, {"strategy": "channel", "symmetric": False}),
}


@pytest.fixture(scope="module")
def awq(tiny, tmp_path_factory):
    return make_awq(tiny, tmp_path_factory.mktemp("awq"))


def packed_in(llm, part=0):
    return packed_modules(llm._core.runner.parts[part].weights.model)


def answer(llm, **options):
    return llm.generate(PROMPTS, greedy(4, **options))


@pytest.mark.parametrize(
    ("family", "name", "fields"),
    [
        ("qwen3-moe", "fp8", {}),
        redundant("qwen3-moe", "awq", {"tensor_parallel_size": 4, "expert_parallel_size": 2}),
        redundant("llama", "int4", {"tensor_parallel_size": 2, "scan_layers": False}),
        redundant("qwen2", "int8", {}),
        redundant("mixtral", "awq", {}),
        redundant("deepseek-v3", "fp8", {}),
        redundant("qwen3-next", "fp8", {"tensor_parallel_size": 2}),
        redundant("phi3", "int4", {"tensor_parallel_size": 2}),
        redundant("gpt-neox", "int8", {}),
        redundant("ministral3", "fp8 by tensor", {}),
    ],
)
def test_the_answer_is_that_of_the_dequantised_weights(tmp_path, on_cpus, family, name, fields):
    quantized, twin = FORMATS[name](make_family(tmp_path / "floats", family), tmp_path)
    with engine(quantized, **ONE, **fields) as llm:
        assert packed_in(llm)
        assert_same_answer(twin, answer(llm))


@pytest.mark.redundant
@pytest.mark.parametrize("name", ["fp8", "awq"])
def test_the_matmuls_of_accelerators_give_it_too(tmp_path, without_cpp, name):
    quantized, twin = FORMATS[name](make_family(tmp_path / "floats", "qwen3-moe"), tmp_path)
    assert_same_answer(twin, answer(engine(quantized, **ONE)))


@pytest.mark.redundant
def test_a_model_with_an_image_encoder_packs_that_too(tmp_path):
    quantized, twin = make_fp8(make_vision_checkpoint(tmp_path / "floats", "qwen3.5"), tmp_path)
    with engine(quantized, **ONE) as llm:
        assert packed_in(llm) >= {"q_proj", "in_proj_qkv", "linear_fc1"}
        assert_same_answer(twin, answer(llm))


@pytest.mark.redundant
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_in_16_bits_the_usual_bound_holds(awq, dtype):
    completions = engine(awq.quantized, dtype=dtype).generate(random_prompts(20, 9, 14), greedy(8, return_logits=True))
    ours, theirs = sixteen_bit_errors(awq.twin, completions, dtype)
    assert ours <= 1.5 * theirs


@pytest.mark.redundant
def test_quantization_rounds_only_what_the_checkpoint_left_in_floats(awq):
    found = engine(awq.quantized, quantization="int8").weights()
    for name, tensor in load_file(awq.twin / "model.safetensors").items():
        assert np.array_equal(found[name], tensor) != name.endswith(("embed_tokens.weight", "lm_head.weight")), name
    model = mirjax.load_model(awq.quantized, quantization="int4", progress=False)
    with engine(awq.quantized, weights=model, share_weights=True, quantization="int4") as llm:
        assert llm.config.quantization == "int4"


@pytest.mark.redundant
def test_a_layer_in_floats_leaves_the_others_packed_and_alone_is_rounded(tiny, tmp_path):
    quantized, twin = make_awq(tiny, tmp_path, kept=r"lm_head|layers\.0\.")
    with engine(quantized, scan_layers=True, **ONE) as llm:
        assert packed_in(llm) == PROJECTIONS and llm.config.scan_layers is False
        assert_same_answer(twin, answer(llm))
    assert packed_modules(mirjax.load_model(quantized, progress=False)) == PROJECTIONS
    found = engine(quantized, quantization="int8").weights()
    for name, tensor in load_file(twin / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            assert np.array_equal(found[name], tensor) != (".layers.0." in name), name


@pytest.mark.redundant
def test_codes_that_cannot_stay_packed_are_reported_and_not_rounded_again(tiny, tmp_path, caplog):
    quantized, twin = make_awq(tiny, tmp_path, kept="lm_head|gate_proj")
    found = engine(quantized, quantization="int8").weights()
    assert "quantised weights are held in floats, such as model.layers.0.mlp.gate_proj.weight" in caplog.text
    name = "model.layers.0.mlp.up_proj.weight"
    np.testing.assert_array_equal(found[name], load_file(twin / "model.safetensors")[name])


@pytest.mark.redundant
def test_where_only_the_quantised_matmul_fails_to_compile_xla_takes_its_place(awq, on_cpus, monkeypatch):
    built, failed = library._default, library.Library(problem="no such instruction")
    monkeypatch.setattr(library, "_default", lambda kernel: failed if kernel == "quantized" else built(kernel))
    with engine(awq.quantized, **ONE) as llm:
        assert packed_in(llm) == PROJECTIONS
        assert_same_answer(awq.twin, answer(llm))
    with pytest.raises(mirjax.InvalidArgumentError, match="but no such instruction"):
        engine(awq.quantized, activation_dtype="int8")


@pytest.mark.redundant
def test_a_packed_engine_takes_updates_only_in_its_own_scheme(awq, tmp_path):
    newer = make_awq(floats := make_checkpoint(tmp_path / "floats", seed=1), tmp_path / "newer")
    make_adapter(tmp_path / "adapter", awq.twin)
    with engine(awq.quantized, **ONE) as llm:
        for other in (llm.weights(), floats, make_awq(floats, tmp_path / "finer", 8).quantized, tmp_path / "adapter"):
            with pytest.raises(
                mirjax.CheckpointError, match=r"as its checkpoint's int4 codes, but .* build a new engine"
            ):
                llm.update_weights(other)
        assert_same_answer(awq.twin, answer(llm))
        llm.update_weights(newer.quantized)
        assert_same_answer(newer.twin, answer(llm))


@pytest.mark.redundant
def test_given_weights_decide_what_is_packed(tiny, awq):
    with engine(tiny, weights=awq.quantized, **ONE) as llm:
        assert packed_in(llm) == PROJECTIONS
        assert_same_answer(awq.twin, answer(llm))
    with engine(awq.quantized, weights=load_file(tiny / "model.safetensors"), **ONE) as llm:
        assert not packed_in(llm)
        assert_same_answer(tiny, answer(llm))
        llm.update_weights(awq.quantized)
        assert_same_answer(awq.twin, answer(llm))
    with pytest.raises(mirjax.CheckpointError, match="which the model has no place for"):
        engine(awq.quantized, weights=load_file(awq.quantized / "model.safetensors"))


@pytest.mark.redundant
def test_an_adapter_is_served_on_the_codes_or_merged_into_floats(awq, tmp_path):
    make_adapter(adapter := tmp_path / "adapter", awq.twin)
    with engine(awq.quantized, **ONE) as llm:
        llm.add_lora("served", adapter)
        assert_as_with_peft(awq.twin, adapter, answer(llm, lora="served")[0])
    with engine(awq.quantized, weights=adapter, **ONE) as llm:
        assert packed_in(llm) == {"o_proj", "gate_proj", "up_proj"}
        assert_as_with_peft(awq.twin, adapter, answer(llm)[0])


@pytest.mark.redundant
@pytest.mark.parametrize(("family", "name"), [("llama", "int4"), ("qwen3-moe", "fp8")])
def test_an_adapter_trains_through_a_frozen_base_that_an_engine_shares(tmp_path, family, name):
    quantized, twin = FORMATS[name](make_family(tmp_path / "floats", family), tmp_path)
    assert not jax.tree.leaves(nnx.state(mirjax.load_model(quantized, progress=False), nnx.Param))
    model = mirjax.load_model(quantized, lora=mirjax.LoRA(4, 6, ["q_proj", "o_proj"]), progress=False)
    assert packed_modules(model) == PROJECTIONS and model.quantization is None
    nnx.update(model, jax.tree.map(lambda values: values + 0.05, nnx.state(model, nnx.Param)))
    adapter, tokens = mirjax.save_lora(model, tmp_path / "adapter"), np.array(PROMPTS) + 1
    graph, params, frozen = nnx.split(model, nnx.Param, ...)
    gradients = jax.jit(jax.grad(lambda params: nnx.merge(graph, params, frozen).logprobs(tokens).sum()))(params)
    ours = mirjax.lora_tensors(nnx.merge(graph, gradients, frozen))
    for tensor, expected in peft_gradients(twin, adapter, tokens, np.ones(tokens.shape), 1.0)[1].items():
        np.testing.assert_allclose(ours[tensor], expected, atol=1e-4 * abs(expected).max(), rtol=0, err_msg=tensor)

    with engine(quantized, weights=model, share_weights=True, **ONE) as llm:
        held, given = (jax.tree.leaves(arrays) for arrays in (llm._core.runner.weights.arrays, weights_of(model)))
        assert {array.unsafe_buffer_pointer() for array in held} == {array.unsafe_buffer_pointer() for array in given}
        llm.add_lora("policy", model)
        assert_as_with_peft(twin, adapter, answer(llm, lora="policy")[0])
    with engine(quantized, weights=model, **ONE) as llm:
        assert_as_with_peft(twin, adapter, answer(llm)[0])


@pytest.mark.redundant
def test_a_snapshot_and_a_fork_go_on_alike(awq, tmp_path):
    with engine(awq.quantized, **ONE) as llm:
        handle = llm.submit(PROMPTS[0], greedy(12))
        llm.step()
        llm.save(tmp_path / "snapshot")
        copies = [llm.fork(), mirjax.LLM.restore(tmp_path / "snapshot")]
        for copy in copies:
            assert packed_in(copy) == PROJECTIONS
            assert copy.handles()[0].result().token_ids == handle.result().token_ids


@pytest.mark.redundant
def test_a_draft_model_stays_packed_even_for_a_deterministic_target(tiny, awq):
    with engine(tiny, speculation=str(awq.quantized), deterministic=True, **ONE) as llm:
        assert packed_in(llm, 1) == PROJECTIONS and not packed_in(llm)
        assert tokens_of(answer(llm)) == tokens_of(answer(engine(tiny, **ONE)))


@pytest.mark.parametrize("load", [engine, mirjax.load_model])
def test_deterministic_is_refused(awq, load):
    with pytest.raises(mirjax.InvalidArgumentError, match="not known to repeat exactly; dequantise them"):
        load(awq.quantized, deterministic=True)


@pytest.mark.redundant
@pytest.mark.parametrize("format", ["orbax", "safetensors"])
def test_convert_dequantises_to_the_configs_dtype(tmp_path, format):
    quantized, twin = make_awq(make_checkpoint(tmp_path / "floats", dtype="float16"), tmp_path)
    folder = mirjax.convert(quantized, tmp_path / "out", format=format, progress=False)
    config = json.loads((folder / "config.json").read_text())
    assert config["dtype"] == "float16" and "quantization_config" not in config
    found = engine(folder).weights()
    for name, tensor in load_file(twin / "model.safetensors").items():
        np.testing.assert_array_equal(found[name], tensor.astype(np.float16), err_msg=name)


@pytest.mark.redundant
def test_doctor_checks_it_against_transformers_on_the_dequantised_weights(awq, capsys):
    small = (f"--config.{name}={value}" for name, value in (SMALL | ONE).items())
    status = main(["doctor", f"--model={awq.quantized}", "--check", *small, "--prompt_tokens=30"])
    assert status == 0 and "agrees" in capsys.readouterr().out
