"""Where a checkpoint's files are: a folder, or one commit on the Hugging Face hub."""

import dataclasses
import json
import logging
import os
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors

from mirjax.errors import CheckpointError, InvalidArgumentError

logger = logging.getLogger("mirjax")
_TOKENIZER_EXTRAS = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json", "vocab.txt", "spiece.model")
_PROCESSOR = ("processor_config.json", "preprocessor_config.json", "chat_template.json")
_SENTENCES = ("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json")


@dataclasses.dataclass(frozen=True)
class Source:
    """Hub files are fetched as they are asked for, all at the commit that `config.json` came from."""

    name: str
    folder: Path
    commit: str | None = None

    @staticmethod
    def find(model: str | os.PathLike[str], revision: str | None = None) -> "Source":
        if not isinstance(model, str | os.PathLike) or not str(model):
            raise InvalidArgumentError(f"model must be a hub id or a folder, but is {model!r:.80}")
        name, path = str(model), Path(model).expanduser()
        if os.path.isdir(path):
            return Source(name, path)
        if os.path.exists(path):
            raise CheckpointError(f"{name} is a file; give the folder that holds config.json and the safetensors")
        if not isinstance(model, str) or name.startswith(("/", ".", "~")) or name.count("/") > 1:
            raise CheckpointError(f"there is no folder {name}; give a checkpoint's folder, or a hub id as owner/name")
        try:
            folder = Path(huggingface_hub.hf_hub_download(name, "config.json", revision=revision)).parent
        except hub_errors.GatedRepoError as error:
            raise CheckpointError(f"{name} is gated; accept its terms on the hub, and run `hf auth login`") from error
        except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
            at = f" at revision {revision}" if revision else ""
            raise CheckpointError(
                f"{name} is not a folder, and the hub gave no model of that name{at} ({type(error).__name__}); "
                "check the spelling and the connection, and log in if it is private"
            ) from error
        return Source(name, folder, folder.name)

    def fetch(self, name: str) -> Path | None:
        """The file's local path, or None if the checkpoint has no such file."""
        if self.commit is not None:
            try:
                huggingface_hub.hf_hub_download(self.name, name, revision=self.commit)
            except hub_errors.EntryNotFoundError as error:
                # An offline cache may well be whole, so this is no error. But the file might change the answers.
                if isinstance(error, hub_errors.LocalEntryNotFoundError) and not self._known_absent(name, error):
                    logger.warning("the hub cannot be reached and %s is not cached, so it counts as absent", name)
                return None
            except Exception as error:
                raise CheckpointError(f"downloading {name} of {self.name} failed: {error}; try again") from error
        return self.folder / name if (self.folder / name).is_file() else None

    def read_json(self, name: str, *, required: bool = False, kind: type = dict) -> Any:
        """A file's object, or list. An absent file that is not required gives an empty one."""
        if (path := self.fetch(name)) is None:
            if required:
                raise CheckpointError(f"{self.name} has no {name}; give the folder of a Hugging Face checkpoint")
            return kind()
        try:
            values = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{path} cannot be read as JSON ({error}); repair it or download it again") from error
        if not isinstance(values, kind):
            wanted = "object" if kind is dict else "list"
            raise CheckpointError(f"{path} holds no JSON {wanted}; repair it or download it again")
        return values

    def fetch_tokenizer(self) -> Path | None:
        """The folder with the tokenizer's files, or None if the checkpoint has no tokenizer."""
        if not self.fetch("tokenizer.json") and not any([self.fetch(name) for name in _OLDER_VOCABULARIES]):  # noqa: C419
            return None
        for name in _TOKENIZER_EXTRAS:
            self.fetch(name)
        return self.folder

    def fetch_settings(self) -> dict[str, Path]:
        """Every file that mirjax may read, but for the weights."""
        names = ["config.json", "generation_config.json", "tokenizer.json", *_TOKENIZER_EXTRAS, *_OLDER_VOCABULARIES]
        for module in self.read_json("modules.json", kind=list):
            path = PurePosixPath(str(module.get("path") or "") if isinstance(module, dict) else "", "config.json")
            if path.is_absolute() or ".." in path.parts:
                raise CheckpointError(f"modules.json names {path.parent}, outside the checkpoint; repair it")
            names.append(str(path))
        return {name: found for name in (*names, *_PROCESSOR, *_SENTENCES) if (found := self.fetch(name))}

    def read_processor(self) -> dict[str, Any]:
        """A vision model's `image_processor` settings, and its `chat_template` if the tokenizer would miss that."""
        nested = self.read_json("processor_config.json").get("image_processor")
        settings = nested if isinstance(nested, dict) else self.read_json("preprocessor_config.json")
        older = {} if self.fetch("chat_template.jinja") else self.read_json("chat_template.json")
        return {"image_processor": settings, "chat_template": older.get("chat_template")}

    def _known_absent(self, name: str, error: Exception) -> bool:
        """A mirror of the hub may answer with a bare 404, and the cache remembers what the hub itself lacked."""
        status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        return (
            status == 404 or huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.commit) is not None
        )
