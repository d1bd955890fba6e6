"""What is peculiar to the C++ kernels. The suites of the ops judge them with the other back ends."""

import concurrent.futures
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mirjax_kernels import (
    RaggedBatch,
    dense_reference,
    grouped_matmul,
    grouped_reference,
    native_library,
    native_linear,
    paged_attention,
)
from mirjax_kernels.attention import native
from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.grouped import cases as grouped_cases
from mirjax_kernels.grouped import native as grouped_native
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.lora import api as lora
from mirjax_kernels.native import library, linear
from mirjax_kernels.native.zeros import FEWEST_BYTES, lazy_zeros
from support import lora_cases
from support.devices import TOLERANCE, shape_for
from support.marks import redundant
from support.packings import PACKINGS

pytestmark = pytest.mark.usefixtures("on_cpus")
SPANS = [(1, 37), (20, 20), (0, 0), (70, 150), (1, 1)]
# Few tokens and many, on both sides of a vector's and a task's edges.
SHAPES = [(1, 5, 7), (1, 96, 1001), (2, 77, 13), (3, 40, 29), (4, 40, 29), (7, 64, 700), (70, 576, 301)]
# Panels with one, two and four inputs in a step, which end within a vector, and a weight of several bands.
SHAPES += [(16, 33, 50), (13, 38, 21), (6, 22, 19), (8, 44, 35), (100, 576, 2000)]
GROUPED_FORMATS = [("float", "float32"), ("float", "float16"), ("mxfp4", "float32")]
# Groups that go straight to registers, that fill a panel's rows or leave some over, and that take two tasks.
GROUP_SIZES = 1, 2, 0, 3, 4, 5, 6, 7, 193


def operands(tokens, inputs, outputs, dtype="float32"):
    generator = np.random.default_rng(0)
    weight = (9 * generator.normal(size=(outputs, inputs))).astype(jnp.dtype(dtype))
    return generator.normal(size=(tokens, inputs)).astype(np.float32), weight


