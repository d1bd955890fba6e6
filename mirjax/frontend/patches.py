"""Image preprocessing for each family. Sizes are computed here; pixels come lazily from transformers' processors."""

import dataclasses
import functools
import hashlib
import math
import threading
from typing import Any, NamedTuple

import einops
import jax
import numpy as np

from mirjax.frontend.pictures import ImageError, Picture
from mirjax.types.encoding import Encoding

_WIDEST_RATIO = 200
_cutting = threading.Lock()


class Colours(NamedTuple):
    """How pixels are resampled and scaled, under transformers' names."""

    resample: int
    do_rescale: bool
    rescale_factor: float
    do_normalize: bool
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class Whole:
    """Qwen's preprocessing: one grid of patches with the image's aspect ratio.

    `merge` x `merge` patches make a token.
    """

    colours: Colours
    patch: int
    merge: int
    frames: int
    least_pixels: int
    most_pixels: int

    @property
    def most_rows(self) -> int:
        """An upper bound on an image's patches.

        A thin image may exceed `most_pixels`, since a side is at least one token, and an enlarged one rounds up.
        """
        least, most = (pixels / (self.patch * self.merge) ** 2 for pixels in (self.least_pixels, self.most_pixels))
        thinnest = math.sqrt(least / _WIDEST_RATIO)
        sides = range(math.ceil(thinnest), int(math.sqrt(least)) + 2)
        enlarged = max(side * (int(least / max(side - 1, thinnest)) + 1) for side in sides)
        return max(int(most), math.isqrt(int(most * _WIDEST_RATIO)), enlarged) * self.merge**2

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of tokens."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        sides, unit = (picture.height, picture.width), self.patch * self.merge
        if max(sides) > _WIDEST_RATIO * min(sides):
            raise ImageError(
                f"is {picture.width} by {picture.height} pixels, but this model takes no side more than "
                f"{_WIDEST_RATIO} times the other; crop or pad it"
            )
        height, width = smart_resize(*sides, unit, self.least_pixels, self.most_pixels)
        return height // unit, width // unit

    def encodings(self, picture: Picture) -> list[Encoding]:
        grid = self.grid(picture)
        return [Patches(self, picture, 0).encoding(math.prod(grid), grid)]

    def inputs(self, picture: Picture, index: int) -> tuple[np.ndarray, np.ndarray]:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

        processed = Qwen2VLImageProcessorPil(
            size={"shortest_edge": self.least_pixels, "longest_edge": self.most_pixels},
            patch_size=self.patch,
            merge_size=self.merge,
            temporal_patch_size=self.frames,
            **self.colours._asdict(),
        )([picture.decode()])
        _, height, width = processed["image_grid_thw"][0]
        return processed["pixel_values"], _patch_positions(height, width, self.merge)


@dataclasses.dataclass(frozen=True)
class Tiled:
    """SmolVLM's preprocessing: the image is resized to `longest_edge` and cut into square tiles.

    One more tile shows the whole image.
    """

    colours: Colours
    patch: int
    merge: int
    tile: int
    longest_edge: int
    split: bool

    @property
    def most_rows(self) -> int:
        return (self.tile // self.patch) ** 2

    def grid(self, picture: Picture) -> tuple[int, int]:
        """The rows and columns of tiles before the global tile; (0, 0) if that is the only one."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        if not self.split:
            return 0, 0
        # The processor rounds its tile count differently from its resizing, so this follows the resizing.
        shape = np.broadcast_to(0, (picture.height, picture.width))
        height, width = get_resize_output_image_size(shape, self.longest_edge)
        along, ratio = math.ceil(max(height, width) / self.tile), width / height
        across = math.ceil(int(along * self.tile / ratio if ratio >= 1 else along * self.tile * ratio) / self.tile)
        if not across:
            raise ImageError(f"is {picture.width} by {picture.height} pixels, too thin for this model; crop or pad it")
        return (0, 0) if along == 1 else (across, along) if ratio >= 1 else (along, across)

    def encodings(self, picture: Picture) -> list[Encoding]:
        count, length = math.prod(self.grid(picture)) + 1, self.most_rows // self.merge**2
        return [Patches(self, picture, index).encoding(length) for index in range(count)]

    def inputs(self, picture: Picture, index: int) -> tuple[np.ndarray, np.ndarray]:
        with _cutting:
            processor, tiles = _tiles(self, picture)
        tile, colours, side = tiles[index], self.colours, self.tile // self.patch
        if colours.do_rescale:
            tile = processor.rescale(tile, colours.rescale_factor)
        if colours.do_normalize:
            tile = processor.normalize(tile, colours.image_mean, colours.image_std)
        blocks = {"i": self.merge, "j": self.merge, "y": self.patch, "x": self.patch}
        patches = einops.rearrange(tile, "c (h i y) (w j x) -> (h w i j) (c y x)", **blocks)
        return patches.astype(np.float32), _patch_positions(side, side, self.merge)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Patches:
    """An `Encoding`'s content: one tile of an image, or all of it."""

    cutter: Whole | Tiled
    picture: Picture
    index: int

    def inputs(self) -> tuple[np.ndarray, ...]:
        """Each patch's values, and its row, column, grid height and grid width. A token's patches are consecutive."""
        return self.cutter.inputs(self.picture, self.index)

    def encoding(self, length: int, grid: tuple[int, int] | None = None) -> Encoding:
        digest = hashlib.sha256(self.picture.digest + f"{self.cutter} {self.index}".encode()).digest()
        return Encoding(self, digest, length * self.cutter.merge**2, length, grid=grid)


@functools.lru_cache(maxsize=4)
def _tiles(cutter: Tiled, picture: Picture) -> tuple[Any, list[np.ndarray]]:
    """The processor, and the tiles as uint8, which takes a quarter of the memory."""
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    processor = Idefics3ImageProcessorPil(
        size={"longest_edge": cutter.longest_edge},
        max_image_size={"longest_edge": cutter.tile},
        do_image_splitting=cutter.split,
        resample=cutter.colours.resample,
    )
    return processor, processor([picture.decode()], do_rescale=False, do_normalize=False, do_pad=False).pixel_values[0]


def _patch_positions(height: int, width: int, merge: int) -> np.ndarray:
    places = np.stack([*np.indices((height, width)), *(np.full((height, width), side) for side in (height, width))])
    return einops.rearrange(places, "k (h i) (w j) -> (h w i j) k", i=merge, j=merge).astype(np.int32)
