"""The decoder-only transformer: embed the tokens, run the blocks, and project to logits.

`Decoder` and `Block` are made of Llama's layers. Another family subclasses them, and names the layers that it has.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import AttentionSpec, CacheSpec, FeatureSpec
from mirjax.models.axes import UNSPLIT, Axis, local_heads
from mirjax.models.config import Layer, ModelConfig
from mirjax.models.layers.bidirectional import PackedMemory
from mirjax.models.layers.core import (
    Attention,
    GatedMLP,
    Hidden,
    LayerIndex,
    Linear,
    Memory,
    MoeBackend,
    Place,
    RMSNorm,
    Segments,
    gather_logits,
    look_up,
    observe,
    project,
)
from mirjax.models.layers.delta_net import local_state_spec
from mirjax.models.layers.rope import rotation
from mirjax.models.layers.scan import over_layers
from mirjax.models.layers.training import Sequences, logits_of, logprobs_of, routing_of, states_of
from mirjax.models.model import Abilities, Model
from mirjax.models.weight import TILE_COLUMNS, Scope

# A multimodal checkpoint nests the text model under a prefix that depends on the version of transformers that wrote it.
# A checkpoint with no LM head has no prefix at all.
_PREFIX = re.compile(
    r"^(model\.)?(language|text)_model\.(model\.)?|^(?=(layers|embed_tokens|norm|visual|vision_model|connector)\.)"
)


class Block(nnx.Module):
    """A pre-norm transformer block. A subclass whose `__init__` sets these four layers inherits `__call__`."""

    attention_norm: Any
    attention: Any
    mlp_norm: Any
    mlp: Any

    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        self.attention_norm = RMSNorm(scope / "input_layernorm", config.width, config)
        self.attention = Attention(scope / "self_attn", config, layer.window)
        self.mlp_norm = RMSNorm(scope / "post_attention_layernorm", config.width, config)
        self.mlp = GatedMLP(scope / "mlp", config, config.mlp_width)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        # Profiles and the cost report group operations by these names.
        with jax.named_scope(getattr(self.attention, "profile_name", "attention")):
            attended, memory = self.attention(self.attention_norm(x), place, memory)
            x = x + attended
        with jax.named_scope(getattr(self.mlp, "profile_name", "mlp")):
            return x + self.mlp(self.mlp_norm(x), place), memory


class Decoder(Model):
    """A decoder-only language model. The engine calls `hidden` and `logits`, and a trainer calls the model itself.

    A family sets `block`, and may override `setup`, `embed_tokens`, `logits`, `cache_spec` and `abilities_for`.
    """

    block: ClassVar[type[Block]] = Block
    config: ModelConfig
    norm: Any
    # The image encoder, which a multimodal family builds in `setup`.
    encoder: Any = None
    # Set by `load_model`: the checkpoint that it read, and with `deterministic` the engine's own forward pass.
    origin: Any = None
    exact: Any = None

    def __init__(self, config: ModelConfig, dtype: np.dtype, *, scan_layers: bool, split: Split = UNSPLIT) -> None:
        super().__init__(config, dtype, scan_layers=scan_layers, split=split)
        scope, vocab = Scope(dtype, split), Axis("vocab", config.vocab_size)
        # A tied table is also a matmul's operand, where padding would cost time.
        padding = () if config.tied_head else (-config.width % TILE_COLUMNS,)
        self.embedding = scope.weight(
            {"model.embed_tokens.weight": (vocab, config.width)},
            padding=padding,
            summed=(-1, config.width),
            projected=True,
        )
        runs = repeating_runs(config.layers) if scan_layers else [(0, len(config.layers), 1)]
        specs = [self.cache_spec(layer) for layer in config.layers]
        self.stacks = nnx.List([Stack(scope / "model.layers", config, self.block, specs, *run) for run in runs])
        self.head = None if config.tied_head else Linear(scope, config.width, {"lm_head": vocab})
        self.setup(scope)

    def setup(self, scope: Scope) -> None:
        """Builds the final `norm`, and any other layers outside the blocks."""
        self.norm = RMSNorm(scope / "model.norm", self.config.width, self.config)

    def hidden(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, "*axes tokens"],
        memory: Memory,
        kept_positions: Int[Array, " tokens"] | None = None,
        *,
        live: Bool[Array, " tokens"] | None = None,
        features: Hidden | None = None,
        training: bool = False,
    ) -> tuple[Hidden, Memory]:
        """The forward pass over packed tokens. Returns the last block's output and the updated memory.

        Args:
            positions: With multimodal RoPE, they may have three axes: time, row and column.
            kept_positions: In a sliding context, each query's position when it attends to the first keys. Positions
                then have no bound, so RoPE's angles are computed exactly.
            live: False for padding, which is routed to no expert.
            features: The image encoder's outputs. A negative token takes its row of these in place of an embedding.
            training: Rematerialise each block in the backward pass.
        """
        moe_backend, sliding = getattr(memory, "moe_backend", MoeBackend()), kept_positions is not None

        def place_of(layer: Layer) -> Place:
            rotated = kept = None
            if layer.rope is not None:
                rotated = rotation(layer.rope, positions, exact=sliding)
                if kept_positions is not None and layer.window is None:
                    kept = rotation(layer.rope, kept_positions, exact=True)
            return Place(rotated, kept, live, training=training, moe_backend=moe_backend)

        x = self.embed_tokens(tokens, positions, features)
        if live is not None and self.embedding.layout.native:
            # Zero rows stay zero through most layers, and the C++ matmul skips those at the end of the batch.
            x = jnp.where(live[:, None], x, 0)
        places = {layer: place_of(layer) for layer in dict.fromkeys(self.config.layers)}
        x, memory = observe(memory, 0, x)
        for stack in self.stacks:
            x, memory = stack(x, places, memory)
        return x, memory

    def embed_tokens(
        self, tokens: Int[Array, " tokens"], positions: Int[Array, "*axes tokens"], features: Hidden | None
    ) -> Hidden:
        """The first block's input. A family with learned position embeddings adds them here."""
        # Without the barrier, a CPU converts a whole bfloat16 table to float32 ahead of the decode loop.
        table, tokens = lax.optimization_barrier((self.embedding[...], tokens))
        x = look_up(table, tokens, self.split)[:, : self.config.width] * self.config.embedding_scale
        if features is not None:
            x = jnp.where(tokens[:, None] < 0, features.astype(x.dtype), x)
        return x

    @jax.named_scope("logits")
    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        """Applies the final norm and the LM head to rows of the last block's output."""
        x = self.norm(hidden)
        local = project(x, self.embedding[...], self.embedding.layout) if self.head is None else self.head(x)
        return gather_logits(local, self.config.vocab_size, self.split)

    def __call__(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        routed_experts: ArrayLike | None = None,
    ) -> Float[Array, "*batch length vocab"]:
        """The float32 logits for `[batch, length]` or `[length]` tokens. It uses no KV cache, and has a gradient.

        Args:
            positions: By default they count from 0 in each segment.
            segment_ids: Packs several sequences into one row. Tokens attend only within their segment, which is a
                run of equal ids. Give padding a negative id, and it is routed to no expert.
            routed_experts: Sends each token to these experts, as `Completion.routed_experts` lists them, in place of
                the router's choice. The router still weights them. -1 leaves a token to the router.
        """
        return logits_of(self, Sequences.checked(self, tokens, positions, segment_ids, routed_experts))

    def logprobs(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        *,
        routed_experts: ArrayLike | None = None,
    ) -> Float[Array, "*batch length"]:
        """Each token's log-probability given those before it, at a temperature. A sequence's first has 0.

        The logits are computed a few columns at a time, and again in the backward pass, so neither holds them all.
        """
        return logprobs_of(self, Sequences.checked(self, tokens, positions, segment_ids, routed_experts), temperature)

    def states(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        routed_experts: ArrayLike | None = None,
    ) -> Float[Array, "*batch length width"]:
        """Like calling the model, but stops before the final norm. Give `logits` only the rows that a loss needs."""
        return states_of(self, Sequences.checked(self, tokens, positions, segment_ids, routed_experts))

    def routed_experts(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        routed_experts: ArrayLike | None = None,
    ) -> Int[Array, "*batch length layers chosen"]:
        """The experts that each token is sent to by a call with these arguments, in each layer that has experts."""
        return routing_of(self, Sequences.checked(self, tokens, positions, segment_ids, routed_experts))

    def encode(
        self,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, " tokens"],
        starts: Segments,
        lens: Segments,
        moe_backend: MoeBackend | None = None,
    ) -> Hidden:
        """The last hidden states of packed texts with no causal mask.

        The engine calls it for a bidirectional config.
        """
        memory: Any = PackedMemory(starts, lens, moe_backend or MoeBackend())
        live = jnp.arange(len(tokens)) < lens.sum()
        return self.norm(self.hidden(tokens, positions, memory, live=live)[0])

    @classmethod
    def abilities_for(cls, config: ModelConfig) -> Abilities:
        bidirectional = "is_causal or use_bidirectional_attention in its config makes it bidirectional"
        return Abilities(
            generate=config.causal,
            score=config.causal,
            embed=True,
            images=config.vision is not None,
            train=True,
            hidden_states=True,
            encoder_only=not config.causal,
            absolute_positions=all(layer.rope is None for layer in config.layers),
            recurrent=any(layer.recurrence for layer in config.layers),
            embeds_only_because="" if config.causal else bidirectional,
        )

    def cache_spec(self, layer: Layer) -> CacheSpec:
        """What one layer caches on one device: K and V, or a recurrent state."""
        if layer.recurrence:
            return local_state_spec(layer.recurrence.spec, self.split)
        heads, kv_heads = local_heads(self.split, self.config.heads, self.config.kv_heads)
        return AttentionSpec(1, heads, kv_heads, self.config.head_dim, layer.window)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """One for each kind of layer: full attention, then windows, then recurrent state, then image features."""
        if not self.config.causal:
            return ()
        layers = sorted(self.config.layers, key=lambda layer: (layer.recurrence is not None, layer.window or 0))
        counts: Mapping[Any, int] = collections.Counter(map(self.cache_spec, layers))
        specs = [dataclasses.replace(spec, layers=count) for spec, count in counts.items()]
        if self.config.vision:
            specs.append(FeatureSpec(self.config.width))
        return tuple(specs)

    @staticmethod
    def stored_name(name: str) -> str:
        """Gives the text model's tensors the names that they have in a text-only `ForCausalLM` checkpoint."""
        return _PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


