"""A trainer's LoRA adapter: `W x + scale * B A x`, where only A and B train (arXiv 2106.09685)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from mirjax.models.axes import UNSPLIT, Dimension, indices, length
from mirjax.models.layers.core import Hidden, matmul
from mirjax.models.lora_sites import LoraSite, adaptable_modules
from mirjax.types.errors import InvalidArgumentError
from mirjax_kernels import ExpertLoras, LoraWeights


class ModuleLora(NamedTuple):
    """One module's adapter in one layer, as PEFT stores it."""

    a: Float[Any, "*experts rank inputs"]
    b: Float[Any, "*experts outputs rank"]
    scale: Any


class TokenLoras(NamedTuple):
    """The adapters of one matrix in one layer, with the scale in `b`, and the slot that each token takes, or -1.

    `fence` goes between the matrix's product and the adapters', so that they change no bit of a token that has none.
    """

    a: Float[Array, "slots inputs rank"]
    b: Float[Array, "slots rank outputs"]
    slots: Int[Array, " tokens"]
    fence: Callable[[Array], Array] = lambda same: same


class LoraPair(nnx.Module):
    """A and B of one PEFT module, stacked over layers as its weight is.

    A layer with a lower rank, or with none, is padded with zeros in both factors. Those never get a gradient.
    """

    def __init__(self, site: LoraSite, part: str, outputs: Dimension, given: Mapping[str, ModuleLora]) -> None:
        self.names, self.stacked = tuple(site.modules(part)), site.layers is not None
        self.of_experts = site.experts is not None
        self.ranks = tuple(given[name].a.shape[-2] if name in given else 0 for name in self.names)
        a, b = (np.zeros((len(self.names), *shape), np.float32) for shape in site.shapes(outputs, max(self.ranks)))
        scale = np.zeros(len(self.names), np.float32)
        for layer, (name, rank) in enumerate(zip(self.names, self.ranks, strict=True)):
            if rank:
                a[layer, ..., :rank, :], b[layer, ..., :rank], scale[layer] = given[name]
        kept = slice(None) if self.stacked else 0
        self.lora_a, self.lora_b = nnx.LoRAParam(a[kept]), nnx.LoRAParam(b[kept])
        self.scale = nnx.Variable(np.asarray(scale[kept]))

    def scaled(self) -> tuple[Array, Array]:
        """A, and B times the scale."""
        b, scale = self.lora_b[...], self.scale[...]
        return self.lora_a[...], b * scale.reshape(scale.shape + (1,) * (b.ndim - scale.ndim))

    def by_layer(self, arrays: Sequence[Any]) -> Iterator[tuple[str, ModuleLora]]:
        """Splits the values of A, B and the scale into the modules that have an adapter."""
        for layer, (name, rank) in enumerate(zip(self.names, self.ranks, strict=True)):
            if rank:
                a, b, scale = (array[layer] if self.stacked else array for array in arrays)
                yield name, ModuleLora(a[..., :rank, :], b[..., :rank], scale)

    @property
    def values(self) -> tuple[Any, ...]:
        return tuple(variable.get_value() for variable in (self.lora_a, self.lora_b, self.scale))


class TrainedLora(nnx.Module):
    """The `lora` of a `Linear` or a `Mixture` in a trainer. `pairs` has the parts that it changes, by short name."""

    def __init__(self, sites: Sequence[LoraSite], given: Mapping[str, ModuleLora]) -> None:
        self.sites = tuple(sites)
        parts = ((site, part, outputs) for site in sites for part, outputs in site.parts)
        self.pairs = nnx.Dict(
            {
                _short(part): LoraPair(site, part, outputs, given)
                for site, part, outputs in parts
                if any(name in given for name in site.modules(part))
            }
        )

    def factors(self, part: str) -> tuple[Array, Array] | None:
        """A part's `LoraPair.scaled`, if it has an adapter."""
        return self.pairs[_short(part)].scaled() if _short(part) in self.pairs else None

    def add(self, y: Hidden, x: Hidden, dtype: np.dtype) -> Hidden:
        """Adds the adapter's output to that of a `Linear`, whose matmuls take `dtype`."""
        deltas = []
        for part, outputs in self.sites[0].parts:
            if (factors := self._in_model_order(part, outputs, dtype)) is None:
                deltas.append(jnp.zeros((len(x), length(outputs)), y.dtype))
            else:
                deltas.append(matmul(matmul(x, factors[0], axis=1), factors[1], axis=1))
        return y + jnp.concatenate(deltas, axis=1)

    def matrices(self, tokens: int, dtype: np.dtype) -> TokenLoras:
        """The factors themselves, for a layer that multiplies by their parts. Every token takes them."""
        factors = self._in_model_order(*self.sites[0].parts[0], dtype)
        assert factors is not None
        return TokenLoras(factors[0].T[None], factors[1].T[None], jnp.zeros(tokens, jnp.int32))

    def for_experts(self, tokens: int, dtype: np.dtype) -> ExpertLoras:
        """A `Mixture`'s two adapters, which every token takes."""
        projections: list[LoraWeights | None] = []
        for site in self.sites:
            if (factors := self._in_model_order(*site.parts[0], dtype)) is None:
                projections.append(None)
            else:
                a, b = (factor.swapaxes(1, 2)[:, None] for factor in factors)
                projections.append(LoraWeights(a, (b,)))
        return ExpertLoras(jnp.zeros(tokens, jnp.int32), *projections)

    def _in_model_order(self, part: str, outputs: Dimension, dtype: np.dtype) -> tuple[Array, Array] | None:
        """A checkpoint may interleave the outputs of a fused module, which the model keeps apart."""
        if (factors := self.factors(part)) is None:
            return None
        (a, b), order = factors, indices(outputs, UNSPLIT, 0)
        if (order != np.arange(len(order))).any():
            b = b[..., order, :]
        return a.astype(dtype), b.astype(dtype)


def attach_lora(model: nnx.Module, given: Mapping[str, ModuleLora]) -> None:
    """Gives the modules of those names their adapters. The new variables hold NumPy arrays."""
    for module, sites in list(adaptable_modules(model)):
        if (lora := TrainedLora(sites, given)).pairs:
            module.lora = nnx.data(lora)


def lora_pairs(model: nnx.Module) -> list[LoraPair]:
    return [module for _, module in nnx.iter_modules(model) if isinstance(module, LoraPair)]


def refuse_foreign_lora(model: nnx.Module) -> None:
    """Other libraries cannot see into fused and stacked weights, and their adapters would never reach an engine."""
    ours = {id(variable) for pair in lora_pairs(model) for variable in (pair.lora_a, pair.lora_b)}
    foreign = any(isinstance(node, nnx.LoRAParam) and id(node) not in ours for _, node in nnx.iter_graph(model))
    if foreign or hasattr(model, "qwix_path"):
        raise InvalidArgumentError(
            "qwix and nnx.LoRA cannot wrap this model, whose projections are fused and stacked; "
            "use mirjax.load_model(id, lora=mirjax.LoRA(rank, alpha, targets)), as docs/guides/lora.md shows"
        )


def _short(part: str) -> str:
    return part.rpartition(".")[2]
