"""The whole step, compiled for devices that are not there, at the shapes of real models and the default sizes."""

import json
import math
import re

import jax
import jax.numpy as jnp
import pytest

import mirjax
from mirjax.engine.build import blueprint
from mirjax.engine.placing import divide
from mirjax.models import Decoder, Settings, model_config
from mirjax.pools import Kind
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets
from mirjax.runtime.encoder import Encoder
from mirjax.runtime.moves import Mover
from mirjax.runtime.programs import lower
from mirjax.runtime.step import DeviceState, step_recipe
from support.checkpoints import GPT_OSS_20B
from support.targets import device_of, devices_of, in_compiler_process, memory_of

LLAMA_3 = {
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
SMALL = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}
SMALL |= {"tie_word_embeddings": True}
MODELS = {"llama-8b": LLAMA_3 | LARGE, "llama-3b": LLAMA_3 | SMALL, "gpt-oss-20b": GPT_OSS_20B}
# The other sizes of Qwen3.5-9B are its family's defaults.
QWEN_TEXT = {"max_position_embeddings": 262144, "rope_parameters": {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}}
MODELS["qwen3.5-9b"] = {"architectures": ["Qwen3_5ForConditionalGeneration"], "text_config": QWEN_TEXT}
MODELS["qwen3.5-9b"] |= {"vision_config": {"out_hidden_size": 4096}}
MODELS["llama-70b"] = LLAMA_3 | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
MODELS["llama-70b"] |= {"num_hidden_layers": 80}
MODELS["gpt-oss-120b"] = GPT_OSS_20B | {"num_hidden_layers": 36, "num_local_experts": 128}
MODELS["gpt-oss-120b"] |= {"layer_types": ["sliding_attention", "full_attention"] * 18}
MODELS["qwen3-8b"] = LARGE | {"architectures": ["Qwen3ForCausalLM"], "vocab_size": 151936, "num_key_value_heads": 8}
MODELS["qwen3-8b"] |= {"intermediate_size": 12288, "num_hidden_layers": 36, "max_position_embeddings": 40960}
# The kernel, the default dtype, and the GiB that JAX may use.
TARGETS = {
    "v6e": ("pallas_tpu", "bfloat16", 31.2),
    "h100": ("pallas_gpu", "bfloat16", 59),
    "v5e": ("pallas_tpu", "bfloat16", 15.7),
    "t4": ("xla", "float16", 11),
}
# The longest come first, so that no core waits for one at the end.
BUILDS = [(target, model) for target in ("v6e", "h100") for model in ("qwen3.5-9b", "gpt-oss-20b")]
# The split and the int8 builds below put a dense model through each of these compilers too.
_DENSE = [("v6e", "llama-8b"), ("v5e", "llama-3b"), ("h100", "llama-8b"), ("t4", "llama-3b")]
BUILDS += [pytest.param(*each, marks=pytest.mark.redundant) for each in _DENSE]


def compile_engine(target, name, fields=()):
    attention, dtype, gib = TARGETS[target]
    placement, config = (
        Placement((device_of(target),)),
        mirjax.EngineConfig(attention=attention, dtype=dtype, **dict(fields)),
    )
    # Qwen3.5's processor takes an image of up to 4,096 pixels square, which is so many patches.
    design = blueprint(Settings(MODELS[name]), config, placement, 65536, free=int(gib * 2**30))
    config, model = design[:2]
    shapes, choices = DeviceState.shapes(config, model, placement.platform), buckets(config)
    report = {"tokens": config.num_pages * config.page_size}
    report |= {"logits": 4 * config.max_num_seqs * model.config.vocab_size}
    report |= {"state": sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(shapes))}
    for kind, bucket in {"decode": [b for b in choices if b.decode][-1], "mixed": choices[-1]}.items():
        compiled = lower(step_recipe(config, model, placement, shapes, bucket), placement.mesh).compile()
        report[kind] = memory_of(compiled) | {
            "kernel": "tpu_custom_call" in (t := compiled.as_text()) or "mosaic_gpu" in t
        }
    moved = config.pools_of(Kind.RECURRENT) or config.pools[:1]
    report |= {"smallest": min(each.pages * each.page_bytes for each in config.pools_of(Kind.FULL, Kind.RECURRENT))}
    recipes = Mover(moved[0], shapes.pages[config.pools.index(moved[0])], placement).recipes().values()
    report["moves"] = max(memory_of(lower(each, placement.mesh).compile())["temporary"] for each in recipes)
    if design.most_rows:
        recipe = [*Encoder(config, model, placement, shapes.pages[-1], design.most_rows).recipes().values()][-1]
        report["encoder"] = memory_of(lower(recipe, placement.mesh).compile())["temporary"]
    return report


