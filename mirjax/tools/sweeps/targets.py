"""The targets of a sweep: the simulator, the engine, or a user's function, which may itself take an engine."""

import dataclasses
import inspect
import os
import time
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from mirjax.config import EngineConfig, Trait, fields_with
from mirjax.llm import LLM
from mirjax.simulation import Imbalance, Report, Synthetic, simulate
from mirjax.simulation.api import requests_of
from mirjax.simulation.usage import ratio
from mirjax.tools.loras import ROOM_FIELDS, room_for
from mirjax.tools.sweeps.engines import MODEL_FIELDS, Engines
from mirjax.tools.sweeps.metrics import HEADLINES, metrics_of
from mirjax.tools.sweeps.workloads import send_prompts, send_trace, trace_of
from mirjax.types.checks import Checks, suggestion
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.params import SamplingParams

Config = Mapping[str, Any]
_ENGINE_DEFAULTS = {field.name: field.default for field in dataclasses.fields(EngineConfig)}
_NO_EFFECT = fields_with(Trait.COSMETIC)


class Result(NamedTuple):
    """A run's metrics, and its `resolved` config with every default filled in."""

    metrics: Any
    resolved: Config


class Target:
    """What a sweep runs each config on.

    Attributes:
        defaults: Each field that a config may hold, with its default.
        shown: The defaults that go in the table.
        files, models: The fields that may name a file, or a checkpoint. Its contents count as part of the config.
        headlines: The metrics to show and plot by default.
    """

    defaults: Mapping[str, Any]
    shown: Mapping[str, Any] = types.MappingProxyType({"seed": 0})
    files: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    headlines: tuple[str, ...] = ()

    def check(self, config: Config) -> None:
        """Raises for a mistake in the sweep itself, such as an unknown field. A bad value fails only its own run."""
        _require_known(config, self.defaults)
        for name, kind in (("trace", Synthetic), ("sampling", SamplingParams)):
            if isinstance(config.get(name), Mapping):
                _require_known(config[name], [field.name for field in dataclasses.fields(kind)], f"field of {name}")

    def result_fields(self, config: Config) -> dict[str, Any]:
        """The fields that the result depends on. Those at their defaults are left out, so naming one changes no id."""

        def at_default(name: str, value: Any) -> bool:
            default = self.defaults[name]
            return name not in self.shown and type(value) is type(default) and value == default

        return {name: value for name, value in config.items() if name not in _NO_EFFECT and not at_default(name, value)}

    def lora_of(self, config: Config) -> str | None:
        """The folder or hub id of the adapter that the target loads. Its contents count as part of the config."""
        return None

    def run(self, config: Config, engines: Engines) -> Result:
        raise NotImplementedError


class Simulator(Target):
    """Replays a trace on the simulator."""

    files, headlines = ("trace", "cost"), HEADLINES

    def __init__(self) -> None:
        self._options: dict[str, Any] = {"trace": "synthetic", **(simulate.__kwdefaults__ or {})}
        self.defaults = _ENGINE_DEFAULTS | self._options
        self.shown = {"seed": 0, "model": self._options["model"], "device": self._options["device"]}

    def run(self, config: Config, engines: Engines) -> Result:
        config = {**self._options, **config, "progress": False}
        config["trace"] = trace_of(config["trace"], config["seed"])
        report = simulate(**config)
        metrics = metrics_of(report) | {"pool_fits": report.pool_fits}
        return Result(metrics, _spelt_out(config) | report.config.to_dict())


