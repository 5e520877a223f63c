"""The files that travel with a model's weights: its tokenizer, processor, code, licence, ..."""

import json
import os
import shutil
import warnings
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from riffle8.checkpoints.errors import CheckpointError, first_names
from riffle8.checkpoints.files import ADAPTER_CONFIG, CONFIG, MODELOPT_CONFIG, weight_files
from riffle8.checkpoints.hub import OFFLINE, Snapshot
from riffle8.checkpoints.source import Source

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "source.spm",
    "target.spm",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
MODULES = "modules.json"  # sentence-transformers' list of the steps after the model

# The model's weights in any format, and what describes only those.
_WEIGHTS = (
    "*.safetensors",
    "*.safetensors.index*.json",
    "pytorch_model*",
    "diffusion_pytorch_model*",
    "tf_model*",
    "flax_model*",
    "rust_model*",
    "consolidated*",
    "model*.bin",
    "model*.pt",
    "model*.pth",
    "weight.bin",
    "openvino_model*",
    "*.ckpt*",
    "*.gguf",
    "*.onnx*",
    "*.tflite",
    "*.nemo",
    "*.distcp",
)
_TEXT = ("*.py", "*.md", "*.txt")  # whatever else their names suggest
# Of the folders and files that hold weights: those that the model runs beside its own, and those
# that are known to repeat them. Any other is left with a warning.
_PARTS = ("*tokenizer", "*codec", "*vocoder")
_KNOWN_COPIES = (
    "onnx*",
    "openvino*",
    "coreml",
    "metal",
    "original",
    "checkpoint-*",
    "consolidated*",
    *(f"{kind}_model[.-]*" for kind in ("*pytorch", "tf", "flax", "rust")),
    *(f"model.{suffix}*" for suffix in ("bin", "pt", "ckpt", "onnx", "safetensors.index")),
    *("*.gguf", "*.tflite", "*.nemo", "*.distcp", "*.safetensors.index*.json"),
)
_OUTDATED = (CONFIG, MODELOPT_CONFIG, ADAPTER_CONFIG, "params.json", "recipe.yaml")
_TRAINING_STATE = (
    "adapter_model.bin",
    "optimizer.*",
    "scheduler.*",
    "scaler.pt",
    "rng_state*",
    "trainer_state.json",
    "training_args.bin",
    "runs/*",
    "wandb/*",
    "global_step*/*",
)


def copy_companions(origin: Source, target: Path, *, tokenizer: bool = True) -> None:
    """Copy them as they are from a folder or the hub. None of them is run."""
    if origin.is_local:
        source = Path(origin.name, origin.subfolder).expanduser()
        files = _belonging(source, files_under(source, leaving=target))
    else:
        snapshot = Snapshot.holding(origin, CONFIG)
        source, listed = snapshot.folder, snapshot.list_files()
        if listed is None:
            warnings.warn(
                f"{OFFLINE} is set, so of the other files of {origin}, such as its "
                "tokenizer's, only those in the cache come along",
                stacklevel=3,
            )
        snapshot.fetch_if_present(MODULES)
        files = _belonging(source, files_under(source) if listed is None else listed)
        for file in files:
            snapshot.fetch(file)
    for file in files:
        if tokenizer or not is_one_of(file, TOKENIZER_FILES):
            (target / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / file, target / file)


def files_under(folder: Path, leaving: Path | None = None) -> list[str]:
    """Relative paths, without what is hidden."""
    found: list[str] = []
    seen = {folder.resolve(), *folder.resolve().parents, leaving and leaving.resolve()}
    for parent, folders, files in os.walk(folder, followlinks=True):
        places = {each: Path(parent, each).resolve() for each in folders if _is_shown(each)}
        folders[:] = [each for each, place in places.items() if place not in seen]
        seen.update(places.values())  # links may form a ring
        paths = (Path(parent, each) for each in files if _is_shown(each))
        found += (each.relative_to(folder).as_posix() for each in paths if each.is_file())
    return sorted(found)


def is_one_of(file: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(file, pattern) for pattern in patterns)


def module_folders(folder: Path) -> set[str]:
    """The folders that sentence-transformers reads beside the model."""
    if not (folder / MODULES).is_file():
        return set()
    try:
        paths = {
            PurePosixPath(each["path"]) for each in json.loads((folder / MODULES).read_bytes())
        }
    except (ValueError, TypeError, KeyError) as error:
        raise CheckpointError(f"{folder / MODULES} is no list of modules: {error!r}") from error
    return {path.parts[0] for path in paths if path.parts}


def _is_shown(name: str) -> bool:
    return not name.startswith(".") and name != "__pycache__"


def _belonging(source: Path, listed: Iterable[str]) -> list[str]:
    """All but other copies of the weights, the folders that hold such, and a trainer's state."""
    paths = [PurePosixPath(each) for each in listed]
    paths = [each for each in paths if all(map(_is_shown, each.parts))]
    texts = {each for each in paths if len(each.parts) == 1 and is_one_of(each.name, _TEXT)}
    paths = [each for each in paths if each in texts or not is_one_of(str(each), _TRAINING_STATE)]
    own = {PurePosixPath(each).parts[0] for each in weight_files(source)}
    holders = {each.parts[0] for each in set(paths) - texts if is_one_of(each.name, _WEIGHTS)}
    holders -= {each for each in holders if is_one_of(each, _PARTS)} | module_folders(source)
    if unnamed := sorted(each for each in holders - own if not is_one_of(each, _KNOWN_COPIES)):
        warnings.warn(
            f"{first_names(unnamed, 3)} in {source} is not copied: it holds weights that are no "
            "part of the checkpoint; copy it yourself if the model needs it",
            stacklevel=4,
        )
    return [str(each) for each in paths if each.parts[0] not in {*holders, *_OUTDATED}]
