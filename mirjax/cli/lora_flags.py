"""`--lora`, which gives a command its LoRA adapters."""

import os
from typing import NamedTuple

from absl import flags

from mirjax.types.errors import InvalidArgumentError

# The name of an adapter that is given without one, as in PEFT. A path would tie a job's output to where the folder is.
_UNNAMED = "default"


class LoraFlags(NamedTuple):
    """The folder or hub id of each adapter by name, and the name of the one for prompts that pick none."""

    locations: dict[str, str]
    default: str | None


def define_lora(values: flags.FlagValues) -> None:
    text = (
        "A LoRA adapter's folder or hub id, for every prompt. Or, with --input, NAME=FOLDER for the rows whose lora is "
        "NAME; may be repeated."
    )
    flags.DEFINE_multi_string("lora", [], text, flag_values=values)


def read_loras(values: flags.FlagValues) -> LoraFlags:
    """Parses the `--lora` flags, if the command has any. Without `--input`, the one adapter applies, named or not.

    A server has no such flag, and its clients pick among the adapters by name.
    """
    is_server = "input" not in values
    locations, default = dict[str, str](), None
    for text in values.lora if "lora" in values else ():
        name, location = _split(text)
        if name is None and is_server:
            raise InvalidArgumentError(f"clients pick an adapter by its name; give it as --lora=NAME={location}")
        if name is None:
            if default is not None:
                raise InvalidArgumentError(
                    "only one --lora can apply to every prompt; name them, as --lora=NAME=FOLDER"
                )
            name = default = _UNNAMED
        if name in locations:
            raise InvalidArgumentError(f"two --lora flags have the name {name!r}; rename one")
        locations[name] = location
    if locations and not is_server and values.input is None:
        if len(locations) > 1:
            raise InvalidArgumentError("only the rows of --input can pick among adapters; give that, or one --lora")
        (default,) = locations
    return LoraFlags(locations, default)


def _split(text: str) -> tuple[str | None, str]:
    """A flag's name, if it has one, and its location. A folder may have `=` in its path, as `runs/lr=0.1` does."""
    name, equals, location = text.partition("=")
    if text and (not equals or os.sep in name or os.path.isdir(os.path.expanduser(text))):
        return None, text
    if not name.strip() or not location:
        raise InvalidArgumentError(f"--lora must be a folder, a hub id or NAME=FOLDER, but is {text!r:.80}")
    return name.strip(), location
