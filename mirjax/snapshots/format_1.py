"""Migrations from the first version of snapshots and of recorded runs."""

from collections.abc import Callable
from typing import Any

from mirjax.kv_cache.block_table import Windows
from mirjax.scheduler import Results, commands
from mirjax.snapshots.requests import Submitted
from mirjax.types.request import Request

_OF_REQUEST = ("stop_tokens", "encodings", "causal", "reading", "steering", "recorded")


def _submitted(params: Any, generates: bool, **fields: Any) -> Submitted:
    """Version 1 stored the request's fields directly in `Submitted`."""
    of_request = {name: fields.pop(name) for name in _OF_REQUEST}
    return Submitted(request=Request.template(params)._replace(samples=generates, **of_request), **fields)


def _windows(read_only: int, **fields: Any) -> Windows:
    return Windows(**fields)


MIGRATIONS: dict[str, Callable[..., Any]] = {"Submitted": _submitted, "Windows": _windows}
_CACHE_COMMANDS: dict[str, Callable[..., commands.Command]] = {
    "offload": commands.OffloadCache,
    "clear": commands.ClearCache,
    "release_conversation": commands.ReleaseConversation,
}
_COMMANDS: dict[str, Callable[..., commands.Command]] = {
    "submit_all": commands.Submit,
    "cancel": commands.Cancel,
    "schedule": commands.Schedule,
    "commit": lambda results: commands.Commit((), list(map(Results.of, results))),
    "recover": lambda blames, *cause: commands.Recover((), *cause),
    "restart": commands.Restart,
    "receive": commands.Receive,
    "recompute": commands.Recompute,
    "forget": commands.Reset,
    "change_caches": lambda method, *arguments: _CACHE_COMMANDS[method](*arguments),
}


def command_of(name: str, arguments: tuple[Any, ...]) -> commands.Command:
    """Builds a command from its version 1 form: a function's name and its arguments."""
    return _COMMANDS[name](*arguments)
