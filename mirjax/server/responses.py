"""Completions and their streamed chunks, in the protocol's forms for text and for chat."""

import abc
import collections
import json
import secrets
import string
import time
from collections.abc import Mapping, Sequence
from typing import Any

from mirjax.server.backend import Backend
from mirjax.server.logprobs import TextOffsets, finite
from mirjax.server.protocol import ChatBody, CompletionBody, GenerationBody
from mirjax.types.outputs import Completion, Piece
from mirjax.types.params import SamplingParams

Json = dict[str, Any]
# Mistral's chat templates accept only ids of nine letters and digits.
_CALL_ID_LENGTH = 9


class Writer(abc.ABC):
    """Writes the response to one request. A choice's `index` counts the samples of all its prompts."""

    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, body: GenerationBody, backend: Backend) -> None:
        self._head = {"id": self.ID_PREFIX + secrets.token_hex(12), "created": int(time.time())}
        self._head["model"] = body.model or backend.name
        self._with_ids = bool(body.return_token_ids)
        self._with_prompt_logprobs = bool((body.model_extra or {}).get("prompt_logprobs"))
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._prompt_tokens = self._cached_tokens = self._completion_tokens = 0

    def whole(self, completions: Sequence[Completion]) -> Json:
        choices = [self._choice(index, ended) | self._ending(ended) for index, ended in enumerate(completions)]
        return self._head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}

    def chunks(self, index: int, piece: Piece) -> list[Json]:
        """The chunks for a sample's next piece. There are none if it has nothing to show yet."""
        choices = self._deltas(index, piece)
        if piece.completion is not None:
            choices[-1] = self._ending(piece.completion) | choices[-1]
        usage = {"usage": None} if self._with_usage else {}
        return [self._head | {"object": self.CHUNK, "choices": [choice]} | usage for choice in choices]

    def last_chunks(self) -> list[Json]:
        return [self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage()}] if self._with_usage else []

    @abc.abstractmethod
    def _choice(self, index: int, completion: Completion) -> Json: ...

    @abc.abstractmethod
    def _deltas(self, index: int, piece: Piece) -> list[Json]:
        """The choices of a piece's chunks. A sample's last piece has at least one."""

    def _output_length(self, completion: Completion) -> int:
        return len(completion.token_ids)

    def _ids(self, tokens: Sequence[int]) -> Json:
        return {"token_ids": tokens} if self._with_ids else {}

    def _ending(self, completion: Completion) -> Json:
        """Counts a finished sample's usage, and returns the extra fields that only its end has."""
        length = self._output_length(completion)
        self._completion_tokens += length
        if completion.sample_index == 0:
            self._prompt_tokens += len(completion.prompt_token_ids)
            self._cached_tokens += completion.cached_tokens
        fields: Json = {} if completion.stop_reason is None else {"stop_reason": completion.stop_reason}
        if self._with_ids:
            fields |= {"prompt_token_ids": completion.prompt_token_ids}
            fields |= {"token_versions": completion.token_versions[:length]}
        if self._with_prompt_logprobs:
            fields["prompt_logprobs"] = [value and finite(value) for value in completion.prompt_logprobs or ()]
        return fields

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }


