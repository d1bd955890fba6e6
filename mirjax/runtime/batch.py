"""The layout of a step's input, and the few shapes (buckets) that it is padded to."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from mirjax.config import ResolvedConfig
from mirjax.models import ModelConfig, T5Config
from mirjax.runtime.hooks import HookInputs, HookLayout
from mirjax.sampling import OPTIONS, Options
from mirjax.scheduler import Spans

_FEWEST_TOKENS = 32
_FEWEST_CHECKED = 4
_FINE_FROM = 256
_ACCELERATOR_ROWS = 8


class Rows(NamedTuple):
    """Each span's place among the packed tokens, its context's length after it, its samples and its slot.

    The token of one that `follows` is still on the device, where the step before sampled it.
    `computed`, `first_key` and `read_only` are those of its block table. `source` counts its cross K and V.
    `lora` is one more than its adapter's slot, or 0.
    """

    start: Int[Array, " rows"]
    length: Int[Array, " rows"]
    context: Int[Array, " rows"]
    samples: Int[Array, " rows"]
    slot: Int[Array, " rows"]
    follows: Int[Array, " rows"]
    computed: Int[Array, " rows"]
    first_key: Int[Array, " rows"]
    read_only: Int[Array, " rows"]
    source: Int[Array, " rows"]
    lora: Int[Array, " rows"]


RECORD = np.dtype([*((name, np.int32) for name in Rows._fields), *OPTIONS.descr])


class Bucket(NamedTuple):
    """The shapes of one compiled step. No span is longer than `longest`. With `checks`, spans end in drafts.

    `hooks` has the sizes of what it reads and changes at the model's sites. `rules` adds the sampler's
    bans by position and sequence, which take long to compile and which few requests use. `lora` adds the
    adapters. With `resample`, the program is only the sampler, which runs again on that bucket's logits under a
    grammar's masks.
    """

    tokens: int
    rows: int
    longest: int
    checks: bool = False
    hooks: HookLayout | None = None
    rules: bool = False
    resample: bool = False
    lora: bool = False

    @property
    def decode(self) -> bool:
        return self.longest == 1


class Sections(NamedTuple):
    """The shapes of what lies in a batch's words, or those arrays. `records` has each row's `Rows` and `Options`.

    Features have no table, as their tokens name them. `shifts` is empty unless the model rotates an image by its grid.
    """

    tokens: Any
    records: Any
    shifts: Any
    tables: tuple[Any, ...]

    def of(self, words: Any) -> "Sections":
        shapes = (*self[:3], *self.tables)
        ends = itertools.accumulate(map(math.prod, shapes))
        parts = [words[end - math.prod(shape) : end].reshape(shape) for shape, end in zip(shapes, ends, strict=True)]
        return Sections(parts[0], parts[1], parts[2], tuple(parts[3:]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Batch:
    """Every array costs a transfer of its own, so all that an ordinary step is told lies in `words`.

    `masks` has a row of bits for each token that is sampled from. It stays on the device unless a grammar is in use.
    `hook_weights` are the arrays of each hook function that runs, which are the same on every device.
    """

    words: Int[Array | np.ndarray, " words"]
    masks: UInt32[Array | np.ndarray, "picks words"]
    hooks: HookInputs | None
    sections: Sections = dataclasses.field(metadata={"static": True})
    hook_weights: tuple[tuple[Array, ...], ...] = ()

    def unpack(self) -> tuple[Sections, Rows, Options]:
        parts, fields = self.sections.of(self.words), dict[str, Any]()
        for name, (dtype, offset, *_) in (RECORD.fields or {}).items():
            words = parts.records[:, offset // 4 : (offset + dtype.itemsize) // 4]
            fields[name] = lax.bitcast_convert_type(words if dtype.shape else words[:, 0], dtype.base)
        return parts, Rows(*map(fields.pop, Rows._fields)), Options(**fields)


def buckets(config: ResolvedConfig) -> list[Bucket]:
    """Every shape that a step can take, in the order in which they are tried."""
    budget = min(config.max_num_batched_tokens, config.max_num_seqs * max_positions(config))
    # With XLA on a CPU, one row is nearly twice as fast as two in float32, and can be ten times slower in 16 bits.
    # On a GPU, XLA turns a small matmul of one row into a product as large as the weight, and writes that out.
    alone = config.platform == "cpu" and (config.dtype == "float32" or config.attention == "native")
    fewest = 1 if alone else 2
    rows = max(min(config.max_num_seqs, budget), fewest)
    decode = [Bucket(size, size, 1) for size in _decode_rows(config.platform, fewest, rows)]
    longest, sizes = config.most_drafts + 1, _doublings(_FEWEST_CHECKED, max(config.check_tokens, 2))
    checks = [Bucket(size, min(size, rows), min(size, longest), True) for size in sizes if config.most_drafts]
    mixed = [Bucket(size, min(size, rows), size) for size in _doublings(_FEWEST_TOKENS, max(budget, 2))]
    if config.deterministic:
        # Its steps skip their padding, so prefill and decode can be the very same code.
        # For the same reason it has no other steps for rules, or for the adapters that it was built for.
        return [bucket._replace(rules=True, lora=config.max_loras is not None) for bucket in checks[-1:] + mixed[-1:]]
    return decode + checks + mixed


def bucket_for(choices: Sequence[Bucket], spans: Sequence[Spans], *, checks: bool = False) -> Bucket:
    """The first that holds each replica's spans."""
    counts = [int(replica.lengths.sum()) for replica in spans]
    tokens, kind = max(counts), (choices[0].decode and sum(counts) == sum(map(len, spans)), checks)
    return next(bucket for bucket in choices if bucket.tokens >= tokens and (bucket.decode, bucket.checks) == kind)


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
    tables = tuple((bucket.rows, config.width(pool)) for pool in config.pools if pool.has_table)
    shifts = 3 if model.vision and model.vision.rotates_by_grid else 0, bucket.tokens
    sections = Sections((bucket.tokens,), (bucket.rows, RECORD.itemsize // 4), shifts, tables)
    words: Any = jax.ShapeDtypeStruct((sum(map(math.prod, (*sections[:3], *tables))),), np.int32)
    picks = bucket.tokens if bucket.checks else bucket.rows
    masks: Any = jax.ShapeDtypeStruct((picks, -(-model.vocab_size // 32)), np.uint32)
    hooks = bucket.hooks and bucket.hooks.padding(bucket.rows, model.width)
    return Batch(words, masks, jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape, like.dtype), hooks), sections)


def _decode_rows(platform: str, fewest: int, most: int) -> list[int]:
    """An accelerator's decode takes long to compile and is bound by memory, so spare rows cost it little."""
    if platform == "cpu":
        return _doublings(fewest, most)
    sizes = (fewest, *_doublings(_ACCELERATOR_ROWS, most)[::2])
    return [*(size for size in sizes if size < most), most]


def _doublings(first: int, last: int) -> list[int]:
    return [*(first << shift for shift in range(last.bit_length()) if first << shift < last), last]
