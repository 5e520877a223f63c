"""What every format's configuration comes down to, and checked access to its fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from riffle8.blocks import Block
from riffle8.convert.scheme import Scheme
from riffle8.ops.input_rule import InputRule

Fields = dict[str, Any]

WHOLE_ROW = 2**62  # as the extent of an input's block: all of K, whatever that is in a layer
MXFP8 = Scheme("fp8", (1, 32))  # its scales are stored as exponents


@dataclass(frozen=True)
class Description:
    """Lists of unquantized layers have no part in this: a weight's stored dtype is surer.

    scheme_of: the scheme of an 8-bit layer, given the names that it goes by.
    widened: 8-bit stacks of experts that are stored as floats, by their names in memory.
    """

    format: str
    scheme_of: Callable[[Sequence[str]], Scheme | None]
    widened: Mapping[str, Scheme] = field(default_factory=dict)


def uniform(format: str, scheme: Scheme) -> Description:
    return Description(format, lambda names: scheme)


def group_inputs(size: int, weight_block: str | Block, *, symmetric: bool = True) -> InputRule:
    """Computed scales for runs of `size` inputs; as "row" where the weight's blocks imply that."""
    if isinstance(weight_block, tuple):
        implied = weight_block[-1]
    else:
        implied = 1 if weight_block == "column" else WHOLE_ROW
    return InputRule("row" if size == implied else (1, size), symmetric=symmetric)


def section(fields: Fields, key: str) -> Fields:
    """A nested object; empty if it is absent or null."""
    value = fields.get(key) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be an object, got {value!r}")
    return value


def word(fields: Fields, key: str, default: str | None = None) -> str:
    """A name, in lower case and with underscores, however it was spelled."""
    value = default if fields.get(key) is None else fields[key]
    if not isinstance(value, str):
        raise ValueError(f"{key} must be a string, got {value!r}")
    return value.strip().lower().replace("-", "_")


def flag(fields: Fields, key: str, default: bool) -> bool:
    value = default if fields.get(key) is None else fields[key]
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false, got {value!r}")
    return value


def extent(fields: Fields, key: str) -> int:
    value = fields.get(key)
    if type(value) is not int or value < 1:
        raise ValueError(f"{key} must be a positive integer, got {value!r}")
    return value


def extents(fields: Fields, key: str) -> Block:
    value = fields.get(key)
    if isinstance(value, str) and value.replace("x", "", 1).isdecimal():  # once written "128x128"
        value = [int(part) for part in value.split("x")]
    is_pair = isinstance(value, list) and len(value) == 2
    if not is_pair or any(type(each) is not int or each < 1 for each in value or ()):
        raise ValueError(f"{key} must be two positive integers, got {value!r}")
    return tuple(value or ())
