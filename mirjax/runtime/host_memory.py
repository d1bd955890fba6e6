"""How much of the host's memory is free, counting what arrays have been promised and have not yet taken."""

import ctypes
import mmap
import sys
import weakref
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

_MADV_POPULATE_WRITE = 23
_promises: weakref.WeakSet["Promise"] = weakref.WeakSet()


class Promise:
    """The memory of CPU arrays that were made by `lazy_zeros`, and are updated in place.

    Linux maps it only on first use, and calls it free until then. Keep this for as long as the arrays.
    """

    def __init__(self, arrays: Any) -> None:
        leaves = jax.tree.leaves(arrays) if sys.platform == "linux" else []
        buffers = [shard.data for array in leaves for shard in array.addressable_shards]
        self._ranges = [_whole_pages(buffer.unsafe_buffer_pointer(), buffer.nbytes) for buffer in buffers]
        _promises.add(self)

    def unmapped_bytes(self) -> int:
        """A page that has only been read counts as mapped, though it takes no memory until it is written."""
        total = 0
        for start, size in self._ranges:
            mapped = np.ones(size.value // mmap.PAGESIZE, np.uint8)
            ctypes.CDLL(None).mincore(start, size, ctypes.c_void_p(mapped.ctypes.data))
            total += int(np.count_nonzero(~mapped & 1)) * mmap.PAGESIZE
        return total

    def fulfil(self) -> None:
        """Maps all of it now, so that no step waits for that. Before Linux 5.14 that fails, and the promise stands."""
        self._ranges = [pages for pages in self._ranges if ctypes.CDLL(None).madvise(*pages, _MADV_POPULATE_WRITE)]


def _whole_pages(address: int, size: int) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    skipped = -address % mmap.PAGESIZE
    return ctypes.c_void_p(address + skipped), ctypes.c_size_t(max(size - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE)


def total_host_bytes() -> int:
    return min(psutil.virtual_memory().total, _container_limit())


def free_host_bytes() -> int:
    free = min(psutil.virtual_memory().available, _container_limit() - psutil.Process().memory_info().rss)
    return free - sum(promise.unmapped_bytes() for promise in list(_promises))


def _container_limit() -> int:
    """The memory of a container, which psutil does not see. Elsewhere there is no limit."""
    try:
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return sys.maxsize
