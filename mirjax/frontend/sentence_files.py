"""Reads a sentence-transformers folder. A key that changes that library's vectors is honoured, or refused by name."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from mirjax.frontend.pooling import MODE_NAMES, ChatFormat, Pooling
from mirjax.frontend.sentence_layers import Dense, Layer, LayerNorm, Normalize
from mirjax.models import Settings
from mirjax.types.errors import CheckpointError
from mirjax.types.values import is_integer

# Older folders have a flag for each mode. The vectors of several modes are joined in this order.
MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# The keys of each module's config that are read here, and those that cannot change what `encode` gives.
READ_KEYS = {
    "Transformer": {
        *("transformer_task", "modality_config", "module_output_name", "processing_kwargs"),
        *("max_seq_length", "do_lower_case", "tokenizer_name_or_path"),
        *("model_args", "model_kwargs", "tokenizer_args", "processor_kwargs", "config_args", "config_kwargs"),
    },
    "Pooling": {"pooling_mode", "include_prompt", *MODE_FLAGS},
    "Dense": {
        *("in_features", "out_features", "bias", "activation_function", "use_residual"),
        *("module_input_name", "module_output_name"),
    },
    "LayerNorm": {"dimension"},
    "Normalize": {"module_input_name", "module_output_name"},
    "Dropout": set[str](),
}
HARMLESS_KEYS = {
    "Transformer": {"unpad_inputs", "backend", "cache_dir", "query_length", "document_length", "query_expansion"},
    "Pooling": {"embedding_dimension", "word_embedding_dimension"},
    "Dropout": {"dropout"},
}
# The same for config_sentence_transformers.json. The library ignores any other key there.
READ_MODEL_KEYS = {"model_type", "prompts", "default_prompt_name", "truncate_dim"}
HARMLESS_MODEL_KEYS = {"__version__", "similarity_fn_name", "requirements"}

_TRANSFORMER_CONFIGS = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# Arguments of `from_pretrained` that say where files are, and how to compute the same function.
_LOADING = {
    *("trust_remote_code", "token", "cache_dir", "revision", "local_files_only", "subfolder", "use_safetensors"),
    *("dtype", "torch_dtype", "attn_implementation", "device_map", "low_cpu_mem_usage", "add_pooling_layer"),
    *("use_cache", "use_fast", "padding_side"),
}
# Arguments of a tokenizer's call. Padding is masked, so it changes no vector.
_PADDING = {"padding", "padding_side", "pad_to_multiple_of", "return_tensors"}
_LENGTH = {"truncation", "max_length"}
_READS_PARTS = re.compile(r"""content\[0\]|message\.content\[|\.type|'type'|"type\"""")


class Files(Protocol):
    """A checkpoint's files, as `Source` gives them."""

    @property
    def name(self) -> str: ...

    def fetch(self, name: str) -> Path | None: ...

    def read_json(self, name: str, *, required: bool = False, kind: type = dict) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Module:
    kind: str
    folder: PurePosixPath


def read_pooling(files: Files, *, causal: bool) -> Pooling:
    """How the checkpoint's own files say to embed a text.

    Without such files, an encoder uses mean pooling. A decoder uses its last token, the only one to see the whole text.
    """
    pooling = Pooling(modes=("last",) if causal else ("mean",))
    listed = files.read_json("modules.json", kind=list)
    if not listed:
        return pooling
    found = _read_model_config(files)
    modules = list(map(_module, listed))
    found |= _read_transformer(files)

    layers: list[Layer] = []
    for index, module in enumerate(modules):
        _require_in_place(module, modules[:index])
        if module.kind == "Pooling":
            found |= _read_modes(_module_config(files, module))
        elif module.kind in ("Dense", "LayerNorm", "Normalize"):
            layers.append(_read_layer(files, module))
    return dataclasses.replace(pooling, layers=tuple(layers), **found)


