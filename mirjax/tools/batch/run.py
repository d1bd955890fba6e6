"""Keeps an engine fed from the input, and writes what it ends."""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator

from tqdm.auto import tqdm

from mirjax.tools.batch.job import Job, Records
from mirjax.tools.batch.output import Output
from mirjax.tools.batch.rows import Row, Rows
from mirjax.types.errors import InvalidArgumentError

logger = logging.getLogger("mirjax")

# Behind one long row, others run on until so much waits to be written.
MOST_HELD_BYTES = 64 << 20

# Gives the next row. None is the end, or if it was told not to wait, perhaps only that none has come.
Take = Callable[[bool], Row | None]


def run_rows(rows: Rows, job: Job, output: Output) -> None:
    left = output.begin(rows, job.settings_digest(), job.format_1_digests() if output.began_in_format_1 else ())

    def put(row: Row, records: Records) -> None:
        if error := next((record["error"] for record in records if record["error"]), None):
            logger.warning("%s, line %d: %s", rows.name, row.line, error)
        output.put(row, records)
        bar.update()

    hidden = None if job.llm.config.progress else True
    with (
        _without_positions(),
        _ahead(left, job.seats) if rows.pipe else contextlib.nullcontext(lambda wait: next(left, None)) as take,
        tqdm(desc="Running", unit="row", initial=output.rows, delay=2, disable=hidden) as bar,
    ):
        while True:
            while job.has_room and output.held_bytes < MOST_HELD_BYTES and (row := take(not job.load)):
                if error := row.error or _refusal(job, row):
                    put(row, [job.refusal(row, error)])
            if not job.load:
                return
            for row, records in job.advance():
                put(row, records)


def _refusal(job: Job, row: Row) -> str | None:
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
def _ahead(rows: Iterator[Row], count: int) -> Iterator[Take]:
    """Reads up to `count` rows ahead on a thread, so that steps go on while a pipe is silent."""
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
            arrived.get_nowait()  # The thread may be waiting for room.


@contextlib.contextmanager
def _without_positions() -> Iterator[None]:
    """The engine's warnings name a prompt by its place in one call, which says nothing of the file."""

    def keep(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(("prompt %d failed", "%d texts were cut"))

    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
