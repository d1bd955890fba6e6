"""Inputs that end in a result read from the prompt: an embedding, or a continuation's score."""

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

# With a seed of their own they draw none from the engine, so they change no later sample.
_PLAIN = SamplingParams(seed=0)


def read_embedding(frontend: Frontend, prompt: Prompt, how: Pooling, context: int) -> Input:
    """The input whose reading is the prompt's embedding. `context` is the engine's limit."""
    if prompt.images and how.image_options:
        message = f"the checkpoint's processing_kwargs set {', '.join(how.image_options)} for images"
        return Input.refused(prompt, _PLAIN, f"{message}; remove them there, and give them as image_options")
    limit = min(how.max_tokens or context, context) if how.truncate else None
    if prompt.text is None:
        given = prompt.token_ids or ()
        tokenized = Tokenized(list(given[:limit]), len(given) - len(given[:limit]))
    else:
        text = prompt.text if limit is None else shortened(frontend, prompt.text, how, limit)
        if refused := frontend.refuse_text(prompt, _PLAIN, how.prefix + text, context if limit is None else None):
            return refused
        try:
            tokenized = tokenize(frontend, text, how, limit)
        except TemplateError as error:
            return Input.refused(prompt, _PLAIN, str(error))

    source = frontend.read_tokens(prompt, _PLAIN, tokenized.ids)
    first, stop = tokenized.skipped, len(source.token_ids)
    if source.refusal is None and stop > context:
        message = f"the text has {stop} tokens, but the model reads {context}; shorten it, or give truncate=True"
        return source.refuse(ErrorCode.TOO_LONG_FOR_MODEL, message)
    if source.refusal is None and 0 < stop <= first:
        message = "the model leaves the prefix out of its pooling, and no token follows the prefix; give some text"
        return source.refuse(ErrorCode.INVALID_PROMPT, message)
    if how.modes == ("first",):
        stop = first + 1
    elif how.modes == ("last",):
        first = stop - 1
    reading = Reading(first, stop, pooled=True, modes=how.modes)
    return source._replace(truncated=tokenized.truncated).with_request(
        causal=frontend.causal, reading=reading, samples=False
    )


def read_score(frontend: Frontend, context: Prompt, continuation: Prompt, temperature: float, limit: int) -> Input:
    """The continuation's last token predicts nothing, so it is not run and needs no room in the engine's `limit`."""
    if continuation.images:
        return Input.refused(context, _PLAIN, "a continuation cannot have images; give them with the context")
    for text in (context.text, continuation.text):
        if text is not None and (refused := frontend.refuse_text(context, _PLAIN, text, limit)):
            return refused
    if frontend.start_token is not None:
        source, ids = frontend.read(context, _PLAIN), _bare(frontend, continuation)
        source = source._replace(prompt=context, decoder_ids=[frontend.start_token, *ids[:-1]])
    else:
        before, ids = _split(frontend, context, continuation)
        if not before:
            return Input.refused(context, _PLAIN, "the context is empty, and there is no start token; give a context")
        source = frontend.read_tokens(context, _PLAIN, before + ids[:-1])
    if problem := outside_vocabulary("the continuation", ids, frontend.vocab_size):
        return source.refuse(ErrorCode.INVALID_PROMPT, problem)
    first = len(source.sequence) - max(len(ids), 1)
    reading = Reading(first, first + len(ids), temperature=temperature, beyond=tuple(ids[-1:]))
    return source.with_request(reading=reading, samples=False)


def _split(frontend: Frontend, context: Prompt, continuation: Prompt) -> tuple[list[int], list[int]]:
    """Two texts are tokenized as one. A token that spans their seam belongs to the continuation."""
    before = _bare(frontend, context)
    if context.text is None or continuation.text is None:
        after = _bare(frontend, continuation)
    else:
        whole = _bare(frontend, dataclasses.replace(context, text=context.text + continuation.text))
        pairs = enumerate(zip(before, whole, strict=False))
        before = whole[: next((index for index, (one, other) in pairs if one != other), len(before))]
        after = whole[len(before) :]
    tokenizer: Any = frontend.tokenizer
    if (
        context.text is not None
        and (start := tokenizer.encode("a")[: frontend.special_ends[0]]) != before[: len(start)]
    ):
        before = start + before
    stand_ins = (getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    return before or [token for token in stand_ins if token is not None][:1], after


def _bare(frontend: Frontend, prompt: Prompt) -> list[int]:
    if prompt.text is None:
        return list(prompt.token_ids or ())
    return frontend.require_tokenizer("a text").encode(prompt.text, add_special_tokens=False, verbose=False)
