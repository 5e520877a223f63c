"""Vector arithmetic, in which each lane gives one result from its own operands."""

import operator

import ml_dtypes
import numpy as np

from tests.support.amd_emulator.instructions.arithmetic import (
    bit_field,
    fma,
    half_toward_zero,
    halves,
    larger,
    leading_bits,
    maximum3,
    median,
    saturating,
    select_bytes,
    smaller,
    transcendental,
)
from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.instructions.sources import TYPES, source, sources, write_result

_U32, _U64, _F32 = TYPES["u32"], TYPES["u64"], TYPES["f32"]


def _high_product(a, b):
    return (a.astype(np.int64) * b >> 32).astype(np.uint32)


def _product_24(a, b):
    return (a << 8 >> 8) * (b << 8 >> 8)


def _packed_as(dtype):
    return lambda low, high: halves(low.astype(dtype), high.astype(dtype))


# The last part of an opcode is the type of its sources.
_OPERATIONS = {
    "mov_b32 mov_b64 accvgpr_mov_b32 accvgpr_read_b32 accvgpr_write_b32": lambda a: a,
    "add_u16 add_u32 add_f16 add_f32": operator.add,
    "sub_u16 sub_f16 sub_f32": operator.sub,
    "subrev_u32 subrev_f32": lambda a, b: b - a,
    "mul_lo_u16 mul_lo_u32 mul_f16 mul_f32": operator.mul,
    "mul_hi_u32 mul_hi_i32": _high_product,
    "mul_u32_u24 mul_i32_i24": _product_24,
    "mad_u32_u24 mad_i32_i24": lambda a, b, c: _product_24(a, b) + c,
    "add3_u32": lambda a, b, c: a + b + c,
    "min_u16 min_u32 min_i32": np.minimum,
    "max_u16 max_u32 max_i32": np.maximum,
    "max3_u32 max3_i32": lambda a, b, c: np.maximum(np.maximum(a, b), c),
    "med3_i32 med3_f32": median,
    "not_b32": operator.invert,
    "and_b32": operator.and_,
    "or_b32": operator.or_,
    "xor_b32": operator.xor,
    "or3_b32": lambda a, b, c: a | b | c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "xad_u32": lambda a, b, c: (a ^ b) + c,
    "bfi_b32": lambda mask, a, b: mask & a | ~mask & b,
    "bfe_u32 bfe_i32": bit_field,
    "bfrev_b32": lambda a: sum((a >> bit & 1) << 31 - bit for bit in range(32)),
    "ffbh_u32 ffbh_i32": leading_bits,
    "perm_b32": select_bytes,
    "alignbit_b32": lambda a, b, by: ((a.astype(_U64) << 32 | b) >> (by & 31)).astype(_U32),
    "lshlrev_b16 lshlrev_b32 lshlrev_b64": lambda by, a: a << (by & 8 * a.itemsize - 1),
    "lshrrev_b16 lshrrev_b32 lshrrev_b64": lambda by, a: a >> (by & 8 * a.itemsize - 1),
    "ashrrev_i16 ashrrev_i32 ashrrev_i64": lambda by, a: a >> (by & 8 * a.itemsize - 1),
    "lshl_add_u32": lambda a, by, b: (a << (by & 31)) + b,
    "lshl_add_u64": lambda a, by, b: (a << (by & 7)) + b,
    "lshl_or_b32": lambda a, by, b: a << (by & 31) | b,
    "add_lshl_u32": lambda a, b, by: a + b << (by & 31),
    "fma_f32 fmac_f32 fmamk_f32 fmaak_f32": fma,
    "min_f32": smaller,
    "max_f16 max_f32": larger,
    "max3_f32": lambda a, b, c: larger(larger(a, b), c),
    "minimum3_f32": lambda a, b, c: smaller(smaller(a, b, np.minimum), c, np.minimum),
    "maximum3_f32": maximum3,
    "floor_f32": np.floor,
    "trunc_f32": np.trunc,
    "ldexp_f32": np.ldexp,
    "rcp_f32 rcp_iflag_f32": transcendental(np.reciprocal),
    "rsq_f32": transcendental(lambda x: x**-0.5),
    "exp_f32": transcendental(np.exp2),
    "log_f32": transcendental(np.log2),
    "cvt_f32_i32 cvt_f32_u32 cvt_f32_f16 cvt_f32_f64": lambda a: a.astype(np.float32),
    "cvt_f16_f32 cvt_f16_i16": lambda a: a.astype(np.float16),
    "cvt_u32_f32": saturating(np.uint32),
    "cvt_i32_f32": saturating(np.int32),
    "cvt_pk_f16_f32": _packed_as(np.float16),
    "cvt_pkrtz_f16_f32": lambda low, high: halves(half_toward_zero(low), half_toward_zero(high)),
    "cvt_pk_bf16_f32": _packed_as(ml_dtypes.bfloat16),
    "pack_b32_f16": halves,
    # Division is a sequence from div_scale to div_fixup, which the ISA defines to give the IEEE
    # quotient. That is modelled as a whole: its last instruction is given both operands.
    "div_fixup_f32": lambda estimate, denominator, numerator: numerator / denominator,
    "div_fmas_f32": lambda a, b, c: a * b + c,
}
_FUNCTIONS = {f"v_{name}": each for names, each in _OPERATIONS.items() for name in names.split()}
_MIXED_TYPES = {
    "v_lshlrev_b64": ("u32", "u64"),
    "v_lshrrev_b64": ("u32", "u64"),
    "v_ashrrev_i64": ("i32", "i64"),
    "v_lshl_add_u64": ("u64", "u32", "u64"),
    "v_ldexp_f32": ("f32", "i32"),
}


