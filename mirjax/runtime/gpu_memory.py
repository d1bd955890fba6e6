"""How much of a GPU's memory JAX claims, and how much the card has."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

DEFAULT_UTILIZATION = 0.9
FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_FRACTION_VARIABLES = FRACTION_VARIABLE, "XLA_CLIENT_MEM_FRACTION"
_ALLOCATOR_VARIABLES = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"


def user_set_fraction() -> str | None:
    """The value of JAX's own variable for its share."""
    return next(filter(None, map(os.environ.get, _FRACTION_VARIABLES)), None)


@contextlib.contextmanager
def claiming(utilization: float | None) -> Iterator[None]:
    """If JAX starts in this block, it claims this share of each GPU, and by default 90% in place of its own 75%.

    The user's own variables come first. Ours is set only for the block, so child processes do not inherit it.
    """
    user_set_allocator = any(map(os.environ.get, _ALLOCATOR_VARIABLES))
    if user_set_fraction() or (utilization is None and user_set_allocator):
        yield
        return
    os.environ[FRACTION_VARIABLE] = str(utilization or DEFAULT_UTILIZATION)
    try:
        yield
    finally:
        os.environ.pop(FRACTION_VARIABLE, None)


def card_bytes(device: Any) -> int | None:
    """All of an NVIDIA GPU's memory, from its driver, since JAX reports only its own share. None for another GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    handle, total = ctypes.c_int(), ctypes.c_size_t()
    failed = driver.cuDeviceGet(ctypes.byref(handle), device.local_hardware_id)
    failed = failed or driver.cuDeviceTotalMem_v2(ctypes.byref(total), handle)
    return None if failed else total.value
