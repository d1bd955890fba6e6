"""Checks that time and memory grow no faster than the work, at ten times the usual prompt, batch and queue.

    python experiments/benchmarks/scaling_benchmark.py

It runs an engine with a tiny model, and then the scheduler alone, with more requests and under each kind of pressure.
The device's work is FLOPs, since attention grows with the square of a prompt. The host's is the tokens that are
computed, and the spans that they come in: under more load, more steps have a prefill, and so only one trip.
Each time is a mean over turns. It exits with 1 if anything grows too fast.
"""

import contextlib
import functools
import gc
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np
from absl import app, flags
from tiny_model import VOCAB, flops, tiny_checkpoint

import mirjax
from mirjax import scheduler
from mirjax.config import ResolvedConfig
from mirjax.types.request import Request, frozen_ints

_PROMPT = flags.DEFINE_integer("prompt", 200, "Tokens in the usual prompt.", lower_bound=1)
_OUTPUT = flags.DEFINE_integer("output", 32, "Tokens that a request generates, on average.", lower_bound=2)
_BATCH = flags.DEFINE_integer("batch", 16, "The engine's usual batch. As many requests wait.", lower_bound=1)
_SCHEDULER_BATCH = flags.DEFINE_integer("scheduler_batch", 64, "The same for the scheduler alone.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Turns that each larger case takes.", lower_bound=1)
_PARTS = flags.DEFINE_multi_enum("part", ["engine", "scheduler"], ["engine", "scheduler"], "What to measure.")

_PAGE_SIZE = 16
# For noise, and for maps whose depth and cache misses grow with the logarithm of their size.
_SLACK = 1.3

Figures = dict[str, float]


