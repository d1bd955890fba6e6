"""Notes all that reaches a scheduler, and runs it again with no model and no device."""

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

from mirjax.config import EngineConfig, ResolvedConfig
from mirjax.engine.core import Core
from mirjax.frontend.inputs import SourceTokens
from mirjax.frontend.patches import Patches
from mirjax.kv_cache.pools import Kind, PoolSpec
from mirjax.kv_cache.specs import RecurrentSpec
from mirjax.output_guard import local_path, output_file
from mirjax.scheduler import Plan, Span, replicas
from mirjax.scheduler.replicas import Replicas
from mirjax.snapshots.folder import require_readable
from mirjax.snapshots.forms import means_the_same, state_codec, state_form
from mirjax.snapshots.settings import config_from, described
from mirjax.types.errors import InvalidArgumentError, SnapshotError
from mirjax_kernels.files import write_whole

_FORMAT, _VERSION = "mirjax run", 1
_MOST_HEAD_BYTES = 4096
_CHANGES = {
    *("submit_all", "cancel", "schedule", "commit", "recover"),
    *("restart", "receive", "recompute", "forget", "change_caches"),
}
# The scheduler reads neither an image's pixels nor a source's tokens.
_UNREAD = dict.fromkeys((Patches, SourceTokens))


class Outline(NamedTuple):
    """A `Plan` in plain numbers, which is small and can be compared.

    Attributes:
        spans: Each one's request, start, length, samples, drafts, and a checksum of its slot and pages.
        moves: Each one's source, target and pool.
        events: Each one's request, and that request's phase.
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
    """The `plan` that was made at the time `now`, and `llm.state` after its commit, with any plan made ahead."""

    now: float
    state: Any
    plan: Any


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """What `llm.record()` noted: the state at its start, and each change to it in order."""

    config: ResolvedConfig
    _start: Replicas
    _changes: list[tuple[str, tuple[Any, ...]]] = dataclasses.field(default_factory=list)
    _outlines: list[tuple[Outline, ...]] = dataclasses.field(default_factory=list)

    @property
    def plans(self) -> list[Any]:
        """The `Outline` of each step's plan, or a tuple with each replica's."""
        return list(map(_one_or_each, self._outlines))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, which appears whole or not at all, and replaces no file but another run's.

        It has the tokens of every prompt and output.
        """
        file, codec = local_path("a run's file", path), state_codec(self.config, _UNREAD)
        changes = self._changes[:]  # First, as a recording may still go on.
        outlines = [list(map(tuple, each)) for each in self._outlines[:]]
        plain = dataclasses.replace(self.config, logits_processor=None, attention="auto", image_options=None)
        configs = described(plain), tuple(map(_plain, self.config.pools))
        # The configs have no bytes, so they are one line. They are read first, for the order of eviction.
        body = zlib.compress(codec.dumps(configs) + codec.dumps((self._start, changes, outlines)))
        head = {"format": _FORMAT, "version": _VERSION, "state_form": state_form(), "sha256": _digest(body)}
        try:
            _write(file, json.dumps(head).encode() + b"\n" + body)
        except InvalidArgumentError as error:
            raise SnapshotError(f"the run cannot be written, as {error}") from error
        except OSError as error:
            raise SnapshotError(
                f"{file} cannot be written ({error.strerror}); check the path and the free space"
            ) from error

    @staticmethod
    def load(path: str | os.PathLike[str], **own: Any) -> "Run":
        """A `policy` or an `eviction` of your own must be given again."""
        if unknown := own.keys() - {"policy", "eviction"}:
            raise InvalidArgumentError(f"a run replays under its own config; leave out {', '.join(sorted(unknown))}")
        form, body = _read(path)
        with _decoding(path, form):
            configs, _, rest = zlib.decompress(body).partition(b"\n")
            values, pools = state_codec(EngineConfig()).loads(configs)
        config = ResolvedConfig(**config_from(values, own, "Run.load").to_dict(), pools=pools)
        if (config.eviction == "lru") != (values["eviction"] == "lru"):
            raise InvalidArgumentError(f"the run had the eviction {values['eviction']}; give that one")
        with _decoding(path, form):
            start, changes, steps = state_codec(config, _UNREAD).loads(rest)
            outlines = [tuple(Outline(*fields) for fields in step) for step in steps]
        return Run(config, start, changes, outlines)

    def __repr__(self) -> str:
        return f"Run(steps={len(self._outlines)})"

    def _note(self, name: str, arguments: tuple[Any, ...], result: Any) -> None:
        """Plans are left out, since a replay makes them anew."""
        if name == "schedule":
            self._outlines.append(tuple(map(Outline.of, result[1])))
        elif name == "commit":
            arguments = arguments[1:]
        elif name == "recover":
            arguments = any(plan.spans for plan in arguments[0]), *arguments[1:]
        self._changes.append((name, arguments))


