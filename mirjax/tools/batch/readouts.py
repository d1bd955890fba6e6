"""Rows that are embedded or scored. They generate nothing, so they go through the engine a group at a time."""

import abc
import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from mirjax.llm import LLM
from mirjax.tools.batch.job import Job, Records
from mirjax.tools.batch.rows import Columns, Row
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.outputs import Score

logger = logging.getLogger("mirjax")


class _Grouped(Job):
    def __init__(self, llm: LLM, options: Mapping[str, Any]) -> None:
        super().__init__(llm, options)
        self._group: list[Row] = []

    @property
    def load(self) -> int:
        return len(self._group)

    def add(self, row: Row) -> None:
        if self.llm.tokenizer is None and "token_ids" not in row.fields:
            raise InvalidArgumentError("the checkpoint has no tokenizer; add its tokenizer.json, or give token ids")
        self._group.append(row)

    def advance(self) -> list[tuple[Row, Records]]:
        rows, self._group = self._group, []
        return [(row, [{"prompt_index": row.index} | own]) for row, own in zip(rows, self._read(rows), strict=True)]

    def refusal(self, row: Row, message: str) -> dict[str, Any]:
        return (
            {"prompt_index": row.index} | self._nothing() | {"error": message, "error_code": ErrorCode.INVALID_PROMPT}
        )

    @abc.abstractmethod
    def _read(self, rows: list[Row]) -> Records: ...

    @abc.abstractmethod
    def _nothing(self) -> dict[str, Any]: ...


class Embeddings(_Grouped):
    """Its options are those of `LLM.embed`."""

    COLUMNS = Columns(("prompt", "token_ids"), ())
    _warned = False

    def _read(self, rows: list[Row]) -> Records:
        prompts = [row.fields["prompt" if "prompt" in row.fields else "token_ids"] for row in rows]
        records = []
        for row, each in zip(rows, self.llm.embed(prompts, details=True, **self._options), strict=True):
            if each.truncated_tokens and not self._warned:
                logger.warning(
                    "line %d was cut to %d tokens; `truncated_tokens` shows any others", row.line, each.tokens
                )
                self._warned = True
            rest = {name: getattr(each, name) for name in ("tokens", "truncated_tokens", "error", "error_code")}
            records.append({"embedding": None if each.error else each.vector} | rest)
        return records

    def _nothing(self) -> dict[str, Any]:
        return {"embedding": None, "tokens": 0, "truncated_tokens": 0}


class Scores(_Grouped):
    """`context` is for the rows that have no `prompt`."""

    COLUMNS = Columns(("continuation",), ("prompt",))

    def __init__(self, llm: LLM, context: str, temperature: float) -> None:
        super().__init__(llm, {"context": context, "temperature": temperature})

    def _read(self, rows: list[Row]) -> Records:
        contexts = [row.fields.get("prompt", self._options["context"]) for row in rows]
        scores = self.llm.score(contexts, [row.fields["continuation"] for row in rows], self._options["temperature"])
        return list(map(dataclasses.asdict, scores))

    def _nothing(self) -> dict[str, Any]:
        return dataclasses.asdict(Score(math.nan, [], False))
