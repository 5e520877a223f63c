"""Fetching a checkpoint's files from the Hugging Face hub, where no failure counts as absence."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.source import Source

OFFLINE = "HF_HUB_OFFLINE or local_files_only"


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, so that all of its files belong together.

    Files are named from the source's subfolder on.
    """

    source: Source
    folder: Path  # in the hub's cache

    @classmethod
    def holding(cls, source: Source, file: str) -> "Snapshot":
        with hub_errors(f"{str(source)!r} is neither a folder nor a model that the hub gives"):
            return cls(source, _download(source, file, source.revision).parent)

    @property
    def commit(self) -> str:
        return self.folder.parts[-1 - len(PurePosixPath(self.source.subfolder).parts)]

    @property
    def is_offline(self) -> bool:
        from huggingface_hub import is_offline_mode

        return self.source.local_files_only or is_offline_mode()

    def fetch(self, file: str) -> None:
        with hub_errors(f"{file} of {self.source} cannot be fetched"):
            _download(self.source, file, self.commit)

    def fetch_if_present(self, file: str, *, warn_offline: bool = False) -> None:
        """In offline mode the cache stands for the repository."""
        # The cache also remembers that the hub has no such file.
        is_known = look_in_cache(self.source, file, self.commit) is not None
        if is_known and not self.source.force_download:
            return
        if self.is_offline:
            if warn_offline:
                warnings.warn(
                    f"{file} of {self.source} is not in the cache, and {OFFLINE} is set; if "
                    "the model has one, its settings are missing",
                    stacklevel=2,
                )
            return
        try:
            self.fetch(file)
        except CheckpointError as error:
            if not _says_absent(error.__cause__):
                raise

    def list_files(self) -> Iterable[str] | None:
        """None in offline mode."""
        from huggingface_hub import list_repo_files

        if self.is_offline:
            return None
        source, prefix = self.source, _in_repository(self.source, "")
        with hub_errors(f"the files of {source} cannot be listed"):
            files = list_repo_files(source.name, revision=self.commit, token=source.token)
        return [each.removeprefix(prefix) for each in files if each.startswith(prefix)]


def look_in_cache(source: Source, file: str, revision: str | None) -> object:
    """The file's path, a mark that the hub has no such file, or None if the cache cannot tell."""
    from huggingface_hub import try_to_load_from_cache

    cache = None if source.cache_dir is None else Path(source.cache_dir).expanduser()
    return try_to_load_from_cache(source.name, _in_repository(source, file), cache, revision)


def _in_repository(source: Source, file: str) -> str:
    return f"{source.subfolder}/{file}" if source.subfolder else file


def _download(source: Source, file: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    options: dict[str, Any] = {**source.options, "revision": revision}
    return Path(hf_hub_download(source.name, file, **options))


def is_hub_name(text: str) -> bool:
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(text)
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def hub_errors(what_failed: str) -> Iterator[None]:
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        yield
    except LocalEntryNotFoundError as error:  # its own text hides what the hub answered
        raise CheckpointError(
            f"{what_failed}: {_one_line(error.__cause__ or error)}; HF_HUB_OFFLINE=1 uses only "
            "what is in the cache"
        ) from error
    except Exception as error:  # the hub's client and its HTTP library share no base class
        raise CheckpointError(f"{what_failed}: {_one_line(error)}") from error


def _says_absent(error: BaseException | None) -> bool:
    from huggingface_hub import errors

    # A mirror answers 404 without the hub's error code, and the client wraps that like a failure.
    if isinstance(error, errors.LocalEntryNotFoundError):
        answer = error.__cause__
        return type(answer) is errors.HfHubHTTPError and answer.response.status_code == 404
    return isinstance(error, errors.RemoteEntryNotFoundError)


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
