"""Keeps Python's cycle collector out of the middle of a step."""

import contextlib
import gc
import os
from collections.abc import Iterator

# It has an entry while a step has turned the collector off. A process that is forked then has no step to end.
_deferring: list[None] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: gc.enable() if _deferring else None)


@contextlib.contextmanager
def collection_deferred() -> Iterator[None]:
    """A collection that falls due runs after the block.

    A step makes several records for each request, and frees those of the step before only at its end. In between, they
    look like growth and age into the oldest generation, which soon costs a pause that scans the whole process.
    """
    if not gc.isenabled():
        yield
        return
    _deferring.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _deferring.pop()
