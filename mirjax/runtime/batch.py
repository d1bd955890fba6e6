"""A plan's spans as a few arrays, padded to one of a few shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from mirjax.cache.contents import pages_by_pool
from mirjax.config import ResolvedConfig
from mirjax.models import ModelConfig, T5Config
from mirjax.pools import Kind
from mirjax.runtime.images import feature_tokens, position_shifts
from mirjax.runtime.probe import Layers, Taps
from mirjax.sampling import OPTIONS, Options, options_row
from mirjax.scheduler import Span

_FEWEST_TOKENS = 32
_FEWEST_CHECKED = 4
_FINE_FROM = 256


class Rows(NamedTuple):
    """Each span's place among the packed tokens, its context's length after it, its samples and its slot.

    `written`, `first_key` and `read_only` are those of its block table. `source` counts its cross K and V.
    """

    start: Int[Array, " rows"]
    length: Int[Array, " rows"]
    context: Int[Array, " rows"]
    samples: Int[Array, " rows"]
    slot: Int[Array, " rows"]
    written: Int[Array, " rows"]
    first_key: Int[Array, " rows"]
    read_only: Int[Array, " rows"]
    source: Int[Array, " rows"]


_RECORD = np.dtype([*((name, np.int32) for name in Rows._fields), *OPTIONS.descr])


class Bucket(NamedTuple):
    """The shapes of one compiled step. No span is longer than `longest`. With `checks`, spans end in drafts.

    `probes` counts the layers that can be steered, and those that can be recorded.
    """

    tokens: int
    rows: int
    longest: int
    checks: bool = False
    probes: tuple[int, int] = (0, 0)

    @property
    def decode(self) -> bool:
        return self.longest == 1


class Batch(NamedTuple):
    """`records` holds each row's `Rows` and `Options` as words, since every array costs a transfer of its own.

    Features have no table, as their tokens name them. `shifts` is there if the model rotates an image by its grid.
    `masks` has a row of bits for each token that is sampled from.
    """

    tokens: Int[Array | np.ndarray, " tokens"]
    records: Int[Array | np.ndarray, "rows words"]
    tables: tuple[Int[Array | np.ndarray, "rows max_pages"], ...]
    shifts: Int[Array | np.ndarray, "3 tokens"] | None
    masks: UInt32[Array | np.ndarray, "picks words"]
    taps: Taps | None

    def unpack(self) -> tuple[Rows, Options]:
        fields: dict[str, Any] = {}
        for name, (dtype, offset, *_) in (_RECORD.fields or {}).items():
            words = self.records[:, offset // 4 : (offset + dtype.itemsize) // 4]
            fields[name] = lax.bitcast_convert_type(words if dtype.shape else words[:, 0], dtype.base)
        return Rows(*map(fields.pop, Rows._fields)), Options(**fields)


def buckets(config: ResolvedConfig) -> list[Bucket]:
    """Every shape that a step can take, in the order in which they are tried."""
    budget = min(config.max_num_batched_tokens, config.max_num_seqs * max_positions(config))
    # With XLA on a CPU, one row is nearly twice as fast as two in float32, and can be ten times slower in 16 bits.
    fewest = 1 if config.dtype == "float32" or config.attention == "native" else 2
    rows = max(min(config.max_num_seqs, budget), fewest)
    decode = [Bucket(size, size, 1) for size in _doublings(fewest, rows)]
    longest, sizes = config.most_drafts + 1, _doublings(_FEWEST_CHECKED, max(config.check_tokens, 2))
    checks = [Bucket(size, min(size, rows), min(size, longest), True) for size in sizes if config.most_drafts]
    mixed = [Bucket(size, min(size, rows), size) for size in _doublings(_FEWEST_TOKENS, max(budget, 2))]
    if config.deterministic:
        # Its steps skip their padding, so prefill and decode can be the very same code.
        return checks[-1:] + mixed[-1:]
    return decode + checks + mixed


def bucket_for(choices: Sequence[Bucket], spans: Sequence[Sequence[Span]], *, checks: bool = False) -> Bucket:
    """The first that holds each replica's spans."""
    counts = [sum(span.length for span in own) for own in spans]
    tokens, kind = max(counts), (choices[0].decode and sum(counts) == sum(map(len, spans)), checks)
    return next(each for each in choices if each.tokens >= tokens and (each.decode, each.checks) == kind)