def _module(listed: object) -> _Module:
    entry = listed if isinstance(listed, Mapping) else {}
    package, _, kind = str(entry.get("type")).rpartition(".")
    if package.partition(".")[0] != "sentence_transformers" or kind not in READ_KEYS:
        raise CheckpointError(
            f"modules.json has the module {entry.get('type', listed)!r:.120}, but mirjax runs only "
            f"sentence-transformers' {', '.join(READ_KEYS)}; use a model with no other"
        )
    folder = PurePosixPath(str(entry.get("path") or ""))
    if folder.is_absolute() or ".." in folder.parts:
        raise CheckpointError(f"modules.json names {str(folder)!r:.80}, outside the checkpoint; repair it")
    return _Module(kind, folder)


def _require_in_place(module: _Module, earlier: list[_Module]) -> None:
    if module.kind == "Transformer" and module.folder.parts:
        raise CheckpointError(
            f"modules.json has its Transformer in {module.folder}, but mirjax reads the one beside modules.json; "
            "load the model with sentence-transformers, and save it to a new folder"
        )
    may_follow = {"Transformer": (), "Pooling": ("Transformer",)}.get(module.kind, READ_KEYS)
    for other in earlier:
        if other.kind not in may_follow:
            raise CheckpointError(
                f"modules.json has {module.kind} after {other.kind}, but mirjax runs one Transformer, one Pooling and "
                "then the rest; use a model with that order"
            )


def _read_model_config(files: Files) -> dict[str, Any]:
    settings = Settings(files.read_json(file := "config_sentence_transformers.json"), file=file)
    settings.choice("model_type", "SentenceTransformer")
    found: dict[str, Any] = {}
    if settings.get("truncate_dim") is not None:
        found["truncate_dim"] = settings.integer("truncate_dim")
    if (name := settings.get("default_prompt_name")) is not None:
        # The library gives every model these two prompts.
        prompts = settings.section("prompts").with_defaults({"query": "", "document": ""})
        settings.require("default_prompt_name", isinstance(name, str) and name in prompts.values, "one of the prompts")
        prompts.require(name, isinstance(prompts.get(name, ""), str), "a string")
        found["prefix"] = prompts.get(name, "")
    return found


def _read_transformer(files: Files) -> dict[str, Any]:
    """Reads the Transformer module's tokenization settings."""
    configs = (f"sentence_{name}_config.json" for name in _TRANSFORMER_CONFIGS)
    settings = next(
        (Settings(values, file=file) for file in configs if (values := files.read_json(file))), Settings({})
    )
    _refuse_others(settings, READ_KEYS["Transformer"] | HARMLESS_KEYS["Transformer"])
    settings.choice("transformer_task", "feature-extraction")
    settings.require("tokenizer_name_or_path", settings.get("tokenizer_name_or_path") is None, "null")
    for name in ("model_args", "model_kwargs", "config_args", "config_kwargs"):
        _refuse_others(settings.section(name), _LOADING)
    loading = settings.section("tokenizer_args" if "tokenizer_args" in settings.values else "processor_kwargs")
    _refuse_others(loading, {"model_max_length", "truncation_side", *_LOADING})

    processing = settings.section("processing_kwargs")
    common, text, template = map(processing.section, ("common", "text", "chat_template"))
    for section in (common, text):
        _refuse_others(section, {"add_special_tokens", *_LENGTH, *_PADDING})
    chat = _read_chat_format(files, settings, template)
    # The first section that has an argument decides it.
    calls = [common, text] if chat is None else [template, text, common]

    def deciding(name: str) -> Settings:
        return next((section for section in calls if section.get(name) is not None), text)

    truncation = deciding("truncation").get("truncation", True)
    cuts = truncation in (True, "longest_first", "only_first")
    deciding("truncation").require("truncation", cuts or truncation in (False, "do_not_truncate"), "true or false")
    limits = [(deciding("max_length"), "max_length"), (loading, "model_max_length"), (settings, "max_seq_length")]
    stated = (section.integer(name) for section, name in limits if section.get(name) is not None)
    return {
        "chat": chat,
        "truncate": cuts,
        "max_tokens": next(stated, None) or _tokenizer_limit(files),
        "truncation_side": loading.get("truncation_side") and loading.choice("truncation_side", "right", "left"),
        "add_special_tokens": deciding("add_special_tokens").flag("add_special_tokens", _adds_by_default(files, chat)),
        "lower_case": settings.flag("do_lower_case"),
        "image_options": tuple(processing.section("image").values),
    }


