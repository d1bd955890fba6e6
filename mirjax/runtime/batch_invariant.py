"""Batch invariance: a deterministic step runs in tiles of one shape, so that no token's result depends on its batch.

A tile is a small decode step. Each of its tokens is a separate span, which reads its keys starting from a page that
depends only on its position. Prefill, decode and drafts all run the same loop body. The iteration count is known only
at run time, so the compiler cannot fuse the body with the code around it. See `docs/guides/training.md`.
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
# Up to about this many rows, a matmul costs little more than reading its weights.
_CPU_ROWS, _ACCELERATOR_ROWS = 8, 128


def tile_rows(config: ResolvedConfig, grid: Grid) -> int | None:
    """The rows in a tile, or None unless deterministic. It ignores the scheduler's limits, so they change no result."""
    if not config.deterministic:
        return None
    return _CPU_ROWS if grid.devices[0].platform == "cpu" else _ACCELERATOR_ROWS


def one_at_a_time(by_replica: Sequence[Sequence[Work]]) -> Iterator[list[list[Work]]]:
    """Yields the replicas' encoder inputs one at a time, so that an input's size alone selects its program."""
    for replica, pieces in enumerate(by_replica):
        for piece in pieces:
            yield [[piece] if number == replica else [] for number in range(len(by_replica))]


def logits_apart(model: Generator, hidden: Hidden) -> Float[Array, "tokens vocab"]:
    """Applies the LM head between fusion barriers, so that it compiles identically for sampling and for scoring."""
    return fusion_barrier(model.logits(fusion_barrier(hidden)))


class Tiles(NamedTuple):
    """A loop over tiles of `rows` rows. `anyone` is an `any` of some flags across all replicas."""

    rows: int
    anyone: Callable[[Array], Bool[Array, ""]]

    def run(
        self,
        function: Callable[[Carry, Int[Array, " tile"], Bool[Array, " tile"]], tuple[Carry, Outputs]],
        live: Bool[Array, " rows"],
        carry: Carry,
        outputs: Outputs,
    ) -> tuple[Carry, Outputs]:
        """Fills the `live` rows of `outputs` in order.

        `function` takes a tile's row indices and a mask of real rows.
        """
        end = len(live)
        (order,) = jnp.nonzero(live, size=end + self.rows, fill_value=end)

        def run_tile(state: tuple[Array, Array, Carry, Outputs]) -> tuple[Array, Array, Carry, Outputs]:
            _, start, carry, outputs = state
            rows = lax.dynamic_slice_in_dim(order, start, self.rows)
            carry, tile_outputs = function(carry, jnp.where(rows < end, rows, rows[0] % end), rows < end)
            start += self.rows
            outputs = jax.tree.map(lambda whole, part: whole.at[rows].set(part, mode="drop"), outputs, tile_outputs)
            return self.anyone(live.sum() > start), start, carry, outputs

        return lax.while_loop(lambda state: state[0], run_tile, (self.anyone(live), jnp.int32(0), carry, outputs))[2:]

    def hidden(
        self,
        layers: Callable[..., tuple[Hidden, PagedMemory]],
        width: int,
        tokens: Int[Array, " tokens"],
        positions: Int[Array, "*axes tokens"],
        memory: PagedMemory,
        kept_positions: Int[Array, " tokens"] | None,
        *,
        live: Bool[Array, " tokens"],
        **by_token: Any,
    ) -> tuple[Hidden, PagedMemory]:
        """Calls `layers`, which is like a model's `hidden`, on one tile at a time. Padding gives zeros."""

        def run_tile(memory: PagedMemory, rows: Array, live: Array) -> tuple[PagedMemory, Any]:
            tile_inputs = jax.tree.map(lambda whole: whole[rows], (tokens, kept_positions, by_token))
            (ids, kept, others), tile_positions = lax.optimization_barrier((tile_inputs, positions[..., rows]))
            with tuning.using(tuning.Table()):  # Tuned kernel tiles would round differently.
                hidden, after = layers(
                    ids, tile_positions, memory.token_by_token(rows, live), kept, live=live, **others
                )
            return dataclasses.replace(memory, pages=after.pages), (fusion_barrier(hidden), after.hooks)

        nothing = jnp.zeros((len(tokens), width), jnp.float32), memory.hooks
        memory, (hidden, hooks) = self.run(run_tile, live, memory, nothing)
        return hidden, dataclasses.replace(memory, hooks=hooks)
