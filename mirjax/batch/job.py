"""What a command does with rows."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from mirjax.batch.rows import Columns, Row
from mirjax.engine import LLM

Records = list[dict[str, Any]]

# What decides results beside the weights. Sizes, policies and kernels may change between a run and its resumption.
_ENGINE_SETTINGS = ("seed", "max_model_len", "context_overflow", "image_options")


class Job(abc.ABC):
    """Rows go in by `add`, and come out of `advance` with a record for each sample."""

    COLUMNS: ClassVar[Columns]

    def __init__(self, llm: LLM, options: Mapping[str, Any]) -> None:
        self.llm, self._options = llm, options
        self.seats = llm.config.max_num_seqs * llm.config.data_parallel_size

    @property
    def settings(self) -> list[Any]:
        """All that decides a result, but for its row."""
        config = self.llm.config
        state = self.llm.state[0] if config.data_parallel_size > 1 else self.llm.state
        processor = config.logits_processor
        return [
            type(self).__name__,
            self._options,
            state.cache.fingerprint.hex(),
            getattr(self.llm.tokenizer, "chat_template", None),
            processor and getattr(processor, "__name__", type(processor).__name__),
            *(getattr(config, name) for name in _ENGINE_SETTINGS),
        ]

    @property
    @abc.abstractmethod
    def load(self) -> int:
        """The samples that it holds."""

    @property
    def has_room(self) -> bool:
        """As many wait as can run, so a seat that comes free is filled at the next step."""
        return self.load < 2 * self.seats

    @abc.abstractmethod
    def add(self, row: Row) -> None:
        """Raises `InvalidArgumentError` for a row that cannot run."""

    @abc.abstractmethod
    def advance(self) -> list[tuple[Row, Records]]:
        """Does some work, and gives the rows that it ended."""

    @abc.abstractmethod
    def refusal(self, row: Row, message: str) -> dict[str, Any]:
        """The record of a row that never ran. It has the fields of any other."""
