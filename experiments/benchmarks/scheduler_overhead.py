"""Measures the host's time for a step: in an engine with a tiny model, and as the pool and the queue grow.

    python experiments/benchmarks/scheduler_overhead.py

Times are the CPU time of the thread that steps, with Python's collector on. The engine's include packing, dispatch and
answers; the scheduler's are `schedule` and `commit` alone. The cases take turns, so that a busy machine slows them all
alike. It exits with 1 if the scheduler's memory or time grows with what a step does not touch.
"""

import gc
import itertools
import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import psutil
from absl import app, flags
from tiny_model import VOCAB, tiny_checkpoint

import mirjax
from mirjax import scheduler
from mirjax.config import EngineConfig
from mirjax.engine.collector import collection_deferred
from mirjax.types.params import SamplingParams
from mirjax.types.request import Request, frozen_ints

_RUNNING = flags.DEFINE_integer("running", 256, "Requests that run at once.", lower_bound=1)
_PAGES = flags.DEFINE_integer("pages", 8192, "The smaller pool; the larger has ten times as many.", lower_bound=16)
_PAGE_SIZE = flags.DEFINE_integer("page_size", 16, "The engine's. A GPU's default is 64.", lower_bound=1)
_QUEUE = flags.DEFINE_integer("queue", 10_000, "The shorter queue; the longer is ten times as long.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns that each case takes.", lower_bound=1)
_STEPS = flags.DEFINE_integer("steps", 100, "Steps in a turn.", lower_bound=1)
_REQUESTS = flags.DEFINE_integer("requests", 100_000, "Requests for the memory test.", lower_bound=10)
_PARTS = flags.DEFINE_multi_enum("part", ["memory", "growth", "engine"], ["memory", "growth", "engine"], "What to run.")

_MOST_SLOWDOWN = 1.5
# Over the second half of the requests. One object kept for every 50 of them, or 24 bytes for each, is more than this.
_MOST_NEW_OBJECTS, _MOST_NEW_BYTES = 1000, 2**20

_ONE_TOKEN = scheduler.Result((1,))


class Turn(NamedTuple):
    """Means over some steps: seconds for a step and for one `submit`, and requests in a step."""

    step: float
    submit: float
    running: float


class Load:
    """A scheduler whose queue is topped up. Prompts share a start, and lengths vary so that some end in each step."""

    def __init__(self, *, running: int, pages: int, queue: int, prompt: int = 128, output: int = 64) -> None:
        config = EngineConfig(max_num_seqs=running, num_pages=pages, page_size=16, decode_steps=1, host_pages=pages)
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
        while self.state.cache.pool.device.untouched < self.config.num_pages:
            self.run(1)

    @collection_deferred()
    def _step(self) -> int:
        self.state, plan = scheduler.schedule(self.config, self.state, 0.0)
        self.state, _ = scheduler.commit(self.config, self.state, plan, [_ONE_TOKEN] * len(plan.spans))
        return len(plan.spans)

    def _request(self) -> Request:
        prompt = frozen_ints(np.arange(self.prompt // 4), self.rng.integers(50_000, size=self.prompt * 3 // 4))
        params = self.params[self.rng.integers(len(self.params))]
        self.submitted += 1
        return Request(self.submitted, prompt, params, deadline=1e9 + self.submitted)


def generation(llm: mirjax.LLM, running: int, tokens: int) -> np.ndarray:
    """The host's seconds and the steps in which a full batch gets so many tokens each. Its pages fill out of step."""
    generator, page_size = np.random.default_rng(0), llm.config.page_size
    prompts = [generator.integers(VOCAB, size=1 + row % page_size).tolist() for row in range(running)]
    llm.clear_cache()
    steps, start = llm.stats().steps, time.thread_time()
    llm.generate(prompts, mirjax.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True))
    return np.array([time.thread_time() - start, llm.stats().steps - steps])


def measure_engine() -> None:
    """A step of decoding is the difference between a long run and a short one, so it bears its share of the text."""
    short, long, page_size = 17, 17 + 128, _PAGE_SIZE.value
    print(f"{'running':>8}{'page size':>11}{'decode_steps':>14}{'ms a step':>12}{'spread':>16}{'ms a token':>12}")
    with tiny_checkpoint() as folder:
        for running, trips in itertools.product((_RUNNING.value, max(_RUNNING.value // 8, 1)), (1, 8)):
            fields = {"max_num_seqs": running, "max_num_batched_tokens": running * page_size, "decode_steps": trips}
            pages = running * (2 + long // page_size)
            size = {"page_size": page_size, "num_pages": pages, "max_model_len": page_size + long}
            with mirjax.LLM(folder, **fields, **size, progress=False) as llm:
                generation(llm, running, short)
                gc.collect()  # Or loading and compiling would leave a full collection due in one of the runs.
                extra = [generation(llm, running, long) - generation(llm, running, short) for _ in range(_ROUNDS.value)]
            times = [1e3 * seconds / steps for seconds, steps in extra]
            step, spread = statistics.median(times), f"{min(times):.2f} to {max(times):.2f}"
            print(f"{running:>8}{page_size:>11}{trips:>14}{step:>12.2f}{spread:>16}{step / trips:>12.2f}", flush=True)


def measure_time() -> bool:
    running, pages, queue = _RUNNING.value, _PAGES.value, _QUEUE.value
    sizes = [(pages, queue), (10 * pages, queue), (pages, 10 * queue)]
    loads = [Load(running=running, pages=pages, queue=queue) for pages, queue in sizes]
    for load in loads:
        load.fill()
    rounds = [[load.run(_STEPS.value) for load in loads] for _ in range(_ROUNDS.value)]
    ratios = [statistics.median(turns[case].step / turns[0].step for turns in rounds) for case in range(len(loads))]
    print(f"{'running':>8}{'pages':>10}{'waiting':>10}{'ms a step':>12}{'ratio':>8}{'ms a submit':>14}")
    for (pages, queue), turns, ratio in zip(sizes, zip(*rounds, strict=True), ratios, strict=True):
        step, submit, spans = map(statistics.median, zip(*turns, strict=True))
        print(f"{spans:>8.0f}{pages:>10,}{queue:>10,}{1e3 * step:>12.2f}{ratio:>8.2f}{1e3 * submit:>14.3f}")
    return max(ratios) <= _MOST_SLOWDOWN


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
        verdicts[f"A step is at most {_MOST_SLOWDOWN} times slower"] = measure_time()
    if "engine" in _PARTS.value:
        measure_engine()
    for target, met in verdicts.items():
        print(f"{target}: {'yes' if met else 'NO'}")
    sys.exit(not all(verdicts.values()))


if __name__ == "__main__":
    app.run(main)
