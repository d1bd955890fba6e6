"""The batch jobs of `mirjax generate` and `mirjax chat`."""

import dataclasses
import hashlib
import secrets
from collections.abc import Sequence
from typing import Any

from mirjax.engine.handle import Handle
from mirjax.frontend import PLACEHOLDERS
from mirjax.llm import LLM
from mirjax.tools.batch.job import Job
from mirjax.tools.batch.rows import Columns, Records, Row
from mirjax.types.constraints import KINDS
from mirjax.types.errors import ErrorCode, InvalidArgumentError
from mirjax.types.outputs import Completion, Timings
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.values import is_integer

MOST_SAMPLES = 4096

_PARAMS = tuple(field.name for field in dataclasses.fields(SamplingParams))
_QUEUEING = ("context_key", "priority", "timeout_s")
_TEMPLATE = ("tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs", "continue_final_message")
# These would say nothing new: a job has no updates of weights and no beams, and its input has the prompts.
_UNWRITTEN = ("prompt", "prompt_version", "token_versions", "recomputed_at", "beam_score")
_ON_REQUEST = ("routed_experts", "activations", "message")


def user_turn(text: str, images: Sequence[str]) -> dict[str, Any]:
    """A chat message from the user, with any images before the text."""
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def wants_template(llm: LLM, texts: Sequence[str], images: Sequence[str]) -> bool:
    """True if there are images but no text has a placeholder for them, so the chat template must place them."""
    placed = not images or any(mark in text for text in texts for mark in PLACEHOLDERS)
    return not placed and bool(getattr(llm.tokenizer, "chat_template", None))


class Generation(Job):
    """Generates a completion for each row. `params` and `images` are defaults, which a row's fields override."""

    COLUMNS = Columns(("prompt", "messages", "token_ids"), (*_PARAMS, *_QUEUEING, *_TEMPLATE, "images"))

    def __init__(self, llm: LLM, params: SamplingParams, images: Sequence[str] = (), **options: Any) -> None:
        # Only parameters that differ from their defaults are hashed, so output still resumes after a release adds one.
        defaults = SamplingParams()
        changed = {name: getattr(params, name) for name in _PARAMS if getattr(params, name) != getattr(defaults, name)}
        super().__init__(llm, changed | {"images": list(images)} | options, params.lora)
        self._params, self._images = params, images
        self._seed = secrets.randbits(128) if llm.config.seed is None else llm.config.seed
        self._running: list[tuple[Row, int | None, Handle]] = []
        self._samples = 0

    @property
    def num_pending(self) -> int:
        return self._samples

    def add(self, row: Row) -> None:
        params, fields = self._params_of(row), row.fields
        queueing = {name: fields[name] for name in _QUEUEING if name in fields}
        template = {name: fields[name] for name in _TEMPLATE if name in fields}
        images = fields.get("images", self._images)
        if (messages := self._messages(fields, images)) is not None:
            if not isinstance(template.get("chat_template_kwargs", {}), dict):
                raise InvalidArgumentError("chat_template_kwargs must be an object")
            handle = self.llm.submit(messages, params, **queueing, **template)
        elif template:
            raise InvalidArgumentError(f"{', '.join(template)} goes with messages; give those, or use `mirjax chat`")
        else:
            prompt = Prompt(fields.get("prompt"), fields.get("token_ids"), images=images, **queueing)
            handle = self.llm.submit(prompt, params)
        self._running.append((row, params.seed, handle))
        self._samples += params.n

    def advance(self) -> list[tuple[Row, Records]]:
        # A request that was rejected at submission is done without a step.
        if not any(handle.done() for *_, handle in self._running):
            self.llm.step(ahead=True)
        ended, running = [], []
        for row, seed, handle in self._running:
            if handle.done():
                ended.append((row, [_record(row, seed, completion) for completion in handle.completions()]))
                self._samples -= len(handle.samples)
            else:
                running.append((row, seed, handle))
        self._running = running
        return ended

    def error_record(self, row: Row, message: str) -> dict[str, Any]:
        nothing = Completion(
            text="",
            token_ids=[],
            logprobs=[],
            finish_reason="error",
            error=message,
            error_code=ErrorCode.INVALID_PROMPT,
            prompt_token_ids=[],
            prompt_index=row.index,
            sample_index=0,
            timings=Timings(None, None, 0.0),
        )
        return _record(row, None, nothing)

    def _params_of(self, row: Row) -> SamplingParams:
        """The job's sampling parameters with the row's overrides, and a seed that depends on the row's index."""
        given = {name: value for name, value in row.fields.items() if name in _PARAMS}
        if given.get("n", 1) > MOST_SAMPLES:
            raise InvalidArgumentError(f"n is {given['n']}, but a row has {MOST_SAMPLES} samples at most; repeat it")
        if given.keys() & KINDS:
            given = dict.fromkeys(KINDS) | given
        if is_integer(given.get("max_tokens")):
            given.setdefault("min_tokens", min(self._params.min_tokens, given["max_tokens"]))
        if self._params.seed is None:
            # 48 bits, so that a JSON reader which uses floats keeps the seed exact.
            drawn = hashlib.sha256(f"{self._seed} {row.index}".encode()).digest()[:6]
            given.setdefault("seed", int.from_bytes(drawn))
        return dataclasses.replace(self._params, **given)

    def _messages(self, fields: dict[str, Any], images: Sequence[str]) -> list[dict[str, Any]] | None:
        """The row as chat messages, or None if it is a plain prompt that needs no template."""
        if "messages" in fields:
            if images:
                raise InvalidArgumentError('messages hold their own images, as {"type": "image", "image": PATH}')
            return fields["messages"]
        is_chat = "prompt" in fields and self._is_chat_prompt(fields["prompt"], images)
        return [user_turn(fields["prompt"], images)] if is_chat else None

    def _is_chat_prompt(self, text: str, images: Sequence[str]) -> bool:
        return wants_template(self.llm, [text], images)


class Chat(Generation):
    """Answers each row as a separate conversation.

    A row's `prompt` is the user's message. `system` is prepended to any conversation that has no system message.
    """

    COLUMNS = Columns(Generation.COLUMNS.content, (*Generation.COLUMNS.options, "system"))

    def __init__(self, llm: LLM, params: SamplingParams, images: Sequence[str] = (), system: str | None = None) -> None:
        super().__init__(llm, params, images, system=system)
        self._system = system

    def _messages(self, fields: dict[str, Any], images: Sequence[str]) -> list[dict[str, Any]] | None:
        messages, system = super()._messages(fields, images), fields.get("system", self._system)
        if messages is None or system is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": system}, *messages]

    def _is_chat_prompt(self, text: str, images: Sequence[str]) -> bool:
        if not text.strip():
            raise InvalidArgumentError("the prompt is empty; give some text")
        return True


def _record(row: Row, seed: int | None, completion: Completion) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(completion))
    fields = {name: getattr(completion, name) for name in names if name not in _UNWRITTEN}
    fields = {name: value for name, value in fields.items() if value is not None or name not in _ON_REQUEST}
    return fields | {"prompt_index": row.index, "seed": seed}
