"""Measures how the scheduler's time and memory grow with the batch, the pool and the queue.

    python experiments/benchmarks/scheduler_overhead.py

Times are the CPU time of `schedule` and `commit`, with Python's collector on. The cases take turns, so that a busy
machine slows them all alike. It exits with 1 if memory or time grows faster than the work.
"""

import gc
import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import psutil
from absl import app, flags

from mirjax import scheduler
from mirjax.config import EngineConfig
from mirjax.types.params import SamplingParams
from mirjax.types.request import Request, frozen_ints

_RUNNING = flags.DEFINE_integer("running", 256, "Requests that run at once.", lower_bound=1)
_PAGES = flags.DEFINE_integer("pages", 8192, "The smaller pool; the larger has ten times as many.", lower_bound=16)
_QUEUE = flags.DEFINE_integer("queue", 10_000, "The shorter queue; the longer is ten times as long.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns that each case takes.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 100, "Steps in a turn.", lower_bound=1)
_REQUESTS = flags.DEFINE_integer("requests", 100_000, "Requests for the memory test.", lower_bound=10)
_PARTS = flags.DEFINE_multi_enum("part", ["memory", "growth"], ["memory", "growth"], "What to run.")

_MOST_SLOWDOWN = 1.5
# Over the second half of the requests. One object kept for every 50 of them, or 24 bytes for each, is more than this.
_MOST_NEW_OBJECTS, _MOST_NEW_BYTES = 1000, 2**20


class Turn(NamedTuple):
    """Means over some steps: seconds for a step and for one `submit`, and requests in a step."""

    step: float
    submit: float
    running: float


class Load:
    """A scheduler whose queue is topped up. Prompts share a start, and lengths vary so that some end in each step."""

    def __init__(self, *, running: int, pages: int, queue: int, prompt: int = 128, output: int = 64) -> None:
        sizes = {"max_num_seqs": running, "max_num_batched_tokens": max(8 * running, 2048), "num_pages": pages}
        config = EngineConfig(**sizes, page_size=16, decode_steps=1, host_pages=pages)
        self.config = config.resolve("gpu", context=4096, token_bytes=1, spare_bytes=0)
        self.state = scheduler.initial_state(self.config)
        self.size, self.prompt, self.submitted = running + queue, prompt, 0
        self.params = [SamplingParams(max_tokens=count) for count in range(output // 2, output * 3 // 2 + 1)]
        self.rng = np.random.default_rng(0)

    def run(self, steps: int) -> Turn:
        stepping = submitting = 0.0
        spans, submitted = 0, self.submitted
        for _ in range(steps):
            requests = [self._request() for _ in range(self.size - len(self.state.requests))]
            start = time.process_time()
            for request in requests:
                self.state, _ = scheduler.submit(self.config, self.state, request)
            middle = time.process_time()
            spans += self._step()
            stepping, submitting = stepping + time.process_time() - middle, submitting + middle - start
        return Turn(stepping / steps, submitting / max(self.submitted - submitted, 1), spans / steps)

    def fill(self) -> None:
        """Steps until the device has no free page, so that every allocation evicts."""
        while self.state.cache.pools[0].free.untouched < self.config.num_pages:
            self.run(1)

    def _step(self) -> int:
        self.state, plan = scheduler.schedule(self.config, self.state, 0.0)
        self.state, _ = scheduler.commit(self.config, self.state, plan, scheduler.Results.repeating(1, plan.spans))
        return len(plan.spans)

    def _request(self) -> Request:
        prompt = frozen_ints(np.arange(self.prompt // 4), self.rng.integers(50_000, size=self.prompt * 3 // 4))
        params = self.params[self.rng.integers(len(self.params))]
        self.submitted += 1
        return Request(self.submitted, prompt, params, deadline=1e9 + self.submitted)


def measure_time() -> bool:
    """Ten times the pool or the queue is no more work for a step. Ten times the batch is as much more as it runs."""
    running, pages, queue = _RUNNING.value, _PAGES.value, _QUEUE.value
    sizes = [(running, pages, queue), (running, 10 * pages, queue), (running, pages, 10 * queue)]
    sizes.append((10 * running, 10 * pages, queue))
    loads = [Load(running=running, pages=pages, queue=queue) for running, pages, queue in sizes]
    for load in loads:
        load.fill()
    rounds = [[load.run(_STEPS.value) for load in loads] for _ in range(_ROUNDS.value)]
    print(f"{'running':>8}{'pages':>10}{'waiting':>10}{'ms a step':>12}{'ratio':>8}{'ms a submit':>14}")
    slowdowns, first_spans = [], statistics.median(turns[0].running for turns in rounds)
    for case, (_, pages, queue) in enumerate(sizes):
        ratio = statistics.median(turns[case].step / turns[0].step for turns in rounds)
        step, submit, spans = map(statistics.median, zip(*(turns[case] for turns in rounds), strict=True))
        print(f"{spans:>8.0f}{pages:>10,}{queue:>10,}{1e3 * step:>12.2f}{ratio:>8.2f}{1e3 * submit:>14.3f}")
        slowdowns.append(ratio * first_spans / spans)
    return max(slowdowns) <= _MOST_SLOWDOWN


def measure_memory() -> bool:
    """Counts Python's live objects, and resident bytes too, since arrays and the maps' nodes are not among those."""
    load, objects, resident = Load(running=32, pages=256, queue=32, prompt=32, output=2), [], []
    print(f"{'requests':>10}{'objects':>12}{'resident MiB':>14}")
    for tenth in range(1, 11):
        while load.state.counters.completed < _REQUESTS.value * tenth // 10:
            load.run(1)
        gc.collect()
        objects.append(sys.getallocatedblocks())
        resident.append(psutil.Process().memory_info().rss)
        print(f"{load.state.counters.completed:>10,}{objects[-1]:>12,}{resident[-1] / 2**20:>14.1f}")
    return objects[-1] - objects[4] <= _MOST_NEW_OBJECTS and resident[-1] - resident[4] <= _MOST_NEW_BYTES


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments: {argv[1:]}")
    # Memory goes first: a leak could hide in what the long queues free.
    verdicts = {}
    if "memory" in _PARTS.value:
        verdicts["Memory is flat"] = measure_memory()
    if "growth" in _PARTS.value:
        verdicts[f"A step is at most {_MOST_SLOWDOWN} times slower for its work"] = measure_time()
    for target, met in verdicts.items():
        print(f"{target}: {'yes' if met else 'NO'}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    app.run(main)
