"""The decoder-only transformer: embed the tokens, run the blocks, and project to logits.

`Decoder` and `Block` are made of Llama's layers. Another family subclasses them, and names the layers that it has.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mirjax.config.parallel import Split
from mirjax.kv_cache.specs import AttentionSpec, CacheSpec, FeatureSpec, LatentSpec
from mirjax.models.axes import UNSPLIT, Axis, local_heads
from mirjax.models.config import LatentLayer, Layer, LongRope, ModelConfig
from mirjax.models.layers.attention import Attention
from mirjax.models.layers.bidirectional import PackedMemory
from mirjax.models.layers.core import (
    GatedMLP,
    Hidden,
    Linear,
    Memory,
    MoeBackend,
    Place,
    RMSNorm,
    Segments,
    gather_logits,
    look_up,
    project,
)
from mirjax.models.layers.delta_net import local_state_spec
from mirjax.models.layers.hooked_pass import hooked_pass
from mirjax.models.layers.rope import rotation
from mirjax.models.layers.stack import Stack, repeating_runs
from mirjax.models.layers.training import Sequences, logits_of, logprobs_of, routing_of, states_of
from mirjax.models.model import Abilities, Model
from mirjax.models.weight import TILE_COLUMNS, Scope
from mirjax.types.errors import InvalidArgumentError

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


class SandwichBlock(Block):
    """Gemma's block, with a `norm` before and after each of `attention` and `mlp`. A subclass sets those two."""

    def __init__(self, scope: Scope, config: ModelConfig, norm: type[RMSNorm]) -> None:
        self.attention_norm = norm(scope / "input_layernorm", config.width, config)
        self.attended_norm = norm(scope / "post_attention_layernorm", config.width, config)
        self.mlp_norm = norm(scope / "pre_feedforward_layernorm", config.width, config)
        self.output_norm = norm(scope / "post_feedforward_layernorm", config.width, config)

    def __call__(self, x: Hidden, place: Place, memory: Memory) -> tuple[Hidden, Memory]:
        with jax.named_scope("attention"):
            attended, memory = self.attention(self.attention_norm(x), place, memory)
            x = x + self.attended_norm(attended)
        return x + self.feed_forward(x, place), memory

    @jax.named_scope("mlp")
    def feed_forward(self, x: Hidden, place: Place) -> Hidden:
        return self.output_norm(self.mlp(self.mlp_norm(x), place))


class Decoder(Model):
    """A decoder-only language model. The engine calls `hidden` and `logits`, and a trainer calls the model itself.

    A family sets `block`, and may override `setup`, `embed_tokens`, `logits`, `cache_spec` and `abilities_for`.
    """

    block: ClassVar[type[Block]] = Block
    config: ModelConfig
    norm: Any
    # The image encoder, which a multimodal family builds in `setup`.
    encoder: Any = None
    # Maps the tokens and their embeddings to a further input for every block. A family may build it in `setup`.
    layer_inputs: Any = None
    # LongRoPE takes its short factors. An engine and `load_model` set this from their `max_model_len`.
    short_rope: bool = False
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
        _check_cache_specs(config, specs)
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

        x = self.embed_tokens(tokens, positions, features)
        if live is not None and self.embedding.layout.native:
            # Zero rows stay zero through most layers, and the C++ matmul skips those at the end of the batch.
            x = jnp.where(live[:, None], x, 0)
        in_view = positions if kept_positions is None else kept_positions
        layer_inputs = None if self.layer_inputs is None else self.layer_inputs(tokens, x)

        def place_of(layer: Layer) -> Place:
            rotated = kept = None
            if (rope := layer.rope) is not None:
                rope = rope.short if self.short_rope and isinstance(rope, LongRope) else rope
                rotated = rotation(rope, positions, exact=sliding)
                if kept_positions is not None and layer.window is None:
                    kept = rotation(rope, kept_positions, exact=True)
            return Place(rotated, kept, live, in_view, layer_inputs, training=training, moe_backend=moe_backend)

        places = {layer: place_of(layer) for layer in dict.fromkeys(self.config.layers)}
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

    def run_with_hooks(
        self,
        tokens: ArrayLike,
        positions: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        *,
        capture: Sequence[str] | str = (),
        patch: Mapping[str, Any] | None = None,
        perturb: Mapping[str, ArrayLike] | None = None,
        hooks: Mapping[str, Callable[..., Any]] | None = None,
    ) -> tuple[Float[Array, "*batch length vocab"], dict[str, Any]]:
        """The logits, and the activations at the sites in `capture`. Both have gradients, also in every value given.

        Args:
            patch: As in `SamplingParams`. A position is a column of `tokens`, and a value may have a batch axis.
            perturb: Arrays to add at these sites. The gradient in an array of zeros is that in the activation.
            hooks: As in `EngineConfig`. Give a function its arguments with `functools.partial`.
        """
        return hooked_pass(
            self, Sequences.checked(self, tokens, positions, segment_ids, None), capture, patch, perturb, hooks
        )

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
            shared_kv=any(layer.shares_kv for layer in config.layers),
            latent=any(isinstance(layer, LatentLayer) for layer in config.layers),
            recurrent=any(layer.recurrence for layer in config.layers),
            embeds_only_because="" if config.causal else bidirectional,
        )

    def cache_spec(self, layer: Layer) -> CacheSpec:
        """What one layer caches on one device: K and V, a latent, or a recurrent state."""
        if layer.recurrence:
            return local_state_spec(layer.recurrence.spec, self.split)
        shape = self.config.of_layer(layer)
        heads, kv_heads = local_heads(self.split, shape.heads, shape.kv_heads)
        if isinstance(layer, LatentLayer):
            return LatentSpec(1, heads, layer.latent.width, layer.latent.rank)
        return AttentionSpec(1, heads, kv_heads, shape.head_dim, layer.window)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        """One for each kind of layer: full attention, then windows, then recurrent state, then image features."""
        if not self.config.causal:
            return ()
        layers = sorted(self.config.layers, key=lambda layer: (layer.recurrence is not None, layer.window or 0))
        counts: Mapping[Any, int] = collections.Counter(
            self.cache_spec(layer) for layer in layers if not layer.shares_kv
        )
        specs = [dataclasses.replace(spec, layers=count) for spec, count in counts.items()]
        if self.config.vision:
            specs.append(FeatureSpec(self.config.width))
        return tuple(specs)

    @property
    def caps_attention(self) -> bool:
        return any(isinstance(module, Attention) and module.soft_cap for _, module in nnx.iter_modules(self))

    @staticmethod
    def stored_name(name: str) -> str:
        """Gives the text model's tensors the names that they have in a text-only `ForCausalLM` checkpoint."""
        return _PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


def _check_cache_specs(config: ModelConfig, specs: Sequence[CacheSpec]) -> None:
    """A layer finds its cache by its window, and a model has one kernel for its attention."""
    by_window: dict[int | None, CacheSpec] = {}
    for number, (layer, spec) in enumerate(zip(config.layers, specs, strict=True)):
        if layer.recurrence:
            continue
        if layer.shares_kv and layer.window not in by_window:
            raise InvalidArgumentError(f"layer {number} shares K and V, but no earlier layer with its window has any")
        if by_window.setdefault(layer.window, spec) != spec:
            raise InvalidArgumentError(f"layer {number} has other heads than an earlier layer with the same window")
    if any(isinstance(spec, LatentSpec) for spec in specs) and by_window.keys() != {None}:
        raise InvalidArgumentError("a model with latent attention can have no layer with a window")
