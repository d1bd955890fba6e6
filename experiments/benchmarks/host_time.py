"""Measures the host's whole time for a decode step, in an engine whose model is tiny.

    python experiments/benchmarks/host_time.py
    python experiments/benchmarks/host_time.py --baseline=../other-checkout

It is the CPU time of the thread that steps, with Python's collector on: scheduling, packing, dispatch, outputs, commit
and the step's share of detokenizing. Each checkout runs in a process of its own, and they take turns, so that a busy
machine slows both alike. Only documented names are used, so the baseline may be any release.
"""

import contextlib
import gc
import itertools
import multiprocessing
import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from tiny_model import VOCAB, tiny_checkpoint

_BASELINE = flags.DEFINE_string("baseline", None, "A checkout of mirjax to compare with.")
_RUNNING = flags.DEFINE_multi_integer("running", [256, 32], "Requests that run at once.", lower_bound=1)
_DECODE_STEPS = flags.DEFINE_multi_integer("decode_steps", [1, 8], "The engine's.", lower_bound=1)
_PAGE_SIZE = flags.DEFINE_integer("page_size", 64, "The engine's. This is a GPU's default.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Turns that each checkout takes.", lower_bound=1)
_SHORT, _LONG = 17, 17 + 128


def generation(llm: Any, params: Any) -> np.ndarray:
    """The host's seconds and the steps in which a full batch runs to its end. Its pages fill out of step."""
    generator, config = np.random.default_rng(0), llm.config
    prompts = [
        generator.integers(VOCAB, size=1 + row % config.page_size).tolist() for row in range(config.max_num_seqs)
    ]
    llm.clear_cache()
    steps, start = llm.stats().steps, time.thread_time()
    llm.generate(prompts, params)
    return np.array([time.thread_time() - start, llm.stats().steps - steps])


def serve(pipe: Connection, checkout: Path, model: Path, fields: dict[str, Any]) -> None:
    """Sends the milliseconds for a step whenever it is asked: the difference between a long run and a short one."""
    sys.path[:0] = str(checkout), str(checkout / "kernels")
    import mirjax

    short, long = (mirjax.SamplingParams(max_tokens=count, temperature=0, ignore_eos=True) for count in (_SHORT, _LONG))
    with mirjax.LLM(model, **fields, progress=False) as llm:
        llm.generate([1], short)  # This caches the tokenizer, so that every checkout starts as a second run would.
    with mirjax.LLM(model, **fields, progress=False) as llm:
        generation(llm, short)
        gc.collect()  # Or loading and compiling would leave a full collection due in one of the runs.
        while pipe.recv():
            seconds, steps = generation(llm, long) - generation(llm, short)
            pipe.send(1e3 * seconds / steps)


@contextlib.contextmanager
def engine_of(checkout: Path, model: Path, fields: dict[str, Any]) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs, checkout, model, fields), daemon=True)
    process.start()
    theirs.close()
    measure(ours)  # Waits until it has compiled, so that it does not disturb another's turn.
    yield ours
    ours.send(False)
    process.join()


def measure(engine: Connection) -> float:
    engine.send(True)
    return engine.recv()


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments: {argv[1:]}")
    checkouts = [Path(__file__).resolve().parents[2]]
    if _BASELINE.value is not None:
        checkouts.append(Path(_BASELINE.value).resolve())
        if not (checkouts[-1] / "mirjax" / "__init__.py").exists():
            raise app.UsageError(f"{checkouts[-1]} is no checkout of mirjax; make one with git worktree add")
    columns = ["requests", "decode_steps", "ms a step", *(["baseline", "times as fast"] if checkouts[1:] else [])]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    size = _PAGE_SIZE.value
    with tiny_checkpoint() as model:
        for running, decode_steps in itertools.product(_RUNNING.value, _DECODE_STEPS.value):
            fields = {"max_num_seqs": running, "max_num_batched_tokens": running * size, "decode_steps": decode_steps}
            fields |= {"page_size": size, "num_pages": running * (2 + _LONG // size), "max_model_len": size + _LONG}
            with contextlib.ExitStack() as stack:
                engines = [stack.enter_context(engine_of(checkout, model, fields)) for checkout in checkouts]
                rounds = [list(map(measure, engines)) for _ in range(_ROUNDS.value)]
            cells = list(map(spread, zip(*rounds, strict=True)))
            if checkouts[1:]:
                cells.append(spread([theirs / ours for ours, theirs in rounds]))
            print(f"| {running} | {decode_steps} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
