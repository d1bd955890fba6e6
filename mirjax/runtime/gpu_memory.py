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
    """The memory fraction that the user set in JAX's environment variables, if any."""
    return next(filter(None, map(os.environ.get, _FRACTION_VARIABLES)), None)


@contextlib.contextmanager
def claiming(utilization: float | None) -> Iterator[None]:
    """If JAX initialises in this block, it preallocates this share of each GPU: by default 90%, not JAX's 75%.

    The user's environment variables take precedence. Ours is set only within the block, so child processes do not
    inherit it.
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
    """An NVIDIA GPU's total memory, from the driver, since JAX reports only its own share. None for another GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    handle, total = ctypes.c_int(), ctypes.c_size_t()
    failed = driver.cuDeviceGet(ctypes.byref(handle), device.local_hardware_id)
    failed = failed or driver.cuDeviceTotalMem_v2(ctypes.byref(total), handle)
    return None if failed else total.value
