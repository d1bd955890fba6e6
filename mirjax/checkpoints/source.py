"""Where a checkpoint's files are: a folder, or one commit on the Hugging Face hub."""

import contextlib
import dataclasses
import json
import os
import shlex
from pathlib import Path, PurePosixPath
from typing import Any

from mirjax.checkpoints.adapter_config import ADAPTER_CONFIG, require_lora
from mirjax.checkpoints.hub import Repository
from mirjax.models import Settings
from mirjax.types.errors import CheckpointError, InvalidArgumentError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLE, PICKLE_INDEX = "pytorch_model.bin", "pytorch_model.bin.index.json"
MANIFEST = "mirjax_weights.json"
# The first of these that a checkpoint has gives its weights. transformers tries its own four in this order.
WEIGHT_FILES = (SINGLE, INDEX, PICKLE, PICKLE_INDEX, MANIFEST)

_MODEL_SETTINGS = ("config.json", "generation_config.json")
_OLDER_VOCABULARIES = (
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("tekken.json", "tiktoken.model", "vocab.json", "merges.txt", "vocab.txt"),
)
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_TEMPLATES = "additional_chat_templates"
_PROCESSOR = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_SENTENCES = (
    "modules.json",
    "config_sentence_transformers.json",
    *(f"sentence_{model}_config.json" for model in ("bert", "roberta", "distilbert", "camembert", "albert")),
    *(f"sentence_{model}_config.json" for model in ("xlm-roberta", "xlnet")),
)


