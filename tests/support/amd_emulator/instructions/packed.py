"""Instructions that work on two values at once, or choose among the parts of a register."""

import operator

import numpy as np

from tests.support.amd_emulator.errors import require
from tests.support.amd_emulator.instructions.arithmetic import FP8, fma, halves, larger, maximum3
from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.instructions.sources import TYPES, source, write_result
from tests.support.amd_emulator.operands import Register

_U16, _F16, _F32 = TYPES["u16"], TYPES["f16"], TYPES["f32"]
_PAIRWISE = {"v_pk_add_f32": operator.add, "v_pk_mul_f32": operator.mul, "v_pk_fma_f32": fma}
_PAIRWISE |= {"v_pk_add_f16": operator.add, "v_pk_mul_f16": operator.mul}
_PAIRWISE |= {"v_pk_add_u16": operator.add, "v_pk_lshlrev_b16": lambda by, a: a << (by & 15)}
_PAIRWISE |= {"v_pk_lshrrev_b16": lambda by, a: a >> (by & 15), "v_pk_max_f16": larger}
_PAIRWISE |= {"v_pk_maximum3_f16": maximum3}


def _element(waves, operand, index, dtype=_F32):
    if not isinstance(operand, Register):
        require(index == 0 or operand == 0, "the upper half of a constant")
        return source(waves, operand, dtype)
    require(operand.count == dtype.itemsize // 2 and operand.is_bare, f"{operand} as a pair")
    if dtype.itemsize == 2:
        return source(waves, operand, dtype, f"WORD_{index}")
    return source(waves, operand.dword(index), dtype)


@models(*_PAIRWISE, modifiers=("op_sel", "op_sel_hi", "neg_lo", "neg_hi"))
def _pairwise(waves, inst, result, *operands):
    dtype, results = TYPES[inst.opcode[-3:]], []
    for select, default, negate in (("op_sel", 0, "neg_lo"), ("op_sel_hi", 1, "neg_hi")):
        picks = inst.modifiers.get(select, [default] * 3)
        signs = inst.modifiers.get(negate, [0] * 3)
        values = [_element(waves, each, picks[i], dtype) for i, each in enumerate(operands)]
        values = [-value if signs[i] else value for i, value in enumerate(values)]
        results.append(_PAIRWISE[inst.opcode](*values))
    is_half = dtype.itemsize == 2
    waves.write(result, halves(*results) if is_half else np.stack(results).view(np.uint32))


@models("v_dot2c_f32_f16")
def _add_dot_product(waves, inst, result, a, b):
    products = (
        _element(waves, a, half, _F16).astype(float) * _element(waves, b, half, _F16)
        for half in range(2)
    )
    write_result(waves, inst, result, sum(products, source(waves, result, _F32)).astype(_F32))


@models("v_pk_mov_b32", modifiers=("op_sel",))
def _move_pair(waves, inst, result, *operands):
    picks = zip(operands, inst.modifiers.get("op_sel", [0, 0]), strict=True)
    waves.write(result, np.stack([_element(waves, *each) for each in picks]).view(np.uint32))


@models("v_fma_mix_f32", "v_fma_mixlo_f16", "v_fma_mixhi_f16", modifiers=("op_sel", "op_sel_hi"))
def _mixed_fma(waves, inst, result, *operands):
    """op_sel_hi says which operands are float16, and op_sel in which half each of those lies."""
    is_half, half = (inst.modifiers.get(name, [0] * 3) for name in ("op_sel_hi", "op_sel"))
    values = [
        source(waves, each, _F16, f"WORD_{half[index]}")
        if is_half[index]
        else source(waves, each, _F32)
        for index, each in enumerate(operands)
    ]
    field = {"v_fma_mixlo_f16": "WORD_0", "v_fma_mixhi_f16": "WORD_1"}.get(inst.opcode)
    write_result(waves, inst, result, fma(*values, _F16 if field else _F32), field=field)


def _widen_pair(waves, inst, result, operand, field):
    codes, format = source(waves, operand, _U16, field), FP8[waves.kernel.arch][inst.opcode[-3:]]
    pair = [each.astype(np.uint8).view(format).astype(_F32) for each in (codes, codes >> 8)]
    waves.write(result, np.stack(pair).view(np.uint32))


@models("v_cvt_pk_f32_fp8", "v_cvt_pk_f32_bf8", encodings=("sdwa",))
def _widen_fp8(waves, inst, result, codes):
    _widen_pair(waves, inst, result, codes, inst.modifiers.get("src0_sel", "WORD_0"))


@models("v_cvt_scalef32_pk_f32_fp8", "v_cvt_scalef32_pk_f32_bf8", modifiers=("op_sel",))
def _widen_scaled_fp8(waves, inst, result, codes, scale):
    half, *others = inst.modifiers.get("op_sel", [0])
    require(scale == 1.0 and not any(others), "this scale or op_sel")
    _widen_pair(waves, inst, result, codes, f"WORD_{half}")
