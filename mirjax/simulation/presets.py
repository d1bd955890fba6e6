"""The sizes of some models and the speeds of some devices."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

from mirjax.types.checks import Checks, suggestion
from mirjax.types.errors import InvalidArgumentError

_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """A dense decoder with a gated MLP. Norms and biases are too small to count."""

    name: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    tied_embeddings: bool = False

    def __post_init__(self) -> None:
        for name in ("layers", "width", "mlp_width", "heads", "kv_heads", "head_dim", "vocab", "context"):
            Checks(self).integer(name, 1)
        Checks(self).flag("tied_embeddings")

    @property
    def layer_weights(self) -> int:
        """The weights that every token is multiplied by."""
        return self.layers * self.width * (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_width)

    @property
    def head_weights(self) -> int:
        """The weights that only a sampled position is multiplied by."""
        return self.width * self.vocab

    @property
    def weights(self) -> int:
        return self.layer_weights + self.head_weights * (1 if self.tied_embeddings else 2)

    @property
    def values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim


@dataclasses.dataclass(frozen=True)
class DeviceSpec:
    """One accelerator.

    Attributes:
        platform: `cpu`, `gpu` or `tpu`; it picks the config's defaults.
        flops: The peak rate of dense 16-bit matrix products.
        bandwidth: The peak rate of its memory, in bytes a second.
        host_bandwidth: The rate of copies to and from the host, in bytes a second.
        flops_efficiency, bandwidth_efficiency: The shares of the peaks that a step reaches.
        step_overhead_s: The host's time for one step.
    """

    name: str
    platform: str
    memory_bytes: float
    flops: float
    bandwidth: float
    host_bandwidth: float
    flops_efficiency: float = 0.6
    bandwidth_efficiency: float = 0.8
    step_overhead_s: float = 1e-3

    def __post_init__(self) -> None:
        check = Checks(self)
        check.choice("platform", ("cpu", "gpu", "tpu"))
        for name in ("memory_bytes", "flops", "bandwidth", "host_bandwidth"):
            check.number(name, 0, above=True)
        for name in ("flops_efficiency", "bandwidth_efficiency"):
            check.number(name, 0, 1, above=True)
        check.number("step_overhead_s", 0)

    def times(self, count: int) -> "DeviceSpec":
        """`count` of these devices as one, as if sharding were even and communication free."""
        totals = {
            name: getattr(self, name) * count for name in ("memory_bytes", "flops", "bandwidth", "host_bandwidth")
        }
        return self if count == 1 else dataclasses.replace(self, name=f"{count} x {self.name}", **totals)


MODELS = {
    model.name: model
    for model in (
        ModelSpec("llama-3.1-8b", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
        ModelSpec("llama-3.1-70b", 80, 8192, 28672, 64, 8, 128, 128256, 131072),
        ModelSpec("llama-3.2-1b", 16, 2048, 8192, 32, 8, 64, 128256, 131072, tied_embeddings=True),
        ModelSpec("llama-3.2-3b", 28, 3072, 8192, 24, 8, 128, 128256, 131072, tied_embeddings=True),
        ModelSpec("qwen3-8b", 36, 4096, 12288, 32, 8, 128, 151936, 40960),
        ModelSpec("smollm2-135m", 30, 576, 1536, 9, 3, 64, 49152, 8192, tied_embeddings=True),
    )
}

DEVICES = {
    device.name: device
    for device in (
        DeviceSpec("h100", "gpu", 80 * _GIB, flops=989e12, bandwidth=3350e9, host_bandwidth=50e9),
        DeviceSpec("a100", "gpu", 80 * _GIB, flops=312e12, bandwidth=2039e9, host_bandwidth=25e9),
        DeviceSpec("v5e", "tpu", 16 * _GIB, flops=197e12, bandwidth=819e9, host_bandwidth=12e9),
        DeviceSpec("v6e", "tpu", 32 * _GIB, flops=918e12, bandwidth=1640e9, host_bandwidth=25e9),
    )
}

Spec = TypeVar("Spec", ModelSpec, DeviceSpec)


def find_preset(what: str, given: str | Spec, kind: type[Spec], presets: Mapping[str, Spec]) -> Spec:
    if isinstance(given, kind):
        return given
    name = str(given).lower()
    if name not in presets:
        raise InvalidArgumentError(
            f"the simulator has no {what} {given!r}; {suggestion(name, presets)} (or pass a {kind.__name__})"
        )
    return presets[name]
