"""A decoder-only transformer over packed tokens."""

import collections
import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import AttentionSpec, CacheSpec, FeatureSpec
from mirjax.models.axes import UNSPLIT, Axis, held_heads
from mirjax.models.layers.core import (
    Attention,
    GatedMLP,
    Hidden,
    Linear,
    Memory,
    MoeBackend,
    Place,
    RMSNorm,
    look_up,
    observe,
    project,
    whole_logits,
)
from mirjax.models.layers.delta_net import DeltaNet, held_state
from mirjax.models.layers.experts import ClampedExperts, GatedExperts, SharedExperts
from mirjax.models.layers.rope import rotation
from mirjax.models.layers.scan import over_layers
from mirjax.models.layers.training import forward
from mirjax.models.layers.vision import GridEncoder, TileEncoder
from mirjax.models.settings import Layer, ModelConfig
from mirjax.models.weight import TILE_COLUMNS, Scope, bytes_of


class Block(nnx.Module):
    def __init__(self, scope: Scope, config: ModelConfig, layer: Layer) -> None:
        norm, sandwich = functools.partial(RMSNorm, width=config.width, config=config), config.output_norms
        self.attention_norm = norm(scope / "input_layernorm")
        self.attention = (
            Attention(scope / "self_attn", config, layer.window)
            if layer.recurrence is None
            else DeltaNet(scope / "linear_attn", config, layer.recurrence)
        )
        # Checkpoints give one name to the norm after attention, whether it ends that branch or starts the next.
        self.attended_norm = norm(scope / "post_attention_layernorm") if sandwich else None
        self.mlp_norm = norm(scope / ("pre_feedforward_layernorm" if sandwich else "post_attention_layernorm"))
        self.mlp = _mlp(scope / "mlp", config, layer)
        self.output_norm = norm(scope / "post_feedforward_layernorm") if sandwich else None

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        with jax.named_scope("recurrence" if isinstance(self.attention, DeltaNet) else "attention"):
            attended, memory = self.attention(self.attention_norm(x), place, memory)
            x = x + (attended if self.attended_norm is None else self.attended_norm(attended))
        with jax.named_scope("mlp" if isinstance(self.mlp, GatedMLP) else "experts"):
            output = self.mlp(self.mlp_norm(x), place)
            return x + (output if self.output_norm is None else self.output_norm(output)), memory


def _mlp(scope: Scope, config: ModelConfig, layer: Layer) -> GatedMLP | GatedExperts | SharedExperts | ClampedExperts:
    if layer.experts is None:
        return GatedMLP(scope, config, config.mlp_width)
    if layer.experts.shared_width:
        return SharedExperts(scope, config, layer.experts)
    return (ClampedExperts if layer.experts.clamp else GatedExperts)(scope, config.width, layer.experts)


class Stack(nnx.Module):
    """The `period` layers from `start` on, `repeats` times over. Each block holds the weights of all its repeats."""

    def __init__(
        self, scope: Scope, config: ModelConfig, block: type[Block], start: int, period: int, repeats: int
    ) -> None:
        numbers, kinds = range(start, start + period), [layer.recurrence or layer.window for layer in config.layers]
        self.layers, self.start, self.repeats = config.layers[start : start + period], start, repeats
        # A block's first index among the layers with its kind of memory, and how far a repeat moves that.
        self.indices = tuple(
            (kinds[:n].count(kinds[n]), kinds[start : start + period].count(kinds[n])) for n in numbers
        )
        scopes = [scope / (range(n, n + period * repeats, period) if repeats > 1 else n) for n in numbers]
        self.blocks = nnx.List([block(own, config, layer) for own, layer in zip(scopes, self.layers, strict=True)])

    def __call__(self, x: Hidden, places: Mapping[Layer, Place], memory: Memory) -> tuple[Hidden, Memory]:
        if self.repeats == 1:
            return self._run(x, places, memory, None)
        # A slice of all of a layer's experts would be a copy, so the experts index their own stack. But a gradient
        # of that whole stack in each trip would cost more.
        whole = not places[self.layers[0]].training and nnx.PathContains("projections")

        def run(own: Stack, carry: tuple[Hidden, Memory], repeat: Array) -> tuple[Hidden, Memory]:
            return own._run(carry[0], places, carry[1], repeat)

        return over_layers(self, self.repeats, run, (x, memory), whole=whole)

    def _run(
        self, x: Hidden, places: Mapping[Layer, Place], memory: Memory, repeat: Array | None
    ) -> tuple[Hidden, Memory]:
        for offset, (block, layer, (first, stride)) in enumerate(
            zip(self.blocks, self.layers, self.indices, strict=True)
        ):
            index = first if repeat is None else first + stride * repeat
            x, memory = _apply(block, x, places[layer]._replace(index_in_memory=index, repeat=repeat), memory)
            x, memory = observe(
                memory, self.start + offset + 1 + (0 if repeat is None else len(self.layers) * repeat), x
            )
        return x, memory


