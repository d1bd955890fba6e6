"""A checkpoint's tokenizer, chat template and generation config."""

import functools
import math
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mirjax.checks import is_integer
from mirjax.errors import CheckpointError, ErrorCode, InvalidArgumentError
from mirjax.frontend.detokenizer import Detokenizer
from mirjax.frontend.prompts import Conversation
from mirjax.models import Settings, model_config
from mirjax.params import SamplingParams
from mirjax.prompt import Prompt
from mirjax.request import Outcome

_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


class Input(NamedTuple):
    """A prompt that is ready for the queue, or one with the reason that it can never run."""

    prompt: Prompt
    params: SamplingParams
    token_ids: list[int]
    stop_tokens: tuple[int, ...] = ()
    refusal: Outcome | None = None


class Frontend:
    """The tokenizer loads on first use, since transformers takes seconds to import.

    Args:
        folder: Holds the tokenizer's files; None if there are none.
        generation: `generation_config.json`.
        config: `config.json`.
    """

    def __init__(self, folder: Path | None, generation: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        # A multimodal config nests the text model's, and may leave the vocabulary to its family's default.
        settings = Settings(config)
        self._folder, self.vocab_size = folder, model_config(settings).vocab_size
        self._tokenizer: Any = None
        self._loading = threading.Lock()
        self._end_tokens = sum(map(_end_tokens, (generation, config, settings.section("text_config").values)), ())
        self._generation = generation

    @property
    def tokenizer(self) -> Any:
        with self._loading:
            if self._tokenizer is None and self._folder is not None:
                self._tokenizer = _load_tokenizer(self._folder)
            return self._tokenizer

    @property
    def default_params(self) -> SamplingParams:
        given = {ours: self._generation.get(theirs) for theirs, ours in _SAMPLING_DEFAULTS.items()}
        if self._generation.get("do_sample") is False:
            given["temperature"] = 0
        try:
            return SamplingParams(**{name: value for name, value in given.items() if value is not None})
        except InvalidArgumentError as error:
            raise CheckpointError(f"in generation_config.json, {error}; repair it, or give SamplingParams") from error

    def read(self, prompt: Prompt, params: SamplingParams) -> Input:
        if prompt.text is None:
            return self._checked(prompt, params, list(prompt.token_ids or ()))
        if not prompt.text:
            return _refused(prompt, params, "the prompt is empty; give some text")
        return self._encode(prompt, params, prompt.text, add_special_tokens=True)

    def read_chat(
        self,
        messages: Conversation,
        params: SamplingParams,
        *,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **queueing: Any,
    ) -> Input:
        """The template writes any start token itself, so none is added."""
        tokenizer, prompt = self._require_tokenizer("a chat"), Prompt("", **queueing)
        options = {
            "tools": tools,
            "add_generation_prompt": not continue_final_message,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }
        if not tokenizer.chat_template and not options.get("chat_template"):
            raise InvalidArgumentError("the checkpoint has no chat template; use generate, or an instruct model")
        if not messages:
            return _refused(prompt, params, "the conversation is empty; give at least one message")
        try:
            text = tokenizer.apply_chat_template([_plain(message) for message in messages], tokenize=False, **options)
        except Exception as error:  # A template is a program, and raises what it likes.
            return _refused(prompt, params, f"the chat template failed on these messages: {error}")
        return self._encode(prompt, params, text, add_special_tokens=False)

    def detokenizer(self, source: Input) -> Detokenizer:
        """With no tokenizer, every text is empty."""
        if (tokenizer := self.tokenizer) is None or source.refusal:
            return Detokenizer(lambda tokens: "", (), ())
        decode = functools.partial(
            tokenizer.decode, skip_special_tokens=source.params.skip_special_tokens, clean_up_tokenization_spaces=False
        )
        return Detokenizer(decode, source.token_ids, source.params.stop)

    def _encode(self, prompt: Prompt, params: SamplingParams, text: str, *, add_special_tokens: bool) -> Input:
        tokenizer = self._require_tokenizer("a text prompt")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return _refused(prompt, params, f"the prompt is not valid Unicode at character {error.start}; repair it")
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A text that was rendered from a template has its start token already.
        doubled = add_special_tokens and ids[:2] == [tokenizer.bos_token_id] * 2 and tokenizer.encode("")[:1] == ids[:1]
        return self._checked(prompt, params, ids[doubled:])

    def _checked(self, prompt: Prompt, params: SamplingParams, ids: list[int]) -> Input:
        size, bias = self.vocab_size, params.logit_bias or {}
        if params.stop:
            self._require_tokenizer("a stop string")
        ends = () if params.ignore_eos else (*self._end_tokens, getattr(self.tokenizer, "eos_token_id", None))
        stops = tuple(dict.fromkeys([*(t for t in ends if t is not None and 0 <= t < size), *params.stop_token_ids]))
        named = {"the prompt": ids, "logit_bias": bias, "stop_token_ids": params.stop_token_ids}
        for name, tokens in named.items():
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                token = min(tokens) if min(tokens) < 0 else max(tokens)
                message = f"{name} has the token id {token}, outside the vocabulary; use ids from 0 to {size - 1}"
                code = ErrorCode.INVALID_PROMPT if tokens is ids else ErrorCode.INVALID_PARAMS
                return Input(prompt, params, ids, (), Outcome.failure(code, message))
        banned = {token for token, value in bias.items() if value == -math.inf}
        if len(banned.union(stops if params.min_tokens else ())) == size:
            message = "logit_bias and min_tokens ban every token; allow at least one"
            return Input(prompt, params, ids, (), Outcome.failure(ErrorCode.INVALID_PARAMS, message))
        return Input(prompt, params, ids, stops)

    def _require_tokenizer(self, what: str) -> Any:
        if self.tokenizer is None:
            raise InvalidArgumentError(
                f"{what} needs a tokenizer, but the checkpoint has none; add its tokenizer.json, or use token ids alone"
            )
        return self.tokenizer


def _refused(prompt: Prompt, params: SamplingParams, message: str) -> Input:
    return Input(prompt, params, [], (), Outcome.failure(ErrorCode.INVALID_PROMPT, message))


def _end_tokens(values: Mapping[str, Any]) -> tuple[int, ...]:
    ends: Any = values.get("eos_token_id")
    tokens = () if ends is None else tuple(ends) if isinstance(ends, list) else (ends,)
    if not all(map(is_integer, tokens)):
        raise CheckpointError(
            f"the checkpoint's eos_token_id must be an integer or a list of them, but is {ends!r:.80}"
        )
    return tokens


def _plain(message: Mapping[str, Any]) -> dict[str, Any]:
    """Content that comes as a list of text parts is joined, since the templates of text models want a string."""
    if not isinstance(parts := message.get("content"), list):
        return dict(message)
    if other := next((part for part in parts if not isinstance(part, Mapping) or "text" not in part), None):
        raise ValueError(f"the model reads text alone, but a message has the part {other!r:.80}")
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def _load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The first call clears any stored truncation, which is not safe while another thread uses the tokenizer.
        tokenizer.encode("")
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded ({error}); download it again") from error
    return tokenizer
