"""Which of a model's quantised `Linear`s take a Pallas kernel, and the switch that gives it to them."""

import dataclasses

import jax.numpy as jnp
from flax import nnx

from mirjax.models.weight import Matmul, MatmulBackend, Weight, weights_of
from mirjax_kernels.grouped.weights import GroupedShape
from mirjax_kernels.quantized.selection import QUANTIZED_MATMUL
from mirjax_kernels.quantized.xla import reads_in_place


def kernel_shape(weight: Weight) -> GroupedShape | None:
    """One device's matrix, if it is quantised and XLA would not read it in place."""
    layout = weight.layout
    if layout.packing is None or not layout.projected or layout.matmul is not Matmul.FLOAT:
        return None
    if layout.channels.axis == -1 or reads_in_place(layout.packing):
        return None
    inputs, outputs = layout.local_shape[-2:]
    return GroupedShape(1, inputs, outputs, jnp.dtype(weight.dtype), layout.packing)


def kernel_shapes(model: nnx.Module) -> list[GroupedShape]:
    return list(dict.fromkeys(filter(None, map(kernel_shape, weights_of(model)))))


def weights_on(backend: MatmulBackend, model: nnx.Module) -> list[tuple[Weight, GroupedShape]]:
    """The weights that a Pallas back end multiplies by. Any whose shape it does not support stay with `xla`."""
    name, interpret = backend
    if name in ("auto", "xla"):
        return []
    shapes = ((weight, kernel_shape(weight)) for weight in weights_of(model))
    return [
        (weight, shape)
        for weight, shape in shapes
        if shape is not None and not QUANTIZED_MATMUL.unsupported(name, shape, None, interpret=interpret)
    ]


def use_backend(model: nnx.Module, backend: MatmulBackend) -> None:
    """Names the back end in the layouts of its weights. Engines share loaded models, so do this to a program's copy."""
    for weight, _ in weights_on(backend, model):
        weight.set_metadata("layout", dataclasses.replace(weight.layout, backend=backend))
