"""Verifies and times every kernel, on each back end that runs on this device."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from mirjax.tools.bench import attention, experts, recurrent
from mirjax.tools.bench.attention import Problem
from mirjax.tools.bench.report import Row
from mirjax.tools.bench.setup import KERNELS, Setup
from mirjax.tools.bench.trial import Backends, Cost, Outcome, Trial, measure
from mirjax.tools.bench.worker import Finished, Worker
from mirjax_kernels.attention.tuning import Phase

# Every kernel's first jobs run before any kernel's later ones.
_FIRST_JOBS = 2


class Job(NamedTuple):
    """One kernel at one shape, to run on each usable back end and on the first of JAX's `peers` that works.

    `trial` takes the back end's name. A job with no `cost` is verified but not timed.
    """

    kind: str
    shape: str
    cost: Cost | None
    backends: Backends
    trial: Callable[[str], Trial]
    peers: Mapping[str, Callable[[], Trial]] = {}
    aim: Phase | None = None

    @property
    def work(self) -> str:
        return f"{self.kind} {self.shape}"


def run_kernels(worker: Worker) -> None:
    jobs = collections.deque(kernel_jobs(worker.setup, worker.options.kinds))
    if not jobs:
        return
    worker.send("\nKernels. Times are of one call.")
    absent: dict[tuple[str, str], dict[str, None]] = collections.defaultdict(dict)
    for op, _, reasons in [job.backends for job in jobs]:
        for name, reason in reasons.items():
            absent[name, reason][op] = None
    for (name, reason), ops in sorted(absent.items()):
        worker.send(f"No {name} for {', '.join(ops)}: {reason}")
    left = collections.Counter(job.kind for job in jobs)
    while jobs:
        job = jobs.popleft()  # So that only one job's arrays exist at a time.
        if _run_job(job, worker):
            left[job.kind] -= 1
        if not left[job.kind]:
            worker.send(Finished(job.kind))


def kernel_jobs(setup: Setup, kinds: tuple[str, ...] = KERNELS) -> list[Job]:
    """The jobs, most informative first, so that a short run covers every kernel. None has allocated arrays yet."""
    by_kind = [list(jobs(setup)) for kind, jobs in _JOBS.items() if kind in kinds]
    return [*itertools.chain(*(jobs[:_FIRST_JOBS] for jobs in by_kind), *(jobs[_FIRST_JOBS:] for jobs in by_kind))]


def _run_job(job: Job, worker: Worker) -> bool:
    """Runs a baseline and then each back end. Returns False if time ran out before some back end."""
    setup, peer_s, whole = worker.setup, None, True

    def run(trial: Callable[[], Trial]) -> Outcome:
        return measure(trial(), setup, setup.dtype if job.cost is None else job.cost.dtype, timed=job.cost is not None)

    for name, trial in job.peers.items():
        # A baseline is only useful if there is time to run mirjax's kernel after it.
        if peer_s is None and worker.seconds_left > 2 * setup.sizes.row_s:
            worker.begin(job.work, name, setup.sizes.row_s)
            outcome = worker.attempt_row(Row(job.work, name, cost=job.cost, ours=False), functools.partial(run, trial))
            peer_s = outcome.median if outcome.ok else None
    for name in job.backends.usable:
        if worker.begin(job.work, name, setup.sizes.row_s):
            row = Row(job.work, name, cost=job.cost, peer_s=peer_s, aim=job.aim)
            worker.attempt_row(row, functools.partial(run, functools.partial(job.trial, name)))
        else:
            whole = False
    return whole


def _paged_jobs(setup: Setup) -> Iterator[Job]:
    kind, sizes = "paged_attention", setup.sizes
    jobs = []
    for spans in sizes.paged:
        problem = Problem(setup, sizes.heads, spans)
        peers = {
            name: functools.partial(trial, problem)
            for name, trial in attention.jax_baselines(setup.device.platform).items()
        }
        jobs.append(_paged_job(kind, problem)._replace(peers=peers, aim=spans.phase))
    yield from jobs[:_FIRST_JOBS]
    short, long = (Problem(setup, sizes.heads, spans) for spans in sizes.skewed)
    cost = Cost(short.cost.bytes + long.cost.bytes, short.cost.flops + long.cost.flops, setup.dtype)
    trial = functools.partial(attention.skewed, short=short, long=long)
    yield Job(kind, f"{short.spans} + {long.spans.context}", cost, attention.backends(long), trial, aim="decode")
    yield _ragged_job(kind, Problem(setup, sizes.heads, sizes.paged[0]))
    yield from jobs[_FIRST_JOBS:]


def _sink_jobs(setup: Setup) -> Iterator[Job]:
    kind, sizes = "sink_attention", setup.sizes
    for spans in sizes.sink:
        yield _paged_job(kind, Problem(setup, sizes.sink_heads, spans, window=sizes.window))
    yield _ragged_job(kind, Problem(setup, sizes.sink_heads, sizes.sink[0], window=sizes.window))


def _paged_job(kind: str, problem: Problem) -> Job:
    trial = functools.partial(attention.paged, problem=problem)
    return Job(kind, str(problem.spans), problem.cost, attention.backends(problem), trial)


def _ragged_job(kind: str, problem: Problem) -> Job:
    return Job(kind, "ragged", None, attention.backends(problem), functools.partial(attention.ragged, problem=problem))


def _cross_jobs(setup: Setup) -> Iterator[Job]:
    for spans in setup.sizes.cross:
        yield _xla_job("cross_attention", attention.cross, Problem(setup, setup.sizes.heads, spans, causal=False))


def _packed_jobs(setup: Setup) -> Iterator[Job]:
    for spans in setup.sizes.packed:
        problem = Problem(setup, setup.sizes.packed_heads, spans, causal=False)
        yield _xla_job("packed_attention", attention.packed, problem)


def _xla_job(kind: str, trial: Callable[[Problem], Trial], problem: Problem) -> Job:
    return Job(kind, str(problem.spans), problem.cost, Backends(kind), lambda _: trial(problem))


def _delta_jobs(setup: Setup) -> Iterator[Job]:
    for spans in setup.sizes.delta:
        trial = functools.partial(recurrent.trial, setup=setup, spans=spans)
        yield Job("gated_delta", str(spans), recurrent.cost(setup, spans), recurrent.backends(setup), trial)


def _routed_jobs(setup: Setup) -> Iterator[Job]:
    for sizes in setup.sizes.experts:
        trial = functools.partial(experts.routed, setup=setup, sizes=sizes)
        yield Job("routed_experts", str(sizes), experts.cost(setup, sizes, 2), experts.backends(setup, sizes), trial)


def _grouped_jobs(setup: Setup) -> Iterator[Job]:
    for sizes in setup.sizes.grouped:
        trial = functools.partial(experts.grouped, setup=setup, sizes=sizes)
        yield Job("grouped_matmul", str(sizes), experts.cost(setup, sizes, 1), experts.backends(setup, sizes), trial)


_JOBS = {
    "paged_attention": _paged_jobs,
    "routed_experts": _routed_jobs,
    "gated_delta": _delta_jobs,
    "grouped_matmul": _grouped_jobs,
    "sink_attention": _sink_jobs,
    "cross_attention": _cross_jobs,
    "packed_attention": _packed_jobs,
}
