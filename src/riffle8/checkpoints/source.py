"""Where a checkpoint is: a folder, or a repository on the hub."""

import os
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any


@dataclass(frozen=True)
class Source:
    """The fields mean what they do in `from_pretrained`."""

    name: str
    revision: str | None = None
    subfolder: str = ""
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    force_download: bool = False
    token: str | bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        inner = PurePosixPath(self.subfolder or "")
        if inner.is_absolute() or ".." in inner.parts:
            raise ValueError(f"subfolder must lie inside {self.name}, got {self.subfolder!r}")
        object.__setattr__(self, "subfolder", "/".join(inner.parts))

    @classmethod
    def of(cls, place: "Place", **options: Any) -> "Source":
        if isinstance(place, Source):
            return cls(place.name, **place.options | options)
        source = cls(os.fspath(place), **options)
        if source.is_local and source.revision not in (None, "main"):
            raise ValueError(f"{place} is a folder, so it has no revision {source.revision!r}")
        return source

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def options(self) -> dict[str, Any]:
        """The arguments that lead a `from_pretrained` from the name to these files."""
        return {name: value for name in OPTIONS if (value := getattr(self, name)) not in (None, "")}

    def __str__(self) -> str:
        return f"{self.name}/{self.subfolder}" if self.subfolder else self.name


Place = str | os.PathLike[str] | Source
OPTIONS = tuple(each.name for each in fields(Source)[1:])
