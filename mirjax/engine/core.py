"""The engine core: it holds the scheduler's state, and advances it by `schedule`, the device step and `commit`."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from jax.profiler import StepTraceAnnotation, TraceAnnotation

from mirjax.config import ResolvedConfig
from mirjax.engine.locks import Locks
from mirjax.engine.output_processor import Client, OutputProcessor
from mirjax.jax_scope import require_unforked
from mirjax.runtime import AnyRunner, Outputs
from mirjax.runtime.device import is_out_of_memory
from mirjax.scheduler import Plan
from mirjax.scheduler.commands import CacheCommand, Cancel, Command, Commit, Recover, Reset, Schedule, Submit
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.types.errors import EngineAsleepError, EngineClosedError, ErrorCode, MirjaxError, PeerError
from mirjax.types.request import Outcome

logger = logging.getLogger("mirjax")
T = TypeVar("T")
Listener = Callable[[Command, Transition], None]


class Clock:
    """Seconds, which can be set to go on from another process's or from a snapshot's."""

    def __init__(self) -> None:
        self._offset = 0.0

    def now(self) -> float:
        return time.monotonic() + self._offset

    def set(self, now: float) -> None:
        self._offset = now - time.monotonic()


class Intake:
    """Passes submissions and cancels to the scheduler at once. `Lockstep` replaces it in an engine of several hosts.

    Attributes:
        alone: No other process shares the engine. So it may plan ahead, and recover from a failed step.
    """

    alone = True

    def submit(self, core: "Core", clients: Sequence[Client]) -> None:
        core.enqueue(clients, core.clock.now())

    def cancel(self, core: "Core", ids: list[int]) -> None:
        core.abort(Cancel(ids))

    def sync(self, core: "Core", pause: str | None) -> tuple[float, bool]:
        """Runs before each step or pause. Returns the time, and whether the engine pauses now."""
        return core.clock.now(), pause is not None

    def guard(self, work: Callable[[], T]) -> T:
        """Runs work that uses the devices."""
        return work()


class PendingStep(NamedTuple):
    """A step between its plan and its commit. `outputs` waits for the devices. If it `leads`, the next need not."""

    plans: Sequence[Plan]
    sent_at: float
    outputs: Callable[[], list[Outputs]]
    leads: bool


class Core:
    """Every method is safe to call from any thread, except those that say that they need an edit of `locks`.

    Others read its attributes, and change them only through its methods.

    Attributes:
        pending: The steps that were sent to the devices and are not yet committed.
        sleeper: The thread that put the engine to sleep, while it sleeps.
    """

    def __init__(self, config: ResolvedConfig, runner: AnyRunner, fingerprint: bytes, intake: Intake) -> None:
        self.config, self.runner, self.intake = config, runner, intake
        self.replicas, self.output_processor = Replicas.initial(config, fingerprint), OutputProcessor(config)
        self.clock, self.locks = Clock(), Locks(self._run_cancels)
        self.pending: list[PendingStep] = []
        self.sleeper: threading.Thread | None = None
        self.next_id, self.last_step_s, self.freed = 0, 0.0, False
        self._listeners: list[Listener] = []
        self._cancels: list[int] = []
        self._idle_at: Replicas | None = None
        self._last_done_at = 0.0
        self._ended: MirjaxError | None = None

    @property
    def clients(self) -> Mapping[int, Client]:
        """By request, until it ends."""
        return self.output_processor.clients

    @property
    def asleep(self) -> bool:
        return self.sleeper is not None

    @property
    def busy(self) -> bool:
        """Whether steps have something to do."""
        return bool(self.clients) and not self.asleep

    @property
    def stalled(self) -> bool:
        """The last step found nothing to do, and nothing has happened since."""
        return self.replicas is self._idle_at

    # Requests.

    def submit(self, clients: Sequence[Client]) -> None:
        """Queues all of them at one moment, or none if it raises."""
        with self.locks.edit():
            self.require_awake()
            for request_id, client in enumerate(clients, self.next_id):
                client.id = request_id
            self.next_id += len(clients)
            with self.output_processor.adding(clients):
                self.intake.submit(self, clients)

    def cancel(self, ids: Iterable[int] | None = None) -> None:
        """The garbage collector may close a stream in the middle of an edit, so cancels run at an edit's end."""
        require_unforked()
        with self.locks.changed:
            self._cancels += self.clients if ids is None else ids
            if not self.locks.editing:
                with self.locks.edit():
                    pass

    # Steps.

    def step(self, *, unless: Callable[[], bool] = lambda: False, ahead: bool = False) -> tuple[Plan, ...]:
        """Runs one step. With `ahead` it may commit only the step before: call `drain` after the last such."""
        with self.locks.use_devices():
            with self.locks.changed:
                if wanted := not unless():
                    self.require_awake()
            if wanted:
                with self._failing_all():
                    now, _ = self.intake.sync(self, None)
                    return self._step(now, ahead=ahead and self.config.overlap and self.intake.alone)
            return (Plan(),) * self.config.data_parallel_size

    def drain(self) -> None:
        """Waits for the pending steps, and commits them."""
        if self.pending:
            with self.locks.use_devices(), self._failing_all():
                self._commit_pending()

    @contextlib.contextmanager
    def paused(self, purpose: str, *, unless_ended: bool = False) -> Iterator[None]:
        """Pauses every host at the same step boundary, and gives the caller sole use of the devices."""
        with self.locks.use_devices():
            with self._failing_all():
                self._commit_pending()
                while self._ended is None:
                    now, pauses = self.intake.sync(self, purpose)
                    if pauses:
                        break
                    self._step(now)
            if not unless_ended:
                self.require_open()
            try:
                yield
            except PeerError as error:
                if not self.intake.alone:
                    with self.locks.edit():
                        self._fail_all(error)
                raise

    def change_cache(self, command: CacheCommand) -> None:
        """Applies the command between steps, and runs the page moves that it asks for."""
        with self.paused(type(command).__name__), self._failing_all():
            with self.locks.edit():
                plans = self.apply(command).plans
            self._send(plans)
            self._commit_pending()

    def on_device(self, work: Callable[[], T], plans: Sequence[Plan] = ()) -> T | None:
        """Needs the devices. If the work fails, the KV cache is rebuilt, `plans` are blamed, and it returns None."""
        try:
            return self.intake.guard(work)
        except BaseException as error:
            if not self.intake.alone:
                raise  # The other processes would not know to recover.
            cause, out_of_memory = f"{type(error).__name__}: {error}", is_out_of_memory(error)
            message = "a device step failed, so the caches are rebuilt and its requests run again (%s)"
            # The traceback shows which line of a custom model or processor raised.
            logger.warning(message, cause, exc_info=isinstance(error, Exception) and not out_of_memory)
            self.pending.clear()
            for part in self.runner.parts:
                part.drop_caches()
            with self.locks.edit():
                self.apply(Recover(plans, cause, out_of_memory))
            if out_of_memory and (limit := self.replicas.states[0].step_limit):
                logger.warning("memory ran out, so a step now has at most %d tokens", limit.tokens)
            if not isinstance(error, Exception):
                raise
            return None

    # Changes of state. Each needs an edit.

    def apply(self, command: Command) -> Transition:
        """The one way to the next state."""
        transition = command.apply(self.config, self.replicas)
        self.replicas = transition.replicas
        for listener in self._listeners:
            listener(command, transition)
        self.output_processor.report(transition.events, self.clock.now())
        return transition

    def enqueue(self, clients: Sequence[Client], now: float) -> None:
        requests = [client.request(now) for client in clients]
        self.apply(Submit(requests, [client.refusal for client in clients]))

    def abort(self, command: Cancel) -> None:
        """Giving pages back asks the user's order of eviction, which may raise. A cancel itself never does."""
        try:
            self.apply(command)
        except Exception as error:
            logger.exception("a cancel raised, and every request in the engine was failed")
            self._fail_all(error)

    def resume(self, start: Transition, clients: Sequence[Client], next_id: int) -> None:
        """Starts a new engine from the state and the requests of another."""
        with self.output_processor.adding(clients):
            self.replicas, self.next_id = start.replicas, next_id
            self.output_processor.report(start.events, self.clock.now())

    def set_asleep(self, asleep: bool) -> None:
        self.sleeper = threading.current_thread() if asleep else None

    def subscribe(self, listener: Listener) -> None:
        """From now on, the listener hears of every command, inside the edit that applies it."""
        self._listeners = [*self._listeners, listener]

    def unsubscribe(self, listener: Listener) -> None:
        self._listeners = [other for other in self._listeners if other != listener]

    # Closing.

    def end(self) -> None:
        """Cancels every request, and takes no more."""
        with self.locks.edit():
            self._ended = self._ended or EngineClosedError("the engine is closed; make a new LLM")
            outcome = Outcome.failure(ErrorCode.CANCELLED, "the engine was closed")
            self.abort(Cancel(None, outcome))
            self.output_processor.abandon(outcome, self.clock.now())

    def free(self) -> None:
        with self.locks.use_devices(), self.locks.edit():
            self.pending.clear()
            for part in self.runner.parts:
                part.close()
            self.freed = True
            self.apply(Reset())

    def require_open(self) -> None:
        require_unforked()
        if self._ended is not None:
            raise type(self._ended)(*self._ended.args)

    def require_awake(self) -> None:
        self.require_open()
        if self.asleep:
            raise EngineAsleepError("the engine is asleep, and has no caches; call wake() first")

    def _step(self, now: float, *, ahead: bool = False) -> tuple[Plan, ...]:
        with StepTraceAnnotation("step", step_num=max(counters.steps for counters in self.replicas.counters)):
            plans = self._schedule(now)
            self._send(plans)
            self._commit_pending(but=plans if ahead else None)
        return plans

    def _schedule(self, now: float) -> tuple[Plan, ...]:
        with self.locks.edit(), TraceAnnotation("schedule"):
            counters = self.replicas.counters
            state, events, plans = self.apply(Schedule(now))
            idle = not (self.pending or events or any(plan.has_work for plan in plans))
            if idle and state.busy and state.waits_until is None and state.counters == counters:
                raise RuntimeError(f"the scheduler found nothing to do in {state.states}")
            self._idle_at = state if idle else None
        return plans

    def _send(self, plans: Sequence[Plan]) -> None:
        if not any(plan.has_work for plan in plans):
            return
        with self.locks.changed:
            guides = self.output_processor.guides(plans)
        sent_at = time.perf_counter()
        try:
            outputs, leads = self.intake.guard(functools.partial(self.runner.start, plans, guides))
        except BaseException as error:
            # It is raised when the outputs are read, so that an earlier step is still committed first.
            outputs, leads = functools.partial(_raise, error), False
        self.pending.append(PendingStep(plans, sent_at, outputs, leads and not _lone_with_stop_strings(plans)))

    def _commit_pending(self, but: Sequence[Plan] | None = None) -> None:
        """Commits the pending steps in order. That of the plans `but` stays, if the next may be planned on it."""
        while self.pending and not (self.pending[0].plans is but and self.pending[0].leads and self.clients):
            plans, sent_at, wait, _ = self.pending[0]
            if (outputs := self.on_device(wait, plans)) is None:
                return
            began, self._last_done_at = max(sent_at, self._last_done_at), time.perf_counter()
            self.last_step_s = self._last_done_at - began
            with self.locks.edit(), TraceAnnotation("commit"):
                del self.pending[:1]
                self.apply(Commit(plans, self.output_processor.process(plans, outputs)))

    def _run_cancels(self) -> None:
        while self._cancels:
            ids, self._cancels = self._cancels, []
            self.intake.cancel(self, ids)

    @contextlib.contextmanager
    def _failing_all(self) -> Iterator[None]:
        """If a policy or the engine raises, nothing hangs. A lost process is no error here: the requests report it."""
        try:
            yield
        except Exception as error:
            with self.locks.edit():
                self._fail_all(error)
            if not isinstance(error, PeerError):
                raise

    def _fail_all(self, error: Exception) -> None:
        lost = isinstance(error, PeerError)
        message = str(error) if lost else f"the engine raised {type(error).__name__}: {error}"
        self.pending.clear()
        self.apply(Reset(failed=len(self.clients)))
        outcome = Outcome.failure(ErrorCode.PEER_LOST if lost else ErrorCode.INTERNAL, message)
        self.output_processor.abandon(outcome, self.clock.now())
        if not self.intake.alone:
            self._ended = PeerError(f"the engine has stopped, as {message}")


def _raise(error: BaseException) -> list[Outputs]:
    raise error


def _lone_with_stop_strings(plans: Sequence[Plan]) -> bool:
    """Only the host sees a stop string, and a lone request would lose more by a step too many than it gains."""
    spans = [plan.spans for plan in plans if plan.spans]
    return len(spans) == 1 and len(spans[0]) == 1 and bool(spans[0].rows.records[0].request.params.stop)
