"""`gated_delta` against a float64 recurrence over single tokens."""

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
from mirjax_kernels.recurrent.layout import DeltaState, delta_state_shapes
from mirjax_kernels.recurrent.reference import delta_reference

pytestmark = pytest.mark.xdist_group("gated_delta")

KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS = 2, 6, 8, 5, 4
CHANNELS = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
# Nearly all calls share these sizes, and so one program.
TOKENS, ROWS, SLOTS, OFFSET = 320, 20, 24, 3
CHUNK = xla._CPU.chunk
WEIGHT = np.random.default_rng(0).normal(size=(TAPS, CHANNELS)).astype(np.float32) / 2
assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5, equal_nan=False)


def make_inputs(seed=1):
    generator = np.random.default_rng(seed)
    decay, beta = generator.random((2, TOKENS, HEADS), np.float32)
    # Some heads remember the whole sequence, and some only a few tokens.
    rates = np.geomspace(1e-3, 3, HEADS, dtype=np.float32)
    return generator.standard_normal((TOKENS, CHANNELS), np.float32), -decay * rates, beta


def nan_state():
    shapes = delta_state_shapes(SLOTS, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS)
    return jax.tree.map(lambda each: np.full(each.shape, np.nan, each.dtype), shapes)


def make_batch(*rows):
    """Each row is a start, a length, a context's length and a slot. The padding names the first row's slot."""
    starts, lens, contexts, slots = np.array([*rows, *[(0, 0, 0, rows[0][3])] * (ROWS - len(rows))], np.int32).T
    return RaggedBatch(starts, lens, contexts, np.stack([slots, slots[::-1]], axis=1))


def run(inputs, state, batch, op=gated_delta, **options):
    result = op(*inputs, WEIGHT, jax.tree.map(np.copy, state), batch, slot_offset=OFFSET, **options)
    return jax.tree.map(np.array, result)


@jax.jit
def as_on_an_accelerator(*args, slot_offset):
    """Several requests to a group, and long chunks."""
    with mock.patch.object(xla, "_CPU", xla._ACCELERATOR._replace(requests=3, chunk=100, tokens=300)):
        return gated_delta.__wrapped__(*args, slot_offset=slot_offset)


def assert_same_state(state, expected):
    np.testing.assert_array_equal(state.conv, expected.conv)
    assert_close(state.recurrent, expected.recurrent, equal_nan=True)


def assert_splits_equal_reference(inputs, length, splits):
    expected, expected_state = run(inputs, nan_state(), make_batch((0, length, length, 2)), delta_reference)
    for cuts in splits:
        total, state = 0, nan_state()
        for start, end in itertools.pairwise([0, *cuts, length]):
            out, state = run(inputs, state, make_batch((start, end - start, end, 2)))
            total += out
        assert_close(total, expected, err_msg=f"cut at {cuts}")
        assert_same_state(state, expected_state)


def ragged_case(lens):
    """Rows in shuffled slots, of which every third is new, with NaN in all that is not theirs."""
    generator, inputs, state = np.random.default_rng(2), make_inputs(), nan_state()
    rows, end, used = [], 0, np.zeros(TOKENS, bool)
    for row, (length, slot) in enumerate(zip(lens, generator.permutation(SLOTS - OFFSET), strict=False)):
        start, past = end + row % 2, row % 3
        end = start + length
        used[start:end] = True
        rows.append((start, length, past + length, slot if length else rows[-1][3]))
        for array in state if past else ():
            array[slot + OFFSET] = generator.normal(size=array.shape[1:])
    return [np.where(used[:, None], each, np.nan) for each in inputs], state, make_batch(*rows)


def assert_equals_reference(inputs, state, batch, op=gated_delta, **options):
    out, after = run(inputs, state, batch, op, **options)
    expected, expected_state = run(inputs, state, batch, delta_reference)
    assert_close(out, expected)
    assert not out[np.isnan(inputs[0][:, 0])].any()
    assert_same_state(after, expected_state)


MIXED = [1, 2 * CHUNK + 3, 0, 1, 1, CHUNK, 2, 0, 3, CHUNK + 1, 1, 4, CHUNK - 1]
SHORT = [5, 2, 1, 0, 3, 5, 4, 1, 2, 2, 5, 3, 4, 2, 5, 3, 2, 4, 5, 2]


def test_every_split_of_a_short_sequence():
    splits = [cuts for count in range(8) for cuts in itertools.combinations(range(1, 8), count)]
    assert len(splits) == 2**7
    assert_splits_equal_reference(make_inputs(), 8, splits)


def test_splits_around_the_edges_of_chunks():
    edges = [edge * CHUNK + shift for edge in range(4) for shift in (-1, 0, 1)][2:]
    splits = [cuts for count in range(3) for cuts in itertools.combinations(edges, count)]
    assert_splits_equal_reference(make_inputs(), 4 * CHUNK + 1, splits)


