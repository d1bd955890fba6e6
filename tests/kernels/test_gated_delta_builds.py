"""What `gated_delta` costs on accelerators: the bytes that its kernels copy, and its builds at Qwen3.5-9B's shape."""

import collections
import dataclasses
import functools
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from mirjax_kernels import RaggedBatch, delta_state_shapes, gated_delta, traffic
from mirjax_kernels.recurrent.cases import random_case
from mirjax_kernels.recurrent.layout import DeltaShape
from mirjax_kernels.recurrent.selection import backend
from support.devices import needs_interpreter
from support.targets import TPUS, compile_for, in_compiler_process, lower_for_tpu, memory_of

pytestmark = pytest.mark.slow
QWEN = DeltaShape(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
# More than 2**31 elements, in few enough bytes for the smallest device.
SLOTS = 5000
SLOT_BYTES, HISTORY_BYTES = 2 << 20, 3 * 4 * QWEN.channels


class Build(NamedTuple):
    tokens: int
    rows: int
    max_query_len: int
    shape: DeltaShape = QWEN
    write: bool = True
    in_turn: bool = False


BUILDS = {
    "one decode": Build(1, 1, 1),
    "decode": Build(256, 256, 1),
    "mixed": Build(2048, 256, 2048),
    "mixed with few rows": Build(2048, 32, 2048),
    "drafts": Build(256, 64, 4, write=False),
    "in turn": Build(16, 16, 1, in_turn=True),
    "an eighth of the heads": Build(512, 64, 512, DeltaShape(2, 6, 128, 128, 4)),
    "smallest": Build(64, 4, 64, DeltaShape(1, 2, 32, 32, 4)),
}


def arguments_of(build):
    array = jax.ShapeDtypeStruct
    gates, lens = array((build.tokens, build.shape.value_heads), jnp.float32), array((build.rows,), jnp.int32)
    return (
        array((build.tokens, build.shape.channels), jnp.bfloat16),
        gates,
        gates,
        array((build.shape.taps, build.shape.channels), jnp.float32),
        delta_state_shapes(SLOTS, *dataclasses.astuple(build.shape)),
        RaggedBatch(lens, lens, lens, array((build.rows, 1), jnp.int32)),
    )


def op_for(build, implementation):
    options = {"max_query_len": build.max_query_len, "write": build.write, "in_turn": build.in_turn}
    return functools.partial(gated_delta, implementation=implementation, **options)


def two_layers(op, x, log_decay, beta, conv_weight, state, batch):
    """The second takes the first's output and pool, in a loop as under `scan_layers`."""

    def layer(carry, offset):
        x, state = carry
        out, state = op(x, log_decay, beta, conv_weight, state, batch, slot_offset=offset)
        return (x + out.sum((1, 2))[:, None].astype(x.dtype), state), None

    return lax.scan(layer, (x, state), jnp.arange(2) * (SLOTS // 2))[0]


def compile_all(target, implementation, names):
    facts = {}
    for name in names:
        arguments, op = arguments_of(BUILDS[name]), op_for(BUILDS[name], implementation)
        compiled = compile_for(target, functools.partial(two_layers, op), *arguments, donate_argnums=4)
        lines = compiled.as_text().splitlines()
        waits = [line for line in lines if re.search(r" (while|conditional)\(", line) and "known_trip" not in line]
        launches = [line for line in lines if re.search(r" (fusion|custom-call|copy)\(", line)]
        pool = sum(4 * array.size for array in arguments[4])
        facts[name] = memory_of(compiled) | {"pool": pool, "syncs": len(waits), "launches": len(launches)}
    return facts


def redundant(*values):
    return pytest.param(*values, marks=pytest.mark.redundant)


@pytest.mark.offline_compile
@pytest.mark.parametrize(
    ("target", "names"),
    [
        ("h100", ["decode", "mixed"]),
        redundant("h100", ["one decode", "drafts", "an eighth of the heads", "smallest"]),
        *[redundant(target, ["decode", "mixed"]) for target in ("a100", "l4", "b200")],
    ],
    ids=str,
)
def test_the_gpu_kernels_spill_nothing_never_wait_for_the_host_and_copy_no_slot(target, names):
    if target != "h100" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("only Hopper has Mosaic GPU before jax 0.12.1")
    built, spills = in_compiler_process(target, compile_all, "pallas_gpu", names)
    assert len(spills) >= 2 * len(names), "ptxas did not report on every kernel"
    assert not any(spills), (names, spills)
    for name, facts in built.items():
        assert facts["syncs"] == 0, name
        assert 2 <= facts["launches"] <= 25, name
        assert facts["aliased"] >= facts["pool"], name
        # The convolution's result and the output, in float32.
        assert facts["temporary"] <= 2 * 4 * BUILDS[name].tokens * QWEN.channels + 2**19, name


@pytest.mark.offline_compile
@pytest.mark.parametrize("names", [["decode"], redundant(["mixed with few rows", "drafts", "in turn"])], ids=str)
def test_xla_on_a_gpu_never_waits_for_the_host_where_padding_is_cheap(names):
    for name, facts in in_compiler_process("t4", compile_all, "xla", names)[0].items():
        assert facts["syncs"] == 0, name
        assert facts["aliased"] >= facts["pool"], name
        assert facts["temporary"] <= 300e6, name


@pytest.mark.parametrize("target", TPUS)
@pytest.mark.parametrize("name", ["decode", *map(redundant, ["one decode", "mixed", "an eighth of the heads"])])
def test_the_tpu_kernel_is_lowered_with_its_pool_aliased(target, name):
    text = lower_for_tpu(target, op_for(BUILDS[name], "pallas_tpu"), *arguments_of(BUILDS[name]))
    (call,) = (line for line in text.splitlines() if "tpu_custom_call" in line)
    assert "gated_delta_decode" in call
    operands = re.search(r"\} : \((.*)\) ->", call)[1].split(", ")
    aliased = int(re.search(r"output_tuple_indices = \[1\], operand_index = (\d+)", call)[1])
    assert operands[aliased].startswith(f"tensor<{SLOTS}x")


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", TPUS)
def test_the_tpu_kernel_compiles_and_copies_no_pool(target):
    for name, facts in in_compiler_process(target, compile_all, "pallas_tpu", ["decode", "mixed"])[0].items():
        assert facts["aliased"] >= facts["pool"], name
        assert facts["temporary"] <= 400e6, name


def copies_at_real_size(kernel, lens, earlier):
    lens = np.array([*lens, *[0] * (256 - len(lens))], np.int32)
    batch = RaggedBatch(np.cumsum(lens) - lens, lens, lens + earlier, np.arange(256)[:, None])
    x, *_, state, _ = arguments_of(BUILDS["mixed"])
    return backend(kernel).copies(x, state, batch, max_query_len=2048, device=None)


@pytest.mark.parametrize(
    ("kernel", "lens", "earlier", "stored"),
    [
        ("pallas_gpu", [2048], 0, SLOT_BYTES + HISTORY_BYTES + 4 * 4 * QWEN.channels),
        ("pallas_gpu", [1] * 200 + [900], 7, 201 * 2 * (SLOT_BYTES + HISTORY_BYTES) + 4 * 4 * QWEN.channels),
        ("pallas_tpu", [1] * 200 + [900], 7, 200 * 2 * SLOT_BYTES),
        ("pallas_tpu", [2048], 0, 2 * SLOT_BYTES),
    ],
    ids=["gpu prompt", "gpu mixed", "tpu mixed", "tpu with no decode"],
)
def test_the_state_that_moves_follows_the_rows_present(kernel, lens, earlier, stored):
    assert traffic.count(copies_at_real_size(kernel, lens, earlier), cache_bytes=50 << 20).stored == stored


def test_the_gpu_kernels_copy_what_they_list(monkeypatch):
    """With one block for a row and one for a tile, no two blocks' reads count as one."""
    if not needs_interpreter("pallas_gpu"):
        pytest.skip("only the interpreter shows a kernel's copies")
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, shared_memory
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from mirjax_kernels.recurrent import pallas_gpu_rule

    moved, global_memory = collections.Counter(), shared_memory.get_memory_space_idx(plgpu.GMEM)

    def counting(direction, access):
        def counted(token, location, thread, key, *args, **options):
            token, value = access(token, location, thread, key, *args, **options)
            in_global_memory = shared_memory.HostAllocationKey.from_array(key).memory_space_id == global_memory
            # The work lists are integers, and the interpreter's reads of the results come from no line of the kernel.
            if in_global_memory and value.dtype == np.float32 and options["source_info"] is not None:
                moved[direction] += value.nbytes
            return token, value

        return counted

    monkeypatch.setattr(gpu_callbacks, "_get", counting("read", gpu_callbacks._get))
    monkeypatch.setattr(gpu_callbacks, "_swap", counting("written", gpu_callbacks._swap))
    monkeypatch.setattr(pallas_gpu_rule, "VALUES", 64)
    case = random_case(DeltaShape(1, 1, 32, 64, 4), [1, 20, 0, 1, 3])
    jax.block_until_ready(gated_delta(*case, implementation="pallas_gpu", interpret=True))

    listed = collections.Counter()
    for copy in backend("pallas_gpu").copies(case.x, case.state, case.batch, max_query_len=None, device=None):
        listed["written" if copy.region is None else "read"] += copy.bytes
    assert moved == listed