def _apply(block: Block, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
    if not place.training:
        return block(x, place, memory)
    return jax.checkpoint(lambda x, memory: block(x, place._replace(repeat=None), memory))(x, memory)


def repeating_runs(layers: Sequence[Layer]) -> Iterator[tuple[int, int, int]]:
    """Splits the layers into runs, as `(start, period, repeats)`. Each takes the period that spares most code."""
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


# Multimodal checkpoints nest the text model, in a way that differs with the version of transformers that wrote them.
# One with no head has no prefix at all.
_PREFIX = re.compile(
    r"^(model\.)?(language|text)_model\.(model\.)?|^(?=(layers|embed_tokens|norm|visual|vision_model|connector)\.)"
)


def stored_name(name: str) -> str:
    """The text model's tensors go by the names that they would have in a checkpoint of their own."""
    return _PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


class Decoder(nnx.Module):
    """It is built with shapes in place of weights. With `scan_layers`, layers that repeat share their code.

    With a `split`, its methods run under `shard_map`. Its cache specs and its bytes are then those of one device.
    """

    block: ClassVar[type[Block]] = Block
    stored_name = staticmethod(stored_name)

    def __init__(self, config: ModelConfig, dtype: np.dtype, *, scan_layers: bool, split: Split = UNSPLIT) -> None:
        self.config, self.split, scope = config, split, Scope(dtype, split)
        # A tied table is also a matmul's operand, where padding would be work.
        padding = () if config.tied_head else (-config.width % TILE_COLUMNS,)
        vocab = Axis("vocab", config.vocab_size)
        self.embedding = scope.weight(
            {"model.embed_tokens.weight": (vocab, config.width)},
            padding=padding,
            summed=(-1, config.width),
            projected=True,
        )
        runs = repeating_runs(config.layers) if scan_layers else [(0, len(config.layers), 1)]
        self.stacks = nnx.List([Stack(scope / "model.layers", config, self.block, *run) for run in runs])
        self.norm = RMSNorm(scope / "model.norm", config.width, config)
        self.head = None if config.tied_head else Linear(scope, config.width, {"lm_head": vocab})
        kind = GridEncoder if config.vision and config.vision.rotates_by_grid else TileEncoder
        self.encoder = kind(scope, config.vision, config.width) if config.vision else None

    def __call__(
        self, tokens: ArrayLike, positions: ArrayLike | None = None, segment_ids: ArrayLike | None = None
    ) -> Float[Array, "*batch length vocab"]:
        """The float32 logits after each of `[batch, length]` or `[length]` tokens, with no cache.

        Args:
            positions: By default they count from 0 in each sequence.
            segment_ids: A run of one id in a row is a sequence, which sees no other. Padding is a sequence of its
                own, and with a negative id no expert is spent on it. By default a row is one sequence.
        """
        return forward(self, type(self).logits, tokens, positions, segment_ids)

    def states(
        self, tokens: ArrayLike, positions: ArrayLike | None = None, segment_ids: ArrayLike | None = None
    ) -> Float[Array, "*batch length width"]:
        """The same up to the last layer's output. `logits` takes rows of that, such as only those that a loss needs."""
        return forward(self, lambda _, hidden: hidden, tokens, positions, segment_ids)

    def public_name(self, name: str) -> str:
        """What transformers calls a tensor. Beside an image encoder, it nests the text model."""
        if self.config.vision is None:
            return name
        nest = "language_model" if self.config.vision.rotates_by_grid else "text_model"
        return re.sub(r"^model\.(?=layers\.|embed_tokens\.|norm\.)", f"model.{nest}.", name)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """One for each window, with full attention first; then any recurrent state; then any encoder's outputs."""
        config, heads = self.config, held_heads(self.split, self.config.heads, self.config.kv_heads)
        windows = collections.Counter(layer.window for layer in config.layers if not layer.recurrence)
        states = collections.Counter(layer.recurrence.spec for layer in config.layers if layer.recurrence)
        return (
            *(
                AttentionSpec(windows[window], *heads, config.head_dim, window)
                for window in sorted(windows, key=lambda window: window or 0)
            ),
            *(dataclasses.replace(held_state(spec, self.split), layers=count) for spec, count in states.items()),
            *([FeatureSpec(config.width)] if config.vision else []),
        )

    @property
    def weight_bytes(self) -> int:
        return bytes_of(self)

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
        """The last layer's output for each token.

        Args:
            positions: Where the encoder `rotates_by_grid`, they may be on three axes: time, row and column.
            kept_positions: In a context that slides, where each query stands when it meets the kept keys. Positions
                then have no bound, so all angles are exact.
            live: False for padding, on which no expert need be spent.
            features: A negative token takes its row of these in place of an embedding. The other rows are not read.
            training: Saves memory in a backward pass.
        """

        moe_backend = getattr(memory, "moe_backend", MoeBackend())

        def place(layer: Layer) -> Place:
            turn = rotation(layer.rope, positions, exact=kept_positions is not None)
            if kept_positions is None or layer.window is not None:
                return Place(turn, None, live, training=training, moe_backend=moe_backend)
            return Place(turn, rotation(layer.rope, kept_positions, exact=True), live, moe_backend=moe_backend)

        # Without the barrier, a CPU widens a whole bfloat16 table ahead of the decode loop.
        table, tokens = lax.optimization_barrier((self.embedding[...], tokens))
        x = look_up(table, tokens, self.split)[:, : self.config.width] * self.config.embedding_scale
        if features is not None:
            x = jnp.where(tokens[:, None] < 0, features.astype(x.dtype), x)
        if live is not None and self.embedding.layout.native:
            x = jnp.where(live[:, None], x, 0)  # Most layers keep a zero so, and the matmul skips those at the end.
        places = {layer: place(layer) for layer in dict.fromkeys(self.config.layers)}
        x, memory = observe(memory, 0, x)
        for stack in self.stacks:
            x, memory = stack(x, places, memory)
        return x, memory

    @jax.named_scope("logits")
    def logits(self, hidden: Hidden) -> Float[Array, "tokens vocab"]:
        x = self.norm(hidden)
        own = project(x, self.embedding[...], self.embedding.layout) if self.head is None else self.head(x)
        return whole_logits(own, self.config.vocab_size, self.split)
