"""A checkpoint's tokenizer, chat template and generation config."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mirjax.config import EngineConfig
from mirjax.frontend.detokenizer import Detokenizer
from mirjax.frontend.generation_config import GenerationConfig
from mirjax.frontend.grammar import Grammars
from mirjax.frontend.images import ImageReader, name_of
from mirjax.frontend.inputs import Input, invalid_unicode, outside_vocabulary
from mirjax.frontend.limits import too_many_characters, too_many_ids, too_many_tokens
from mirjax.frontend.messages import split_images, with_parts
from mirjax.frontend.param_checks import params_problem
from mirjax.frontend.pictures import ImageError
from mirjax.frontend.prompts import Conversation
from mirjax.frontend.replies import Replies, ToolChoice, ToolUse, with_descriptions, with_reasoning_key
from mirjax.frontend.reply_formats import ReplyFormat
from mirjax.frontend.reply_parser import ReplyParser, ReplySpec
from mirjax.frontend.templates import render_chat
from mirjax.frontend.tokenizer import Tokenizer
from mirjax.models import Settings, family_of, model_config
from mirjax.types.errors import CheckpointError, ErrorCode, InvalidArgumentError
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.request import Reading
from mirjax.types.values import plain_tree


class Frontend:
    """Turns prompts and chats into validated `Input`s.

    Args:
        folder: Holds the tokenizer's files; None if there are none.
        generation: `generation_config.json`.
        config: `config.json`.
        processor: Returns the `image_processor` settings and any `chat_template`. Called only for a vision model.
        image_options: Override those settings.
        max_image_pixels: A larger image is refused before it is decoded.
        headless: The checkpoint stores no LM head, though its config implies one.
        cache: A folder that caches the tokenizer for later processes.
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
        headless: bool = False,
        cache: Path | None = None,
    ) -> None:
        # A multimodal config nests the text model's, and may leave the vocabulary to its family's default.
        settings = Settings(config)
        model = model_config(settings)
        self.abilities = family_of(settings).abilities(model)
        if headless:
            reason = "it stores no lm_head.weight and its config does not tie that to the embedding"
            self.abilities = self.abilities.without_head(reason)
        if self.abilities.embed and (settings.get("architectures") or [""])[0].endswith("ForSequenceClassification"):
            self.abilities = dataclasses.replace(self.abilities, classify=True)
        self.vocab_size, self.width, self.causal = model.vocab_size, model.width, not self.abilities.encoder_only
        self.start_token = model.start_token if self.abilities.encoder_decoder else None
        self._images: ImageReader | None = None
        template = None
        if self.abilities.images:
            vision = model.vision
            files = processor()
            self._images = ImageReader(vision, files.get("image_processor", {}), image_options or {}, max_image_pixels)
            template = files.get("chat_template")
        elif image_options:
            raise InvalidArgumentError("this model reads text alone, so it has no image_options; leave them out")
        self._tokenizer = Tokenizer(folder, template, cache)
        self._spellings = functools.lru_cache(maxsize=16)(self._spell)
        self.generation = GenerationConfig(generation, config, self.vocab_size)

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer.whole

    def preload(self) -> None:
        """Loads the tokenizer early. If it is damaged, the first call that needs it reports that."""
        with contextlib.suppress(CheckpointError):
            _ = self._tokenizer.plain

    @functools.cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.tokenizer, self.vocab_size)

    @functools.cached_property
    def _replies(self) -> Replies:
        return Replies(self.tokenizer)

    @functools.cached_property
    def special_ends(self) -> tuple[int, int]:
        """How many tokens the tokenizer adds before a text, and after it."""
        added = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return added.index(0), added[::-1].index(0)

    @property
    def most_image_rows(self) -> int:
        """The most rows that one `Encoding` can have; 0 if the model takes no images."""
        return self._images.most_rows if self._images else 0

    @functools.cached_property
    def default_params(self) -> SamplingParams:
        return self.generation.default_params()

    def read(self, prompt: Prompt, params: SamplingParams, context: int | None = None) -> Input:
        """Tokenizes and validates a prompt.

        A text far longer than `context` tokens is refused before it is fully tokenized.
        """
        self.require_ability("generate")
        if prompt.text is None:
            if context is not None and (problem := too_many_ids(len(prompt.token_ids or ()), context)):
                return Input.refused(prompt, params, problem, ErrorCode.TOO_LONG_FOR_MODEL)
            return self._for_sampling(self.read_tokens(prompt, params, list(prompt.token_ids or ())))
        if not prompt.text:
            return Input.refused(prompt, params, "the prompt is empty; give some text")
        return self._encode(prompt, params, prompt.text, context, add_special_tokens=True)

    def read_chat(
        self,
        messages: Conversation,
        params: SamplingParams,
        context: int | None = None,
        *,
        tools: Sequence[Any] | None = None,
        tool_choice: ToolChoice = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        **queueing: Any,
    ) -> Input:
        """Renders and tokenizes a chat. The template writes any BOS token itself, so none is added."""
        self.require_ability("generate")
        prompt = Prompt("", **queueing)
        use = ToolUse.of(plain_tree(tools), tool_choice, parallel_tool_calls)
        if use.forced and continue_final_message:
            raise InvalidArgumentError("a forced tool call starts a new message; leave out continue_final_message")
        options = {
            "tools": use.tools,
            "add_generation_prompt": not continue_final_message,
            "continue_final_message": continue_final_message,
            **plain_tree(chat_template_kwargs or {}),
        }
        if not self.has_chat_template(options):
            raise InvalidArgumentError(
                "the checkpoint has no chat template; use generate or an instruct model, or set one with "
                "llm.tokenizer.chat_template, which is --chat_template in mirjax serve"
            )
        form = self._replies.format_for(options)
        if form.needs_descriptions and use.tools:
            options["tools"] = with_descriptions(use.tools)
        rendered = self.render(with_reasoning_key(messages, form.reasoning_key), prompt, params, options)
        if isinstance(rendered, Input):
            return rendered
        source = self._encode(rendered, params, rendered.text or "", context, add_special_tokens=False)
        return source if source.refusal else self._with_reply(source, form, rendered.text or "", use)

    def reply_parser(self, source: Input) -> ReplyParser | None:
        """A parser for one sample of a chat, or None for any other prompt."""
        if source.reply is None:
            return None
        hides_markers = source.reply.markers and source.params.skip_special_tokens
        return ReplyParser(source.reply, self._tokenizer.plain if hides_markers else None, source.sequence)

    def _with_reply(self, source: Input, form: ReplyFormat, text: str, use: ToolUse) -> Input:
        """Says how a chat's output is parsed, and compiles the grammar of any forced call."""
        try:
            reply, params = self._replies.plan(form, text, source.params, use)
            source = source._replace(reply=reply)
            if not reply.forced:
                return source
            constraint = self.grammars.compile(
                params, source.request.stop_tokens, source.sequence, reply.grammar_tokens
            )
        except InvalidArgumentError as error:
            return source.refuse(ErrorCode.INVALID_PARAMS, f"the tool call cannot be forced: {error}")
        return source._replace(constraint=constraint).with_request(params=params)

    def has_chat_template(self, options: Mapping[str, Any]) -> bool:
        return bool(self.require_tokenizer("a chat").chat_template or options.get("chat_template"))

    def render(
        self, messages: Conversation, prompt: Prompt, params: SamplingParams, options: Mapping[str, Any]
    ) -> Prompt | Input:
        """The `prompt` with the chat template's text and the messages' images, or else a refused `Input`."""
        tokenizer = self.require_tokenizer("a chat")
        if not messages:
            return Input.refused(prompt, params, "the conversation is empty; give at least one message")
        try:
            marked, images = split_images(messages)
        except ValueError as error:
            return Input.refused(prompt, params, str(error))
        if problem := too_many_characters([marked, options]):
            return Input.refused(prompt, params, problem, ErrorCode.TOO_LONG_FOR_MODEL)
        prompt = dataclasses.replace(prompt, images=images)
        if self._images is None:
            if images:
                return Input.refused(prompt, params, _text_alone(images))
        elif (typed := self._images.placeholder(tokenizer)) in str(marked):
            fix = "take it out, and give each image as a part {'type': 'image', 'image': ...}"
            return Input.refused(prompt, params, f"a message's text has the image placeholder {typed}; {fix}")
        elif self._images.tiled:
            marked = list(map(with_parts, marked))
        try:
            text = render_chat(tokenizer, marked, options, text_only=self._images is None)
        except Exception as error:  # A template can raise any exception.
            return Input.refused(prompt, params, f"the chat template failed on these messages: {error}")
        return dataclasses.replace(prompt, text=text)

    def read_tokens(self, prompt: Prompt, params: SamplingParams, ids: list[int]) -> Input:
        """Checks the ids, and expands the placeholders of the prompt's images."""
        source = Input.of(prompt, params, ids)
        if prompt.images or (self._images is not None and self._images.token in ids):
            if self._images is None:
                return Input.refused(prompt, params, _text_alone(prompt.images))
            try:
                ids, encodings = self._images.expand(ids, prompt.images, self.tokenizer)
            except ImageError as error:
                return Input.refused(prompt, params, str(error))
            source = Input.of(dataclasses.replace(prompt, images=()), params, ids).with_request(encodings=encodings)
        problem = outside_vocabulary("the prompt", ids, self.vocab_size)
        return source if problem is None else source.refuse(ErrorCode.INVALID_PROMPT, problem)

    def with_params(self, source: Input, params: SamplingParams) -> Input:
        """A prompt that has been read, under other sampling parameters.

        A chat's reply is parsed as before, and a forced call stays forced, unless they bring a constraint of their own.
        """
        reply = source.reply
        if reply is not None and params.constrained and not (reply.forced and params.grammar == source.params.grammar):
            reply = ReplySpec()
        elif reply is not None and reply.forced:
            params = dataclasses.replace(params, grammar=source.params.grammar)
        again = Input.of(source.prompt, params, source.token_ids).with_request(encodings=source.request.encodings)
        return self._for_sampling(again._replace(reply=reply))

    def require_ability(self, call: str) -> None:
        self.abilities.require(call)

    def detokenizer(self, source: Input) -> Detokenizer:
        """The request's detokenizer. Without a tokenizer, it gives empty text."""
        if (tokenizer := self._tokenizer.plain) is None or source.refusal or not source.request.samples:
            return Detokenizer(lambda tokens: "", (), ())
        params = source.params
        options = {"skip_special_tokens": params.skip_special_tokens, "exact": params.constrained}
        return Detokenizer.of(tokenizer, source.sequence, params.stop, **options)

    def refuse_text(self, prompt: Prompt, params: SamplingParams, text: str, context: int | None) -> Input | None:
        """Returns a refused `Input` if the text is too long or invalid to tokenize. All user text passes here first."""
        if problem := too_many_characters(text):
            return Input.refused(prompt, params, problem, ErrorCode.TOO_LONG_FOR_MODEL)
        if problem := invalid_unicode(text):
            return Input.refused(prompt, params, problem)
        tokenizer = self.require_tokenizer("a text prompt", plain=True)
        if context is not None and (problem := too_many_tokens(tokenizer, text, context)):
            return Input.refused(prompt, params, problem, ErrorCode.TOO_LONG_FOR_MODEL)
        return None

    def _encode(
        self, prompt: Prompt, params: SamplingParams, text: str, context: int | None, *, add_special_tokens: bool
    ) -> Input:
        tokenizer = self.require_tokenizer("a text prompt", plain=True)
        if refused := self.refuse_text(prompt, params, text, context):
            return refused
        ids = tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # A text that was rendered from a template has its start token already.
        doubled = add_special_tokens and ids[:2] == [tokenizer.bos_token_id] * 2 and tokenizer.encode("")[:1] == ids[:1]
        if doubled:
            ids = ids[1:]
        return self._for_sampling(self.read_tokens(prompt, params, ids))

    def _for_sampling(self, source: Input) -> Input:
        if source.params.stop:
            self.require_tokenizer("a stop string", plain=True)
        if source.refusal:
            return source
        if not source.token_ids:
            return source.refuse(ErrorCode.INVALID_PROMPT, "the prompt is empty; give at least one token")
        if self.start_token is not None:
            source = source.as_source([self.generation.start_token(self.start_token)])
        try:
            params = self.generation.for_request(self._with_bad_words(source.params), len(source.sequence))
        except InvalidArgumentError as error:
            return source.refuse(ErrorCode.INVALID_PARAMS, str(error))
        if params.stop:
            self.require_tokenizer("the checkpoint's stop_strings", plain=True)
        source = source._replace(prompt=self.generation.with_timeout(source.prompt)).with_request(params=params)

        ends = self.generation.end_tokens(source.sequence, getattr(self._tokenizer.plain, "eos_token_id", None))
        stops = tuple(dict.fromkeys(params.stop_token_ids if params.ignore_eos else [*ends, *params.stop_token_ids]))
        if problem := params_problem(source, stops, self.vocab_size):
            return source.refuse(ErrorCode.INVALID_PARAMS, problem)
        if params.prompt_logprobs:
            source = source.with_request(reading=Reading(0, len(source.token_ids) - 1))
        try:
            constraint = None
            if params.constrained:
                constraint = self.grammars.compile(params, stops, source.sequence, source.grammar_tokens)
        except InvalidArgumentError as error:
            return source.refuse(ErrorCode.INVALID_PARAMS, str(error))
        return source._replace(constraint=constraint).with_request(stop_tokens=stops)

    def _with_bad_words(self, params: SamplingParams) -> SamplingParams:
        """The params with a ban in `logit_bias` or `sequence_bias` for each spelling of their `bad_words`."""
        if not params.bad_words:
            return params
        words = self._spellings(tuple(params.bad_words))
        logit_bias = {**(params.logit_bias or {}), **{word[0]: -math.inf for word in words if len(word) == 1}}
        sequence_bias = (*params.sequence_bias, *((word, -math.inf) for word in words if len(word) > 1))
        return dataclasses.replace(params, logit_bias=logit_bias or None, sequence_bias=sequence_bias)

    def _spell(self, words: tuple[str, ...]) -> list[tuple[int, ...]]:
        if problem := invalid_unicode("".join(words)):
            raise InvalidArgumentError(problem.replace("the prompt", "bad_words"))
        tokenizer = self.require_tokenizer("bad_words", plain=True)
        texts = (space + word.lstrip() for word in words for space in ("", " "))
        return [tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False)) for text in texts]

    def require_tokenizer(self, what: str, *, plain: bool = False) -> Any:
        if (tokenizer := self._tokenizer.plain if plain else self.tokenizer) is None:
            raise InvalidArgumentError(
                f"{what} needs a tokenizer, but the checkpoint has none; add its tokenizer.json, or use token ids alone"
            )
        return tokenizer


def _text_alone(images: Sequence[Any]) -> str:
    return f"this model reads text alone, but was given {name_of(images[0], 1)}; use SmolVLM or Qwen3.5, or no images"
