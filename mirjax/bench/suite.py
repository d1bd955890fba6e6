"""Every kernel and then an engine, within a time limit."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from mirjax.bench import attention, engine, experts, recurrent
from mirjax.bench.attention import Problem
from mirjax.bench.llama import RandomLlama
from mirjax.bench.peers import peers_of
from mirjax.bench.report import Report, Row
from mirjax.bench.setup import Setup
from mirjax.bench.trial import Cost, Outcome, Trial, attempt, measure
from mirjax.version import __version__
from mirjax_kernels import IMPLEMENTATIONS
from mirjax_kernels.attention import tuning

# The engine gets the rest of the time.
_KERNELS_SHARE = 0.55


class Job(NamedTuple):
    """Work for each of `ours`, and for the first of the `peers` that can do it. With no `cost`, it is only checked."""

    work: str
    cost: Cost | None
    ours: Mapping[str, Callable[[], Trial]]
    peers: Mapping[str, Callable[[], Trial]] = {}
    aim: tuning.Phase | None = None


def run_suite(setup: Setup, report: Report, seconds: float) -> None:
    """Nothing starts after so many `seconds`. What has started runs to its end."""
    started, kind = time.monotonic(), setup.device.device_kind
    tuned = sum(key.device == kind for key, _ in tuning.current().entries)
    report.note(
        f"Measured on {kind}, with mirjax {__version__} and jax {jax.__version__}: {setup.dtype}, pages of "
        f"{setup.page_size}, {f'{tuned} tuned entries' if tuned else 'default tiles'}"
    )
    for name in IMPLEMENTATIONS:
        if reason := attention.why_not(name, Problem(setup, setup.sizes.heads, setup.sizes.paged[0])):
            report.note(f"No {name}: {reason}")
    report.begin()
    for job in kernel_jobs(setup):
        _run_job(job, setup, report, started + _KERNELS_SHARE * seconds)
    _run_engine(setup, report, started + seconds)
    report.end(time.monotonic() - started)


def kernel_jobs(setup: Setup) -> Iterator[Job]:
    """The most telling first. Only one job's arrays exist at a time."""
    sizes, bind = setup.sizes, functools.partial

    def each_back_end(trial: Callable[[str, Problem], Trial], problem: Problem) -> dict[str, Callable[[], Trial]]:
        return {name: bind(trial, name, problem) for name in IMPLEMENTATIONS if not attention.why_not(name, problem)}

    for spans in sizes.paged:
        problem = Problem(setup, sizes.heads, spans)
        peers = {name: bind(trial, problem) for name, trial in peers_of(setup.device.platform).items()}
        yield Job(f"paged_attention {spans}", problem.cost, each_back_end(attention.paged, problem), peers, spans.phase)
    yield Job("paged_attention ragged", None, each_back_end(attention.ragged, problem))
    for spans in sizes.sink:
        problem = Problem(setup, sizes.sink_heads, spans, window=sizes.window)
        yield Job(f"sink_attention {spans}", problem.cost, each_back_end(attention.paged, problem))
    yield Job("sink_attention ragged", None, each_back_end(attention.ragged, problem))
    for spans in sizes.cross:
        problem = Problem(setup, sizes.heads, spans, causal=False)
        yield Job(f"cross_attention {spans}", problem.cost, {"xla": bind(attention.cross, problem)})
    for spans in sizes.packed:
        problem = Problem(setup, sizes.packed_heads, spans, causal=False)
        yield Job(f"packed_attention {spans}", problem.cost, {"xla": bind(attention.packed, problem)})
    for spans in sizes.delta:
        yield Job(f"gated_delta {spans}", recurrent.cost(setup, spans), {"xla": bind(recurrent.trial, setup, spans)})
    for each in sizes.experts:
        work = f"routed_experts {each.tokens} tokens" + " in MXFP4" * each.mxfp4
        yield Job(work, experts.cost(setup, each), {"xla": bind(experts.trial, setup, each)})


def _run_job(job: Job, setup: Setup, report: Report, deadline: float) -> None:
    dtype: np.dtype = setup.dtype if job.cost is None else job.cost.dtype

    def run(trial: Callable[[], Trial]) -> Outcome:
        return attempt(lambda: measure(trial(), setup, dtype, timed=job.cost is not None))

    peer_s = None
    for name, trial in job.peers.items():
        if peer_s is None and time.monotonic() < deadline:
            report.add(Row(job.work, name, outcome := run(trial), job.cost, ours=False))
            peer_s = outcome.median if outcome.sound else None
    for name, trial in job.ours.items():
        if time.monotonic() < deadline:
            report.add(Row(job.work, name, run(trial), job.cost, peer_s=peer_s, aim=job.aim))
        else:
            report.skip(job.work, name)


def _run_engine(setup: Setup, report: Report, deadline: float) -> None:
    if time.monotonic() >= deadline:
        return report.skip("engine", "")

    def run() -> Outcome:
        model = RandomLlama(setup.sizes.model, setup.dtype)
        with engine.running(setup, model) as llm:
            by, held = llm.config.attention, llm.config.quantization or llm.config.dtype
            report.note(f"\nEngine: {model.spec.name}, with random weights in {held}. Times are of one pass.")
            report.add(Row("engine against a dense pass", by, attempt(lambda: engine.check(llm, model))))
            for spans in setup.sizes.engine:
                if time.monotonic() < deadline:
                    outcome = attempt(functools.partial(engine.measure, llm, setup, spans))
                    cost = engine.cost(setup, spans, int8=held == "int8")
                    report.add(Row(f"engine {spans}", by, outcome, cost, aim=spans.phase))
                else:
                    report.skip(f"engine {spans}", by)
        return Outcome()

    if not (outcome := attempt(run)).sound:
        report.add(Row("engine", "", outcome))
    return None
