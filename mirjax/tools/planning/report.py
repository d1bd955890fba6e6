"""Formats the estimated costs of steps as a table."""

from collections.abc import Callable, Sequence

from mirjax.kv_cache.specs import OwnSpec
from mirjax.runtime.device import GIB
from mirjax.tools.planning.costs import StepCost

_GB = 1e9
Rows = dict[str, Callable[[StepCost], str]]
# A TPU runs its whole program in one launch, with no sync.
_GPU_ROWS: Rows = {
    "launches": lambda cost: f"{cost.greedy.launches.total():,}",
    "launches in a layer": lambda cost: f"{cost.layer_launches:.0f}",
    "host syncs, greedy": lambda cost: f"{cost.greedy.syncs.total():,}",
    "host syncs, top-k and top-p": lambda cost: f"{cost.sampling.syncs.total():,}",
    "host syncs in a layer": lambda cost: f"{cost.layer_syncs:g}",
    "bytes spilled": lambda cost: f"{cost.spill_bytes:,}",
}
_ROWS: Rows = {
    "GB moved": lambda cost: f"{cost.moved_bytes / _GB:.2f}",
    "GB needed": lambda cost: f"{cost.need.bytes / _GB:.2f}",
    "GB of weights copied": lambda cost: f"{cost.greedy.weight_copy_bytes / _GB:.2f}",
    "GB of activations": lambda cost: f"{cost.activation_bytes / _GB:.2f}",
    "GB read again from L2": lambda cost: f"{cost.pallas.served / _GB:.2f}",
    "GiB for the step": lambda cost: f"{cost.memory_bytes / GIB:.2f}",
    "GiB of largest matmul operand": lambda cost: f"{cost.greedy.largest_matmul_operand / GIB:.2f}",
    "roofline, ms": lambda cost: f"{1e3 * cost.roofline_s:.1f}",
    "estimate, ms": lambda cost: "{:.1f} to {:.1f}".format(*(1e3 * seconds for seconds in cost.estimate_s)),
}


def table(costs: Sequence[StepCost]) -> str:
    """A table with a column for each step, followed by notes on how to read it."""
    rows = _GPU_ROWS | _ROWS if costs[0].target.platform == "gpu" else _ROWS
    cells = [["", *(str(cost.work) for cost in costs)]]
    cells += [[name, *map(cell, costs)] for name, cell in rows.items()]
    first, *others = (max(map(len, column)) for column in zip(*cells, strict=True))
    lines = [name.ljust(first) + "".join(map(str.rjust, row, (width + 3 for width in others))) for name, *row in cells]
    contexts = {cost.work.context for cost in costs if cost.work.queries == 1}
    notes = [
        "The counts are compiled, for one pass on one device. The estimate is not a measurement: nothing was run.",
        "`GB moved` and `GB needed` are of weights, KV cache and recurrent state, with experts chosen at random.",
        *(f"Each request of a decode has {context:,} tokens of context." for context in contexts),
    ]
    for work in (cost.work for cost in costs if not cost.work.fits_the_pools):
        notes.append(f"The pools cannot hold all of {work} at once, unless its requests share a prefix.")
    if costs[0].work.model.split.size > 1:
        notes.append("The time of collectives is left out.")
    if costs[0].work.config.speculation:
        notes.append("These are steps with no drafts. Checking drafts, and any draft model, are left out.")
    if isinstance(costs[0].work.config.pools[0].specs[0], OwnSpec):
        notes.append("`GB needed` and the roofline are those of the model's usual attention, not of yours.")
    if loops := set[str]().union(*(cost.greedy.unknown_loops for cost in costs)):
        notes.append(f"{len(loops)} loops take their length from the data. Each counts as one trip, which is too few.")
    return "\n".join([*lines, "", *notes])
