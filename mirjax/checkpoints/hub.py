"""One commit of a model on the Hugging Face hub, served from the cache when the hub is down."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors as hub_errors

from mirjax.types.errors import CheckpointError
from mirjax_kernels.files import write_whole

logger = logging.getLogger("mirjax")
Header = dict[str, tuple[tuple[int, ...], str]]

# Every model has one of these.
_CONFIGS = ("config.json", "adapter_config.json")
_TIMEOUT_S, _TIMEOUT_IF_CACHED_S = 10, 3
_LISTING_VERSION = 1


class HubUnreachableError(CheckpointError):
    """A file is not cached, and the hub does not answer."""


@dataclasses.dataclass
class Repository:
    """One commit of a hub repository, whose files are downloaded on demand.

    Attributes:
        folder: The commit's snapshot in the cache, which has the commit's name.
        files: All of the commit's files, or None if the hub has never listed them.
        reachable: Whether the hub answered at the start.
        stale_ref: The cache's record of the revision, while that still names an earlier commit.
    """

    name: str
    folder: Path
    files: frozenset[str] | None
    reachable: bool
    stale_ref: Path | None = None
    _reported: set[str] = dataclasses.field(default_factory=set)

    @staticmethod
    def find(name: str, revision: str | None) -> "Repository":
        """Resolves a revision.

        One short request tests whether the hub is up, since its client retries each file for long.
        """
        cached, info = _cached_folder(name, revision), None
        try:
            timeout = _TIMEOUT_IF_CACHED_S if cached else _TIMEOUT_S
            info = huggingface_hub.model_info(name, revision=revision, timeout=timeout)
        except Exception as error:  # The hub's client raises its HTTP library's errors as well as its own.
            if cached and _status(error) != 404:
                return Repository(name, cached, _cached_listing(name, cached), reachable=False)
        # A download by revision would point the cache at a commit that has no weights yet, and away from one that has.
        commit = _current_commit(name, revision, info) if cached else None
        folder = _download_config(name, commit or revision, _listed(info))
        if info is None or info.sha != folder.name:
            info = None
            with contextlib.suppress(Exception):  # A mirror may serve files, and no lists of them.
                info = huggingface_hub.model_info(name, revision=folder.name, timeout=_TIMEOUT_S)
        files, known = _listed(info), _cached_listing(name, folder)
        if files is not None and files != known:
            _save_listing(folder, files)
        repository = Repository(name, folder, files or known, reachable=True)
        if cached and cached.name != folder.name:
            repository.stale_ref = folder.parent.parent / "refs" / (revision or "main")
        return repository

    @property
    def commit(self) -> str:
        return self.folder.name

    def has(self, file: str, *, optional: bool = False) -> bool:
        """Whether the commit has the file. If that cannot be known it counts as absent, with a warning.

        An `optional` file cannot change the model's output, so it counts as absent without a warning.
        """
        if (self.folder / file).is_file():
            return True
        if optional and not self.reachable:
            return False
        if self.files is not None:
            return file in self.files
        if huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit) is not None:
            return False  # The cache remembers that the hub lacked it.
        if self.reachable:
            return self._exists(file)
        self._report(file, f"the hub cannot be reached and {file} is not cached, so it counts as absent")
        return False

    def files_in(self, folder: str) -> list[str]:
        """The files directly in a folder of the commit."""
        if self.files is not None:
            return sorted(file for file in self.files if file.rpartition("/")[0] == folder)
        self._report(folder, f"the hub gave no list of files, so only those that are cached count in {folder}/")
        return sorted(str(PurePosixPath(folder, path.name)) for path in (self.folder / folder).glob("*"))

    def files_under(self, folder: str) -> list[str]:
        """The files in a folder of the commit, at any depth."""
        if self.files is not None:
            return sorted(file for file in self.files if file.startswith(f"{folder}/"))
        self._report(folder, f"the hub gave no list of files, so only those that are cached count in {folder}/")
        paths = filter(Path.is_file, (self.folder / folder).rglob("*"))
        return sorted(path.relative_to(self.folder).as_posix() for path in paths)

    def advance_ref(self) -> None:
        """Records in the cache that the revision names this commit."""
        if self.stale_ref is not None:
            with contextlib.suppress(OSError):  # A shared cache may be read-only.
                write_whole(self.stale_ref, self.commit.encode())
            self.stale_ref = None

    def download(self, file: str) -> Path:
        """Downloads a file that the commit has, unless it is cached, and returns its path."""
        if not (self.folder / file).is_file():
            with self._requesting(file):
                huggingface_hub.hf_hub_download(self.name, file, revision=self.commit)
        return self.folder / file

    def read_header(self, file: str) -> Header:
        """The shape and dtype of each tensor in a safetensors file. Only the start of the file is transferred."""
        with self._requesting(file):
            header = huggingface_hub.parse_safetensors_file_metadata(self.name, file, revision=self.commit)
        return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in header.tensors.items()}

    @contextlib.contextmanager
    def _requesting(self, file: str) -> Iterator[None]:
        try:
            if not self.reachable:
                # The hub may only have been slow. If it is still down, this fails with no retries.
                self._ask_about(file)
            yield
        except Exception as error:
            raise self._failure(file, error) from error

    def _exists(self, file: str) -> bool:
        """Asks the hub whether a file exists.

        A config file is downloaded, since the cache then remembers if it is absent.
        """
        try:
            if file.endswith((".safetensors", ".bin")):
                self._ask_about(file)
            else:
                huggingface_hub.hf_hub_download(self.name, file, revision=self.commit)
        except Exception as error:
            if _status(error) != 404:
                raise self._failure(file, error) from error
            return False
        return True

    def _ask_about(self, file: str) -> None:
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.commit)
        huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S)

    def _failure(self, file: str, error: Exception) -> CheckpointError:
        if isinstance(error, hub_errors.GatedRepoError):
            return _gated(self.name)
        if not self.reachable:
            return HubUnreachableError(
                f"{self.name} has {file}, but it is not cached and the hub cannot be reached "
                f"({type(error).__name__}); load the model once with a connection"
            )
        return CheckpointError(f"downloading {file} of {self.name} failed: {error}; try again")

    def _report(self, file: str, message: str) -> None:
        if file not in self._reported:
            self._reported.add(file)
            logger.warning("for %s, %s", self.name, message)


def _cached_folder(name: str, revision: str | None) -> Path | None:
    for file in _CONFIGS:
        with contextlib.suppress(ValueError):  # The name is no hub id, which the download will say.
            if isinstance(path := huggingface_hub.try_to_load_from_cache(name, file, revision=revision), str):
                return Path(path).parent
    return None


def _current_commit(name: str, revision: str | None, info: huggingface_hub.ModelInfo | None) -> str | None:
    if info is not None:
        return info.sha
    for file in _CONFIGS:
        with contextlib.suppress(Exception):  # The download will say what is wrong.
            url = huggingface_hub.hf_hub_url(name, file, revision=revision)
            return huggingface_hub.get_hf_file_metadata(url, timeout=_TIMEOUT_S).commit_hash
    return None


def _download_config(name: str, revision: str | None, files: frozenset[str] | None) -> Path:
    """Downloads the config, and returns the commit's folder. The cache also records a branch's or a tag's commit."""
    at = f" at revision {revision}" if revision else ""
    for file in _CONFIGS:
        if files is not None and file not in files:
            continue
        try:
            return Path(huggingface_hub.hf_hub_download(name, file, revision=revision)).parent
        except hub_errors.GatedRepoError as error:
            raise _gated(name) from error
        except Exception as error:
            if files is None and file != _CONFIGS[-1] and _status(error) == 404:
                continue
            raise CheckpointError(
                f"{name} is not a folder, and the hub gave no model of that name{at} ({type(error).__name__}); "
                "check the spelling and the connection, and log in if it is private"
            ) from error
    raise CheckpointError(f"{name} has no config.json{at}; give a checkpoint in transformers' format, or an adapter")


