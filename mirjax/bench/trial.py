"""Runs a kernel on the device, checks what it gave, and times the same program."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mirjax.bench.setup import Setup

# The output, the state and the inputs.
Carry = tuple[Any, Any, tuple[Any, ...]]
_PRIME = 1_048_573
# A sample is long enough to hide the wait for the device, and slow work gets fewer of them.
_SHORTEST_SAMPLE_S, _LONGEST_SAMPLING_S = 0.05, 15.0


class Cost(NamedTuple):
    """The least that some work must move and multiply, and the dtype of its products."""

    bytes: float
    flops: float
    dtype: np.dtype


class Trial(NamedTuple):
    """`run(state, *inputs)` gives an output and the new state. `error` judges the output of the last of its `calls`.

    The arrays are on the host, so a trial can be repeated.
    """

    run: Callable[..., tuple[Any, Any]]
    state: Any
    inputs: tuple[Any, ...]
    error: Callable[[Any], float]
    calls: int


class Outcome(NamedTuple):
    """The seconds of each sample, and the error beside its limit; or else the `problem` that stopped the work."""

    seconds: tuple[float, ...] = ()
    error: float | None = None
    limit: float = 0.0
    problem: str | None = None

    @property
    def sound(self) -> bool:
        return self.problem is None and (self.error is None or self.error <= self.limit)

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


def attempt(work: Callable[[], Outcome]) -> Outcome:
    """A compiler or a device may refuse in any way, and the rest of a report is still worth having."""
    try:
        return work()
    except Exception as error:
        return Outcome(problem=f"{type(error).__name__}: {' '.join(str(error).split()):.400}")


def measure(trial: Trial, setup: Setup, dtype: np.dtype, *, timed: bool = True) -> Outcome:
    """A wrong kernel gets no time."""
    carry = jax.device_put(first_carry(trial), setup.device, may_alias=False)
    program = repeated.lower(trial.run, trial.calls, carry).compile()
    carry = program(carry)
    outcome = Outcome((), trial.error(jax.device_get(carry[0])), max(1e-4, 2 * float(jnp.finfo(dtype).eps)))
    if not (timed and outcome.sound):
        return outcome

    def launch(count: int) -> None:
        nonlocal carry
        for _ in range(count):
            carry = program(carry)
        jax.block_until_ready(carry)

    count = math.ceil(_SHORTEST_SAMPLE_S / sample(lambda: launch(1), 1)[0])
    seconds = sample(lambda: launch(count), setup.samples)
    return outcome._replace(seconds=tuple(each / (count * trial.calls) for each in seconds))


def first_carry(trial: Trial) -> Carry:
    out, _ = jax.eval_shape(trial.run, trial.state, *trial.inputs)
    return jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), out), trial.state, trial.inputs


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, keep_unused=True)
def repeated(run: Callable[..., tuple[Any, Any]], calls: int, carry: Carry) -> Carry:
    """Inputs go round the loop through a barrier, so that no work leaves it. All is donated, so nothing is copied."""

    def call(_: Any, carry: Carry) -> Carry:
        inputs = lax.optimization_barrier(carry[2])
        return *run(carry[1], *inputs), inputs

    return lax.fori_loop(0, calls, call, carry)


def sample(work: Callable[[], object], samples: int) -> tuple[float, ...]:
    seconds: list[float] = []
    while len(seconds) < samples and sum(seconds) < _LONGEST_SAMPLING_S:
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return tuple(seconds)


def noise(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> np.ndarray:
    """Normal values. A large array repeats them, which is quick, but with a prime period, so that its rows differ."""
    return np.resize((scale * rng.standard_normal(min(math.prod(shape), _PRIME), np.float32)).astype(dtype), shape)


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """Of the worst row. Attention over many keys gives small values, so an absolute bound would pass zeros."""
    found, wanted = (np.asarray(each).astype(np.float64).reshape(len(wanted), -1) for each in (found, wanted))
    return float(np.max(np.linalg.norm(found - wanted, axis=1) / np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)))
