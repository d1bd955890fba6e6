"""Runs a grid or a list of configs, resumes where it stopped, and writes a table and plots."""

from collections.abc import Sequence

from absl import flags

from mirjax.cli.config_flags import config_overrides, define_config
from mirjax.tools.sweeps.api import publish, run_study
from mirjax.tools.sweeps.store import Store
from mirjax.tools.sweeps.study import Study
from mirjax.types.errors import InvalidArgumentError

# The sweep's fields that `--help` lists beside the engine's.
_LISTED = ("model", "trace", "limit", "time_scale", "device", "plot_x", "plot_metrics", "grid.FIELD")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("output", None, "The sweep's folder. With no config, builds its table.", flag_values=values)
    flags.DEFINE_string("shard", None, "I/N takes every Nth run from the Ith, counting from 0.", flag_values=values)
    flags.DEFINE_boolean("retry_failed", False, "Runs again those that failed before.", flag_values=values)
    define_config(values)
    values["config"].help = "A Python file whose get_config() gives the sweep."
    define_fields(values, [f"--config.{name}" for name in _LISTED])


def define_fields(values: flags.FlagValues, argv: Sequence[str]) -> None:
    """Defines a flag for each `--config.NAME` in `argv`. A swept function may take any name, so the sweep checks it."""
    for name in (word.partition("=")[0].lstrip("-") for word in argv if word.startswith(("--config.", "-config."))):
        if name not in values:
            flags.DEFINE_string(name, None, "A field of the sweep.", flag_values=values)


def run(values: flags.FlagValues) -> int:
    changes = config_overrides(values)
    if not values.output:
        raise InvalidArgumentError("a sweep needs a folder for its results; give --output=DIR")
    if values.config is not None:
        study = Study.of(values.config).with_overrides(changes)
        results = run_study(study, values.output, values.shard, values.retry_failed)
    elif changes or values.shard or values.retry_failed:
        raise InvalidArgumentError("there is no sweep to run; give --config=FILE, such as configs/sweep_policy.py")
    else:
        store = Store(values.output)
        results = publish(store, store.read_index())
    print(results, flush=True)
    return int(bool(results.failed))
