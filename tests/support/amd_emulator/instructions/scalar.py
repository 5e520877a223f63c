"""Scalar arithmetic. An opcode's suffix gives the width and the signedness of its operands."""

import operator

import numpy as np

from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.operands import EXEC

_RELATIONS = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ge", "gt")}
_RELATIONS["lg"] = operator.ne


def _sign_extend(value, bits):
    return value << 64 - bits >> 64 - bits


def _bit_field(value, field, signed):
    width = np.minimum(field >> 16 & 0x7F, 32)
    bits = value >> (field & 31) & (1 << width) - 1
    return _sign_extend(bits, np.maximum(width, 1)) if signed else bits


def _bits(value, count):
    return value[:, None] >> np.arange(count) & 1


_KEEP_SCC = {
    "s_mov_b32": lambda scc, a: a,
    "s_mov_b64": lambda scc, a: a,
    "s_movk_i32": lambda scc, a: _sign_extend(a, 16),
    "s_cselect_b32": np.where,
    "s_cselect_b64": np.where,
    "s_mul_i32": lambda scc, a, b: a * b,
    "s_mulk_i32": lambda scc, a, b: a * _sign_extend(b, 16),
    "s_mul_hi_i32": lambda scc, a, b: a * b >> 32,
    "s_mul_hi_u32": lambda scc, a, b: a * b >> 32,
    "s_brev_b32": lambda scc, a: (_bits(a, 32) << np.arange(31, -1, -1)).sum(1),
    "s_ff1_i32_b64": lambda scc, a: np.where(a == 0, -1, _bits(a, 64).argmax(1)),
    "s_pack_ll_b32_b16": lambda scc, a, b: a & 0xFFFF | (b & 0xFFFF) << 16,
    "s_pack_lh_b32_b16": lambda scc, a, b: a & 0xFFFF | b & 0xFFFF0000,
    "s_bitset0_b32": lambda scc, a, bit: a & ~(1 << (bit & 31)),
    "s_bitset1_b32": lambda scc, a, bit: a | 1 << (bit & 31),
}
_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "nor": lambda a, b: ~(a | b),
    "nand": lambda a, b: ~(a & b),
    "xnor": lambda a, b: ~(a ^ b),
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
}
_SCC_IF_NOT_ZERO = {
    **{f"s_{name}_b{bits}": function for name, function in _LOGIC.items() for bits in (32, 64)},
    "s_not_b32": operator.invert,
    "s_abs_i32": abs,
    "s_lshl_b32": lambda a, shift: a << (shift & 31),
    "s_lshl_b64": lambda a, shift: a << (shift & 63),
    "s_lshr_b32": lambda a, shift: a >> (shift & 31),
    "s_lshr_b64": lambda a, shift: (a.view("u8") >> (shift & 63).view("u8")).view("i8"),
    "s_ashr_i32": lambda a, shift: a >> (shift & 31),
    "s_ashr_i64": lambda a, shift: a >> (shift & 63),
    "s_bfe_u32": lambda a, field: _bit_field(a, field, signed=False),
    "s_bfe_i32": lambda a, field: _bit_field(a, field, signed=True),
    "s_bcnt1_i32_b64": lambda a: _bits(a, 64).sum(1),
}
_SCC_IF_IT_OVERFLOWS = {
    "s_add_i32": lambda scc, a, b: a + b,
    "s_add_u32": lambda scc, a, b: a + b,
    "s_addc_u32": lambda scc, a, b: a + b + scc,
    "s_addk_i32": lambda scc, a, b: a + _sign_extend(b, 16),
    "s_sub_i32": lambda scc, a, b: a - b,
    "s_sub_u32": lambda scc, a, b: a - b,
    "s_subb_u32": lambda scc, a, b: a - b - scc,
    **{f"s_lshl{n}_add_u32": lambda scc, a, b, n=n: (a << n) + b for n in (1, 2, 3, 4)},
}
_READ_THEIR_RESULT = ("s_addk_i32", "s_mulk_i32", "s_bitset0_b32", "s_bitset1_b32")


def _values(waves, inst, sources):
    if inst.opcode in _READ_THEIR_RESULT:
        sources = inst.operands
    dwords, signed = -(-int(inst.opcode[-2:]) // 32), inst.opcode[-3] == "i"
    # The count of a 64-bit shift is one register.
    return [waves.read_scalar(each, getattr(each, "count", dwords), signed) for each in sources]


@models(*_KEEP_SCC)
def _move(waves, inst, result, *sources):
    waves.write_scalar(result, _KEEP_SCC[inst.opcode](waves.scc, *_values(waves, inst, sources)))


@models("s_sext_i32_i8", "s_sext_i32_i16")
def _widen(waves, inst, result, source):
    bits = int(inst.opcode.rpartition("i")[2])
    waves.write_scalar(result, _sign_extend(waves.read_scalar(source, signed=True), bits))


@models(*_SCC_IF_NOT_ZERO)
def _logic(waves, inst, result, *sources):
    waves.write_scalar(result, _SCC_IF_NOT_ZERO[inst.opcode](*_values(waves, inst, sources)))
    waves.scc = waves.read_scalar(result, result.count) != 0


@models(*_SCC_IF_IT_OVERFLOWS)
def _sum(waves, inst, result, *sources):
    exact = _SCC_IF_IT_OVERFLOWS[inst.opcode](waves.scc, *_values(waves, inst, sources))
    waves.write_scalar(result, exact)
    waves.scc = exact != waves.read_scalar(result, signed=inst.opcode.endswith("i32"))


@models("s_min_i32", "s_min_u32", "s_max_i32", "s_max_u32")
def _extreme(waves, inst, result, *sources):
    a, b = _values(waves, inst, sources)
    waves.scc = a < b if "min" in inst.opcode else a > b
    waves.write_scalar(result, np.where(waves.scc, a, b))


@models(
    *(f"s_cmp{k}_{name}_{kind}32" for k in ("", "k") for name in _RELATIONS for kind in "iu"),
    *("s_cmp_eq_u64", "s_cmp_lg_u64"),
)
def _compare(waves, inst, *sources):
    _, form, relation, kind = inst.opcode.split("_")
    a, b = _values(waves, inst, sources)
    if form == "cmpk":
        b = _sign_extend(b, 16) if kind == "i32" else b & 0xFFFF
    waves.scc = _RELATIONS[relation](a, b)


@models("s_bitcmp0_b32", "s_bitcmp1_b32")
def _test_bit(waves, inst, *sources):
    value, bit = _values(waves, inst, sources)
    waves.scc = value >> (bit & 31) & 1 == inst.opcode.startswith("s_bitcmp1")


@models(*(f"s_{name}_saveexec_b64" for name in _LOGIC))
def _save_exec(waves, inst, saved, source):
    before = waves.read_scalar(EXEC, 2)
    after = _LOGIC[inst.opcode.split("_")[1]](waves.read_scalar(source, 2), before)
    waves.write_scalar(saved, before)
    waves.write_scalar(EXEC, after)
    waves.scc = after != 0
