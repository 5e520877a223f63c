"""Two files that transformers no longer writes, but still reads over a tokenizer's settings.

If they were copied from a model's source, they would undo changes to a tokenizer saved after it.
"""

from pathlib import Path
from typing import Any

from riffle8.checkpoints.files import read_json, write_json

_SETTINGS, _WHOLE_TOKENIZER = "tokenizer_config.json", "tokenizer.json"
_SPECIAL_TOKENS, _ADDED_TOKENS = "special_tokens_map.json", "added_tokens.json"


def absorb_legacy_files(folder: Path) -> None:
    """Leaves the same tokenizer in `folder`, in files that its `save_pretrained` replaces."""
    settings = _read_if_there(folder / _SETTINGS)
    are_read = "added_tokens_decoder" not in settings  # with that, transformers ignores both
    if are_read and (folder / _SPECIAL_TOKENS).is_file():
        write_json(folder / _SETTINGS, settings | _as_settings(read_json(folder / _SPECIAL_TOKENS)))
    (folder / _SPECIAL_TOKENS).unlink(missing_ok=True)
    if (added := folder / _ADDED_TOKENS).is_file():
        listed = _read_if_there(folder / _WHOLE_TOKENIZER).get("added_tokens", ())
        if not are_read or read_json(added).keys() <= {each["content"] for each in listed}:
            added.unlink()


def _read_if_there(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _as_settings(tokens: Any) -> Any:
    if isinstance(tokens, list):
        return [_as_settings(each) for each in tokens]
    if not isinstance(tokens, dict):
        return tokens
    if "content" in tokens:
        return tokens | {"__type": "AddedToken", "special": True}
    return {role: _as_settings(each) for role, each in tokens.items()}
