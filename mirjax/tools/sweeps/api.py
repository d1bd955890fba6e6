"""`sweep` and `read_sweep`: run the configs that a folder has no result for, and build the table."""

import contextlib
import logging
import os
import re
from collections.abc import Mapping
from typing import Any

from tqdm.auto import tqdm

from mirjax.tools.sweeps.data_files import DataFiles, OpenedFiles
from mirjax.tools.sweeps.engines import Engines, by_weights
from mirjax.tools.sweeps.results import SweepResults
from mirjax.tools.sweeps.runs import execute, index_of, runs_of
from mirjax.tools.sweeps.store import Store
from mirjax.tools.sweeps.study import Study
from mirjax.tools.sweeps.targets import target_of
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.values import is_integer

logger = logging.getLogger("mirjax")
Folder = str | os.PathLike[str]


def sweep(
    config: Any = "engine",
    /,
    output: Folder | None = None,
    *,
    shard: str | tuple[int, int] | None = None,
    retry_failed: bool = False,
    **fields: Any,
) -> SweepResults:
    """Runs a grid or a list of configs. `docs/guides/simulation.md` has the fields and the metrics.

        mirjax.sweep("simulator", "out", limit=200, grid={"page_size": [16, 64], "policy": ["balanced", "latency"]})

    Args:
        config: `"engine"`, `"simulator"` or a function; or a dict or a config file, with one of those as `target`.
        output: The folder. A run that has ended there is reused, unless something that it depended on has changed.
            With None, nothing is stored.
        shard: `"I/N"` or `(I, N)` takes every Nth run from the Ith, which counts from 0.
        retry_failed: Runs again those that are stored as failed.
        **fields: `grid`, `runs`, `plot_x`, `plot_metrics`, and the fields that all runs share. They override `config`.
    """
    return run_study(Study.of(config).with_overrides(fields), output, shard, retry_failed)


def run_study(study: Study, output: Folder | None, shard: Any, retry_failed: bool) -> SweepResults:
    """Runs this shard's part of a study, reusing stored runs. The arguments are those of `sweep`."""
    first, stride = _shard(shard)
    if output is None and stride > 1:
        raise InvalidArgumentError("shards meet in one folder; give output")
    target = target_of(study.target)
    store = None if output is None else Store(output)
    if store is not None:
        store.require_writable()
    runs = runs_of(study, target, store)
    index = index_of(study, target, runs)
    if store is not None:
        store.write_index(index)

    def is_due(name: str) -> bool:
        record = store and store.read_run(name)
        return not record or (retry_failed and record["status"] == "failed")

    # A shard's runs depend on the study alone, not on which have finished, so shards need not start together.
    shard_runs = runs[first::stride]
    due = [run for run in shard_runs if is_due(run.id)]
    reused = len(shard_runs) - len(due)
    if store is not None:
        level = logging.WARNING if reused else logging.INFO
        logger.log(level, "reused %d of %d runs from %s", reused, len(shard_runs), store.folder)
    due = [due[place] for place in by_weights([run.config for run in due])]
    # An interrupted run may have crashed the process, so it goes last. Sorting by starts rotates several such runs.
    starts = {run.id: store.read_starts(run.id) if store else 0 for run in due}
    due.sort(key=lambda run: starts[run.id])
    cut_off = [run.id for run in due if starts[run.id]]
    if cut_off:
        logger.warning("runs that were started before and never ended go last: %s", ", ".join(cut_off))
    hidden = None if study.fields.get("progress", True) else True  # None keeps the bar out of logs and pipes.
    records, data = {}, None if store is None else DataFiles(store, runs)
    try:
        with (
            contextlib.closing(Engines()) as engines,
            tqdm(due, "Sweeping", len(shard_runs), initial=reused, unit="run", disable=hidden) as bar,
        ):
            for run in bar:
                if store is None or data is None:
                    records[run.id] = record = execute(run, target, engines)
                else:
                    if run.id in cut_off[:1]:  # The sweep may never get past it.
                        publish(store, index)
                    store.write_start(run.id)
                    with (opened := OpenedFiles(run.paths)).watching():
                        record = execute(run, target, engines)
                    store.write_run(record | {"opened": data.digests(run, opened)})
                if record["error"]:
                    where = ", ".join(f"{name}={run.fields.get(name)!r}" for name in index["swept"])
                    logger.warning("run %s (%s) failed with %s", run.id, where, record["error"])
    except KeyboardInterrupt:
        if store is not None:
            publish(store, index)
        raise
    results = SweepResults(index, [records[run.id] for run in runs], None) if store is None else publish(store, index)
    results.reused = reused
    return results


def read_sweep(folder: Folder) -> SweepResults:
    """Reads the results that a sweep's folder holds so far. It runs nothing and writes nothing."""
    store = Store(folder)
    return _gather(store, store.read_index())


def publish(store: Store, index: Mapping[str, Any]) -> SweepResults:
    """Writes the table and the plot. It repeats if another shard finished a run meanwhile, so that no row is lost."""
    results = _gather(store, index)
    while True:
        results.write(store)
        written, results = results, _gather(store, index)
        if results.records == written.records:
            return results


def _gather(store: Store, index: Mapping[str, Any]) -> SweepResults:
    return SweepResults(index, [store.read_run(run["id"]) for run in index["runs"]], store.folder)


def _shard(given: Any) -> tuple[int, int]:
    parts = (0, 1) if given is None else given
    if isinstance(given, str) and (match := re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", given)):
        parts = tuple(map(int, match.groups()))
    whole = isinstance(parts, tuple | list) and len(parts) == 2 and all(map(is_integer, parts))
    if not whole or not 0 <= parts[0] < parts[1]:
        raise InvalidArgumentError(f"shard must be I/N with I from 0 to N-1, such as 0/4, but is {given!r:.80}")
    return parts[0], parts[1]
