"""The whole step, compiled for devices that are not there, at the shapes of real models and the default sizes."""

import math

import jax
import pytest

import mirjax
from mirjax.engine.build import blueprint
from mirjax.models import Settings
from mirjax.runtime import Placement
from mirjax.runtime.batch import buckets
from mirjax.runtime.moves import Mover
from mirjax.runtime.programs import compile_on
from mirjax.runtime.step import DeviceState, step, step_signature
from support.targets import device_of, in_compiler_process, memory_of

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
# The model, the kernel, the default dtype, and the GiB that JAX may use.
TARGETS = {
    "v6e": (LARGE, "pallas_tpu", "bfloat16", 31.2),
    "h100": (LARGE, "pallas_gpu", "bfloat16", 59),
    "v5e": (SMALL, "pallas_tpu", "bfloat16", 15.7),
    "t4": (SMALL, "xla", "float16", 11),
}


def compile_engine(target):
    sizes, attention, dtype, gib = TARGETS[target]

    class Absent(Placement):
        def free_bytes(self):
            return int(gib * 2**30)

    placement, config = Absent(device_of(target)), mirjax.EngineConfig(attention=attention, dtype=dtype)
    config, model, *_, pool = blueprint(Settings(LLAMA_3 | sizes), config, placement)
    shapes, choices = DeviceState.shapes(config, model, placement.platform), buckets(config)
    report = {"pool": pool, "state": sum(math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(shapes))}
    for name, bucket in {"decode": [b for b in choices if b.decode][-1], "mixed": choices[-1]}.items():
        compiled = compile_on(placement.sharding, step, step_signature(config, model, shapes, bucket))
        report[name] = memory_of(compiled) | {
            "kernel": "tpu_custom_call" in (t := compiled.as_text()) or "mosaic_gpu" in t
        }
    recipes = Mover(config, shapes.pages).recipes().values()
    report["moves"] = max(memory_of(compile_on(placement.sharding, f, shapes()))["temporary"] for f, shapes in recipes)
    return report


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", TARGETS)
def test_the_step_compiles_fits_and_never_copies_the_cache(target):
    _, attention, _, gib = TARGETS[target]
    report, spills = in_compiler_process(target, compile_engine)
    assert report["pool"] > 2**31 and report["moves"] < report["pool"] / 8
    for memory in (report["decode"], report["mixed"]):
        assert memory["kernel"] == (attention != "xla")
        assert memory["aliased"] >= report["state"]
        assert memory["temporary"] < 0.75 * 2**30  # Less than the pool, and than any stack of weights.
        assert memory["arguments"] + memory["temporary"] < gib * 2**30
    assert bool(spills) == (attention == "pallas_gpu") and not any(spills)
