"""Records a real engine's timeline."""

import contextlib
from collections.abc import Iterator
from typing import Any

from mirjax.engine.core import Core
from mirjax.timeline import Recorder, Timeline


@contextlib.contextmanager
def timeline(core: Core, name: str) -> Iterator[Timeline]:
    def note(change: str, arguments: tuple[Any, ...], result: Any) -> None:
        recorder.observe(core.clock.now(), change, arguments, result)

    records = Timeline(f"{name} on {core.runner.parts[0].placement.device.device_kind}", simulated=False)
    with core.locks.edit():
        recorder = Recorder(records, core.config, core.replicas, core.clock.now())
        core.journals.append(note)
    try:
        yield records
    finally:
        with core.locks.edit():
            core.journals.remove(note)
            recorder.close(core.clock.now())