@dataclasses.dataclass(frozen=True)
class Source:
    """A checkpoint's files. Those on the hub are fetched as they are asked for, all at one commit.

    An adapter with no model beside it has a `base`. The base gives the config, the generation config and the weights,
    and also the tokenizer and any other file that the adapter lacks.
    """

    name: str
    folder: Path
    hub: Repository | None = dataclasses.field(default=None, compare=False, repr=False)
    base: "Source | None" = None

    @staticmethod
    def find(model: str | os.PathLike[str], revision: str | None = None) -> "Source":
        source = _locate(model, revision)
        if not source.has(ADAPTER_CONFIG):
            return source
        return dataclasses.replace(source, base=_find_base(source))

    @staticmethod
    def locate(adapter: str | os.PathLike[str]) -> "Source":
        """Finds an adapter's own files, and not the base model that it names."""
        return _locate(adapter, None)

    def find_replacement(self, weights: str | os.PathLike[str]) -> "Source":
        """Finds the checkpoint that replaces this one's weights.

        A lone adapter gets this one as its base, whatever it names.
        """
        source = _locate(weights, None)
        if not source.has(ADAPTER_CONFIG):
            return source
        if _has_model(source):
            return dataclasses.replace(source, base=_find_base(source))
        settings = Settings(source.read_json(ADAPTER_CONFIG), file=ADAPTER_CONFIG)
        require_lora(settings)
        if self.has(ADAPTER_CONFIG) and self.is_called(settings.get("base_model_name_or_path")):
            raise CheckpointError(
                f"the adapter {source.name} names {self.name} as its base, which has an adapter too, so it is unclear "
                "which weights were trained on; give a model with none, such as one that `mirjax convert` has merged"
            )
        return dataclasses.replace(source, base=self)

    @property
    def root(self) -> "Source":
        """The checkpoint that has the model's own weights: this one, or the last of its bases."""
        return self if self.base is None else self.base.root

    def is_called(self, name: object) -> bool:
        """Whether a hub id or a path stands for this checkpoint."""
        if self.hub or not isinstance(name, str) or not name:
            return name == self.name
        return os.path.realpath(os.path.expanduser(name)) == os.path.realpath(self.folder)

    @property
    def commit(self) -> str | None:
        return self.hub.commit if self.hub else None

    def has(self, name: str, *, optional: bool = False) -> bool:
        """Whether this checkpoint itself, and not its base, has the file. Nothing is downloaded."""
        return self.hub.has(name, optional=optional) if self.hub else (self.folder / name).is_file()

    def fetch(self, name: str, *, optional: bool = False) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file.

        An `optional` file cannot change the model's output, and is silently skipped while the hub is down.
        """
        holder = self.holder_of(name)
        if not holder.has(name, optional=optional):
            return None
        return holder.hub.download(name) if holder.hub else holder.folder / name

    def read_json(self, name: str, *, required: bool = False, kind: type = dict) -> Any:
        """A file's object, or list. An absent file that is not required gives an empty one."""
        if (path := self.fetch(name)) is None:
            if required:
                holder = self.holder_of(name).name
                raise CheckpointError(f"{holder} has no {name}; give the folder of a Hugging Face checkpoint")
            return kind()
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON ({error}); {self.repair_advice(name)}") from error
        if not isinstance(values, kind):
            wanted = "object" if kind is dict else "list"
            raise CheckpointError(f"{path} holds no JSON {wanted}; {self.repair_advice(name)}")
        return values

    def repair_advice(self, name: str) -> str:
        """How to repair a missing or damaged file.

        A local folder may be the only copy, so no download may replace it.
        """
        holder = self.holder_of(name)
        if holder.hub is None:
            return "repair the file, or restore it from where the checkpoint was saved"
        command = ["hf", "download", holder.name, name, "--revision", holder.hub.commit, "--force-download"]
        return f"replace the cached copy with `{shlex.join(command)}`"

    def fetch_tokenizer(self) -> Path | None:
        """The folder with the tokenizer's files, or None if the checkpoint has no tokenizer."""
        holder = self._tokenizer_holder()
        if not holder._has_vocabulary():
            return None
        holder._fetch_tokenizer_files()
        return holder.folder

    def fetch_settings(self) -> dict[str, Path]:
        """Fetches every file that mirjax or the model's libraries may read, except the weights and any adapter."""
        names = [*_MODEL_SETTINGS, *_PROCESSOR, *_SENTENCES]
        for folder in self.module_folders():
            weights = SINGLE if self.fetch(str(folder / SINGLE)) else PICKLE
            names += [str(folder / "config.json"), str(folder / weights)]
        found = {name: path for name in names if (path := self.fetch(name))}
        return found | self._tokenizer_holder()._fetch_tokenizer_files()

    def module_folders(self) -> list[PurePosixPath]:
        """The folders of the sentence-transformers modules that have one."""
        folders = []
        for module in self.read_json("modules.json", kind=list):
            folder = PurePosixPath(str(module.get("path") or "") if isinstance(module, dict) else "")
            if not is_inside(folder):
                raise CheckpointError(f"modules.json names {folder}, outside the checkpoint; repair it")
            if folder.parts:
                folders.append(folder)
        return folders

    def cache_settings(self) -> None:
        """Downloads the files that only a later call may read, such as `embed`'s, in case the hub is down by then."""
        hubs = [source.hub for source in (self, self.base) if source and source.hub]
        if hubs and all(hub.reachable and hub.files is not None for hub in hubs):
            with contextlib.suppress(CheckpointError):  # The call that needs the file reports it.
                self.fetch_settings()

    def advance_ref(self) -> None:
        """Makes this commit the one that the cache serves while the hub is down. Its weights must be downloaded."""
        if self.hub and self.hub.stale_ref:
            with contextlib.suppress(CheckpointError):  # The earlier commit then goes on serving.
                self.fetch_settings()
                self.hub.advance_ref()

    def files_under(self, folder: str) -> list[str]:
        """The files in one of its folders, at any depth. The base's are not included."""
        if self.hub:
            return self.hub.files_under(folder)
        paths = filter(Path.is_file, (self.folder / folder).rglob("*"))
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def files_in(self, folder: str) -> list[str]:
        """The files directly in one of its folders, or with "" at its root. The base's are not included."""
        if self.hub:
            return self.hub.files_in(folder)
        return sorted(str(PurePosixPath(folder, path.name)) for path in (self.folder / folder).glob("*"))

    def read_processor(self) -> dict[str, Any]:
        """A vision model's `image_processor` settings, and its `chat_template` if the tokenizer would miss that."""
        nested = self.read_json("processor_config.json").get("image_processor")
        settings = nested if isinstance(nested, dict) else self.read_json("preprocessor_config.json")
        older = {} if self.fetch("chat_template.jinja") else self.read_json("chat_template.json")
        return {"image_processor": settings, "chat_template": older.get("chat_template")}

    def holder_of(self, name: str) -> "Source":
        """The source that supplies a file: this one or a base. Files that belong together come from the same one."""
        if self.base is None:
            return self
        if name in _MODEL_SETTINGS:
            return self.root
        if name in ("tokenizer.json", *_OLDER_VOCABULARIES, *_TOKENIZER_EXTRAS) or name.startswith(f"{_TEMPLATES}/"):
            return self._tokenizer_holder()
        if name in _SENTENCES or "/" in name:
            return self if self.has("modules.json") else self.base.holder_of(name)
        return self if self.has(name) else self.base.holder_of(name)

    def _tokenizer_holder(self) -> "Source":
        if self.base is None or self._has_vocabulary():
            return self
        if name := next((name for name in _TOKENIZER_EXTRAS if self.has(name)), None):
            raise CheckpointError(
                f"the adapter {self.name} has {name}, but no vocabulary for it; "
                "put the rest of the tokenizer that it was trained with beside it, such as tokenizer.json"
            )
        return self.base._tokenizer_holder()

    def _has_vocabulary(self) -> bool:
        names = ("tokenizer.json", *_OLDER_VOCABULARIES)
        return any((self.folder / name).is_file() for name in names) or any(map(self.has, names))

    def _fetch_tokenizer_files(self) -> dict[str, Path]:
        found = {name: self.fetch(name) for name in ("tokenizer.json", *_TOKENIZER_EXTRAS)}
        found |= {name: self.fetch(name, optional=found["tokenizer.json"] is not None) for name in _OLDER_VOCABULARIES}
        names = [name for name in self.files_in(_TEMPLATES) if name.endswith(".jinja")]
        # A tokenizer may have a file for each release of transformers.
        if isinstance(versions := self.read_json("tokenizer_config.json").get("fast_tokenizer_files"), list):
            names += [name for name in versions if isinstance(name, str) and is_inside(name)]
        found |= {name: self.fetch(name) for name in names}
        return {name: path for name, path in found.items() if path is not None}


