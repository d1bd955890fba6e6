"""The head of a sequence classifier, such as a reward model or a reranker.

It reads one hidden state of each prompt, so it runs on the host and is no part of the model. That lets an adapter bring
its own, with any number of labels, and keeps it out of the fingerprint, since no K or V depends on it.
"""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import safetensors.numpy
from jaxtyping import Float


class ClassifierSpec(NamedTuple):
    """The layers of a family's `ForSequenceClassification` head. The defaults are every decoder's.

    Attributes:
        modules: Its linear layers in order, with tanh between them. All but the last keep the hidden size.
        bias: Each of them has a bias.
        first_token: It reads the first token, and not the last that is no padding.
    """

    modules: tuple[str, ...] = ("score",)
    bias: bool = False
    first_token: bool = False

    @property
    def output(self) -> str:
        """The name of the tensor that has a row for each label."""
        return f"{self.modules[-1]}.weight"

    @property
    def names(self) -> list[str]:
        return list(self.shapes(0, 0))

    def shapes(self, width: int, labels: int) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor, by its name."""
        shapes: dict[str, tuple[int, ...]] = {}
        for module in self.modules:
            outputs = labels if module == self.modules[-1] else width
            shapes[f"{module}.weight"] = outputs, width
            if self.bias:
                shapes[f"{module}.bias"] = (outputs,)
        return shapes

    def fits(self, shapes: Mapping[str, tuple[int, ...]], width: int) -> bool:
        """Whether tensors of these names and shapes are such a head, with any number of labels."""
        labels, *_ = shapes.get(self.output) or (0,)
        return labels > 0 and shapes == self.shapes(width, labels)


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """A head with its `tensors`, which are float32 whatever the engine's dtype."""

    spec: ClassifierSpec
    tensors: Mapping[str, np.ndarray] = dataclasses.field(repr=False)

    @staticmethod
    def from_bytes(spec: ClassifierSpec, data: bytes) -> "Classifier":
        return Classifier(spec, safetensors.numpy.load(data))

    def to_bytes(self) -> bytes:
        return safetensors.numpy.save(dict(self.tensors))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()[:32]

    @property
    def num_labels(self) -> int:
        return len(self.tensors[self.spec.output])

    def __call__(self, state: Float[np.ndarray, " width"]) -> Float[np.ndarray, " labels"]:
        x = state.astype(np.float32)
        for module in self.spec.modules:
            # `@` would wake BLAS's threads, which then spin on the cores that the next step needs.
            x = np.einsum("oi,i->o", self.tensors[f"{module}.weight"], x) + self.tensors.get(f"{module}.bias", 0)
            if module != self.spec.modules[-1]:
                x = np.tanh(x)
        return x
