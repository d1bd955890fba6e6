"""Which of a model's weights are quantised, and how one device's block of such a weight is made."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from mirjax.models.model import Model
from mirjax.models.weight import TRANSPOSED, Channels, Layout, Matmul, Scheme, Weight, bytes_of, weights_of
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import native_library
from mirjax_kernels.quantized.rounding import round_to_int4, round_to_int8
from mirjax_kernels.quantized.strips import BLOCK, Strips
from mirjax_kernels.quantized.weight import CODE_DTYPES, INT4, INT8, Packing, Quantized

logger = logging.getLogger("mirjax")
# The patterns of the weights that only transpose their tensors' matrices.
_MATRIX_PATTERNS = TRANSPOSED, "e o i -> e i o"
# With a float32 scale for fewer inputs than this, a packed weight would be larger than one in 16 bits.
_SMALLEST_GROUP = 4
_NOTABLE_SHARE = 0.1


class Storage(NamedTuple):
    """How a quantised weight is held. It has no names, so that all weights of one kind share compiled programs."""

    packing: Packing
    channels: Channels
    in_strips: bool
    rounds_activations: bool

    @staticmethod
    def of(layout: Layout) -> "Storage | None":
        if layout.packing is None or layout.channels is None:
            return None
        return Storage(layout.packing, layout.channels, layout.in_strips, layout.rounds_activations)

    @property
    def transposed(self) -> bool:
        return self.channels.axis == -1

    def rounded(self, block: Array, mesh_axes: Any) -> Quantized:
        """Quantises one device's block. The codes do not depend on how the weight is sharded."""

        def share_peaks(peaks: Array) -> Array:
            if (ways := self.channels.ways) == 1:
                return peaks
            groups = lax.all_gather(peaks, mesh_axes).reshape(-1, ways, *peaks.shape).max(1)
            return groups[lax.axis_index(mesh_axes) // ways]

        matrices = block.swapaxes(-1, -2) if self.transposed else block
        return self.arranged(round_to_int4(matrices) if self.packing == INT4 else round_to_int8(matrices, share_peaks))

    def arranged(self, weight: Quantized) -> Quantized:
        """One device's block, laid out for its matmul."""
        if weight.transposed != self.transposed:
            swapped = jax.tree.map(lambda array: array.swapaxes(-1, -2), weight)
            weight = dataclasses.replace(swapped, transposed=self.transposed)
        return Strips.of(weight, rounds_activations=self.rounds_activations) if self.in_strips else weight

    def shapes(self, layout: Layout, dtype: Any) -> Quantized:
        """The shapes of the global arrays, which are all devices' blocks concatenated."""
        *stack, inputs, outputs = layout.local_shape
        if self.transposed:
            inputs, outputs = outputs, inputs

        def block() -> Quantized:
            groups = *stack, inputs // (self.packing.group or inputs), outputs
            codes = jnp.zeros((*stack, inputs, outputs), CODE_DTYPES[self.packing.format])
            zeros = jnp.zeros(groups, jnp.int8) if self.packing.has_zeros else None
            return self.arranged(Quantized.pack(codes, jnp.zeros(groups, self.packing.scale_dtype), zeros, dtype))

        def of_all_devices(array: Any) -> Any:
            return jax.ShapeDtypeStruct((layout.num_shards * array.shape[0], *array.shape[1:]), array.dtype)

        return jax.tree.map(of_all_devices, jax.eval_shape(block))


def choose_storage(
    model: Model, matmul: Matmul, quantization: str | None, schemes: Mapping[str, Scheme] = MappingProxyType({})
) -> None:
    """Chooses each weight's matmul and packing. Call it before loading, which then rounds them one at a time.

    Args:
        matmul: The device's. The native and integer ones take `[outputs, inputs]`, and give the weight no gradient.
        quantization: The config field of that name. It is for the weights that the checkpoint has not quantised.
        schemes: Those of the tensors that it has, from `stored_schemes`.
    """
    model.quantization = quantization
    for weight in weights_of(model):
        published = published_packing(weight.layout, schemes) if _is_plain_matrix(weight.layout) else None
        in_floats = weight.layout.channels is not None and not _has_codes(weight.layout, schemes)
        packing = _ROUNDINGS[quantization](weight.layout) if in_floats else published
        layout = dataclasses.replace(weight.layout, packing=packing, published=published is not None)
        # The integer matmul is only for weights that XLA would otherwise write out, and that it can take as they are.
        if layout.projected and (matmul is Matmul.NATIVE or (matmul is Matmul.INTEGER and packing == INT8)):
            layout = layout.outputs_first(matmul)
        in_strips = matmul is Matmul.NATIVE and packing is not None and _cpp_takes(packing)
        _redeclare(weight, dataclasses.replace(layout, in_strips=in_strips))


def _cpp_takes(packing: Packing) -> bool:
    return Strips.takes(packing) and native_library("quantized").problem is None


def _has_codes(layout: Layout, schemes: Mapping[str, Scheme]) -> bool:
    return bool(schemes) and any(name in schemes for name in layout.tensors())


def report_dequantized(model: Model, schemes: Mapping[str, Scheme]) -> None:
    """Warns if matrices that the checkpoint has quantised take much of the model's memory in floats."""
    widened = [w for w in weights_of(model) if not w.layout.published and _has_codes(w.layout, schemes)]
    if (size := bytes_of(widened)) > _NOTABLE_SHARE * model.weight_bytes:
        logger.warning(
            "%d MiB of the checkpoint's quantised weights are held in floats, such as %s. A matrix stays packed only "
            "if all its fused parts and experts have one scheme, and its groups suit the sharding",
            size >> 20,
            next(iter(max(widened, key=lambda weight: bytes_of([weight])).layout.tensors())),
        )


def round_activations(models: Sequence[Model]) -> None:
    """Gives every weight of integers the C++ matmul with integer dot products. Call it after `choose_storage`."""
    weights = [weight for model in models for weight in weights_of(model)]
    integers = [weight for weight in weights if weight.layout.packing and weight.layout.packing.is_integer]
    for weight in integers:
        _require_whole_blocks(weight.layout, "activation_dtype='int8'", "leave out activation_dtype")
    if not (chosen := [weight for weight in integers if weight.layout.in_strips]):
        raise InvalidArgumentError(
            "activation_dtype='int8' needs weights of integers, with scales by channel or by groups of a multiple of "
            f"{BLOCK}; set quantization to 'int8' or 'int4', or leave out activation_dtype"
        )
    for weight in chosen:
        _redeclare(weight, dataclasses.replace(weight.layout, rounds_activations=True))
    # A last bit of a float product, such as a router's, can move a value to the next integer. None follows the LM head.
    for weight in weights:
        if weight.layout.native and weight.layout.packing is None and not _spans_vocabulary(weight.layout):
            _redeclare(weight, dataclasses.replace(weight.layout, invariant=True))


def _spans_vocabulary(layout: Layout) -> bool:
    return any(axis.name == "vocab" for axis in layout.axes)


def _require_whole_blocks(layout: Layout, setting: str, instead: str) -> None:
    """Raises if a shard would start inside a block of inputs, since sharding would then change the rounding."""
    assert layout.channels is not None
    if layout.channels.ways > 1 and layout.channels.local_length % BLOCK:
        raise InvalidArgumentError(
            f"{setting} rounds {BLOCK} inputs together, but {layout.channels.ways} devices would each hold "
            f"{layout.channels.local_length} inputs of {next(iter(layout.tensors()))}; "
            f"shard it fewer ways, or {instead}"
        )


def published_packing(layout: Layout, schemes: Mapping[str, Scheme]) -> Packing | None:
    """The packing that holds all of a weight's tensors exactly as they are stored. None if there is no such one."""
    assert layout.channels is not None
    found = {schemes.get(name) for name in layout.tensors()} if schemes else set()
    packings = {scheme and _packing_for(scheme, layout.channels.local_length) for scheme in found}
    return packings.pop() if len(packings) == 1 else None


def _packing_for(scheme: Scheme, inputs: int) -> Packing | None:
    """Its group divides both the scheme's and a device's `inputs`, so that no group straddles a block or a shard."""
    group = math.gcd(scheme.inputs or inputs, inputs)
    packing = Packing(scheme.format, None if group == inputs else group, scheme.has_zeros)
    if group < _SMALLEST_GROUP or (packing.bits == 4 and group % 2) or (scheme.has_zeros and not packing.is_integer):
        return None
    return packing


def _is_plain_matrix(layout: Layout) -> bool:
    return layout.channels is not None and layout.pattern in _MATRIX_PATTERNS and not any(layout.padding)


def is_published(model: nnx.Module) -> bool:
    """Whether it holds any of a quantised checkpoint's codes."""
    return any(weight.layout.published for weight in weights_of(model))


def held_schemes(model: nnx.Module) -> dict[str, Scheme]:
    """Schemes with which `choose_storage` gives another model the published packings that this one has."""
    return {
        name: Scheme(packing.format, 1, packing.group, packing.has_zeros)
        for weight in weights_of(model)
        if weight.layout.published and (packing := weight.layout.packing)
        for name in weight.layout.tensors()
    }


def _redeclare(weight: Weight, layout: Layout) -> None:
    storage, dtype = Storage.of(layout), weight.dtype
    weight.set_metadata("layout", layout)
    weight.set_raw_value(storage.shapes(layout, dtype) if storage else jax.ShapeDtypeStruct(layout.shape, dtype))


def _int4_packing(layout: Layout) -> Packing:
    """A vocabulary's rows lose too much in 4 bits, so embedding tables and the LM head get 8."""
    assert layout.channels is not None and INT4.group is not None
    if _spans_vocabulary(layout) or layout.channels.length % INT4.group:
        return INT8
    _require_whole_blocks(layout, "quantization='int4'", "use quantization='int8'")
    return INT4


_ROUNDINGS: dict[str | None, Callable[[Layout], Packing | None]] = {
    None: lambda layout: None,
    "int8": lambda layout: INT8,
    "int4": _int4_packing,
}
