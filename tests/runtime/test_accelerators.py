"""The whole step, compiled for devices that are not there, at the shapes of real models and the default sizes."""

import functools
import json
import math
import re

import jax
import jax.numpy as jnp
import pytest

import mirjax
from mirjax.config.parallel import Split
from mirjax.engine.build import blueprint
from mirjax.engine.placing import divide
from mirjax.kv_cache.specs import Kind, RecurrentSpec
from mirjax.models import Settings, empty_model
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets
from mirjax.runtime.encoder import Encoder
from mirjax.runtime.hooks import HookLayout
from mirjax.runtime.page_copy import Mover
from mirjax.runtime.programs import lower
from mirjax.runtime.step import DeviceState, step_program
from mirjax.tools.planning.targets import TARGETS, AbsentPlacement
from mirjax.types.hooks import KEYS
from support.marks import redundant
from support.published import MODELS, cut_to
from support.targets import in_compiler_process, lower_for_tpu, memory_of

# `tests/tools/planning/test_costs.py` keeps shallow models of each kind in CI.
BUILDS = [(target, model) for target in ("v6e", "h100") for model in ("qwen3.5-9b", "gpt-oss-20b", "llama-8b")]
BUILDS += [("v5e", "llama-3b"), ("t4", "llama-3b")]


def plan(target, name, fields):
    config, settings = mirjax.EngineConfig(**fields), Settings(MODELS[name])
    placement = AbsentPlacement.on(TARGETS[target], divide(config, [empty_model(settings)]))
    # Qwen3.5's processor takes an image of up to 4,096 pixels square, which is so many patches.
    return blueprint(settings, config, placement, 65536), placement


def compile_engine(target, name, fields=()):
    design, placement = plan(target, name, dict(fields))
    config, model = design[:2]
    shapes, choices = DeviceState.shapes(config, model, placement.platform), buckets(config)
    report = {"tokens": config.num_pages * config.page_size, "budget": design.memory.budget}
    report |= {"logits": 4 * config.max_num_seqs * model.config.vocab_size}
    report |= {"state": sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(shapes))}
    for kind, bucket in {"decode": [b for b in choices if b.decode][-1], "mixed": choices[-1]}.items():
        compiled = lower(step_program(config, model, placement, shapes, bucket), placement.mesh).compile()
        report[kind] = memory_of(compiled) | {
            "kernel": "tpu_custom_call" in (t := compiled.as_text()) or "mosaic_gpu" in t
        }
    moved = config.pools_of(RecurrentSpec) or config.pools[:1]
    report |= {
        "smallest": min(
            each.pages * each.page_bytes for each in config.pools if each.kind in (Kind.FULL, Kind.RECURRENT)
        )
    }
    program_specs = Mover(moved[0], shapes.pages[config.pools.index(moved[0])], placement).program_specs().values()
    report["moves"] = max(memory_of(lower(each, placement.mesh).compile())["temporary"] for each in program_specs)
    if design.most_rows:
        program_spec = [
            *Encoder(config, model, placement, shapes.pages[-1], design.most_rows).program_specs().values()
        ][-1]
        report["encoder"] = memory_of(lower(program_spec, placement.mesh).compile())["temporary"]
    return report


@pytest.mark.parametrize(
    ("target", "name", "layers", "kernels"),
    [
        ("v5e", "qwen3-30b", 8, ["pallas_tpu"] * 2),
        ("v6e", "qwen3.5-9b", 8, ["pallas_tpu"] * 2),
        redundant("v5e", "gemma4-e2b", None, ["pallas_tpu"]),
        redundant("v6e", "gemma4-26b", None, ["pallas_tpu"] * 2),
        redundant("v6e", "deepseek-v2-lite", None, ["xla", "pallas_tpu"]),
    ],
    ids=str,
)
def test_a_whole_step_is_lowered_for_a_tpu_with_no_libtpu(target, name, layers, kernels):
    placement = AbsentPlacement(TARGETS[target].descriptions(1), target=TARGETS[target])
    free = None if layers else 2**37  # A whole model need not fit one chip to be lowered.
    config, model, backends, *_ = blueprint(Settings(cut_to(name, layers)), mirjax.EngineConfig(), placement, free=free)
    assert config.scan_layers and [choice.name for choice in backends.values()] == kernels
    for bucket in (buckets(config)[0], buckets(config)[-1]):
        program_spec = step_program(
            config, model, Placement.default(), DeviceState.shapes(config, model, "tpu"), bucket
        )
        program, *shapes = program_spec.arguments()
        assert (
            lower_for_tpu(target, functools.partial(program_spec.function, program), *shapes).count("tpu_custom_call")
            >= 2
        )


def hooked_step(name, placement, grid):
    """A decode that steers, and patches and captures a residual and an attention pattern. Also its pools' bytes."""
    config, model, *_ = blueprint(Settings(cut_to(name, 2)), mirjax.EngineConfig(), placement)
    sites = (((model.config.width,), 1), ((MODELS[name]["num_attention_heads"], KEYS), 1))
    bucket = [each for each in buckets(config) if each.decode][1]._replace(
        hooks=HookLayout(1, sites, (), sites, 0, 256)
    )
    shapes = DeviceState.shapes(config, model, placement.platform)
    pools = sum(pool.pages * pool.page_bytes for pool in config.pools)
    return step_program(config, model, grid, shapes, bucket), pools


def compile_hooked(target, name):
    placement = AbsentPlacement.on(TARGETS[target], Split())
    program_spec, pools = hooked_step(name, placement, placement)
    return memory_of(lower(program_spec, placement.mesh).compile()) | {"pools": pools}


