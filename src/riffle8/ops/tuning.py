"""The user's tuning cache: the kernel and configuration that `riffle8 tune` found fastest.

There is a folder for each kind of device, and in it a file for each version of the compiler and of
the kernels. An entry only ever names something that a kernel offers, so it cannot make one wrong.
"""

import functools
import hashlib
import json
import os
import platform
import re
import warnings
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from riffle8 import backends
from riffle8.backends.cpu import core
from riffle8.blocks import next_power_of_two
from riffle8.problem import LinearProblem, Problem, QuantizeLinearProblem

CACHE_VARIABLE = "RIFFLE8_CACHE_DIR"
_FORMAT = 1
_REMEDY = "`riffle8 tune` tunes anew, and `riffle8 tune --clear` removes it"


class Entry(NamedTuple):
    kernel: str | None  # None for a fused problem whose two steps are faster apart
    config: str | None  # as `str` gives it; None for the kernel's computed default


def rows_served(m: int) -> range:
    """The values of M that share an entry with `m`."""
    top = next_power_of_two(m)
    return range(top // 2 + 1, top + 1)


def describe_rows(problem: Problem) -> str:
    product = problem.linear if isinstance(problem, QuantizeLinearProblem) else problem
    assert isinstance(product, LinearProblem)
    rows = rows_served(product.m)
    return f"M = {rows[0]}" + f" to {rows[-1]}" * (len(rows) > 1)


def look_up(problem: Problem, device: torch.device) -> Entry | None:
    if not isinstance(problem, (LinearProblem, QuantizeLinearProblem)):
        return None
    entries = entries_for(device)
    return entries.get(_key(problem)) if entries else None


def entries_for(device: torch.device) -> Mapping[str, Entry]:
    """They are read once in a process."""
    return _load(_root(), device)


def store(winners: Mapping[Problem, Entry], device: torch.device) -> Path:
    """Add entries. Readers see the old file or the new one, and writers take turns."""
    from filelock import FileLock

    path = cache_file(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.parent / "lock"):
        try:
            entries = _read(path)
        except (FileNotFoundError, ValueError):  # what is damaged is replaced
            entries = {}
        entries |= {_key(problem): entry for problem, entry in winners.items()}
        listed = {key: entries[key]._asdict() for key in sorted(entries)}
        draft = path.with_suffix(".draft")
        with draft.open("w", encoding="utf-8") as file:
            json.dump({"format": _FORMAT, "entries": listed}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    _load.cache_clear()
    return path


def clear(device: torch.device) -> list[Path]:
    """Remove this kind of device's files, of every version, and say which they were."""
    paths = _files(cache_file(device).parent)
    for path in paths:
        path.unlink(missing_ok=True)
    _load.cache_clear()
    return paths


def cache_file(device: torch.device) -> Path:
    version = f"{_compiler(device)}-kernels-{_kernels_digest()}"
    return _root() / _slug(device_name(device)) / f"{_slug(version)}.json"


def device_name(device: torch.device) -> str:
    """With all else that decides which kernel is fastest there."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    try:
        named = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    except OSError:
        named = None
    return f"{named[1] if named else platform.machine()}, {core.active() or 'no native core'}"


def _root() -> Path:
    if own := os.environ.get(CACHE_VARIABLE):
        return Path(os.path.expanduser(own), "tuning")
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(shared, "riffle8", "tuning")


@functools.cache
def _load(root: Path, device: torch.device) -> dict[str, Entry]:
    if not os.path.isdir(root):  # so that whoever never tuned pays for nothing else
        return {}
    path = cache_file(device)
    try:
        return _read(path)
    except FileNotFoundError:
        if _files(path.parent):
            _warn(path.parent, "it was made with another compiler or other kernels")
    except (OSError, ValueError) as error:
        _warn(path, f"it is damaged or unreadable ({error})")
    return {}


def _warn(path: Path, reason: str) -> None:
    warnings.warn(f"riffle8 ignores the tuning cache {path}: {reason}; {_REMEDY}", stacklevel=2)


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*-kernels-*.json"))


def _read(path: Path) -> dict[str, Entry]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError(f"its format is {content['format']!r}, not {_FORMAT}")
        entries = {key: Entry(**entry) for key, entry in content["entries"].items()}
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError("it does not hold tuning entries") from error
    if not all(isinstance(part, str | None) for entry in entries.values() for part in entry):
        raise ValueError("an entry does not name a kernel and a configuration")
    return entries


def _key(problem: Problem) -> str:
    """Every field of the problem, with M widened to its range."""
    if isinstance(problem, QuantizeLinearProblem):
        inputs = _words(problem.quantize, omit=("shape", "block"))  # the product has both
        return f"{_key(problem.linear)} from {inputs}"
    assert isinstance(problem, LinearProblem)
    rows = rows_served(problem.m)
    if problem.x_block is not None and problem.x_block_rows is None:
        problem = replace(problem, x_block=(rows[-1], problem.x_block[1]))
    return f"m={rows[0]}..{rows[-1]} {_words(problem, omit=('m',))}"


def _words(problem: Problem, omit: tuple[str, ...]) -> str:
    names = (each.name for each in fields(problem) if each.name not in ("hardware", *omit))
    values = {name: getattr(problem, name) for name in names}
    return " ".join(
        f"{name}={value.name if is_dataclass(value) else value}"  # type: ignore[union-attr]
        for name, value in values.items()
    )


def _compiler(device: torch.device) -> str:
    if device.type == "cuda":
        try:
            import triton
        except ImportError:
            pass
        else:
            return f"triton-{triton.__version__}"
    return f"torch-{torch.__version__}"


@functools.cache
def _kernels_digest() -> str:
    """Of every backend's source, since a change in one kernel can change which of them wins."""
    folder, digest = Path(backends.__file__).parent, hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.suffix in (".py", ".h", ".cpp"):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")
