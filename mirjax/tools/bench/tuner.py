"""Autotunes attention: times each back end's candidate tiles on this device, and stores those that beat its default."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import jax

from mirjax.tools.bench import attention
from mirjax.tools.bench.attention import Problem
from mirjax.tools.bench.setup import Heads, Setup
from mirjax.tools.bench.trial import Outcome, Trial, attempt, measure
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax_kernels import IMPLEMENTATIONS
from mirjax_kernels.attention import tuning
from mirjax_kernels.attention.selection import backend

Tiles = Mapping[str, int]
# Tiles are stored only with this speedup in the geometric mean, and at least this ratio on every workload.
_LEAST_GAIN, _WORST_CASE = 1.05, 0.95


def tune(setup: Setup, shapes: Sequence[Heads], seconds: float) -> bool:
    """Tunes the config's attention back end, or with `auto` every one that runs here, for about `seconds` at most.

    Each result is stored as soon as it is known. Returns False if some back end failed with its default tiles.
    """
    deadline, asked = time.monotonic() + seconds, setup.config.attention
    # Where a Pallas kernel runs, the engine takes it, so `xla` gets only the time that is left.
    names = sorted(IMPLEMENTATIONS, key="xla".__eq__) if asked == "auto" else [asked]
    file, succeeded = _writable_file(), []
    print(f"Tuning on {setup.device.device_kind}: {setup.dtype}, pages of {setup.page_size}", flush=True)
    for name in names:
        reasons = {heads: _why_untunable(name, Problem(setup, heads, setup.sizes.tuning[0])) for heads in shapes}
        for reason in dict.fromkeys(filter(None, reasons.values())):
            print(f"No {name}: {reason}", flush=True)
        parts = [(heads, phase) for heads in shapes if not reasons[heads] for phase in tuning.PHASES]
        for done, (heads, phase) in enumerate(parts):
            problems = [Problem(setup, heads, spans) for spans in setup.sizes.tuning if spans.phase == phase]
            if (left := deadline - time.monotonic()) > 0:
                succeeded.append(_tune_phase(name, problems, file, time.monotonic() + left / (len(parts) - done)))
            else:
                print(f"No {name} {phase}: out of time; raise --minutes", flush=True)
    print(f"\nThe table is {file}" if any(succeeded) else "\nNothing was tuned.")
    return all(succeeded)


def fastest(
    candidates: Sequence[Tiles], time_with: Callable[[Tiles | None], list[Outcome]], deadline: float
) -> Tiles | None:
    """The best of the candidates, or None if the default tiles are about as fast.

    The first candidate is tried even past the deadline. The winner must win a second timing too, since the best of many
    is partly luck.
    """

    def default() -> list[Outcome]:
        if fault := _fault(outcomes := time_with(None)):
            raise MirjaxError(f"the default tiles fail, so there is nothing to beat: {fault}")
        return outcomes

    def gain(tiles: Tiles, baseline: list[Outcome], again: str = "") -> float:
        if fault := _fault(outcomes := time_with(tiles)):
            print(f"  {_format_tiles(tiles):44}{fault}", flush=True)
            return 0.0
        ratios = [theirs.median / ours.median for ours, theirs in zip(outcomes, baseline, strict=True)]
        print(f"  {_format_tiles(tiles) + again:44}{''.join(f'{ratio:17.2f}x' for ratio in ratios)}", flush=True)
        return statistics.geometric_mean(ratios) if min(ratios) >= _WORST_CASE else 0.0

    first = default()
    print(f"  {'default':44}{''.join(f'{outcome.median * 1e3:15.3f} ms' for outcome in first)}", flush=True)
    gains = [gain(tiles, first) for place, tiles in enumerate(candidates) if not place or time.monotonic() < deadline]
    if untried := len(candidates) - len(gains):
        print(f"  {untried} more need a larger --minutes", flush=True)
    if max(gains, default=0) < _LEAST_GAIN:
        return None
    best = candidates[gains.index(max(gains))]
    return best if gain(best, default(), " again") >= _LEAST_GAIN else None


def _tune_phase(name: str, problems: list[Problem], file: Path, deadline: float) -> bool:
    setup, shape, phase = problems[0].setup, problems[0].shape, problems[0].spans.phase
    key = tuning.Key.of(setup.device.device_kind, name, shape, phase)
    trials = [attention.paged(name, problem) for problem in problems]

    def run(trials: list[Trial], tiles: Tiles | None, *, timed: bool = True) -> list[Outcome]:
        with tuning.using(tuning.Table().updated({key: tiles})):
            return [attempt(functools.partial(measure, trial, setup, setup.dtype, timed=timed)) for trial in trials]

    title = f"{name} {phase}, {shape.heads}/{shape.kv_heads} heads of {shape.head_dim}"
    print(f"\n{title:46}{''.join(f'{p.spans.requests} x {p.spans.context}'.rjust(18) for p in problems)}")
    candidates = [tiling._asdict() for tiling in backend(name).candidates(shape, phase)]  # type: ignore[attr-defined]
    # The stored tiles go first, or a run that is short of time would drop them untried.
    stored = tuning.load(file).get(key)
    candidates.sort(key=lambda candidate: candidate != stored)
    try:
        tiles = fastest(candidates, functools.partial(run, trials), deadline)
    except MirjaxError as error:
        print(f"  {error}", flush=True)
        return False
    if tiles:
        # The key does not tell a window layer from a full one, so the tiles must serve both.
        windowed = Problem(setup, problems[0].heads, problems[0].spans, window=setup.sizes.window)
        served = [problem for problem in (problems[0], windowed) if name in attention.backends(problem).usable]
        checks = [attention.ragged(name, problem) for problem in served]
        if fault := _fault(run(checks, tiles, timed=False)):
            print(f"  on a ragged batch, {fault}")
            tiles = None
    tuning.store(file, {key: tiles})
    print(f"  takes {_format_tiles(tiles) if tiles else 'the default'}", flush=True)
    return True


def _why_untunable(name: str, problem: Problem) -> str | None:
    if reason := attention.backends(problem).reasons.get(name):
        return reason
    return None if hasattr(backend(name), "candidates") else "it has no tiles"


def _writable_file() -> Path:
    """The file of tuned tiles, checked for writing before any time is spent."""
    if jax.process_count() > 1:
        raise InvalidArgumentError("a program of several processes always takes the default tiles; tune in one process")
    if (file := tuning.path()) is None:
        raise InvalidArgumentError(f"{tuning.VARIABLE} is empty, which turns tuned tiles off; unset it, or name a file")
    try:
        tuning.store(file, {})
    except ValueError as error:
        raise InvalidArgumentError(str(error)) from error
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {file}: {error.strerror}; set {tuning.VARIABLE} to a path") from error
    return file


def _fault(outcomes: Sequence[Outcome]) -> str | None:
    faults = (
        outcome.problem or f"WRONG, with an error of {outcome.error:.1e}" for outcome in outcomes if not outcome.ok
    )
    return next(faults, None)


def _format_tiles(tiles: Tiles) -> str:
    return " ".join(f"{name}={size}" for name, size in tiles.items())
