"""Where a model in memory was loaded from."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from riffle8.convert.kept_layers import is_diffusers_model, is_transformers_model

_ORIGIN = "riffle8_origin"  # a model's attribute: its source folder, and that folder's mark
_ON_HUB = "riffle8_hub_options"  # another: what leads from its name on the hub to its files
_KEPT_OPTIONS = ("revision", "subfolder", "cache_dir")  # a token must not get into a pickle


def remember_origin(model: nn.Module, options: Mapping[str, Any] | None = None) -> None:
    """A path may later mean something else, once the working folder changes or the source moves.

    options: those that `from_pretrained` took beside the name.
    """
    given = {name: value for name, value in (options or {}).items() if value}
    kept: dict[str, Any] = {name: str(given[name]) for name in _KEPT_OPTIONS if name in given}
    kept |= {"local_files_only": True} if "local_files_only" in given else {}
    for module in model.modules():
        path = os.path.expanduser(_name_of(module))
        if os.path.isdir(path):
            path = os.path.join(path, kept.get("subfolder", ""))
            vars(module).setdefault(_ORIGIN, (os.path.realpath(path), _mark(Path(path))))
        elif path and kept:
            vars(module)[_ON_HUB] = kept


def origin_of(model: Any) -> tuple[str, dict[str, Any]]:
    """A folder, or a name on the hub with its options. Empty for a model that was not loaded."""
    if _ORIGIN in vars(model):
        return vars(model)[_ORIGIN][0], {}
    return _name_of(model), vars(model).get(_ON_HUB, {})


def _name_of(module: Any) -> str:
    if is_diffusers_model(module):
        return str(module.config.get("_name_or_path") or "")
    return str(getattr(module, "name_or_path", None) or "") if is_transformers_model(module) else ""


def was_loaded_from(model: nn.Module, folder: Path) -> bool:
    """Whether the folder holds the very files of the model's source, under whatever name."""
    return _ORIGIN in vars(model) and not vars(model)[_ORIGIN][1].isdisjoint(_mark(folder))


def may_be_lost_source(model: nn.Module, folder: Path) -> bool:
    """By its name alone, where a change of the working folder has left that leading nowhere."""
    parts = tuple(each for each in Path(_name_of(model)).parts if each != "..")
    return (
        _ORIGIN not in vars(model)
        and bool(parts)
        and folder.resolve().parts[-len(parts) :] == parts
    )


def _mark(folder: Path) -> set[tuple[int, int, int]]:
    """With the time, since a new file may get the number of a deleted one."""
    files = (each.stat() for each in folder.glob("*.safetensors") if each.is_file())
    return {(each.st_dev, each.st_ino, each.st_mtime_ns) for each in files}