class TextWriter(Writer):
    """`/v1/completions`. `echoes` has the text of each prompt, if the request asks for that."""

    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, backend: Backend, params: SamplingParams, echoes: Sequence[str]) -> None:
        super().__init__(body, backend)
        self._params, self._echoes, self._prompt_only = params, echoes, body.max_tokens == 0
        self._table = None if body.logprobs is None else backend.tokens
        self._begun: set[int] = set()
        self._offsets: dict[int, TextOffsets] = {}

    def _choice(self, index: int, completion: Completion) -> Json:
        if self._prompt_only:
            piece = Piece("", [], [], completion.sample_index, completion)
        else:
            made = completion.text, completion.token_ids, completion.logprobs
            piece = Piece(*made, completion.sample_index, completion, completion.top_logprobs)
        return self._part(index, piece)

    def _deltas(self, index: int, piece: Piece) -> list[Json]:
        if self._prompt_only or (self._echoes and self._table is not None):
            # The prompt's log-probabilities come first, but the engine gives them at the end.
            return [] if piece.completion is None else [self._choice(index, piece.completion)]
        if piece.text or piece.completion or self._table or self._with_ids:
            return [self._part(index, piece)]
        return []

    def _output_length(self, completion: Completion) -> int:
        return 0 if self._prompt_only else len(completion.token_ids)

    def _part(self, index: int, piece: Piece) -> Json:
        echo = self._echoes[index // self._params.n] if self._echoes and index not in self._begun else None
        self._begun.add(index)
        reason = piece.completion and ("length" if self._prompt_only else piece.completion.finish_reason)
        choice = {"index": index, "text": (echo or "") + piece.text, "logprobs": self._logprobs(index, piece, echo)}
        return choice | {"finish_reason": reason} | self._ids(piece.token_ids)

    def _logprobs(self, index: int, piece: Piece, echo: str | None) -> Json | None:
        if (table := self._table) is None:
            return None
        if index not in self._offsets:
            self._offsets[index] = TextOffsets(table, skip_special_tokens=self._params.skip_special_tokens)
        offsets, prompt = self._offsets[index], dict[str, list[Any]]()
        if echo is not None and (ended := piece.completion) is not None:
            prompt = table.for_text(ended.prompt_token_ids, ended.prompt_logprobs or (), ended.prompt_top_logprobs)
            prompt["text_offset"] = offsets.in_prompt(ended.prompt_token_ids, echo)
        output = table.for_text(piece.token_ids, piece.logprobs, piece.top_logprobs)
        output["text_offset"] = offsets.in_output(piece.token_ids)
        return {key: prompt.get(key, []) + values for key, values in output.items()}


class ChatWriter(Writer):
    """`/v1/chat/completions`."""

    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, backend: Backend) -> None:
        super().__init__(body, backend)
        self._table = backend.tokens if body.logprobs else None
        self._begun: set[int] = set()
        self._calls_sent = collections.Counter[int]()

    def _choice(self, index: int, completion: Completion) -> Json:
        message: Json = {**(completion.message or {}), "refusal": None}
        if "tool_calls" in message:
            message |= {"content": message["content"] or None, "tool_calls": list(map(_call, message["tool_calls"]))}
        choice = {"index": index, "message": message, "finish_reason": _finish_reason(completion)}
        return choice | self._tokens(completion)

    def _deltas(self, index: int, piece: Piece) -> list[Json]:
        def choice(delta: Json, reason: str | None = None) -> Json:
            return {"index": index, "delta": delta, "logprobs": None, "finish_reason": reason}

        choices, delta = [], dict(piece.delta or {})
        if index not in self._begun:
            self._begun.add(index)
            choices.append(choice({"role": "assistant", "content": ""}))
        if calls := delta.get("tool_calls"):
            numbered = enumerate(calls, self._calls_sent[index])
            delta["tool_calls"] = [{"index": number} | _call(call) for number, call in numbered]
            self._calls_sent[index] += len(calls)
        if delta or (piece.token_ids and (self._table or self._with_ids)):
            choices.append(choice(delta) | self._tokens(piece))
        if piece.completion is not None:
            choices.append(choice({}, _finish_reason(piece.completion)))
        return choices

    def _tokens(self, output: Completion | Piece) -> Json:
        logprobs = self._table and self._table.for_chat(output.token_ids, output.logprobs, output.top_logprobs)
        return {"logprobs": logprobs} | self._ids(output.token_ids)


def _finish_reason(completion: Completion) -> str:
    called = completion.finish_reason == "stop" and "tool_calls" in (completion.message or {})
    return "tool_calls" if called else completion.finish_reason


def _call(call: Mapping[str, Any]) -> Json:
    function = call["function"]
    return {
        "id": "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH)),
        "type": "function",
        "function": {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)},
    }
