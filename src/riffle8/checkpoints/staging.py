"""Making a folder appear whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

from riffle8.checkpoints.companions import TOKENIZER_FILES
from riffle8.checkpoints.files import CONFIG, GENERATION_CONFIG, INDEX, MODELOPT_CONFIG

_MODEL_FILES = ("model*.safetensors", INDEX, GENERATION_CONFIG, MODELOPT_CONFIG)


def check_target(path: str | os.PathLike[str], *, overwrite: bool) -> Path:
    """`path`, resolved, if a checkpoint may be written there."""
    target = Path(path).expanduser().resolve()
    if not target.exists():
        return target
    if not target.is_dir():
        raise FileExistsError(f"{path} is a file; a checkpoint is a folder")
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(f"{path} is in use as a mount or working folder; name a folder inside it")
    if any(target.iterdir()):
        if not overwrite:
            raise FileExistsError(
                f"{path} is not empty; to replace it, pass overwrite=True or --overwrite"
            )
        if not (target / CONFIG).is_file():
            raise FileExistsError(f"{path} holds files but no checkpoint, so it is not replaced")
    return target


@contextlib.contextmanager
def staged_folder(path: str | os.PathLike[str], *, overwrite: bool) -> Iterator[Path]:
    """Yields a folder beside `path`, which takes its place if the block succeeds."""
    target = check_target(path, overwrite=overwrite)
    stage = _beside(target, "partial")
    stage.mkdir(parents=True)
    try:
        yield stage
        for file in stage.rglob("*"):
            if file.is_file():
                with file.open("rb+") as written:  # or a power cut could keep the name alone
                    os.fsync(written.fileno())
        check_target(path, overwrite=overwrite)  # someone may have written there meanwhile
        if target.exists():
            _replace(target, stage)
        else:
            stage.rename(target)
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _replace(target: Path, stage: Path) -> None:
    """Files that are no part of the old checkpoint, such as notes or `.git`, stay."""
    obsolete: tuple[str, ...] = _MODEL_FILES
    if any(_is_one_of(file, TOKENIZER_FILES) for file in stage.iterdir()):
        obsolete += TOKENIZER_FILES
    old = _beside(target, "replaced")
    try:
        target.rename(old)
        stage.rename(target)
    except BaseException:
        if old.exists() and not target.exists():
            old.rename(target)
        raise
    for entry in list(old.iterdir()):
        if not _is_one_of(entry, obsolete) and not (target / entry.name).exists():
            entry.rename(target / entry.name)
    shutil.rmtree(old)


def _is_one_of(file: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(file.name, pattern) for pattern in patterns)


def _beside(target: Path, state: str) -> Path:
    return target.with_name(f"{target.name}.{state}-{secrets.token_hex(4)}")
