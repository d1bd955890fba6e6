"""Turns a user's values into Python's own: NumPy, JAX, torch and pandas scalars and arrays, and JSON's string keys."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

_PANDAS_MISSING = ("NAType", "NaTType")
_INTEGER_KEY = re.compile(r"-?[0-9]{1,18}")


def is_tensor(value: object) -> bool:
    """Whether it is torch's, which is known without importing torch."""
    return any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__)


def plain(value: Any) -> Any:
    """An array as a list, and an array's scalar as a Python one. Anything else is returned as it is."""
    if isinstance(value, type) or not hasattr(value, "tolist"):
        return value
    return value.tolist()


def plain_tree(value: Any) -> Any:
    """`plain` at every depth of dicts, lists and tuples."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {plain(key): plain_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_tree(item) for item in value]
    return value


def is_missing(value: Any) -> bool:
    """Whether it is a table's empty cell: None, NaN, or one of pandas' own marks."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in _PANDAS_MISSING


def integer_key(key: Any) -> Any:
    """A dict's key as an integer, if JSON has made a string of one."""
    key = plain(key)
    return int(key) if isinstance(key, str) and _INTEGER_KEY.fullmatch(key) else key


def is_integer(value: object) -> bool:
    value = _scalar(value)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def as_float(value: Any) -> float:
    """The value as a float, or NaN if it is no real number that a float can hold."""
    value = _scalar(value)
    try:
        return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.nan


def as_array(value: Any) -> np.ndarray:
    """On the host, in its own dtype. It may share the value's memory."""
    if not is_tensor(value):
        return np.asarray(value)
    import ml_dtypes

    tensor = value.detach().cpu()
    # torch hands NumPy only the dtypes that NumPy has by itself. float32 holds each of the others exactly.
    dtype = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return tensor.numpy() if dtype is None else tensor.float().numpy().astype(dtype)


def _scalar(value: Any) -> Any:
    return plain(value) if getattr(value, "ndim", None) == 0 else value
