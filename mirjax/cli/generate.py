"""Continues one prompt or several."""

import sys
from collections.abc import Iterable

from absl import flags

from mirjax.cli.config_flags import define_model, load_engine
from mirjax.cli.sampling_flags import check_sampling, define_sampling, read_sampling
from mirjax.completion import Completion, Piece
from mirjax.errors import InvalidArgumentError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", None, "The text to continue; may be repeated. Else stdin.", flag_values=values)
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
        if len(prompts) == params.n == 1:
            return int(show(llm.stream(prompts[0], params)).error is not None)
        completions = llm.generate(prompts, params)
    for completion in completions:
        print(f"--- prompt {completion.prompt_index}, sample {completion.sample_index}", file=sys.stderr, flush=True)
        print(completion.text, flush=True)
    return int(any(completion.error for completion in completions))


def show(pieces: Iterable[Piece]) -> Completion:
    """Prints one sample as it comes."""
    for piece in pieces:
        print(piece.text, end="", flush=True)
    assert piece.completion is not None
    if piece.completion.token_ids:
        print(flush=True)
    return piece.completion
