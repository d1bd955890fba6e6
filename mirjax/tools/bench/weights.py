"""Random weights for any model, described in so few bytes that another process can make the same ones."""

import math
import re
import zlib
from typing import NamedTuple

import numpy as np

from mirjax.models import Decoder, ZeroCenteredRMSNorm, weights_of
from mirjax.models.families.qwen3_next import GatedAttention
from mirjax_kernels import MXFP4_BLOCK

# A prime, so that no two rows of a matrix start at the same place in a cycle.
_CYCLE = 524_287
_LAYER = re.compile(r"layers\.\d+")
# The root mean square of MXFP4's sixteen values.
_MXFP4_SIZE = 3


class _Values(NamedTuple):
    """Normal values; or, if `packed`, bytes from `mean - spread` up to `mean + spread`."""

    mean: float
    spread: float
    packed: bool = False


class RandomWeights(NamedTuple):
    """Random weights in which every tensor is a slice of one of a few repeating `cycles` of random values.

    `tensors` maps a checkpoint name to the index of its cycle, the slice's start, and the shape. All layers have the
    same values, though an engine keeps a copy for each.
    """

    cycles: list[np.ndarray]
    tensors: dict[str, tuple[int, int, tuple[int, ...]]]

    @staticmethod
    def of(model: Decoder, dtype: np.dtype) -> "RandomWeights":
        numbers: dict[_Values, int] = {}
        tensors = {}
        gated_attention = model.has_layer(GatedAttention)
        norm_offset = 1.0 if model.has_layer(ZeroCenteredRMSNorm) else 0.0
        for weight in weights_of(model):
            for name, shape in weight.layout.tensors().items():
                number = numbers.setdefault(_values(name, shape, gated_attention, norm_offset), len(numbers))
                tensors[name] = number, zlib.crc32(_LAYER.sub("", name).encode()) % _CYCLE, shape
        return RandomWeights([_cycle(values, seed, dtype) for values, seed in numbers.items()], tensors)

    def arrays(self) -> dict[str, np.ndarray]:
        """The tensors by name. They overlap in memory, so the host holds little more than each cycle's largest one."""
        lengths = [0] * len(self.cycles)
        for number, start, shape in self.tensors.values():
            lengths[number] = max(lengths[number], start + math.prod(shape))
        repeated = [np.resize(cycle, length) for cycle, length in zip(self.cycles, lengths, strict=True)]
        return {
            name: repeated[number][start : start + math.prod(shape)].reshape(shape)
            for name, (number, start, shape) in self.tensors.items()
        }


def _values(name: str, shape: tuple[int, ...], gated_attention: bool, norm_offset: float) -> _Values:
    """A tensor's distribution, scaled so that a fault in any layer shows in the logits, and rounding does not."""
    if name.endswith("_blocks"):
        return _Values(128, 128, packed=True)
    if name.endswith("_scales"):
        return _Values(127 - round(math.log2(_MXFP4_SIZE * math.sqrt(shape[-1] * MXFP4_BLOCK))), 1, packed=True)
    # A hybrid has few layers of attention, and gates them. Their faults show only if they are sharp and large.
    if gated_attention and name.endswith("q_norm.weight"):
        return _Values(2 - norm_offset, 0.1)
    if gated_attention and name.endswith("v_proj.weight"):
        return _Values(0, 3 * shape[-1] ** -0.5)
    if name.endswith("norm.weight"):
        # The norm inside the gated delta rule is the only one that never adds the offset.
        return _Values(1 if ".linear_attn." in name else 1 - norm_offset, 0.1)
    if name.endswith("A_log"):
        return _Values(-3, 0.5)  # The state loses a few percent at each token.
    if name.endswith("bias"):
        return _Values(0, 0.02)
    if name.endswith(("embed_tokens.weight", "sinks")):
        # Tokens stay distinct through the layers, so they choose their experts evenly, as the costs assume.
        return _Values(0, 1)
    if name.endswith(("router.weight", "mlp.gate.weight")):
        # The last expert chosen gets a small share, so it matters little if rounding picks another.
        return _Values(0, 3 * shape[-1] ** -0.5)
    return _Values(0, shape[-1] ** -0.5)


def _cycle(values: _Values, seed: int, dtype: np.dtype) -> np.ndarray:
    rng, (mean, spread, packed) = np.random.default_rng(seed), values
    if packed:
        return rng.integers(int(mean - spread), int(mean + spread), _CYCLE, np.uint8)
    return (mean + spread * rng.standard_normal(_CYCLE, np.float32)).astype(dtype)
