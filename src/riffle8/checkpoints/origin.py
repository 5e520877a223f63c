"""Where a model in memory was loaded from."""

from pathlib import Path
from typing import Any


def remember_origin(model: Any, name_or_path: str) -> None:
    """A relative `name_or_path` means another folder once the working folder changes."""
    if (path := Path(name_or_path).expanduser()).is_dir():
        model.riffle8_source_folder = str(path.resolve())


def origin_of(model: Any) -> str:
    """A folder or a name on the hub; empty for a model that was not loaded."""
    return getattr(model, "riffle8_source_folder", None) or str(model.name_or_path or "")
