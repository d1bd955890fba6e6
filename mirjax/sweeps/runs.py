"""A study's runs: their names, and the record that each leaves."""

import copy
import datetime
import functools
import importlib.metadata
import logging
import platform
import time
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from mirjax.checks import suggestion
from mirjax.errors import InvalidArgumentError
from mirjax.sweeps.engines import Engines
from mirjax.sweeps.identity import TYPE, describe, describe_files, describe_target, digest
from mirjax.sweeps.metrics import plain
from mirjax.sweeps.study import Study
from mirjax.sweeps.table import flatten
from mirjax.sweeps.targets import Target

logger = logging.getLogger("mirjax")
_PACKAGES = ("mirjax", "jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "flax", "numpy", "transformers")


class Run(NamedTuple):
    """`fields` is the config as cells of the table, and `stored` what its record says of it."""

    id: str
    config: dict[str, Any]
    fields: dict[str, Any]
    stored: dict[str, Any]


def runs_of(study: Study, target: Target) -> list[Run]:
    """In the study's order. Two that would do the same are one."""
    runs: dict[str, Run] = {}
    program, read_files = describe_target(study.target), functools.cache(describe_files)
    points = list(study.expand())
    for given, swept in points:
        config = {**target.shown, **given}
        target.check(config)
        described = describe(config)
        paths = {name: described[name] for name in target.files if isinstance(described.get(name), str)}
        files = {name: found for name, path in paths.items() if (found := read_files(path))}
        # The letter keeps spreadsheets from reading a name such as 12e34 as a number.
        name = "r" + digest([program, describe(target.deciding(config)), files])
        fields = dict(flatten(describe(swept))) | dict(flatten(described))
        stored = {"target": program, "config": described, "files": files, "seed": described["seed"]}
        runs.setdefault(name, Run(name, config, fields, stored))
    if len(runs) < len(points):
        logger.warning(
            "%d of the sweep's %d configs cannot be told from an earlier one, and get no run or row of their own; "
            "to repeat a config or vary its randomness, sweep seed, as in grid={'seed': [0, 1, 2]}",
            len(points) - len(runs),
            len(points),
        )
    return list(runs.values())


def index_of(study: Study, target: Target, runs: Sequence[Run]) -> dict[str, Any]:
    """All that a table needs beside the records."""
    names = dict.fromkeys(name for run in runs for name in run.fields)
    swept = [name for name in names if len({repr(run.fields.get(name)) for run in runs}) > 1]
    if study.plot_x is not None and study.plot_x not in names:
        raise InvalidArgumentError(f"plot_x names no field of the sweep; {suggestion(study.plot_x, names)}")
    program = runs[0].stored["target"]
    return {
        "target": program if isinstance(program, str) else program[TYPE],
        # A whole value differs if a part of it is swept, and says no more.
        "swept": [
            name for name in swept if not any(axis.startswith(f"{name}.") for axis in study.grid) or name in study.grid
        ],
        "plot_x": study.plot_x,
        "plot_metrics": list(study.plot_metrics or target.headlines),
        "runs": [{"id": run.id, "fields": run.fields} for run in runs],
    }


def perform(run: Run, target: Target, engines: Engines) -> dict[str, Any]:
    """Its record. Ctrl-C is no fault of the run's, so it leaves none."""
    began, started = datetime.datetime.now(datetime.UTC), time.perf_counter()
    outcome: dict[str, Any]
    try:
        metrics, resolved = target.run(copy.deepcopy(run.config), engines)
        outcome = {"status": "done", "metrics": plain(metrics), "error": None, "resolved": describe(resolved)}
    except (Exception, SystemExit) as error:
        outcome = {"status": "failed", "metrics": {}, "error": f"{type(error).__name__}: {error}", "resolved": None}
        outcome["traceback"] = traceback.format_exc()
    timing = {"started": began.isoformat(timespec="seconds"), "wall_s": time.perf_counter() - started}
    return {"id": run.id, **outcome, **run.stored, **timing, "versions": _versions(), "device": _device(run.stored)}


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return versions


def _device(stored: Mapping[str, Any]) -> dict[str, Any]:
    host = {"host": platform.node(), "machine": platform.machine()}
    if stored["target"] == "simulator":  # To ask JAX would claim an accelerator that it has no use for.
        return {"platform": "cpu", "kind": "cpu", "count": 1, **host}
    devices = jax.devices()
    return {"platform": devices[0].platform, "kind": devices[0].device_kind, "count": len(devices), **host}
