"""Records every command that reaches a scheduler, and replays them with no model and no device."""

import contextlib
import dataclasses
import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mirjax.config import ResolvedConfig
from mirjax.engine.core import Core
from mirjax.output_guard import local_path, output_file
from mirjax.scheduler import Plan, Span
from mirjax.scheduler.commands import Command, Commit, Recover, Reset, Schedule
from mirjax.scheduler.replicas import Replicas, Transition
from mirjax.snapshots import format_1
from mirjax.snapshots.folder import require_readable
from mirjax.snapshots.forms import means_the_same, run_codec, state_form
from mirjax.snapshots.settings import config_from, described
from mirjax.types.errors import InvalidArgumentError, SnapshotError
from mirjax_kernels.files import write_whole

_FORMAT, _VERSION = "mirjax run", 2
_MOST_HEAD_BYTES = 4096


class Outline(NamedTuple):
    """A `Plan` in plain numbers, which is small and can be compared.

    Attributes:
        spans: For each span, its request, start, length, samples, drafts, and a checksum of its slot and pages.
        moves: For each page copy, its source, target and pool.
        events: For each event, its request and that request's phase.
    """

    spans: tuple[tuple[int, ...], ...]
    moves: tuple[tuple[int, ...], ...]
    events: tuple[tuple[int, str], ...]
    trips: int

    @staticmethod
    def of(plan: Plan) -> "Outline":
        spans = tuple((s.state.id, s.start, s.length, s.samples, s.drafts, _checksum(s)) for s in plan.spans)
        events = tuple((event.state.id, event.state.phase.value) for event in plan.events)
        return Outline(spans, tuple(map(tuple, plan.moves)), events, plan.trips)


