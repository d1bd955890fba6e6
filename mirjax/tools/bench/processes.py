"""Runs work in a child process, so that a crash or a hang ends only that work, and the device is free after it.

The child reads one pickle from its standard input, and writes a pickle for each message to its standard output. This
file is also the script of a worker, so it imports only the standard library.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Protocol

Send = Callable[[Any], None]
_ENDED = object()
_POLL_S, _EXIT_S = 0.5, 5.0


class Listener(Protocol):
    """Receives a child's messages. It may move its `deadline`, in `time.monotonic` seconds, after each."""

    @property
    def deadline(self) -> float: ...

    def receive(self, message: Any) -> None: ...


class ChildError(RuntimeError):
    """The child could not start, or exited with a failure."""


def run_worker(work: Callable[[Send], object], listener: Listener, log: Path) -> None:
    """Calls `work(send)` in a new Python that imports what this one would. Raises as `run_child` does."""
    run_child([sys.executable, __file__], {"PYTHONPATH": os.pathsep.join(sys.path)}, work, listener, log)


def run_child(command: Sequence[str], variables: Mapping[str, str], task: Any, listener: Listener, log: Path) -> None:
    """Passes on each message as it comes, and appends the child's standard error to `log`.

    Raises:
        ChildError: It failed.
        TimeoutError: It was killed at the listener's deadline.
    """
    # A script's own folder would come first on its path, and hide any package with the name of a file there.
    env = {**os.environ, "PYTHONSAFEPATH": "1", **variables}
    # The task is in a file, since writing to a pipe would wait for a child that never reads.
    with tempfile.TemporaryFile() as stdin, log.open("ab") as stderr:
        pickle.dump(task, stdin, protocol=4)
        stdin.seek(0)
        logged = stderr.tell()
        try:
            process = subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr, env=env)
        except OSError as error:
            raise ChildError(f"{command[0]} cannot start: {error.strerror}") from error
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(process.stdout, messages), name="mirjax-bench-reader", daemon=True).start()
    try:
        while (message := _next(messages, listener.deadline)) is not _ENDED:
            listener.receive(message)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_S)
    finally:
        # An interrupt comes first, since a kill during a kernel's self-check would mark that kernel as crashed.
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_POLL_S)
        process.kill()
        # A process that is stuck in the driver may outlast even that.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_EXIT_S)
    if process.returncode != 0:
        raise ChildError(_cause(process.returncode, log.read_bytes()[logged:].decode(errors="replace")))


def _read(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    # A child that dies may leave half a message.
    with pipe, contextlib.suppress(Exception):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(_ENDED)


def _next(messages: queue.SimpleQueue[Any], deadline: float) -> Any:
    """Waits for the next message. One that has already arrived is returned even past the deadline."""
    while True:
        try:
            return messages.get(timeout=min(max(deadline - time.monotonic(), 0), _POLL_S))
        except queue.Empty:
            if time.monotonic() >= deadline:
                raise TimeoutError from None


def _cause(code: int | None, output: str) -> str:
    if code is not None and code < 0:
        return f"the process died of signal {-code} ({signal.strsignal(-code)})"
    lines = output.strip().splitlines()
    return f"{lines[-1]:.300}" if lines else f"the process ended with status {code}"


def _serve() -> None:
    """The child's entry point: runs the pickled work, and sends anything printed to standard error."""
    messages, lock = os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)

    def send(message: Any) -> None:
        with lock:
            messages.write(pickle.dumps(message))
            messages.flush()

    def end_with(parent: int) -> None:
        """Exits when the parent does, since an orphan would hold the device's memory."""
        while os.getppid() == parent:
            time.sleep(_POLL_S)
        os._exit(1)

    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    pickle.load(sys.stdin.buffer)(send)
    sys.stdout.flush()
    # JAX's own shutdown waits for the device, which may be dead.
    os._exit(0)


if __name__ == "__main__":
    _serve()
