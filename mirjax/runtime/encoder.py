"""Runs a model's encoder over packed images or sources, and stores its outputs in their pages."""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.block_table import Encoded
from mirjax.kv_cache.pool_spec import PoolSpec
from mirjax.kv_cache.specs import CrossSpec
from mirjax.models import Generator
from mirjax.runtime.batch import ladder
from mirjax.runtime.batch_invariant import one_at_a_time
from mirjax.runtime.memory import pool_sharding
from mirjax.runtime.mesh import Grid
from mirjax.runtime.programs import Programs, ProgramSpec
from mirjax.runtime.resident import model_signature, with_weights
from mirjax_kernels import RaggedBatch
from mirjax_kernels.attention.layout import locate_tokens, write_pages

_SEGMENTS = 64


class Encoder:
    """Runs the encoder. Its programs are compiled per bucket of rows, and depend on no other input size."""

    def __init__(self, config: ResolvedConfig, model: Generator, grid: Grid, pages: Any, most_rows: int) -> None:
        self._model, self._grid, self._pages, self._pool = model, grid, pages, config.pools[-1]
        self._config, self._width = config, config.width(self._pool)
        vision = model.config.vision
        unit = 1 if vision is None else vision.fixed_rows or vision.merged
        self._alone = config.deterministic
        self._buckets = ladder(unit, most_rows if self._alone else max(most_rows, config.max_num_batched_tokens))

    def program_specs(self) -> dict[Hashable, ProgramSpec]:
        grid, spec = self._grid, pool_sharding(self._pool)

        def arguments(rows: int) -> tuple[Any, ...]:
            definition, weights = model_signature(self._model, grid, self._config)
            inputs = self._shapes(rows), jax.ShapeDtypeStruct((_SEGMENTS, 2 + self._width), np.int32)
            return definition, self._pool, weights, grid.spread(self._pages, spec), *grid.spread(inputs)

        return {
            (self, n): ProgramSpec(encode, functools.partial(arguments, n), spec, 1, static=2) for n in self._buckets
        }

    def run(self, programs: Programs, weights: Any, pages: Array, work: Sequence[Sequence[Encoded]]) -> Array:
        """Encodes each replica's `work` into `pages`, which is donated."""
        together = itertools.zip_longest(*map(self._batches, work), fillvalue=[])
        for batches in one_at_a_time(work) if self._alone else together:
            most = max(sum(item.encoding.rows for item in batch) for batch in batches)
            rows = next(size for size in self._buckets if size >= most)
            inputs = self._grid.join([self._pack(batch, rows) for batch in batches])
            pages = programs.run((self, rows), weights, pages, *inputs)
        return pages

    def _pack(self, batch: Sequence[Encoded], rows: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        inputs = tuple(np.zeros(shape.shape, shape.dtype) for shape in self._shapes(rows))
        places, start = np.zeros((_SEGMENTS, 2 + self._width), np.int32), 0
        for place, (encoding, page_ids, _) in zip(places, batch, strict=False):
            for whole, part in zip(inputs, encoding.content.inputs(), strict=True):
                whole[start : start + encoding.rows] = part
            place[: 2 + len(page_ids)] = encoding.rows, encoding.length, *page_ids
            start += encoding.rows
        if places[:, 2:].min() < 0 or places[:, 2:].max() >= self._pool.pages:
            raise IndexError(f"an encoding names a page outside the pool of {self._pool.pages}")
        return inputs, places

    def _shapes(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        assert self._model.encoder is not None
        return self._model.encoder.input_shapes(rows)

    def _batches(self, work: Sequence[Encoded]) -> Iterator[list[Encoded]]:
        batch: list[Encoded] = []
        for item in work:
            if len(batch) == _SEGMENTS or sum(member.encoding.rows for member in (*batch, item)) > self._buckets[-1]:
                yield batch
                batch = []
            batch.append(item)
        yield batch


@jax.named_scope("encoder")
def encode(
    model: Any,
    pool: PoolSpec,
    weights: tuple[Array, ...],
    pages: Array,
    inputs: tuple[Array, ...],
    places: Int[Array, "segments columns"],
) -> Array:
    """Runs the encoder and writes to the pool. A row of `places` is a segment's input rows, output length and pages."""
    rows, lengths, tables = places[:, 0], places[:, 1], places[:, 2:]
    outputs = with_weights(model, weights).encoder(inputs, jnp.cumsum(rows) - rows, rows)
    batch = RaggedBatch(jnp.cumsum(lengths) - lengths, lengths, lengths, tables)
    if isinstance(pool.specs[0], CrossSpec):
        k, v = outputs
        return lax.fori_loop(0, len(k), lambda n, pages: write_pages(k[n], v[n], pages, batch, n * pool.pages), pages)
    owners, index, owned = locate_tokens(batch, len(outputs))
    slots = tables[owners, index // pool.page_size] * pool.page_size + index % pool.page_size
    flat = pages.reshape(-1, pages.shape[-1])
    return flat.at[jnp.where(owned, slots, len(flat))].set(outputs, mode="drop").reshape(pages.shape)
