"""What a user may set under the key "riffle8" of an engine's configuration."""

import json
import logging
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from typing import Any

from riffle8.convert.scheme import SCHEMES

KEY = "riffle8"
_STATIC_SCHEMES = [name for name, scheme in SCHEMES.items() if scheme.static]
_ONLINE_SCHEMES = ["auto", *(name for name in SCHEMES if name not in _STATIC_SCHEMES)]


@dataclass(frozen=True)
class Settings:
    """scheme: for a 16-bit checkpoint. skip: globs of the modules that stay in floats."""

    scheme: str | None = None
    skip: tuple[str, ...] = ()
    fuse: bool = True

    @staticmethod
    def read(config: dict[str, Any], logger: logging.Logger, *, can_fuse: bool) -> "Settings":
        """config: all that the engine's option holds, which other plugins may share."""
        known = [each.name for each in fields(Settings) if can_fuse or each.name != "fuse"]
        if strays := {name: config[name] for name in known if name in config}:
            meant = json.dumps({KEY: strays})
            logger.warning("riffle8: reads settings only under its own key, as in %s", meant)
        given = config.get(KEY, {})
        if not isinstance(given, dict):
            raise TypeError(f"riffle8's settings must be a JSON object, got {given!r}")
        for name in sorted(given.keys() - known):
            raise ValueError(f"riffle8 has no setting {name!r}; it has {', '.join(known)}")
        scheme, skip, fuse = given.get("scheme"), given.get("skip", []), given.get("fuse", True)
        if scheme in _STATIC_SCHEMES:
            raise ValueError(
                f"riffle8's {scheme} needs calibration, which an engine cannot do; "
                "serve the checkpoint that `riffle8 convert` writes"
            )
        if scheme is not None and scheme not in _ONLINE_SCHEMES:
            raise ValueError(
                f"riffle8's scheme must be one of {', '.join(_ONLINE_SCHEMES)}, got {scheme!r}"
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
