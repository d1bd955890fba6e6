"""Loads a checkpoint's tokenizer, and caches it on disk, because transformers takes seconds to import."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import threading
from pathlib import Path
from typing import Any

import tokenizers

from mirjax.types.errors import CheckpointError
from mirjax_kernels.files import write_whole

_VERSION = 2
# A class that overrides one of these does more to a text than its backend does, so it cannot be cached.
_THROUGH_BACKEND = "encode", "_encode_plus", "_convert_encoding", "decode", "_decode"


@dataclasses.dataclass(frozen=True)
class Saved:
    """A cached `tokenizers` backend, with the part of transformers' interface that plain text needs."""

    backend: tokenizers.Tokenizer
    bos_token_id: int | None
    eos_token_id: int | None

    def encode(self, text: str, *, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        # `encode_batch` releases the GIL, unlike `encode`.
        return self.backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, tokens: list[int], *, skip_special_tokens: bool, clean_up_tokenization_spaces: bool) -> str:
        assert not clean_up_tokenization_spaces
        return self.backend.decode(tokens, skip_special_tokens=skip_special_tokens)


class Tokenizer:
    """A lazily loaded tokenizer. Without a `folder` there is none, and without a `cache` nothing is saved."""

    def __init__(self, folder: Path | None, template: str | None, cache: Path | None) -> None:
        self._folder, self._template, self._cache = folder, template, cache
        self._whole: Any = None
        self._saved: Saved | None = None
        self._loading = threading.RLock()

    @property
    def whole(self) -> Any:
        """The transformers tokenizer."""
        with self._loading:
            if self._whole is None and self._folder is not None:
                self._whole = _load(self._folder, self._template)
            return self._whole

    @property
    def plain(self) -> Any:
        """The tokenizer for plain text: any `Saved` one until `whole` is loaded, since a user may modify that."""
        with self._loading:
            if self._whole is None and self._saved is None and (entry := self._entry()) is not None:
                self._saved = entry.read()
                if self._saved is None:
                    entry.write(self.whole)
            return self._saved if self._whole is None and self._saved is not None else self.whole

    def _entry(self) -> "_Entry | None":
        if self._folder is None or self._cache is None:
            return None
        try:
            return _Entry(self._cache / f"{_digest(os.fsencode(self._folder))}.json", _origin(self._folder))
        except (OSError, importlib.metadata.PackageNotFoundError):
            return None


@dataclasses.dataclass(frozen=True)
class _Entry:
    """A cache file, valid only if it was made from this `origin`. A damaged file is a miss."""

    path: Path
    origin: str

    def read(self) -> Saved | None:
        try:
            head, _, body = self.path.read_bytes().partition(b"\n")
            metadata = json.loads(head)
            if (metadata["origin"], metadata["digest"]) != (self.origin, _digest(body)):
                return None
            backend = tokenizers.Tokenizer.from_buffer(body)
            backend.encode_special_tokens = metadata["split_special_tokens"]
            return Saved(backend, metadata["bos_token_id"], metadata["eos_token_id"])
        except Exception:  # The tokenizers library raises plain `Exception`.
            return None

    def write(self, tokenizer: Any) -> None:
        from transformers import TokenizersBackend

        if cleans_up_spaces(tokenizer) or any(
            getattr(type(tokenizer), name, None) is not getattr(TokenizersBackend, name) for name in _THROUGH_BACKEND
        ):
            return
        with contextlib.suppress(Exception):  # A backend with parts in Python cannot be saved, nor any on a full disk.
            body = tokenizer.backend_tokenizer.to_str().encode()
            metadata = {
                name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "split_special_tokens")
            }
            head = json.dumps({"version": _VERSION, "origin": self.origin, "digest": _digest(body), **metadata})
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, head.encode() + b"\n" + body)


def cleans_up_spaces(tokenizer: Any) -> bool:
    """Whether `decode` removes spaces before punctuation. transformers skips that for BPE, unless it is forced."""
    if not getattr(tokenizer, "clean_up_tokenization_spaces", False):
        return False
    backend = getattr(tokenizer, "backend_tokenizer", None)
    is_bpe = backend is not None and isinstance(backend.model, tokenizers.models.BPE)
    return not is_bpe or tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output


def _origin(folder: Path) -> str:
    """A hash of everything that decides what transformers builds: library versions and file metadata."""
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    found = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.suffix in (".json", ".txt", ".model")}
    files = {name: (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in found.items()}
    return _digest(repr((_VERSION, versions, files)).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _load(folder: Path, template: str | None) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # The first call clears any stored truncation, which is not safe while another thread uses the tokenizer.
        tokenizer.encode("")
    except Exception as error:  # The tokenizers library raises plain `Exception`.
        fix = "repair its files, or save the model's tokenizer there again with save_pretrained"
        raise CheckpointError(f"the tokenizer in {folder} cannot be loaded ({error}); {fix}") from error
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer
