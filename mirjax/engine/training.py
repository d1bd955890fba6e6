"""What an engine does beside a trainer: it lends its caches' memory, and takes new weights."""

from mirjax.engine.core import Core
from mirjax.engine.loop import Loop
from mirjax.errors import InvalidArgumentError
from mirjax.scheduler import replicas


def sleep(loop: Loop, in_flight: str) -> None:
    core = loop.core
    _settle(loop, in_flight)
    with core.paused("sleep"):
        _drop_caches(core)
        with core.turns.edit():
            core.asleep = True


def wake(core: Core) -> None:
    with core.paused("wake"):
        try:
            for part in core.runner.parts:
                part.allocate()
        except BaseException:
            for part in core.runner.parts if core.asleep else ():
                part.drop_caches()
            raise
        with core.turns.edit():
            core.asleep = False


def _settle(loop: Loop, in_flight: str) -> None:
    """With `finish`, it waits only for the requests that are there now, so that other threads cannot keep it."""
    if in_flight not in ("finish", "recompute"):
        raise InvalidArgumentError(f"in_flight must be 'finish' or 'recompute', but is {in_flight!r:.80}")
    core = loop.core
    with core.turns.changed:
        first_later = core.next_id
    if in_flight == "finish" and not core.asleep:
        loop.run_until(lambda: next(iter(core.clients), first_later) >= first_later)


def _drop_caches(core: Core) -> None:
    for part in core.runner.parts:
        part.drop_caches()
    with core.turns.edit():
        core.apply(replicas.restart)
