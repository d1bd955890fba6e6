"""Holds the current state, and advances it: `schedule`, the devices, `commit`."""

import contextlib
import functools
import logging
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from jax.profiler import StepTraceAnnotation, TraceAnnotation

from mirjax.config import ResolvedConfig
from mirjax.engine.collector import collection_deferred
from mirjax.engine.flight import PendingStep
from mirjax.engine.hosts import Clock, Hosts, StepBroadcast
from mirjax.engine.locks import Locks
from mirjax.jax_scope import require_unforked
from mirjax.runtime import AnyRunner, Output
from mirjax.runtime.device import is_out_of_memory
from mirjax.scheduler import Event, Plan, Result, replicas
from mirjax.scheduler.replicas import Replicas
from mirjax.types.errors import EngineAsleepError, EngineClosedError, ErrorCode, MirjaxError, PeerError
from mirjax.types.request import Outcome, Request, Role

logger = logging.getLogger("mirjax")
T = TypeVar("T")


class Client(Protocol):
    """Whoever waits for one request: an `RequestOutputState`, or another engine."""

    id: int
    refusal: Outcome | None
    matcher: Any

    def request(self, request_id: int, now: float) -> Request: ...

    def accept(self, output: Output) -> Result: ...

    def report(self, event: Event, now: float) -> None: ...

    def abandon(self, outcome: Outcome, now: float) -> None: ...


