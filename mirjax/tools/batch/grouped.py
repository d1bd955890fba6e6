"""The batch jobs of `mirjax embed`, `mirjax classify` and `mirjax score`."""

import abc
import collections
import dataclasses
import logging
import math
from collections.abc import Mapping
from typing import Any

from mirjax.llm import LLM
from mirjax.tools.batch.job import Job
from mirjax.tools.batch.rows import Columns, Records, Row
from mirjax.tools.provenance import classifier_digests
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.outputs import Classification, Embedding, Score

logger = logging.getLogger("mirjax")


class _Grouped(Job):
    """A job that generates nothing, and so runs all the rows that it holds in one blocking call for each adapter."""

    def __init__(self, llm: LLM, options: Mapping[str, Any], lora: str | None = None) -> None:
        super().__init__(llm, options, lora)
        self._group: list[Row] = []
        self._warned = False

    @property
    def num_pending(self) -> int:
        return len(self._group)

    def add(self, row: Row) -> None:
        if self.llm.tokenizer is None and "token_ids" not in row.fields:
            raise InvalidArgumentError("the checkpoint has no tokenizer; add its tokenizer.json, or give token ids")
        self._group.append(row)

    def advance(self) -> list[tuple[Row, Records]]:
        by_lora = collections.defaultdict(list)
        for row in self._group:
            by_lora[self.lora_of(row)].append(row)
        self._group = []
        return [
            (row, [{"prompt_index": row.index} | result])
            for lora, rows in by_lora.items()
            for row, result in zip(rows, self._run(rows, lora), strict=True)
        ]

    def error_record(self, row: Row, message: str) -> dict[str, Any]:
        return (
            {"prompt_index": row.index}
            | self._empty_result()
            | {"error": message, "error_code": ErrorCode.INVALID_PROMPT}
        )

    def _warn_if_cut(self, row: Row, result: Embedding | Classification) -> None:
        if result.truncated_tokens and not self._warned:
            logger.warning("line %d was cut to %d tokens; `truncated_tokens` shows any others", row.line, result.tokens)
            self._warned = True

    @abc.abstractmethod
    def _run(self, rows: list[Row], lora: str | None) -> Records:
        """Runs the rows under one adapter, and returns one record for each."""

    @abc.abstractmethod
    def _empty_result(self) -> dict[str, Any]:
        """The result's fields for a row that failed."""


class Embeddings(_Grouped):
    """Embeds each row. The options are those of `LLM.embed`."""

    COLUMNS = Columns(("prompt", "token_ids"), ("lora",))

    def _run(self, rows: list[Row], lora: str | None) -> Records:
        prompts = [row.fields["prompt" if "prompt" in row.fields else "token_ids"] for row in rows]
        embeddings, records = self.llm.embed(prompts, details=True, lora=lora, **self._options), []
        for row, embedding in zip(rows, embeddings, strict=True):
            self._warn_if_cut(row, embedding)
            rest = {name: getattr(embedding, name) for name in ("tokens", "truncated_tokens", "error", "error_code")}
            records.append({"embedding": None if embedding.error else embedding.vector} | rest)
        return records

    def _empty_result(self) -> dict[str, Any]:
        return {"embedding": None, "tokens": 0, "truncated_tokens": 0}


class Classifications(_Grouped):
    """Classifies each row: its prompt with any `text_pair`, its messages or its token ids."""

    COLUMNS = Columns(("prompt", "messages", "token_ids"), ("text_pair", "lora"))

    def __init__(self, llm: LLM, truncate: bool | int | None = None, lora: str | None = None) -> None:
        super().__init__(llm, {"truncate": truncate or None, "classifier": classifier_digests(llm)}, lora)
        self._truncate = truncate

    def add(self, row: Row) -> None:
        if "text_pair" in row.fields and "prompt" not in row.fields:
            raise InvalidArgumentError("text_pair goes with a prompt; give one, or leave text_pair out")
        if self.lora_names:
            self.llm.classify([], lora=self.lora_of(row))  # It may be that only some of the adapters have a head.
        super().add(row)

    def _run(self, rows: list[Row], lora: str | None) -> Records:
        prompts = list(map(self._prompt_of, rows))
        results, records = self.llm.classify(prompts, truncate=self._truncate, details=True, lora=lora), []
        for row, result in zip(rows, results, strict=True):
            self._warn_if_cut(row, result)
            names = "label", "tokens", "truncated_tokens", "error", "error_code"
            rest = {name: getattr(result, name) for name in names}
            records.append({"logits": None if result.error else result.logits} | rest)
        return records

    def _prompt_of(self, row: Row) -> Any:
        (content,) = (row.fields[name] for name in self.COLUMNS.content if name in row.fields)
        return (content, row.fields["text_pair"]) if "text_pair" in row.fields else content

    def _empty_result(self) -> dict[str, Any]:
        return {"logits": None, "label": None, "tokens": 0, "truncated_tokens": 0}


class Scores(_Grouped):
    """Scores each row's continuation. `context` is the prompt of any row that has none."""

    COLUMNS = Columns(("continuation",), ("prompt", "lora"))

    def __init__(self, llm: LLM, context: str, temperature: float, lora: str | None = None) -> None:
        super().__init__(llm, {"context": context, "temperature": temperature}, lora)

    def _run(self, rows: list[Row], lora: str | None) -> Records:
        contexts = [row.fields.get("prompt", self._options["context"]) for row in rows]
        continuations = [row.fields["continuation"] for row in rows]
        scores = self.llm.score(contexts, continuations, self._options["temperature"], lora=lora)
        return list(map(dataclasses.asdict, scores))

    def _empty_result(self) -> dict[str, Any]:
        return dataclasses.asdict(Score(math.nan, [], False))
