"""Continues one prompt or several."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from absl import flags

from mirjax.cli.config_flags import define_model, load_engine
from mirjax.cli.sampling_flags import check_sampling, define_sampling, read_sampling
from mirjax.completion import Completion, Piece
from mirjax.errors import InvalidArgumentError
from mirjax.frontend import PLACEHOLDERS
from mirjax.prompt import Prompt


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", None, "The text to continue; may be repeated. Else stdin.", flag_values=values)
    flags.DEFINE_multi_string("image", [], "An image file for every prompt; may be repeated.", flag_values=values)
    flags.DEFINE_integer("n", None, "Samples for each prompt.", flag_values=values)
    define_sampling(values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    if values.prompt is None and sys.stdin.isatty():
        raise InvalidArgumentError("there is no prompt; give --prompt=TEXT, or pipe the text in")
    check_sampling(values)
    prompts = values.prompt or [sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")]
    with load_engine(values) as llm:
        params = read_sampling(values, llm.default_params)
        # A text with no place for the images is a question about them, and the chat template knows where they go.
        placed = not values.image or any(mark in text for text in prompts for mark in PLACEHOLDERS)
        asks = not placed and getattr(llm.tokenizer, "chat_template", None)
        prompts = [[user_turn(text, values.image)] if asks else Prompt(text, images=values.image) for text in prompts]
        if len(prompts) == params.n == 1:
            return int(show(llm.stream(prompts[0], params)).error is not None)
        completions = (llm.chat if asks else llm.generate)(prompts, params)
    for completion in completions:
        print(f"--- prompt {completion.prompt_index}, sample {completion.sample_index}", file=sys.stderr, flush=True)
        print(completion.text, flush=True)
    return int(any(completion.error for completion in completions))


def user_turn(text: str, images: Sequence[str]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def show(pieces: Iterable[Piece]) -> Completion:
    """Prints one sample as it comes."""
    for piece in pieces:
        print(piece.text, end="", flush=True)
    assert piece.completion is not None
    if piece.completion.token_ids:
        print(flush=True)
    return piece.completion
