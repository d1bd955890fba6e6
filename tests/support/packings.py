"""The packings of quantised weights that the kernels' tests go through."""

from mirjax_kernels.quantized.weight import INT4, INT8, MXFP4, Packing

COMMON = {
    "int8": INT8,
    "mxfp4": MXFP4,
    "int4": INT4,
    "awq": Packing("int4", 128, has_zeros=True),
    "fp8 by block": Packing("fp8", 128),
}
RARE = {
    "fp8": Packing("fp8"),
    "int4 by channel": Packing("int4", scale_dtype="bfloat16"),
    "int4 by channel with zeros": Packing("int4", has_zeros=True),
    "int4 by 64": Packing("int4", 64),
    "int8 with zeros": Packing("int8", has_zeros=True),
    "int8 by 16 with zeros": Packing("int8", 16, has_zeros=True, scale_dtype="bfloat16"),
}
PACKINGS = {"float": None, **COMMON, **RARE}


def is_exact(packing, dtype):
    """Whether no weight is rounded to `dtype`. Scales by channel go on the sums, and MXFP4's are powers of 2."""
    return packing is None or packing.group is None or packing == MXFP4 or dtype == "float32"
