"""Making a checkpoint appear whole or not at all, without touching any other file."""

import contextlib
import filecmp
import os
import secrets
import shutil
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from riffle8.checkpoints.companions import (
    MODULES,
    TOKENIZER_FILES,
    files_under,
    is_one_of,
    module_folders,
)
from riffle8.checkpoints.errors import CheckpointError, first_names
from riffle8.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    DIFFUSERS_WEIGHTS,
    GENERATION_CONFIG,
    INDEX,
    MODELOPT_CONFIG,
    WEIGHTS,
    index_name,
    is_diffusers_config,
    read_json,
    weight_files,
    weights_name_in,
)
from riffle8.checkpoints.formats import CONFIG_KEYS
from riffle8.checkpoints.signals import signals_deferred

_INDEXES = (INDEX, index_name(DIFFUSERS_WEIGHTS))
_SETTINGS = (CONFIG, *_INDEXES, GENERATION_CONFIG, MODELOPT_CONFIG)
_PROCESSOR_FILES = tuple(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre"))
_SENTENCE_FILES = (MODULES, "sentence_bert_config.json", "config_sentence_transformers.json")
_MODULE_FILES = ("*config.json", WEIGHTS, "pytorch_model.bin")  # in each folder that MODULES lists


def check_target(
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    source: Path | None = None,
    shared: bool = False,
) -> Path:
    """`path`, resolved, if a checkpoint that comes from the folder `source` may be put there.

    shared: the caller writes its own files there too, as around `save_pretrained`.
    """
    target = Path(path).expanduser().resolve()
    if not target.exists():
        return target
    if not target.is_dir():
        raise FileExistsError(f"{path} is a file; a checkpoint is a folder")
    if source is not None and _shares_files(target, source):
        raise ValueError(f"{path} is the source itself, which would be lost; name another folder")
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(f"{path} is in use as a mount or working folder; name a folder inside it")
    if (target / CONFIG).exists() if shared else any(target.iterdir()):
        if not overwrite:
            raise FileExistsError(
                f"{path} is not empty; to replace it, pass overwrite=True or --overwrite"
            )
        if not (_holds_model_config(target) if shared else _holds_checkpoint(target)):
            raise FileExistsError(
                f"{path} holds files but no checkpoint (a model's {CONFIG} and safetensors), so "
                "it is not replaced"
            )
        if source is not None and _may_be_subfolder_source(target, source):
            raise ValueError(
                f"{path} is a float checkpoint inside {source}, and may be the source itself; "
                "name another folder"
            )
        try:
            weight_files(target)
        except CheckpointError as error:
            raise FileExistsError(
                f"{path} is not replaced, since nothing says which files are its own: {error}"
            ) from error
    return target


@contextlib.contextmanager
def staged_folder(
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    source: Path | None = None,
    shared: bool = False,
) -> Iterator[Path]:
    """Yields a folder beside `path`, whose files go there if the block succeeds."""
    check = partial(check_target, path, overwrite=overwrite, source=source, shared=shared)
    target = check()
    stage = _beside(target, "partial")
    try:
        stage.mkdir(parents=True)
        yield stage
        if shared and target.exists():
            _drop_companions_that_are_there(stage, target)
        for file in files_under(stage):
            with (stage / file).open("rb+") as written:  # or a power cut could keep the name alone
                os.fsync(written.fileno())
        check()  # it may have changed meanwhile
        if target.exists():
            with signals_deferred():  # SIGTERM would by default end the process between two moves
                _replace(target, stage)
                _remove(stage)
        else:
            stage.rename(target)
    finally:
        _remove(stage)


def _shares_files(target: Path, source: Path) -> bool:
    """By identity and not by name, since links may lead from one folder to the other."""
    return not _identities(target).isdisjoint(_identities(source))


def _identities(folder: Path) -> set[tuple[int, int]]:
    """Of the folder, and of the configuration and weights that it holds."""
    paths = {folder, folder / CONFIG, *folder.glob("*.safetensors")}
    with contextlib.suppress(CheckpointError):  # a damaged index leads to no further file
        paths.update(folder / each for each in weight_files(folder))
    return {(each.st_dev, each.st_ino) for each in map(Path.stat, filter(Path.exists, paths))}


def _may_be_subfolder_source(target: Path, source: Path) -> bool:
    """A model from `from_pretrained(source, subfolder=...)` names only `source`."""
    is_float = read_json(target / CONFIG).keys().isdisjoint(CONFIG_KEYS)
    return is_float and target.is_relative_to(source.resolve())


def _holds_model_config(folder: Path) -> bool:
    try:
        fields = read_json(folder / CONFIG)
    except CheckpointError:
        return False
    return "model_type" in fields or is_diffusers_config(fields)


def _holds_checkpoint(folder: Path) -> bool:
    if not _holds_model_config(folder):
        return False
    weights = weights_name_in(folder)
    return any((folder / each).is_file() for each in (weights, index_name(weights)))


def _drop_companions_that_are_there(stage: Path, target: Path) -> None:
    """The caller's are newer than the source's, and two tokenizers' files must not be mixed."""
    present, new = files_under(target), files_under(stage)
    own = {*_SETTINGS, *weight_files(stage), *(each for each in new if each.endswith(".py"))}
    kinds = [kind for kind in _kinds(stage) if any(is_one_of(each, kind) for each in present)]
    for each in set(new) - own:
        if each in present or any(is_one_of(each, kind) for kind in kinds):
            (stage / each).unlink()


def _kinds(folder: Path) -> tuple[tuple[str, ...], ...]:
    """Patterns of the companions that belong together."""
    in_modules = (f"{each}/{name}" for each in module_folders(folder) for name in _MODULE_FILES)
    return TOKENIZER_FILES, _PROCESSOR_FILES, (*_SENTENCE_FILES, *in_modules)


def _replace(target: Path, stage: Path) -> None:
    """The folder itself and its other files never move, so nothing can happen to them."""
    old = _beside(target, "replaced")
    leaving = _old_files(target, files_under(stage))
    arriving = _new_files(target, stage, leaving)
    # The configuration leaves first and arrives last, so a mixture is never taken for a model.
    moves = [(target / each, old / each) for each in sorted(leaving, key=CONFIG.__ne__)]
    moves += [(stage / each, target / each) for each in sorted(arriving, key=CONFIG.__eq__)]
    new_folders = {each for _, to in moves for each in to.parents if not each.exists()}
    begun = []
    try:
        for origin, destination in moves:
            destination.parent.mkdir(parents=True, exist_ok=True)
            begun.append((origin, destination))
            origin.rename(destination)
    except BaseException:
        for origin, destination in reversed(begun):
            if not os.path.lexists(origin):
                destination.rename(origin)
        for folder in sorted(filter(Path.exists, new_folders), reverse=True):
            folder.rmdir()
        raise
    _remove(old)
    _note_stray_weights(target)


def _old_files(target: Path, new: list[str]) -> set[str]:
    """Those of the checkpoint in `target`. A companion goes only if one of its kind arrives."""
    if not (target / CONFIG).is_file():
        return set()
    names = set(_SETTINGS)
    names.update(each for each in weight_files(target) if each.endswith(".safetensors"))
    present = files_under(target)
    for kind in _kinds(target):
        if any(is_one_of(each, kind) for each in new):
            names.update(each for each in present if is_one_of(each, kind))
    if "auto_map" in read_json(target / CONFIG):
        names.update(each for each in new if each.endswith(".py"))
    return {each for each in names if _lies_in(target, each) and (target / each).is_file()}


def _new_files(target: Path, stage: Path, leaving: set[str]) -> list[str]:
    """Where someone's own file has the name of a new one, such as README.md, theirs stays."""
    new = files_under(stage)
    taken = [
        each
        for each in new
        if each not in leaving and (os.path.lexists(target / each) or not _lies_in(target, each))
    ]
    for each in sorted(set(taken) & {*_SETTINGS, *weight_files(stage)}):
        raise FileExistsError(f"{target / each} is in the way, and is no part of the checkpoint")
    same = filecmp.cmpfiles(stage, target, taken, shallow=False)[0]
    if different := [each for each in taken if each not in same]:
        warnings.warn(
            f"{first_names(different, 3)} in {target} stayed, and the source's was not copied",
            stacklevel=5,
        )
    return [each for each in new if each not in taken]


def _lies_in(folder: Path, name: str) -> bool:
    """False if it is reached through a link to a folder elsewhere."""
    return (folder / name).parent.resolve().is_relative_to(folder)


def _note_stray_weights(target: Path) -> None:
    present = {file.name for file in target.glob("*.safetensors")}
    stray = sorted(present.difference(weight_files(target)))
    if (target / ADAPTER_CONFIG).is_file():
        harm = "transformers would put that adapter on the new checkpoint"
        warnings.warn(f"{ADAPTER_CONFIG} stayed in {target}, where {harm}", stacklevel=5)
    if WEIGHTS in stray:
        harm = "transformers would read it in place of the checkpoint"
        warnings.warn(f"{WEIGHTS} stayed in {target}, where {harm}", stacklevel=5)
    elif stray and (target / WEIGHTS).is_file():
        harm = "vLLM and SGLang would read it as part of the checkpoint"
        warnings.warn(f"{first_names(stray)} stayed in {target}, where {harm}", stacklevel=5)


def _remove(folder: Path) -> None:
    try:
        shutil.rmtree(folder, ignore_errors=True)
    except BaseException:  # an interrupt should not leave half of it behind
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _beside(target: Path, state: str) -> Path:
    return target.with_name(f"{target.name}.{state}-{secrets.token_hex(4)}")
