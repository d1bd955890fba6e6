"""The defaults for published models on each accelerator, and what a refusal advises. Nothing is compiled."""

import ast
import os
import re
import subprocess
import sys
import types

import pytest

import mirjax
from mirjax.engine.backends import attention_shapes
from mirjax.engine.build import blueprint
from mirjax.engine.placing import divide
from mirjax.models import Settings, empty_model
from mirjax.runtime import Placement, gpu_memory
from mirjax.tools.planning.targets import TARGETS, AbsentPlacement
from mirjax_kernels.attention import pallas_tpu
from support.published import MODELS

GIB = 2**30
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*falls back")]


def plan(target, name, share=0.9, image_rows=0, fixed=(), **fields):
    config, settings, target = mirjax.EngineConfig(**fields), Settings(MODELS[name]), TARGETS[target]
    split = divide(config, [empty_model(settings)])
    share = share if target.platform == "gpu" else 1
    placement = AbsentPlacement(target.descriptions(split.size), split, target, share)
    return blueprint(settings, config, placement, image_rows, fixed=fixed)


def tokens(design):
    return design.config.num_pages * design.config.page_size


def test_qwen3_30b_gets_100000_tokens_on_an_h100_with_room_to_autotune():
    design = plan("h100", "qwen3-30b")
    assert tokens(design) >= 100_000 and design.config.max_num_seqs == 256 and not design.config.scan_layers
    assert design.memory.autotuning == 128 * 2048 * 1536 * 2 and design.memory.pools < design.memory.spare


def test_llama_8b_in_bfloat16_fits_an_l4():
    design = plan("l4", "llama-8b")
    assert design.config.dtype == "bfloat16" and tokens(design) > 16_000


def test_a_scan_on_a_gpu_leaves_room_for_a_whole_stack():
    assert plan("h100", "llama-8b", scan_layers=True).memory.autotuning == 32 * 4096 * 28672 * 2


def test_a_default_max_num_seqs_shrinks_until_the_step_fits_and_a_given_one_does_not():
    design = plan("l4", "llama-8b", gpu_memory_utilization=0.78)
    assert design.config.max_num_seqs < 256 and tokens(design) >= 4096
    assert plan("l4", "llama-8b", num_pages=360).config.max_num_seqs < 256
    with pytest.raises(mirjax.OutOfMemoryError, match=r"for a step.*lower or leave out max_num_seqs"):
        plan("l4", "llama-8b", gpu_memory_utilization=0.78, max_num_seqs=256)


def test_gpu_memory_utilization_bounds_all_that_the_engine_takes():
    memory = plan("h100", "llama-8b", gpu_memory_utilization=0.4).memory
    taken = memory.weights + memory.slots + memory.step + memory.autotuning + memory.pools
    assert 0.35 < taken / TARGETS["h100"].memory <= 0.4


def test_a_share_that_jax_cannot_give_is_refused():
    with pytest.raises(mirjax.InvalidArgumentError, match=r"started with 0.75 .* XLA_PYTHON_CLIENT_MEM_FRACTION=0.9"):
        plan("h100", "llama-8b", share=0.75, gpu_memory_utilization=0.9)
    for value in (0, 1.5, "most"):
        with pytest.raises(mirjax.InvalidArgumentError, match="gpu_memory_utilization"):
            mirjax.EngineConfig(gpu_memory_utilization=value)


@pytest.mark.parametrize(
    ("target", "name", "fields", "named", "useless"),
    [
        ("t4", "llama-8b", {}, "quantization='int8'", "dtype"),
        ("t4", "llama-8b", {"deterministic": True}, "tensor_parallel_size=2", "int8"),
        ("t4", "gpt-oss-120b", {}, "tensor_parallel_size=8", "int8"),
        ("l4", "llama-8b", {"dtype": "float32"}, "dtype='bfloat16'", "max_num"),
        ("t4", "gemma3-12b", {}, "tensor_parallel_size", "dtype='float16'"),
        ("h100", "qwen3-30b", {"scan_layers": True}, "scan_layers=False", "dtype"),
        ("v5e", "qwen3-30b", {"quantization": "int8"}, "tensor_parallel_size=2", "int8"),
    ],
)
def test_each_fix_that_a_refusal_names_works(target, name, fields, named, useless):
    with pytest.raises(mirjax.OutOfMemoryError) as refusal:
        plan(target, name, **fields)
    advice = str(refusal.value).partition("; ")[2]
    assert named in advice and useless not in advice
    for fix in advice.split(", or "):
        settings = {field: ast.literal_eval(value) for field, value in re.findall(r"set (\w+)=(\S+)", fix)}
        assert settings and plan(target, name, **fields | settings)