class Size(NamedTuple):
    """All the `requests` arrive at once."""

    prompt: int
    batch: int
    requests: int

    @staticmethod
    def cases(batch: int) -> dict[str, "Size"]:
        prompt, requests = _PROMPT.value, 2 * batch
        return {
            "usual": Size(prompt, batch, requests),
            "10 x prompt": Size(10 * prompt, batch, requests),
            "10 x batch": Size(prompt, 10 * batch, 10 * requests),
            "10 x queue": Size(prompt, batch, 10 * requests),
        }

    @property
    def longest(self) -> int:
        return self.prompt + 2 * _OUTPUT.value

    def fields(self, tokens_each: int) -> dict[str, Any]:
        """With a pool that has so many tokens for each request in the batch, and one request's to spare."""
        pages = self.batch * -(-tokens_each // _PAGE_SIZE) + -(-self.longest // _PAGE_SIZE)
        step = {"max_num_seqs": self.batch, "max_num_batched_tokens": 16 * self.batch}
        return {**step, "max_model_len": self.longest, "page_size": _PAGE_SIZE, "num_pages": pages}

    def workload(self) -> tuple[np.ndarray, list[mirjax.SamplingParams]]:
        generator = np.random.default_rng(0)
        outputs = generator.integers(_OUTPUT.value // 2, _OUTPUT.value * 3 // 2 + 1, self.requests).tolist()
        params = {count: mirjax.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True) for count in outputs}
        return generator.integers(VOCAB, size=(self.requests, self.prompt)), [params[count] for count in outputs]


class Pressure(NamedTuple):
    """A `tight` pool holds half of the batch. With `conversations`, there is one for each slot."""

    fields: Mapping[str, Any] = {}
    tight: bool = False
    conversations: bool = False


_PRESSURES = {
    "eviction": Pressure(),
    "preemption": Pressure({"admission_reserve": 0, "decode_headroom": 0}, tight=True),
    "partial preemption": Pressure({"admission_reserve": 0, "decode_headroom": 0, "preemption": "partial"}, tight=True),
    "conversations": Pressure({"policy": "cache_aware"}, conversations=True),
}


def run_engine(llm: mirjax.LLM, size: Size) -> Figures:
    (prompts, params), before = size.workload(), llm.stats().computed_tokens
    llm.clear_cache()
    start, host_start = time.perf_counter(), time.thread_time()
    completions = llm.generate(prompts, params)
    return {
        "seconds": time.perf_counter() - start,
        "host seconds": time.thread_time() - host_start,
        "tokens": llm.stats().computed_tokens - before,
        "GFLOP": sum(flops(size.prompt + len(each.token_ids) - 1) for each in completions) / 1e9,
    }


def step(config: ResolvedConfig, state: scheduler.SchedulerState) -> tuple[scheduler.SchedulerState, int]:
    """Also gives the number of spans."""
    state, plan = scheduler.schedule(config, state, 0.0)
    state, _ = scheduler.commit(config, state, plan, scheduler.Results.repeating(1, plan.spans))
    return state, len(plan.spans)


def run_scheduler(pressure: Pressure, size: Size) -> Figures:
    fields = size.fields(size.prompt // 2 if pressure.tight else size.longest) | {"max_conversations": size.batch}
    config = mirjax.EngineConfig(**fields, **pressure.fields).resolve(
        "gpu", context=size.longest, token_bytes=1, spare_bytes=0
    )
    keys = pressure.conversations * size.batch
    requests = [
        Request(n, frozen_ints(prompt), params, deadline=1.0 + n, context_key=str(n % keys) if keys else None)
        for n, (prompt, params) in enumerate(zip(*size.workload(), strict=True))
    ]
    state, spans, start = scheduler.initial_state(config), 0, time.thread_time()
    for request in requests:
        state, _ = scheduler.submit(config, state, request)
    while state.requests:
        state, more = step(config, state)
        spans += more
    totals = state.counters
    assert totals.completed == size.requests, "some requests failed"
    return {
        "host seconds": time.thread_time() - start,
        "tokens": totals.computed_tokens,
        "spans": spans,
        "preempted": totals.preemptions,
    }


def means(runs: Mapping[str, Callable[[], Figures]]) -> dict[str, Figures]:
    """The usual case is short, so it runs before each of the others, and meets the same noise."""
    turns: dict[str, list[Figures]] = {name: [] for name in runs}
    for other in [name for name in runs if name != "usual"] * _ROUNDS.value:
        for name in ("usual", other):
            turns[name].append(runs[name]())
    return {name: {key: statistics.fmean(each[key] for each in own) for key in own[0]} for name, own in turns.items()}


def host_mib(run: Callable[[], object]) -> float:
    """The peak of what Python and NumPy allocate in a run."""
    gc.collect()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def on_device() -> tuple[int, set[Any]]:
    """The bytes of all arrays, and all compiled programs."""
    return sum(each.nbytes for each in jax.live_arrays()), {*jax.extend.backend.get_backend().live_executables()}


def measure_engine() -> bool:
    runs, memory = {}, {}
    with tiny_checkpoint() as folder, contextlib.ExitStack() as engines:
        for name, size in Size.cases(_BATCH.value).items():
            jax.clear_caches()  # So that it shares no program with an earlier engine.
            arrays, programs = on_device()
            llm = engines.enter_context(mirjax.LLM(folder, **size.fields(size.longest), progress=False))
            runs[name] = functools.partial(run_engine, llm, size)
            runs[name]()
            all_arrays, all_programs = on_device()
            scratch = max(each.get_compiled_memory_stats().temp_size_in_bytes for each in all_programs - programs)
            memory[name] = {"host MiB": host_mib(runs[name]), "device MiB": (all_arrays - arrays + scratch) / 2**20}
        cases = {name: own | memory[name] for name, own in means(runs).items()}
    works = {"seconds": ["GFLOP"], "host seconds": ["tokens"], "host MiB": ["tokens"], "device MiB": ["tokens"]}
    return report("The engine", cases, works)


def measure_scheduler() -> bool:
    sizes, verdicts = Size.cases(_SCHEDULER_BATCH.value), []
    for title, pressure in _PRESSURES.items():
        cases = means({name: functools.partial(run_scheduler, pressure, size) for name, size in sizes.items()})
        verdicts.append(report(f"The scheduler, with {title}", cases, {"host seconds": ["tokens", "spans"]}))
    return all(verdicts)


def report(title: str, cases: Mapping[str, Figures], works: Mapping[str, Sequence[str]]) -> bool:
    """Prints each figure and its ratio to the usual. A cost must not outgrow all of its `works`."""
    usual, met = cases["usual"], True
    print(f"\n{title}\n{'':12}" + "".join(f"{key:>13}{'':9}" for key in usual))
    for name, figures in cases.items():
        ratios = {key: value / usual[key] for key, value in figures.items() if usual[key]}
        faster = [cost for cost, work in works.items() if ratios[cost] > _SLACK * max(ratios[each] for each in work)]
        cells = (f"{value:,.0f}" if value % 1 == 0 else f"{value:.3f}" for value in figures.values())
        growths = (f"({ratios[key]:.1f}x)" if key in ratios else "" for key in figures)
        row = "".join(f"{cell:>13}{growth:>9}" for cell, growth in zip(cells, growths, strict=True))
        print(f"{name:12}{row}" + f"  TOO FAST: {', '.join(faster)}" * bool(faster), flush=True)
        met = met and not faster
    return met


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments: {argv[1:]}")
    verdicts = [{"engine": measure_engine, "scheduler": measure_scheduler}[part]() for part in _PARTS.value]
    print(f"\nNothing grows more than {_SLACK} times as fast as its work: {'yes' if all(verdicts) else 'NO'}")
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    app.run(main)