@pytest.mark.parametrize("strong", [-30, -1e6, -np.inf])
def test_strong_decays_among_weak_ones(strong):
    x, log_decay, beta = make_inputs()
    log_decay[np.random.default_rng(3).random(log_decay.shape) < 0.1] = strong
    log_decay[:, 0] = strong
    assert_splits_equal_reference((x, log_decay, beta), TOKENS, [(), (7, 8, 9)])


@pytest.mark.parametrize("op", [gated_delta, as_on_an_accelerator], ids=["short chunks", "long chunks"])
@pytest.mark.parametrize("beta", [0.999, 1])
def test_one_key_repeated_with_no_decay(beta, op):
    x, log_decay, _ = make_inputs()
    x[:, : -HEADS * VALUE_DIM] = x[0, : -HEADS * VALUE_DIM]
    inputs = x, 0 * log_decay, np.full_like(log_decay, beta)
    assert_equals_reference(inputs, nan_state(), make_batch((0, TOKENS, TOKENS, 0)), op)


@pytest.mark.parametrize("lens", [MIXED, SHORT])
def test_ragged_batch(lens):
    assert_equals_reference(*ragged_case(lens))


def test_a_batch_with_no_tokens_changes_nothing():
    inputs, state, _ = ragged_case(MIXED)
    assert_equals_reference(inputs, state, make_batch((0, 0, 0, 1)))


def test_groups_of_requests_share_nothing():
    """Some groups are partly empty, and their requests end after different numbers of chunks."""
    inputs, state, batch = ragged_case([*MIXED, 130])
    assert_equals_reference(inputs, state, batch, as_on_an_accelerator)
    clean, _ = run(inputs, state, batch, as_on_an_accelerator)
    for row in (3, 5):
        span = slice(batch.query_starts[row], batch.query_starts[row] + batch.query_lens[row])
        inputs[0][span] = clean[span] = np.nan
    np.testing.assert_array_equal(run(inputs, state, batch, as_on_an_accelerator)[0], clean)


def test_without_write_the_state_stays():
    inputs, state, batch = ragged_case(SHORT)
    out, after = run(inputs, state, batch, max_query_len=5, write=False)
    assert_close(out, run(inputs, state, batch, delta_reference)[0])
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_decode_of_bfloat16_inputs_is_computed_in_float32():
    inputs, state, batch = ragged_case([1, 0, 1, 1, 0, 1])
    assert_equals_reference([each.astype(jnp.bfloat16) for each in inputs], state, batch, max_query_len=1)


def test_the_pool_is_updated_in_place_inside_loops():
    def steps(state, inputs, batch, count):
        def layer(carry, offset):
            x, state = inputs[0] + carry[0].sum(), carry[1]
            return gated_delta(x, *inputs[1:], WEIGHT, state, batch, slot_offset=offset), None

        first = jnp.zeros((TOKENS, HEADS, VALUE_DIM)), state
        return lax.fori_loop(0, count, lambda _, carry: lax.scan(layer, carry, jnp.arange(3) * SLOTS)[0], first)

    pool = delta_state_shapes(20_000, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TAPS)
    lowered = jax.jit(steps, donate_argnums=0).lower(pool, make_inputs(), make_batch((0, 1, 1, 0)), 2)
    memory, sizes = lowered.compile().memory_analysis(), [4 * each.size for each in pool]
    assert memory.alias_size_in_bytes == sum(sizes)
    assert memory.temp_size_in_bytes < min(sizes) / 10


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": zeros(TOKENS, CHANNELS + 1)}, "conv_weight"),
        ({"conv_weight": WEIGHT[:1]}, "at least 2 taps"),
        ({"conv_weight": WEIGHT[:3]}, "does not suit 6 value heads and 3 taps"),
        ({"beta": zeros(TOKENS, 1)}, "log_decay and beta"),
        ({"beta": zeros(TOKENS, 2), "log_decay": zeros(TOKENS, 2)}, "does not suit 2 value heads"),
        ({"state": jax.tree.map(np.float16, nan_state())}, "must be float32"),
        ({"state": DeltaState(nan_state().conv, zeros(SLOTS, HEADS, VALUE_DIM, 7))}, "62 channels must be"),
        ({"state": DeltaState(nan_state().conv, zeros(SLOTS, HEADS, VALUE_DIM, 4))}, "key heads that divides 6"),
        ({"batch": dataclasses.replace(make_batch((0, 1, 1, 0)), query_lens=np.ones(2, int))}, "other fields"),
        ({"max_query_len": 0}, "max_query_len must be at least 1"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    good = dict(zip(("x", "log_decay", "beta"), make_inputs(), strict=True))
    good |= {"conv_weight": WEIGHT, "state": nan_state(), "batch": make_batch((0, 1, 1, 0))}
    with pytest.raises(ValueError, match=message):
        gated_delta(**good | changes)
