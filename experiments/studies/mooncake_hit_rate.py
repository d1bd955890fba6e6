"""Replays the Mooncake conversation trace with an ample pool and with smaller ones.

It prints each simulated hit rate, and how much faster than the trace's own clock the simulation ran.

    python experiments/studies/mooncake_hit_rate.py --trace=conversation_trace.jsonl
"""

import time

from absl import app, flags

from mirjax.simulation import read_trace, simulate
from mirjax.types.errors import MirjaxError

_TRACE = flags.DEFINE_string("trace", None, "The Mooncake trace, as JSON Lines.", required=True)
_POOLS = flags.DEFINE_list("num_pages", ["ample", "20000"], "Pool sizes. An `ample` pool never evicts.")
_POLICY = flags.DEFINE_string("policy", "balanced", "The scheduling policy.")
_NUM_DEVICES = flags.DEFINE_integer("num_devices", 1, "The number of simulated H100s.", lower_bound=1)
_LIMIT = flags.DEFINE_integer("limit", None, "Replays only the earliest requests.", lower_bound=1)
flags.register_validator(
    _POOLS, lambda pools: all(pool == "ample" or pool.isdecimal() for pool in pools), "each is a number or `ample`"
)

PAGE_SIZE = 512
MAX_MODEL_LEN = 131072


def measure(pool: str) -> str:
    """One row of the table. The time covers reading the trace too."""
    wall, cpu = time.perf_counter(), time.process_time()
    requests = read_trace(_TRACE.value)[: _LIMIT.value]
    # A page more than each request's tokens fill leaves room for its headroom.
    ample = sum((request.prompt_tokens + request.output_tokens) // PAGE_SIZE + 2 for request in requests)
    report = simulate(
        requests,
        num_devices=_NUM_DEVICES.value,
        page_size=PAGE_SIZE,
        max_model_len=MAX_MODEL_LEN,
        num_pages=ample if pool == "ample" else int(pool),
        policy=_POLICY.value,
    )
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return (
        f"| {report.config.num_pages:,}{' (ample)' * (pool == 'ample')} | {report.completed:,} of {len(requests):,} "
        f"| {report.hit_rate:.2%} | {report.preemptions:,} | {wall:.1f} | {cpu:.1f} | {report.trace_s / wall:.1f} |"
    )


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments {argv[1:]}; name the trace with --trace")
    print("| pages | completed | simulated hit rate | preemptions | wall s | CPU s | trace s / wall s |")
    print("|---|---|---|---|---|---|---|")
    try:
        for pool in _POOLS.value:
            print(measure(pool), flush=True)
    except MirjaxError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    app.run(main)
