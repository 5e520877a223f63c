"""The files that travel with a model's weights: its tokenizer, processor, code and licence."""

import shutil
import warnings
from pathlib import Path

from riffle8.checkpoints.files import find_folder, first_line

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.spm",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates",
)
_OTHER_FILES = ("*processor_config.json", "LICENSE*", "NOTICE*")


def copy_companions(name_or_path: str, target: Path, *, tokenizer: bool, code: bool) -> None:
    """Copy them as they are from a folder or the hub. None of them is run."""
    patterns = [*_OTHER_FILES, *(TOKENIZER_FILES if tokenizer else ()), *(["*.py"] if code else [])]
    try:
        source = _folder_with(name_or_path, patterns)
    except Exception as error:  # the hub's client and its HTTP library share no base class
        if tokenizer:
            warnings.warn(
                f"no tokenizer is written, since {name_or_path} cannot be reached: "
                f"{first_line(error)}",
                stacklevel=3,
            )
        return
    for entry in {entry for pattern in patterns for entry in source.glob(pattern)}:
        if entry.is_dir():
            shutil.copytree(entry, target / entry.name, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(entry, target / entry.name)


def _folder_with(name_or_path: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    if (path := Path(name_or_path).expanduser()).is_dir():
        return path
    commit = find_folder(name_or_path, weights=False).name
    wanted = [*patterns, "additional_chat_templates/*"]
    return Path(snapshot_download(name_or_path, revision=commit, allow_patterns=wanted))
