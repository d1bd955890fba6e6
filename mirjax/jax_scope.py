"""The one door to JAX: all that mirjax does there, on any thread, happens inside `engine_scope`."""

import contextlib
import os
import threading
from collections.abc import Iterator

from jax._src import xla_bridge

from mirjax.types.errors import MirjaxError
from mirjax_kernels.jax_defaults import jax_defaults

_thread = threading.local()
_forked_from_jax = False


@contextlib.contextmanager
def engine_scope() -> Iterator[None]:
    """Sets aside the caller's mesh, trace and JAX settings until the block ends. It nests, and decorates functions."""
    require_unforked()
    if in_engine_scope():
        yield
        return
    with jax_defaults():
        _thread.inside = True
        try:
            yield
        finally:
            _thread.inside = False


def in_engine_scope() -> bool:
    return getattr(_thread, "inside", False)


def is_forked() -> bool:
    """Whether this process is a fork of one in which JAX had started. Such a child has none of JAX's threads."""
    return _forked_from_jax


def require_unforked() -> None:
    if _forked_from_jax:
        raise MirjaxError(
            "this process was forked after JAX had started, so the engine would hang in it; start workers with "
            "multiprocessing.get_context('spawn'), and make an LLM in each"
        )


def _note_fork() -> None:
    global _forked_from_jax
    # JAX's own accessor takes a lock, which another thread may have held at the fork.
    _forked_from_jax = bool(xla_bridge._backends)


os.register_at_fork(after_in_child=_note_fork)