def _gated(name: str) -> CheckpointError:
    return CheckpointError(f"{name} is gated; accept its terms on the hub, and run `hf auth login`")


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error. The client wraps a mirror's bare 404 in another error."""
    for link in (error, error.__cause__):
        if (response := getattr(link, "response", None)) is not None:
            return response.status_code
    return None


def _listed(info: huggingface_hub.ModelInfo | None) -> frozenset[str] | None:
    if info is None or not info.siblings:
        return None
    return frozenset(sibling.rfilename for sibling in info.siblings)


def _listing_path(folder: Path) -> Path:
    """Where the list of files is cached: beside the model's snapshots, so that it is copied and deleted with them."""
    return folder.parent.parent / "mirjax_files" / f"{folder.name}.json"


def _save_listing(folder: Path, files: frozenset[str]) -> None:
    path = _listing_path(folder)
    with contextlib.suppress(OSError):  # A shared cache may be read-only.
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps({"version": _LISTING_VERSION, "files": sorted(files)}).encode())


def _cached_listing(name: str, folder: Path) -> frozenset[str] | None:
    """The list of files that an earlier run cached, or else the one from `hf download`."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads(_listing_path(folder).read_bytes())
        if saved["version"] == _LISTING_VERSION:
            return frozenset(saved["files"])
    try:
        return frozenset(file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=folder.name))
    except hub_errors.CachedRepoTreeNotFoundError:
        return None
