"""How an engine's LoRA adapters lie on the devices, and how a step binds them to the model's layers.

Every projection of the blocks has a stack of A and one of B for each of its parts, with a slot for each adapter. An
adapter of a lower rank, or with fewer targets, is padded with zeros. So the shapes never change, and nothing compiles.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Int

from mirjax.config import ResolvedConfig
from mirjax.fusion_barrier import fusion_barrier
from mirjax.models import Model
from mirjax.models.axes import Dimension, indices, local_length
from mirjax.models.layers.core import Hidden
from mirjax.models.layers.lora import TokenLoras
from mirjax.models.lora_sites import LoraSite, adaptable_modules
from mirjax.runtime.mesh import Grid
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.lora import Factors
from mirjax_kernels import ExpertLoras, LoraRows, LoraWeights, add_lora, native_library

# By default, the routed experts can have adapters if that takes at most so much of a device.
_MOST_EXPERT_BYTES = 2**28
# Up to this sum of all the slots' ranks, an accelerator multiplies by every slot sooner than it sorts rows into groups.
_MOST_DENSE_RANKS = 512


@dataclasses.dataclass(frozen=True)
class LoraLayout:
    """The adapters' slots. Replicas may share experts, so every device has the slots of all replicas.

    Attributes:
        preferred: The best implementation of `add_lora` for the device.
    """

    sites: tuple[LoraSite, ...]
    slots: int
    rank: int
    dtype: np.dtype
    preferred: str
    deterministic: bool

    @staticmethod
    def of(config: ResolvedConfig, model: Model) -> "LoraLayout":
        sites = tuple(site for _, sites in adaptable_modules(model) for site in sites)
        slots, rank = config.lora_slots * model.split.replicas, config.max_lora_rank
        preferred = "native" if model.embedding.layout.native else "xla"
        if config.platform != "cpu" and slots * rank <= _MOST_DENSE_RANKS and not config.deterministic:
            preferred = "dense"
        whole = LoraLayout(sites, slots, rank, jnp.dtype(config.dtype), preferred, config.deterministic)
        without_experts = dataclasses.replace(whole, sites=tuple(site for site in sites if site.experts is None))
        if config.lora_experts is None:
            return whole if whole.bytes - without_experts.bytes <= _MOST_EXPERT_BYTES else without_experts
        return whole if config.lora_experts else without_experts

    @property
    def implementation(self) -> str:
        """Only a step with adapters asks, since this may compile the C++."""
        return "xla" if self.preferred == "native" and native_library("lora").problem else self.preferred

    @property
    def fenced(self) -> bool:
        """Whether the compiler may fuse nothing with an adapter, so that it changes no bit of a row that has none."""
        return self.deterministic and self.implementation != "native"  # Nothing fuses with a C++ kernel anyway.

    @property
    def bytes(self) -> int:
        """On one device."""
        blocks = jax.tree.leaves([self.blocks(site, self.slots) for site in self.sites])
        return sum(math.prod(block.shape) for block in blocks) * self.dtype.itemsize

    @property
    def num_arrays(self) -> int:
        return sum(1 + len(site.parts) for site in self.sites)

    def blocks(self, site: LoraSite, slots: int) -> LoraWeights:
        """The shapes of one device's part of a site."""
        split, rank = site.layout.split, self.rank * site.fused
        layers = () if site.layers is None else (len(site.layers),)
        leading = *layers, *(() if site.experts is None else (site.experts.local_count(split),)), slots
        a = jax.ShapeDtypeStruct((*leading, local_length(site.inputs, split), len(site.parts) * rank), self.dtype)
        b = (jax.ShapeDtypeStruct((*leading, rank, local_length(size, split)), self.dtype) for _, size in site.parts)
        return LoraWeights._make((a, tuple(b)))

    def shapes(self, grid: Grid, slots: int | None = None) -> tuple[Any, ...]:
        """The global shapes and shardings of all the arrays, in the order that a step takes them."""
        return tuple(
            jax.ShapeDtypeStruct(
                (site.layout.num_shards * block.shape[0], *block.shape[1:]),
                block.dtype,
                sharding=NamedSharding(grid.mesh, site.layout.spec),
            )
            for site in self.sites
            for block in jax.tree.leaves(self.blocks(site, slots or self.slots))
        )

    def require_fit(self, modules: Mapping[str, Factors]) -> None:
        """Raises unless a slot can hold an adapter that fits the model."""
        sites = {name: site for site in self.sites for part, _ in site.parts for name in site.modules(part)}
        if outside := modules.keys() - sites.keys():
            raise InvalidArgumentError(
                f"the adapter changes the routed experts {min(outside)}, for which this engine reserves no memory; "
                "build it with lora_experts=True"
            )
        if (rank := max(-(-a.shape[-2] // sites[name].fused) for name, (a, _) in modules.items())) > self.rank:
            raise InvalidArgumentError(
                f"the adapter has rank {rank}, but max_lora_rank is {self.rank}; build the engine with "
                f"max_lora_rank={rank}"
            )
        largest = max(np.abs(factor).max() for factors in modules.values() for factor in factors)
        if not largest <= float(jnp.finfo(self.dtype).max):
            raise InvalidArgumentError(f"the adapter has the value {largest:g}, which overflows {self.dtype}; check it")

    def pack_adapter(self, modules: Mapping[str, Factors]) -> list[np.ndarray]:
        """One slot's contents on the host, in the order of `shapes`."""

        def stacked(site: LoraSite, part: str, outputs: Dimension) -> Factors:
            names = site.modules(part)
            shapes = site.shapes(outputs, self.rank * site.fused)
            a, b = (np.zeros((len(names), *shape), np.float32) for shape in shapes)
            for layer, name in enumerate(names):
                if name in modules:
                    rank = modules[name].a.shape[-2]
                    a[layer, ..., :rank, :], b[layer, ..., :rank] = modules[name]
            return Factors(a[0], b[0]) if site.layers is None else Factors(a, b)

        return jax.tree.leaves(
            [self.pack(site, [stacked(site, *part) for part in site.parts], np) for site in self.sites]
        )

    def pack(self, site: LoraSite, parts: Sequence[Any], xp: Any, slots: int = 1) -> LoraWeights:
        """A site's global arrays, with one adapter in the first of so many slots. `xp` is NumPy or JAX's NumPy.

        Each of the `parts` is None, or A and the scaled B as PEFT has them, stacked over the site's layers.
        """
        rank, layers = self.rank * site.fused, () if site.layers is None else (len(site.layers),)
        full = []
        for given, (_, outputs) in zip(parts, site.parts, strict=True):
            a, b = given or (xp.zeros((*layers, *shape), xp.float32) for shape in site.shapes(outputs, rank))
            full.append((_padded(xp, a, -2, rank), _padded(xp, b, -1, rank), outputs))

        def block(shard: int, factor: Any, axis: int, dimension: Dimension) -> Any:
            factor = _taken(xp, factor, axis, indices(dimension, site.layout.split, shard))
            if site.experts is not None:
                factor = _taken(xp, factor, -3, site.experts.indices(site.layout.split, shard))
            return _padded(xp, factor.swapaxes(-1, -2)[..., None, :, :].astype(self.dtype), -3, slots)

        shards = [
            LoraWeights(
                xp.concatenate([block(shard, a, -1, site.inputs) for a, _, _ in full], -1),
                tuple(block(shard, b, -2, outputs) for _, b, outputs in full),
            )
            for shard in range(site.layout.num_shards)
        ]
        return jax.tree.map(lambda *blocks: xp.concatenate(blocks), *shards)

    def bind(self, model: Model, arrays: Sequence[Array], adapters: Int[Array, " tokens"]) -> None:
        """Makes the model's layers apply to each token the adapter in its slot, or with -1 none."""
        structure: Any = jax.tree.structure([self.blocks(site, self.slots) for site in self.sites])
        weights = dict(zip(self.sites, structure.unflatten(arrays), strict=True))
        rows = LoraRows.of(adapters, self.slots)
        for module, (site, *others) in list(adaptable_modules(model)):
            if site.experts is None:
                module.lora = nnx.data(_LinearLoras(_Bound(self, weights[site], rows), site.layers))
            elif site in weights:
                module.lora = _ExpertLoras(ExpertLoras(adapters, *map(weights.get, (site, *others))))


@dataclasses.dataclass(frozen=True, eq=False)
class _Bound:
    """One site's adapters and a step's rows. It is no pytree, so a scan over layers leaves it whole."""

    layout: LoraLayout
    weights: LoraWeights
    rows: LoraRows


class _LinearLoras(nnx.Module):
    """A `Linear`'s `lora` in a step. A scan over layers slices only `layer`, and the kernel indexes the stacks."""

    def __init__(self, bound: _Bound, layers: range | None) -> None:
        self._bound = bound
        self.layer = None if layers is None else nnx.Variable(jnp.arange(len(layers)))

    def add(self, y: Hidden, x: Hidden, dtype: np.dtype) -> Hidden:
        bound, layer = self._bound, None if self.layer is None else self.layer[...]
        fence = fusion_barrier if bound.layout.fenced else lambda same: same
        options = {"layer": layer, "implementation": bound.layout.implementation}
        return fence(add_lora(y, fence(x), bound.weights, bound.rows, **options))

    def matrices(self, tokens: int, dtype: np.dtype) -> TokenLoras:
        a, (b,) = self._bound.weights
        if self.layer is not None:
            a, b = a[self.layer[...]], b[self.layer[...]]
        return TokenLoras(a, b, self._bound.rows.adapters, fusion_barrier)


@dataclasses.dataclass(frozen=True, eq=False)
class _ExpertLoras:
    """A `Mixture`'s `lora` in a step. It is no pytree, so a scan over layers leaves it whole."""

    loras: ExpertLoras

    def for_experts(self, tokens: int, dtype: np.dtype) -> ExpertLoras:
        return self.loras


def _padded(xp: Any, array: Any, axis: int, size: int) -> Any:
    if array.shape[axis] == size:
        return array
    return xp.pad(array, [(0, size - array.shape[axis] if at == axis else 0) for at in range(-array.ndim, 0)])


def _taken(xp: Any, array: Any, axis: int, held: np.ndarray) -> Any:
    """The entries that a shard holds along an axis, with zeros for -1."""
    if np.array_equal(held, np.arange(array.shape[axis])):
        return array
    return xp.where((held >= 0).reshape(-1, *[1] * (-axis - 1)), xp.take(array, np.maximum(held, 0), axis), 0)
