"""Builds the inputs of `embed` (pooling) and `score` (prompt log-probabilities), which sample no tokens."""

import dataclasses
from typing import Any

from mirjax.frontend.frontend import Frontend
from mirjax.frontend.inputs import Input, outside_vocabulary
from mirjax.frontend.pooling import Pooling
from mirjax.frontend.sentence_tokens import TemplateError, Tokenized, shortened, tokenize
from mirjax.types.errors import ErrorCode
from mirjax.types.params import SamplingParams
from mirjax.types.prompt import Prompt
from mirjax.types.request import Reading

# With a fixed seed these requests draw none from the engine, so they do not affect later samples.
NO_SAMPLING = SamplingParams(seed=0)


def read_embedding(frontend: Frontend, prompt: Prompt, pooling: Pooling, context: int) -> Input:
    """The input that embeds a prompt. `context` is the engine's maximum length."""
    if prompt.images and pooling.image_options:
        message = f"the checkpoint's processing_kwargs set {', '.join(pooling.image_options)} for images"
        return Input.refused(prompt, NO_SAMPLING, f"{message}; remove them there, and give them as image_options")
    limit = min(pooling.max_tokens or context, context) if pooling.truncate else None
    if prompt.text is None:
        given = prompt.token_ids or ()
        tokenized = Tokenized(list(given[:limit]), len(given) - len(given[:limit]))
    else:
        text = prompt.text if limit is None else shortened(frontend, prompt.text, pooling, limit)
        if refused := frontend.refuse_text(
            prompt, NO_SAMPLING, pooling.prefix + text, context if limit is None else None
        ):
            return refused
        try:
            tokenized = tokenize(frontend, text, pooling, limit)
        except TemplateError as error:
            return Input.refused(prompt, NO_SAMPLING, str(error))

    source = within_context(frontend.read_tokens(prompt, NO_SAMPLING, tokenized.ids), context)
    first, stop = tokenized.skipped, len(source.token_ids)
    if source.refusal is not None:
        return source._replace(truncated=tokenized.truncated)
    if 0 < stop <= first:
        message = "the model leaves the prefix out of its pooling, and no token follows the prefix; give some text"
        return source.refuse(ErrorCode.INVALID_PROMPT, message)
    if pooling.modes == ("first",):
        stop = first + 1
    elif pooling.modes == ("last",):
        first = stop - 1
    reading = Reading(first, stop, pooled=True, modes=pooling.modes)
    return source._replace(truncated=tokenized.truncated).with_request(
        causal=frontend.causal, reading=reading, samples=False
    )


def read_score(frontend: Frontend, context: Prompt, continuation: Prompt, temperature: float, limit: int) -> Input:
    """The input that scores a continuation.

    Its last token predicts nothing, so it is not run and does not count towards the engine's `limit`.
    """
    if continuation.images:
        return Input.refused(context, NO_SAMPLING, "a continuation cannot have images; give them with the context")
    for text in (context.text, continuation.text):
        if text is not None and (refused := frontend.refuse_text(context, NO_SAMPLING, text, limit)):
            return refused
    if frontend.start_token is not None:
        source, ids = frontend.read(context, NO_SAMPLING), _token_ids(frontend, continuation)
        source = source._replace(prompt=context, decoder_ids=[frontend.start_token, *ids[:-1]])
    else:
        before, ids = _split(frontend, context, continuation)
        if not before:
            return Input.refused(
                context, NO_SAMPLING, "the context is empty, and there is no start token; give a context"
            )
        source = frontend.read_tokens(context, NO_SAMPLING, before + ids[:-1])
    if problem := outside_vocabulary("the continuation", ids, frontend.vocab_size):
        return source.refuse(ErrorCode.INVALID_PROMPT, problem)
    first = len(source.sequence) - max(len(ids), 1)
    reading = Reading(first, first + len(ids), temperature=temperature, beyond=tuple(ids[-1:]))
    return source.with_request(reading=reading, samples=False)


def within_context(source: Input, context: int) -> Input:
    """The input of a call that can truncate, or else refused for its length."""
    if source.refusal or (length := len(source.token_ids)) <= context:
        return source
    message = f"the text has {length} tokens, but the model reads {context}; shorten it, or give truncate=True"
    return source.refuse(ErrorCode.TOO_LONG_FOR_MODEL, message)


def with_lora(source: Input, lora: str | None) -> Input:
    """The input of a score, an embedding or a classification, under the adapter of that name."""
    return source if lora is None else source.with_request(params=dataclasses.replace(source.params, lora=lora))


def _split(frontend: Frontend, context: Prompt, continuation: Prompt) -> tuple[list[int], list[int]]:
    """Tokenizes context and continuation together, then splits them.

    A token across the boundary belongs to the continuation.
    """
    before = _token_ids(frontend, context)
    if context.text is None or continuation.text is None:
        after = _token_ids(frontend, continuation)
    else:
        whole = _token_ids(frontend, dataclasses.replace(context, text=context.text + continuation.text))
        pairs = enumerate(zip(before, whole, strict=False))
        before = whole[: next((index for index, (alone, joined) in pairs if alone != joined), len(before))]
        after = whole[len(before) :]
    tokenizer: Any = frontend.tokenizer
    if (
        context.text is not None
        and (start := tokenizer.encode("a")[: frontend.special_ends[0]]) != before[: len(start)]
    ):
        before = start + before
    start_tokens = (getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    return before or [token for token in start_tokens if token is not None][:1], after


def _token_ids(frontend: Frontend, prompt: Prompt) -> list[int]:
    if prompt.text is None:
        return list(prompt.token_ids or ())
    return frontend.require_tokenizer("a text").encode(prompt.text, add_special_tokens=False, verbose=False)
