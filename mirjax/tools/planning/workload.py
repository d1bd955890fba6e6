"""The roofline of one step on one device: its minimum bytes and FLOPs, and the traffic of its Pallas kernels."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from mirjax.config import ResolvedConfig
from mirjax.kv_cache.pool_spec import PoolSpec, kernel_batches
from mirjax.kv_cache.specs import AttentionSpec, CrossSpec, LatentSpec, RecurrentSpec, stored_in
from mirjax.models import Generator, weights_of
from mirjax.models.axes import length
from mirjax.models.layers.embedding import Embedding
from mirjax.models.layers.experts import Mixture
from mirjax.models.matmul_backend import weights_on
from mirjax.models.weight import MatmulBackend, bytes_of
from mirjax.runtime.batch import Bucket, Rows
from mirjax_kernels import ExpertWeights, RaggedBatch, traffic
from mirjax_kernels.attention.layout import Sight
from mirjax_kernels.attention.selection import ATTENTION
from mirjax_kernels.grouped.selection import GROUPED_MATMUL
from mirjax_kernels.latent.selection import LATENT_ATTENTION
from mirjax_kernels.quantized.selection import QUANTIZED_MATMUL
from mirjax_kernels.recurrent.selection import GATED_DELTA
from mirjax_kernels.selection import PALLAS_FOR_PLATFORM

_PALLAS = PALLAS_FOR_PLATFORM.values()
# The delta rule reads its state for a key and for a query, and adds to it, with two operations each.
_DELTA_FLOPS = 6


class Need(NamedTuple):
    """The minimum bytes of weights, KV cache and recurrent state to move, and the FLOPs of the matmuls."""

    bytes: float
    flops: float


@dataclasses.dataclass(frozen=True)
class Workload:
    """One step: `requests` requests, each with `queries` new tokens at the end of `context`, padded to a `bucket`.

    Each token picks its experts uniformly at random.
    """

    config: ResolvedConfig
    model: Generator
    bucket: Bucket
    requests: int
    queries: int
    context: int

    def __str__(self) -> str:
        return f"decode {self.requests}" if self.queries == 1 else f"prefill {self.queries}"

    @property
    def tokens(self) -> int:
        return self.requests * self.queries

    @property
    def fits_the_pools(self) -> bool:
        pools = self.config.pools_of(AttentionSpec, LatentSpec, RecurrentSpec)
        return all(self.requests * pool.held(self.context, self.queries) <= pool.pages for pool in pools)

    def need(self) -> Need:
        parts = [self._dense_need(), *map(self._experts_need, self._mixtures())]
        parts += [self._cache_need(spec) for spec in stored_in(self.model.cache_specs, self.config.kv_cache_dtype)]
        return Need(*map(sum, zip(*parts, strict=True)))

    def pallas_traffic(self, device: Any, cache_bytes: int) -> traffic.Traffic:
        """The memory traffic of all the step's Pallas calls, through an L2 cache of `cache_bytes`."""
        totals = np.zeros(len(traffic.Traffic._fields))
        for calls, copies in self._pallas_calls(device):
            totals += calls * np.array(traffic.count(copies, cache_bytes))
        return traffic.Traffic(*map(int, totals))

    def attention_branches(self, device: Any) -> dict[str, int]:
        """The branches that `xla` attention takes on a GPU, by scope. Where layers differ, the longest one counts."""
        branches: dict[str, int] = {}
        if self.config.attention == "xla" and device.platform == "gpu":
            options, xla = {"max_query_len": self.bucket.longest}, ATTENTION.backend("xla")
            found = [xla.branches(*arguments, **options, device=device) for _, arguments in self._attention_calls()]
            found += [LATENT_ATTENTION.backend("xla").branches(*each, **options) for _, each in self._latent_calls()]
            for taken in found:
                branches |= {scope: max(index, branches.get(scope, 0)) for scope, index in taken.items()}
        return branches

    def _dense_need(self) -> Need:
        """The cost of the dense weights.

        Every token uses the layers, and each request's last token uses the LM head.
        """
        model = self.model
        head = model.embedding if model.head is None else model.head.kernel
        tables = [model.embedding, *(each.table for _, each in nnx.iter_modules(model) if isinstance(each, Embedding))]
        left_out = [*tables, head, *(weights_of(model.encoder) if model.encoder else ())]
        left_out += [weight for mixture in self._mixtures() for weight in weights_of(mixture.projections)]
        layers = [weight for weight in weights_of(model) if not any(weight is other for other in left_out)]
        products = self.tokens * sum(map(_values, layers)) + self.requests * _values(head)
        looked_up = self.tokens * sum(bytes_of([table]) / length(table.layout.parts[0][1][0]) for table in tables)
        return Need(bytes_of([*layers, head]) + looked_up, 2 * products)

    def _experts_need(self, mixture: Mixture) -> Need:
        sizes = self._group_sizes(mixture)
        values = sum(shape.inputs * shape.outputs for shape in mixture.grouped_shapes())
        return Need(bytes_of(mixture.projections) * (sizes > 0).mean(), 2 * _layers(mixture) * sizes.sum() * values)

    def _cache_need(self, spec: Any) -> Need:
        if isinstance(spec, RecurrentSpec):
            values = spec.layers * spec.value_heads * spec.value_dim * spec.key_dim
            return Need(2 * self.requests * spec.state_bytes, _DELTA_FLOPS * self.tokens * values)
        if not isinstance(spec, AttentionSpec | LatentSpec | CrossSpec):
            return Need(0, 0)
        window, readers = getattr(spec, "window", None) or self.context, self._readers(spec)
        seen = np.minimum(np.arange(self.context - self.queries, self.context) + 1, window)
        read, written = readers * min(self.context, window + self.queries - 1), spec.layers * self.queries
        page_size, float_bytes = self.config.page_size, jnp.dtype(self.config.dtype).itemsize
        layer_bytes = spec.page_bytes(page_size, float_bytes) / (spec.layers * page_size)
        key_and_value = spec.width + spec.rank if isinstance(spec, LatentSpec) else 2 * spec.head_dim
        flops = 2 * readers * spec.heads * key_and_value * int(seen.sum())
        return Need(self.requests * (read + written) * layer_bytes, self.requests * flops)

    def _readers(self, spec: Any) -> int:
        """The layers that attend to a spec's pages: its own, and any that share their K and V."""
        if not self.model.abilities.shared_kv:
            return spec.layers
        return sum(layer.window == spec.window for layer in self.model.config.layers)  # type: ignore[union-attr]

    def _pallas_calls(self, device: Any) -> Iterator[tuple[int, Iterator[traffic.Copy]]]:
        """Each kind of call: how many the step makes, and the copies of one."""
        config, options = self.config, {"max_query_len": self.bucket.longest, "device": device}
        if config.attention in _PALLAS:
            for layers, arguments in self._attention_calls():
                yield layers, ATTENTION.backend(config.attention).copies(*arguments, **options)
            for spec, arguments in self._latent_calls():
                copies = LATENT_ATTENTION.backend(config.attention).copies
                yield spec.layers, copies(*arguments, rank=spec.rank, **options)
        if config.recurrent_backend in _PALLAS:
            for pool, batch in self._batches(RecurrentSpec):
                x = jax.ShapeDtypeStruct((self.bucket.tokens, pool.specs[0].channels), jnp.float32)
                state = pool.shapes(jnp.float32)
                yield pool.layers, GATED_DELTA.backend(config.recurrent_backend).copies(x, state, batch, **options)
        if config.moe_backend in _PALLAS:
            yield from self._expert_calls(device)
        if config.matmul_backend in _PALLAS:
            yield from self._matmul_calls(device)

    def _matmul_calls(self, device: Any) -> Iterator[tuple[int, Iterator[traffic.Copy]]]:
        """The layers multiply every token, and the LM head each request's last."""
        model, backend = self.model, MatmulBackend(self.config.matmul_backend)
        head = None if model.head is None else model.head.kernel
        encoder = weights_of(model.encoder) if model.encoder else []
        calls: collections.Counter[Any] = collections.Counter()
        for weight, shape in weights_on(backend, model):
            if not any(weight is other for other in encoder):
                rows = self.bucket.rows if weight is head else self.bucket.tokens
                calls[rows, shape] += int(np.prod(weight.layout.stack_shape))
        for (rows, shape), times in calls.items():
            yield times, QUANTIZED_MATMUL.backend(backend.implementation).copies(rows, shape, device=device)

    def _expert_calls(self, device: Any) -> Iterator[tuple[int, Iterator[traffic.Copy]]]:
        alike: dict[Any, list[Mixture]] = {}
        for mixture in self._mixtures():
            alike.setdefault((mixture.experts, mixture.grouped_shapes()), []).append(mixture)
        for (experts, shapes), mixtures in alike.items():
            rows, sizes = self.bucket.tokens * self.model.split.peers * experts.chosen, self._group_sizes(mixtures[0])
            for shape, projection in zip(shapes, mixtures[0].projections, strict=True):
                x = jax.ShapeDtypeStruct((rows, shape.inputs), shape.dtype)
                weights = _one_layer(projection.arrays._replace(bias=None), shape.groups)
                copies = GROUPED_MATMUL.backend(self.config.moe_backend).copies
                calls = sum(map(_layers, mixtures))
                yield calls, copies(x, weights, sizes, typical_size=rows / experts.count, device=device)

    def _attention_calls(self) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """For each kind of attention layer: how many there are, and the arguments `q, pages, batch, sight`."""
        dtype = jnp.dtype(self.config.dtype)
        for pool, batch in self._batches(AttentionSpec):
            for spec in pool.specs:
                q = jax.ShapeDtypeStruct((self.bucket.tokens, spec.heads, spec.head_dim), dtype)
                sight = Sight(window=min(filter(None, (pool.window, spec.window)), default=None))
                yield self._readers(spec), (q, pool.shapes(dtype), batch, sight)

    def _latent_calls(self) -> Iterator[tuple[LatentSpec, tuple[Any, ...]]]:
        """The same for latent attention, whose arguments are `q, pages, batch`."""
        dtype = jnp.dtype(self.config.dtype)
        for pool, batch in self._batches(LatentSpec):
            (spec,) = pool.specs
            q = jax.ShapeDtypeStruct((self.bucket.tokens, spec.heads, spec.width), dtype)
            yield spec, (q, pool.shapes(dtype), batch)

    def _batches(self, spec_type: type) -> Iterator[tuple[PoolSpec, RaggedBatch]]:
        """The kernel batches that the step would build for pools of this type. No two requests share a page."""
        pools, index = self.config.pools, np.arange(self.bucket.rows, dtype=np.int32)
        live = (index < self.requests).astype(np.int32)
        starts: Any = np.minimum(np.minimum(index, self.requests) * self.queries, self.bucket.tokens - 1)
        lens: Any = live * self.queries
        contexts: Any = live * self.context
        rows = Rows._make([0 * live] * len(Rows._fields))._replace(computed=contexts - lens, source=contexts)
        widths = (self.config.width(pool) for pool in pools if pool.has_table)
        tables: Any = tuple(np.arange(len(index) * width, dtype=np.int32).reshape(-1, width) for width in widths)
        spans = RaggedBatch(starts, lens, contexts, tables[0])
        for pool, batch in zip(pools, kernel_batches(pools, spans, rows, tables), strict=False):
            if isinstance(pool.specs[0], spec_type):
                yield pool, jax.tree.map(np.asarray, batch)

    def _mixtures(self) -> list[Mixture]:
        return [module for _, module in nnx.iter_modules(self.model) if isinstance(module, Mixture)]

    def _group_sizes(self, mixture: Mixture) -> np.ndarray:
        """The tokens for each of this device's experts."""
        experts, split = mixture.experts, mixture.split
        draws = np.random.default_rng(0).random((self.tokens * split.peers, experts.count))
        choices = draws.argsort(1)[:, : experts.chosen]
        return np.bincount(choices.ravel(), minlength=experts.count)[: experts.count // split.experts]


def _values(weight: Any) -> int:
    return int(np.prod(weight.layout.shape)) // weight.layout.num_shards


def _layers(mixture: Mixture) -> int:
    """The number of layers in a mixture, which is more than one if they are stacked for a scan."""
    return int(np.prod(mixture.router.kernel.layout.stack_shape))


def _one_layer(weights: ExpertWeights, groups: int) -> ExpertWeights:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct((groups, *array.shape[-2:]), array.dtype), weights)
