"""Holds the current state, and advances it: `schedule`, the device, `commit`.

One lock guards the state, and is free while the device runs, so `submit` and `cancel` never wait for a step.
Steps take turns. Any thread that waits for a result runs them, unless the background loop is doing so.
"""

import atexit
import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from mirjax import scheduler
from mirjax.cache.interface import Cache
from mirjax.config import ResolvedConfig
from mirjax.engine.answer import Answer
from mirjax.engine.interrupts import interrupts_deferred
from mirjax.errors import EngineClosedError, ErrorCode
from mirjax.request import Outcome
from mirjax.runtime import AnyRunner
from mirjax.scheduler import Event, Plan, Result, SchedulerState

logger = logging.getLogger("mirjax")


class Core:
    """Every method is safe to call from any thread."""

    def __init__(self, config: ResolvedConfig, runner: AnyRunner, fingerprint: bytes) -> None:
        self.config, self.runner = config, runner
        self.state = scheduler.initial_state(config, fingerprint)
        self.last_step_s = 0.0
        self._answers: dict[int, Answer] = {}
        self._cancels: list[Iterable[int] | None] = []
        self._changed = threading.Condition()
        self._next_id = self._turns_given = self._turns_over = 0
        self._editing = self._closed = self._exiting = False
        self._loop: threading.Thread | None = None

    def submit(self, answers: Sequence[Answer]) -> None:
        """Queues all of them at one moment, or none if it raises."""
        with self._edit():
            self.require_open()
            state, events, now = self.state, list[Event](), time.monotonic()
            for request_id, answer in enumerate(answers, self._next_id):
                state, ended = scheduler.submit(self.config, state, answer.request(request_id, now), answer.refusal)
                events += ended
            for answer in answers:
                answer.id, self._answers[self._next_id] = self._next_id, answer
                self._next_id += 1
            self._advance(state, events)

    def cancel(self, ids: Iterable[int] | None = None) -> None:
        """The garbage collector may close a stream in the middle of an edit, so cancels run at an edit's end."""
        with self._changed:
            self._cancels.append(ids)
            if not self._editing:
                with self._edit():
                    pass

    def step(self, *, unless: Callable[[], bool] = lambda: False) -> Plan:
        with self._turn():
            with self._edit():
                if unless():
                    return Plan()
                self.require_open()
                state, plan = scheduler.schedule(self.config, self.state, time.monotonic())
                if state.requests and not plan.has_work and state.counters == self.state.counters:
                    raise RuntimeError(f"the scheduler found nothing to do in {state}")
                self._advance(state, plan.events)
            self._execute(plan)
            return plan

    def change_cache(self, change: Callable[[Cache], Cache]) -> None:
        """Applies a pure change between steps, and runs the page moves that it asks for."""
        with self._turn():
            with self._edit():
                self.require_open()
                cache, moves = change(self.state.cache).drain_moves()
                self.state = dataclasses.replace(self.state, cache=cache)
            self._execute(Plan(moves=moves))

    def warmup(self) -> None:
        self.require_open()
        self.runner.compile()
        with self._turn():
            self.require_open()
            self.runner.allocate()

    def run_until(self, done: Callable[[], bool], timeout: float | None = None) -> bool:
        """Returns False if the time ran out first. `done` must hold by the time that every request has ended."""
        deadline = None if timeout is None else time.monotonic() + timeout
        if timeout and not done():
            self.run_in_background()  # A step on this thread, which may compile, could not be cut short.
        while True:
            with self._changed:
                left = None if deadline is None else deadline - time.monotonic()
                self._changed.wait_for(lambda: done() or not (self._loop or self._turns_over < self._turns_given), left)
                if done() or (deadline is not None and time.monotonic() >= deadline):
                    return done()
            self.step(unless=done)

    def run_in_background(self) -> None:
        """Runs steps on a thread until no request is left. An idle engine has no thread, so it costs nothing."""
        with self._edit():
            if self._loop is None and self.state.requests:
                self._loop = threading.Thread(target=self._run_loop, name="mirjax-loop", daemon=True)
                atexit.register(self._stop_loop)
                self._loop.start()

    def close(self) -> None:
        with self._edit():
            self._closed = True
            outcome = Outcome.failure(ErrorCode.CANCELLED, "the engine was closed")
            self._advance(*scheduler.cancel(self.config, self.state, outcome=outcome))
        self._stop_loop()
        with self._turn(), self._edit():
            self.runner.close()
            self._forget_everything()

    def require_open(self) -> None:
        if self._closed:
            raise EngineClosedError("the engine is closed; make a new LLM")

    def _execute(self, plan: Plan) -> None:
        if not plan.has_work:
            return
        started = time.perf_counter()
        with self._changed:
            asking = (self._answers.get(span.state.id) for span in plan.spans if span.samples)
            guides = {answer.id: answer.matcher for answer in asking if answer and answer.matcher}
        try:
            outputs = self.runner.run(plan, guides)
        except BaseException as error:
            cause = f"{type(error).__name__}: {error}"
            logger.warning("a device step failed, so the caches are rebuilt and its requests run again (%s)", cause)
            self.runner.drop_caches()
            with self._edit():
                self._advance(*scheduler.recover(self.config, self.state, plan, cause))
            if not isinstance(error, Exception):
                raise
            return
        self.last_step_s = time.perf_counter() - started
        with self._edit():
            answers = (self._answers.get(span.state.id) for span in plan.spans)
            results = [a.accept(output) if a else Result() for a, output in zip(answers, outputs, strict=True)]
            self._advance(*scheduler.commit(self.config, self.state, plan, results))

    def _advance(self, state: SchedulerState, events: Iterable[Event]) -> None:
        self.state, now = state, time.monotonic()
        for event in events:
            self._answers[event.state.id].report(event, now)
            if event.state.outcome is not None:
                del self._answers[event.state.id]

    @contextlib.contextmanager
    def _edit(self) -> Iterator[None]:
        with interrupts_deferred(), self._changed:
            self._editing = True
            try:
                yield
            finally:
                while self._cancels:
                    self._advance(*scheduler.cancel(self.config, self.state, self._cancels.pop()))
                self._editing = False
                self._changed.notify_all()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """The sole use of the device, in the order of asking. If a policy or the engine raises, nothing hangs."""
        with interrupts_deferred():
            with self._changed:
                turn, self._turns_given = self._turns_given, self._turns_given + 1
                self._changed.wait_for(lambda: self._turns_over == turn)
            try:
                yield
            except Exception as error:
                with self._edit():
                    self._fail_all(error)
                raise
            finally:
                with self._changed:
                    self._turns_over += 1
                    self._changed.notify_all()

    def _fail_all(self, error: Exception) -> None:
        """It asks nothing of the scheduler, whose state may be the cause."""
        outcome = Outcome.failure(ErrorCode.INTERNAL, f"the engine raised {type(error).__name__}: {error}")
        for answer in self._answers.values():
            answer.abandon(outcome, time.monotonic())
        counters = self.state.counters
        self._forget_everything()
        self.state = dataclasses.replace(
            self.state, counters=counters._replace(failed=counters.failed + len(self._answers))
        )
        self._answers = {}

    def _forget_everything(self) -> None:
        empty = scheduler.initial_state(self.config, self.state.cache.fingerprint)
        self.state = dataclasses.replace(empty, counters=self.state.counters)

    def _run_loop(self) -> None:
        while True:
            with self._changed:
                if self._exiting or not self.state.requests:
                    self._loop = None
                    atexit.unregister(self._stop_loop)
                    self._changed.notify_all()
                    return
            try:
                self.step(unless=lambda: not self._answers)
            except Exception:
                logger.exception("a step raised, and every request in the engine was failed")

    def _stop_loop(self) -> None:
        """Also at exit, since a process that ends while a thread is inside XLA aborts."""
        self._exiting = True
        if (loop := self._loop) is not None:
            loop.join()
