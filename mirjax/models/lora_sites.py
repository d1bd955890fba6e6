"""Where a LoRA adapter attaches: each projection in a decoder's blocks, under the names that PEFT gives its parts."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from flax import nnx

from mirjax.models.axes import Axis, Dimension, length
from mirjax.models.weight import Layout


@dataclasses.dataclass(frozen=True)
class LoraSite:
    """One matmul that adapters may change.

    Attributes:
        parts: The name and the outputs of each module that is fused into it. `{}` in a name is the layer's number.
        layout: That of its weight, whose stack of layers and whose sharding the adapters follow.
        experts: Set for a projection of routed experts. Each of them then has its own pair of factors.
        fused: How many matrices one part holds. PEFT multiplies the rank by this, as for experts' gate and up.
    """

    inputs: Dimension
    parts: tuple[tuple[str, Dimension], ...]
    layout: Layout
    experts: Axis | None = None
    fused: int = 1

    @staticmethod
    def of_matrix(layout: Layout) -> "LoraSite":
        """The site of a weight that is made of linear projections of one input."""
        inputs, outputs = (0, 1) if layout.input_major else (1, 0)
        parts = tuple((name.removesuffix(".weight"), dimensions[outputs]) for name, dimensions in layout.parts)
        return LoraSite(layout.parts[0][1][inputs], parts, layout)

    @property
    def layers(self) -> range | None:
        """The numbers of its layers, if they are stacked."""
        return next((axis for axis in self.layout.stack if isinstance(axis, range)), None)

    def modules(self, part: str) -> list[str]:
        """The names that a part has in each of its layers."""
        return [part] if self.layers is None else [part.format(number) for number in self.layers]

    def shapes(self, outputs: Dimension, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Those of A and of B, for one layer of a part."""
        experts = () if self.experts is None else (self.experts.count,)
        return (*experts, rank, length(self.inputs)), (*experts, length(outputs), rank)


class Adaptable(NamedTuple):
    """A module that applies whatever is in its attribute `lora`, with its sites."""

    module: Any
    sites: Sequence[LoraSite]


def adaptable_modules(model: nnx.Module) -> Iterator[Adaptable]:
    """Those in a decoder's blocks and its `layer_inputs`, always in the same order. Other models have none."""
    parts = list(getattr(model, "stacks", ()))
    if layer_inputs := getattr(model, "layer_inputs", None):
        parts.append(layer_inputs)
    for part in parts:
        for _, module in nnx.iter_modules(part):
            if sites := getattr(module, "lora_sites", ()):
                yield Adaptable(module, sites)


def lora_targets(model: nnx.Module) -> dict[str, tuple[LoraSite, Dimension]]:
    """The site and the outputs of every module that an adapter may change, by the module's name."""
    sites = (site for _, sites in adaptable_modules(model) for site in sites)
    return {name: (site, outputs) for site in sites for part, outputs in site.parts for name in site.modules(part)}
