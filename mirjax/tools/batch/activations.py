"""The batch job of `mirjax capture`, which streams the activations of a corpus into safetensors shards.

A shard has whole rows, and is named after the first. A row's record is written only once its shard is complete.
"""

import collections
import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import numpy as safetensors

from mirjax.engine.handle import Handle
from mirjax.llm import LLM
from mirjax.tools.batch.job import Job
from mirjax.tools.batch.rows import Columns, Records, Row
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.hooks import KEYS
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt

INDEX = "index.jsonl"
_METADATA = {"activations_format": "1"}
_SHARDS = "rows-" + "[0-9]" * 9 + ".safetensors"
Tensors = dict[str, np.ndarray]


class Activations(Job):
    """Runs each row's tokens through the model, and stores what `params` capture of them.

    Args:
        truncate: Cuts a longer row to so many tokens. Without it, a row past the context fails.
        dtype: That of the stored floats.
        shard_bytes: A shard ends with the row that takes it past this size.
    """

    COLUMNS = Columns(("prompt", "messages", "token_ids"), ("lora",))

    def __init__(
        self, llm: LLM, params: SamplingParams, folder: Path, *, truncate: int | None, dtype: str, shard_bytes: int
    ) -> None:
        options = {"sites": params.capture, "positions": params.capture_positions, "truncate": truncate, "dtype": dtype}
        super().__init__(llm, options, params.lora)
        self._params, self._folder, self._truncate = params, folder, truncate
        self._dtype, self._shard_bytes = jnp.dtype(dtype), shard_bytes
        self._running: collections.deque[tuple[Row, Handle]] = collections.deque()
        self._shard: list[tuple[Row, dict[str, Any], Tensors]] = []
        self._bytes = 0
        # A wrong site would fail every row.
        probe = llm._shell.frontend.read(Prompt(token_ids=[0]), dataclasses.replace(params, capture_positions=None))
        if (refusal := llm._shell.bind(probe).refusal) is not None:
            raise InvalidArgumentError(refusal.message)

    @property
    def num_pending(self) -> int:
        return len(self._running) + len(self._shard)

    @property
    def wants_rows(self) -> bool:
        return len(self._running) < 2 * self.max_running

    def begin(self, done: int) -> None:
        """Removes what the shards have of the rows from `done` on, as after a run that ended in the middle of one."""
        shards = sorted(self._folder.glob(_SHARDS))
        while shards and shards[-1] >= self._path(done):
            shards.pop().unlink()
        if shards and not (kept := (tensors := safetensors.load_file(shards[-1]))["prompt_index"] < done).all():
            by_row = {name: array for name, array in tensors.items() if "/" in name and int(name.split("/")[1]) < done}
            _write(shards[-1], by_row | {name: array[kept] for name, array in tensors.items() if "/" not in name})

    def add(self, row: Row) -> None:
        fields, shell = row.fields, self.llm._shell
        params = dataclasses.replace(self._params, lora=self.lora_of(row))
        context = None if self._truncate else self.llm.config.max_length
        if "messages" in fields:
            source = shell.frontend.read_chat(fields["messages"], params, context)
        else:
            source = shell.frontend.read(Prompt(fields.get("prompt"), fields.get("token_ids")), params, context)
        if self._truncate and not source.request.encodings:
            cut = max(len(source.token_ids) - self._truncate, 0)
            source = source._replace(token_ids=source.token_ids[: self._truncate], truncated=cut)
        # It samples nothing, so a row may fill the whole context.
        handle = shell.handle(shell.bind(source.with_request(samples=False)), keep_pieces=False)
        shell.submit([handle])
        self._running.append((row, handle))

    def advance(self) -> list[tuple[Row, Records]]:
        if not self._running:  # No more rows have come.
            return self._write_shard()
        if not self._running[0][1].done():
            self.llm.step(ahead=True)
        written = []
        while self._running and self._running[0][1].done():
            self._take(*self._running.popleft())
            if self._bytes >= self._shard_bytes:
                written += self._write_shard()
        return written

    def error_record(self, row: Row, message: str) -> dict[str, Any]:
        nothing = {"shard": None, "start": None, "stop": None, "tokens": 0, "truncated_tokens": 0}
        return {"prompt_index": row.index} | nothing | {"error": message, "error_code": ErrorCode.INVALID_PROMPT}

    def _take(self, row: Row, handle: Handle) -> None:
        completion, source = handle.result(), handle.submission.source
        record = self.error_record(row, completion.error) | {"error_code": completion.error_code}
        tensors: Tensors = {}
        if completion.error is None:
            tokens, asked = np.array(completion.prompt_token_ids, np.int32), self._params.capture_positions
            positions = np.arange(len(tokens)) if asked is None else np.array(asked) % len(tokens)
            tensors = {
                "prompt_index": np.full(len(positions), row.index),
                "position": positions,
                "token_id": tokens[positions],
            }
            for capture in source.request.captures:
                is_pattern = capture.call is None and KEYS in capture.shape
                name = f"{capture.label}/{row.index}" if is_pattern else capture.label
                tensors |= self._named(name, completion.activations[capture.label])
            record |= {"tokens": len(tokens), "truncated_tokens": source.truncated}
        self._shard.append((row, record, tensors))
        self._bytes += sum(array.nbytes for array in tensors.values())

    def _named(self, name: str, value: Any) -> Tensors:
        """A site's array, or each of a hook's report under its key or index."""
        tensors = {}
        for path, array in jax.tree.leaves_with_path(value):
            key = jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")
            tensors[f"{name}.{key}" if key else name] = array.astype(self._dtype) if array.dtype.kind == "f" else array
        return tensors

    def _write_shard(self) -> list[tuple[Row, Records]]:
        rows, self._shard, self._bytes = self._shard, [], 0
        parts: dict[str, list[np.ndarray]] = {}
        if good := [(row, record, tensors) for row, record, tensors in rows if tensors]:
            path, start = self._path(good[0][0].index), 0
            for _, record, tensors in good:
                record |= {"shard": path.name, "start": start, "stop": (start := start + len(tensors["position"]))}
                for name, array in tensors.items():
                    parts.setdefault(name, []).append(array)
            _write(path, {name: np.concatenate(arrays) for name, arrays in parts.items()})
        return [(row, [record]) for row, record, _ in rows]

    def _path(self, first_row: int) -> Path:
        return self._folder / f"rows-{first_row:09}.safetensors"


def holds_activations(folder: Path) -> bool:
    """Whether `mirjax capture` has written there."""
    return (folder / INDEX).is_file()


def _write(path: Path, tensors: Tensors) -> None:
    """A shard appears under its name only when it is whole."""
    partial = path.with_name("shard.partial")
    try:
        with partial.open("wb") as file:
            file.write(safetensors.save(tensors, _METADATA))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise InvalidArgumentError(f"cannot write {path}: {error.strerror}; make room, and give --resume") from None
