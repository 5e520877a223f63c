"""Reading sizes, blocks and dtypes from options."""

import re

import torch

from riffle8.blocks import Block
from riffle8.formats import E4M3, E5M2, FORMATS, HALF_DTYPES, dtype_name
from riffle8.hardware import Capabilities


def parse_sizes(option: str, values: list[str] | None) -> list[int]:
    """From an option that may be repeated, and hold several numbers with commas between."""
    for item in (items := _items(values)):
        if not re.fullmatch(r"0*[1-9][0-9]*", item):
            raise ValueError(f"{option} takes positive numbers, such as 1,16,256; got {item!r}")
    return list(dict.fromkeys(map(int, items)))


def parse_shapes(values: list[str] | None) -> list[tuple[int, int]]:
    shapes = []
    for item in _items(values):
        if (shape := _pair(item)) is None:
            raise ValueError(f"--shape takes N and K, such as 6144x4096; got {item!r}")
        shapes.append(shape)
    return list(dict.fromkeys(shapes))


def parse_block(option: str, text: str) -> str | Block:
    if text in ("tensor", "row", "column"):
        return text
    if (block := _pair(text.strip("()"))) is None:
        raise ValueError(
            f"{option} takes tensor, row, column or extents such as 128x128; got {text!r}"
        )
    return block


def parse_dtype(option: str, text: str, hardware: Capabilities) -> torch.dtype:
    """A short name of an FP8 format stands for the device's own dialect."""
    e4m3, e5m2 = (each.in_dialect(fnuz=hardware.fnuz).dtype for each in (E4M3, E5M2))
    short = {"fp8": e4m3, "e4m3": e4m3, "e5m2": e5m2, "int8": torch.int8}
    short |= {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    known = short | {dtype_name(each): each for each in (*FORMATS, *HALF_DTYPES, torch.float32)}
    if text not in known:
        raise ValueError(
            f"{option} takes {', '.join(short)} or a name such as float8_e4m3fnuz; got {text!r}"
        )
    return known[text]


def _items(values: list[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",")]


def _pair(text: str) -> tuple[int, int] | None:
    match = re.fullmatch(r"([1-9][0-9]*) *[x,] *([1-9][0-9]*)", text)
    return None if match is None else (int(match[1]), int(match[2]))
