"""The entry point: picks the subcommand, parses its flags, and prints an error as one line on stderr."""

import logging
import os
import sys
from collections.abc import Sequence

from absl import flags

import mirjax
from mirjax.cli import bench, capture, chat, classify, convert, doctor, embed, generate, score, serve, simulate, sweep
from mirjax.cli.files import input_files
from mirjax.output_guard import require_stdout_apart
from mirjax.types.checks import suggestion
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.vllm_names import vllm_advice

COMMANDS = {
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "embed": embed,
    "score": score,
    "classify": classify,
    "capture": capture,
    "bench": bench,
    "simulate": simulate,
    "sweep": sweep,
    "convert": convert,
    "doctor": doctor,
}
_HELP = {"-h", "--help", "-help", "--helpfull"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command. Returns 0, or 1 if the work failed, 2 if the arguments were wrong, or 130 after Ctrl-C."""
    logger, handler = logging.getLogger("mirjax"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("mirjax: %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would ask for torch, which is not needed.
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:
        # The reader has gone. Without this, Python would report the same again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (MirjaxError, flags.Error, OSError) as error:
        logger.error("%s", error)
        return 2 if isinstance(error, InvalidArgumentError | flags.Error) else 1
    except KeyboardInterrupt:
        return 130
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


def _run(argv: list[str]) -> int:
    if not argv or argv[0] in (*_HELP, "help"):
        commands = "\n".join(f"  {name:10}{module.__doc__}" for name, module in COMMANDS.items())
        print(f"usage: mirjax COMMAND [flags]\n\n{commands}\n\n`mirjax COMMAND --help` lists a command's flags.")
        return 0
    if argv[0] == "--version":
        print(mirjax.__version__)
        return 0
    if argv[0] not in COMMANDS:
        raise InvalidArgumentError(f"unknown command {argv[0]!r}; {suggestion(argv[0], COMMANDS)}")
    command, values = COMMANDS[argv[0]], flags.FlagValues()
    command.define(values)
    if _HELP.intersection(argv):
        print(f"{command.__doc__}\n\nusage: mirjax {argv[0]} [flags]\n\n{_describe(values)}")
        return 0
    if command is sweep:
        sweep.define_fields(values, argv)
    try:
        words = values(argv)[1:]
    except flags.UnrecognizedFlagError as error:
        raise InvalidArgumentError(_unknown_flag(error.flagname, values)) from error
    if words:
        raise InvalidArgumentError(
            f"{words[0]!r} belongs to no flag; write flags as --name=value, such as --model=MODEL, "
            "with quotes if need be"
        )
    require_stdout_apart(input_files(values))
    return command.run(values)


def _unknown_flag(flag: str, values: flags.FlagValues) -> str:
    """The error for a flag that the command lacks. vLLM writes its flags with hyphens, and with no `config.`."""
    what, prefix = ("config field", "config.") if flag.startswith("config.") else ("flag", "")
    name = flag.removeprefix(prefix)
    unknown, field = f"unknown {what} {name!r}", name.replace("-", "_")
    if exact := next((ours for ours in (prefix + field, f"config.{field}") if ours in values), None):
        return f"{unknown}; write it as --{exact}"
    kinds = ["server option"] if "api_key" in values else []
    if advice := next(
        filter(None, (vllm_advice(kind, field) for kind in (*kinds, "config field", "sampling parameter"))), None
    ):
        return f"{unknown}; {advice}"
    return f"{unknown}; {suggestion(name, [ours.removeprefix(prefix) for ours in values if ours.startswith(prefix)])}"


def _describe(values: flags.FlagValues) -> str:
    """The help for a command's flags, with the config's fields in a section at the end."""
    flag_lines, field_lines = [], []
    for name in values:
        # absl adds a second line to the help of a flag that may be repeated.
        text, default = values[name].help.splitlines()[0].rstrip(";"), values[name].default_as_str
        if default is not None:
            text += f" (default: {default})"
        if name.startswith("config."):
            field_lines.append(_help_line(name.removeprefix("config."), text))
        else:
            flag_lines.append(_help_line(f"--{name}", text))
    if field_lines:
        flag_lines += ["", "--config.FIELD=VALUE sets one of these:", "", *field_lines]
    return "\n".join(flag_lines)


def _help_line(name: str, text: str) -> str:
    return flags.text_wrap(text, 110, " " * 26, f"  {name:23} ")
