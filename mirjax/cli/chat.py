"""Chats with a model through its chat template."""

import dataclasses
import sys
from collections.abc import Iterator

from absl import flags

from mirjax.cli.batch_flags import define_batch, is_batch, run_batch
from mirjax.cli.config_flags import define_model, load_engine
from mirjax.cli.generate import show
from mirjax.cli.lora_flags import define_lora
from mirjax.cli.sampling_flags import check_sampling, define_sampling, sampling_for
from mirjax.tools.batch import Chat, user_turn
from mirjax.types.errors import InvalidArgumentError


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_multi_string("prompt", None, "A turn; may be repeated. Else a line of stdin each.", flag_values=values)
    flags.DEFINE_multi_string("image", [], "An image file for the first turn; may be repeated.", flag_values=values)
    flags.DEFINE_string("system", None, "The system message.", flag_values=values)
    define_batch(values)
    define_sampling(values)
    values["n"].help = "The number of independent samples for each row of --input."
    define_lora(values)
    define_model(values)


def run(values: flags.FlagValues) -> int:
    check_sampling(values)
    if is_batch(values, "prompt"):
        return run_batch(
            values,
            Chat.COLUMNS,
            lambda llm: Chat(llm, sampling_for(values, llm), values.image, values.system),
        )
    if values.n not in (None, 1):
        raise InvalidArgumentError("a conversation goes on from one reply; leave out --n, or give --input=FILE")
    messages, failed = [] if values.system is None else [{"role": "system", "content": values.system}], False
    with load_engine(values) as llm:
        params, images = dataclasses.replace(sampling_for(values, llm), n=1), values.image
        for turn in values.prompt or _lines():
            if not turn.strip():
                print("mirjax: the prompt is empty; give some text", file=sys.stderr)
                failed = True
                continue
            conversation = [*messages, user_turn(turn, images)]
            reply = show(llm.stream(conversation, params, context_key="chat"))
            if reply.error is None:
                messages, images = [*conversation, {"role": "assistant", "content": reply.text}], []
            elif images:
                return 1  # Every later turn would be about images that the model never saw.
            failed |= reply.error is not None
    return int(failed)


def _lines() -> Iterator[str]:
    """The lines of stdin that are not blank, until its end, which is Ctrl-D at a terminal."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")):
            return
        if line.strip():
            yield line.rstrip("\r\n")
