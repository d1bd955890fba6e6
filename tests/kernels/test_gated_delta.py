"""`gated_delta` against a float64 recurrence over single tokens: one suite for every back end and form of XLA."""

import dataclasses
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from mirjax_kernels import RaggedBatch
from mirjax_kernels.recurrent import xla
from mirjax_kernels.recurrent.api import gated_delta
from mirjax_kernels.recurrent.cases import random_case
from mirjax_kernels.recurrent.layout import DeltaShape, DeltaState, delta_state_shapes
from mirjax_kernels.recurrent.reference import delta_reference
from mirjax_kernels.recurrent.selection import GATED_DELTA, backend
from support.devices import needs_interpreter
from support.marks import redundant

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gated_delta")]

ODD = DeltaShape(2, 6, 8, 5, 4)
# Nearly all calls share these sizes, and so one program for each form.
TOKENS, ROWS, OFFSET = 320, 20, 3
CHUNK = xla.CPU.chunk
# What accelerators run of XLA, with several groups in these small batches.
ACCELERATOR_WALKS = {
    "xla loops": (xla.walk_present_rows, xla.ACCELERATOR._replace(requests=3, chunk=100, tokens=300)),
    "xla fixed": (xla.walk_all_rows, xla.FIXED._replace(requests=3, chunk=100, tokens=300)),
}
KERNELS = ["pallas_tpu", "pallas_gpu"]
FORMS = ["xla", *ACCELERATOR_WALKS, *KERNELS]
# A TPU's kernel serves only rows of one token, and leaves the others to the loops.
FORMS_FOR_PROMPTS = [form for form in FORMS if form != "pallas_tpu"]
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5, equal_nan=False)


def in_ci(chosen, forms=FORMS):
    """Marks the other forms, for which the ragged batches and the engines' tests nearly cover a test."""
    return [form if form in chosen else pytest.param(form, marks=pytest.mark.redundant) for form in forms]


@functools.partial(jax.jit, static_argnames=("form", "max_query_len", "write", "in_turn"))
def as_on_an_accelerator(*args, form, **options):
    def run(*args, interpret, in_turn=False, **options):
        walk, tiling = ACCELERATOR_WALKS[form]
        return walk(tiling, *args, in_turn=in_turn, **options)

    with mock.patch.object(xla, "run", run):
        return gated_delta.__wrapped__(*args, implementation="xla", **options)


def run(form, case, **options):
    if form in ACCELERATOR_WALKS:
        op = functools.partial(as_on_an_accelerator, form=form)
    else:
        interpret = form in KERNELS and needs_interpreter(form)
        op = functools.partial(gated_delta, implementation=form, interpret=interpret)
    return jax.tree.map(np.array, op(*jax.tree.map(np.copy, case), slot_offset=OFFSET, **options))


def reference(case):
    return delta_reference(*case, slot_offset=OFFSET)


def shape_for(form):
    if form == "pallas_gpu":
        return DeltaShape(1, 2, 32, 32, 4)
    if form == "pallas_tpu" and not needs_interpreter(form):
        return dataclasses.replace(ODD, key_dim=128, value_dim=8)
    return ODD


def case_for(form, lens):
    return random_case(shape_for(form), [*lens, *[0] * (ROWS - len(lens))], tokens=TOKENS, slot_offset=OFFSET)


def with_rows(case, *rows):
    """Each row is a start, a length, a context's length and a slot. The padding names the first row's slot."""
    starts, lens, contexts, slots = np.array([*rows, *[(0, 0, 0, rows[0][3])] * (ROWS - len(rows))], np.int32).T
    return case._replace(batch=RaggedBatch(starts, lens, contexts, np.stack([slots, slots[::-1]], axis=1)))


def assert_same_state(state, expected):
    np.testing.assert_array_equal(state.conv, expected.conv)
    assert_close(state.recurrent, expected.recurrent, equal_nan=True)


def assert_equals_reference(form, case, **options):
    (out, state), (expected, expected_state) = run(form, case, **options), reference(case)
    assert_close(out, expected)
    assert not out[np.isnan(case.x[:, 0])].any()
    assert_same_state(state, expected_state)


def assert_splits_equal_reference(form, case, splits):
    """The case has one row, which starts at position 0."""
    length, slot = case.batch.query_lens[0], case.batch.block_tables[0, 0]
    expected, expected_state = reference(case)
    for cuts in splits:
        total, state = 0, case.state
        for start, end in itertools.pairwise([0, *cuts, length]):
            out, state = run(form, with_rows(case._replace(state=state), (start, end - start, end, slot)))
            total += out
        assert_close(total, expected, err_msg=f"cut at {cuts}")
        assert_same_state(state, expected_state)