@contextlib.contextmanager
def record(core: Core) -> Iterator[Run]:
    with contextlib.ExitStack() as stack:
        with core.paused("record"), core.locks.edit():
            run = Run(core.config, core.replicas)
            core.journals.append(run._note)
            stack.callback(_stop, core, run)
        yield run


def replay(run: Run | str | os.PathLike[str]) -> Iterator[Step]:
    """Each step of a run, or of its file. It raises `SnapshotError` at the first plan that is not the recorded one."""
    return _steps(run if isinstance(run, Run) else Run.load(run))


def _steps(run: Run) -> Iterator[Step]:
    config, state, recorded = run.config, run._start, enumerate(run._outlines)
    idle = (Plan(),) * config.data_parallel_size
    # Plans that await their commit, oldest first, each with the time of its step. A change of caches is no step.
    flying: list[tuple[float | None, tuple[Plan, ...]]] = []

    def landed(count: int) -> Iterator[Step]:
        for began, plans in [flying.pop(0) for _ in flying[:count]]:
            if began is not None:
                yield Step(began, _one_or_each(state.states), _one_or_each(plans))

    for name, arguments in run._changes[:]:
        if name not in _CHANGES:
            raise SnapshotError(f"the run has the change {name!r}, which this mirjax does not know; upgrade it")
        if name == "commit":
            arguments = flying[0][1], *arguments
        elif name == "recover":
            arguments = flying[0][1] if arguments[0] else idle, *arguments[1:]
        state, made = getattr(replicas, name)(config, state, *arguments)
        if name == "schedule":
            _verify(*next(recorded), made)
        if name in ("schedule", "change_caches"):
            flying.append((arguments[0] if name == "schedule" else None, made))
        yield from landed(len(flying) if name in ("recover", "forget") else name == "commit")
        while flying and not any(plan.has_work for plan in flying[0][1]):
            yield from landed(1)
    yield from landed(len(flying))  # The recording may have ended while another thread was in a step.


def _stop(core: Core, run: Run) -> None:
    with core.locks.changed:
        core.journals.remove(run._note)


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


def _read(path: str | os.PathLike[str]) -> tuple[str, bytes]:
    """The file's `state_form`, and its compressed body."""
    file = local_path("a run's file", path)
    try:
        with file.open("rb") as stream:
            head, body = _head(stream), stream.read()
    except (OSError, ValueError) as error:
        raise SnapshotError(f"{file} is no recorded run ({error}); give a file that run.save wrote") from error
    require_readable(file, head.get("version"), _VERSION)
    if head.get("sha256") != _digest(body):
        raise SnapshotError(f"{file} is damaged, as it has changed or is cut off; copy it again")
    # A replay checks every plan, so it can try a run of any release whose state it can read.
    if not means_the_same(head.get("state_form")):
        raise SnapshotError(
            f"{file} is a run of another scheduler ({head.get('state_form')}); replay it in that release"
        )
    return head["state_form"], body


@contextlib.contextmanager
def _decoding(path: str | os.PathLike[str], form: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, zlib.error) as error:
        raise SnapshotError(
            f"{path} holds what this mirjax does not know ({error!s:.200}); replay it in its own release ({form})"
        ) from error


def _plain(pool: PoolSpec) -> PoolSpec:
    """The scheduler never asks what a state holds, which may be the business of a user's attention."""
    return dataclasses.replace(pool, specs=(RecurrentSpec(*[1] * 6),)) if pool.kind is Kind.RECURRENT else pool


def _checksum(span: Span) -> int:
    table = span.state.table
    own = [span.state.slot, -1 if table.recurrence.slot is None else table.recurrence.slot, len(span.encodes)]
    pages: Any = own, table.pages, *table.windows.pages, *(each.pages for each in table.encoded)
    return zlib.crc32(np.concatenate(pages, dtype="<i4").tobytes())


def _digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()


def _one_or_each(each: tuple[Any, ...]) -> Any:
    return each if each[1:] else each[0]
