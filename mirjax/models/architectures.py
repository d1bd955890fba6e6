"""Finds the model class that a `config.json` describes. As in transformers' Auto classes, `model_type` decides."""

import re
from collections.abc import Collection

from mirjax.models.settings import Settings
from mirjax.types.errors import CheckpointError

# The suffixes of a family's class names. The first that a family has is its default.
_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "Model")
_TASK_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering)$")
_HEAD_COUNTS = "num_attention_heads", "n_head", "n_heads", "num_heads"
# The keys of state-space, convolutional and sparse-attention layers, and of ALiBi. A family cannot compose those.
_OTHER_MIXER = re.compile(r"mamba|ssm|state_size|conv_|lru_|rwkv|alibi|index_topk|attention_chunk_size")
_ALWAYS_ALIBI = "bloom", "mpt"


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
    # A user's own family also runs its classifiers, which load as checkpoints with no LM head.
    if "Model" not in classes and (causal := stated.replace("ForSequenceClassification", "ForCausalLM")) in registered:
        _refuse_remote_class(settings, stated)
        return causal
    if not classes:
        raise CheckpointError(_unsupported(settings, stated, model_type, known))
    if stated not in known:
        _refuse_remote_class(settings, stated)

    if _TASK_HEAD.search(stated) or re.search(f"{re.escape(family)}(text|encoder)?model$", _plain(stated)):
        if "Model" not in classes:
            raise CheckpointError(_unsupported(settings, stated, "", classes.values()))
        return classes["Model"]
    for head, name in classes.items():
        if head != "Model" and stated.endswith(head):
            return name
    if settings.text_model is not settings and "ForConditionalGeneration" in classes:
        return classes["ForConditionalGeneration"]
    return next(iter(classes.values()))


def family_name(architecture: str) -> str:
    """A class's name without its head: `Llama` for `LlamaForCausalLM`."""
    return re.sub(r"(For[A-Z]\w*|(Text|LMHead)?Model)$", "", architecture)


def _plain(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _family_named(stated: str, known: Collection[str]) -> str:
    """The family of a config that has no `model_type`, from its class name, or "" if that is unknown."""
    family = family_name(stated)
    return _plain(family) if any(family + head in known for head in _HEADS) else ""


def _refuse_remote_class(settings: Settings, stated: str) -> None:
    """Refuses a class that the checkpoint's remote code defines, since it may compute anything."""
    for reference in settings.section("auto_map").values.values():
        if isinstance(reference, str) and reference.endswith(f".{stated}"):
            register = "add it with register_model, or " if _can_be_registered(settings, stated) else ""
            raise CheckpointError(
                f"in config.json, auto_map says that {stated} is the checkpoint's own code, {reference:.120}, which "
                f"mirjax never runs; {register}remove auto_map to run the weights as a plain "
                f"{settings.get('model_type')}, as transformers does without trust_remote_code"
            )


def _unsupported(settings: Settings, stated: str, model_type: str, known: Collection[str]) -> str:
    can_register = _can_be_registered(settings, stated)
    if stated in known:
        register = ", or add the family with register_model" if can_register else ""
        return (
            f"model_type {model_type!r:.80} is not supported, and it decides the family, though architectures names "
            f"{stated}; correct model_type if it is wrong{register}"
        )
    subject = f"architecture {stated:.80}" if stated else f"model_type {model_type!r:.80}"
    register = "add it with register_model, or " if can_register else ""
    return f"{subject} is not supported; {register}use one of {', '.join(_listed(known))}"


def _listed(known: Collection[str]) -> list[str]:
    """The names of the families, or of the classes if there is only one family."""
    families = sorted(set(map(family_name, known)))
    return families if len(families) > 1 else list(known)


def _can_be_registered(settings: Settings, stated: str) -> bool:
    """Whether the config is that of a text decoder, with attention of a kind that the kernels compute."""
    text = settings.text_model
    generates = stated.endswith(("ForCausalLM", "LMHeadModel"))
    if stated.endswith("ForSequenceClassification"):
        # Only a decoder's own family says so: BERT's relatives also have a class that generates.
        generates = bool(text.get("num_key_value_heads"))
    generates |= text is not settings and stated.endswith("ForConditionalGeneration")
    if not generates or settings.get("is_encoder_decoder"):
        return False
    kinds = text.get("layer_types", [])
    plain_layers = isinstance(kinds, list) and all(kind in ("full_attention", "sliding_attention") for kind in kinds)
    other_mixer = any(_OTHER_MIXER.search(key) and value for key, value in text.values.items())
    has_heads = any(text.get(key) for key in _HEAD_COUNTS)
    return has_heads and plain_layers and not other_mixer and text.get("model_type") not in _ALWAYS_ALIBI
