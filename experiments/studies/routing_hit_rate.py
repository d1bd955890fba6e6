"""Replays the Mooncake conversation trace on replicas, and prints each routing's simulated hit rate and imbalance.

python experiments/studies/routing_hit_rate.py --trace=conversation_trace.jsonl
"""

import time

from absl import app, flags

from mirjax.config import ROUTINGS
from mirjax.simulation import simulate
from mirjax.types.errors import MirjaxError

_TRACE = flags.DEFINE_string("trace", None, "The Mooncake trace, as JSON Lines.", required=True)
_ROUTINGS = flags.DEFINE_multi_enum("routing", ["affinity", "round_robin"], ROUTINGS, "The routings to compare.")
_REPLICAS = flags.DEFINE_integer("replicas", 8, "The number of replicas.", lower_bound=1)
_NUM_DEVICES = flags.DEFINE_integer("num_devices", 1, "The simulated H100s of each replica.", lower_bound=1)
_NUM_PAGES = flags.DEFINE_integer("num_pages", None, "Each replica's pool. By default, what fits.", lower_bound=1)
_LIMIT = flags.DEFINE_integer("limit", None, "Replays only the earliest requests.", lower_bound=1)

PAGE_SIZE = 512
MAX_MODEL_LEN = 131072


def measure(routing: str) -> str:
    """One row of the table."""
    cpu = time.process_time()
    report = simulate(
        _TRACE.value,
        limit=_LIMIT.value,
        routing=routing,
        data_parallel_size=_REPLICAS.value,
        tensor_parallel_size=_NUM_DEVICES.value,
        page_size=PAGE_SIZE,
        max_model_len=MAX_MODEL_LEN,
        num_pages=_NUM_PAGES.value,
    )
    first_token = "-" if report.first_token_s is None else f"{report.first_token_s.mean:.2f}"
    return (
        f"| {routing} | {report.config.num_pages:,} | {report.completed:,} of {len(report.requests):,} "
        f"| {report.hit_rate:.2%} | {report.imbalance.requests:.3f} | {report.imbalance.computed_tokens:.3f} "
        f"| {first_token} | {report.preemptions:,} | {time.process_time() - cpu:.0f} |"
    )


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments {argv[1:]}; name the trace with --trace")
    print(
        "| routing | pages | completed | simulated hit rate | most requests / mean | most computed tokens / mean "
        "| simulated mean first token, s | preemptions | CPU s |"
    )
    print("|---" * 9 + "|")
    try:
        for routing in _ROUTINGS.value:
            print(measure(routing), flush=True)
    except MirjaxError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    app.run(main)
