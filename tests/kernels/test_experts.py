"""`routed_experts` against a loop over tokens in NumPy. The suite of `grouped_matmul` judges each back end."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax.tools.planning import hlo
from mirjax_kernels import ExpertWeights, Quantized, grouped_matmul, routed_experts
from mirjax_kernels.grouped import tile_loop
from support.targets import compile_for, in_compiler_process, memory_of

EXPERTS, WIDTH, INNER = 8, 32, 64
FREE_OPCODES = "parameter", "constant", "bitcast", "tuple", "get-tuple-element"
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def gated(x):
    gate, value = jnp.split(x, 2, axis=-1)
    return jnp.tanh(gate) * value


def unpacked(weights):
    if weights.packing is None:
        return weights.kernel
    codes = np.stack([weights.kernel.codes & 15, weights.kernel.codes >> 4], -2)
    values = FP4[codes].reshape(*codes.shape[:-3], -1, codes.shape[-1])
    return values * np.repeat(2.0 ** (weights.kernel.scales.astype(int) - 127), 32, axis=-2)


def make_case(tokens, *, packed=False, leading=(EXPERTS,)):
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.normal(size=shape).astype(np.float32)

    def weights(inputs, outputs):
        if not packed:
            return ExpertWeights(normal(*leading, inputs, outputs) / inputs**0.5, bias=normal(*leading, outputs))
        codes = generator.integers(256, size=(*leading, inputs // 2, outputs), dtype=np.uint8)
        return ExpertWeights(
            Quantized(codes, generator.integers(120, 124, (*leading, inputs // 32, outputs), np.uint8))
        )

    choices = generator.random((tokens, EXPERTS)).argsort()[:, :2].astype(np.int32)
    return normal(tokens, WIDTH), choices, normal(tokens, 2), weights(WIDTH, 2 * INNER), weights(INNER, WIDTH)


def reference(x, choices, shares, up, down):
    (first, first_bias), (second, second_bias) = (
        (unpacked(each), np.zeros(EXPERTS) if each.bias is None else each.bias) for each in (up, down)
    )
    out = np.zeros(x.shape)
    for (token, rank), expert in np.ndenumerate(choices):
        if expert >= 0:
            gate, value = np.split(x[token].astype(float) @ first[expert] + first_bias[expert], 2)
            out[token] += shares[token, rank] * ((np.tanh(gate) * value) @ second[expert] + second_bias[expert])
    return out


def assert_agrees(*case, **options):
    np.testing.assert_allclose(routed_experts(*case, activation=gated, **options), reference(*case), atol=2e-5, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tokens", [1, 50])
def test_random_routing(tokens, packed):
    assert_agrees(*make_case(tokens, packed=packed))


def test_more_choices_than_are_sorted_by_counting():
    x, choices, *rest = make_case(1100)
    choices[::9, 1] = -1
    assert_agrees(x, choices, *rest)


def test_groups_on_both_sides_of_a_tile_edge():
    (x, choices, *rest), rows = make_case(50), tile_loop.tile_rows(100 / EXPERTS, 100)
    for size in (0, 1, rows - 1, rows, rows + 1, 2 * rows, 50):
        choices[:, 0], choices[:, 1] = np.where(np.arange(50) < size, 0, 3), EXPERTS - 1
        assert_agrees(x, choices, *rest, implementation="xla")


def test_a_token_may_choose_an_expert_twice():
    x, choices, *rest = make_case(50)
    assert_agrees(x, choices[:, [0, 0]], *rest)


def test_nan_stays_in_its_token_and_unchosen_experts_and_padding_do_not_count():
    x, choices, shares, up, down = make_case(50)
    choices[choices == 2], choices[5::7] = -1, -1
    x[5::7] = shares[5::7] = x[[0, 20, 49]] = up.kernel[2] = down.bias[2] = np.nan
    assert np.isnan(reference(x, choices, shares, up, down)).any(1).sum() == 3
    assert_agrees(x, choices, shares, up, down)
    assert_agrees(x, np.full_like(choices, -1), shares, up, down)


@pytest.fixture
def tiles_run(monkeypatch):
    """The rows of each tile that the loop of `xla` multiplies on a CPU."""
    tiles, project = [], tile_loop.project

    def recorded(x, expert):
        jax.debug.callback(functools.partial(tiles.append, len(x)))
        return project(x, expert)

    monkeypatch.setattr(tile_loop, "project", recorded)
    yield tiles
    grouped_matmul.clear_cache()
    routed_experts.clear_cache()


@pytest.mark.usefixtures("on_cpus")
def test_the_work_follows_the_experts_chosen(tiles_run):
    x, choices, *rest = make_case(49)
    choices[:], choices[:10] = -1, [1, 6]
    routed_experts(x, choices, *rest, activation=gated, implementation="xla").block_until_ready()
    jax.effects_barrier()
    assert len(tiles_run) == 2 * 2 and max(tiles_run) < 25  # Two experts, with two projections each.


@pytest.mark.usefixtures("on_cpus")
def test_some_of_the_experts_have_tiles_for_their_true_share(tiles_run):
    x, choices, shares, *weights = make_case(50)
    found = 0
    for first in (0, 4):
        half = jax.tree.map(lambda array, first=first: array[first : first + 4], weights)
        found += routed_experts(x, choices - first, shares, *half, activation=gated, among=8, implementation="xla")
    np.testing.assert_allclose(found, reference(x, choices, shares, *weights), atol=2e-5, rtol=0)
    jax.effects_barrier()
    assert set(tiles_run) == {tile_loop.tile_rows(100 / EXPERTS, 100)} != {tile_loop.tile_rows(100 / 4, 100)}


def test_a_layer_of_stacked_weights():
    x, choices, shares, *stacked = make_case(9, packed=True, leading=(3, EXPERTS))
    found = routed_experts(x, choices, shares, *stacked, activation=gated, layer=1)
    expected = reference(x, choices, shares, *jax.tree.map(lambda each: each[1], stacked))
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=0)


def test_the_gradient_equals_that_of_running_every_expert():
    x, choices, shares, up, down = make_case(20)
    choices[choices == 2], choices[::7] = -1, -1

    def dense(x, shares, up, down):
        inner = gated(jnp.einsum("ti,eio->teo", x, up.kernel, precision="highest") + up.bias)
        outputs = jnp.einsum("tei,eio->teo", inner, down.kernel, precision="highest") + down.bias
        factors = (jax.nn.one_hot(choices, EXPERTS) * shares[..., None]).sum(1)
        return (outputs * factors[..., None]).sum(1)

    def routed(x, shares, up, down):
        return routed_experts(x, choices, shares, up, down, activation=gated)

    def gradient(function):
        return jax.jit(jax.grad(lambda args: jnp.sin(function(*args)).sum()))((x, shares, up, down))

    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=0), gradient(routed), gradient(dense))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, :5], "up must take 5 inputs"),
        (0, lambda x: x[:2], r"choices and shares \[tokens, chosen\]"),
        (3, lambda up: ExpertWeights(up.kernel.codes), "up must take 32 inputs"),
        (4, lambda down: ExpertWeights(down.kernel.codes), "kernel of down must be float32"),
        (
            4,
            lambda down: ExpertWeights(Quantized(down.kernel.codes, down.kernel.scales[:, :1])),
            "down must have a uint8 scale for each 32",
        ),
        (4, lambda down: down._replace(bias=np.ones(WIDTH)), "bias of down"),
    ],
)
def test_arguments_that_do_not_fit_are_named(index, change, message):
    case = list(make_case(3, packed=True))
    case[index] = change(case[index])
    with pytest.raises(ValueError, match=message):
        routed_experts(*case, activation=gated)


def real_case(tokens, packed):
    """12 layers of gpt-oss-20b's experts, or of Qwen3-30B-A3B's."""
    shape = jax.ShapeDtypeStruct
    experts, chosen, width, inner = (32, 4, 2880, 2880) if packed else (128, 8, 2048, 768)

    def weights(inputs, outputs):
        if not packed:
            return ExpertWeights(shape((12, experts, inputs, outputs), jnp.bfloat16))
        codes, scales = (shape((12, experts, rows, outputs), jnp.uint8) for rows in (inputs // 2, 96))
        return ExpertWeights(Quantized(codes, scales), shape((12, experts, outputs), jnp.bfloat16))

    routing = shape((tokens, chosen), jnp.int32), shape((tokens, chosen), jnp.float32)
    return shape((tokens, width), jnp.bfloat16), *routing, weights(width, 2 * inner), weights(inner, width)


def all_layers(x, *rest, implementation="xla"):
    run = functools.partial(routed_experts, activation=gated, implementation=implementation)
    return jax.lax.fori_loop(0, 12, lambda layer, x: run(x, *rest, layer=layer).astype(x.dtype), x)


def compile_experts(target):
    reports = []
    for case in (real_case(1, True), real_case(512, True), real_case(64, False)):
        exact = sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(case))
        reports.append(memory_of(compile_for(target, all_layers, *case)) | {"exact": exact})
    return reports


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", ["v6e", "h100"])
def test_real_shapes_compile_with_no_copy_of_a_layer_and_no_padding(target):
    for memory in in_compiler_process(target, compile_experts)[0]:
        assert memory["temporary"] < 2**27  # Less than a layer's experts, and than any stack of scales.
        assert memory["arguments"] < 1.01 * memory["exact"]


def count_launches(target):
    """For one layer of each model, in a decode."""
    counts = []
    for case in (real_case(32, True), real_case(256, False)):
        run = functools.partial(routed_experts, activation=gated, layer=3, implementation="pallas_gpu")
        entry = hlo.parse(compile_for(target, run, *case).as_text()).entry.instructions.values()
        counts.append(sum(instruction.opcode not in FREE_OPCODES for instruction in entry))
    return counts


@pytest.mark.offline_compile
@pytest.mark.redundant
def test_a_decode_takes_at_most_twelve_launches_on_an_h100():
    assert max(in_compiler_process("h100", count_launches)[0]) <= 12


@pytest.mark.usefixtures("on_cpus")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("implementation", "share"), [("xla", 1 / 2), ("native", 1 / 128)])
def test_a_cpu_does_not_widen_or_copy_a_layer(implementation, share, packed):
    """`native` has no room for even one matrix."""
    run = functools.partial(all_layers, implementation=implementation)
    memory = memory_of(jax.jit(run).lower(*real_case(8, packed)).compile())
    assert memory["temporary"] < share * memory["arguments"] / 12
