"""What every request passes through: access, the limits, the watch on its client, and the form of its errors."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mirjax.server.access import require_access
from mirjax.server.errors import ApiError
from mirjax.server.metrics import Metrics
from mirjax.server.options import ServerOptions
from mirjax.server.wire import END_OF_EVENTS, body_part, error_response, events

# The status under which nginx logs a client that went away. It appears only in the metrics.
_CLIENT_GONE = 499


class _ClientGone(Exception):
    """The client has disconnected, or has stopped reading."""


class Traffic:
    """The requests in progress. Only the event loop uses it.

    Attributes:
        working: How many of them are POST requests, which `max_requests` limits.
    """

    def __init__(self) -> None:
        self.working, self._aborted = 0, False
        self._tasks: set[asyncio.Task[None]] = set()

    def abort(self) -> None:
        """Cancels them all, and any that come later."""
        self._aborted = True
        for task in self._tasks:
            task.cancel()

    def watch(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        if self._aborted:
            task.cancel()

    @contextlib.contextmanager
    def admitted(self, most: int) -> Iterator[None]:
        if self.working >= most:
            message = f"the server is full with {most} requests; try again later, or raise max_requests"
            raise ApiError(429, message, code="queue_full")
        self.working += 1
        try:
            yield
        finally:
            self.working -= 1


class Gateway:
    """ASGI middleware. The application runs as a task, which is cancelled if the client leaves or the server stops."""

    def __init__(self, app: ASGIApp, options: ServerOptions, traffic: Traffic, metrics: Metrics) -> None:
        self._app, self._options, self._traffic, self._metrics = app, options, traffic, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, exchange = time.perf_counter(), _Exchange(scope, receive, send, self._options)
        self._traffic.watch(task := asyncio.create_task(self._answer(exchange)))
        try:
            await task
        except asyncio.CancelledError:
            await exchange.fail(ApiError(503, "the server is shutting down; try again later", code="shutting_down"))
        except Exception as error:
            await exchange.fail(error)
        finally:
            self._metrics.count(scope["path"], exchange.status, time.perf_counter() - began)

    async def _answer(self, exchange: "_Exchange") -> None:
        scope, options = exchange.scope, self._options
        require_access(options, scope["method"], scope["path"], Headers(scope=scope))
        if scope["method"] != "POST":
            await self._app(scope, exchange.receive, exchange.send)
            return
        with self._traffic.admitted(options.max_requests):
            scope["body"] = await exchange.read_body()
            with exchange.cancelling_on_disconnect():
                await self._app(scope, exchange.receive, exchange.send)


class _Exchange:
    """One request's connection to its client."""

    def __init__(self, scope: Scope, receive: Receive, send: Send, options: ServerOptions) -> None:
        self.scope, self.receive, self._send, self._options = scope, receive, send, options
        self.status = _CLIENT_GONE
        self._started = self._finished = self._gone = False

    async def read_body(self) -> bytes:
        """A body that is declared too large is refused unread."""
        limit, seconds, parts = self._options.max_body_bytes, self._options.client_timeout_s, list[bytes]()
        too_large = ApiError(413, f"the body has more than {limit:,} bytes; send less, or raise max_body_bytes")
        if int(Headers(scope=self.scope).get("content-length", 0)) > limit:
            raise too_large
        size, more = 0, True
        try:
            async with asyncio.timeout(seconds):
                while more:
                    if (message := await self.receive())["type"] == "http.disconnect":
                        self._gone = True
                        raise _ClientGone
                    parts.append(message.get("body", b""))
                    size, more = size + len(parts[-1]), message.get("more_body", False)
                    if size > limit:
                        raise too_large
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {seconds:g} s; send it faster") from None
        return b"".join(parts)

    @contextlib.contextmanager
    def cancelling_on_disconnect(self) -> Iterator[None]:
        answering = asyncio.current_task()

        async def watch() -> None:
            await self.receive()  # After the body, the only message is the end of the connection or of the response.
            if not self._finished and answering is not None:
                self._gone = True
                answering.cancel()

        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            watcher.cancel()

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._started, self.status = True, message["status"]
            request_id = (b"x-request-id", f"req_{secrets.token_hex(12)}".encode())
            message = {**message, "headers": [*message["headers"], request_id, (b"x-content-type-options", b"nosniff")]}
        try:
            async with asyncio.timeout(self._options.client_timeout_s):
                await self._send(message)
        except TimeoutError:
            self._gone = True
            raise _ClientGone from None
        self._finished = message["type"] == "http.response.body" and not message.get("more_body")

    async def fail(self, cause: Exception) -> None:
        """Sends the error as the response, or as the last event of a stream that has begun."""
        if self._gone:
            self.status = _CLIENT_GONE
        elif not self._finished:
            error = ApiError.of(cause)
            with contextlib.suppress(_ClientGone):
                if self._started:
                    self.status = error.status
                    await self.send(body_part(events([error.body]) + END_OF_EVENTS, last=True))
                else:
                    await error_response(error)(self.scope, self.receive, self.send)