@pytest.mark.parametrize("name", ["llama-8b", redundant("deepseek-v2-lite")])
def test_a_step_with_hooks_is_lowered_for_a_tpu(name):
    placement = AbsentPlacement(TARGETS["v6e"].descriptions(1), target=TARGETS["v6e"])
    program_spec, _ = hooked_step(name, placement, Placement.default())
    program, *shapes = program_spec.arguments()
    assert "tpu_custom_call" in lower_for_tpu("v6e", functools.partial(program_spec.function, program), *shapes)


@pytest.mark.offline_compile
@pytest.mark.redundant
@pytest.mark.parametrize("name", ["llama-8b", "deepseek-v2-lite"])
def test_a_step_with_hooks_compiles_for_an_h100_and_never_copies_the_cache(name):
    memory, _ = in_compiler_process("h100", compile_hooked, name)
    assert memory["aliased"] >= memory["pools"] > 10 * memory["temporary"]


def collectives_of(text):
    """Each one's kind, the shape that it gives, and whether it lies in a layer."""
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    found = re.findall(rf'= .*\[([\d,]*)\]\S* ({kinds})(?:-start)?\(.*op_name="(.*?)"', text)
    assert len(found) == len(re.findall(rf" ({kinds})(?:-start)?\(", text))
    return [
        (kind, json.loads(f"[{shape}]"), bool(re.search("/(attention|mlp)/", scope))) for shape, kind, scope in found
    ]


def compile_slice(target, name, sizes):
    """The largest step. Shares are one device's part of the whole model, times the ways that it is split."""
    design, placement = plan(target, name, sizes | {"scan_layers": True})
    split = placement.split
    config, model = design[:2]
    shapes, bucket = DeviceState.shapes(config, model, placement.platform), buckets(config)[-1]
    compiled = lower(step_program(config, model, placement, shapes, bucket), placement.mesh).compile()
    text, whole = compiled.as_text(), type(model)(model.config, jnp.dtype(config.dtype), scan_layers=True)
    own, every = (sum(spec.values_per_token for spec in each.cache_specs) for each in (model, whole))
    width, tokens, experts = model.config.width, bucket.tokens * split.peers, model.config.layers[0].experts
    return memory_of(compiled) | {
        "kernel": "tpu_custom_call" in text or "mosaic_gpu" in text,
        "collectives": collectives_of(text),
        "shares": [design.memory.weights * split.size / whole.weight_bytes, own * split.tensor / every],
        "planned": design.memory.weights + design.memory.pools,
        "budget": design.memory.budget,
        "pools": design.memory.pools,
        "activations": [[tokens, width], [tokens, experts and experts.chosen], [bucket.rows, model.config.vocab_size]],
    }


@pytest.mark.offline_compile
@pytest.mark.parametrize(
    ("target", "model", "sizes"),
    [
        ("v6e", "llama-70b", {"tensor_parallel_size": 8}),
        ("v6e", "gpt-oss-120b", {"data_parallel_size": 2, "expert_parallel_size": 4}),
        ("h100", "llama-70b", {"tensor_parallel_size": 4}),
    ],
)
def test_a_split_step_compiles_fits_and_gathers_no_weight_or_cache(target, model, sizes):
    report, spills = in_compiler_process(target, compile_slice, model, sizes)
    assert report["kernel"] and not any(spills) and all(1 <= share <= 1.1 for share in report["shares"])
    assert report["aliased"] >= report["pools"] > 2**33 and report["temporary"] < 2**30
    assert report["planned"] <= report["arguments"] < 1.02 * report["planned"]
    assert report["arguments"] + report["temporary"] < report["budget"]
    moved = [shape for kind, shape, _ in report["collectives"] if kind not in ("all-reduce", "reduce-scatter")]
    assert moved and all(shape in report["activations"] for shape in moved)
    if model == "llama-70b":
        assert [kind for kind, _, in_layer in report["collectives"] if in_layer] == ["all-reduce"] * 2


@pytest.mark.offline_compile
@pytest.mark.full_size
@pytest.mark.parametrize(("target", "model"), BUILDS)
def test_the_step_compiles_fits_and_never_copies_the_cache(target, model):
    report, spills = in_compiler_process(target, compile_engine, model)
    assert report["smallest"] > 2**31 and report["moves"] < report["smallest"] / 8
    assert model != "gpt-oss-20b" or report["tokens"] > 4 * 131072  # Four whole contexts.
    for memory in (report["decode"], report["mixed"]):
        assert memory["kernel"] == (target != "t4")
        assert memory["aliased"] >= report["state"]
        # The sampler's copies of the logits, and less than any pool or stack of weights.
        assert memory["temporary"] < 5 * report["logits"] + 2**27 < report["smallest"]
        assert memory["arguments"] + memory["temporary"] < report["budget"]
    assert report["mixed"]["arguments"] + report.get("encoder", 0) < report["budget"]
    assert bool(spills) == (target == "h100") and not any(spills)


@pytest.mark.offline_compile
@pytest.mark.full_size
@pytest.mark.parametrize("target", ["v5e", "t4"])
def test_an_8b_model_in_int8_fits_16_gb_with_a_pool_of_16000_tokens(target):
    fields = {"quantization": "int8", "max_num_seqs": 64, "page_size": 128, "num_pages": 125}
    report, _ = in_compiler_process(target, compile_engine, "qwen3-8b", fields)
    assert report["tokens"] == 16000 and report["moves"] < report["smallest"] / 8
    for memory in (report["decode"], report["mixed"]):
        assert memory["kernel"] == (target != "t4") and memory["aliased"] >= report["state"]
        # Less than the head alone would take in 16 bits.
        assert memory["temporary"] < 2 * 151936 * 4096
        assert memory["arguments"] + memory["temporary"] < report["budget"]
