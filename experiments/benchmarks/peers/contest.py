"""What every engine in a benchmark can do, and the table that compares them."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from timing import summary, take_turns, wait_until_idle

import mirjax

Tokens = list[int]


class Engine(Protocol):
    name: str

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        """Generates exactly `lengths` greedy tokens. All prompts arrive at once, and may reuse earlier calls' K/V."""

    def clear(self) -> None:
        """Empties the KV cache."""


class Mirjax:
    """mirjax as an `Engine`. Its times include the scheduler, log-probabilities and detokenizing, which peers skip."""

    name = "mirjax"

    def __init__(self, llm: mirjax.LLM) -> None:
        self.llm, self.clear = llm, llm.clear_cache

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        params = [mirjax.SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in lengths]
        return [completion.token_ids for completion in self.llm.generate(prompts, params)]


class Row(NamedTuple):
    """For each round: `rates` are tokens a second, and `ratios` its time over mirjax's. `same` counts equal tokens."""

    engine: str
    rates: np.ndarray
    ratios: np.ndarray
    same: int


def compare(
    ours: Mirjax,
    peers: Sequence[Engine],
    prompts: list[Tokens],
    lengths: list[int],
    *,
    tokens: int,
    cold: bool,
    repeats: int,
    seconds: float,
) -> list[Row]:
    """Times the engines on the same prompts. A run counts as `tokens` tokens, and a `cold` one has an empty cache."""
    engines, outputs = [ours, *peers], dict[Engine, np.ndarray]()

    def before(engine: Engine) -> None:
        if cold:
            engine.clear()
        wait_until_idle()

    def run(engine: Engine) -> None:
        generated = engine.generate(prompts, lengths)
        if list(map(len, generated)) != lengths:
            raise RuntimeError(f"{engine.name} gave outputs of {list(map(len, generated))} tokens, not {lengths}")
        outputs[engine] = np.concatenate(generated)

    compiled = ours.llm.stats().compilations
    times = take_turns({engine: functools.partial(run, engine) for engine in engines}, repeats, before, seconds)
    if count := ours.llm.stats().compilations - compiled:
        warnings.warn(f"mirjax compiled {count} programs while it was timed", stacklevel=2)
    same = {engine: int((outputs[engine] == outputs[ours]).sum()) for engine in engines}
    return [
        Row(engine.name, np.divide(tokens, elapsed), np.divide(elapsed, times[ours]), same[engine])
        for engine, elapsed in times.items()
    ]


def print_heading() -> None:
    print(f"{'work':14}{'engine':38}{'rounds':6}{'tokens a second':>28}{'mirjax is faster by':>24}{'same tokens':>15}")


def print_rows(work: str, rows: Sequence[Row]) -> None:
    for row in rows:
        against = "" if row is rows[0] else f"{summary(row.ratios, 2):>24}{f'{row.same} of {rows[0].same}':>15}"
        print(f"{work:14}{row.engine:38}{len(row.rates):6}{summary(row.rates, 1):>28}{against}", flush=True)
