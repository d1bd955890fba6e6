"""Counts the bytes that a Pallas call moves, which its HLO does not show.

Every Pallas back end has a function `copies`. It takes the op's arguments, with shapes in place of the large arrays and
NumPy values for those that steer the work, and a `device`, which need not be there. It runs the kernel's own planning,
and lists the copies between device memory and the cores, in the order of the grid.
"""

import collections
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Copy(NamedTuple):
    """One read or write of `bytes` bytes. Reads of the same bytes have the same `region`, and a write has None.

    `stored` is true of weights, the KV cache and recurrent state, and false of activations.
    """

    region: Hashable
    bytes: int
    stored: bool


class Traffic(NamedTuple):
    """Bytes to and from device memory, and the bytes of repeated reads that the cache `served`."""

    stored: int = 0
    activations: int = 0
    served: int = 0


def count(copies: Iterable[Copy], cache_bytes: int) -> Traffic:
    """Totals the traffic, with reads passing through an LRU cache of `cache_bytes`."""
    cached: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
    held, totals = 0, collections.Counter[str]()
    for region, size, stored in copies:
        if region in cached:
            cached.move_to_end(region)
            totals["served"] += size
            continue
        totals["stored" if stored else "activations"] += size
        if region is not None:
            cached[region] = size
            held += size
        while held > cache_bytes:
            held -= cached.popitem(last=False)[1]
    return Traffic(**totals)
