"""A checkpoint's tokenizer, chat template and generation config."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mirjax.checks import is_integer
from mirjax.config import EngineConfig
from mirjax.encoding import Encoding
from mirjax.errors import CheckpointError, ErrorCode, InvalidArgumentError
from mirjax.frontend.detokenizer import Detokenizer
from mirjax.frontend.images import ImageReader, name_of
from mirjax.frontend.messages import split_images, with_parts, with_strings
from mirjax.frontend.pictures import ImageError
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
    """A prompt that is ready for the queue, or one with the reason that it can never run.

    `prompt` has no images: `encodings` has its own copies, in the order of their placeholders in `token_ids`.
    """

    prompt: Prompt
    params: SamplingParams
    token_ids: list[int]
    stop_tokens: tuple[int, ...] = ()
    refusal: Outcome | None = None
    encodings: tuple[Encoding, ...] = ()


class Frontend:
    """The tokenizer loads on first use, since transformers takes seconds to import.

    Args:
        folder: Holds the tokenizer's files; None if there are none.
        generation: `generation_config.json`.
        config: `config.json`.
        processor: Gives the `image_processor` settings and any `chat_template`. Only a vision model calls it.
        image_options: Override those settings.
        max_image_pixels: A larger image is refused before it is decoded.
    """

    def __init__(
        self,
        folder: Path | None,
        generation: Mapping[str, Any],
        config: Mapping[str, Any],
        *,
        processor: Callable[[], Mapping[str, Any]] = dict,
        image_options: Mapping[str, Any] | None = None,
        max_image_pixels: int = EngineConfig.max_image_pixels,
    ) -> None:
        # A multimodal config nests the text model's, and may leave the vocabulary to its family's default.
        settings = Settings(config)
        model = model_config(settings)
        self._folder, self.vocab_size = folder, model.vocab_size
        self._images: ImageReader | None = None
        self._template: str | None = None
        if (vision := model.vision) is not None:
            files = processor()
            self._images = ImageReader(vision, files.get("image_processor", {}), image_options or {}, max_image_pixels)
            self._template = files.get("chat_template")
        elif image_options:
            raise InvalidArgumentError("this model reads text alone, so it has no image_options; leave them out")
        self._tokenizer: Any = None
        self._loading = threading.Lock()
        self._end_tokens = sum(map(_end_tokens, (generation, config, settings.section("text_config").values)), ())
        self._generation = generation

    @property
    def tokenizer(self) -> Any:
        with self._loading:
            if self._tokenizer is None and self._folder is not None:
                self._tokenizer = _load_tokenizer(self._folder, self._template)
            return self._tokenizer

    @property
    def most_image_rows(self) -> int:
        """The most rows that one `Encoding` can have; 0 if the model takes no images."""
        return self._images.most_rows if self._images else 0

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
            return self._expanded(prompt, params, list(prompt.token_ids or ()))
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
            marked, images = split_images(messages)
        except ValueError as error:
            return _refused(prompt, params, str(error))
        prompt = dataclasses.replace(prompt, images=images)
        if self._images is None:
            if images:
                return _refused(prompt, params, _text_alone(images))
            marked = list(map(with_strings, marked))
        elif (typed := self._images.placeholder(tokenizer)) in str(marked):
            fix = "take it out, and give each image as a part {'type': 'image', 'image': ...}"
            return _refused(prompt, params, f"a message's text has the image placeholder {typed}; {fix}")
        elif self._images.tiled:
            marked = list(map(with_parts, marked))
        try:
            text = tokenizer.apply_chat_template(marked, tokenize=False, **options)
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
        return self._expanded(prompt, params, ids[doubled:])

    def _expanded(self, prompt: Prompt, params: SamplingParams, ids: list[int]) -> Input:
        if not prompt.images and (self._images is None or self._images.token not in ids):
            return self._checked(prompt, params, ids)
        if self._images is None:
            return _refused(prompt, params, _text_alone(prompt.images))
        try:
            ids, encodings = self._images.expand(ids, prompt.images, self.tokenizer)
        except ImageError as error:
            return _refused(prompt, params, str(error))
        checked = self._checked(dataclasses.replace(prompt, images=()), params, ids)
        return checked if checked.refusal else checked._replace(encodings=encodings)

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
    refusal = Outcome.failure(ErrorCode.INVALID_PROMPT, message)
    return Input(dataclasses.replace(prompt, images=()), params, [], (), refusal)


def _text_alone(images: Sequence[Any]) -> str:
    return f"this model reads text alone, but was given {name_of(images[0], 1)}; use SmolVLM or Qwen3.5, or no images"


def _end_tokens(values: Mapping[str, Any]) -> tuple[int, ...]:
    ends: Any = values.get("eos_token_id")
    tokens = () if ends is None else tuple(ends) if isinstance(ends, list) else (ends,)
    if not all(map(is_integer, tokens)):
        raise CheckpointError(
            f"the checkpoint's eos_token_id must be an integer or a list of them, but is {ends!r:.80}"
        )
    return tokens


def _load_tokenizer(folder: Path, template: str | None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The first call clears any stored truncation, which is not safe while another thread uses the tokenizer.
        tokenizer.encode("")
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded ({error}); download it again") from error
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer
