"""The sentence-transformers modules that follow pooling. Each maps one vector to another on the host, in float64."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy
from jaxtyping import Float

from mirjax.models import Settings
from mirjax.types.errors import CheckpointError

Vector = Float[np.ndarray, " width"]

_LAYER_NORM_EPSILON, _LEAST_NORM = 1e-5, 1e-12


def _sigmoid(x: Vector) -> Vector:
    return np.exp(-np.logaddexp(0, -x))


def _gelu(x: Vector) -> Vector:
    from scipy.special import erf

    return x * (1 + erf(x / math.sqrt(2))) / 2


# By the name of the class in torch.nn. sentence-transformers builds each with its default arguments.
ACTIVATIONS: dict[str, Callable[[Vector], Vector]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "LeakyReLU": lambda x: np.maximum(x, 0.01 * x),
    "ELU": lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    "GELU": _gelu,
    "SiLU": lambda x: x * _sigmoid(x),
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: np.logaddexp(0, x),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """`activation(weight @ x + bias)`, plus `residual @ x` if there is one."""

    weight: Float[np.ndarray, "outputs inputs"]
    bias: Vector
    activation: Callable[[Vector], Vector]
    residual: Float[np.ndarray, "outputs inputs"] | None

    @staticmethod
    def read(settings: Settings, file: Path) -> "Dense":
        """From the module's config and its safetensors."""
        shape = settings.integer("out_features"), settings.integer("in_features")
        named = str(settings.get("activation_function", "torch.nn.Tanh"))
        activation = ACTIVATIONS.get(named.rpartition(".")[2]) if named.startswith("torch.nn.") else None
        settings.require("activation_function", activation is not None, f"one of torch.nn's {', '.join(ACTIVATIONS)}")
        assert activation is not None

        shapes: dict[str, tuple[int, ...]] = {"linear.weight": shape}
        if settings.flag("bias", True):
            shapes["linear.bias"] = shape[:1]
        has_residual = settings.flag("use_residual")
        if has_residual and shape[0] != shape[1]:
            shapes["residual.weight"] = shape
        tensors = _read_tensors(file, shapes)
        residual = tensors.get("residual.weight", np.eye(*shape)) if has_residual else None
        return Dense(tensors["linear.weight"], tensors.get("linear.bias", np.zeros(shape[0])), activation, residual)

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def __call__(self, x: Vector) -> Vector:
        y = self.activation(self.weight @ x + self.bias)
        return y if self.residual is None else y + self.residual @ x


@dataclasses.dataclass(frozen=True, eq=False)
class LayerNorm:
    scale: Vector
    bias: Vector

    @staticmethod
    def read(settings: Settings, file: Path) -> "LayerNorm":
        """From the module's config and its safetensors."""
        tensors = _read_tensors(file, dict.fromkeys(("norm.weight", "norm.bias"), (settings.integer("dimension"),)))
        return LayerNorm(tensors["norm.weight"], tensors["norm.bias"])

    @property
    def inputs(self) -> int:
        return len(self.scale)

    def __call__(self, x: Vector) -> Vector:
        return (x - x.mean()) / math.sqrt(x.var() + _LAYER_NORM_EPSILON) * self.scale + self.bias


@dataclasses.dataclass(frozen=True)
class Normalize:
    """Scales a vector to length 1."""

    def __call__(self, x: Vector) -> Vector:
        return x / max(float(np.linalg.norm(x)), _LEAST_NORM)


Layer = Dense | LayerNorm | Normalize


def _read_tensors(file: Path, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    try:
        tensors = safetensors.numpy.load_file(file)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise CheckpointError(f"{file} is damaged or cut off ({error}); replace it with a whole copy") from error
    if (found := {name: tensor.shape for name, tensor in tensors.items()}) != shapes:
        raise CheckpointError(
            f"{file} holds {found!s:.200}, but the config.json beside it implies {shapes}; "
            "check that they belong together"
        )
    return {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
