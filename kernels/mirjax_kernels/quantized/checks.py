"""Checks that the arrays of a quantised weight belong together."""

import jax
import jax.numpy as jnp

from mirjax_kernels.quantized.weight import CODE_DTYPES, MXFP4_BLOCK, Quantized


def check_quantized(name: str, weight: Quantized) -> None:
    """Raises `ValueError` unless the codes, the scales and the zero points fit each other."""
    weight = jax.eval_shape(lambda weight: weight.plain(), weight)
    codes, scales, zeros = weight.codes, weight.scales, weight.zeros
    if codes.dtype not in CODE_DTYPES.values():
        raise ValueError(f"the codes of {name} must be int8, float8_e4m3fn or uint8, but are {codes.dtype}")
    if not _scales_fit(weight):
        which = "a float32 or bfloat16 scale for all, or for each equal group of an even number,"
        if weight.format == "mxfp4":
            which = f"a uint8 scale for each {MXFP4_BLOCK}"
        raise ValueError(
            f"{name} must have {which} of its {weight.inputs} inputs and each output, "
            f"but has {scales.dtype}{list(scales.shape)}"
        )
    if zeros is not None and not (weight.packing.is_integer and (zeros.shape, zeros.dtype) == (scales.shape, jnp.int8)):
        raise ValueError(
            f"the zero points of {name} must be int8{list(scales.shape)}, and only integer codes have any, "
            f"but they are {zeros.dtype}{list(zeros.shape)} for {weight.format}"
        )


def _scales_fit(weight: Quantized) -> bool:
    scales = weight.scales
    if scales.ndim < 2 or scales.shape[:-2] + scales.shape[-1:] != (*weight.shape[:-2], weight.outputs):
        return False
    groups = scales.shape[-2]
    if weight.format == "mxfp4":
        return weight.inputs % MXFP4_BLOCK == 0 and groups >= weight.inputs // MXFP4_BLOCK
    return scales.dtype in (jnp.float32, jnp.bfloat16) and (
        groups == 1 or (groups > 1 and weight.inputs % (2 * groups) == 0)
    )