class Stack(nnx.Module):
    """Consecutive blocks: the `period` layers from `start` on, `repeats` times over, under one `lax.scan`.

    With several repeats, a block's weights are stacked on a leading axis. `specs` has every layer's cache spec.
    """

    def __init__(
        self,
        scope: Scope,
        config: ModelConfig,
        block: type[Block],
        specs: Sequence[CacheSpec],
        start: int,
        period: int,
        repeats: int,
    ) -> None:
        numbers = range(start, start + period)
        self.layers, self.start, self.repeats = config.layers[start : start + period], start, repeats
        # For each block, its cache index in the first repeat, and how far each repeat advances that.
        self.cache_indices = tuple(
            (specs[:n].count(specs[n]), specs[start : start + period].count(specs[n])) for n in numbers
        )
        # The same for its index among the layers with experts.
        routed = [layer.experts is not None for layer in config.layers]
        self.expert_indices = tuple((sum(routed[:n]), sum(routed[start : start + period])) for n in numbers)
        scopes = [scope / (range(n, n + period * repeats, period) if repeats > 1 else n) for n in numbers]
        self.blocks = nnx.List(
            [block(nested, config, layer) for nested, layer in zip(scopes, self.layers, strict=True)]
        )

    def __call__(self, x: Hidden, places: Mapping[Layer, Place], memory: Memory) -> tuple[Hidden, Memory]:
        if self.repeats == 1:
            return self._run_period(x, places, memory, None)

        def body(stack: Stack, carry: tuple[Hidden, Memory], repeat: Array) -> tuple[Hidden, Memory]:
            return stack._run_period(carry[0], places, carry[1], repeat)

        # Slicing a layer's experts out of the stack would copy them all, so their kernel indexes the stack itself.
        # In training that would cost more: every iteration would make a gradient of the whole stack.
        stacked = False if places[self.layers[0]].training else nnx.PathContains("projections")
        return over_layers(self, self.repeats, body, (x, memory), keep_stacked=stacked)

    def _run_period(
        self, x: Hidden, places: Mapping[Layer, Place], memory: Memory, repeat: Array | None
    ) -> tuple[Hidden, Memory]:
        for offset, (block, layer) in enumerate(zip(self.blocks, self.layers, strict=True)):
            earlier = 0 if repeat is None else repeat
            cache_index, expert_index = (
                first + stride * earlier for first, stride in (self.cache_indices[offset], self.expert_indices[offset])
            )
            place = places[layer]._replace(cache_index=cache_index, repeat=repeat)
            x, memory = _run_block(block, x, place, memory, expert_index if layer.experts else None)
            x, memory = observe(memory, self.start + offset + 1 + len(self.layers) * earlier, x)
        return x, memory