class Engine(Target):
    """Runs prompts or a trace on a real engine, after a warm-up. `sampling.lora` is a folder or a hub id."""

    defaults = _ENGINE_DEFAULTS | dict.fromkeys((*MODEL_FIELDS, "prompts", "sampling", "trace", "limit"))
    defaults |= {"time_scale": 1.0}
    files, models, headlines = ("trace",), ("model", "speculation"), HEADLINES

    def check(self, config: Config) -> None:
        super().check(config)
        _require_model(config)
        if (config.get("prompts") is None) == (config.get("trace") is None):
            raise InvalidArgumentError("a sweep on the engine needs one workload; give either prompts or trace")
        if config.get("prompts") is not None and config.get("limit") is not None:
            raise InvalidArgumentError("limit goes with a trace; give fewer prompts")

    def lora_of(self, config: Config) -> str | None:
        sampling = config.get("sampling")
        lora = sampling.get("lora") if isinstance(sampling, Mapping) else getattr(sampling, "lora", None)
        return str(lora) if isinstance(lora, str | os.PathLike) else None

    def result_fields(self, config: Config) -> dict[str, Any]:
        fields = super().result_fields(config)
        if self.lora_of(config) is not None:
            # Left out, these follow the adapter, so writing out a default does change the run.
            fields |= {name: config[name] for name in ROOM_FIELDS if name in config}
        return fields

    def run(self, config: Config, engines: Engines) -> Result:
        given = types.SimpleNamespace(**{**self.defaults, **config})
        Checks(given).integer("limit", 1, optional=True)
        Checks(given).number("time_scale", 0)
        Checks(given).require("sampling", isinstance(given.sampling, Mapping | SamplingParams | None), "a dict")
        lora = self.lora_of(config)
        if not isinstance(given.sampling, SamplingParams):
            fields = {"temperature": 0, **(given.sampling or {})}
            if lora is not None:
                fields["lora"] = lora  # It may have been a `Path`.
            given.sampling = SamplingParams(**fields)
        given.trace = trace_of(given.trace, given.seed)
        requests = None if given.trace is None else requests_of(given.trace, given.limit, given.seed)

        started = time.perf_counter()
        room = {} if lora is None else room_for(given.model, given.revision, [lora])
        with engines.fork({**room, **config}) as llm:
            if lora is not None:
                llm.add_lora(lora, lora)
            llm.warmup(given.sampling)
            setup_s, compiled = time.perf_counter() - started, llm.stats().compilations
            if requests is None:
                records = send_prompts(llm, given.prompts, given.sampling)
            else:
                records = send_trace(llm, requests, given.sampling, given.time_scale, given.seed)
            stats = llm.stats()
            metrics = metrics_of(_report(llm, records)) | {
                "drafts": stats.drafts,
                "accepted_drafts": stats.accepted_drafts,
                "acceptance_rate": ratio(stats.accepted_drafts, stats.drafts) if stats.drafts else None,
                "setup_s": setup_s,
                "timed_compilations": stats.compilations - compiled,
            }
            return Result(metrics, _spelt_out(vars(given)) | engines.resolved(llm))


class Function(Target):
    """Calls a function with the fields as keywords. If it has a parameter `llm`, it also gets an engine."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, parameters = function, inspect.signature(function).parameters.values()
        named = [
            parameter
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        ]
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.defaults = {parameter.name: parameter.default for parameter in named if parameter.name != "llm"}
        self._takes_engine = len(named) > len(self.defaults)
        self._engine_fields = (*_ENGINE_DEFAULTS, *MODEL_FIELDS) if self._takes_engine else ()
        self.models = ("model", "speculation") if self._takes_engine else ()
        seed = self.defaults.get("seed", inspect.Parameter.empty)
        self.shown = {"seed": 0 if seed is inspect.Parameter.empty else seed}

    def check(self, config: Config) -> None:
        if not self._takes_any:
            _require_known(config, [*self.defaults, *self._engine_fields, "seed", "progress"])
        if self._takes_engine:
            _require_model(config)
        for name, default in self.defaults.items():
            if default is inspect.Parameter.empty and name not in config:
                raise InvalidArgumentError(f"the function needs {name}; give it as a field, or in the grid")

    def result_fields(self, config: Config) -> dict[str, Any]:
        return {
            name: value for name, value in self._filled(config).items() if name not in _NO_EFFECT or self._takes(name)
        }

    def run(self, config: Config, engines: Engines) -> Result:
        arguments = {name: value for name, value in config.items() if self._takes(name)}
        if not self._takes_engine:
            return Result(self._function(**arguments), self._filled(config))
        with engines.fork(config) as llm:
            return Result(self._function(llm=llm, **arguments), self._filled(config) | engines.resolved(llm))

    def _takes(self, name: str) -> bool:
        return name in self.defaults or (self._takes_any and name not in self._engine_fields)

    def _filled(self, config: Config) -> dict[str, Any]:
        simple = {name: value for name, value in self.defaults.items() if isinstance(value, str | int | float | None)}
        return {**simple, **config}


def target_of(given: Any) -> Target:
    return {"engine": Engine, "simulator": Simulator}[given]() if isinstance(given, str) else Function(given)


def _require_known(config: Config, known: Collection[str], what: str = "config field") -> None:
    for name in config:
        if name not in known:
            raise InvalidArgumentError(f"unknown {what} {name!r}; {suggestion(name, known, what)}")


def _require_model(config: Config) -> None:
    if config.get("model") is None:
        raise InvalidArgumentError("a sweep with an engine needs model; give a hub id or a folder")


def _spelt_out(config: Config) -> dict[str, Any]:
    return {
        name: vars(value) if isinstance(value, Synthetic | SamplingParams) else value for name, value in config.items()
    }


def _report(llm: LLM, records: list[Any]) -> Report:
    """Summarises a real engine's requests as the simulator does, so that the two compare. Other fields stay blank."""
    stats = llm.stats()
    blank = {"model": "", "device": "", "cost": "", "pool_bytes": 0, "pool_fits": True, "busy_s": 0.0, "replicas": ()}
    counts = {"computed_tokens": stats.computed_tokens, "steps": stats.steps}
    return Report.of(records, config=llm.config, imbalance=Imbalance(1, 1, 1), **counts, **blank)
