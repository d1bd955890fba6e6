"""What the engine's real programs cost on a GPU, with every default. All of it is compiled, and none is timed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import mirjax
from mirjax.config.parallel import Split
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.tools.planning import costs, hlo, report
from mirjax.tools.planning.counts import count
from mirjax.tools.planning.targets import TARGETS, AbsentPlacement
from mirjax_kernels import ExpertWeights, routed_experts
from support.marks import redundant
from support.published import cut_to
from support.targets import compile_for, in_compiler_process

pytestmark = pytest.mark.offline_compile
KINDS = "llama-8b", "qwen3-30b", "gpt-oss-20b", "qwen3.5-9b", "gemma4-e2b", "gemma4-26b", "deepseek-v2-lite"
PREFILL = 0
PUBLISHED = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"},
}


def compile_steps(target, name, layers, batches, fields):
    """A name such as `qwen3-8b:awq` is that model as published in one of `PUBLISHED`."""
    placement, (name, _, scheme) = AbsentPlacement.on(TARGETS[target], Split()), name.partition(":")
    settings = cut_to(name, layers) | ({"quantization_config": PUBLISHED[scheme]} if scheme else {})
    design = blueprint(Settings(settings), mirjax.EngineConfig(**fields), placement)
    works = [costs.decode(design, batch, 1024) if batch else costs.prefill(design, 2048) for batch in batches]
    found, memory = [costs.cost_of(work, placement) for work in works], design.memory
    steps = {
        str(cost.work): {
            "launches": cost.layer_launches,
            "layer_syncs": cost.layer_syncs,
            "syncs": [cost.greedy.syncs.total(), cost.sampling.syncs.total()],
            "moved": cost.moved_bytes / cost.need.bytes,
            "copied": cost.greedy.weight_copy_bytes,
            "new_kernels": cost.new_kernels,
            "spilled": cost.spill_bytes,
            "step": cost.memory_bytes / memory.step,
            "beside_pool": (cost.memory_bytes + cost.greedy.largest_matmul_operand)
            / (memory.budget - memory.weights - memory.slots - memory.pools),
            "operand": cost.greedy.largest_matmul_operand / memory.autotuning,
            "unknown_loops": sorted(cost.greedy.unknown_loops | cost.sampling.unknown_loops),
            "pallas_calls": cost.greedy.pallas_calls,
        }
        for cost in found
    }
    backends = {choice.name for choice in design.backends.values()}
    return {"steps": steps, "backends": sorted(backends), "table": report.table(found)}


def steps_of(target, name, layers, batches, **fields):
    found, _ = in_compiler_process(target, compile_steps, name, layers, batches, fields)
    print(f"\n{name} on {target}\n{found['table']}")
    for step in found["steps"].values():
        assert not step["unknown_loops"] and not step["copied"] and not step["spilled"]
        assert step["step"] <= 1 and step["operand"] <= 1 and step["beside_pool"] < 1
    return found["steps"], found["backends"]


def assert_near_the_roofline(target, name, layers, batches, **fields):
    steps, backends = steps_of(target, name, layers, batches, **fields)
    assert backends == ["pallas_gpu"] and all(step["new_kernels"] for step in steps.values())
    for work, step in steps.items():
        assert step["layer_syncs"] == 0 and step["syncs"][0] <= 2 and step["syncs"][1] <= 5, work
        assert 8 < step["launches"] <= (40 if "decode" in work else 200), work
        assert 0.99 < step["moved"] <= 1.2 and step["pallas_calls"] >= (layers or 24), work
    return steps


@pytest.mark.full_size
@pytest.mark.parametrize("name", KINDS)
def test_a_whole_model_on_an_h100(name):
    steps = assert_near_the_roofline("h100", name, None, [1, 32, 256, PREFILL])
    assert max(step["step"] for step in steps.values()) > 0.5  # The reserve follows what the step compiles to.


@pytest.mark.parametrize(
    ("name", "batches"),
    [
        redundant("qwen3-30b", [1]),
        redundant("gpt-oss-20b", [256]),
        ("qwen3.5-9b", [32]),
        redundant("qwen3.5-9b", [PREFILL]),
        redundant("deepseek-v2-lite", [32]),
    ],
)
def test_a_shallow_model_on_an_h100(name, batches):
    assert_near_the_roofline("h100", name, 4, batches)


def whole(*case):
    return pytest.param(*case, marks=pytest.mark.full_size)


@pytest.mark.parametrize(
    ("target", "name", "quantization", "layers", "batches"),
    [
        ("h100", "qwen3-30b:fp8", None, 2, [32]),
        redundant("l4", "qwen3-8b", "int4", 2, [1, PREFILL]),
        whole("h100", "qwen3-30b:fp8", None, None, [1, 32]),
        # An L4 holds 24 of its 48 layers.
        whole("l4", "qwen3-30b:fp8", None, 24, [1, 32]),
        *(whole(target, "qwen3-8b", "int4", None, [1, 32]) for target in ("h100", "l4")),
        *(whole(target, "qwen3-8b:awq", None, None, [1, 32]) for target in ("h100", "l4")),
    ],
)
def test_a_quantised_model_moves_little_more_than_its_packed_bytes(target, name, quantization, layers, batches):
    """A layer has an attention call and four quantised matmuls."""
    steps = assert_near_the_roofline(target, name, layers, batches, quantization=quantization)
    assert all(step["pallas_calls"] >= 5 * (layers or 36) for step in steps.values())


@pytest.mark.redundant
def test_int4_on_a_t4_copies_no_weight_in_a_decode_and_has_room_for_a_prefills_copy():
    fields = {"quantization": "int4", "max_num_seqs": 8}
    found, _ = in_compiler_process("t4", compile_steps, "qwen3-8b", 2, [8, PREFILL], fields)
    print(found["table"])
    decode, prefill = found["steps"].values()
    assert found["backends"] == ["xla"] and not decode["copied"] and prefill["copied"]
    assert all(step["step"] <= 1 and step["beside_pool"] < 1 and not step["spilled"] for step in (decode, prefill))


@pytest.mark.parametrize(
    ("name", "layers", "batches", "fields"),
    [
        ("llama-8b", 1, [32], {}),
        pytest.param("llama-8b", None, [32, PREFILL], {}, marks=pytest.mark.full_size),
        pytest.param("qwen3-30b", 2, [32, PREFILL], {"lora_experts": True}, marks=pytest.mark.full_size),
        pytest.param("llama-8b", 2, [32], {"max_lora_rank": 128}, marks=pytest.mark.full_size),
    ],
    ids=["one layer", "whole", "experts", "grouped"],
)
def test_adapters_add_no_host_sync_on_an_h100(name, layers, batches, fields):
    found, _ = in_compiler_process("h100", compile_steps, name, layers, batches, {"max_loras": 8, **fields})
    print(f"\n{name} with adapters on h100\n{found['table']}")
    for work, step in found["steps"].items():
        assert step["layer_syncs"] == 0 and step["syncs"][0] <= 2 and step["syncs"][1] <= 5, work
        assert not step["unknown_loops"] and step["step"] <= 1, work
        assert step["moved"] > 1.005, work  # The adapters are read.


@pytest.mark.full_size
@pytest.mark.parametrize("target", ["a100", "l4", "b200"])
@pytest.mark.parametrize("name", ["gpt-oss-20b", "qwen3.5-9b"])
def test_a_shallow_model_on_the_other_gpus(target, name):
    assert_near_the_roofline(target, name, 4, [32, PREFILL])


@pytest.mark.parametrize("batch", [redundant(8), pytest.param(PREFILL, marks=pytest.mark.full_size)])
def test_int8_on_a_t4_copies_no_weight_and_syncs_at_most_twice_a_layer(batch):
    """With so few rows, the room for the logits does not hide whether the reserve covers the activations."""
    steps, backends = steps_of("t4", "qwen3-8b", 1, [batch], quantization="int8", max_num_seqs=8)
    assert backends == ["xla"] and all(step["layer_syncs"] <= 2 for step in steps.values())


def count_beside_xla(target, folder):
    """Routed experts, with a sort, library calls and Pallas calls: our count, and the leaves among XLA's own thunks."""
    shape = jax.ShapeDtypeStruct
    routing = shape((512, 8), "int32"), shape((512, 8), "float32")
    weights = (ExpertWeights(shape((16, 256, 256), "bfloat16")) for _ in range(2))

    def layer(x, *rest):
        return routed_experts(x @ x.T @ x, *rest, activation=jax.nn.relu, implementation="pallas_gpu")

    options = {"compiler_options": {"xla_dump_to": folder}}
    compiled = compile_for(target, layer, shape((512, 256), "bfloat16"), *routing, *weights, **options)
    (thunks,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
    kinds = re.findall(r"^\s*(?:\d+: )?(k[A-Z]\w+)", thunks.read_text(), re.MULTILINE)
    leaves = [kind for kind in kinds if kind not in ("kCommandBuffer", "kSequential")]
    return count(hlo.parse(compiled.as_text()), [], {}).launches.total(), len(leaves)


@pytest.mark.full_size
def test_the_launches_are_those_that_xla_lists_for_an_h100(tmp_path):
    (ours, theirs), _ = in_compiler_process("h100", count_beside_xla, str(tmp_path))
    assert ours == theirs > 10


@pytest.mark.redundant
def test_doctor_prints_a_dense_models_plan_and_costs_and_keeps_its_hlo(tmp_path):
    if missing := TARGETS["h100"].missing_compiler():
        pytest.skip(missing)
    (tmp_path / "config.json").write_text(json.dumps(cut_to("llama-8b", 2)))
    flags = f"--model={tmp_path}", "--target=H100", "--batch_sizes=32", f"--dump={tmp_path / 'hlo'}"
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    done = subprocess.run([sys.executable, "-m", "mirjax", "doctor", *flags], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "decode 32   prefill 2048" in done.stdout and "not a measurement" in done.stdout
    assert "ptxas" not in done.stdout + done.stderr and re.search(r"memory +71\.19 GiB: weights 2\.77", done.stdout)

    def row(name):
        return [float(each) for each in re.search(rf"^{name}  +(.*)$", done.stdout, re.MULTILINE)[1].split()]

    # Two layers and the head, each request's K and V, and each token's embedding.
    weights = 2 * (2 * 4096 * (6144 + 4096 + 3 * 14336) + 4096 * 128256)
    needed = [(weights + 2 * 4096 * keys) / 1e9 for keys in (32 * 1025 + 32, 2 * 2048 + 2048)]
    assert row("GB needed") == pytest.approx(needed, abs=0.006)
    assert row("GB moved") == pytest.approx(needed, rel=0.02)
    assert row("host syncs, greedy") == [2, 2] and row("host syncs in a layer") == row("GB of weights copied") == [0, 0]
    assert max(row("launches in a layer")) <= 40 and max(row("host syncs, top-k and top-p")) <= 5
    for name in ("decode_32", "prefill_2048"):
        text = (tmp_path / "hlo" / f"{name}.hlo.txt").read_text()
        assert text.startswith("HloModule") and "mosaic_gpu" in text and ".remat" not in text
