"""`Server`: runs the HTTP application on a thread of its own, and shuts it down."""

import asyncio
import atexit
import contextlib
import importlib.util
import ipaddress
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, Self

from mirjax.engine.shell import Shell
from mirjax.server.backend import Backend, Engine
from mirjax.server.options import ServerOptions
from mirjax.types.checks import Number
from mirjax.types.errors import InvalidArgumentError, MirjaxError

_NEEDED = ("anyio", "fastapi", "prometheus_client", "pydantic", "uvicorn")
# Longer than a client keeps an idle connection, so that it never reuses one that the server is closing.
_KEEP_ALIVE_S = 75
# For the errors of aborted requests to reach their clients.
_LAST_WORDS_S = 1.0
_POLL_S = 0.02


def require_serve_extra() -> None:
    if missing := [name for name in _NEEDED if importlib.util.find_spec(name) is None]:
        raise MirjaxError(
            f"serving needs {', '.join(missing)}; install mirjax with its serve extra, as in pip install -e '.[serve]'"
        )


class Server:
    """An engine's OpenAI endpoint, which `LLM.serve` starts. It answers until it is closed.

    Attributes:
        url: The base URL for clients, which ends in `/v1`.
        model: The name that requests give as their `model`.
    """

    def __init__(self, engine: Engine, shell: Shell, options: ServerOptions) -> None:
        require_serve_extra()
        import uvicorn

        from mirjax.server.app import make_app
        from mirjax.server.gateway import Traffic

        shell.core.require_open()
        if shell.hosts.many:
            raise InvalidArgumentError("every host of an engine must get the same requests; serve one on a single host")
        self._backend, self._socket = Backend(engine, shell, options.name), options.bind()
        self.model, self._options, self._traffic = self._backend.name, options, Traffic()
        config = uvicorn.Config(
            make_app(self._backend, options, self._traffic),
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._uvicorn = uvicorn.Server(config)
        self.url = _url_of(*self._socket.getsockname()[:2])
        self._abort_at, self._failure = float("inf"), list[BaseException]()
        self._thread = threading.Thread(target=self._run, name="mirjax-server", daemon=True)
        self._thread.start()
        while self._thread.is_alive() and not self._uvicorn.started:
            self._thread.join(_POLL_S)
        if self._failure:
            raise MirjaxError(f"the server could not start at {self.url}: {self._failure[0]}") from self._failure[0]
        atexit.register(self._close_now)

    def wait(self, ready: Callable[[], object] = lambda: None) -> None:
        """Blocks until the server is closed. On the main thread, SIGTERM or Ctrl-C closes it, and a second at once.

        `ready` is called once those signals are handled.
        """

        def on_signal(*_: object) -> None:
            self._begin_shutdown(0 if self._uvicorn.should_exit else self._options.shutdown_timeout_s)

        with contextlib.ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    handlers.callback(signal.signal, number, signal.signal(number, on_signal))
            ready()
            self._join()

    def close(self, timeout_s: float | None = None) -> None:
        """Stops listening, and gives requests in progress `timeout_s` to finish. The engine stays open.

        By default they have `shutdown_timeout_s`. Those that are left are cancelled, and their clients get an error.
        """
        self._begin_shutdown(
            self._options.shutdown_timeout_s if timeout_s is None else Number(0)("timeout_s", timeout_s)
        )
        self._join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server(url={self.url!r}, model={self.model!r}{'' if self._thread.is_alive() else ', closed'})"

    def _close_now(self) -> None:
        self.close(0)

    def _begin_shutdown(self, timeout_s: float) -> None:
        """Only sets flags, so a signal handler may call it."""
        self._abort_at = min(self._abort_at, time.monotonic() + timeout_s)
        self._uvicorn.should_exit = True

    def _join(self) -> None:
        while self._thread.is_alive():  # A signal that another thread receives would not interrupt a single wait.
            self._thread.join(10 * _POLL_S)
        atexit.unregister(self._close_now)

    def _run(self) -> None:
        try:
            with self._socket:
                asyncio.run(self._serve())
        except BaseException as error:
            self._failure.append(error)
            if self._uvicorn.started:
                raise
        finally:
            self._backend.release()

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._uvicorn.serve([self._socket]))
        while not serving.done() and time.monotonic() < self._abort_at:
            await asyncio.wait([serving], timeout=5 * _POLL_S)
        self._traffic.abort()
        await asyncio.wait([serving], timeout=_LAST_WORDS_S)
        connections: Any = self._uvicorn.server_state.connections
        for connection in list(connections):  # These clients do not read.
            connection.transport.abort()
        await serving


def _url_of(host: str, port: int) -> str:
    address = ipaddress.ip_address(host)
    if address.version == 6:
        return f"http://[{'::1' if address.is_unspecified else host}]:{port}/v1"
    return f"http://{'127.0.0.1' if address.is_unspecified else host}:{port}/v1"