MIXED = [1, 2 * CHUNK + 3, 0, 1, 1, CHUNK, 2, 0, 3, CHUNK + 1, 1, 4, CHUNK - 1, CHUNK + 2]
SHORT = [5, 2, 1, 0, 3, 5, 4, 1, 2, 2, 5, 3, 4, 2, 5, 3, 2, 4, 5, 2]
DECODES = [0, 1, 1, 1, 0, 1, 1, 0, 1]


def test_every_split_of_a_short_sequence():
    splits = [cuts for count in range(8) for cuts in itertools.combinations(range(1, 8), count)]
    assert len(splits) == 2**7
    assert_splits_equal_reference("xla", case_for("xla", [8]), splits)


def test_splits_around_the_edges_of_chunks():
    edges = [edge * CHUNK + shift for edge in range(4) for shift in (-1, 0, 1)][2:]
    splits = [cuts for count in range(3) for cuts in itertools.combinations(edges, count)]
    assert_splits_equal_reference("xla", case_for("xla", [4 * CHUNK + 1]), splits)


@pytest.mark.parametrize("form", in_ci(["xla"]))
def test_strong_decays_among_weak_ones(form):
    case = case_for(form, [40 if form in KERNELS else TOKENS])
    for strong in (-30, -1e6, -np.inf):
        case.log_decay[np.random.default_rng(3).random(case.log_decay.shape) < 0.1] = strong
        case.log_decay[:, -1] = strong
        assert_splits_equal_reference(form, case, [(7, 8, 9)] if form in KERNELS else [(), (7, 8, 9)])


@pytest.mark.parametrize("form", in_ci(["xla", "xla fixed"], FORMS_FOR_PROMPTS))
@pytest.mark.parametrize("beta", [pytest.param(0.999, marks=pytest.mark.redundant), 1])
def test_one_key_repeated_with_no_decay(beta, form):
    case = case_for(form, [TOKENS])
    keys = slice(-case.state.recurrent[0, ..., 0].size)
    case.x[:, keys], case.log_decay[:], case.beta[:] = case.x[0, keys], 0, beta
    assert_equals_reference(form, case)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "lens", [MIXED, redundant(SHORT), [], [0, 7]], ids=["mixed", "short", "no tokens", "no decode"]
)
def test_ragged_batch(lens, form):
    assert_equals_reference(form, case_for(form, lens))


@pytest.mark.parametrize("form", ACCELERATOR_WALKS)
@pytest.mark.parametrize("lens", [[101, 2, 201], [1, 100, 200, 1], [0, 301], [99, 102, 103]])
def test_rows_around_the_edges_of_long_chunks(lens, form):
    assert_equals_reference(form, case_for(form, lens))


@pytest.mark.parametrize("form", in_ci(["xla", *ACCELERATOR_WALKS]))
def test_nan_in_one_row_reaches_no_other(form):
    case = case_for(form, [1, 18, 0, 1, 1, 3, 1, 20 if form in KERNELS else 130])
    clean, _ = run(form, case)
    for row in (3, 5):
        span = slice(case.batch.query_starts[row], case.batch.query_starts[row] + case.batch.query_lens[row])
        case.x[span] = clean[span] = np.nan
    np.testing.assert_array_equal(run(form, case)[0], clean)


@pytest.mark.parametrize("form", in_ci(["xla", "pallas_gpu"], [form for form in FORMS if form != "xla loops"]))
def test_without_write_the_state_stays(form):
    case = case_for(form, SHORT[:8])
    out, after = run(form, case, max_query_len=5, write=False)
    assert_close(out, reference(case)[0])
    jax.tree.map(np.testing.assert_array_equal, after, case.state)


