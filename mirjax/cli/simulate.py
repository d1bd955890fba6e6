"""Runs a trace through the scheduler on a virtual clock, with no weights."""

from pathlib import Path

from absl import flags

from mirjax.cli.config_flags import define_config, read_config
from mirjax.simulation import DEVICES, MODELS, simulate


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("trace", "synthetic", "A Mooncake or Azure trace file, or `synthetic`.", flag_values=values)
    flags.DEFINE_string("model", "llama-3.1-8b", f"One of {', '.join(MODELS)}.", flag_values=values)
    flags.DEFINE_string("device", "h100", f"One of {', '.join(DEVICES)}.", flag_values=values)
    flags.DEFINE_integer("num_devices", 1, "Shards the model over this many.", flag_values=values)
    flags.DEFINE_string("fit", None, "Steps from `bench --record_steps`, in place of the roofline.", flag_values=values)
    flags.DEFINE_integer("limit", None, "Takes only this many requests.", flag_values=values)
    flags.DEFINE_float("time_scale", 1, "Multiplies the times between arrivals.", flag_values=values)
    flags.DEFINE_string("output", None, "Also writes the report to this file, as JSON.", flag_values=values)
    flags.DEFINE_boolean("json", False, "Prints JSON in place of the table.", flag_values=values)
    define_config(values)


def run(values: flags.FlagValues) -> int:
    options = {name: getattr(values, name) for name in ("model", "device", "num_devices", "limit", "time_scale")}
    report = simulate(values.trace, read_config(values), cost=values.fit, **options)
    print(report.to_json() if values.json else report, flush=True)
    if values.output is not None:
        Path(values.output).expanduser().write_text(report.to_json() + "\n", encoding="utf-8")
    return 0
