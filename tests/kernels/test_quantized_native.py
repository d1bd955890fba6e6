"""The CPU's quantised matmul gives the products of the dequantised weight, and each row the bits that it has alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import ExpertWeights, Quantized, grouped_matmul
from mirjax_kernels.native import library
from mirjax_kernels.quantized import native
from mirjax_kernels.quantized.cases import random_quantized
from mirjax_kernels.quantized.reference import dequantize_reference
from mirjax_kernels.quantized.strips import Strips
from mirjax_kernels.quantized.weight import INT4, INT8, Packing
from support.marks import redundant
from support.packings import COMMON, RARE

pytestmark = pytest.mark.usefixtures("on_cpus")
TAKEN = {name: packing for name, packing in (COMMON | RARE).items() if Strips.takes(packing)}
# Groups that take each size of tile, that are unpacked to a panel, and that take two tasks.
SIZES = np.int32([1, 2, 0, 7, 13, 17, 700])


def rounded(x):
    """Each block of 32 inputs as multiples of its largest magnitude over 127."""
    blocks = np.pad(x.astype(np.float64), [(0, 0), (0, -x.shape[1] % 32)]).reshape(len(x), -1, 32)
    steps = np.abs(blocks).max(-1, keepdims=True) / 127
    return (np.round(blocks / np.maximum(steps, 1e-300)) * steps).reshape(len(x), -1)[:, : x.shape[1]]


def rows_clear_of_ties(rng, rows, inputs):
    """Values within 0.4 of a step, whose sizes differ from block to block. Each block's first is its largest."""
    steps = rng.integers(-126, 127, (rows, inputs)) + rng.uniform(-0.4, 0.4, (rows, inputs))
    steps[:, ::32] = 127
    return np.float32(steps * rng.uniform(0.001, 0.02, (rows, inputs)).repeat(32, 1)[:, :inputs])


def check_groups(packing, integers):
    rng, inputs = np.random.default_rng(0), 256 if packing.group else 410
    weight = random_quantized(rng, packing, (len(SIZES), inputs, 203), np.float32)
    strips, x = Strips.of(weight, rounds_activations=integers), rows_clear_of_ties(rng, SIZES.sum(), inputs)
    together = np.asarray(native.multiply_groups(x, strips, SIZES, None))
    for group in np.flatnonzero(SIZES):
        rows, matrix = slice(SIZES[:group].sum(), SIZES[: group + 1].sum()), dequantize_reference(weight[group])
        expected = (rounded(x[rows]) if integers and packing.is_integer else x[rows]) @ matrix
        np.testing.assert_allclose(together[rows], expected, rtol=0, atol=2e-6 * np.abs(expected).max())
        alone = native.multiply_groups(x[rows][-1:], strips, np.eye(len(SIZES), dtype=np.int32)[group], None)
        np.testing.assert_array_equal(alone[0], together[rows][-1])


@pytest.mark.parametrize("integers", [False, True])
@pytest.mark.parametrize("name", [name if name in COMMON else redundant(name) for name in TAKEN])
def test_the_products_are_right_and_a_rows_bits_do_not_depend_on_the_others(name, integers):
    check_groups(TAKEN[name], integers)


@pytest.mark.redundant
@pytest.mark.parametrize(
    "flags",
    [
        ["-DPORTABLE_LANES=4", "-O1"],
        ["-march=native", "-mno-avx512f", "-mno-avxvnni"],
        ["-march=native", "-mno-avx512vnni", "-mno-avxvnni"],
    ],
    ids=["portable", "avx2", "no vnni"],
)
def test_the_code_for_other_processors(flags, monkeypatch):
    if "-march=native" in flags and not any("avx2" in line for line in library._processor()):
        pytest.skip("this processor is no x86")
    built = library.load(flags, "quantized")
    assert built.problem is None
    monkeypatch.setattr(native, "library", lambda kernel: built)
    for packing in TAKEN.values():
        check_groups(packing, integers=False)
        check_groups(packing, integers=True)


@pytest.mark.parametrize("packing", [INT8, Packing("int4", 32, has_zeros=True)], ids=["int8", "int4"])
def test_strips_give_back_the_matrix_and_its_rows(packing):
    weight = random_quantized(np.random.default_rng(0), packing, (64 if packing.group else 70, 37), np.float32)
    strips, expected = jax.jit(Strips.of)(weight), dequantize_reference(weight).astype(np.float32)
    assert strips.shape == weight.shape and strips.packing == packing
    np.testing.assert_array_equal(jax.jit(lambda strips: strips.astype(jnp.float32))(strips), expected)
    np.testing.assert_array_equal(jax.jit(Strips.rows)(strips, np.int32([36, 0, 17])), expected.T[[36, 0, 17]])


@pytest.mark.parametrize("rows", [2, 18])
@pytest.mark.parametrize(
    ("codes", "zeros"),
    [([-128, 127], None), ([-128, 127], [127, -128]), ([0, 15], [15, 0])],
    ids=["int8", "int8 with zero points", "int4"],
)
def test_the_extreme_codes_do_not_overflow(rows, codes, zeros):
    values = np.array([codes] * 64, np.uint8 if codes[0] == 0 else np.int8)
    weight = Quantized.pack(values, np.ones((2, 2), np.float32), zeros and np.int8([zeros] * 2), np.float32)
    x = np.float32([[127] * 64, [-127] * 64] * (rows // 2))
    found = native.multiply(x, Strips.of(weight, rounds_activations=True))
    np.testing.assert_array_equal(found, x @ (values - np.float32(zeros or 0)))


@pytest.mark.parametrize("integers", [False, True])
def test_a_row_that_is_not_finite_shows_it_and_harms_no_other(integers):
    rng = np.random.default_rng(0)
    stack = Strips.of(random_quantized(rng, INT4, (3, 64, 40), np.float32), rounds_activations=integers)
    x = rng.standard_normal((8, 64), np.float32)
    x[2], x[6:] = 0, 0
    clean = np.asarray(native.multiply(x, stack[1]))
    x[0, 40], x[4, 3] = np.nan, np.inf
    found = np.asarray(native.multiply(x, stack, np.int32(1)))
    assert np.isnan(found[0]).all() and not np.isfinite(found[4]).any() and not found[[2, 6, 7]].any()
    np.testing.assert_array_equal(found[[1, 3, 5]], clean[[1, 3, 5]])


def test_every_back_end_and_the_gradient_read_experts_in_strips():
    rng, sizes = np.random.default_rng(0), np.int32([2, 0, 3])
    weight, x = random_quantized(rng, INT4, (2, 3, 64, 24), np.float32), rng.standard_normal((5, 64), np.float32)
    matrices = np.stack([dequantize_reference(weight[1, group]) for group in (0, 0, 2, 2, 2)])
    for name in ("native", "xla"):
        weights = ExpertWeights(Strips.of(weight))
        found, pull_back = jax.vjp(lambda x: grouped_matmul(x, weights, sizes, layer=1, implementation=name), x)  # noqa: B023
        np.testing.assert_allclose(found, np.einsum("ri,rio->ro", x, matrices), atol=1e-5)
        np.testing.assert_allclose(pull_back(np.ones_like(found))[0], matrices.sum(2), atol=1e-5)
