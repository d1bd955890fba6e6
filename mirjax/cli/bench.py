"""Benchmarks a model on random prompts, checks and times the device, or tunes the kernels' tiles."""

import math
import statistics
import time
from typing import NamedTuple

import jax
import numpy as np
from absl import flags

from mirjax.checkpoints import Source
from mirjax.cli.config_flags import define_model, load_engine, read_batch_sizes, read_config, refuse_flags
from mirjax.cli.files import require_writable
from mirjax.config import EngineConfig
from mirjax.engine.build import blueprint
from mirjax.engine.load import Checkpoint
from mirjax.engine.placing import place
from mirjax.kv_cache.specs import AttentionSpec
from mirjax.llm import LLM
from mirjax.models import empty_model
from mirjax.scheduler import Plan, Spans
from mirjax.simulation import Step, write_steps
from mirjax.simulation.steps import steps_file
from mirjax.tools.bench import KINDS, Options, Peaks, Report, Setup, run_suite, tune, tune_for_suite
from mirjax.tools.bench.setup import Heads
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.params import SamplingParams

# The flags that only one mode takes.
_FOR_PROMPTS = "batch_sizes", "prompt_tokens", "max_tokens", "record_steps"
_PEAKS = "peak_gbps", "peak_tflops"
# The config fields that `--device` accepts. It sets the others itself, so that its workloads stay the same.
_DEVICE_FIELDS = (
    "dtype",
    "quantization",
    "activation_dtype",
    "kv_cache_dtype",
    "page_size",
    "attention",
    "moe_backend",
    "matmul_backend",
    "recurrent_backend",
    "interpret",
    "scan_layers",
    "decode_steps",
    "gpu_memory_utilization",
    "compilation_cache",
)