class Step(NamedTuple):
    """One replayed step: the `plan` made at time `now`, and `llm.state` after its commit and any planning ahead."""

    now: float
    state: Any
    plan: Any


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """A run record from `llm.record()`: the scheduler's initial state, and each command that changed it.

    A run from a release with a different scheduler has its `plans` and `inputs`, but cannot be replayed.
    """

    config: ResolvedConfig
    _start: Replicas | None
    # Each command, and whether it concerns the oldest plans in flight. Those are left out, as a replay makes them anew.
    _commands: list[tuple[Command, bool]] = dataclasses.field(default_factory=list)
    _outlines: list[tuple[Outline, ...]] = dataclasses.field(default_factory=list)
    _form: str = dataclasses.field(default_factory=state_form)
    _file: bytes | None = None

    @property
    def plans(self) -> list[Any]:
        """The `Outline` of each step's plan, or a tuple with each replica's."""
        return list(map(_unwrap_single, self._outlines))

    @property
    def inputs(self) -> list[Command]:
        """The scheduler's inputs in order: arrivals, cancels, the clock, each step's tokens and so on."""
        return [command for command, _ in self._commands]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the run to one file, atomically. It overwrites only another run record.

        The file contains the tokens of every prompt and output.
        """
        file = local_path("a run's file", path)
        try:
            _write(file, self._file or self._contents())
        except InvalidArgumentError as error:
            raise SnapshotError(f"the run cannot be written, as {error}") from error
        except OSError as error:
            raise SnapshotError(
                f"{file} cannot be written ({error.strerror}); check the path and the free space"
            ) from error

    @staticmethod
    def load(path: str | os.PathLike[str], **given: Any) -> "Run":
        """Reads a file that `save` wrote. A custom `policy` or `eviction` must be given again."""
        if unknown := given.keys() - {"policy", "eviction"}:
            raise InvalidArgumentError(f"a run replays under its own config; leave out {', '.join(sorted(unknown))}")
        head, body = _read(path)
        form = str(head.get("state_form"))
        codec = run_codec(with_state=means_the_same(form))
        with _decoding(path, form):
            configs, _, rest = zlib.decompress(body).partition(b"\n")
            values, pools = codec.loads(configs)
        config = ResolvedConfig(**config_from(values, given, "Run.load").to_dict(), pools=pools)
        if (config.eviction == "lru") != (values["eviction"] == "lru"):
            raise InvalidArgumentError(f"the run had the eviction {values['eviction']}; give that one")
        with _decoding(path, form):
            start, commands, steps = codec.loads(rest)
            if head["version"] == 1:
                commands = [(format_1.command_of(*change), False) for change in commands]
            outlines = [tuple(Outline(*fields) for fields in step) for step in steps]
        # A run with no state cannot be encoded again, so keep the file's bytes for `save`.
        return Run(config, start, commands, outlines, form, None if start else _joined(head, body))

    def __repr__(self) -> str:
        return f"Run(steps={len(self._outlines)})"

    def _note(self, command: Command, transition: Transition) -> None:
        if isinstance(command, Schedule):
            self._outlines.append(tuple(map(Outline.of, transition.plans)))
        if isinstance(command, Commit | Recover) and command.plans:
            self._commands.append((dataclasses.replace(command, plans=()), True))
        else:
            self._commands.append((command, False))

    def _contents(self) -> bytes:
        codec, commands = run_codec(with_state=True), self._commands[:]  # First, as a recording may still go on.
        outlines = [list(map(tuple, step)) for step in self._outlines[:]]
        plain = dataclasses.replace(
            self.config, logits_processor=None, hooks=None, attention="auto", image_options=None
        )
        configs = described(plain), tuple(pool.for_scheduler() for pool in self.config.pools)
        # The configs have no bytes, so they are one line.
        body = zlib.compress(codec.dumps(configs) + codec.dumps((self._start, commands, outlines)))
        return _joined(
            {"format": _FORMAT, "version": _VERSION, "state_form": state_form(), "sha256": _digest(body)}, body
        )


@contextlib.contextmanager
def record(core: Core) -> Iterator[Run]:
    with contextlib.ExitStack() as stack:
        with core.paused("record"), core.locks.edit():
            run = Run(core.config, core.replicas)
            core.subscribe(run._note)
            stack.callback(_stop, core, run)
        yield run


def replay(run: Run | str | os.PathLike[str]) -> Iterator[Step]:
    """Replays a run or its file step by step. Raises `SnapshotError` at the first plan that differs from the record."""
    run = run if isinstance(run, Run) else Run.load(run)
    if run._start is None:
        raise SnapshotError(
            f"this is a run of another scheduler ({run._form}); replay it in that release, or read its plans and "
            "inputs here with Run.load"
        )
    return _steps(run, run._start)


def _steps(run: Run, state: Replicas) -> Iterator[Step]:
    recorded = enumerate(run._outlines)
    # Plans that await their commit, oldest first, each with the time of its step. A change of the cache is no step.
    pending: list[tuple[float | None, tuple[Plan, ...]]] = []

    def committed(count: int) -> Iterator[Step]:
        for began, plans in [pending.pop(0) for _ in pending[:count]]:
            if began is not None:
                yield Step(began, _unwrap_single(state.states), _unwrap_single(plans))

    for command, of_pending in run._commands[:]:
        if of_pending and isinstance(command, Commit | Recover):
            command = dataclasses.replace(command, plans=pending[0][1])
        state, _, plans = command.apply(run.config, state)
        if isinstance(command, Schedule):
            _verify(*next(recorded), plans)
            pending.append((command.now, plans))
        elif plans:
            pending.append((None, plans))
        elif isinstance(command, Commit):
            yield from committed(1)
        elif isinstance(command, Recover | Reset):
            yield from committed(len(pending))
        while pending and not any(plan.has_work for plan in pending[0][1]):
            yield from committed(1)
    yield from committed(len(pending))  # The recording may have ended while another thread was in a step.


def _stop(core: Core, run: Run) -> None:
    with core.locks.changed:
        core.unsubscribe(run._note)


def _verify(number: int, recorded: Sequence[Outline], plans: Sequence[Plan]) -> None:
    for theirs, ours in zip(recorded, map(Outline.of, plans), strict=True):
        if ours != theirs:
            raise SnapshotError(
                f"step {number} of the replay has the plan {ours!s:.400}, but the run had {theirs!s:.400}; "
                "use the run's own policy, eviction and release of mirjax, and keep the first two pure"
            )


def _write(file: Path, contents: bytes) -> None:
    output_file("a run's file", file, replaces=_is_run, advice="it is no recorded run, so name another file")
    if file.exists() and not file.is_file():
        file.write_bytes(contents)  # A pipe or a device must not be replaced.
    else:
        write_whole(file.resolve(), contents)


def _is_run(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            _head(stream)
    except ValueError:
        return False
    return True


def _head(stream: BinaryIO) -> dict[str, Any]:
    """Reads the first line, and raises `ValueError` unless that is a run's."""
    try:
        head = json.loads(stream.readline(_MOST_HEAD_BYTES))
    except RecursionError:
        head = None
    if not isinstance(head, dict) or head.get("format") != _FORMAT:
        raise ValueError("it has another format")
    return head


def _read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], bytes]:
    """The file's first line, and its compressed body."""
    file = local_path("a run's file", path)
    try:
        with file.open("rb") as stream:
            head, body = _head(stream), stream.read()
    except (OSError, ValueError) as error:
        raise SnapshotError(f"{file} is no recorded run ({error}); give a file that run.save wrote") from error
    require_readable(file, head.get("version"), _VERSION)
    if head.get("sha256") != _digest(body):
        raise SnapshotError(f"{file} is damaged, as it has changed or is cut off; copy it again")
    return head, body


def _joined(head: dict[str, Any], body: bytes) -> bytes:
    return json.dumps(head).encode() + b"\n" + body


@contextlib.contextmanager
def _decoding(path: str | os.PathLike[str], form: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, zlib.error) as error:
        raise SnapshotError(
            f"{path} holds what this mirjax does not know ({error!s:.200}); replay it in its own release ({form})"
        ) from error


def _checksum(span: Span) -> int:
    table = span.state.table
    header = [span.state.slot, -1 if table.recurrence.slot is None else table.recurrence.slot, len(span.encodes)]
    pages: Any = header, table.pages, *table.windows.pages, *(encoded.pages for encoded in table.encoded)
    return zlib.crc32(np.concatenate(pages, dtype="<i4").tobytes())


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def _unwrap_single(replicas: tuple[Any, ...]) -> Any:
    return replicas if replicas[1:] else replicas[0]
