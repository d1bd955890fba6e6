"""Generates text from one prompt, several, or each row of a file."""

import sys
from collections.abc import Iterable

from absl import flags

from mirjax.cli.batch_flags import define_batch, is_batch, run_batch
from mirjax.cli.config_flags import define_model, load_engine
from mirjax.cli.files import stdin_text
from mirjax.cli.lora_flags import define_lora
from mirjax.cli.sampling_flags import check_sampling, define_sampling, sampling_for
from mirjax.tools.batch import Generation, user_turn, wants_template
from mirjax.types.errors import InvalidArgumentError
from mirjax.types.outputs import Completion, Piece
from mirjax.types.prompt import Prompt


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", None, "The text to continue; may be repeated. Else stdin.", flag_values=values)
    flags.DEFINE_multi_string("image", [], "An image file for every prompt; may be repeated.", flag_values=values)
    define_batch(values)
    define_sampling(values)
    define_lora(values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    check_sampling(values)
    if is_batch(values, "prompt"):
        return run_batch(
            values,
            Generation.COLUMNS,
            lambda llm: Generation(llm, sampling_for(values, llm), values.image),
        )
    if values.prompt is None and sys.stdin.isatty():
        raise InvalidArgumentError("there is no prompt; give --prompt=TEXT or --input=FILE, or pipe the text in")
    prompts = values.prompt or [stdin_text()]
    with load_engine(values) as llm:
        params = sampling_for(values, llm)
        as_chat = wants_template(llm, prompts, values.image)
        if as_chat:
            prompts = [[user_turn(text, values.image)] for text in prompts]
        else:
            prompts = [Prompt(text, images=values.image) for text in prompts]
        if len(prompts) == params.n == 1:
            return int(show(llm.stream(prompts[0], params)).error is not None)
        completions = (llm.chat if as_chat else llm.generate)(prompts, params)
    for completion in completions:
        print(f"--- prompt {completion.prompt_index}, sample {completion.sample_index}", file=sys.stderr, flush=True)
        print(completion.text, flush=True)
    return int(any(completion.error for completion in completions))


def show(pieces: Iterable[Piece]) -> Completion:
    """Prints one streamed sample as it arrives, and returns its completion."""
    for piece in pieces:
        print(piece.text, end="", flush=True)
    assert piece.completion is not None
    if piece.completion.token_ids:
        print(flush=True)
    return piece.completion
