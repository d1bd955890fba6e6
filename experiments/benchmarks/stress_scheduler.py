"""Runs the scheduler's state machine on random episodes, with every check, for a million steps.

python experiments/benchmarks/stress_scheduler.py
python experiments/benchmarks/stress_scheduler.py --seed=1234 --steps=1  # The one episode of a seed that failed.
python experiments/benchmarks/stress_scheduler.py --pair  # Two schedulers, with hand-overs between them.
"""

import collections
import itertools
import pathlib
import sys
from collections.abc import Sequence

import tqdm
from absl import app, flags

# The machine is test support, which is not installed with the package.
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parents[2] / "tests"))

from support.machine_actions import PAIR_PATHS, PATHS, run_episode, run_pair_episode

_STEPS = flags.DEFINE_integer("steps", 1_000_000, "Start no episode after this many steps have run.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "The first episode's seed; each later one takes the next.")
_ACTIONS = flags.DEFINE_integer("actions", 100, "Random actions in an episode, before it drains.", lower_bound=1)
_PAIR = flags.DEFINE_bool("pair", False, "Prefill requests on one scheduler and decode them on another.")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"unexpected arguments: {argv[1:]}")
    paths: collections.Counter[str] = collections.Counter()
    run, names = (run_pair_episode, PATHS + PAIR_PATHS) if _PAIR.value else (run_episode, PATHS)
    with tqdm.tqdm(total=_STEPS.value, unit="step", mininterval=5) as progress:
        for episodes in itertools.count(1):
            run(_SEED.value + episodes - 1, _ACTIONS.value, paths)
            progress.update(paths["steps"] - progress.n)
            if paths["steps"] >= _STEPS.value:
                break
    print(f"{paths['steps']:,} steps in {episodes:,} episodes passed every check. Paths taken:")
    for path in names:
        print(f"  {path:<24}{paths[path]:>10,}")


if __name__ == "__main__":
    app.run(main)
