"""`simulate`: turns its arguments into a config, requests and a cost model, and replays them."""

import itertools
import math
import os
import types
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm.auto import tqdm

from mirjax.checks import Checks
from mirjax.config import EngineConfig
from mirjax.errors import InvalidArgumentError, OutOfMemoryError
from mirjax.simulation.cost import CostModel, Fit, Roofline
from mirjax.simulation.lines import FilePath
from mirjax.simulation.presets import DEVICES, MODELS, DeviceSpec, ModelSpec, find_preset
from mirjax.simulation.replay import Replay
from mirjax.simulation.report import Report
from mirjax.simulation.steps import read_steps
from mirjax.simulation.synthetic import Synthetic
from mirjax.simulation.traces import read_trace
from mirjax.simulation.workload import TraceRequest

# The rest of a device's memory is left for activations and the runtime.
_USABLE_MEMORY = 0.9


def simulate(
    trace: FilePath | Iterable[TraceRequest],
    config: EngineConfig | None = None,
    *,
    model: str | ModelSpec = "llama-3.1-8b",
    device: str | DeviceSpec = "h100",
    num_devices: int = 1,
    cost: CostModel | FilePath | None = None,
    limit: int | None = None,
    time_scale: float = 1.0,
    **fields: Any,
) -> Report:
    """Runs a trace through the engine's own scheduler, with no weights and on a virtual clock.

    Args:
        trace: A Mooncake or Azure file, an iterable of `TraceRequest`, or `"synthetic"`, which is a `Synthetic`
            workload of `limit` requests drawn from the config's `seed`.
        config: The engine's settings, which `fields` override. The default pool is what the weights leave free.
        model: A name in `MODELS`, or a spec.
        device: A name in `DEVICES`, or a spec.
        num_devices: Shards the model evenly over this many, with no cost for communication.
        cost: A cost model, or a file of measured steps to fit one to. None is the roofline.
        limit: Takes only this many requests, the earliest.
        time_scale: Multiplies the times between arrivals: 0.5 doubles the rate, and 0 sends all at once.
    """
    check = Checks(types.SimpleNamespace(config=config, num_devices=num_devices, limit=limit, time_scale=time_scale))
    check.require("config", isinstance(config, EngineConfig | None), "an EngineConfig")
    check.integer("num_devices", 1)
    check.integer("limit", 1, optional=True)
    check.number("time_scale", 0)
    config = (config or EngineConfig()).replace(**fields)
    if config.speculation is not None:
        raise InvalidArgumentError("the simulator cannot tell which drafts would be right; leave speculation out")
    model = find_preset("model", model, ModelSpec, MODELS)
    device = find_preset("device", device, DeviceSpec, DEVICES).times(num_devices)

    value_bytes = 4 if config.dtype == "float32" else 2
    token_bytes = model.values_per_token * value_bytes
    spare_bytes = _spare_bytes(model, device, num_devices, value_bytes)
    config = config.resolve(device.platform, context=model.context, token_bytes=token_bytes, spare_bytes=spare_bytes)
    pool_bytes = config.num_pages * config.page_size * token_bytes

    replay = Replay(config, Roofline(model, device, value_bytes) if cost is None else _cost_model(cost))
    if isinstance(trace, str) and trace == "synthetic":
        trace = Synthetic(count=limit or Synthetic.count, seed=config.seed or 0)
    requests = _requests(trace, limit)
    arrivals = [(request.arrival_s - requests[0].arrival_s) * float(time_scale) for request in requests]
    ended = replay.run(requests, arrivals)
    hidden = None if config.progress else True  # None keeps the bar out of logs and pipes.
    records = dict(iter(tqdm(ended, "Simulating", len(requests), unit="request", disable=hidden)))
    return Report.of(
        [records[index] for index in range(len(requests))],
        model=model.name,
        device=device.name,
        cost=str(replay.cost) if isinstance(replay.cost, Roofline | Fit) else type(replay.cost).__name__,
        config=config,
        pool_bytes=pool_bytes,
        pool_fits=pool_bytes <= spare_bytes,
        computed_tokens=replay.state.counters.computed_tokens,
        steps=replay.state.counters.steps,
        busy_s=replay.busy_s,
    )


def _spare_bytes(model: ModelSpec, device: DeviceSpec, num_devices: int, value_bytes: int) -> int:
    weights, usable = model.weights * value_bytes, int(device.memory_bytes * _USABLE_MEMORY)
    if weights >= usable:
        raise OutOfMemoryError(
            f"the weights of {model.name} take {weights / 2**30:.1f} GiB, but {device.name} has "
            f"{usable / 2**30:.1f} GiB to use; raise num_devices to at least "
            f"{math.floor(weights * num_devices / usable) + 1}, or choose a smaller model or a larger device"
        )
    return usable - weights


def _cost_model(cost: CostModel | FilePath) -> CostModel:
    if isinstance(cost, str | os.PathLike):
        return Fit.of(read_steps(cost))
    if not isinstance(cost, CostModel):
        raise InvalidArgumentError(
            f"cost must be a file of measured steps or an object with seconds(step), but is {cost!r:.80}"
        )
    return cost


def _requests(trace: FilePath | Iterable[TraceRequest], limit: int | None) -> list[TraceRequest]:
    """In the order of arrival. An iterator may be endless, so no more than `limit` are taken from one."""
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
