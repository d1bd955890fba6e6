"""The vision transformer (arXiv 2010.11929) that image encoders share. Patches of many images are packed end to end."""

import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from mirjax.models.axes import Axis, Fused
from mirjax.models.config import VisionConfig
from mirjax.models.layers.core import Hidden, LayerNorm, Linear, Segments, matmul
from mirjax.models.layers.rope import Rotation, rotate
from mirjax.models.layers.scan import over_layers
from mirjax.models.weight import Scope
from mirjax_kernels.attention.packed import packed_attention

Patches = Float[Array, "rows values"]
# A patch's row and column, and the height and width of its image in patches.
PatchGrid = Int[Array, "rows 4"]


class VisionNames(NamedTuple):
    """A checkpoint's names for the parts of a vision transformer."""

    patches: str
    positions: str
    layers: str
    norm: str
    final_norm: str
    qkv: tuple[str, ...]
    output: str
    mlp: str


class VisionBlock(nnx.Module):
    """A pre-norm block that attends within each image or tile."""

    def __init__(self, scope: Scope, config: VisionConfig, names: VisionNames) -> None:
        self.config, width = config, config.width
        heads, inner = Axis("image_heads", config.heads, width // config.heads), Axis("mlp", config.mlp_width)
        self.heads = heads.local_count(scope.split)
        self.attention_norm = LayerNorm(scope / f"{names.norm}1", width, config.norm_epsilon)
        self.qkv = Linear(scope, width, dict.fromkeys(names.qkv, Fused((heads,) * (3 // len(names.qkv)))), bias=True)
        self.output = Linear(scope, heads, {names.output: width}, bias=True)
        self.mlp_norm = LayerNorm(scope / f"{names.norm}2", width, config.norm_epsilon)
        self.up = Linear(scope, width, {f"{names.mlp}1": inner}, bias=True)
        self.down = Linear(scope, inner, {f"{names.mlp}2": width}, bias=True)

    def __call__(self, x: Hidden, rotation: Rotation | None, starts: Segments, lens: Segments) -> Hidden:
        heads = lax.optimization_barrier(self.qkv(self.attention_norm(x))).reshape(len(x), 3 * self.heads, -1)
        q, k, v = jnp.split(heads, 3, axis=1)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        q, k, v = (part.astype(self.qkv.kernel.dtype) for part in (q, k, v))
        attended = packed_attention(q, k, v, starts, lens, max_len=self.config.fixed_rows)
        x = x + self.output(attended.reshape(len(x), -1))
        return x + self.down(jax.nn.gelu(self.up(self.mlp_norm(x)), approximate=True))


class ImageEncoder(nnx.Module):
    """The base class of image encoders. A family adds its position embeddings and its projector.

    Image sizes are data, so one compiled program serves all batches with the same number of rows.
    """

    def __init__(self, scope: Scope, config: VisionConfig, names: VisionNames) -> None:
        self.config, patches = config, scope / names.patches
        self.kernel = patches.weight({"weight": (config.width, *config.patch_shape)}, "outputs ... -> (...) outputs")
        self.bias = patches.weight({"bias": (config.width,)})
        self.table = (scope / names.positions).weight({"weight": (config.side**2, config.width)})
        self.blocks = VisionBlock(scope / names.layers / range(config.layers), config, names)
        self.norm = LayerNorm(scope / names.final_norm, config.width, config.norm_epsilon)

    def input_shapes(self, rows: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        patches = jax.ShapeDtypeStruct((rows, self.config.patch_values), jnp.float32)
        return patches, jax.ShapeDtypeStruct((rows, 4), jnp.int32)

    def __call__(self, inputs: tuple[Patches, PatchGrid], starts: Segments, lens: Segments) -> Hidden:
        """Returns one embedding for every `config.merged` rows, which are a square of patches in raster order.

        Args:
            starts, lens: The rows of each image or tile. Other rows are padding, and their outputs are undefined.
        """
        patches, grid = inputs
        learned, rotation = self.embed_positions(grid)
        x = matmul(patches, self.kernel[...]) + self.bias[...] + learned
        x = over_layers(self.blocks, self.config.layers, lambda block, x, _: block(x, rotation, starts, lens), x)
        return self.to_text_width(self.norm(x).reshape(len(x) // self.config.merged, -1))

    def embed_positions(self, grid: PatchGrid) -> tuple[Hidden, Rotation | None]:
        """The patches' learned position embeddings, and their RoPE rotation if the family has one."""
        raise NotImplementedError

    def to_text_width(self, x: Hidden) -> Hidden:
        """Projects merged patches to the decoder's hidden size."""
        raise NotImplementedError


def nest_text_model(name: str, module: str) -> str:
    """The name of a text model's tensor in a multimodal checkpoint, where transformers nests it under `module`."""
    return re.sub(r"^model\.(?=layers\.|embed_tokens\.|norm\.)", f"model.{module}.", name)