def _source_types(opcode, count):
    names = _MIXED_TYPES.get(opcode, [opcode[-3:].replace("24", "32")] * count)
    return [TYPES[name] for name in names]


@models(*_FUNCTIONS, encodings=("sdwa", "dpp"))
def _operate(waves, inst, result, *operands):
    if inst.opcode == "v_fmac_f32":
        operands = (*operands, result)
    values, lanes = sources(waves, inst, operands, _source_types(inst.opcode, len(operands)))
    write_result(waves, inst, result, _FUNCTIONS[inst.opcode](*values), lanes)


@models("v_sub_u32", modifiers=("clamp",), encodings=("sdwa", "dpp"))
def _subtract(waves, inst, result, *operands):
    (a, b), lanes = sources(waves, inst, operands, [_U32] * 2)
    difference = a - (np.minimum(a, b) if "clamp" in inst.modifiers else b)
    write_result(waves, inst, result, difference, lanes)


@models("v_div_scale_f32")
def _begin_division(waves, inst, result, rescaled, value, denominator, numerator):
    values, _ = sources(waves, inst, (value, denominator, numerator), [_F32] * 3)
    write_result(waves, inst, result, values[0])
    waves.write_scalar(rescaled, 0)


@models("v_cndmask_b32", encodings=("sdwa",))
def _select(waves, inst, result, if_clear, if_set, condition):
    (if_clear, if_set), _ = sources(waves, inst, (if_clear, if_set), [_F32] * 2)
    write_result(waves, inst, result, np.where(waves.read_mask(condition), if_set, if_clear))


@models("v_bitop3_b16", "v_bitop3_b32", modifiers=("bitop3",))
def _truth_table(waves, inst, result, *operands):
    (a, b, c), _ = sources(waves, inst, operands, _source_types(inst.opcode, 3))
    bits = np.zeros_like(a)
    for row in range(8):
        if inst.modifiers["bitop3"] >> row & 1:
            bits |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    write_result(waves, inst, result, bits, field="WORD_0" if bits.itemsize == 2 else None)


_WITH_CARRY = {
    "v_add_co_u32": lambda a, b, carry: a + b,
    "v_addc_co_u32": lambda a, b, carry: a + b + carry,
    "v_sub_co_u32": lambda a, b, borrow: a - b,
    "v_subb_co_u32": lambda a, b, borrow: a - b - borrow,
    "v_subrev_co_u32": lambda a, b, borrow: b - a,
    "v_subbrev_co_u32": lambda a, b, borrow: b - a - borrow,
}


@models(*_WITH_CARRY)
def _add_with_carry(waves, inst, result, carry_out, a, b, carry_in=0):
    a, b = (source(waves, each, _U32).astype(np.int64) for each in (a, b))
    exact = _WITH_CARRY[inst.opcode](a, b, waves.read_mask(carry_in))
    write_result(waves, inst, result, exact.astype(_U32))
    waves.write_mask(carry_out, exact >> 32 != 0)


@models("v_mad_u64_u32", "v_mad_i64_i32")
def _wide_multiply_add(waves, inst, result, carry_out, a, b, addend):
    narrow, wide = TYPES[inst.opcode[-3:]], TYPES[inst.opcode[6:9]]
    product = source(waves, a, narrow).astype(wide) * source(waves, b, narrow)
    addend = source(waves, addend, wide)
    # The carry is bit 64 of the exact sum, and so the top bit of half of it.
    half = (product >> 1) + (addend >> 1) + (product & addend & 1)
    write_result(waves, inst, result, product + addend)
    waves.write_mask(carry_out, half >> 63 != 0)


_ORDER = {name: getattr(operator, name) for name in ("lt", "le", "eq", "ge", "gt")}
_INTEGER_RELATIONS = _ORDER | {"ne": operator.ne}
_FLOAT_RELATIONS = (
    _ORDER
    | {f"n{name}": lambda a, b, holds=holds: ~holds(a, b) for name, holds in _ORDER.items()}
    | {"o": lambda a, b: (a == a) & (b == b), "u": lambda a, b: (a != a) | (b != b)}
)
_COMPARISONS = {
    f"v_cmp_{name}_{kind}": relation
    for kinds, relations in (
        ("i16 u16 i32 u32 i64 u64", _INTEGER_RELATIONS),
        ("f16 f32", _FLOAT_RELATIONS),
    )
    for kind in kinds.split()
    for name, relation in relations.items()
}


@models(*_COMPARISONS, encodings=("sdwa",))
def _compare(waves, inst, result, *operands):
    values, _ = sources(waves, inst, operands, _source_types(inst.opcode, 2))
    waves.write_mask(result, _COMPARISONS[inst.opcode](*values))


@models("v_cmp_class_f32")
def _classify(waves, inst, result, value, classes):
    x, size = source(waves, value, _F32), abs(source(waves, value, _F32))
    above_zero = (size > 0) * 1 + (size >= 2.0**-126) + np.isinf(x)
    is_quiet = x.view(_U32) >> 22 & 1
    kind = np.where(x != x, is_quiet, np.where(np.signbit(x), 5 - above_zero, 6 + above_zero))
    waves.write_mask(result, source(waves, classes, _U32) >> kind & 1 == 1)