def _run_block(
    block: Block, x: Hidden, place: Place, memory: Any, expert_index: LayerIndex | None
) -> tuple[Hidden, Memory]:
    def run(x: Hidden, memory: Any, place: Place) -> tuple[Hidden, Memory]:
        if expert_index is None or (routing := getattr(memory, "routing", None)) is None:
            return block(x, place, memory)
        sites = routing.sites(expert_index)
        x, memory = block(x, place._replace(sites=sites), memory)
        return x, dataclasses.replace(memory, routing=routing.after(expert_index, sites))

    if not place.training:
        return run(x, memory, place)
    return jax.checkpoint(lambda x, memory: run(x, memory, place._replace(repeat=None)))(x, memory)


def repeating_runs(layers: Sequence[Layer]) -> Iterator[tuple[int, int, int]]:
    """Splits the layers into runs of `(start, period, repeats)`. Each takes the period that saves most compilation."""
    start = 0
    while rest := layers[start:]:
        counts = {period: _repeats(rest, period) for period in range(1, len(rest) + 1)}
        period = max(counts, key=lambda period: period * (counts[period] - 1))
        yield start, period, counts[period]
        start += period * counts[period]


def _repeats(layers: Sequence[Layer], period: int) -> int:
    count = 1
    while layers[count * period : (count + 1) * period] == layers[:period]:
        count += 1
    return count
