"""Finds the model class that a `config.json` describes. As in transformers' Auto classes, `model_type` decides."""

import re
from collections.abc import Collection

from mirjax.models.settings import Settings
from mirjax.types.errors import CheckpointError

# The suffixes of a family's class names. The first that a family has is its default.
_HEADS = ("ForCausalLM", "ForConditionalGeneration", "Model")
_TASK_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering)$")


def find_architecture(settings: Settings, known: Collection[str], registered: Collection[str]) -> str:
    """Picks one of the `known` architectures for a config.

    `model_type` decides the family, and `architectures` only says which head is stored, since a training wrapper may
    leave a name such as `FSDPLlamaForCausalLM` there. The exception is a name that the user has `registered`.
    """
    names = settings.get("architectures") or [""]
    settings.require("architectures", isinstance(names, list) and isinstance(names[0], str), "a list of names")
    stated, model_type = names[0], settings.get("model_type", "")
    settings.require("model_type", isinstance(model_type, str) and bool(model_type or stated), "the family's name")
    if stated in registered:
        return stated
    family = _plain(model_type.removesuffix("_text")) if model_type else _family_named(stated, known)
    classes = {head: name for head in _HEADS for name in known if _plain(name) == family + head.lower()}
    if not classes:
        raise CheckpointError(_unsupported(stated, model_type, known))
    if stated not in known:
        _refuse_remote_class(settings, stated)

    if _TASK_HEAD.search(stated) or re.search(f"{re.escape(family)}(text|encoder)?model$", _plain(stated)):
        if "Model" not in classes:
            raise CheckpointError(_unsupported(stated, "", classes.values()))
        return classes["Model"]
    for head, name in classes.items():
        if head != "Model" and stated.endswith(head):
            return name
    if settings.text_model is not settings and "ForConditionalGeneration" in classes:
        return classes["ForConditionalGeneration"]
    return next(iter(classes.values()))


def _plain(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _family_named(stated: str, known: Collection[str]) -> str:
    """The family of a config that has no `model_type`, from its class name, or "" if that is unknown."""
    family = re.sub(r"(For[A-Z]\w*|(Text)?Model)$", "", stated)
    return _plain(family) if any(family + head in known for head in _HEADS) else ""


def _refuse_remote_class(settings: Settings, stated: str) -> None:
    """Refuses a class that the checkpoint's remote code defines, since it may compute anything."""
    for reference in settings.section("auto_map").values.values():
        if isinstance(reference, str) and reference.endswith(f".{stated}"):
            raise CheckpointError(
                f"in config.json, auto_map says that {stated} is the checkpoint's own code, {reference:.120}, which "
                "mirjax never runs; add it with register_model, or remove auto_map to run the weights as a plain "
                f"{settings.get('model_type')}, as transformers does without trust_remote_code"
            )


def _unsupported(stated: str, model_type: str, known: Collection[str]) -> str:
    if stated in known:
        return (
            f"model_type {model_type!r:.80} is not supported, and it decides the family, though architectures names "
            f"{stated}; correct model_type if it is wrong, or add the family with register_model"
        )
    subject = f"architecture {stated:.80}" if stated else f"model_type {model_type!r:.80}"
    return f"{subject} is not supported; add it with register_model, or use one of {', '.join(known)}"
