"""Text files as model inputs."""

import codecs
from importlib import resources
from pathlib import Path

import torch
from torch import Tensor

from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.skeleton import read_config
from riffle8.runtime.prompt import context_length
from riffle8.tools.answer import load_tokenizer

WINDOW = 512  # tokens
CALIBRATION_TOKENS = 32 * WINDOW

_MARKS = {  # UTF-32's come first, since one of them begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def default_text() -> str:
    return resources.files(__package__).joinpath("default_text.txt").read_text(encoding="utf-8")


def read_text(path: Path) -> str:
    """The same text, whichever line ends and byte-order mark it was saved with."""
    raw = path.expanduser().read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    advice = "save it as UTF-8, or as UTF-16 with a byte-order mark"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} text (at byte {error.start}); {advice}"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes; if it is text, {advice}")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def token_windows(
    model: str, text: str, max_tokens: int, trust_remote_code: bool = False
) -> list[Tensor]:
    """The start of `text` in runs `[1, T]`. Each begins as the tokenizer begins a text."""
    config = read_config(find_folder(model, weights=False), model, trust_remote_code)
    tokenizer = load_tokenizer(model, config, trust_remote_code)
    size = min(WINDOW, context_length(config) or WINDOW)
    tokens = tokenizer(text, verbose=False).input_ids[:max_tokens]
    if len(tokens) < 2:
        raise ValueError(
            "the text has fewer than two tokens; is it empty, or are the tokenizer's files missing?"
        )
    vocabulary = getattr(config.get_text_config(), "vocab_size", None)
    if vocabulary is not None and max(tokens) >= vocabulary:
        raise ValueError(
            f"the tokenizer gives the token {max(tokens)}, but the model has only {vocabulary}"
        )
    start = tokens[:1] if tokens[0] == tokenizer.bos_token_id else []
    runs = torch.tensor(tokens[len(start) :]).split(size - len(start))
    windows = [torch.cat((run.new_tensor(start), run))[None] for run in runs]
    return [window for window in windows if window.shape[1] > 1]
