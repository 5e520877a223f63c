"""The matrix instructions. Products are summed in float64 and rounded once."""

import re

import ml_dtypes
import numpy as np

from tests.support.amd_emulator.errors import require
from tests.support.amd_emulator.instructions.arithmetic import FP8
from tests.support.amd_emulator.instructions.registry import models
from tests.support.amd_emulator.operands import Register
from tests.support.amd_emulator.waves import LANES

_FP8_PAIRS = ("fp8_fp8", "fp8_bf8", "bf8_fp8", "bf8_bf8")
_ON_BOTH = [
    *(f"f32_{shape}_{pair}" for shape in ("16x16x32", "32x32x16") for pair in _FP8_PAIRS),
    *(f"f32_{shape}_{kind}" for shape in ("16x16x16", "32x32x8") for kind in ("f16", "bf16")),
    *("i32_16x16x32_i8", "i32_32x32x16_i8", "f32_16x16x4_f32", "f32_32x32x2_f32"),
]
_ON_GFX950 = [
    *(f"f32_{shape}_{kind}" for shape in ("16x16x32", "32x32x16") for kind in ("f16", "bf16")),
    *("i32_16x16x64_i8", "i32_32x32x32_i8"),
]
_NAMED_FORMATS = ("f32_16x16x128_f8f6f4", "f32_32x32x64_f8f6f4")
_ELEMENTS = {"i8": np.int8, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}


def _matrix(waves, operand, kind, size, depth):
    """`[waves, size, depth]`. Lane i + size * g holds the g-th part of row i of A, or column of B.

    Which k an element stands for does not matter, since both operands agree on it.
    """
    dtype = np.dtype(_ELEMENTS.get(kind) or FP8[waves.kernel.arch][kind])
    words = waves.read(operand, size * depth * dtype.itemsize // (4 * LANES))
    by_row = words.reshape(len(words), len(waves), -1, size).transpose(1, 3, 2, 0)
    elements = np.ascontiguousarray(by_row).view(dtype).reshape(len(waves), size, depth)
    if dtype.itemsize == 1:  # a table is many times faster than the conversion
        return np.arange(256, dtype=np.uint8).view(dtype).astype(float)[elements.view(np.uint8)]
    return elements.astype(float)


def _multiply_add(waves, inst, result, a, b, c, kinds):
    size, depth = map(int, re.search(r"_(\d+)x\d+x(\d+)_", inst.opcode).groups())
    require(isinstance(c, Register) or c == 0, "a constant sum other than 0")
    product = (
        _matrix(waves, a, kinds[0], size, depth) @ _matrix(waves, b, kinds[-1], size, depth).mT
    )
    # A lane holds one column. Rows come in fours, dealt to the groups of lanes in turn.
    in_fours = product.reshape(len(waves), -1, LANES // size, 4, size)
    product = in_fours.transpose(1, 3, 0, 2, 4).reshape(-1, len(waves), LANES)
    before = waves.read(c, len(product))
    if kinds[0] == "i8":
        sums = before + product.astype(np.int32).view(np.uint32)
    else:
        sums = (before.view(np.float32) + product).astype(np.float32).view(np.uint32)
    waves.write(result, sums, lanes=True)  # whatever EXEC says
    waves.trace.loads_in_flight.add(len(waves.queues["vmem"]))


@models(*(f"v_mfma_{name}" for name in _ON_BOTH + _ON_GFX950))
def _mfma(waves, inst, *operands):
    require(waves.kernel.arch == "gfx950" or inst.opcode[7:] in _ON_BOTH, "this opcode on gfx942")
    _multiply_add(waves, inst, *operands, inst.opcode.split("_")[4:])


@models(*(f"v_mfma_{name}" for name in _NAMED_FORMATS), modifiers=("cbsz", "blgp"))
@models(
    *(f"v_mfma_scale_{name}" for name in _NAMED_FORMATS), modifiers=("cbsz", "blgp", "op_sel_hi")
)
def _mfma_with_formats(waves, inst, result, a, b, c, *scales):
    """cbsz and blgp name the formats of A and B. A scale is a power of two, with a bias of 127."""
    require(waves.kernel.arch == "gfx950", "this opcode on gfx942")
    require(not any(inst.modifiers.get("op_sel_hi", ())), "a scale outside the lowest byte")
    for scale in scales:
        is_one = isinstance(scale, Register) and (waves.read(scale) & 0xFF == 127).all()
        require(is_one, "a scale other than 1")
    formats = [inst.modifiers.get(name, 0) for name in ("cbsz", "blgp")]
    require(max(formats) <= 1, "a format narrower than 8 bits")
    _multiply_add(waves, inst, result, a, b, c, [("fp8", "bf8")[each] for each in formats])