@pytest.mark.parametrize("form", in_ci(["xla fixed"]))
def test_in_turn_rows_of_one_token_may_share_a_slot(form):
    case = case_for(form, [6])
    case = with_rows(case, *[(token, 1, token // 2 + 1, token % 2) for token in range(6)])
    assert_equals_reference(form, case, max_query_len=1, in_turn=True)


@pytest.mark.parametrize("form", in_ci(["xla", "xla fixed", "pallas_gpu"]))
def test_decode_of_bfloat16_inputs_is_computed_in_float32(form):
    case = case_for(form, DECODES)
    narrow = {name: getattr(case, name).astype(jnp.bfloat16) for name in ("x", "log_decay", "beta")}
    assert_equals_reference(form, case._replace(**narrow), max_query_len=1)


@pytest.mark.parametrize(
    ("form", "shape"),
    [
        ("pallas_gpu", DeltaShape(2, 4, 32, 64, 2)),
        pytest.param("pallas_gpu", DeltaShape(1, 2, 128, 128, 4), marks=pytest.mark.redundant),
        pytest.param("pallas_gpu", DeltaShape(2, 2, 96, 64, 5), marks=pytest.mark.redundant),
        ("pallas_tpu", DeltaShape(2, 6, 512, 256, 4)),
    ],
    ids=str,
)
def test_a_slot_may_be_cut_into_several_blocks(form, shape):
    lens = [1, 1, 3] if form == "pallas_gpu" else [1, 0, 1]
    assert_equals_reference(form, random_case(shape, lens, slot_offset=OFFSET), max_query_len=max(lens))


def test_the_pool_is_updated_in_place_inside_loops():
    case = case_for("xla", [1])

    def steps(state, case, count):
        def layer(carry, offset):
            return gated_delta(*case._replace(x=case.x + carry[0].sum(), state=carry[1]), slot_offset=offset), None

        first = jnp.zeros((TOKENS, ODD.value_heads, ODD.value_dim)), state
        return lax.fori_loop(0, count, lambda _, carry: lax.scan(layer, carry, jnp.arange(3) * ROWS)[0], first)

    pool = delta_state_shapes(20_000, *dataclasses.astuple(ODD))
    lowered = jax.jit(steps, donate_argnums=0).lower(pool, case, 2)
    memory, sizes = lowered.compile().memory_analysis(), [4 * array.size for array in pool]
    assert memory.alias_size_in_bytes == sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 10


@pytest.mark.redundant
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_passes_its_start_up_check(kernel):
    assert GATED_DELTA.disagreement(kernel, shape_for(kernel), jax.devices()[0], needs_interpreter(kernel)) is None


@pytest.mark.parametrize(
    ("part", "fault"),
    [
        pytest.param("output", lambda out, before, after: (out * 1.01, after), marks=pytest.mark.redundant),
        pytest.param(
            "convolution state",
            lambda out, before, after: (out, after._replace(conv=before.conv)),
            marks=pytest.mark.redundant,
        ),
        ("recurrent state", lambda out, before, after: (out, after._replace(recurrent=jnp.nan_to_num(after[1])))),
    ],
)
def test_the_start_up_check_finds_a_planted_fault(part, fault, monkeypatch):
    def faulty(inputs, conv_weight, state, spans, **options):
        out, after = xla.run(inputs, conv_weight, state, spans, **options)
        return fault(out, state, after)

    monkeypatch.setattr(backend("pallas_tpu"), "run", faulty)
    assert f"its {part} differs" in GATED_DELTA.disagreement("pallas_tpu", ODD, jax.devices()[0], False)


@pytest.mark.parametrize(
    ("kernel", "shape", "message"),
    [
        ("pallas_gpu", DeltaShape(2, 4, 256, 128, 4), "key_dim that is one of"),
        ("pallas_gpu", DeltaShape(2, 4, 128, 48, 4), "value_dim that is a multiple of 32"),
        ("pallas_gpu", DeltaShape(1, 1, 32, 32, 4), "multiple of 128 channels"),
        ("pallas_gpu", DeltaShape(2, 4, 128, 128, 17), "at most 16 taps"),
        ("pallas_tpu", DeltaShape(2, 4, 128, 256, 4), "no smaller than the value_dim"),
        ("pallas_tpu", DeltaShape(2, 4, 1024, 512, 4), "a state of at most"),
        ("pallas_tpu", DeltaShape(2, 4, 64, 64, 4), "multiples of 128 and 8"),
    ],
)
def test_a_kernel_that_is_named_refuses_a_shape_that_it_cannot_run(kernel, shape, message):
    with pytest.raises(ValueError, match=message):
        gated_delta(*random_case(shape, [1]), implementation=kernel)


def zeros(*shape):
    return np.zeros(shape, np.float32)


GOOD = case_for("xla", [1])
SLOTS = len(GOOD.state.conv)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": zeros(TOKENS, ODD.channels + 1)}, "conv_weight"),
        ({"conv_weight": GOOD.conv_weight[:1]}, "at least 2 taps"),
        ({"conv_weight": GOOD.conv_weight[:3]}, "does not suit 6 value heads and 3 taps"),
        ({"beta": zeros(TOKENS, 1)}, "log_decay and beta"),
        ({"beta": zeros(TOKENS, 2), "log_decay": zeros(TOKENS, 2)}, "does not suit 2 value heads"),
        ({"state": jax.tree.map(np.float16, GOOD.state)}, "must be float32"),
        ({"state": DeltaState(GOOD.state.conv, zeros(SLOTS, 6, 5, 7))}, "62 channels must be"),
        ({"state": DeltaState(GOOD.state.conv, zeros(SLOTS, 6, 5, 4))}, "key heads that divides 6"),
        ({"batch": dataclasses.replace(GOOD.batch, query_lens=np.ones(2, int))}, "other fields"),
        ({"max_query_len": 0}, "max_query_len must be at least 1"),
        ({"implementation": "native"}, "unknown gated_delta implementation"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        gated_delta(**GOOD._asdict() | changes)
