"""How long a step takes: from a device's peak rates, or from steps that were measured."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from mirjax.simulation.presets import DeviceSpec, ModelSpec
from mirjax.simulation.steps import Step
from mirjax.types.errors import InvalidArgumentError

_COUNTS = Step._fields[:-1]


@runtime_checkable
class CostModel(Protocol):
    def seconds(self, step: Step) -> float:
        """The time that this work takes."""


@dataclasses.dataclass(frozen=True)
class Roofline:
    """The matrix products and attention each take the longer of their arithmetic and their memory traffic.

    `token_bytes` is what the KV cache stores for a token. By default its values have `value_bytes`, as the weights do.
    """

    model: ModelSpec
    device: DeviceSpec
    value_bytes: int = 2
    token_bytes: float | None = None

    def seconds(self, step: Step) -> float:
        model, device = self.model, self.device
        # Twice the bytes is taken to halve the arithmetic rate as well.
        flops = device.flops * device.flops_efficiency * 2 / self.value_bytes
        bandwidth = device.bandwidth * device.bandwidth_efficiency
        token_bytes = self.token_bytes or model.values_per_token * self.value_bytes
        products = max(
            2 * (step.tokens * model.layer_weights + step.samples * model.head_weights) / flops,
            step.trips * (model.layer_weights + model.head_weights) * self.value_bytes / bandwidth,
        )
        attention = max(
            4 * step.attended * model.layers * model.heads * model.head_dim / flops,
            step.read_tokens * token_bytes / bandwidth,
        )
        moves = token_bytes * (2 * step.copied_tokens / bandwidth + step.host_tokens / device.host_bandwidth)
        return device.step_overhead_s + products + attention + moves

    def __str__(self) -> str:
        return "roofline"


@dataclasses.dataclass(frozen=True)
class Fit:
    """A constant, and a price in seconds for each count of a `Step`.

    Attributes:
        prices: A count that was 0 in every measured step has none, and costs nothing.
        steps: How many steps were measured.
        median_error: The median, over those steps, of the error as a share of the measured time.
    """

    overhead_s: float
    prices: Mapping[str, float]
    steps: int
    median_error: float

    @staticmethod
    def of(steps: Iterable[Step]) -> "Fit":
        """Least squares with no negative price, so that more work never takes less time.

        The errors are relative: short decodes weigh as much as long prefills, and a step that was slow because it
        compiled adds at most 1 to the sum.
        """
        from scipy.optimize import nnls  # It takes longer to import than a small simulation takes to run.

        table = np.array([step for step in steps if step.seconds > 0 and any(step[:-1])], float)
        if len(table) <= len(_COUNTS):
            raise InvalidArgumentError(
                f"a fit needs at least {len(_COUNTS) + 1} steps with work and a time, but got {len(table)}; "
                "measure a longer run"
            )
        seen = np.flatnonzero(table[:, :-1].any(axis=0))
        shares = np.column_stack([np.ones(len(table)), table[:, seen]]) / table[:, -1:]
        # The counts span ten orders of magnitude, which the solver's tolerance does not.
        scales = np.linalg.norm(shares, axis=0)
        solution = nnls(shares / scales, np.ones(len(table)), maxiter=1000)[0] / scales
        prices = {_COUNTS[column]: float(price) for column, price in zip(seen, solution[1:], strict=True)}
        return Fit(float(solution[0]), prices, len(table), float(np.median(np.abs(shares @ solution - 1))))

    def seconds(self, step: Step) -> float:
        return self.overhead_s + sum(price * getattr(step, name) for name, price in self.prices.items())

    def __str__(self) -> str:
        unpriced = ", ".join(name for name in _COUNTS if name not in self.prices)
        note = f", no price for {unpriced}" if unpriced else ""
        return f"fit to {self.steps:,} steps, median error {self.median_error:.1%}{note}"