class Core:
    """Every method is safe to call from any thread, except those that say that they need an edit.

    Attributes:
        clients: By request, until it ends.
        flights: The steps that were sent to the devices and are not yet committed.
        observer: Is told of every event, inside the edit that brings it.
        role: That of new requests which another engine could prefill.
        journals: Each is told the name, the arguments and the result of every change to the state.
    """

    def __init__(self, config: ResolvedConfig, runner: AnyRunner, fingerprint: bytes, hosts: Hosts) -> None:
        self.config, self.runner, self.hosts = config, runner, hosts
        self.replicas, self.clock, self.locks = Replicas.initial(config, fingerprint), Clock(), Locks(self._settle)
        self.clients: dict[int, Client] = {}
        self.observer: Callable[[Event], None] = lambda event: None
        self.role, self.next_id, self.last_step_s = Role.WHOLE, 0, 0.0
        self._idle_at: Replicas | None = None
        self.flights: list[PendingStep] = []
        self._landed_at = 0.0
        self.journals: list[Callable[[str, tuple[Any, ...], Any], None]] = []
        self.asleep = self.freed = False
        self.sleeper: threading.Thread | None = None
        self._arrivals: list[Client] = []
        self._cancels: list[int] = []
        self._ended: MirjaxError | None = None

    @property
    def busy(self) -> bool:
        """Whether steps have something to do."""
        return bool(self.clients) and not self.asleep

    @property
    def stalled(self) -> bool:
        """The last step found nothing to do, and nothing has happened since."""
        return self.replicas is self._idle_at

    def submit(self, clients: Sequence[Client]) -> None:
        """Queues all of them at one moment, or none if it raises. With several hosts, that moment is the next step."""
        with self.locks.edit():
            self.require_awake()
            for request_id, client in enumerate(clients, self.next_id):
                client.id = request_id
            self.next_id += len(clients)
            if self.hosts.many:
                self._arrivals += clients
                self.clients |= {client.id: client for client in clients}
            else:
                self._arrive(clients, self.clock.now())

    def cancel(self, ids: Iterable[int] | None = None) -> None:
        """The garbage collector may close a stream in the middle of an edit, so cancels run at an edit's end."""
        require_unforked()
        with self.locks.changed:
            self._cancels += self.clients if ids is None else ids
            if not self.locks.editing:
                with self.locks.edit():
                    pass

    def step(self, *, unless: Callable[[], bool] = lambda: False, ahead: bool = False) -> tuple[Plan, ...]:
        """With `ahead` it may leave its step in flight, and commit the one before. Call `land` after the last such.

        Hosts plan only after they have met, and that waits for the devices.
        """
        with self.locks.use_devices():
            with self.locks.changed:
                if wanted := not unless():
                    self.require_awake()
            if wanted:
                with self._failing_all():
                    ahead = ahead and self.config.overlap and not self.hosts.many
                    return self._step(self._meet(None).now, ahead=ahead)
            return (Plan(),) * self.config.data_parallel_size

    def land(self) -> None:
        if self.flights:
            with self.locks.use_devices(), self._failing_all():
                self._land()

    @contextlib.contextmanager
    def paused(self, purpose: str, *, unless_ended: bool = False) -> Iterator[None]:
        """Between steps, and the same two in every process. The block has the devices to itself."""
        with self.locks.use_devices():
            with self._failing_all():
                self._land()
                while self._ended is None and (news := self._meet(purpose)).pause is None:
                    self._step(news.now)
            if not unless_ended:
                self.require_open()
            try:
                yield
            except PeerError as error:
                if self.hosts.many:
                    with self.locks.edit():
                        self._fail_all(error)
                raise

    def change_caches(self, method: str, *arguments: Any) -> None:
        """Calls a method of each replica's `Cache`, and runs the page moves that it asks for."""
        with self.paused(method), self._failing_all():
            with self.locks.edit():
                self.replicas, plans = self._change(replicas.change_caches, method, *arguments)
            self._send(plans)
            self._land()

    def apply(self, change: Callable[..., replicas.Next], *arguments: Any) -> None:
        """One of the functions in `scheduler.replicas`. It needs an edit."""
        self._advance(*self._change(change, *arguments))

    def on_device(self, work: Callable[[], T], plans: Sequence[Plan] = ()) -> T | None:
        """In a turn. If it fails, the caches are rebuilt, the requests of `plans` are blamed, and it gives None."""
        try:
            return self.hosts.guard(work)
        except BaseException as error:
            if self.hosts.many:
                raise  # The other processes would not know to recover.
            cause = f"{type(error).__name__}: {error}"
            logger.warning("a device step failed, so the caches are rebuilt and its requests run again (%s)", cause)
            self.flights.clear()
            for part in self.runner.parts:
                part.drop_caches()
            plans, out_of_memory = plans or (Plan(),) * self.config.data_parallel_size, is_out_of_memory(error)
            with self.locks.edit():
                self.apply(replicas.recover, plans, cause, out_of_memory)
            if out_of_memory and (limit := self.replicas.states[0].step_limit):
                logger.warning("memory ran out, so a step now has at most %d tokens", limit.tokens)
            if not isinstance(error, Exception):
                raise
            return None

    def end(self) -> None:
        """Cancels every request, and takes no more."""
        with self.locks.edit():
            self._ended = self._ended or EngineClosedError("the engine is closed; make a new LLM")
            outcome = Outcome.failure(ErrorCode.CANCELLED, "the engine was closed")
            self._cancel(None, outcome)
            self._abandon(outcome)

    def free(self) -> None:
        with self.locks.use_devices(), self.locks.edit():
            self.flights.clear()
            for part in self.runner.parts:
                part.close()
            self.freed = True
            self.apply(replicas.forget, 0)

    def require_open(self) -> None:
        require_unforked()
        if self._ended is not None:
            raise type(self._ended)(*self._ended.args)

    def require_awake(self) -> None:
        self.require_open()
        if self.asleep:
            raise EngineAsleepError("the engine is asleep, and has no caches; call wake() first")

    def _change(self, change: Callable[..., T], *arguments: Any) -> T:
        result = change(self.config, self.replicas, *arguments)
        for journal in self.journals:
            journal(change.__name__, arguments, result)
        return result

    def _cancel(self, *arguments: Any) -> None:
        """Giving pages back asks the user's order of eviction, which may raise. A cancel itself never does."""
        try:
            self.apply(replicas.cancel, *arguments)
        except Exception as error:
            logger.exception("a cancel raised, and every request in the engine was failed")
            self._fail_all(error)

    def _arrive(self, clients: Sequence[Client], now: float) -> None:
        requests = [client.request(client.id, now) for client in clients]
        if self.role is Role.DECODE:
            requests = [
                own._replace(role=self.role) if own.samples and own.role is Role.WHOLE else own for own in requests
            ]
        state, events = self._change(replicas.submit_all, requests, [client.refusal for client in clients])
        self.clients |= {client.id: client for client in clients}
        self._advance(state, events)

    def _settle(self) -> None:
        while self._cancels and not self.hosts.many:
            ids, self._cancels = self._cancels, []
            self._cancel(ids)

    def _meet(self, pause: str | None) -> StepBroadcast:
        """Brings in what the leader has seen since the last step, so that every process makes the same plan."""
        if not self.hosts.many:
            return StepBroadcast(self.clock.now(), [], [], pause)
        with self.locks.changed:
            own = StepBroadcast(self.clock.now(), list(map(_checksum, self._arrivals)), list(self._cancels), pause)
        news = self.hosts.agree(own, busy=self.replicas.busy)
        with self.locks.edit():
            if not self.hosts.leads:
                self.clock.set(news.now)
            arrived, self._arrivals = self._arrivals[: len(news.arrivals)], self._arrivals[len(news.arrivals) :]
            self._arrive(arrived, news.now)
            self.apply(replicas.cancel, news.cancels)
            later = {client.id for client in self._arrivals}
            self._cancels[: len(own.cancels)] = [each for each in own.cancels if each in later]
        return news

    @collection_deferred()
    def _step(self, now: float, *, ahead: bool = False) -> tuple[Plan, ...]:
        with StepTraceAnnotation("step", step_num=max(each.steps for each in self.replicas.counters)):
            plans = self._plan(now)
            self._send(plans)
            self._land(keep=plans if ahead else None)
        return plans

    def _plan(self, now: float) -> tuple[Plan, ...]:
        with self.locks.edit(), TraceAnnotation("schedule"):
            state, plans = self._change(replicas.schedule, now)
            idle = not self.flights and not any(plan.has_work or plan.events for plan in plans)
            if idle and state.busy and state.waits_until is None and state.counters == self.replicas.counters:
                raise RuntimeError(f"the scheduler found nothing to do in {state.states}")
            self._idle_at = state if idle else None
            self._advance(state, [event for plan in plans for event in plan.events])
        return plans

    def _send(self, plans: Sequence[Plan]) -> None:
        if any(plan.has_work for plan in plans):
            with self.locks.changed:
                asking = (self.clients.get(span.state.id) for plan in plans for span in plan.spans if span.samples)
                guides = {client.id: client.matcher for client in asking if client and client.matcher}
            start = functools.partial(self.hosts.guard, lambda: self.runner.start(plans, guides))
            self.flights.append(PendingStep.of(plans, start, self.config.page_size))

    def _land(self, keep: Sequence[Plan] | None = None) -> None:
        """Waits for the steps in flight and commits them, but for that of `keep` if the next may be planned on it."""
        while self.flights and not (self.flights[0].plans is keep and self.flights[0].lets_plan and self.clients):
            plans, sent_at, outputs, _ = self.flights[0]
            if (done := self.on_device(outputs, plans)) is None:
                return
            began, self._landed_at = max(sent_at, self._landed_at), time.perf_counter()
            self.last_step_s = self._landed_at - began
            with self.locks.edit(), TraceAnnotation("commit"):
                del self.flights[:1]
                results = []
                for plan, own in zip(plans, done, strict=True):
                    clients = (self.clients.get(span.state.id) for span in plan.spans)
                    results.append([c.accept(each) if c else Result() for c, each in zip(clients, own, strict=True)])
                self.apply(replicas.commit, plans, results)

    def _advance(self, state: Replicas, events: Iterable[Event]) -> None:
        self.replicas, now = state, self.clock.now()
        for event in events:
            self.clients[event.state.id].report(event, now)
            self.observer(event)
            if event.state.outcome is not None:
                del self.clients[event.state.id]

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
        self.flights.clear()
        self.apply(replicas.forget, len(self.clients))
        self._abandon(Outcome.failure(ErrorCode.PEER_LOST if lost else ErrorCode.INTERNAL, message))
        if self.hosts.many:
            self._ended = PeerError(f"the engine has stopped, as {message}")

    def _abandon(self, outcome: Outcome) -> None:
        """Ends the clients that are left, with no word from the scheduler."""
        clients, self.clients, self._arrivals = self.clients, {}, []
        for client in clients.values():
            client.abandon(outcome, self.clock.now())


def _checksum(client: Client) -> int:
    request = client.request(client.id, 0.0)
    digests = b"".join(each.digest for each in request.encodings)
    return zlib.crc32(
        request.prompt.tobytes() + digests + repr(request._replace(prompt=request.prompt[:0], encodings=())).encode()
    )