def is_inside(file: str | PurePosixPath) -> bool:
    """Whether a relative path from one of a checkpoint's files stays inside the checkpoint's folder."""
    path = PurePosixPath(file)
    return not path.is_absolute() and ".." not in path.parts


def _locate(model: str | os.PathLike[str], revision: str | None) -> Source:
    if not isinstance(model, str | os.PathLike) or not str(model):
        raise InvalidArgumentError(f"model must be a hub id or a folder, but is {model!r:.80}")
    name, path = str(model), Path(model).expanduser()
    if os.path.isdir(path):
        return Source(name, path.absolute())  # Its files may be read after the working directory has changed.
    if os.path.exists(path):
        raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the safetensors")
    if not isinstance(model, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise CheckpointError(f"there is no folder {name}; give a checkpoint's folder, or a hub id as owner/name")
    hub = Repository.find(name, revision)
    return Source(name, hub.folder, hub)


def _has_model(source: Source) -> bool:
    config = source.read_json("config.json")
    return bool(config and (config.get("transformers_weights") or any(map(source.has, WEIGHT_FILES))))


def _find_base(adapter: Source) -> Source | None:
    """The model that an adapter names, or None if it is for the model beside it.

    As in transformers, a model beside it counts in a folder. On the hub, that is often a copy with the adapter merged.
    """
    settings = Settings(adapter.read_json(ADAPTER_CONFIG), file=ADAPTER_CONFIG)
    require_lora(settings)
    name, revision = settings.get("base_model_name_or_path", ""), settings.get("revision")
    if (adapter.hub is None or name in ("", adapter.name)) and _has_model(adapter):
        return None
    settings.require("base_model_name_or_path", isinstance(name, str) and name != "", "a hub id or a folder")
    settings.require("revision", revision is None or isinstance(revision, str), "a branch, a tag or a commit")
    fix = f"set base_model_name_or_path in the {ADAPTER_CONFIG} of {adapter.name}"
    try:
        base = _locate(name, revision)
    except CheckpointError as error:
        raise CheckpointError(f"the adapter's base model is missing: {error}. If it has moved, {fix}") from error
    if base.has(ADAPTER_CONFIG):
        raise CheckpointError(
            f"the base model {name} has an adapter too, so it is unclear which weights were trained on; "
            f"{fix} to a model with none, such as one that `mirjax convert` has merged"
        )
    return base
