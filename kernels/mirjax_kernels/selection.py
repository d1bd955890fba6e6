"""Chooses an op's back end for a device and a shape, and says why."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import jax

from mirjax_kernels import self_check

IMPLEMENTATIONS = ("xla", "native", "pallas_tpu", "pallas_gpu")
PALLAS_FOR_PLATFORM = {"tpu": "pallas_tpu", "gpu": "pallas_gpu"}


@dataclasses.dataclass(frozen=True)
class Choice:
    """An implementation, and the reason that it was chosen."""

    name: str
    reason: str


@dataclasses.dataclass(frozen=True)
class Op:
    """An op with several back ends, each a module of `package` that is named after its implementation.

    Every back end defines `unsupported_device(device)` and `unsupported_shape(shape, *, interpret)`, which say why it
    cannot run, or return None. A Pallas back end also defines `copies`; see `traffic.py`.

    Attributes:
        disagreement: `(implementation, shape, device, interpret)` runs small cases that take the same paths as `shape`
            does, and says how the results differ from the op's reference, or returns None.
    """

    name: str
    package: str
    implementations: tuple[str, ...]
    disagreement: Callable[[str, Any, jax.Device, bool], str | None]

    def backend(self, name: str) -> Any:
        """The back end's module, imported lazily: Pallas is slow to import, and a CPU needs none of it."""
        return importlib.import_module(f"{self.package}.{name}")

    def choose(
        self, name: str, shape: Hashable, *, device: jax.Device | None = None, interpret: bool = False
    ) -> Choice:
        """Resolves `auto` for `device` (the first by default), or checks an implementation that is named.

        A named one that cannot run raises `ValueError`. It is checked against a device only if one is given,
        since a program may be compiled for a device that is not there.
        """
        if name == "auto":
            return _automatic(self, shape, device or jax.devices()[0], interpret)
        if name not in self.implementations:
            known = ", ".join(self.implementations)
            raise ValueError(f"unknown {self.name} implementation {name!r}; use auto, {known}")
        if reason := self.unsupported(name, shape, device, interpret=interpret):
            raise ValueError(f"{name} cannot run here: {reason}; use 'auto' or 'xla' for {self.name}")
        return Choice(name, "it was asked for by name")

    def unsupported(self, name: str, shape: Hashable, device: jax.Device | None, *, interpret: bool) -> str | None:
        """Why a back end cannot run this shape on this device, or None if it can."""
        if name not in self.implementations:
            return f"{self.name} has no such back end"
        backend = self.backend(name)
        wrong_device = None if device is None or interpret else backend.unsupported_device(device)
        return wrong_device or backend.unsupported_shape(shape, interpret=interpret)


@functools.cache
def _automatic(op: Op, shape: Hashable, device: jax.Device, interpret: bool) -> Choice:
    name = PALLAS_FOR_PLATFORM.get(device.platform)
    if name is None:
        if reason := op.unsupported("native", shape, device, interpret=False):
            return Choice("xla", f"native is not usable: {reason}")
        return Choice("native", "its C++ was compiled for this processor")
    if name not in op.implementations:
        return Choice("xla", f"{op.name} has no Pallas kernel for a {device.platform.upper()}")
    try:
        reason = op.unsupported(name, shape, device, interpret=interpret)
    except Exception as error:  # Pallas is experimental, so another jax may fail even to import it.
        reason = f"loading it raised {type(error).__name__}: {error}"
    if not reason and device.client.runtime_type == "compile_only_runtime":
        return Choice(name, f"it supports this shape on {device.device_kind}, where a start will first check it")
    check = functools.partial(op.disagreement, name, shape, device, interpret)
    if reason := reason or self_check.run(f"{op.name}-{name}", device, check):
        warnings.warn(f"{op.name} falls back from {name} to xla: {reason}", RuntimeWarning, stacklevel=4)
        return Choice("xla", f"{name} is not usable: {reason}")
    return Choice(name, f"it supports this shape on {device.device_kind}, and passed its self-check")
