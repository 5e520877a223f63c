"""Text files as model inputs."""

import codecs
from importlib import resources
from pathlib import Path

import torch
from torch import Tensor

from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.skeleton import read_config
from riffle8.checkpoints.source import Place, Source
from riffle8.runtime.prompt import context_length
from riffle8.tools.answer import load_tokenizer

WINDOW = 512  # tokens
CALIBRATION_TOKENS = 32 * WINDOW

Inputs = dict[str, Tensor]  # a model's keyword arguments

_LONGEST_TOKEN = 64  # characters; far above any text's mean
_SETTLING_TOKENS = 256  # where a text is cut, its last few tokens may come out otherwise
_BYTE_ORDER_MARKS = {  # UTF-32's come first, since one of them begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def default_text() -> str:
    return resources.files(__package__).joinpath("default_text.txt").read_text(encoding="utf-8")


def read_text(path: Path, max_tokens: int) -> str:
    """Enough for `max_tokens`, whichever line ends and byte-order mark it was saved with."""
    wanted = 4 * _LONGEST_TOKEN * (max_tokens + _SETTLING_TOKENS)  # 4 bytes hold any character
    raw = bytearray()
    with path.expanduser().open("rb") as file:  # it may be a pipe, whose size is not known
        while len(raw) < wanted and (piece := file.read(min(wanted, 1 << 20))):
            raw += piece
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if raw.startswith(mark))
    decoder = codecs.getincrementaldecoder(next(marked, "utf-8-sig"))()
    advice = "save it as UTF-8, or as UTF-16 with a byte-order mark"
    try:
        text = decoder.decode(bytes(raw), final=len(raw) < wanted)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not {error.encoding} text (at byte {error.start}); {advice}"
        ) from error
    if "\0" in text:
        raise ValueError(f"{path} holds zero bytes; if it is text, {advice}")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class Tokenizing:
    """Cuts the start of a text into inputs for the model called `model`."""

    def __init__(self, model: Place, trust_remote_code: bool = False) -> None:
        model = Source.of(model)
        self.config = read_config(find_folder(model, weights=False), model, trust_remote_code)
        self.tokenizer = load_tokenizer(model, self.config, trust_remote_code)
        self.start, self.end = self._marks()
        # A table of positions may begin after the padding token's, which the tokenizer allows for.
        limits = (WINDOW, context_length(self.config), self.tokenizer.model_max_length)
        self._size = min(each for each in limits if each and each > 0)

    def windows(self, text: str, max_tokens: int) -> list[Tensor]:
        """Runs `[1, T]`, each of which begins and ends as the tokenizer does a text."""
        marks = len(self.start) + len(self.end)
        tokens = self._first_tokens(text, max(max_tokens - marks, 1))
        runs = (
            tokens[at : at + self._size - marks] for at in range(0, len(tokens), self._size - marks)
        )
        windows = [torch.tensor([self.start + run + self.end]) for run in runs]
        windows = [window for window in windows if window.shape[1] > 1]
        self._check(windows)
        return windows

    def lines(self, text: str, max_tokens: int) -> list[Inputs]:
        """One input for each line, cut to a window's length. A tab makes a line a pair of texts."""
        found: list[Inputs] = []
        for line in filter(None, map(str.strip, text.split("\n"))):
            room = min(self._size, max_tokens)
            texts = [each[: room * _LONGEST_TOKEN] for each in line.split("\t", 1)]
            if found and room <= self.tokenizer.num_special_tokens_to_add(len(texts) > 1):
                break
            encoded = self.tokenizer(*texts, truncation=True, max_length=room, return_tensors="pt")
            if count := encoded["input_ids"].numel():
                # Segments matter only in a pair, and not every model takes them.
                names = ("input_ids", "token_type_ids")[: len(texts)]
                found.append({name: encoded[name] for name in names if name in encoded})
                max_tokens -= count
        self._check([inputs["input_ids"] for inputs in found])
        return found

    def _encode(self, text: str, *, marks: bool = False) -> list[int]:
        return self.tokenizer(text, add_special_tokens=marks, verbose=False).input_ids

    def _marks(self) -> tuple[list[int], list[int]]:
        """The tokens that the tokenizer puts before a text, and after it."""
        bare, marked = self._encode("a"), self._encode("a", marks=True)
        starts = (at for at in range(len(marked)) if marked[at : at + len(bare)] == bare)
        start = next(starts, 0)
        return marked[:start], marked[start + len(bare) :]

    def _first_tokens(self, text: str, count: int) -> list[int]:
        """A tokenizer needs much memory for each character, so it is given only the start."""
        length = count + _SETTLING_TOKENS
        while True:
            length *= 2
            tokens = self._encode(text[:length])
            if length >= len(text) or len(tokens) >= count + _SETTLING_TOKENS:
                return tokens[:count]

    def _check(self, runs: list[Tensor]) -> None:
        if not runs:
            raise ValueError(
                "the text has fewer than two tokens; is it empty, or are the tokenizer's files "
                "missing?"
            )
        largest = max(int(run.max()) for run in runs)
        vocabulary = getattr(self.config.get_text_config(), "vocab_size", None)
        if vocabulary is not None and largest >= vocabulary:
            raise ValueError(
                f"the tokenizer gives the token {largest}, but the model has only {vocabulary}"
            )


def calibration_windows(
    model: Place, path: Path, max_tokens: int, trust_remote_code: bool = False
) -> list[Tensor]:
    text = read_text(path, max_tokens)
    return Tokenizing(model, trust_remote_code).windows(text, max_tokens)
