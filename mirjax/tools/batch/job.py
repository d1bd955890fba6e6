"""The interface of a batch job, and the loop that feeds it rows and writes its results."""

import abc
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from tqdm.auto import tqdm

from mirjax.config import Trait, fields_with
from mirjax.fingerprint import digest, fingerprint_code
from mirjax.llm import LLM
from mirjax.tools.batch import format_1
from mirjax.tools.batch.output import Output
from mirjax.tools.batch.rows import Columns, Records, Row, Rows
from mirjax.tools.provenance import dependencies
from mirjax.types.checks import suggestion
from mirjax.types.errors import InvalidArgumentError

# The config fields that affect results. Sizes, policies and kernels may change between a run and its resumption.
_ENGINE_SETTINGS = fields_with(Trait.BATCH_RESULTS)
logger = logging.getLogger("mirjax")

# Output is in input order. Behind a slow row, later rows run until this many of their bytes wait to be written.
MOST_HELD_BYTES = 64 << 20

# `take(wait)` returns the next row. None means the end of the input or, without `wait`, that no row is ready.
Take = Callable[[bool], Row | None]


class Job(abc.ABC):
    """What a batch command does with rows: `add` submits one, and `advance` returns those that have finished.

    A subclass's name is part of `settings_digest`, so renaming one stops its stored output from resuming.

    A row's `lora` names one of the engine's adapters. The argument `lora` is for the rows that name none.
    """

    COLUMNS: ClassVar[Columns]

    def __init__(self, llm: LLM, options: Mapping[str, Any], lora: str | None = None) -> None:
        self.llm, self._options, self._lora = llm, options, lora
        self.lora_names = list(llm.loras)
        self.max_running = llm.config.max_num_seqs * llm.config.data_parallel_size

    def settings_digest(self) -> str:
        """A hash of everything but the row that affects a result. `--resume` requires it to be unchanged."""
        config = self.llm.config
        settings = {name: getattr(config, name) for name in _ENGINE_SETTINGS}
        for name in ("logits_processor", "attention", "hooks"):
            if not isinstance(code := getattr(config, name), str | None):
                settings[name] = fingerprint_code(code).as_json()
        if self.lora_names and config.deterministic:
            settings["max_lora_rank"] = config.max_lora_rank  # Adapters are padded to it, which may reorder a sum.
        # An option that is not given counts as absent, so that a release may add one.
        options = {name: value for name, value in {**self._options, "lora": self._lora}.items() if value is not None}
        images = {str(index): path for index, path in enumerate(options.pop("images", ()))}
        return "h" + digest(dependencies([type(self).__name__, options, settings], {"engine": self.llm, **images}))

    def format_1_digests(self) -> set[str]:
        """The values of `settings_digest` that output in format 1 may have. No such output had adapters."""
        if self.lora_names:
            return set()
        return format_1.settings_digests(type(self).__name__, self._options, self.llm)

    def lora_of(self, row: Row) -> str | None:
        """The name of the row's adapter, or None for the base model."""
        return None if row.error else row.fields.get("lora", self._lora)

    @property
    @abc.abstractmethod
    def num_pending(self) -> int:
        """The number of samples that were added and have not finished."""

    @property
    def wants_rows(self) -> bool:
        """True until as many samples wait as can run, so that a free slot is filled at the next step."""
        return self.num_pending < 2 * self.max_running

    def begin(self, done: int) -> None:  # noqa: B027
        """Called before the first row. The output has so many rows from an earlier run."""

    @abc.abstractmethod
    def add(self, row: Row) -> None:
        """Submits a row. Raises `InvalidArgumentError` if it cannot run."""

    @abc.abstractmethod
    def advance(self) -> list[tuple[Row, Records]]:
        """Makes progress, and returns each row that has finished with its records."""

    @abc.abstractmethod
    def error_record(self, row: Row, message: str) -> dict[str, Any]:
        """The record of a row that could not run. It has the same fields as any other."""


def run_rows(rows: Rows, job: Job, output: Output) -> None:
    """Runs every row that `output` lacks through the job, reading only far enough ahead to keep the engine busy."""
    left = output.begin(rows, job.settings_digest(), job.format_1_digests() if output.began_in_format_1 else ())
    job.begin(output.rows)

    def put(row: Row, records: Records) -> None:
        if error := next((record["error"] for record in records if record["error"]), None):
            logger.warning("%s, line %d: %s", rows.name, row.line, error)
        if job.lora_names:
            records = [record | {"lora": job.lora_of(row)} for record in records]
        output.put(row, records)
        bar.update()

    hidden = None if job.llm.config.progress else True
    with (
        _without_prompt_warnings(),
        _prefetch(left, job.max_running)
        if rows.pipe
        else contextlib.nullcontext(lambda wait: next(left, None)) as take,
        tqdm(desc="Running", unit="row", initial=output.rows, delay=2, disable=hidden) as bar,
    ):
        while True:
            while job.wants_rows and output.held_bytes < MOST_HELD_BYTES and (row := take(not job.num_pending)):
                if error := row.error or _try_add(job, row):
                    put(row, [job.error_record(row, error)])
            if not job.num_pending:
                return
            for row, records in job.advance():
                put(row, records)


def _try_add(job: Job, row: Row) -> str | None:
    """Adds the row to the job, or returns why it cannot run."""
    if (lora := job.lora_of(row)) is not None and lora not in job.lora_names:
        fix = suggestion(lora, job.lora_names) if job.lora_names else "give it as --lora=NAME=FOLDER"
        return f"there is no adapter {lora!r:.80}; {fix}"
    try:
        job.add(row)
    except InvalidArgumentError as error:
        message = str(error)
        return message if len(message) <= 500 else f"{message[:500]} ..."
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        # A row may hold any JSON in any field, which is more than the library's callers can be expected to pass.
        return f"a value has the wrong form ({error!s:.200}); correct it"
    return None


@contextlib.contextmanager
def _prefetch(rows: Iterator[Row], count: int) -> Iterator[Take]:
    """Reads up to `count` rows ahead on a thread, so that the engine keeps stepping while a pipe is silent."""
    arrived: queue.Queue[Row | Exception | None] = queue.Queue(count)
    stopped = threading.Event()

    def read() -> None:
        try:
            for row in rows:
                arrived.put(row)
                if stopped.is_set():
                    return
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    def take(wait: bool) -> Row | None:
        if stopped.is_set() or (arrived.empty() and not wait):
            return None
        if isinstance(item := arrived.get(), Exception):
            raise item
        if item is None:
            stopped.set()
        return item

    threading.Thread(target=read, name="mirjax-input", daemon=True).start()
    try:
        yield take
    finally:
        stopped.set()
        with contextlib.suppress(queue.Empty):
            arrived.get_nowait()  # The thread may be blocked on the full queue.


@contextlib.contextmanager
def _without_prompt_warnings() -> Iterator[None]:
    """Hides the engine's warnings that number a prompt within one call, as that says nothing of the file."""

    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(("prompt %d failed", "%d texts were cut"))

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
