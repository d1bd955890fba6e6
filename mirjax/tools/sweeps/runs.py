"""Expands a study into runs with content-addressed ids, and executes a run into its record."""

import copy
import datetime
import functools
import importlib.metadata
import logging
import os
import platform
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from mirjax.checkpoints import Source
from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG
from mirjax.fingerprint import TYPE, describe, digest, fingerprint_code
from mirjax.tools.provenance import Dependencies, dependencies, path_digest
from mirjax.tools.sweeps.data_files import possible_paths
from mirjax.tools.sweeps.engines import Engines
from mirjax.tools.sweeps.metrics import plain
from mirjax.tools.sweeps.store import Store
from mirjax.tools.sweeps.study import Run, Study
from mirjax.tools.sweeps.table import flatten
from mirjax.tools.sweeps.targets import Target
from mirjax.types.checks import suggestion
from mirjax.types.errors import InvalidArgumentError, MirjaxError

logger = logging.getLogger("mirjax")
_PACKAGES = ("mirjax", "jax", "jaxlib", "libtpu", "jax-cuda12-plugin", "flax", "numpy", "transformers")


def runs_of(study: Study, target: Target, store: Store | None = None) -> list[Run]:
    """The study's runs in order, with duplicates merged. Without a `store`, no model or file is hashed."""
    runs: dict[str, Run] = {}
    code = None if isinstance(study.target, str) else fingerprint_code(study.target)
    program = study.target if code is None else code.as_json()
    paths_in_code = possible_paths(code.strings) if code and store else set()
    points, find_source = list(study.expand()), functools.cache(_find_source)
    for given, _ in points:
        target.check({**target.shown, **given})
    for given, swept in points:
        config = {**target.shown, **given}
        described = describe(config)
        inputs = {} if store is None else _inputs(target, described, find_source)
        depends = dependencies(target.result_fields(config), inputs)
        name, paths = _run_id(program, *depends), set[str]()
        if code is not None:
            arguments = fingerprint_code(sorted(target.result_fields(config).items()))
            variables = arguments.strings & os.environ.keys() if code.reads_environ else set()
            name = _run_id(name, arguments.as_json(), {variable: os.environ[variable] for variable in variables})
            paths = paths_in_code | possible_paths(arguments.strings) if store else set()
        if store is not None:
            name = _current_id(store, _format_1_id(store, program, depends, inputs) or name)
        fields = dict(flatten(describe(swept))) | dict(flatten(described))
        stored = {"target": program, "config": described, "files": depends.inputs, "seed": described["seed"]}
        runs.setdefault(name, Run(name, config, fields, stored, paths))
    if len(runs) < len(points):
        logger.warning(
            "%d of the sweep's %d configs cannot be told from an earlier one, and get no run or row of their own; "
            "to repeat a config or vary its randomness, sweep seed, as in grid={'seed': [0, 1, 2]}",
            len(points) - len(runs),
            len(points),
        )
    return list(runs.values())


def index_of(study: Study, target: Target, runs: Sequence[Run]) -> dict[str, Any]:
    """The contents of `sweep.json`: all that a table needs besides the runs' records."""
    names = dict.fromkeys(name for run in runs for name in run.fields)
    swept = [name for name in names if len({repr(run.fields.get(name)) for run in runs}) > 1]
    if study.plot_x is not None and study.plot_x not in names:
        raise InvalidArgumentError(f"plot_x names no field of the sweep; {suggestion(study.plot_x, names)}")
    program = runs[0].stored["target"]
    return {
        "target": program if isinstance(program, str) else program[TYPE],
        # A dict or dataclass differs between runs if one of its fields is swept, so it needs no column of its own.
        "swept": [
            name for name in swept if not any(axis.startswith(f"{name}.") for axis in study.grid) or name in study.grid
        ],
        "plot_x": study.plot_x,
        "plot_metrics": list(study.plot_metrics or target.headlines),
        "runs": [{"id": run.id, "fields": run.fields} for run in runs],
    }


def execute(run: Run, target: Target, engines: Engines) -> dict[str, Any]:
    """Executes a run and returns its record. An exception makes a failed record, but Ctrl-C propagates."""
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


def _run_id(*parts: Any) -> str:
    """A run's id: a hash of the parts. Its first letter keeps spreadsheets from reading 12e34 as a number."""
    return "r" + digest(parts)


def _inputs(target: Target, config: Mapping[str, Any], find_source: Callable[..., Source | None]) -> dict[str, Any]:
    """The files, the checkpoints and the adapter that the config names."""
    inputs = {name: config.get(name) for name in target.files}
    for name in target.models:
        if isinstance(model := config.get(name), str) and model != "ngram":
            revision = config.get("revision") if name == "model" else None
            inputs[name] = find_source(Source.find, model, revision if isinstance(revision, str) else None)
    if (lora := target.lora_of(config)) is not None:
        inputs["sampling.lora"] = find_source(Source.locate, lora)
    return inputs


def _find_source(find: Callable[..., Source], *arguments: str | None) -> Source | None:
    """The checkpoint or adapter, or None if it cannot be read. Its runs then fail with the reason, and others go on."""
    try:
        source = find(*arguments)
        if source.commit is None:
            source.fetch_settings()
    except MirjaxError:
        return None
    return source


def _current_id(store: Store, name: str) -> str:
    """The first id in a chain of rehashes that has no record, or one whose data files are unchanged.

    Stale records stay, and are reused if their files change back.
    """
    while record := store.read_run(name):
        if all(path_digest(path, store.holds) == found for path, found in record.get("opened", {}).items()):
            break
        name = _run_id(name)
    return name


def _format_1_id(store: Store, program: Any, depends: Dependencies, inputs: Mapping[str, Any]) -> str | None:
    """The id of this engine run in format 1, if it is stored and that format's checks still hold.

    Format 1 identified a folder by its files' sizes and times, kept a hub commit outside the id, and had no adapters.
    """
    sources = {name: source for name, source in inputs.items() if isinstance(source, Source)}
    if program != "engine" or any(source.has(ADAPTER_CONFIG) for source in sources.values()):
        return None
    files, commit = dict(depends.inputs), None
    for name, source in sources.items():
        if source.commit is not None:
            del files[name]
            commit = source.commit if name == "model" else commit
        else:
            stats = [(file.name, file.stat()) for file in sorted(source.folder.iterdir()) if file.is_file()]
            files[name] = digest([[file, found.st_size, found.st_mtime_ns] for file, found in stats])
    record = store.read_run(_run_id(program, depends.settings, files))
    if not record or record["format_version"] != 1:
        return None
    return record["id"] if commit is None or commit == (record["resolved"] or {}).get("revision", commit) else None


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
    if stored["target"] == "simulator":  # Asking JAX would claim an accelerator that the simulator does not use.
        return {"platform": "cpu", "kind": "cpu", "count": 1, **host}
    devices = jax.devices()
    return {"platform": devices[0].platform, "kind": devices[0].device_kind, "count": len(devices), **host}
