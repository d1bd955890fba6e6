"""A LoRA adapter as a request carries it: an immutable value that is named by a hash of its contents."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
import safetensors.numpy
from jaxtyping import Float


class Factors(NamedTuple):
    """The change `b @ a` to one module's weight, in float32. `b` includes the adapter's scale."""

    a: Float[np.ndarray, "*experts rank inputs"]
    b: Float[np.ndarray, "*experts outputs rank"]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class LoraTensors:
    """Every module's `Factors`, or a head, as one safetensors file. A snapshot stores it once for all requests."""

    data: bytes = dataclasses.field(repr=False)

    def by_module(self) -> dict[str, Factors]:
        tensors = safetensors.numpy.load(self.data)
        modules = (name.removesuffix(".a") for name in tensors if name.endswith(".a"))
        return {module: Factors(tensors[f"{module}.a"], tensors[f"{module}.b"]) for module in modules}


class Lora(NamedTuple):
    """The scheduler reads only the `digest`, so run records and hand-overs leave the rest out.

    `classifier` is the head that was trained with it, which takes the place of the model's.
    """

    digest: bytes
    tensors: LoraTensors | None = None
    classifier: LoraTensors | None = None

    @staticmethod
    def of(modules: Mapping[str, Factors], classifier: bytes = b"") -> "Lora":
        tensors = {
            f"{module}.{name}": np.ascontiguousarray(factor, np.float32)
            for module, factors in modules.items()
            for name, factor in factors._asdict().items()
        }
        data = safetensors.numpy.save(tensors)
        digest = hashlib.sha256(data + classifier).digest()
        return Lora(digest, LoraTensors(data), LoraTensors(classifier) if classifier else None)

    def by_module(self) -> dict[str, Factors]:
        assert self.tensors is not None
        return self.tensors.by_module()
