"""Chooses the back end for a device and a shape, and says why."""

import concurrent.futures
import dataclasses
import functools
import importlib
import warnings
from typing import Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mirjax_kernels.attention.cases import random_case
from mirjax_kernels.attention.layout import AttentionShape, KeysOrValues, Pages, Queries, RaggedBatch, Sight

IMPLEMENTATIONS = ("xla", "native", "pallas_tpu", "pallas_gpu")
_PALLAS_FOR_PLATFORM = {"tpu": "pallas_tpu", "gpu": "pallas_gpu"}


class Backend(Protocol):
    """What the module of each implementation defines."""

    def unsupported_shape(self, shape: AttentionShape, *, interpret: bool) -> str | None:
        """Why it cannot run this shape with the installed jax, or None if it can."""

    def unsupported_device(self, device: jax.Device) -> str | None:
        """Why it cannot run on this device, or None if it can."""

    def attend(
        self,
        q: Queries,
        k: KeysOrValues,
        v: KeysOrValues,
        pages: Pages,
        batch: RaggedBatch,
        sight: Sight,
        *,
        page_offset: Int[Array, ""],
        scale: float,
        max_query_len: int,
        interpret: bool,
    ) -> tuple[Queries, Pages]:
        """Either op, with its arguments checked and its defaults filled in."""


@dataclasses.dataclass(frozen=True)
class Choice:
    """An implementation, and the reason that it was chosen."""

    name: str
    reason: str


def backend(name: str) -> Backend:
    """Imports on first use: Pallas is slow to import, and a CPU needs none of it."""
    return cast(Backend, importlib.import_module(f"mirjax_kernels.attention.{name}"))


def choose_implementation(
    name: str, shape: AttentionShape, *, device: jax.Device | None = None, interpret: bool = False
) -> Choice:
    """Resolves `auto` for `device` (the first by default), or checks an implementation that is named.

    A named one that cannot run raises `ValueError`. It is checked against a device only if one is given,
    since a program may be compiled for a device that is not there.
    """
    if name == "auto":
        return _automatic(shape, device or jax.devices()[0], interpret)
    if name not in IMPLEMENTATIONS:
        raise ValueError(f"unknown attention implementation {name!r}; use auto, {', '.join(IMPLEMENTATIONS)}")
    if reason := _unsupported(name, shape, device, interpret):
        raise ValueError(f"{name} cannot run here: {reason}; use 'auto' or 'xla'")
    return Choice(name, "it was asked for by name")


def _unsupported(name: str, shape: AttentionShape, device: jax.Device | None, interpret: bool) -> str | None:
    wrong_device = None if device is None or interpret else backend(name).unsupported_device(device)
    return wrong_device or backend(name).unsupported_shape(shape, interpret=interpret)


@functools.cache
def _automatic(shape: AttentionShape, device: jax.Device, interpret: bool) -> Choice:
    name = _PALLAS_FOR_PLATFORM.get(device.platform)
    if name is None:
        if reason := _unsupported("native", shape, device, interpret=False):
            return Choice("xla", f"native is not usable: {reason}")
        return Choice("native", "its C++ was compiled for this processor")
    try:
        # Tracing is local to a thread, so a new one runs the check for real even under the caller's jit.
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            small = dataclasses.replace(shape, requests=4, max_pages=-(-400 // shape.page_size))
            reason = _unsupported(name, shape, device, interpret)
            reason = reason or thread.submit(_disagreement, name, small, device, interpret).result()
    except Exception as error:  # Importing, compiling or running: xla serves whichever it was.
        reason = f"its check raised {type(error).__name__}: {error}"
    if reason:
        warnings.warn(f"attention falls back from {name} to xla: {reason}", RuntimeWarning, stacklevel=3)
        return Choice("xla", f"{name} is not usable: {reason}")
    return Choice(name, f"it supports this shape on {device.device_kind}, and agreed with xla on a small case")


@functools.cache
def _disagreement(name: str, shape: AttentionShape, device: jax.Device, interpret: bool) -> str | None:
    """Runs a mixed batch and a decode batch through `name` and `xla`, and says how they differ."""
    tolerance = max(1e-4, 8 * float(jnp.finfo(shape.dtype).eps))
    for spans in ([(1, 300), (70, 75), (0, 0), (19, 257)], [(1, 400), (1, 1), (1, 65)]):
        case = jax.device_put(_case(shape, spans), device)
        options = {"scale": shape.head_dim**-0.5, "max_query_len": max(spans)[0], "interpret": interpret}
        ours, theirs = (
            jax.jit(functools.partial(backend(each).attend, **options))(*case, page_offset=np.int32(0))
            for each in (name, "xla")
        )
        error = np.abs(np.asarray(ours[0], np.float32) - np.asarray(theirs[0], np.float32)).max()
        if not error <= tolerance:
            return f"its output differs from xla's by {error:.3g} on a small case"
        if not np.array_equal(np.asarray(ours[1], np.float32), np.asarray(theirs[1], np.float32), equal_nan=True):
            return "it writes other K and V than xla on a small case"
    return None


def _case(shape: AttentionShape, spans: list[tuple[int, int]]) -> tuple[object, ...]:
    """For `sink_attention`, it has every option at once."""
    if not shape.sink_attention:
        return *random_case(shape, spans, gap=1), Sight()
    firsts = {"first_keys": [270, 0, 0, 0], "first_writes": [0, 20, 0, 0]}
    q, *rest = random_case(shape, spans, gap=1, window=100, keep_tokens=4, **firsts)  # type: ignore[arg-type]
    return q, *rest, Sight(jnp.linspace(-2, 4, shape.heads), -jnp.asarray(q), window=100, keep_tokens=4)
