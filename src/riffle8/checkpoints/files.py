"""Finding a checkpoint's files, and reading its tensors one at a time."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that cannot be read."""


def find_folder(name_or_path: str | os.PathLike[str]) -> Path:
    """A local folder as it is; for a hub name, its configuration and weights, downloaded."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        if not (path / CONFIG).is_file():
            raise CheckpointError(f"{path} holds no {CONFIG}")
        return path
    if path.exists():
        raise CheckpointError(f"{path} is a file; pass the folder that holds it and {CONFIG}")

    try:
        return _download(str(name_or_path))
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client and its HTTP library share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise CheckpointError(
            f"{str(name_or_path)!r} is neither a folder nor a model that the hub gives: {cause}"
        ) from error


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(hf_hub_download(name, CONFIG)).parent

    def fetch_if_present(*files: str) -> None:
        for file in files:
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(name, file, revision=folder.name)  # the same commit for all

    fetch_if_present(GENERATION_CONFIG, INDEX)
    fetch_if_present(*_weight_files(folder))
    return folder


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # from bytes, json finds the encoding itself
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def _weight_files(folder: Path) -> list[str]:
    if not (folder / INDEX).is_file():
        return [WEIGHTS]
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{folder / INDEX} holds no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
            raise CheckpointError(f"{folder / INDEX} points outside its folder, to {name!r}")
    return sorted(set(weight_map.values()))


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype_code: str  # safetensors' own: "BF16", "F8_E4M3", ...

    def read(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        # Opened anew for each tensor: pages of a file that stays mapped count as memory in use.
        with _opened(self.file) as tensors:
            return tensors.get_tensor(self.name).to(device, dtype, copy=True)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint, from the files' headers."""
    listing = {}
    for file in (folder / name for name in _weight_files(folder)):
        if not file.is_file():
            raise CheckpointError(
                f"{file} is missing; weights are read from safetensors files only"
            )
        with _opened(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118  (not a dict)
                header = tensors.get_slice(name)
                shape = tuple(header.get_shape())
                listing[name] = StoredTensor(file, name, shape, header.get_dtype())
    return listing


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{file} is damaged: {error}") from error
