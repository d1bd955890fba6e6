"""Times a swap of live weights against a new engine with those weights, each up to its first two tokens.

python experiments/benchmarks/swap_benchmark.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable

import jax
from absl import app, flags

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
REPEATS = flags.DEFINE_integer("repeats", 3, "The median of so many is shown, but for a cold start.")
PARAMS = mirjax.SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)


def seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        trained, fields = (
            mirjax.load_model(MODEL.value, progress=False),
            {"compilation_cache": cache, "progress": False},
        )

        def build(*, forget: bool) -> None:
            if forget:
                jax.clear_caches()
            with mirjax.LLM(MODEL.value, weights=trained, **fields) as new:
                new.generate([1, 2, 3], PARAMS)

        builds = {
            "that compiles": seconds(lambda: build(forget=True), 1),
            "with its programs on disk": seconds(lambda: build(forget=True), REPEATS.value),
            "with its programs in memory": seconds(lambda: build(forget=False), REPEATS.value),
        }
        llm = mirjax.LLM(MODEL.value, **fields)
        llm.generate([1, 2, 3], PARAMS)
        swap = seconds(lambda: (llm.update_weights(trained), llm.generate([1, 2, 3], PARAMS)), REPEATS.value)
    print(f"a swap: {swap:.2f} s")
    for name, build_s in builds.items():
        print(f"a new engine {name}: {build_s:.2f} s, {build_s / swap:.1f} times as long")


if __name__ == "__main__":
    app.run(main)
