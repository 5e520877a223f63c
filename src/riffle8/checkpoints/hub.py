"""Fetching a checkpoint's files from the Hugging Face hub, where no failure counts as absence."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from riffle8.checkpoints.errors import CheckpointError


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository, so that all of its files belong together."""

    name: str
    folder: Path  # in the hub's cache

    @classmethod
    def holding(cls, name: str, file: str) -> "Snapshot":
        from huggingface_hub import hf_hub_download

        with hub_errors(f"{name!r} is neither a folder nor a model that the hub gives"):
            return cls(name, Path(hf_hub_download(name, file)).parent)

    def fetch(self, file: str) -> None:
        from huggingface_hub import hf_hub_download

        with hub_errors(f"{file} of {self.name} cannot be fetched"):
            hf_hub_download(self.name, file, revision=self.folder.name)

    def fetch_if_present(self, file: str, *, warn_offline: bool = False) -> None:
        """In offline mode the cache stands for the repository."""
        from huggingface_hub import is_offline_mode, try_to_load_from_cache

        # The cache also remembers that the hub has no such file.
        if try_to_load_from_cache(self.name, file, revision=self.folder.name) is not None:
            return
        if is_offline_mode():
            if warn_offline:
                warnings.warn(
                    f"{file} of {self.name} is not in the cache, and HF_HUB_OFFLINE is set; if "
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
        from huggingface_hub import is_offline_mode, list_repo_files

        if is_offline_mode():
            return None
        with hub_errors(f"the files of {self.name} cannot be listed"):
            return list_repo_files(self.name, revision=self.folder.name)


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