def collectives_of(text):
    """Each one's kind, the shape that it gives, and whether it lies in the loop over layers, inside that over trips."""
    kinds = "all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute"
    found = re.findall(rf'= .*\[([\d,]*)\]\S* ({kinds})(?:-start)?\(.*op_name="(.*?)"', text)
    assert len(found) == len(re.findall(rf" ({kinds})(?:-start)?\(", text))
    return [(kind, json.loads(f"[{shape}]"), scope.count("while/body") > 1) for shape, kind, scope in found]


def compile_slice(target, name, sizes):
    """The largest step. Shares are one device's part of the whole model, times the ways that it is split."""
    (attention, dtype, gib), settings = TARGETS[target], Settings(MODELS[name])
    config = mirjax.EngineConfig(attention=attention, dtype=dtype, **sizes)
    split = divide(config, [model_config(settings)])
    placement = Placement(devices_of(target, split.size), split)
    design = blueprint(settings, config, placement, free=int(gib * 2**30))
    config, model = design[:2]
    shapes, bucket = DeviceState.shapes(config, model, placement.platform), buckets(config)[-1]
    compiled = lower(step_recipe(config, model, placement, shapes, bucket), placement.mesh).compile()
    text, whole = compiled.as_text(), Decoder(model.config, jnp.dtype(dtype), scan_layers=True)
    own, every = (sum(spec.values_per_token for spec in each.cache_specs) for each in (model, whole))
    width, tokens, experts = model.config.width, bucket.tokens * split.peers, model.config.layers[0].experts
    return memory_of(compiled) | {
        "kernel": "tpu_custom_call" in text or "mosaic_gpu" in text,
        "collectives": collectives_of(text),
        "shares": [design.weight_bytes * split.size / whole.weight_bytes, own * split.tensor / every],
        "planned": design.weight_bytes + design.pool_bytes,
        "pools": design.pool_bytes,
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
    assert report["arguments"] + report["temporary"] < TARGETS[target][2] * 2**30
    moved = [shape for kind, shape, _ in report["collectives"] if kind not in ("all-reduce", "reduce-scatter")]
    assert moved and all(shape in report["activations"] for shape in moved)
    if model == "llama-70b":
        assert [kind for kind, _, in_layer in report["collectives"] if in_layer] == ["all-reduce"] * 2


@pytest.mark.offline_compile
@pytest.mark.parametrize(("target", "model"), BUILDS)
def test_the_step_compiles_fits_and_never_copies_the_cache(target, model):
    attention, _, gib = TARGETS[target]
    report, spills = in_compiler_process(target, compile_engine, model)
    assert report["smallest"] > 2**31 and report["moves"] < report["smallest"] / 8
    assert model != "gpt-oss-20b" or report["tokens"] > 4 * 131072  # Four whole contexts.
    for memory in (report["decode"], report["mixed"]):
        assert memory["kernel"] == (attention != "xla")
        assert memory["aliased"] >= report["state"]
        # The sampler's copies of the logits, and less than any pool or stack of weights.
        assert memory["temporary"] < 5 * report["logits"] + 2**27 < report["smallest"]
        assert memory["arguments"] + memory["temporary"] < gib * 2**30
    assert report["mixed"]["arguments"] + report.get("encoder", 0) < gib * 2**30
    assert bool(spills) == (attention == "pallas_gpu") and not any(spills)


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", ["v5e", "t4"])
def test_an_8b_model_in_int8_fits_16_gb_with_a_pool_of_16000_tokens(target):
    attention, _, gib = TARGETS[target]
    fields = {"quantization": "int8", "max_num_seqs": 64, "page_size": 128, "num_pages": 125}
    report, _ = in_compiler_process(target, compile_engine, "qwen3-8b", fields)
    assert report["tokens"] == 16000 and report["moves"] < report["smallest"] / 8
    for memory in (report["decode"], report["mixed"]):
        assert memory["kernel"] == (attention != "xla") and memory["aliased"] >= report["state"]
        # Less than the head alone would take in 16 bits.
        assert memory["temporary"] < 2 * 151936 * 4096
        assert memory["arguments"] + memory["temporary"] < gib * 2**30
