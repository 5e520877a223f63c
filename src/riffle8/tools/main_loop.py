"""What one turn of a kernel's main loop is made of, read from AMD's assembly."""

import re
from collections import Counter
from dataclasses import dataclass

# An opcode is of the first kind that it fits.
_KINDS = {
    "matrix": ("v_mfma", "v_wmma"),
    "lds": ("ds_",),
    "memory": ("buffer_", "global_", "flat_", "scratch_", "s_load", "s_buffer_load"),
    "vector": ("v_",),
    "wait": ("s_wait", "s_barrier", "s_nop", "s_delay"),
    "scalar": ("",),
}
# CDNA writes `dwordx4` or `ushort` where RDNA writes `b128` or `u16`.
_LOAD = re.compile(r"(?:buffer|global|flat)_load\w*?_(?:[us]?(byte|short|dword)x?(\d?)|[bui](\d+))")
_NAMED_BYTES = {"byte": 1, "short": 2, "dword": 4}
_SHAPE = re.compile(r"_(\d+)x(\d+)x(\d+)")
# LLVM notes on each block which loop it lies in.
_BLOCK = re.compile(r"^(?:\.L(BB\w+):|; %bb\.\d+:)", re.MULTILINE)
_MEMBER = re.compile(r"in Loop: Header=(BB\w+)")
_PARENT = re.compile(r"Parent Loop (BB\w+)")
_OPCODE = re.compile(r"^\s+([a-z]\w+)", re.MULTILINE)


@dataclass(frozen=True)
class MainLoop:
    instructions: dict[str, int]  # that one wave issues in a turn, by kind
    fetched_bytes: int  # by all waves of a program in a turn, if no lane is masked
    operations: int  # of their matrix instructions; a multiply-add counts as two
    bytes_per_operation: float | None


def main_loop_of(assembly: str, waves: int, lanes: int) -> MainLoop | None:
    """The loop that multiplies most, or else fetches most. None if no loop does either."""
    loops = (_measure(opcodes, waves, lanes) for opcodes in _loops(assembly))
    working = (each for each in loops if each.operations or each.fetched_bytes)
    return max(working, key=lambda each: (each.operations, each.fetched_bytes), default=None)


def _loops(assembly: str) -> list[list[str]]:
    """The opcodes of each loop, without those of the true loops inside it."""
    _, *parts = _BLOCK.split(assembly.partition(".amdhsa_kernel")[0])
    loops: dict[str, list[str]] = {}
    for label, block in zip(parts[::2], parts[1::2], strict=True):
        opcodes, owners = _OPCODE.findall(block), _MEMBER.findall(block)
        if "Loop Header" in block:
            owners = _PARENT.findall(block) if _takes_one_turn(opcodes) else [label]
        if owners:
            loops.setdefault(owners[-1], []).extend(opcodes)
    return list(loops.values())


def _takes_one_turn(opcodes: list[str]) -> bool:
    """LLVM loops over the lanes' buffer addresses unless it can prove that they are all one."""
    return opcodes[:1] == ["v_readfirstlane_b32"] and "s_cbranch_execnz" in opcodes


def _measure(opcodes: list[str], waves: int, lanes: int) -> MainLoop:
    kinds = Counter(map(_kind, opcodes))
    fetched = waves * lanes * sum(map(_loaded_bytes, opcodes))
    operations = waves * sum(_operations(each) for each in opcodes if _kind(each) == "matrix")
    ratio = fetched / operations if operations else None
    return MainLoop({kind: kinds[kind] for kind in _KINDS}, fetched, operations, ratio)


def _kind(opcode: str) -> str:
    return next(kind for kind, starts in _KINDS.items() if opcode.startswith(starts))


def _loaded_bytes(opcode: str) -> int:
    """For each lane."""
    if not (load := _LOAD.match(opcode)):
        return 0
    unit, count, bits = load.groups()
    return int(bits) // 8 if bits else _NAMED_BYTES[unit] * int(count or 1)


def _operations(opcode: str) -> int:
    shape = _SHAPE.search(opcode)
    assert shape is not None
    rows, columns, depth = map(int, shape.groups())
    return 2 * rows * columns * depth
