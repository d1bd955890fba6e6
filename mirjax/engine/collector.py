"""Keeps Python's cycle collector out of the middle of a step."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collection_deferred() -> Iterator[None]:
    """A collection that falls due runs after the block.

    A step makes several records for each request, and frees those of the step before only at its end. In between, they
    look like growth and age into the oldest generation, which soon costs a pause that scans the whole process.
    """
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
