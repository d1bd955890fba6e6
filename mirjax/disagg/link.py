"""Control messages between two engines, over `multiprocessing.connection`. Pages go separately, by a carrier."""

import contextlib
import logging
import queue
import socket
import threading
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

from mirjax.engine.codec import REQUEST_TAGS, Codec
from mirjax.types.errors import PeerError

logger = logging.getLogger("mirjax")
_CODEC = Codec(REQUEST_TAGS)
_MOST_GREETING_BYTES = 2**16
_PROOF_S = 10.0


class Link:
    """A connection that exchanges dicts. Sending never blocks, so it is safe inside `locks.edit()`.

    Attributes:
        lost: Why the link has ended, once it has.
    """

    def __init__(self, channel: socket.socket) -> None:
        channel.settimeout(None)
        if channel.family in (socket.AF_INET, socket.AF_INET6):
            channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.lost: str | None = None
        self._socket, self._connection = channel, Connection(channel.dup().detach())
        self._outbox: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    @property
    def local_host(self) -> str:
        """This end's own address, which the other end can reach."""
        return self._socket.getsockname()[0]

    def authenticate(self, secret: str, *, listening: bool) -> None:
        """Each end proves that it has the secret, without sending it. The end that dialled goes first."""
        # With a key for each direction, neither end's answer can be played back as the other's.
        dialler, listener = (f"{role} {secret}".encode() for role in ("dialler", "listener"))
        with self._time_limit(_PROOF_S, "proof of the secret"), _naming_the_loss():
            try:
                if listening:
                    deliver_challenge(self._connection, dialler)
                    answer_challenge(self._connection, listener)
                else:
                    answer_challenge(self._connection, dialler)
                    deliver_challenge(self._connection, listener)
            except (AuthenticationError, AssertionError):  # Python 3.11 asserts that a challenge is well formed.
                raise PeerError(
                    "the two ends do not have the same secret; give pair the whole address that listen returned"
                ) from None

    def greet(self, greeting: dict[str, Any]) -> None:
        """Sends this end's handshake. Call it before `start`."""
        with _naming_the_loss():
            self._connection.send_bytes(_CODEC.dumps(greeting))

    def greeting(self, timeout_s: float) -> dict[str, Any]:
        """Receives the other end's handshake."""
        with self._time_limit(timeout_s, "greeting"), _naming_the_loss():
            return dict(_CODEC.loads(self._connection.recv_bytes(_MOST_GREETING_BYTES)))

    def start(self, handle: Callable[[dict[str, Any]], None], on_loss: Callable[[], None]) -> None:
        """Starts the reader and writer threads.

        The reader calls `handle` for each message, and `on_loss` at the end.
        """

        def read() -> None:
            with self._ending():
                while True:
                    handle(_CODEC.loads(self._connection.recv_bytes()))
            on_loss()

        def write() -> None:
            with self._ending():
                while (message := self._outbox.get()) is not None:
                    self._connection.send_bytes(_CODEC.dumps(message))

        self.spawn(read)
        self.spawn(write)

    def send(self, **message: Any) -> None:
        self._outbox.put(message)

    def spawn(self, work: Callable[..., None], *arguments: Any) -> None:
        """Runs `work` on a thread that `close` waits for."""
        thread = threading.Thread(target=work, args=arguments, name="mirjax-link", daemon=True)
        with self._lock:
            self._threads = [other for other in self._threads if other.is_alive()] + [thread]
            thread.start()

    def end(self, cause: str) -> None:
        self.lost = self.lost or cause
        self._outbox.put(None)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.end("the link was closed")
        while waiting := [t for t in self._threads if t.is_alive() and t is not threading.current_thread()]:
            waiting[0].join()
        self._connection.close()
        self._socket.close()

    @contextlib.contextmanager
    def _time_limit(self, seconds: float, awaited: str) -> Iterator[None]:
        """Ends the link if the whole block takes longer, so a peer gains nothing by sending a byte at a time."""
        timer = threading.Timer(seconds, self.end, [f"the other end gave no {awaited} in {seconds:g} s; check it"])
        timer.daemon = True
        timer.start()
        try:
            yield
        except PeerError:
            if self.lost:
                raise PeerError(self.lost) from None
            raise
        finally:
            timer.cancel()

    @contextlib.contextmanager
    def _ending(self) -> Any:
        try:
            with _naming_the_loss():
                yield
        except Exception as error:  # Whatever one peer sends, the engine goes on without it.
            self.end(str(error))


@contextlib.contextmanager
def _naming_the_loss() -> Any:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise PeerError("the other engine is gone") from error
    except (OSError, ValueError, TypeError) as error:
        raise PeerError(f"the other end is no mirjax engine, or the link broke ({error})") from error
