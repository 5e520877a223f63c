"""What a user may set under the key "riffle8" of an engine's configuration."""

from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from riffle8.convert.scheme import SCHEMES

KEY = "riffle8"
# A static scheme needs calibration, which `riffle8 convert` does and an engine cannot.
_ONLINE_SCHEMES = ["auto", *(name for name, scheme in SCHEMES.items() if not scheme.static)]


@dataclass(frozen=True)
class Settings:
    """scheme: for a 16-bit checkpoint. skip: globs of the modules that stay in floats."""

    scheme: str | None = None
    skip: tuple[str, ...] = ()
    fuse: bool = True

    @staticmethod
    def read(given: Any, *, can_fuse: bool) -> "Settings":
        known = [each.name for each in fields(Settings) if can_fuse or each.name != "fuse"]
        if not isinstance(given, dict):
            raise TypeError(f"riffle8's settings must be a JSON object, got {given!r}")
        for name in sorted(given.keys() - known):
            raise ValueError(f"riffle8 has no setting {name!r}; it has {', '.join(known)}")
        scheme, skip, fuse = given.get("scheme"), given.get("skip", []), given.get("fuse", True)
        if scheme is not None and scheme not in _ONLINE_SCHEMES:
            raise ValueError(
                f"riffle8's scheme must be one of {', '.join(_ONLINE_SCHEMES)}, got {scheme!r}; "
                "for a static one, serve the checkpoint that `riffle8 convert` writes"
            )
        if not isinstance(skip, (list, tuple)) or not all(isinstance(each, str) for each in skip):
            raise TypeError(f"riffle8's skip must be a list of globs, got {skip!r}")
        if not isinstance(fuse, bool):
            raise TypeError(f"riffle8's fuse must be true or false, got {fuse!r}")
        return Settings(scheme, tuple(skip), fuse)

    def globs_for(self, name: str) -> set[str]:
        """Those of `skip` that match the module's whole name, or that of one around it."""
        parts = name.split(".")
        around = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return {glob for each in around for glob in self.skip if fnmatchcase(each, glob)}
