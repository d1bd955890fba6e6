"""A deterministic engine's forward pass, on a trainer's weights and inside the trainer's own program.

The weights are laid out as the engine's. The batch then runs as one stream of tokens, through the engine's tiles, its
kernels and a small paged KV cache, so every token meets the very code that it meets in a step.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Int

from mirjax.checkpoints.forms import Form
from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.config.parallel import REPLICA_AXES
from mirjax.engine.build import Blueprint, blueprint
from mirjax.engine.placing import divide
from mirjax.kv_cache.pool_spec import PoolSpec, kernel_batches
from mirjax.kv_cache.specs import Kind
from mirjax.models import Decoder, Layout, Settings, Weight, empty_model
from mirjax.models.hooks.routing import Routing, experts_in, routing_shape
from mirjax.models.layers.lora import lora_pairs
from mirjax.models.layers.training import Sequences
from mirjax.models.lora_sites import adaptable_modules
from mirjax.runtime import Placement
from mirjax.runtime.batch import Bucket
from mirjax.runtime.batch_invariant import Tiles, logits_apart
from mirjax.runtime.lora_layout import LoraLayout
from mirjax.runtime.memory import Kernels, PagedMemory
from mirjax.runtime.mesh import BY_REPLICA
from mirjax.runtime.resident import model_signature
from mirjax.runtime.step import Program, program_for
from mirjax.sampling import log_softmax
from mirjax.sampling.options import MAX_FLOAT
from mirjax.sampling.reductions import pick
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import RaggedBatch, pages_dtype

# The check at start runs one request of a tile's length and a little more.
_CHECKED_TOKENS = 256


def plan_engine(settings: Settings, config: EngineConfig, devices: Sequence[Any]) -> tuple[Blueprint, Placement]:
    """Resolves the engine as it would be on the trainer's devices, each group of which takes some of the rows."""
    shape = empty_model(settings)
    if not shape.abilities.generate:
        raise InvalidArgumentError("a bidirectional model has no deterministic trainer; leave out deterministic")
    split = divide(config, [shape])
    if len(devices) % (group := split.devices * split.peers):
        raise InvalidArgumentError(
            f"the engine shards the model over {group} devices, so the trainer needs a multiple of that to repeat its "
            f"sums, but has {len(devices)}; give load_model a sharding over such a mesh"
        )
    placement = Placement(tuple(devices), dataclasses.replace(split, replicas=len(devices) // split.devices))
    # None of these changes a bit.
    small = {"max_num_seqs": 1, "num_pages": -(-_CHECKED_TOKENS // (config.page_size or 16)), "host_pages": 0}
    unused = dict.fromkeys(
        ("speculation", "logits_processor", "hooks", "gpu_memory_utilization", "window_pages", "state_slots")
    )
    config = config.replace(**small, **unused)
    return blueprint(settings, config, placement, free=placement.jax_bytes()), placement


@dataclasses.dataclass(frozen=True, eq=False)
class ExactForward:
    """The `exact` of a `Decoder`. `engine` is the engine's model, which holds only shapes."""

    config: ResolvedConfig
    placement: Placement
    engine: Any
    program: Program

    @staticmethod
    def of(model: Decoder, plan: Blueprint, placement: Placement) -> "ExactForward":
        config, pairs = plan.config, lora_pairs(model)
        if pairs:
            experts = True if any(pair.of_experts for pair in pairs) else config.lora_experts
            rank = max(config.max_lora_rank, *(max(pair.ranks) for pair in pairs))
            config = dataclasses.replace(config, max_lora_rank=rank, lora_experts=experts)
        bucket = Bucket(1, 1, 1, lora=bool(pairs or config.max_loras))
        engine: Any = plan.model
        return ExactForward(config, placement, engine, program_for(config, engine, placement, bucket))

    def __call__(self, model: Decoder, rows: Sequences, head: str, *by_token: Array) -> tuple[Array, Array | None]:
        """Each token's `states`, `logits` or `logprobs`, and its experts. Neither has a gradient."""
        if (length := rows.tokens.shape[1]) > self.config.max_model_len and self.program.last_position is not None:
            raise InvalidArgumentError(
                f"the rows have {length} tokens, but a trainer's context cannot slide past "
                f"{self.config.max_model_len}; shorten them"
            )
        graph, state = nnx.split(model)
        return _run(self, graph, head, *lax.stop_gradient((state, rows, by_token)))

    def weights(self, model: Decoder) -> tuple[Array, ...]:
        """The trainer's weights as the engine's, and then the adapters' slots, of which the first has the trainer's."""
        pairs = zip(_weights_in_order(model), _weights_in_order(self.engine), strict=True)
        arrays = tuple(
            _as_engine(ours.get_value().astype(like.dtype), ours.layout, like.layout) for ours, like in pairs
        )
        if (layout := self.program.lora) is None:
            return arrays
        return arrays + tuple(jax.tree.leaves(_lora_slots(layout, model)))


class _Rows(NamedTuple):
    """`TableRows` for requests that have given no page back, and that share none."""

    computed: Any
    first_key: Any
    read_only: Any
    source: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StreamMemory:
    """The KV cache of sequences that run one after another. Each pool is a ring, in which old pages are reused.

    Attributes:
        offsets: Each token's position in its sequence.
        numbers, firsts: The number of each token's sequence, and the first of that sequence's pages.
    """

    pages: tuple[Any, ...]
    hooks: tuple[Routing, ...]
    offsets: Int[Array, " tokens"]
    numbers: Int[Array, " tokens"]
    firsts: Int[Array, " tokens"]
    pools: tuple[PoolSpec, ...] = dataclasses.field(metadata={"static": True})
    kernels: Kernels = dataclasses.field(metadata={"static": True})
    width: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(exact: ExactForward, rows: Sequences, hooks: tuple[Routing, ...]) -> "_StreamMemory":
        config, tile, offsets, live = exact.config, exact.program.tile or 0, rows.offsets.ravel(), rows.live.ravel()
        size, width = config.page_size, -(-rows.tokens.shape[1] // config.page_size)
        numbers = jnp.cumsum(live & (offsets == 0))
        # A tile reaches back over one sequence, and each of its tokens may start another on a page of its own.
        ring = width + tile // size + tile + 2
        pools = tuple(
            dataclasses.replace(pool, pages=tile + 1 if pool.kind is Kind.RECURRENT else ring)
            for pool in exact.program.pools
            if pool.has_table
        )
        dtype = pages_dtype(jnp.dtype(config.dtype), config.attention, exact.placement.platform)
        pages = jax.tree.map(
            lambda like: jnp.zeros(like.shape, like.dtype), tuple(pool.shapes(dtype) for pool in pools)
        )
        firsts = (jnp.cumsum(live) - 1 - offsets) // size + numbers
        return _StreamMemory(pages, hooks, offsets, numbers, firsts, pools, exact.program.kernels, width)

    def token_by_token(self, tokens: Int[Array, " tile"], live: Bool[Array, " tile"]) -> PagedMemory:
        """As in `PagedMemory`."""
        pages, states = self.firsts[tokens, None] + jnp.arange(self.width), self.numbers[tokens, None]
        tables = [(states if pool.kind is Kind.RECURRENT else pages) % pool.pages for pool in self.pools]
        spans = RaggedBatch(jnp.arange(len(tokens)), live.astype(jnp.int32), self.offsets[tokens] + 1, tables[0])
        batches = kernel_batches(self.pools, spans, _Rows(*[jnp.zeros(len(tokens), jnp.int32)] * 4), tables)
        hooks = jax.tree.map(lambda experts: experts[tokens], self.hooks)
        apart = lax.optimization_barrier(batches)
        return PagedMemory(self.pages, apart, self.pools, self.kernels, hooks=hooks, tiled=True)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run(exact: ExactForward, graph: Any, head: str, state: Any, rows: Sequences, by_token: tuple[Array, ...]) -> Any:
    weights, grid, batch = exact.weights(nnx.merge(graph, state)), exact.placement, len(rows.tokens)
    run = functools.partial(_on_one_replica, exact, head)
    if grid.split.size == 1:
        return run(weights, rows, by_token)

    def padded(array: Array, fill: int = 0) -> Array:
        return jnp.pad(array, [(0, -batch % grid.split.replicas)] + [(0, 0)] * (array.ndim - 1), constant_values=fill)

    inputs = jax.tree.map(padded, rows)._replace(segment_ids=padded(rows.ids, -1)), jax.tree.map(padded, by_token)
    shapes = model_signature(exact.engine, grid)[1] + (exact.program.lora.shapes(grid) if exact.program.lora else ())
    specs = tuple(like.sharding.spec for like in jax.tree.leaves(shapes)), BY_REPLICA, BY_REPLICA

    def gathered(*arguments: Any) -> Any:
        """Every device gets all rows, since the trainer's mesh may have no name for the engine's replicas."""
        return lax.all_gather(run(*arguments), REPLICA_AXES, tiled=True)

    with jax.sharding.use_abstract_mesh(grid.mesh.abstract_mesh):
        on_mesh = jax.shard_map(gathered, mesh=grid.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
        # Without the constraint, the compiler would spread the engine's sharding of the rows to the trainer's pass.
        outputs = on_mesh(weights, *lax.with_sharding_constraint(inputs, grid.sharding))
    return jax.tree.map(lambda array: array[:batch], outputs)


def _on_one_replica(
    exact: ExactForward, head: str, weights: tuple[Array, ...], rows: Sequences, by_token: tuple[Array, ...]
) -> tuple[Array, Array | None]:
    program, model, count = exact.program, exact.engine.config, rows.tokens.size
    assert program.tiles is not None
    hooks: tuple[Routing, ...] = ()
    if rows.experts is not None:
        hooks = (Routing.replaying(model, rows.experts),)
    elif routing_shape(model):
        hooks = (Routing.collecting(model, count),)
    positions, live = rows.rotary.ravel(), rows.live.ravel()
    kept = None if program.last_position is None else positions
    if model.vision and model.vision.rotates_by_grid:
        positions = jnp.broadcast_to(positions, (3, count))
    memory: Any = _StreamMemory.of(exact, rows, hooks)
    adapters = jnp.zeros(count, jnp.int32)
    values, memory = program.hidden(weights, rows.tokens.ravel(), positions, memory, kept, live=live, adapters=adapters)
    if head != "states":
        columns = [column.ravel() for column in by_token]
        values = _head(program.tiles, program.model_with(weights), values, live, *columns)
    outputs = values, experts_in(memory.hooks)
    return jax.tree.map(lambda array: array.reshape(*rows.tokens.shape, *array.shape[1:]), outputs)


def _head(tiles: Tiles, model: Decoder, hidden: Array, live: Array, *targets_and_temperatures: Array) -> Array:
    """The logits, or given targets their log-probabilities, as the engine's sampler and scorer compute them."""

    def of_tile(_: None, rows: Array, live: Array) -> tuple[None, Array]:
        logits = logits_apart(model, hidden[rows])
        if not targets_and_temperatures:
            return None, logits
        targets, temperatures = (column[rows] for column in targets_and_temperatures)
        return None, pick(log_softmax(logits, temperatures.clip(1 / MAX_FLOAT, MAX_FLOAT)), targets)

    shape = (len(live),) if targets_and_temperatures else (len(live), model.config.vocab_size)
    return tiles.run(of_tile, live, None, jnp.zeros(shape, jnp.float32))[1]


def _weights_in_order(model: Decoder) -> list[Weight]:
    leaves = jax.tree.leaves(nnx.state(model), is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [leaf for leaf in leaves if isinstance(leaf, Weight)]


def _as_engine(value: Array, ours: Layout, theirs: Layout) -> Array:
    """An unsharded weight in another layout, by way of the checkpoint's tensors."""
    if ours == theirs:
        return value

    def shard(layer: Array, number: int) -> Array:
        return Form.of(theirs).share(Form.of(ours).whole(layer[None]), number)

    stacked = any(isinstance(axis, range) for axis in ours.stack)
    shards = (functools.partial(shard, number=number) for number in range(theirs.num_shards))
    return jnp.concatenate([jax.vmap(convert)(value) if stacked else convert(value) for convert in shards])


def _lora_slots(layout: LoraLayout, model: Decoder) -> list[Any]:
    modules = (module for module in adaptable_modules(model) if module.module.lora is not None)
    factors = {part: module.lora.factors(part) for module, sites in modules for site in sites for part, _ in site.parts}
    return [
        layout.pack(site, [factors.get(part) for part, _ in site.parts], jnp, layout.slots) for site in layout.sites
    ]
