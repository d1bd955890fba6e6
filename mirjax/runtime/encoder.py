"""Runs a model's encoder over packed images or sources, and stores its outputs in their pages."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mirjax.cache.table import Encoded
from mirjax.config import ResolvedConfig
from mirjax.models import Generator
from mirjax.pools import Kind, PoolSpec
from mirjax.runtime.batch import ladder
from mirjax.runtime.programs import Programs, Recipe
from mirjax.runtime.step import model_signature, with_weights
from mirjax_kernels import RaggedBatch
from mirjax_kernels.attention.layout import locate_tokens, write_pages

_SEGMENTS = 64


class Encoder:
    """Nothing about an encoding's size is compiled in, but for the bucket that its rows are padded to."""

    def __init__(self, config: ResolvedConfig, model: Generator, pages: Any, most_rows: int) -> None:
        self._model, self._pages, self._pool = model, pages, config.pools[-1]
        self._width = config.width(self._pool)
        vision = model.config.vision
        unit = 1 if vision is None else vision.fixed_rows or vision.merged
        self._buckets = ladder(unit, max(most_rows, config.max_num_batched_tokens))

    def recipes(self) -> dict[Hashable, Recipe]:
        def arguments(rows: int) -> tuple[Any, ...]:
            definition, weights = model_signature(self._model)
            places = jax.ShapeDtypeStruct((_SEGMENTS, 2 + self._width), np.int32)
            return definition, self._pool, weights, self._pages, self._shapes(rows), places

        return {(self, rows): (encode, functools.partial(arguments, rows)) for rows in self._buckets}

    def run(self, programs: Programs, weights: list[Array], pages: Array, work: Sequence[Encoded]) -> Array:
        """`pages` is donated."""
        for batch in self._batches(work):
            rows = next(size for size in self._buckets if size >= sum(each.encoding.rows for each in batch))
            inputs = tuple(np.zeros(each.shape, each.dtype) for each in self._shapes(rows))
            places, start = np.zeros((_SEGMENTS, 2 + self._width), np.int32), 0
            for place, (encoding, own, _) in zip(places, batch, strict=False):
                for whole, part in zip(inputs, encoding.content.inputs(), strict=True):
                    whole[start : start + encoding.rows] = part
                place[: 2 + len(own)] = encoding.rows, encoding.length, *own
                start += encoding.rows
            if places[:, 2:].min() < 0 or places[:, 2:].max() >= self._pool.pages:
                raise IndexError(f"an encoding names a page outside the pool of {self._pool.pages}")
            pages = programs[self, rows](weights, pages, inputs, places)
        return pages

    def _shapes(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        assert self._model.encoder is not None
        return self._model.encoder.input_shapes(rows)

    def _batches(self, work: Sequence[Encoded]) -> Iterator[list[Encoded]]:
        batch: list[Encoded] = []
        for each in work:
            if len(batch) == _SEGMENTS or sum(one.encoding.rows for one in (*batch, each)) > self._buckets[-1]:
                yield batch
                batch = []
            batch.append(each)
        yield batch


@functools.partial(jax.jit, static_argnames=("model", "pool"), donate_argnames="pages")
def encode(
    model: Any,
    pool: PoolSpec,
    weights: list[Array],
    pages: Array,
    inputs: tuple[Array, ...],
    places: Int[Array, "segments columns"],
) -> Array:
    """Each row of `places` has a segment's rows, its outputs, and then its pages."""
    rows, lengths, tables = places[:, 0], places[:, 1], places[:, 2:]
    outputs = with_weights(model, weights).encoder(inputs, jnp.cumsum(rows) - rows, rows)
    batch = RaggedBatch(jnp.cumsum(lengths) - lengths, lengths, lengths, tables)
    if pool.kind is Kind.CROSS:
        k, v = outputs
        return lax.fori_loop(0, len(k), lambda n, pages: write_pages(k[n], v[n], pages, batch, n * pool.pages), pages)
    owners, index, owned = locate_tokens(batch, len(outputs))
    slots = tables[owners, index // pool.page_size] * pool.page_size + index % pool.page_size
    return pages.at[jnp.where(owned, slots, len(pages))].set(outputs, mode="drop")