def test_where_jax_started_with_too_little_the_refusal_says_how_to_give_it_more():
    with pytest.raises(mirjax.OutOfMemoryError, match=r"restart with XLA_PYTHON_CLIENT_MEM_FRACTION=0.9"):
        plan("l4", "llama-8b", share=0.6)


def test_a_pool_too_small_to_be_useful_comes_with_the_fix():
    with pytest.warns(RuntimeWarning, match=r"room for only \d+ tokens of KV cache; restart with XLA_PYTHON_CLIENT"):
        assert tokens(plan("l4", "llama-8b", share=0.76)) < 4096


def test_room_for_large_images_is_named_in_a_refusal():
    with pytest.raises(mirjax.OutOfMemoryError, match="lower the size in image_options to 4096 patches"):
        plan("t4", "qwen3.5-9b", share=0.85, image_rows=65536, quantization="int8")
    assert tokens(plan("t4", "qwen3.5-9b", share=0.85, image_rows=4096, quantization="int8")) >= 4096


def test_no_refusal_names_a_field_that_is_fixed():
    with pytest.raises(mirjax.OutOfMemoryError, match=r"; use a smaller model$"):
        plan("t4", "llama-8b", fixed=("quantization", "tensor_parallel_size"))


def test_a_tpu_gets_a_page_size_at_which_its_kernels_table_fits():
    assert plan("v6e", "llama-8b").config.page_size == 128
    given, default = plan("v6e", "qwen3.5-9b", page_size=128, max_num_seqs=128), plan("v6e", "qwen3.5-9b")
    assert not pallas_tpu.table_fits(128, attention_shapes(given.config, given.model)[0].max_pages)
    assert (given.config.attention, default.config.attention, default.config.page_size) == ("xla", "pallas_tpu", 256)
    assert plan("v6e", "qwen3.5-9b", page_size=128).config.max_num_seqs == 64


@pytest.mark.parametrize(
    ("variables", "utilization", "claimed"),
    [
        ({}, None, "0.9"),
        ({}, 0.5, "0.5"),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}, 0.2, "0.3"),
        ({"XLA_CLIENT_MEM_FRACTION": "0.3"}, None, None),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, None, None),
    ],
)
def test_jax_claims_90_percent_unless_the_user_has_said_otherwise(monkeypatch, variables, utilization, claimed):
    monkeypatch.setattr(os, "environ", dict(variables))
    with gpu_memory.claiming(utilization):
        assert os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION") == claimed
    assert os.environ == variables


STARTS = """
import os, sys, mirjax
from jax._src import xla_bridge
def watched():
    print(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION"), flush=True)
    os._exit(0)
xla_bridge._discover_and_register_pjrt_plugins = watched
mirjax.LLM(sys.argv[1])
"""


def test_nothing_starts_jax_before_the_engine_has_set_its_share(tiny):
    env = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    assert subprocess.check_output([sys.executable, "-c", STARTS, tiny], env=env, text=True).strip() == "0.9"


def test_an_allocator_that_may_grow_to_the_whole_card_is_still_held_to_90_percent(monkeypatch):
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 80 * GIB, "bytes_in_use": 0})
    monkeypatch.setattr(gpu_memory, "card_bytes", lambda device: 80 * GIB)
    assert Placement((device,)).budget(80 * GIB, None) == 72 * GIB
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "1")
    assert Placement((device,)).budget(80 * GIB, None) == 80 * GIB
