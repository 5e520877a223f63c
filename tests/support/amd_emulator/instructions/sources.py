"""How a vector instruction's operands are read and its result written: types, SDWA and DPP."""

import numpy as np

from tests.support.amd_emulator.errors import require
from tests.support.amd_emulator.operands import Register
from tests.support.amd_emulator.waves import LANE, LANES

TYPES = {
    f"{kind}{bits}": np.dtype(f"{'u' if kind == 'b' else kind}{bits // 8}")
    for kind in "buif"
    for bits in (16, 32, 64)
}
_FIELDS = {"DWORD": (0, 32), "WORD_0": (0, 16), "WORD_1": (16, 16)}
_FIELDS |= {f"BYTE_{index}": (8 * index, 8) for index in range(4)}


def source(waves, operand, dtype, field="DWORD"):
    """`[waves, 64]` values of `dtype`."""
    if dtype.itemsize == 8:
        require(not isinstance(operand, Register) or operand.is_bare, f"{operand} in 64 bits")
        low, high = waves.read(operand, 2)
        return (high.astype(np.uint64) << 32 | low).view(dtype)
    if isinstance(operand, float) and dtype.itemsize == 2:
        require(dtype.kind == "f", "a float constant as a 16-bit integer")
        return np.full((len(waves), LANES), operand, dtype)

    (bits,), (start, width) = waves.read(operand), _FIELDS[field]
    if width < 32:
        extended = bits.view(np.int32) if getattr(operand, "sign_extended", False) else bits
        bits = (extended << 32 - start - width >> 32 - width).view(np.uint32)
    values = (bits.astype(np.uint16) if dtype.itemsize == 2 else bits).view(dtype)
    if isinstance(operand, Register) and (operand.absolute or operand.negated):
        require(dtype.kind == "f", "a sign modifier on an integer")
        values = abs(values) if operand.absolute else values
        values = -values if operand.negated else values
    return values


def sources(waves, inst, operands, dtypes):
    """The values of `operands`, and the lanes that write a result: None for the active ones."""
    values = [
        source(waves, operand, dtype, inst.modifiers.get(f"src{index}_sel", "DWORD"))
        for index, (operand, dtype) in enumerate(zip(operands, dtypes, strict=True))
    ]
    if inst.encoding != "dpp":
        return values, None
    origin, exists = _dpp_pattern(inst.modifiers)
    readable = exists & waves.active[:, origin % LANES]
    values[0] = np.where(readable, values[0][:, origin % LANES], 0)
    rows, banks = inst.modifiers["row_mask"], inst.modifiers["bank_mask"]
    enabled = (rows >> LANE // 16) & (banks >> LANE // 4 % 4) & 1 == 1
    return values, waves.active & enabled & (readable | ("bound_ctrl" in inst.modifiers))


def _dpp_pattern(modifiers):
    """The lane that each lane reads, and whether there is one."""
    in_row = LANE % 16
    if pattern := modifiers.get("quad_perm"):
        return LANE - LANE % 4 + np.array(pattern)[LANE % 4], True
    if count := modifiers.get("row_shl"):
        return LANE + count, in_row + count < 16
    if count := modifiers.get("row_shr"):
        return LANE - count, in_row >= count
    if count := modifiers.get("row_ror"):
        return LANE - in_row + (in_row - count) % 16, True
    if "row_mirror" in modifiers:
        return LANE ^ 15, True
    if "row_half_mirror" in modifiers:
        return LANE ^ 7, True
    if "wave_shl" in modifiers:
        return LANE + 1, LANE < LANES - 1
    if modifiers["row_bcast"] == 15:
        return LANE - in_row - 1, LANE >= 16
    return np.full(LANES, 31), LANE >= 32


def write_result(waves, inst, register, values, lanes=None, field=None):
    """A 16-bit result clears the upper half, unless `field` names the half that it goes to."""
    bits = values.view(f"u{values.itemsize}")
    if values.itemsize == 8:
        return waves.write(register, np.stack([bits, bits >> 32]).astype(np.uint32), lanes)
    require(register.count == 1, f"one dword for {register}")
    unused = "UNUSED_PRESERVE" if field else inst.modifiers.get("dst_unused", "UNUSED_PAD")
    require(unused != "UNUSED_SEXT", unused)
    start, width = _FIELDS[field or inst.modifiers.get("dst_sel", "DWORD")]
    if width < 32:
        mask = np.uint32((1 << width) - 1 << start)
        bits = bits.astype(np.uint32) << start & mask
        if unused == "UNUSED_PRESERVE":
            bits |= waves.read(register)[0] & ~mask
    waves.write(register, bits, lanes)