def _read_chat_format(files: Files, settings: Settings, template: Settings) -> ChatFormat | None:
    """Checks that the module gives its last hidden states. A `message` modality sends texts through the template."""
    if settings.get("modality_config") is None:
        return None
    settings.choice("module_output_name", "token_embeddings")
    modalities = settings.section("modality_config")
    name = "message" if "message" in modalities.values else "text"
    modalities.require(name, name in modalities.values, "an object")
    modality = modalities.section(name)
    modality.choice("method", "forward")
    output = modality.get("method_output_name")
    modality.require("method_output_name", output in ("last_hidden_state", ["last_hidden_state"]), "last_hidden_state")
    if name == "text":
        return None

    form = modality.choice("format", "auto", "flat", "structured")
    if form == "auto":
        form = _format_of_template(files)
    others = template.values.keys() - {"restore_suffix", *_LENGTH, *_PADDING}
    options = {key: template.values[key] for key in others}
    return ChatFormat(form == "structured", options, template.flag("restore_suffix", True))


def _format_of_template(files: Files) -> str:
    """Guesses, as the library does, whether the chat template takes content as a string or as a list of parts."""
    if files.read_json("config.json").get("model_type") == "gpt_oss":
        return "flat"
    if file := files.fetch("chat_template.jinja"):
        template = file.read_text("utf-8")
    else:
        template = files.read_json("tokenizer_config.json").get("chat_template")
    return "flat" if isinstance(template, str) and not _READS_PARTS.search(template) else "structured"


def _adds_by_default(files: Files, chat: ChatFormat | None) -> bool:
    """The default of `add_special_tokens`.

    A tokenizer adds none to a rendered chat, but a multimodal processor does.
    """
    return chat is None or any(map(files.fetch, ("processor_config.json", "preprocessor_config.json")))


def _tokenizer_limit(files: Files) -> int | None:
    config = files.read_json("tokenizer_config.json")
    limit = config.get("model_max_length", config.get("max_len"))
    return limit if is_integer(limit) and limit > 0 else None


def _read_modes(settings: Settings) -> dict[str, Any]:
    _refuse_others(settings, READ_KEYS["Pooling"] | HARMLESS_KEYS["Pooling"])
    flagged = [mode for flag, mode in MODE_FLAGS.items() if settings.get(flag)]
    named = settings.get("pooling_mode", flagged or "mean")
    modes = named if isinstance(named, list) else [named]
    known = bool(modes) and all(isinstance(mode, str) and mode in MODE_NAMES for mode in modes)
    settings.require("pooling_mode", known, f"one or more of {', '.join(MODE_NAMES)}")
    return {"modes": tuple(MODE_NAMES[mode] for mode in modes), "pools_prefix": settings.flag("include_prompt", True)}


def _read_layer(files: Files, module: _Module) -> Layer:
    settings = _module_config(files, module)
    for name in ("module_input_name", "module_output_name"):
        settings.choice(name, "sentence_embedding")
    if module.kind == "Normalize":
        return Normalize()
    if (weights := files.fetch(str(module.folder / "model.safetensors"))) is None:
        raise CheckpointError(
            f"{files.name} has no {module.folder}/model.safetensors, and mirjax reads no pytorch_model.bin; "
            f"write one with sentence_transformers.SentenceTransformer({files.name!r}).save(NEW_FOLDER)"
        )
    return Dense.read(settings, weights) if module.kind == "Dense" else LayerNorm.read(settings, weights)


def _module_config(files: Files, module: _Module) -> Settings:
    file = str(module.folder / "config.json")
    return Settings(files.read_json(file, required=module.kind != "Normalize"), file=file)


def _refuse_others(settings: Settings, known: Collection[str]) -> None:
    for name, value in settings.values.items():
        if name not in known and value is not None:
            raise CheckpointError(
                f"in {settings.file}, {settings.path}{name} is {value!r:.80}, which mirjax cannot honour; "
                "remove it if the model works without it, or embed with sentence-transformers"
            )
