"""`simulate`: turns its arguments into engines and requests, and replays them."""

import itertools
import os
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from tqdm.auto import tqdm

from mirjax.config import EngineConfig
from mirjax.simulation.cost import CostModel
from mirjax.simulation.layout import lay_out, lay_out_prefill, with_devices
from mirjax.simulation.lines import FilePath
from mirjax.simulation.link import Link
from mirjax.simulation.presets import MODELS, DeviceSpec, ModelSpec, find_preset
from mirjax.simulation.replay import Replay
from mirjax.simulation.report import Latency, Report
from mirjax.simulation.synthetic import Synthetic
from mirjax.simulation.traces import read_trace
from mirjax.simulation.usage import usage_of
from mirjax.simulation.workload import TraceRequest
from mirjax.timeline import Timeline
from mirjax.types.checks import Checks
from mirjax.types.errors import InvalidArgumentError

# A network link of 400 Gbit/s.
TRANSFER_BANDWIDTH, TRANSFER_LATENCY_S = 50e9, 1e-3


def simulate(
    trace: FilePath | Iterable[TraceRequest],
    config: EngineConfig | None = None,
    *,
    model: str | ModelSpec = "llama-3.1-8b",
    device: str | DeviceSpec = "h100",
    num_devices: int | None = None,
    cost: CostModel | FilePath | None = None,
    limit: int | None = None,
    time_scale: float = 1.0,
    prefill: Mapping[str, Any] | None = None,
    transfer_bandwidth: float = TRANSFER_BANDWIDTH,
    transfer_latency_s: float = TRANSFER_LATENCY_S,
    timeline: bool = False,
    **fields: Any,
) -> Report:
    """Runs a trace through the engine's own scheduler, with no weights and on a virtual clock.

    Args:
        trace: A Mooncake or Azure file, an iterable of `TraceRequest`, or `"synthetic"`, which is a `Synthetic`
            workload of `limit` requests drawn from the config's `seed`.
        config: The engine's settings, which `fields` override. The default pool is what the weights leave free.
        model: A name in `MODELS`, or a spec.
        device: A name in `DEVICES`, or a spec.
        num_devices: Another name for `tensor_parallel_size`: each replica is sharded evenly over this many, with no
            cost for communication.
        cost: A cost model, or a file of measured steps to fit one to. None is the roofline.
        limit: Takes only this many requests, the earliest.
        time_scale: Multiplies the times between arrivals: 0.5 doubles the rate, and 0 sends all at once.
        prefill: Adds an engine for disaggregated prefill. It is like the decode engine, except for the config fields,
            `device`, `num_devices` and `cost` that this dict gives.
        transfer_bandwidth: The bandwidth of the one link between the two engines, in bytes a second.
        transfer_latency_s: The latency that each transfer adds.
        timeline: Also records the report's `timeline`, for a plot or a trace.
    """
    rates = {"transfer_bandwidth": transfer_bandwidth, "transfer_latency_s": transfer_latency_s}
    check = Checks(types.SimpleNamespace(config=config, limit=limit, time_scale=time_scale, prefill=prefill, **rates))
    check.require("config", isinstance(config, EngineConfig | None), "an EngineConfig")
    Checks(types.SimpleNamespace(timeline=timeline)).flag("timeline")
    check.integer("limit", 1, optional=True)
    check.number("time_scale", 0)
    named = prefill is None or (isinstance(prefill, Mapping) and all(isinstance(name, str) for name in prefill))
    check.require("prefill", named, "a dict of what differs in the prefill engine, such as {'data_parallel_size': 2}")
    check.number("transfer_bandwidth", 1)
    check.number("transfer_latency_s", 0)
    config = with_devices((config or EngineConfig()).replace(**fields), num_devices)
    model = find_preset("model", model, ModelSpec, MODELS)
    layout = lay_out(model, config, device, cost)
    other = None if prefill is None else lay_out_prefill(model, config, layout, device, cost, prefill)

    requests = requests_of(trace, limit, config.seed)
    replay = Replay(layout, other, float(transfer_bandwidth), float(transfer_latency_s), len(requests))
    arrivals = [(request.arrival_s - requests[0].arrival_s) * float(time_scale) for request in requests]
    ended = replay.run(requests, arrivals)
    hidden = None if config.progress else True  # None keeps the bar out of logs and pipes.
    recorded = Timeline(f"{model.name} on {layout.device.name}", simulated=True) if timeline else None
    with replay.recording(recorded):
        records = dict(iter(tqdm(ended, "Simulating", len(requests), unit="request", disable=hidden)))
    return Report.of(
        [records[index] for index in range(len(requests))],
        model=model.name,
        timeline=recorded,
        **vars(usage_of(replay.engine)),
        **({} if replay.link is None else _handovers(replay.link)),
    )


def _handovers(link: Link) -> dict[str, Any]:
    return {
        "prefill": usage_of(link.prefill),
        "handovers": len(link.transfer_s),
        "failed_handovers": link.begun - len(link.transfer_s),
        "transferred_bytes": link.sent_bytes,
        "transfer_s": Latency.of(link.transfer_s),
    }


def requests_of(trace: FilePath | Iterable[TraceRequest], limit: int | None, seed: int | None) -> list[TraceRequest]:
    """The trace's requests in order of arrival. An iterator may be endless, so at most `limit` are taken from one."""
    if isinstance(trace, str) and trace == "synthetic":
        trace = Synthetic(count=limit or Synthetic.count, seed=seed or 0)
    if isinstance(trace, str | os.PathLike):
        trace = read_trace(trace)
    if not isinstance(trace, Iterable):
        raise InvalidArgumentError(f"trace must be a path or an iterable of TraceRequest, but is {trace!r:.80}")
    requests = list(itertools.islice(trace, limit if isinstance(trace, Iterator) else None))
    if not requests:
        raise InvalidArgumentError("the trace holds no requests; give at least one")
    for index, request in enumerate(requests):
        if not isinstance(request, TraceRequest):
            raise InvalidArgumentError(f"item {index} of the trace must be a TraceRequest, but is {request!r:.80}")
    return sorted(requests, key=lambda request: request.arrival_s)[:limit]
