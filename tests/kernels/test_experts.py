"""`routed_experts` against a loop over tokens in NumPy."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mirjax_kernels.grouped.weights import dot_packed, sum_packed

from mirjax_kernels import ExpertWeights, routed_experts
from mirjax_kernels.grouped.tile_loop import tile_rows
from support.targets import compile_for, in_compiler_process, memory_of

EXPERTS, WIDTH, INNER = 8, 32, 64
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def gated(x):
    gate, value = jnp.split(x, 2, axis=-1)
    return jnp.tanh(gate) * value


def unpacked(weights):
    if weights.scales is None:
        return weights.kernel
    codes = np.stack([weights.kernel & 15, weights.kernel >> 4], -2)
    values = FP4[codes].reshape(*codes.shape[:-3], -1, codes.shape[-1])
    return values * np.repeat(2.0 ** (weights.scales.astype(int) - 127), 32, axis=-2)


def make_case(tokens, *, packed=False, leading=(EXPERTS,)):
    generator = np.random.default_rng(0)

    def normal(*shape):
        return generator.normal(size=shape).astype(np.float32)

    def weights(inputs, outputs):
        if not packed:
            return ExpertWeights(normal(*leading, inputs, outputs) / inputs**0.5, bias=normal(*leading, outputs))
        codes = generator.integers(256, size=(*leading, inputs // 2, outputs), dtype=np.uint8)
        return ExpertWeights(codes, generator.integers(120, 124, (*leading, inputs // 32, outputs), np.uint8))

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


def assert_agrees(*case):
    np.testing.assert_allclose(routed_experts(*case, activation=gated), reference(*case), atol=2e-5, rtol=0)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("tokens", [1, 50])
def test_random_routing(tokens, packed):
    assert_agrees(*make_case(tokens, packed=packed))


def test_groups_on_both_sides_of_a_tile_edge():
    (x, choices, *rest), rows = make_case(50), tile_rows(50, 2, EXPERTS)
    for size in (0, 1, rows - 1, rows, rows + 1, 2 * rows, 50):
        choices[:, 0], choices[:, 1] = np.where(np.arange(50) < size, 0, 3), EXPERTS - 1
        assert_agrees(x, choices, *rest)


def test_nan_stays_in_its_token_and_unchosen_experts_and_padding_do_not_count():
    x, choices, shares, up, down = make_case(50)
    choices[choices == 2], choices[5::7] = -1, -1
    x[5::7] = shares[5::7] = x[[0, 20, 49]] = up.kernel[2] = down.bias[2] = np.nan
    assert np.isnan(reference(x, choices, shares, up, down)).any(1).sum() == 3
    assert_agrees(x, choices, shares, up, down)
    assert_agrees(x, np.full_like(choices, -1), shares, up, down)


def test_the_work_follows_the_experts_chosen():
    tiles = []

    def counted(x):
        jax.debug.callback(lambda: tiles.append(len(x)))
        return gated(x)

    x, choices, *rest = make_case(50)
    choices[:], choices[:10] = -1, [1, 6]
    routed_experts(x, choices, *rest, activation=counted).block_until_ready()
    jax.effects_barrier()
    assert len(tiles) == 2 and max(tiles) < 25


def test_some_of_the_experts_have_tiles_for_their_true_share():
    tiles = set()

    def recorded(x):
        tiles.add(len(x))
        return gated(x)

    x, choices, shares, *weights = make_case(50)
    halves = (jax.tree.map(lambda each, first=first: each[first : first + 4], weights) for first in (0, 4))
    found = sum(
        routed_experts(x, choices - first, shares, *half, activation=recorded, among=EXPERTS)
        for first, half in zip((0, 4), halves, strict=True)
    )
    np.testing.assert_allclose(found, reference(x, choices, shares, *weights), atol=2e-5, rtol=0)
    assert tiles == {tile_rows(50, 2, EXPERTS)} != {tile_rows(50, 2, 4)}


def test_a_layer_of_stacked_weights():
    x, choices, shares, *stacked = make_case(9, packed=True, leading=(3, EXPERTS))
    found = routed_experts(x, choices, shares, *stacked, activation=gated, layer=1)
    expected = reference(x, choices, shares, *jax.tree.map(lambda each: each[1], stacked))
    np.testing.assert_allclose(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_byte_unpacks_exactly(dtype):
    codes = np.tile(np.arange(256, dtype=np.uint8), (32, 1))
    weights = ExpertWeights(codes, np.random.default_rng(0).integers(2, 253, (2, 256), np.uint8))
    rows, packed = jnp.eye(64, dtype=dtype), (codes, np.pad(weights.scales, [(0, 3), (0, 0)], constant_values=255))
    np.testing.assert_array_equal(jax.jit(dot_packed)(rows, *packed), unpacked(weights))
    one_by_one = jax.jit(jax.vmap(sum_packed, (0, None, None)))(rows[:, None], *packed)
    np.testing.assert_array_equal(one_by_one[:, 0], unpacked(weights))


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, :5], "up must take 5 inputs"),
        (0, lambda x: x[:2], r"choices and shares \[tokens, chosen\]"),
        (3, lambda up: up._replace(scales=None), "up must take 32 inputs"),
        (4, lambda down: down._replace(scales=None), "kernel of down must be float32"),
        (4, lambda down: down._replace(scales=down.scales[:, :1]), "down must have a uint8 scale for each 32"),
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
        return ExpertWeights(codes, scales, shape((12, experts, outputs), jnp.bfloat16))

    routing = shape((tokens, chosen), jnp.int32), shape((tokens, chosen), jnp.float32)
    return shape((tokens, width), jnp.bfloat16), *routing, weights(width, 2 * inner), weights(inner, width)


def all_layers(x, *rest):
    run = functools.partial(routed_experts, activation=gated)
    return jax.lax.fori_loop(0, 12, lambda layer, x: run(x, *rest, layer=layer).astype(x.dtype), x)


def compile_experts(target):
    reports = []
    for case in (real_case(1, True), real_case(1024, True), real_case(64, False)):
        exact = sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(case))
        reports.append(memory_of(compile_for(target, all_layers, *case)) | {"exact": exact})
    return reports


@pytest.mark.offline_compile
@pytest.mark.parametrize("target", ["v6e", "h100"])
def test_real_shapes_compile_with_no_copy_of_a_layer_and_no_padding(target):
    for memory in in_compiler_process(target, compile_experts)[0]:
        assert memory["temporary"] < 2**27  # Less than a layer's experts, and than any stack of scales.
        assert memory["arguments"] < 1.01 * memory["exact"]


@pytest.mark.parametrize("packed", [False, True])
def test_a_cpu_does_not_widen_or_copy_a_layer(packed):
    memory = memory_of(jax.jit(all_layers).lower(*real_case(8, packed)).compile())
    assert memory["temporary"] < memory["arguments"] / 12 / 2
