"""Registers, as instructions name them. Constants are plain ints and floats."""

import re
from typing import NamedTuple


class Register(NamedTuple):
    file: str  # "s", "v" or "a"
    first: int
    count: int = 1
    negated: bool = False
    absolute: bool = False
    sign_extended: bool = False

    @property
    def span(self):
        return slice(self.first, self.first + self.count)

    @property
    def is_bare(self):
        return not (self.negated or self.absolute or self.sign_extended)

    def dword(self, index):
        return Register(self.file, self.first + index)


VCC, EXEC = Register("s", 106, 2), Register("s", 126, 2)
M0 = Register("s", 124)
_NAMED = {
    "m0": M0,
    "vcc": VCC,
    "vcc_lo": VCC.dword(0),
    "vcc_hi": VCC.dword(1),
    "exec": EXEC,
    "exec_lo": EXEC.dword(0),
    "exec_hi": EXEC.dword(1),
}
_REGISTER = re.compile(r"([sva])(?:(\d+)|\[(\d+):(\d+)\])")
_MODIFIED = re.compile(r"(sext\()?(-)?(\|)?(.*?)[|)]?")


def parse_operand(token):
    """A register, a constant, a label or "off"; None for anything else."""
    sext, minus, bars, name = _MODIFIED.fullmatch(token).groups()
    if register := _register(name):
        return register._replace(negated=bool(minus), absolute=bool(bars), sign_extended=bool(sext))
    if re.fullmatch(r"-?(\d+|0x[0-9a-f]+)", token):
        return int(token, 0)
    if re.fullmatch(r"-?\d+\.\d+", token):
        return float(token)
    if token == "neg(0)":
        return -0.0
    if token == "off" or token.startswith(".L"):
        return token
    return None


def _register(name):
    if found := _REGISTER.fullmatch(name):
        file, only, first, last = found.groups()
        first, last = int(only or first), int(only or last)
        return Register(file, first, last - first + 1)
    return _NAMED.get(name)
