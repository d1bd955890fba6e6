"""What a command does with rows."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from mirjax.config import Trait, fields_with
from mirjax.fingerprint import digest, fingerprint_code
from mirjax.llm import LLM
from mirjax.tools.batch import format_1
from mirjax.tools.batch.rows import Columns, Row
from mirjax.tools.provenance import dependencies

Records = list[dict[str, Any]]

# What decides results beside the weights. Sizes, policies and kernels may change between a run and its resumption.
_ENGINE_SETTINGS = fields_with(Trait.BATCH_RESULTS)


class Job(abc.ABC):
    """Rows go in by `add`, and come out of `advance` with a record for each sample."""

    COLUMNS: ClassVar[Columns]

    def __init__(self, llm: LLM, options: Mapping[str, Any]) -> None:
        self.llm, self._options = llm, options
        self.seats = llm.config.max_num_seqs * llm.config.data_parallel_size

    def settings_digest(self) -> str:
        """Of all that decides a result, but for its row."""
        config = self.llm.config
        settings = {name: getattr(config, name) for name in _ENGINE_SETTINGS}
        for name in ("logits_processor", "attention"):
            if not isinstance(code := getattr(config, name), str | None):
                settings[name] = fingerprint_code(code).as_json()
        # An option that is not given counts as absent, so that a release may add one.
        options = {name: value for name, value in self._options.items() if value is not None}
        images = {str(index): path for index, path in enumerate(options.pop("images", ()))}
        return "h" + digest(dependencies([type(self).__name__, options, settings], {"engine": self.llm, **images}))

    def format_1_digests(self) -> set[str]:
        return format_1.settings_digests(type(self).__name__, self._options, self.llm)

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
