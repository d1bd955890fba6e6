"""Image encoders: vision transformers (arXiv 2010.11929) over the patches of many images, packed end to end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.models.axes import Axis, Fused
from mirjax.models.layers.core import Hidden, LayerNorm, Linear, matmul
from mirjax.models.layers.rope import Rotation, rotate, rotation
from mirjax.models.layers.scan import over_layers
from mirjax.models.settings import VisionConfig
from mirjax.models.weight import Scope
from mirjax_kernels.attention.packed import packed_attention

Segments = Int[Array, " segments"]
Patches = Float[Array, "rows values"]
# A patch's row and column, and the height and width of its image in patches.
Where = Int[Array, "rows 4"]


class _Names(NamedTuple):
    """What a checkpoint calls the parts of an encoder."""

    patches: str
    positions: str
    layers: str
    norm: str
    final_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp: str


_QWEN = _Names(
    patches="patch_embed.proj",
    positions="pos_embed",
    layers="blocks",
    norm="norm",
    final_norm="merger.norm",
    qkv=("attn.qkv",),
    output="attn.proj",
    mlp="mlp.linear_fc",
)
_SIGLIP = _Names(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    layers="encoder.layers",
    norm="layer_norm",
    final_norm="post_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp="mlp.fc",
)


class _Block(nnx.Module):
    def __init__(self, scope: Scope, config: VisionConfig, names: _Names) -> None:
        self.config, width = config, config.width
        heads, inner = Axis("image_heads", config.heads, width // config.heads), Axis("mlp", config.mlp_width)
        self.heads = heads.held(scope.split)
        self.attention_norm = LayerNorm(scope / f"{names.norm}1", width, config.norm_epsilon)
        self.qkv = Linear(scope, width, dict.fromkeys(names.qkv, Fused((heads,) * (3 // len(names.qkv)))), bias=True)
        self.output = Linear(scope, heads, {names.output: width}, bias=True)
        self.mlp_norm = LayerNorm(scope / f"{names.norm}2", width, config.norm_epsilon)
        self.up = Linear(scope, width, {f"{names.mlp}1": inner}, bias=True)
        self.down = Linear(scope, inner, {f"{names.mlp}2": width}, bias=True)

    def __call__(self, x: Hidden, turn: Rotation | None, starts: Segments, lens: Segments) -> Hidden:
        heads = lax.optimization_barrier(self.qkv(self.attention_norm(x))).reshape(len(x), 3 * self.heads, -1)
        q, k, v = jnp.split(heads, 3, axis=1)
        if turn is not None:
            q, k = rotate(q, turn), rotate(k, turn)
        q, k, v = (each.astype(self.qkv.kernel.dtype) for each in (q, k, v))
        attended = packed_attention(q, k, v, starts, lens, max_len=self.config.fixed_rows)
        x = x + self.output(attended.reshape(len(x), -1))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=True))


class ImageEncoder(nnx.Module):
    """No image's size is static, so one program serves all that fill the same number of rows."""

    def __init__(self, scope: Scope, config: VisionConfig, names: _Names) -> None:
        self.config, patches = config, scope / names.patches
        self.kernel = patches.weight({"weight": (config.width, *config.patch_shape)}, "outputs ... -> (...) outputs")
        self.bias = patches.weight({"bias": (config.width,)})
        self.table = (scope / names.positions).weight({"weight": (config.side**2, config.width)})
        self.blocks = _Block(scope / names.layers / range(config.layers), config, names)
        self.norm = LayerNorm(scope / names.final_norm, config.width, config.norm_epsilon)

    def input_shapes(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        patches = jax.ShapeDtypeStruct((rows, self.config.patch_values), jnp.float32)
        return patches, jax.ShapeDtypeStruct((rows, 4), jnp.int32)

    def __call__(self, inputs: tuple[Patches, Where], starts: Segments, lens: Segments) -> Hidden:
        """One output for each run of `config.merged` rows, which are a square of patches in raster order.

        Args:
            starts, lens: The rows of each image or tile. Rows of none are padding, and their outputs mean nothing.
        """
        patches, where = inputs
        learned, turn = self._positions(where)
        x = matmul(patches, self.kernel[...]) + self.bias[...] + learned
        x = over_layers(self.blocks, self.config.layers, lambda block, x, _: block(x, turn, starts, lens), x)
        return self._project(self.norm(x).reshape(len(x) // self.config.merged, -1))

    def _positions(self, where: Where) -> tuple[Hidden, Rotation | None]:
        raise NotImplementedError

    def _project(self, x: Hidden) -> Hidden:
        raise NotImplementedError


class TileEncoder(ImageEncoder):
    """SmolVLM's. Every tile has the size of the table of positions."""

    def __init__(self, scope: Scope, config: VisionConfig, outputs: int) -> None:
        super().__init__(scope / "model.vision_model", config, _SIGLIP)
        name = "model.connector.modality_projection.proj"
        self.connector = Linear(scope, config.merged * config.width, {name: outputs})

    def _positions(self, where: Where) -> tuple[Hidden, None]:
        return self.table[...][where[:, 0] * self.config.side + where[:, 1]], None

    def _project(self, x: Hidden) -> Hidden:
        return self.connector(x)


class GridEncoder(ImageEncoder):
    """Qwen3.5's. The table of positions is stretched over each image, corner to corner."""

    def __init__(self, scope: Scope, config: VisionConfig, outputs: int) -> None:
        scope, width = scope / "model.visual", config.merged * config.width
        super().__init__(scope, config, _QWEN)
        self.up = Linear(scope, width, {"merger.linear_fc1": Axis("mlp", width)}, bias=True)
        self.down = Linear(scope, Axis("mlp", width), {"merger.linear_fc2": outputs}, bias=True)

    def _positions(self, where: Where) -> tuple[Hidden, Rotation]:
        side, rope, (place, size) = self.config.side, self.config.rope, jnp.split(where.T, 2)
        assert rope is not None
        exact = place * (side - 1) / jnp.maximum(size - 1, 1)
        below = exact.astype(jnp.int32)
        # By neighbour, axis and patch.
        nearest = jnp.stack([below, jnp.minimum(below + 1, side - 1)])
        shares = jnp.stack([1 - (exact - below), exact - below])
        corners = self.table[...][nearest[:, None, 0] * side + nearest[None, :, 1]]
        learned = (corners * (shares[:, None, 0] * shares[None, :, 1])[..., None]).sum((0, 1))
        cos, sin = (jnp.concatenate(each, -1) for each in zip(*(rotation(rope, axis) for axis in place), strict=True))
        return learned, (cos, sin)

    def _project(self, x: Hidden) -> Hidden:
        return self.down(jax.nn.gelu(self.up(x), approximate=False))
