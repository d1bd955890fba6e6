"""End-to-end benchmarks of engines with random weights. They call `generate`, so the host's time counts too."""

import contextlib
import functools
import gc
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.llm import LLM
from mirjax.models import Decoder
from mirjax.runtime import Placement
from mirjax.runtime.batch import Bucket, buckets
from mirjax.runtime.device import GIB
from mirjax.tools.bench.models import ModelCase
from mirjax.tools.bench.report import Row
from mirjax.tools.bench.setup import ENGINES, Setup, Sizes, Spans
from mirjax.tools.bench.trial import Cost, Outcome, sample
from mirjax.tools.bench.weights import RandomWeights
from mirjax.tools.bench.worker import Finished, Skipped, Worker
from mirjax.tools.planning.workload import Workload
from mirjax.types.errors import MirjaxError
from mirjax.types.outputs import Completion
from mirjax.types.params import SamplingParams

_START_PROMPT, _CHECKED_OUTPUT = 24, 8
# The largest share of free memory for weights. The reference pass needs a copy of the largest stack of layers too.
_START_SHARE, _ENGINE_SHARE = 0.8, 0.5
# Tolerances on log-probabilities, in nats. See docs/guides/accelerators.md for what rounding and faults give.
_EXACT_LIMIT, _ROUNDED_LIMIT = 1e-3, 0.1


class Answer(NamedTuple):
    """A prompt and its output as `tokens`, and the `logprobs` that the engine gave to the output."""

    tokens: list[int]
    logprobs: list[float]


class EngineRun(NamedTuple):
    """An engine's results, with all that a reference or a baseline needs to repeat its work.

    Attributes:
        limit: The tolerance on log-probabilities.
        passes: The forward passes in each timed decode.
        rows: The timings that succeeded.
    """

    kind: str
    case: ModelCase
    dtype: str
    weights: RandomWeights
    answers: list[Answer]
    limit: float
    passes: int
    rows: dict[Spans, Row]

    def compare(self, logprobs: Sequence[Any]) -> Outcome:
        """The RMS distance between the engine's log-probabilities and a reference's, for the worst answer."""
        distances = [
            np.subtract(answer.logprobs, wanted) for answer, wanted in zip(self.answers, logprobs, strict=True)
        ]
        error = np.max([np.sqrt(np.mean(distance**2)) for distance in distances])
        return Outcome((), float(error), self.limit)

    @property
    def check(self) -> str:
        """The title of the row that verifies this engine."""
        return _work(self.kind, self.case, "log-probabilities")


def run_engines(worker: Worker, seconds: float) -> None:
    """Benchmarks the cold start, while the device is empty, and then each engine, at depths that fit `seconds`."""
    kinds, models = worker.options.kinds, worker.setup.sizes.models
    engines, planned_end = [kind for kind in ENGINES if kind in kinds], time.monotonic() + seconds
    if "start" in kinds:
        seconds -= _run_case("start", worker, seconds / 3 if engines else seconds)
    for done, kind in enumerate(engines):
        share = seconds / len(engines)
        # Depth is cut for time only if the run is a whole engine behind, so that most runs measure the same models.
        behind = planned_end - time.monotonic() < (len(engines) - done - 1) * share
        _run_case(kind, worker, models[kind].fixed_s if behind else share)


def cost(config: ResolvedConfig, model: Decoder, spans: Spans, passes: int) -> Cost:
    """The minimum cost of one forward pass: a whole prefill, or the mean pass of a decode that has `passes`."""
    context = spans.context + passes // 2 if spans.phase == "decode" else spans.context
    need = Workload(config, model, _bucket(config, spans), spans.requests, spans.queries, context).need()
    return Cost(need.bytes, need.flops, jnp.dtype(config.dtype))


def prompts_for(spans: Spans, vocab_size: int) -> list[list[int]]:
    return np.random.default_rng(spans.context).integers(vocab_size, size=(spans.requests, spans.context)).tolist()


