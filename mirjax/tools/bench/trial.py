"""Runs a kernel on the device, verifies its output, and times the same compiled program."""

import functools
import itertools
import math
import time
import traceback
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mirjax.tools.bench.setup import Setup
from mirjax_kernels.selection import Op

# The output, the state and the inputs.
Carry = tuple[Any, Any, tuple[Any, ...]]
_PRIME = 1_048_573
# A sample is long enough to hide the wait for the device, and slow work gets fewer of them.
_SHORTEST_SAMPLE_S, LONGEST_SAMPLING_S = 0.05, 4.0


class Cost(NamedTuple):
    """The minimum bytes and FLOPs of some work, and the dtype of its matmuls."""

    bytes: float
    flops: float
    dtype: np.dtype


class Trial(NamedTuple):
    """A kernel call to measure. Its arrays are on the host, so it can be repeated.

    Attributes:
        run: `run(state, *inputs)` returns an output and the new state.
        error: The error of the last call's output against a reference.
        calls: The number of calls in one program.
    """

    run: Callable[..., tuple[Any, Any]]
    state: Any
    inputs: tuple[Any, ...]
    error: Callable[[Any], float]
    calls: int


class Outcome(NamedTuple):
    """The result of some work.

    Attributes:
        seconds: The time of each sample.
        error: Its error against a reference, for which `limit` is the tolerance.
        problem: The exception that stopped it, with its traceback in `trace`.
    """

    seconds: tuple[float, ...] = ()
    error: float | None = None
    limit: float = 0.0
    problem: str | None = None
    trace: str = ""

    @property
    def ok(self) -> bool:
        return self.problem is None and (self.error is None or self.error <= self.limit)

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


class Backends(NamedTuple):
    """The back ends of an `op` that can run some work here, and the `reasons` why the others cannot."""

    op: str
    usable: tuple[str, ...] = ("xla",)
    reasons: Mapping[str, str] = {}

    @staticmethod
    def of(op: Op, shapes: Sequence[Hashable], setup: Setup) -> "Backends":
        """Sorts an op's back ends for these shapes. `xla` comes last, as an engine takes it only if no other runs."""
        reasons = {}
        for name, shape in itertools.product(op.implementations, shapes):
            try:
                reason = op.unsupported(name, shape, setup.device, interpret=setup.config.interpret)
            except Exception as error:  # Pallas is experimental, so another jax may fail even to import it.
                reason = f"loading it raised {one_line(error)}"
            if reason:
                reasons[name] = reason
        usable = sorted((name for name in op.implementations if name not in reasons), key="xla".__eq__)
        return Backends(op.name, tuple(usable), reasons)


def attempt(work: Callable[[], Outcome]) -> Outcome:
    """Runs the work, and turns any exception into an `Outcome`, so that the rest of the benchmark still runs."""
    try:
        return work()
    except Exception as error:
        return Outcome(problem=one_line(error), trace=traceback.format_exc())


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()):.400}"


def measure(trial: Trial, setup: Setup, dtype: np.dtype, *, timed: bool = True) -> Outcome:
    """Compiles and verifies a trial, and times it only if its output is right."""
    carry = jax.device_put(first_carry(trial), setup.device, may_alias=False)
    program = repeated.lower(trial.run, trial.calls, carry).compile()
    carry = program(carry)
    outcome = Outcome((), trial.error(jax.device_get(carry[0])), max(1e-4, 2 * float(jnp.finfo(dtype).eps)))
    if not (timed and outcome.ok):
        return outcome

    def launch(count: int) -> float:
        nonlocal carry
        started = time.perf_counter()
        for _ in range(count):
            carry = program(carry)
        jax.block_until_ready(carry)
        return time.perf_counter() - started

    count = math.ceil(_SHORTEST_SAMPLE_S / launch(1))
    seconds = sample(lambda: launch(count), setup.samples)
    return outcome._replace(seconds=tuple(total / (count * trial.calls) for total in seconds))


def first_carry(trial: Trial) -> Carry:
    out, _ = jax.eval_shape(trial.run, trial.state, *trial.inputs)
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), out), trial.state, trial.inputs


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2, keep_unused=True)
def repeated(run: Callable[..., tuple[Any, Any]], calls: int, carry: Carry) -> Carry:
    """Calls `run` `calls` times in one program, with donated buffers. A barrier stops XLA from hoisting any work."""

    def call(_: Any, carry: Carry) -> Carry:
        inputs = lax.optimization_barrier(carry[2])
        return *run(carry[1], *inputs), inputs

    return lax.fori_loop(0, calls, call, carry)


def sample(timed: Callable[[], float], samples: int) -> tuple[float, ...]:
    """The results of `samples` calls of `timed`, or of fewer if it is slow."""
    enough, seconds = time.monotonic() + LONGEST_SAMPLING_S, [timed()]
    while len(seconds) < samples and time.monotonic() < enough:
        seconds.append(timed())
    return tuple(seconds)


def noise(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any, scale: float = 1.0) -> np.ndarray:
    """Normal random values. For speed a large array repeats them, with a prime period so that its rows differ."""
    return np.resize((scale * rng.standard_normal(min(math.prod(shape), _PRIME), np.float32)).astype(dtype), shape)


def relative_error(found: np.ndarray, wanted: np.ndarray) -> float:
    """The worst row's relative error. Attention over many keys is small, so an absolute bound would pass zeros."""
    found, wanted = (np.asarray(array).astype(np.float64).reshape(len(wanted), -1) for array in (found, wanted))
    return float(np.max(np.linalg.norm(found - wanted, axis=1) / np.maximum(np.linalg.norm(wanted, axis=1), 1e-30)))
