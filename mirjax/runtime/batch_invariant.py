"""A deterministic step works on tiles of one fixed shape, so that a token's arithmetic never depends on its batch.

A tile is a small decode step: each of its tokens is a span of its own, which walks its keys from a page that only its
position decides. Prefill, decode and drafts all run that one loop body, whose number of trips is known only at run
time, so the compiler cannot blend it with the code around it. `docs/guides/training.md` has the rest.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from mirjax.config import ResolvedConfig
from mirjax.fusion_barrier import fusion_barrier
from mirjax.models import Generator
from mirjax.models.layers.core import Hidden
from mirjax.runtime.memory import PagedMemory
from mirjax.runtime.mesh import Grid
from mirjax_kernels.attention import tuning

Carry = TypeVar("Carry")
Outputs = TypeVar("Outputs")
Work = TypeVar("Work")
# About as many rows as cost a matmul little more than reading its weights does.
_CPU_ROWS, _ACCELERATOR_ROWS = 8, 128


def tile_rows(config: ResolvedConfig, grid: Grid) -> int | None:
    """None unless the engine is deterministic. No limit of the scheduler's has a say, so none changes a result."""
    if not config.deterministic:
        return None
    return _CPU_ROWS if grid.devices[0].platform == "cpu" else _ACCELERATOR_ROWS


def one_at_a_time(by_replica: Sequence[Sequence[Work]]) -> Iterator[list[list[Work]]]:
    """An encoder's work for each replica, in rounds of one piece. Its own size then picks the program that runs it."""
    for replica, own in enumerate(by_replica):
        for piece in own:
            yield [[piece] if number == replica else [] for number in range(len(by_replica))]


def logits_apart(model: Generator, hidden: Hidden) -> Float[Array, "tokens vocab"]:
    """The head, fused with nothing before or after it, so that it is the same code in a step and in a score."""
    return fusion_barrier(model.logits(fusion_barrier(hidden)))


class Tiles(NamedTuple):
    """Loops over tiles of so many `rows`. `anyone` says whether any replica has a true one among some flags."""

    rows: int
    anyone: Callable[[Array], Bool[Array, ""]]

    def run(
        self,
        function: Callable[[Carry, Int[Array, " tile"], Bool[Array, " tile"]], tuple[Carry, Outputs]],
        live: Bool[Array, " rows"],
        carry: Carry,
        outputs: Outputs,
    ) -> tuple[Carry, Outputs]:
        """Fills the `live` rows of `outputs`, in order. `function` takes a tile's rows, and which are no padding."""
        end = len(live)
        (order,) = jnp.nonzero(live, size=end + self.rows, fill_value=end)

        def run_tile(state: tuple[Array, Array, Carry, Outputs]) -> tuple[Array, Array, Carry, Outputs]:
            _, start, carry, outputs = state
            rows = lax.dynamic_slice_in_dim(order, start, self.rows)
            carry, own = function(carry, jnp.where(rows < end, rows, rows[0] % end), rows < end)
            start += self.rows
            outputs = jax.tree.map(lambda whole, part: whole.at[rows].set(part, mode="drop"), outputs, own)
            return self.anyone(live.sum() > start), start, carry, outputs

        return lax.while_loop(lambda state: state[0], run_tile, (self.anyone(live), jnp.int32(0), carry, outputs))[2:]

    def hidden(
        self,
        model: Any,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, "*axes tokens"],
        memory: PagedMemory,
        kept_positions: Int[Array, " tokens"] | None,
        *,
        live: Bool[Array, " tokens"],
        **by_token: Any,
    ) -> tuple[Hidden, PagedMemory]:
        """`model.hidden`, a tile at a time through all the layers. Padding gives zeros."""

        def run_tile(memory: PagedMemory, rows: Array, live: Array) -> tuple[PagedMemory, Hidden]:
            own = jax.tree.map(lambda whole: whole[rows], (tokens, kept_positions, by_token))
            (ids, kept, others), turned = lax.optimization_barrier((own, positions[..., rows]))
            with tuning.using(tuning.Table()):  # Tuned tiles would round otherwise.
                hidden, after = model.hidden(ids, turned, memory.token_by_token(rows, live), kept, live=live, **others)
            return dataclasses.replace(memory, pages=after.pages), fusion_barrier(hidden)

        memory, hidden = self.run(run_tile, live, memory, jnp.zeros((len(tokens), model.config.width), jnp.float32))
        return hidden, memory
