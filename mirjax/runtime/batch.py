"""A plan's spans as a few arrays, padded to one of a few shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mirjax.config import ResolvedConfig
from mirjax.sampling import OPTIONS, Options, options_row
from mirjax.scheduler import Span

_FEWEST_TOKENS = 32


class Rows(NamedTuple):
    """Each span's place among the packed tokens, its context's length after it, its samples and its slot.

    The last three are those of its block table, for window layers.
    """

    start: Int[Array, " rows"]
    length: Int[Array, " rows"]
    context: Int[Array, " rows"]
    samples: Int[Array, " rows"]
    slot: Int[Array, " rows"]
    written: Int[Array, " rows"]
    first_key: Int[Array, " rows"]
    read_only: Int[Array, " rows"]


_RECORD = np.dtype([*((name, np.int32) for name in Rows._fields), *OPTIONS.descr])


class Bucket(NamedTuple):
    """The shapes of one compiled step. With `decode`, every span is one token."""

    tokens: int
    rows: int
    decode: bool


class Batch(NamedTuple):
    """`records` holds each row's `Rows` and `Options` as words, since every array costs a transfer of its own."""

    tokens: Int[Array | np.ndarray, " tokens"]
    records: Int[Array | np.ndarray, "rows words"]
    tables: tuple[Int[Array | np.ndarray, "rows max_pages"], ...]

    def unpack(self) -> tuple[Rows, Options]:
        fields: dict[str, Any] = {}
        for name, (dtype, offset, *_) in (_RECORD.fields or {}).items():
            words = self.records[:, offset // 4 : (offset + dtype.itemsize) // 4]
            fields[name] = lax.bitcast_convert_type(words if dtype.shape else words[:, 0], dtype.base)
        return Rows(*map(fields.pop, Rows._fields)), Options(**fields)


def buckets(config: ResolvedConfig) -> list[Bucket]:
    """Every shape that a step can take, in the order in which they are tried."""
    budget = min(config.max_num_batched_tokens, config.max_num_seqs * max_positions(config))
    # On a CPU, one row is nearly twice as fast as two in float32, and can be ten times slower in 16 bits.
    fewest = 1 if config.dtype == "float32" else 2
    rows = max(min(config.max_num_seqs, budget), fewest)
    decode = [Bucket(size, size, True) for size in _doublings(fewest, rows)]
    return decode + [Bucket(size, min(size, rows), False) for size in _doublings(_FEWEST_TOKENS, max(budget, 2))]


def bucket_for(choices: Sequence[Bucket], spans: Sequence[Span]) -> Bucket:
    tokens = sum(span.length for span in spans)
    return next(each for each in choices if each.tokens >= tokens and each.decode == (tokens == len(spans)))


def max_positions(config: ResolvedConfig) -> int:
    """The most that one request can reach."""
    return min(config.max_length, *(pool.max_tokens for pool in config.pools))


def history_length(config: ResolvedConfig) -> int:
    """The tokens of a request that penalties can count."""
    return min(max_positions(config), config.max_model_len)


def batch_shapes(config: ResolvedConfig, bucket: Bucket) -> Batch:
    def ints(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32)

    tables = tuple(ints(bucket.rows, config.width(pool)) for pool in config.pools)
    return Batch(ints(bucket.tokens), ints(bucket.rows, _RECORD.itemsize // 4), tables)


def pack(config: ResolvedConfig, bucket: Bucket, spans: Sequence[Span]) -> Batch:
    """The arrays are new each time, since a CPU device reads them in place while the step runs."""
    tokens, words, tables = jax.tree.map(lambda each: np.zeros(each.shape, np.int32), batch_shapes(config, bucket))
    records, start = [], 0
    for row, (state, position, length, samples) in enumerate(spans):
        tokens[start : start + length] = state.tokens[position : position + length]
        table, windows = state.table, state.table.windows
        for whole, pages in zip(tables, (table.pages, *windows.pages)[-len(tables) :], strict=True):
            whole[row, : len(pages)] = pages
        span, view = (start, length, position + length, samples), (table.written, windows.first_key, windows.read_only)
        records.append((*span, state.slot, *view, *options_row(state.request, config.max_model_len)))
        start += length
    padded = words.view(_RECORD)[:, 0]
    padded["start"] = np.minimum(np.arange(start, start + bucket.rows) - len(spans), bucket.tokens - 1)
    padded[: len(spans)] = records
    for whole, pool in zip(tables, config.pools, strict=True):
        if whole.min() < 0 or whole.max() >= pool.pages:
            # The device would clamp the entry, or reach into the next layer's pages, with no error.
            raise IndexError(f"a block table names a page outside the pool of {pool.pages}")
    return Batch(tokens, words, tables)


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << shift for shift in range(last.bit_length()) if first << shift < last), last]