def check_products(multiply, dtype):
    for shape in SHAPES:
        x, weight = operands(*shape, dtype)
        expected = x.astype(np.float64) @ weight.astype(np.float64).T
        np.testing.assert_allclose(multiply(x, weight), expected, rtol=0, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8"])
def test_the_matmul_equals_numpys(dtype):
    check_products(native_linear, dtype)


def test_a_layer_of_a_stack_is_read_in_place_and_no_index_reads_outside_it():
    x, weight = operands(3, 45, 51, "bfloat16")
    stack = weight.reshape(3, -1, weight.shape[1])
    for asked, layer in {-1: 0, 0: 0, 1: 1, 2: 2, 2**30: 2}.items():
        np.testing.assert_array_equal(native_linear(x, stack, asked), native_linear(x, stack[layer]))


@pytest.mark.parametrize("tokens", [4, 7, 14, 48])
@pytest.mark.parametrize("inputs", [76, 77])
def test_a_rows_bits_depend_on_no_other_row_and_padding_gives_zeros(tokens, inputs):
    x, weight = operands(tokens, inputs, 500)
    whole = np.asarray(native_linear(x, weight))
    for live in (0, 1, 2, 3, tokens - 1):
        padded = np.where(np.arange(tokens)[:, None] < live, x, 0)
        np.testing.assert_array_equal(native_linear(padded, weight), np.where(padded[:, :1] != 0, whole, 0))
    x[0], x[-1] = 0, np.nan
    out = np.asarray(native_linear(x, weight))
    assert not out[0].any() and np.isnan(out[-1]).all() and np.array_equal(out[1:-1], whole[1:-1])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool"])
def test_lazy_zeros_are_zeros_in_memory_that_held_other_values(dtype):
    like = jax.ShapeDtypeStruct((3, FEWEST_BYTES // 2 + 77), dtype)
    make = jax.jit(lambda old: lazy_zeros(like), donate_argnums=0, keep_unused=True)
    old = jnp.ones(like.shape, dtype)
    address = old.unsafe_buffer_pointer()
    zeros = make(old)
    assert zeros.unsafe_buffer_pointer() == address and zeros.dtype == dtype and not np.asarray(zeros).any()


def test_threads_that_multiply_at_once_get_their_own_products():
    x, weight = operands(20, 256, 600)
    expected, devices = np.asarray(native_linear(x, weight)), jax.devices("cpu")

    def product(number):
        return np.asarray(native_linear(jax.device_put(x * 2 ** (number % 7), devices[number % 2]), weight))

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        for number, out in enumerate(threads.map(product, range(200))):
            np.testing.assert_array_equal(out, expected * 2 ** (number % 7))


@pytest.mark.parametrize(
    ("x", "weight", "cause"), [((2, 3), "f4", "must be .tokens, inputs."), ((2, 4), "i4", "int32")]
)
def test_operands_that_it_cannot_take_are_refused(x, weight, cause):
    with pytest.raises(ValueError, match=cause):
        native_linear(np.ones(x, np.float32), np.ones((5, 4), weight))


def multiply_groups(x, weights, group_sizes):
    """With no `jit`, so that it takes whichever build is patched in."""
    return np.asarray(grouped_native.multiply(x, weights, group_sizes, layer=None, typical_size=1, interpret=False))


def check_groups(format, dtype):
    """The products are right, and each row has the bits that it would have alone."""
    shape = GroupedShape(len(GROUP_SIZES), 96 if format == "mxfp4" else 77, 1101, jnp.dtype(dtype), PACKINGS[format])
    x, weights, group_sizes = grouped_cases.random_case(shape, GROUP_SIZES)
    together = multiply_groups(x, weights, group_sizes)
    np.testing.assert_allclose(together, grouped_reference(x, weights, group_sizes), rtol=0, atol=TOLERANCE["float32"])
    for group in np.flatnonzero(group_sizes):
        row = group_sizes[: group + 1].sum() - 1
        alone = multiply_groups(x[row : row + 1], weights, np.eye(len(group_sizes), dtype=np.int32)[group])
        np.testing.assert_array_equal(alone[0], together[row])


@pytest.mark.parametrize(("format", "dtype"), GROUPED_FORMATS)
def test_a_rows_bits_do_not_depend_on_the_size_of_its_group(format, dtype):
    check_groups(format, dtype)


def test_group_sizes_that_point_outside_the_rows_harm_no_other_group():
    x, weights, _ = grouped_cases.random_case(GroupedShape(4, 32, 8, jnp.dtype("float32")), [2, 1, 3, 1])
    found = grouped_matmul(x, weights, np.array([2, -1, 2**30, 9], np.int32), implementation="native")
    np.testing.assert_allclose(found, grouped_reference(x, weights, [2, 0, 5, 0]), rtol=0, atol=TOLERANCE["float32"])


def test_a_batch_that_points_outside_its_arrays_harms_no_other_row():
    shape = shape_for("native", SPANS)
    q, k, v, pages, batch = random_case(shape, SPANS)
    expected, _ = dense_reference(q, k, v, pages, batch)
    fields = {name: np.array(getattr(batch, name)) for name in ("query_starts", "context_lens", "block_tables")}
    fields["block_tables"][1], fields["block_tables"][3] = 2**31 - 1, -(2**31)
    fields["context_lens"][1], fields["query_starts"][4] = 5000, len(q)
    out, _ = paged_attention(q, k, v, pages, dataclasses.replace(batch, **fields), implementation="native")
    first = batch.query_starts[0]
    np.testing.assert_allclose(out[first], expected[first], atol=TOLERANCE["float32"])


def check_soft_cap():
    """Each head has one key, whose value is 1, and a sink at the right capped score. So its output must be a half."""
    ratios = np.concatenate([np.geomspace(1e-7, 100, 300), np.linspace(0.2, 0.3, 50), [0]])
    scores = np.float32(50 * np.concatenate([ratios, -ratios]))
    capped = np.float32(50 * np.tanh(scores.astype(np.float64) / 50))
    options = {"page_offset": 0, "scale": 1.0, "max_query_len": 2, "interpret": False}
    # A decode, and a chunk whose first token is as that decode.
    batch = RaggedBatch(*np.int32([[0, 1], [1, 2], [1, 2]]), np.int32([[0], [1]]))
    q, ones, pages = np.tile(scores[:, None], (3, 1, 1)), np.ones((3, 1, 1), np.float32), jnp.zeros((2, 1, 2, 2))
    out, _ = native.attend(q, ones, ones, pages, batch, Sight(capped, soft_cap=50.0), **options)
    # The output moves by a quarter of the score's error, and has a rounding of its own.
    errors = 4 * np.abs(np.asarray(out, np.float64)[:2, :, 0] - 0.5)
    np.testing.assert_array_less(errors, np.broadcast_to(4e-7 * (np.abs(capped) + 1), errors.shape))


def test_the_soft_cap_is_right_to_a_few_roundings_at_every_size_of_score():
    check_soft_cap()


@pytest.mark.parametrize("lanes", [4, redundant(16)])
@pytest.mark.slow
def test_the_code_for_other_processors(lanes, monkeypatch):
    """NEON has 4 lanes and AVX-512 has 16. The compiler builds such vectors from those that there are."""
    built = functools.cache(functools.partial(library.load, [f"-DPORTABLE_LANES={lanes}", "-O1"]))
    assert built("linear").problem is None and built("linear") != native_library()
    for module in (linear, native, grouped_native, lora):
        monkeypatch.setattr(module, "library", built)
    for format, dtype in GROUPED_FORMATS:
        check_groups(format, dtype)
    for dtype in ("float16", "int8"):
        check_products(native_linear.__wrapped__, dtype)
    adapted, rows = lora_cases.case(), lora.LoraRows.of(lora_cases.ADAPTERS, 3)
    found = lora.add_lora.__wrapped__(*adapted, rows, layer=np.int32(1), implementation="native")
    np.testing.assert_allclose(found, lora_cases.formula(*adapted, 1), atol=1e-5)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    np.testing.assert_array_equal(native_linear.__wrapped__(np.ones((1, 1), np.float32), halves), halves.T)
    case = random_case(shape_for("native", SPANS, head_dim=72, dtype="bfloat16"), SPANS)
    options = {"page_offset": 0, "scale": 72**-0.5, "max_query_len": 70, "interpret": False}
    out, _ = native.attend(*jax.device_put(case), Sight(), **options)
    np.testing.assert_allclose(np.asarray(out, np.float32), dense_reference(*case)[0], atol=TOLERANCE["bfloat16"])
    check_soft_cap()


@pytest.mark.redundant
def test_the_grouped_matmul_for_avx2_where_the_processor_has_more(monkeypatch):
    """It has a table of MXFP4 and tiles of its own."""
    if not any("avx512f" in line for line in library._processor()):
        pytest.skip("the usual build is the only one that this processor runs")
    built = library.load(["-march=native", "-mno-avx512f"], "grouped")
    assert built.problem is None and built != native_library("grouped")
    monkeypatch.setattr(grouped_native, "library", lambda kernel: built)
    for format, dtype in GROUPED_FORMATS:
        check_groups(format, dtype)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """One that copies the real build, and counts its runs in a file."""
    assert native_library().name
    real = library._cached_path(library._THIS_PROCESSOR, "linear")
    script = tmp_path / "compiler"
    script.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nfor last; do :; done\ncp "{real}" "$last"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: len((tmp_path / "runs").read_text())


def test_a_build_is_kept_and_a_damaged_one_is_made_again(compiler):
    first = library.load(["-DONE"])
    assert first.problem is None and library.load(["-DONE"]) == first and compiler() == 1
    (path,) = library.folder().glob("*.so")
    half = path.read_bytes()[:5000]
    path.unlink()
    path.write_bytes(half)
    assert library.load(["-DONE"]) == first and compiler() == 2
    assert library.load(["-DTWO"]).problem is None and compiler() == 3


def test_a_cache_that_cannot_be_written_costs_only_time(compiler, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert [library.load([]).problem for _ in range(2)] == [None, None] and compiler() == 2


@pytest.mark.parametrize(("name", "cause"), [("absent-compiler", "absent-compiler"), ("false", "could not compile")])
def test_a_compiler_that_fails_is_named(compiler, monkeypatch, name, cause):
    monkeypatch.setenv("CXX", name)
    built = library.load([])
    assert not built.name and cause in built.problem


@pytest.mark.parametrize(
    ("files", "nproc", "expected"),
    [
        ({}, "", 64),
        ({"cpu.max": "max 100000"}, "5", 5),
        ({"cpu.max": "150000 100000"}, "5", 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "0", 64),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, "", 3),
    ],
)
def test_its_threads_keep_to_a_containers_quota(tmp_path, monkeypatch, files, nproc, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(library.os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setenv("NPROC", nproc)
    assert library.cores(tmp_path) == expected
