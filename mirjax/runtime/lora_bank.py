"""The adapters that are on the devices. They are a cache: a request carries its own, which is loaded when it runs."""

import collections
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from mirjax.runtime.device import Placement, delete
from mirjax.runtime.lora_layout import LoraLayout
from mirjax.runtime.programs import Programs, ProgramSpec
from mirjax.types.lora import Lora

# Adapters to copy to the devices, each with its slot.
Loads = Sequence[tuple[int, Lora]]


class LoraBank:
    """The scheduler runs no more adapters than there are slots. A new one replaces the least recently used.

    `assign` is called as steps are sent, and `load` as they are launched. The devices run both in that order, so a
    step in flight keeps its adapters.
    """

    def __init__(self, layout: LoraLayout, placement: Placement) -> None:
        self.layout, self._placement = layout, placement
        self._arrays: tuple[Array, ...] | None = None
        self._slots: collections.OrderedDict[bytes, int] = collections.OrderedDict()

    def program_specs(self) -> dict[Hashable, ProgramSpec]:
        layout, grid = self.layout, self._placement
        shapes, index = layout.shapes(grid), grid.spread(jax.ShapeDtypeStruct((1,), np.int32))
        specs = tuple(like.sharding.spec for like in shapes)
        blocks = tuple(jax.tree.leaves([layout.blocks(site, layout.slots) for site in layout.sites]))
        return {
            "empty loras": ProgramSpec(_zeros, lambda: (blocks, index), specs, static=1),
            "load lora": ProgramSpec(_write, lambda: (shapes, index, layout.shapes(grid, 1)), specs, donated=0),
        }

    def slot_of(self, lora: Lora) -> int:
        return self._slots[lora.digest]

    def assign(self, needed: Iterable[Lora]) -> Loads:
        """Gives a slot to each of a step's adapters, and returns those that are not yet in theirs."""
        wanted, loads = {lora.digest: lora for lora in needed}, []
        assert len(wanted) <= self.layout.slots, "the scheduler admits no more adapters than there are slots"
        for digest in filter(self._slots.__contains__, wanted):
            self._slots.move_to_end(digest)
        for digest, lora in wanted.items():
            if digest not in self._slots:
                if (slot := len(self._slots)) == self.layout.slots:
                    _, slot = self._slots.popitem(last=False)  # The least recently used.
                self._slots[digest] = slot
                loads.append((slot, lora))
        return loads

    def load(self, programs: Programs, loads: Loads = ()) -> tuple[Array, ...]:
        """Copies adapters to their slots, and returns the arrays of all slots. Those are made on first use."""
        replicas = self._placement.split.replicas
        if self._arrays is None:
            fix = "set max_loras, so that the KV cache leaves room for them, or lower it or max_lora_rank"
            with self._placement.allocating("the LoRA adapters", fix):
                self._arrays = jax.block_until_ready(programs.run("empty loras", np.zeros(replicas, np.int32)))
        for slot, lora in loads:
            pairs = zip(self.layout.pack_adapter(lora.by_module()), self._arrays, strict=True)
            contents = tuple(
                jax.make_array_from_callback(values.shape, like.sharding, values.__getitem__) for values, like in pairs
            )
            self._arrays = programs.run("load lora", self._arrays, np.full(replicas, slot, np.int32), contents)
        return self._arrays

    def drop(self) -> None:
        delete(self._arrays)
        self._arrays = None
        self._slots.clear()


def _zeros(blocks: tuple[jax.ShapeDtypeStruct, ...], anchor: Array) -> tuple[Array, ...]:
    return tuple(jnp.zeros(block.shape, block.dtype) for block in blocks)


def _write(arrays: tuple[Array, ...], slot: Int[Array, " 1"], contents: tuple[Array, ...]) -> tuple[Array, ...]:
    pairs = zip(arrays, contents, strict=True)
    return tuple(lax.dynamic_update_slice_in_dim(whole, one, slot[0], whole.ndim - 3) for whole, one in pairs)
