"""How a text becomes one vector: what a sentence-transformers folder says, under what the caller says."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import Any

from mirjax.checks import Checks
from mirjax.errors import CheckpointError
from mirjax.values import is_integer

POOLINGS = ("mean", "first", "last")
_NAMES = {"cls": "first", "cls_token": "first", "mean_tokens": "mean", "lasttoken": "last"}
_FLAG = "pooling_mode_"


@dataclasses.dataclass(frozen=True)
class Pooling:
    """`truncate` is a number of tokens, True for the model's own limit, or False to refuse a longer text."""

    pooling: str
    normalize: bool = False
    truncate: bool | int = False
    prefix: str = ""
    lower_case: bool = False

    def __post_init__(self) -> None:
        check = Checks(self)
        check.choice("pooling", POOLINGS)
        check.flag("normalize")
        valid = isinstance(self.truncate, bool) or (is_integer(self.truncate) and self.truncate > 0)
        check.require("truncate", valid, "True, False or a number of tokens")
        check.require("prefix", isinstance(self.prefix, str), "a string")


def read_pooling(read: Callable[..., Any], *, causal: bool, **given: Any) -> Pooling:
    """`read` gives a JSON file of the checkpoint, or an empty value. Those of `given` that are None do not count.

    With no files, an encoder's tokens are averaged. Only a decoder's last token has seen the whole text.
    """
    given = {name: value for name, value in given.items() if value is not None}
    found: dict[str, Any] = {"pooling": "last" if causal else "mean"}
    modules = read("modules.json", kind=list)
    for module in modules:
        kind = str(module.get("type")).rpartition(".")[2] if isinstance(module, Mapping) else None
        if kind == "Pooling":
            own = read(_inside(module.get("path")), required=True)
            found["pooling"] = given.get("pooling") or _mode(own)
            found["skips_prefix"] = own.get("include_prompt") is False
        elif kind == "Normalize":
            found["normalize"] = True
        elif kind != "Transformer":
            raise CheckpointError(
                f"modules.json has {module!r:.120}, but mirjax runs only Transformer, Pooling and Normalize"
                "; use a model with no other"
            )
    if modules:
        own, shared = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
        limits = own.get("max_seq_length"), read("tokenizer_config.json").get("model_max_length")
        found["truncate"] = next((limit for limit in limits if is_integer(limit) and limit > 0), True)
        found["lower_case"] = own.get("do_lower_case") is True
        if isinstance(prompts := shared.get("prompts"), Mapping):
            found["prefix"] = str(prompts.get(str(shared.get("default_prompt_name"))) or "")
    if found.pop("skips_prefix", False) and (found | given).get("prefix"):
        raise CheckpointError("the model leaves its prefix out of the pooling, which is not supported; give prefix=''")
    if given.get("truncate") is True and found.get("truncate"):
        del given["truncate"]
    return Pooling(**found | given)


def _inside(folder: object) -> str:
    path = PurePosixPath(str(folder or ""), "config.json")
    if path.is_absolute() or ".." in path.parts:
        raise CheckpointError(f"modules.json names {folder!r:.80}, outside the checkpoint; repair it")
    return str(path)


def _mode(settings: Mapping[str, Any]) -> str:
    """Older files have a flag for each mode."""
    flagged = [name.removeprefix(_FLAG) for name, value in settings.items() if name.startswith(_FLAG) and value]
    named = settings.get("pooling_mode") or flagged or "mean"
    modes = [_NAMES.get(str(mode), str(mode)) for mode in (named if isinstance(named, list) else [named])]
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise CheckpointError(
            f"the checkpoint pools by {' and '.join(modes)}, which is not supported; give pooling= one of "
            + ", ".join(POOLINGS)
        )
    return modes[0]