class Run(NamedTuple):
    """The measurements of one batch. Rates are in tokens a second, and a step with any prefill counts as prefill."""

    prefill_rate: float
    decode_rate: float
    first_token_s: float
    steps: list[Step]


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_list("batch_sizes", "1,8,32", "Requests that arrive together.", flag_values=values)
    flags.DEFINE_integer("prompt_tokens", 128, "The length of each prompt.", lower_bound=1, flag_values=values)
    flags.DEFINE_integer("max_tokens", 64, "The length of each output.", lower_bound=2, flag_values=values)
    flags.DEFINE_integer("repeats", 3, "Runs to take the median of.", lower_bound=1, flag_values=values)
    flags.DEFINE_string("record_steps", None, "Writes each step's time here, for `simulate --fit`.", flag_values=values)
    flags.DEFINE_boolean("device", False, "Checks and times random engines and every kernel.", flag_values=values)
    flags.DEFINE_list("only", None, f"Picks the work of --device from {', '.join(KINDS)}.", flag_values=values)
    flags.DEFINE_boolean("tune", False, "Tunes attention's tiles for the model, or for --device.", flag_values=values)
    flags.DEFINE_float(
        "minutes", 8, "--device ends within so long, and --tune starts no more work.", flag_values=values
    )
    flags.DEFINE_float("peak_gbps", None, "The device's peak memory bandwidth, in GB/s.", flag_values=values)
    flags.DEFINE_float("peak_tflops", None, "Its peak of dense 16-bit products, in TFLOP/s.", flag_values=values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    for name in ("minutes", *_PEAKS):
        if (value := values[name].value) is not None and not 0 < value < math.inf:
            raise InvalidArgumentError(f"{name} must be a number above 0, but is {value}")
    if values.device:
        refuse_flags(values, (*_FOR_PROMPTS, "model", "revision"), "with --device, which makes its own model and work")
        return _run_device(values)
    refuse_flags(values, (*_PEAKS, "only"), "without --device")
    if values.tune:
        refuse_flags(values, _FOR_PROMPTS, "with --tune, which makes its own work")
        return _run_tune(values)
    refuse_flags(values, ("minutes",), "without --device or --tune")
    return _run_prompts(values)


def _run_device(values: flags.FlagValues) -> int:
    config, plain = read_config(values).replace(progress=False), EngineConfig(progress=False).to_dict()
    for name, value in config.to_dict().items():
        if value != plain[name] and (name not in _DEVICE_FIELDS or not isinstance(value, str | int | float)):
            raise InvalidArgumentError(
                f"--device sets up its own engine on one device, so it cannot take {name}={value!r:.80}; "
                f"it takes {', '.join(_DEVICE_FIELDS)}"
            )
    options = Options(config, values.repeats, 60 * values.minutes, _read_kinds(values))
    peaks = Peaks(values.peak_gbps and values.peak_gbps * 1e9, values.peak_tflops and values.peak_tflops * 1e12)
    with Report.open(peaks) as report:
        tuned = not values.tune or tune_for_suite(options, report)
        return 0 if run_suite(options, report) and tuned else 1


def _read_kinds(values: flags.FlagValues) -> tuple[str, ...]:
    if values.only is None:
        return KINDS
    for kind in values.only:
        if kind not in KINDS:
            raise InvalidArgumentError(f"--only has no {kind!r}; use any of {', '.join(KINDS)}")
    return tuple(kind for kind in KINDS if kind in values.only)


def _run_tune(values: flags.FlagValues) -> int:
    """Tunes attention for the heads, dtype and page size that the model would have on each device. Reads no weight."""
    config = read_config(values)
    if config.deterministic or not isinstance(config.attention, str):
        which = "a deterministic engine" if config.deterministic else "your own attention"
        raise InvalidArgumentError(f"{which} takes no tuned tiles, so there is nothing to tune; leave out --tune")
    settings = Checkpoint.at(Source.find(values.model, values.revision)).settings
    design = blueprint(settings, config, place(config, [empty_model(settings)]))
    specs = [spec for spec in design.model.cache_specs if isinstance(spec, AttentionSpec)]
    if not specs:
        raise InvalidArgumentError(f"{values.model} keeps no K and V in pages, so it has no tiles to tune")
    setup = Setup.here(config.replace(dtype=design.config.dtype), values.repeats)
    shapes = list(dict.fromkeys(Heads(spec.heads, spec.kv_heads, spec.head_dim) for spec in specs))
    return 0 if tune(setup, shapes, 60 * values.minutes) else 1


def _run_prompts(values: flags.FlagValues) -> int:
    sizes = read_batch_sizes(values)
    steps: list[Step] = []
    if values.record_steps is not None:
        if read_config(values).speculation:
            raise InvalidArgumentError("recorded steps have no place for drafts; leave out record_steps or speculation")
        require_writable({"--record_steps": steps_file("--record_steps", values.record_steps)})
    with load_engine(values) as llm:
        print(f"Measured on {jax.devices()[0].device_kind}: {llm!r}")
        print(f"{'batch':>5}{'prefill tokens/s':>19}{'decode tokens/s':>18}{'first token s':>16}", flush=True)
        for size in sizes:
            prompts = np.random.default_rng(size).integers(llm.vocab_size, size=(size, values.prompt_tokens))
            # The first run compiles.
            runs = [measure(llm, prompts.tolist(), values.max_tokens) for _ in range(1 + values.repeats)][1:]
            prefill, decode, first = (
                statistics.median(column) for column in zip(*(run[:3] for run in runs), strict=True)
            )
            print(f"{size:5}{prefill:19.1f}{decode:18.1f}{first:16.3f}", flush=True)
            steps += [step for run in runs for step in run.steps]
    if values.record_steps is not None:
        write_steps(values.record_steps, steps)
    return 0


def measure(llm: LLM, prompts: list[list[int]], max_tokens: int) -> Run:
    """Times the prompts from an empty prefix cache. The times include the scheduler and the detokenizer."""
    llm.clear_cache()
    params = SamplingParams(max_tokens=max_tokens, temperature=0, ignore_eos=True)
    handles = [llm.submit(prompt, params) for prompt in prompts]
    prefills: list[Step] = []
    decodes: list[Step] = []
    while not all(handle.done() for handle in handles):
        generated, started = llm.stats().generated_tokens, time.perf_counter()
        plans = llm.step()
        seconds, plans = time.perf_counter() - started, [plans] if isinstance(plans, Plan) else plans
        plan = Plan(Spans.of([span for part in plans for span in part.spans]), sum((part.moves for part in plans), ()))
        step = Step.of(llm.config, plan, seconds)
        if plan.spans.decoding.all():
            # With drafts, a step gives fewer tokens than its plan allows.
            decodes.append(step._replace(tokens=llm.stats().generated_tokens - generated))
        else:
            prefills.append(step)
    completions = [handle.result() for handle in handles]
    if error := next((completion.error for completion in completions if completion.error), None):
        raise MirjaxError(f"the benchmark cannot run: {error}")

    def rate(steps: list[Step]) -> float:
        return sum(step.tokens for step in steps) / sum(step.seconds for step in steps) if steps else float("nan")

    first_token_s = statistics.median(completion.timings.first_token_s for completion in completions)
    return Run(rate(prefills), rate(decodes), first_token_s, prefills + decodes)