def max_positions(config: ResolvedConfig) -> int:
    """The most that one request can reach."""
    return min(config.max_length, *(pool.max_tokens for pool in config.pools))


def history_length(config: ResolvedConfig) -> int:
    """The tokens of a request that penalties can count, and any drafts after them."""
    return min(max_positions(config), config.max_model_len) + config.most_drafts


def ladder(unit: int, most: int) -> list[int]:
    """Sizes for an encoder's rows, in multiples of `unit`. Its padding is all work, so large ones rise by halves."""
    counts = _doublings(-(-2 * _FEWEST_TOKENS // unit), last := -(-most // unit))
    between = (count * 3 // 2 for count in counts if count * unit >= _FINE_FROM and count * 3 // 2 < last)
    return sorted({count * unit for count in (*counts, *between)})


def batch_shapes(config: ResolvedConfig, model: ModelConfig | T5Config, bucket: Bucket) -> Batch:
    def ints(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, np.int32)

    tables = tuple(ints(bucket.rows, config.width(pool)) for pool in config.pools if pool.kind is not Kind.FEATURES)
    records = ints(bucket.rows, _RECORD.itemsize // 4)
    shifts = ints(3, bucket.tokens) if model.vision and model.vision.rotates_by_grid else None
    masks = bucket.tokens if bucket.checks else bucket.rows, -(-model.vocab_size // 32)
    taps = Taps.shapes(*bucket.probes, bucket.rows, model.width) if any(bucket.probes) else None
    return Batch._make((ints(bucket.tokens), records, tables, shifts, jax.ShapeDtypeStruct(masks, np.uint32), taps))


def pack(config: ResolvedConfig, shapes: Batch, bucket: Bucket, spans: Sequence[Span], layers: Layers) -> Batch:
    """All but the masks. The arrays are new each time, since a CPU device reads them in place while the step runs."""
    tokens, words, tables, shifts = jax.tree.map(lambda each: np.zeros(each.shape, np.int32), shapes[:4])
    kinds, records, start = [pool.kind for pool in config.pools], [], 0
    for row, span in enumerate(spans):
        state, table, own = span.state, span.state.table, slice(start, start + span.length)
        end = span.start + span.length
        tokens[own] = feature_tokens(span, config.page_size) if table.encoded else state.tokens[span.start : end]
        if shifts is not None and table.encodings:
            shifts[:, own] = position_shifts(span)
        for whole, pages in zip(tables, pages_by_pool(kinds, table), strict=False):
            whole[row, : len(pages)] = pages
        view = table.written, table.windows.first_key, table.read_only, state.request.source_length
        options = options_row(state.request, config.max_model_len)
        records.append((start, span.length, end, span.samples, state.slot, *view, *options))
        start += span.length
    padded = words.view(_RECORD)[:, 0]
    padded["start"] = np.minimum(np.arange(start, start + bucket.rows) - len(spans), bucket.tokens - 1)
    padded[: len(spans)] = records
    for whole, pool in zip(tables, config.pools, strict=False):
        if whole.min() < 0 or whole.max() >= pool.pages:
            # The device would clamp the entry, or reach into the next layer's pages, with no error.
            raise IndexError(f"a block table names a page outside the pool of {pool.pages}")
    return Batch._make((tokens, words, tables, shifts, None, shapes.taps and shapes.taps.pack(layers, spans)))


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << shift for shift in range(last.bit_length()) if first << shift < last), last]