def config_for(setup: Setup) -> EngineConfig:
    """A config whose KV cache just fits the work. Prefills run first, so that a batch decodes in lockstep."""
    sizes = setup.sizes
    lengths = {spans: spans.context + max(sizes.passes + 1, 2 * _CHECKED_OUTPUT) for spans in _all_spans(sizes)}
    pages = max(spans.requests * (-(-length // setup.page_size) + 2) for spans, length in lengths.items())
    requests = max(spans.requests for spans in lengths)
    return setup.config.replace(
        max_model_len=max(lengths.values()),
        max_num_seqs=requests,
        num_pages=pages,
        window_pages=pages,
        admission_reserve=0,
        policy="prefill_first",
        # Every prompt is new. A hybrid would also end a step early to keep a checkpoint, in a bucket of its own.
        enable_prefix_caching=False,
    )


def _run_case(kind: str, worker: Worker, seconds: float) -> float:
    """Runs the model at the greatest depth that fits the device and `seconds`. Returns the estimated time."""
    setup, whole = worker.setup, worker.setup.sizes.models[kind]
    budget = Placement((setup.device,)).free_bytes() * (_START_SHARE if kind == "start" else _ENGINE_SHARE)
    case = whole.deepest(setup.dtype, budget, min(seconds, worker.seconds_left))
    if case is None:
        worker.send(Skipped(kind, "mirjax", f"{whole.period} layers of {whole.name} need over {budget / GIB:.1f} GiB"))
        return 0
    if not worker.begin(kind, "mirjax", case.seconds):
        return 0
    worker.send(f"\n{kind}: {case.layers} of the {whole.layers} layers of {whole.name}, with random weights")
    outcome = worker.attempt(functools.partial(_start if kind == "start" else _measure, kind, case, worker))
    if not outcome.ok:
        worker.send(Row(_work(kind, case), "mirjax", outcome))
        gc.collect()  # An engine that was half built may hold the device's memory through its traceback.
    worker.send(Finished(kind))
    return case.seconds


def _start(kind: str, case: ModelCase, worker: Worker) -> Outcome:
    """Times what a user's first script does: building an engine with every default, and running one prompt."""
    setup = worker.setup
    weights = RandomWeights.of(case.build(setup.dtype), setup.dtype).arrays()
    began = time.perf_counter()
    with _engine(case, weights, worker.options.config) as llm:
        built_s, config = time.perf_counter() - began, llm.config
        worker.send(f"It runs {_choices(config, case.build(setup.dtype))}.")
        prompts = prompts_for(Spans(1, _START_PROMPT, _START_PROMPT), llm.vocab_size)
        (completion,) = _generate(llm, prompts, [_CHECKED_OUTPUT])
    facts = (
        f"built in {built_s:.1f} s, first token {completion.timings.first_token_s:.1f} s later; a pool of "
        f"{config.num_pages * config.page_size:,} tokens for {config.max_num_seqs} requests; {_peak(setup.device)}"
    )
    worker.send(Row(_work(kind, case), "mirjax", remark=facts))
    return Outcome()


def _measure(kind: str, case: ModelCase, worker: Worker) -> Outcome:
    """Times an engine's prefill and decode, and sends its outputs to be verified."""
    setup, sizes = worker.setup, worker.setup.sizes
    weights = RandomWeights.of(case.build(setup.dtype), setup.dtype)
    with _engine(case, weights.arrays(), config_for(setup)) as llm:
        config, runner = llm.config, llm._core.runner.parts[0]
        worker.send(f"It runs {_choices(config, runner.weights.model)}. Times are of one pass.")
        runner.programs.prepare(_buckets(config, sizes))
        answers, rows = _answers(llm, sizes.checked), {}
        for spans in sizes.engine:
            row = Row(_work(kind, case, str(spans)), "mirjax", aim=spans.phase)
            row = row._replace(cost=cost(config, runner.weights.model, spans, sizes.passes))
            outcome = worker.attempt_row(row, functools.partial(_time, llm, setup, spans))
            if outcome.ok:
                rows[spans] = row._replace(outcome=outcome)
    limit = _EXACT_LIMIT if config.dtype == "float32" and not config.quantization else _ROUNDED_LIMIT
    worker.send(EngineRun(kind, case, config.dtype, weights, answers, limit, sizes.passes, rows))
    return Outcome()


@contextlib.contextmanager
def model_folder(case: ModelCase) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.fields))
        yield folder


@contextlib.contextmanager
def _engine(case: ModelCase, weights: dict[str, np.ndarray], config: EngineConfig) -> Iterator[LLM]:
    with model_folder(case) as folder, LLM(folder, config, weights=weights) as llm:
        yield llm


def _buckets(config: ResolvedConfig, sizes: Sizes) -> list[Bucket]:
    """The batch shapes to compile, in parallel, before any timing.

    On an accelerator that includes every decode shape, or the engine would compile the rest during a timing.
    """
    needed = [_bucket(config, spans) for spans in _all_spans(sizes)]
    if config.platform != "cpu":
        needed += [bucket for bucket in buckets(config) if bucket.decode]
    return list(dict.fromkeys(needed))


def _bucket(config: ResolvedConfig, spans: Spans) -> Bucket:
    alike = [bucket for bucket in buckets(config) if bucket.decode == (spans.phase == "decode")]
    return next((bucket for bucket in alike if bucket.tokens >= spans.requests * spans.queries), alike[-1])


def _answers(llm: LLM, spans: Spans) -> list[Answer]:
    """The outputs of a batch's first and last requests. The first runs longer, to cover a decode of one row."""
    lengths = [2 * _CHECKED_OUTPUT] + [_CHECKED_OUTPUT] * (spans.requests - 1)
    completions = _generate(llm, prompts_for(spans, llm.vocab_size), lengths)
    return [Answer(done.prompt_token_ids + done.token_ids, done.logprobs) for done in (completions[0], completions[-1])]


def _time(llm: LLM, setup: Setup, spans: Spans) -> Outcome:
    """A prefill is a whole `generate` of one token. A decode runs from the last prefill to the first request's end."""
    prompts, passes = prompts_for(spans, llm.vocab_size), setup.sizes.passes

    def prefill() -> float:
        began = time.perf_counter()
        _generate(llm, prompts, [1] * len(prompts))
        return time.perf_counter() - began

    def decode() -> float:
        timings: list[Any] = [done.timings for done in _generate(llm, prompts, [1 + passes] * len(prompts))]
        # Under a window, the last prompts may join one step late. Their extra step at the end must not count.
        return (min(times.total_s for times in timings) - max(times.first_token_s for times in timings)) / passes

    timed = decode if spans.phase == "decode" else prefill
    timed()  # It compiles any program that is still missing.
    return Outcome(sample(timed, setup.samples))


def _generate(llm: LLM, prompts: list[list[int]], lengths: list[int]) -> list[Completion]:
    params = [SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in lengths]
    completions = llm.generate(prompts, params)
    for completion in completions:
        if completion.error:
            raise MirjaxError(completion.error)
        if completion.preemptions or completion.cached_tokens:
            raise MirjaxError("a request computed other tokens than were counted, so a time would mean nothing")
    return completions


def _all_spans(sizes: Sizes) -> tuple[Spans, ...]:
    return sizes.checked, *sizes.engine


def _work(kind: str, case: ModelCase, *more: str) -> str:
    """The title of a row."""
    return ", ".join((kind, f"{case.layers} layers", *more))


def _choices(config: ResolvedConfig, model: Decoder) -> str:
    """The dtype and the back ends that the engine chose, as text."""
    choices = [f"attention={config.attention}"]
    if any(layer.experts for layer in model.config.layers):
        choices.append(f"moe_backend={config.moe_backend}")
    if any(layer.recurrence for layer in model.config.layers):
        choices.append(f"recurrent_backend={config.recurrent_backend}")
    return f"in {config.quantization or config.dtype} with {', '.join(choices)}, scan_layers={config.scan_layers}"


def _peak(device: Any) -> str:
    """The peak memory so far, as text."""
    stats = device.memory_stats() or {}
    if "peak_bytes_in_use" in stats:
        return f"peak {stats['peak_bytes_in_use'] / GIB:.2f} GiB of JAX's {stats.get('bytes_limit', 0) / GIB:.2f}"
    if sys.platform == "win32":
        return "peak memory unknown"
    import resource  # Windows has none.

    unit = 1 if sys.platform == "darwin" else 1024
    return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB:.2f} GiB in the whole process"
