"""Converts NumPy, JAX, torch and pandas scalars and arrays, and JSON's string keys, to plain Python values."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_PANDAS_MISSING = ("NAType", "NaTType")
_INTEGER_KEY = re.compile(r"-?[0-9]{1,18}")


def is_tensor(value: object) -> bool:
    """Whether the value is a torch tensor. It does not import torch."""
    return any(kind.__module__ == "torch" and kind.__name__ == "Tensor" for kind in type(value).__mro__)


def plain(value: Any) -> Any:
    """Converts an array to a list, and an array scalar to a Python scalar. Anything else is returned unchanged."""
    if isinstance(value, type) or not hasattr(value, "tolist"):
        return value
    return value.tolist()


def plain_tree(value: Any) -> Any:
    """Applies `plain` at every depth of dicts, lists and tuples."""
    value = plain(value)
    if isinstance(value, Mapping):
        return {plain(key): plain_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_tree(item) for item in value]
    return value


def as_tuple(value: Any) -> tuple[Any, ...]:
    """A sequence's items, a single value alone, or nothing for None."""
    if value is None:
        return ()
    value = plain(value)
    return tuple(map(plain, value)) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else (value,)


def is_missing(value: Any) -> bool:
    """Whether the value is a table's empty cell: None, NaN, or pandas' `NA` or `NaT`."""
    return value is None or (isinstance(value, float) and math.isnan(value)) or type(value).__name__ in _PANDAS_MISSING


def integer_key(key: Any) -> Any:
    """Converts a key such as "5", which is how JSON writes an integer key, to an integer."""
    key = plain(key)
    return int(key) if isinstance(key, str) and _INTEGER_KEY.fullmatch(key) else key


def is_integer(value: object) -> bool:
    """Whether the value is an integer, or an array scalar that holds one. A bool does not count."""
    if type(value) is int:  # A trace has millions, and the general test is slow.
        return True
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
    """Converts any array or tensor to a NumPy array of the same dtype. It may share the value's memory."""
    if not is_tensor(value):
        return np.asarray(value)
    import ml_dtypes

    tensor = value.detach().cpu()
    # torch converts only NumPy's built-in dtypes. The others, such as bfloat16, pass exactly through float32.
    dtype = getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch."), None)
    return tensor.numpy() if dtype is None else tensor.float().numpy().astype(dtype)


def _scalar(value: Any) -> Any:
    return plain(value) if getattr(value, "ndim", None) == 0 else value
