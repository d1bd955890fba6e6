"""What every engine in a benchmark can do, and the table that compares them."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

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

    def __init__(self, llm: mirjax.LLM, name: str = "mirjax") -> None:
        self.llm, self.name, self.clear = llm, name, llm.clear_cache

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        params = [mirjax.SamplingParams(max_tokens=length, temperature=0, ignore_eos=True) for length in lengths]
        return [completion.token_ids for completion in self.llm.generate(prompts, params)]


class Row(NamedTuple):
    """For each round: `rates` are tokens a second, and `ratios` its time over mirjax's. `same` counts equal tokens."""

    engine: str
    rates: np.ndarray
    ratios: np.ndarray
    same: int


class Runs(NamedTuple):
    """An engine's time in each round, and all the tokens of its last."""

    seconds: list[float]
    tokens: np.ndarray


def compare(
    ours: Mirjax, peers: Sequence[Engine], prompts: list[Tokens], lengths: list[int], *, tokens: int, **options: Any
) -> list[Row]:
    """Times the engines on the same prompts. A run counts as `tokens` tokens."""
    return rows_against(ours, peers, time_engines([ours, *peers], prompts, lengths, **options), tokens)


def time_engines(
    engines: Sequence[Engine], prompts: list[Tokens], lengths: list[int], *, cold: bool, **rounds: Any
) -> dict[Engine, Runs]:
    """The engines take turns. A `cold` run has an empty cache."""
    outputs = dict[Engine, np.ndarray]()

    def before(engine: Engine) -> None:
        if cold:
            engine.clear()
        wait_until_idle()

    def run(engine: Engine) -> None:
        generated = engine.generate(prompts, lengths)
        if list(map(len, generated)) != lengths:
            raise RuntimeError(f"{engine.name} gave outputs of {list(map(len, generated))} tokens, not {lengths}")
        outputs[engine] = np.concatenate(generated)

    def compilations() -> int:
        return sum(engine.llm.stats().compilations for engine in engines if isinstance(engine, Mirjax))

    compiled = compilations()
    times = take_turns({engine: functools.partial(run, engine) for engine in engines}, before=before, **rounds)
    if count := compilations() - compiled:
        warnings.warn(f"mirjax compiled {count} programs while it was timed", stacklevel=2)
    return {engine: Runs(times[engine], outputs[engine]) for engine in engines}


def rows_against(ours: Mirjax, peers: Sequence[Engine], runs: Mapping[Engine, Runs], tokens: int) -> list[Row]:
    rows = []
    for engine in (ours, *peers):
        seconds, same = np.array(runs[engine].seconds), int((runs[engine].tokens == runs[ours].tokens).sum())
        rows.append(Row(engine.name, tokens / seconds, seconds / runs[ours].seconds, same))
    return rows


def converted_name(model: str) -> str:
    """The start of the names of a model's converted files."""
    return model.strip("/").replace("/", "--")


def print_heading() -> None:
    print(f"{'work':14}{'engine':38}{'rounds':6}{'tokens a second':>28}{'mirjax is faster by':>24}{'same tokens':>15}")


def print_rows(work: str, rows: Sequence[Row]) -> None:
    for row in rows:
        against = "" if row is rows[0] else f"{summary(row.ratios, 2):>24}{f'{row.same} of {rows[0].same}':>15}"
        print(f"{work:14}{row.engine:38}{len(row.rates):6}{summary(row.rates, 1):>28}{against}", flush=True)
