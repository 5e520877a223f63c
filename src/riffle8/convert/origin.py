"""Where a model in memory was loaded from."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from riffle8.convert.kept_layers import is_transformers_model

_ORIGIN = "riffle8_origin"  # a model's attribute: its source folder, and that folder's mark


def remember_origin(model: nn.Module) -> None:
    """A path may later mean something else, once the working folder changes or the source moves."""
    for module in filter(is_transformers_model, model.modules()):
        path = os.path.expanduser(getattr(module, "name_or_path", None) or "")
        if os.path.isdir(path):
            vars(module).setdefault(_ORIGIN, (os.path.realpath(path), _mark(Path(path))))


def origin_of(model: Any) -> str:
    """A folder or a name on the hub; empty for a model that was not loaded."""
    return vars(model)[_ORIGIN][0] if _ORIGIN in vars(model) else str(model.name_or_path or "")


def was_loaded_from(model: nn.Module, folder: Path) -> bool:
    """Whether the folder holds the very files of the model's source, under whatever name."""
    return _ORIGIN in vars(model) and not vars(model)[_ORIGIN][1].isdisjoint(_mark(folder))


def _mark(folder: Path) -> set[tuple[int, int, int]]:
    """With the time, since a new file may get the number of a deleted one."""
    files = (each.stat() for each in folder.glob("*.safetensors") if each.is_file())
    return {(each.st_dev, each.st_ino, each.st_mtime_ns) for each in files}
