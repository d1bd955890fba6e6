"""The tile sizes of the Mosaic GPU kernel: the default for each GPU, and the others that are worth timing."""

from typing import NamedTuple

from mirjax_kernels.attention.quantized import SCALE_PLANES
from mirjax_kernels.attention.tuning import Phase
from mirjax_kernels.mosaic_gpu import Blackwell, Gpu, Hopper

HEAD_SIZES = 64, 128, 256, 512
DECODE_ROWS = 64
# A block sums its output in float32, and 64 rows of this width take half of its registers.
_WIDEST_OUTPUT = 256


def value_slices(head_dim: int) -> int:
    """How many blocks share a head. Each computes all the scores, and one slice of the output's columns."""
    return -(-head_dim // _WIDEST_OUTPUT)


class TileSizes(NamedTuple):
    """Query rows in a tile, keys in a step, buffers in the ring, and the blocks that a core should get.

    Keys are split until a core has `blocks` blocks, and so never if that is 0. Only a decode's `blocks` is read: a
    mixed step splits as far as a decode does.
    """

    rows: int
    keys: int
    stages: int
    blocks: int = 0

    def shared_bytes(self, head_dim: int, quantised: bool = False) -> int:
        """The queries and the ring, which holds whole keys and one slice of the values.

        A ring of 8-bit codes also has their scales, and one step that is widened to 16 bits.
        """
        width = head_dim + head_dim // value_slices(head_dim)
        key_bytes = self.stages * (width + SCALE_PLANES) + 2 * width if quantised else self.stages * 2 * width
        return 2 * self.rows * head_dim + self.keys * key_bytes


# By head size. Up to 128, two blocks fit in a core's shared memory and registers, so that one's softmax can
# overlap the other's matmuls. Prefill has as many rows as the registers hold, to read each page less often.
_HOPPER = {
    "decode": {64: TileSizes(64, 128, 3, 2), 128: TileSizes(64, 64, 3, 2), 256: TileSizes(64, 64, 3, 1)},
    "prefill": {64: TileSizes(128, 64, 3), 128: TileSizes(128, 64, 2), 256: TileSizes(64, 64, 2)},
}
# An A100 has 164 KiB in a core. `mma` needs registers for its operands too: at head size 256, 32 keys would spill.
_LARGE_AMPERE = {
    "decode": {64: TileSizes(64, 64, 4, 2), 128: TileSizes(64, 64, 2, 2), 256: TileSizes(64, 16, 3, 2)},
    "prefill": {64: TileSizes(128, 64, 3), 128: TileSizes(128, 32, 3), 256: TileSizes(64, 16, 3)},
}
# The others of that generation, such as an L4, and a GeForce Blackwell have 100 KiB.
_SMALL_AMPERE = {
    "decode": {64: TileSizes(64, 64, 2, 2), 128: TileSizes(64, 32, 2, 2), 256: TileSizes(64, 16, 4, 1)},
    "prefill": {64: TileSizes(128, 64, 2), 128: TileSizes(64, 32, 2), 256: TileSizes(64, 16, 4)},
}
# A B200 has room for those of an A100, but its compiler spills the largest.
_LARGE_BLACKWELL = _LARGE_AMPERE | {"prefill": _LARGE_AMPERE["prefill"] | {128: TileSizes(64, 64, 2)}}


def default_sizes(gpu: Gpu, head_dim: int, phase: Phase, quantised: bool = False) -> TileSizes:
    if value_slices(head_dim) > 1:
        # The queries alone take 64 KiB, so a core holds one block, with short steps and as many buffers as fit.
        sizes = TileSizes(64, _fewest_keys(gpu, head_dim), stages=3, blocks=1 if phase == "decode" else 0)
        while sizes.stages > 1 and sizes.shared_bytes(head_dim, quantised) >= gpu.shared_bytes:
            sizes = sizes._replace(stages=sizes.stages - 1)
        return sizes
    if isinstance(gpu.generation, Hopper):
        return _HOPPER[phase][head_dim]
    if gpu.shared_bytes < 160 << 10:
        return _SMALL_AMPERE[phase][head_dim]
    return (_LARGE_BLACKWELL if isinstance(gpu.generation, Blackwell) else _LARGE_AMPERE)[phase][head_dim]


def sizes_to_try(gpu: Gpu, head_dim: int, phase: Phase, quantised: bool = False) -> list[TileSizes]:
    """The default, then those of its neighbours that fit in shared memory."""
    first = default_sizes(gpu, head_dim, phase, quantised)
    fewest_keys = _fewest_keys(gpu, head_dim)
    steps = [keys for keys in (first.keys, first.keys // 2, first.keys * 2) if fewest_keys <= keys <= 128]
    rings = [{"keys": keys, "stages": stages} for keys in steps for stages in (2, 3, 4)]
    if phase == "decode":
        changes = [{"blocks": blocks} for blocks in (1, 2, 4, 0)] + rings
    else:
        other_rows = [{"rows": rows} for rows in (64, 128) if rows != first.rows and rows * head_dim <= 128 * 128]
        changes = other_rows + rings + [rows | ring for rows in other_rows for ring in rings]
    near = dict.fromkeys([first, *(first._replace(**change) for change in changes)])
    return [sizes for sizes in near if sizes.shared_bytes(head_dim, quantised) < gpu.shared_bytes][:12]


def _fewest_keys(gpu: Gpu, head_dim: int) -> int:
    """`mma` takes keys by 16. `wgmma` takes them by 64, or by 32 if the values have a buffer of their own."""
    if not isinstance(gpu.generation, Hopper):
        return 16
    return 32 if value_slices(head_dim) > 1 else 64
