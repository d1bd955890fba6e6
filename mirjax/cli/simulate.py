"""Simulates serving a trace: runs the scheduler on a virtual clock, with no weights."""

from pathlib import Path
from typing import Any

from absl import flags

from mirjax.cli.config_flags import define_config, literal, read_config
from mirjax.cli.files import require_writable
from mirjax.output_guard import output_file, starts_with, write_file
from mirjax.simulation import DEVICES, MODELS, simulate
from mirjax.simulation.api import TRANSFER_BANDWIDTH, TRANSFER_LATENCY_S
from mirjax.timeline.files import plot_file, trace_file
from mirjax.types.errors import InvalidArgumentError

_OPTIONS = ("model", "device", "num_devices", "limit", "time_scale", "transfer_bandwidth", "transfer_latency_s")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("trace", "synthetic", "A Mooncake or Azure trace file, or `synthetic`.", flag_values=values)
    flags.DEFINE_string("model", "llama-3.1-8b", f"One of {', '.join(MODELS)}.", flag_values=values)
    flags.DEFINE_string("device", "h100", f"One of {', '.join(DEVICES)}.", flag_values=values)
    flags.DEFINE_integer("num_devices", None, "Shards each replica over this many.", flag_values=values)
    flags.DEFINE_string("fit", None, "Steps from `bench --record_steps`, in place of the roofline.", flag_values=values)
    flags.DEFINE_integer("limit", None, "Takes only this many requests.", flag_values=values)
    flags.DEFINE_float("time_scale", 1, "Multiplies the times between arrivals.", flag_values=values)
    prefill_help = "Disaggregates prefill. Lists how that engine differs, if at all: data_parallel_size=2,device=a100."
    flags.DEFINE_list("prefill", None, prefill_help, flag_values=values)
    flags.DEFINE_float("transfer_bandwidth", TRANSFER_BANDWIDTH, "Bytes a second from that engine.", flag_values=values)
    flags.DEFINE_float("transfer_latency_s", TRANSFER_LATENCY_S, "Seconds added to each transfer.", flag_values=values)
    flags.DEFINE_string("output", None, "Also writes the report to this file, as JSON.", flag_values=values)
    flags.DEFINE_boolean("json", False, "Prints JSON in place of the table.", flag_values=values)
    flags.DEFINE_string("plot", None, "Draws the requests and pages to this .png, .svg or .pdf.", flag_values=values)
    flags.DEFINE_string("perfetto", None, "Writes the same to this file, as a JSON trace.", flag_values=values)
    define_config(values)


def run(values: flags.FlagValues) -> int:
    options = {name: getattr(values, name) for name in _OPTIONS}
    prefill = None if values.prefill is None else dict(map(_setting, values.prefill))
    checks = {"--output": _report_file, "--plot": plot_file, "--perfetto": trace_file}
    given = {flag: path for flag in checks if (path := values[flag.lstrip("-")].value) is not None}
    files = {flag: checks[flag](flag, path) for flag, path in given.items()}
    require_writable(files)
    options["timeline"] = values.plot is not None or values.perfetto is not None
    report = simulate(values.trace, read_config(values), cost=values.fit, prefill=prefill, **options)
    print(report.to_json() if values.json else report, flush=True)
    if values.output is not None:
        write_file(files["--output"], report.to_json().encode() + b"\n")
    if report.timeline is not None and values.perfetto is not None:
        report.timeline.save_trace(values.perfetto)
    if report.timeline is not None and values.plot is not None:
        report.timeline.plot(values.plot)
    return 0


def _report_file(name: str, path: str) -> Path:
    ours = starts_with(rb'\{\s*"format_version": \d+,\s*"simulated": true,')
    return output_file(name, path, replaces=ours, advice="it is no simulation's report, so remove it or name another")


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InvalidArgumentError(f"--prefill has {text!r}; write NAME=VALUE, as in --prefill=data_parallel_size=2")
    return "cost" if name == "fit" else name, literal(value)
