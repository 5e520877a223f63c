"""Parsing a kernel. Every instruction is vetted here, even one that will never execute."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from tests.support.amd_emulator.errors import require
from tests.support.amd_emulator.instructions import MODELS
from tests.support.amd_emulator.operands import Register, parse_operand

_SETTINGS = {
    "user_sgpr_kernarg_segment_ptr": 1,
    "system_sgpr_workgroup_info": 0,
    "enable_private_segment": 0,  # no scratch memory, and so no spilled vector registers
    "float_round_mode_32": 0,  # to nearest even
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,  # subnormals are kept
    "float_denorm_mode_16_64": 3,
    "fp16_overflow": 0,
}
_TOKEN = re.compile(r"(?:[^\s,\[(]|\[[^\]]*\]|\([^)]*\))+")
_RAW_CODE = re.compile(r"\.(long|short|byte|quad|rept|macro|if)\b")


@dataclass(frozen=True)
class Instruction:
    text: str
    opcode: str
    encoding: str  # "sdwa", "dpp" or ""
    operands: tuple
    modifiers: dict
    execute: Callable


@dataclass(frozen=True)
class Kernel:
    arch: str
    settings: dict
    arguments: list  # the kind, the offset and the size of each
    instructions: list
    labels: dict
    registers: dict  # how many of each file it names


@functools.lru_cache(64)
def parse(assembly):
    arch = re.search(r"amdhsa-\w*-(gfx\w+)", assembly)[1]
    require(arch in ("gfx942", "gfx950"), arch)
    settings = {name: int(value) for name, value in re.findall(r"\.amdhsa_(\w+) (\d+)", assembly)}
    for name, expected in _SETTINGS.items():
        require(settings[name] == expected, f".amdhsa_{name} {settings[name]}")

    instructions, labels = [], {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line.startswith("."):
            require(not _RAW_CODE.match(line), f"`{line}` among instructions")
        elif line:
            instructions.append(_instruction(line))

    registers = {"s": 128, "v": 1, "a": 0}
    for each in (operand for inst in instructions for operand in inst.operands):
        if isinstance(each, Register):
            registers[each.file] = max(registers[each.file], each.span.stop)
    slots = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", assembly)
    arguments = [(kind, int(offset), int(size)) for offset, size, kind in slots]
    return Kernel(arch, settings, arguments, instructions, labels, registers)


def _instruction(text):
    mnemonic, *tokens = _TOKEN.findall(text)
    opcode, encoding = re.fullmatch(r"(.+?)(?:_e32|_e64|_(sdwa|dpp))?", mnemonic).groups("")
    require((opcode, encoding) in MODELS, f"the opcode of `{text}`")
    model, operands, modifiers = MODELS[opcode, encoding], [], {}
    for token in tokens:
        if (operand := parse_operand(token)) is not None:
            operands.append(operand)
        else:
            name, value = re.fullmatch(r"([^:(]*):?(.*)", token).groups()
            require(name in model.modifiers, f"`{token}` in `{text}`")
            modifiers[name] = _modifier_value(value)
    return Instruction(text, opcode, encoding, tuple(operands), modifiers, model.execute)


def _modifier_value(text):
    if text.startswith("["):
        return [int(each) for each in text[1:-1].split(",")]
    number = re.fullmatch(r"\(?(-?\d\w*)\)?", text)
    return int(number[1], 0) if number else text
