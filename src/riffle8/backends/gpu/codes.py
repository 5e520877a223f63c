"""Device functions between float32 values and 8-bit codes, for Triton and Gluon kernels alike."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from riffle8.compat.triton_launch import target_arch
from riffle8.formats import FORMATS, SMALLEST_AMAX, Format
from riffle8.hardware import Capabilities
from riffle8.problem import QuantizeProblem

_SMALLEST_AMAX = tl.constexpr(SMALLEST_AMAX)
_KEEP_NAN = tl.constexpr(tl.PropagateNan.ALL)


def is_native(dtype: torch.dtype, hardware: Capabilities) -> bool:
    """Whether Triton has a type for these elements there. The rest travel as bytes."""
    format = FORMATS.get(dtype)
    if format is None or not format.is_float:
        return True
    return hardware.fp8 is not None and format.is_fnuz == hardware.fnuz


def element_type(dtype: torch.dtype, hardware: Capabilities) -> torch.dtype:
    return dtype if is_native(dtype, hardware) else torch.uint8


@dataclass(frozen=True)
class Encoding:
    """The constants of `encode`."""

    format: Format
    lowest: float
    highest: float
    by_hardware: bool
    clamps: bool  # a scale that came from the block's own maximum needs no clamp
    exact: bool  # else the quotient may be off by a rounding

    @staticmethod
    def of(problem: QuantizeProblem, *, exact: bool = True) -> "Encoding":
        # Only from sm_90 on does Triton round float32 to FP8 once, and not through float16.
        hardware, format = problem.hardware, problem.format
        by_hardware = hardware.dependent_launch and is_native(format.dtype, hardware)
        clamps = problem.amax_limit or problem.scaling != "computed"
        return Encoding(format, *problem.bounds, by_hardware, clamps, exact)


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    # tl.max and a bare tl.maximum drop a NaN, which must reach the scale.
    return tl.maximum(a, b, propagate_nan=_KEEP_NAN)


@triton.jit
def smaller(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=_KEEP_NAN)


@triton.jit
def clamp(x: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    return smaller(larger(x, lowest), highest)


@triton.jit
def scale_for(amax: tl.tensor, amax_limit: tl.tensor, QMAX: tl.constexpr) -> tl.tensor:
    """amax_limit may be None."""
    if amax_limit is not None:
        amax = smaller(amax, amax_limit)
    return tl.div_rn(larger(amax, _SMALLEST_AMAX), QMAX)


@triton.jit
def _divide(
    x: tl.tensor, scale: tl.tensor, REACH: tl.constexpr, ENCODING: tl.constexpr
) -> tl.tensor:
    """`x / scale` for the cost of one true division a scale, held to REACH times the bounds."""
    # Bring the scale near 1 by a power of two, so that no step below overflows or underflows.
    exponent = tl.minimum(scale.to(tl.int32, bitcast=True) & 0x7F800000, 0x7E800000)
    unit = (0x7F000000 - exponent).to(tl.float32, bitcast=True)
    is_infinite = scale == float("inf")
    scale = tl.where(is_infinite, 1.0, scale * unit)
    x = x * tl.where(is_infinite, 0.0, unit)
    if ENCODING.clamps:
        x = clamp(x, scale * (REACH * ENCODING.lowest), scale * (REACH * ENCODING.highest))

    # Markstein's iteration: the first correction makes the quotient faithful, the second exact.
    # The excess is taken this way round so that a negative zero keeps its sign.
    reciprocal = tl.div_rn(1.0, scale)
    quotient = x * reciprocal
    if ENCODING.exact:
        for _ in tl.static_range(2):
            excess = tl.fma(quotient, scale, x * -1.0)
            quotient = tl.fma(excess, reciprocal * -1.0, quotient)
    return quotient


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """As an int32; 0 for NaN. Adding 1.5 * 2**23 leaves the integer in the mantissa's low bits."""
    return tl.where(x == x, x + 12582912.0, 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def encode(x: tl.tensor, scale: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    """The code nearest to `x / scale`, as a uint8."""
    return _code(_divide(x, scale, 1, ENCODING), ENCODING)


@triton.jit
def encode_shifted(
    x: tl.tensor, scale: tl.tensor, zero_point: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    code = round_to_even(_divide(x, scale, 4, ENCODING)) + zero_point
    return tl.minimum(tl.maximum(code, -128), 127).to(tl.uint8)


@triton.jit
def encode_stochastically(
    x: tl.tensor, scale: tl.tensor, noise: tl.tensor, ENCODING: tl.constexpr
) -> tl.tensor:
    FORMAT: tl.constexpr = ENCODING.format
    y = clamp(_divide(x, scale, 2, ENCODING), ENCODING.lowest, ENCODING.highest)
    spacing, steps = 1.0, tl.abs(y)
    if FORMAT.is_float:
        exponent = tl.maximum((y.to(tl.int32, bitcast=True) >> 23) & 0xFF, 128 - FORMAT.bias)
        exponent -= FORMAT.mantissa_bits
        spacing = (exponent << 23).to(tl.float32, bitcast=True)
        steps *= ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    below = tl.floor(steps)
    magnitude = tl.where(noise < steps - below, below + 1.0, below) * spacing
    return _code(tl.where(y.to(tl.int32, bitcast=True) < 0, magnitude * -1.0, magnitude), ENCODING)


@triton.jit
def _code(y: tl.tensor, ENCODING: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = ENCODING.format
    if not FORMAT.is_float:
        code = round_to_even(y).to(tl.uint8)
    elif ENCODING.by_hardware:
        code = y.to(tl.float8e4nv if FORMAT.mantissa_bits == 3 else tl.float8e5)
        code = code.to(tl.uint8, bitcast=True)
    else:
        code = _round_to_fp8(y, FORMAT)
    return code


@triton.jit
def _round_to_fp8(y: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    bits = y.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    rounded = magnitude + ((1 << (DROPPED - 1)) - 1) + ((magnitude >> DROPPED) & 1)
    normal = (rounded >> DROPPED) - ((127 - FORMAT.bias) << FORMAT.mantissa_bits)
    # Beside this number, float32's spacing is that of the format's subnormals.
    ANCHOR: tl.constexpr = 2.0 ** (DROPPED + 1 - FORMAT.bias)
    subnormal = (tl.abs(y) + ANCHOR).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(tl.abs(y) < 2.0 ** (1 - FORMAT.bias), subnormal, normal)
    sign = (bits >> 24) & 0x80
    if FORMAT.is_fnuz:
        sign = tl.where(code == 0, 0, sign)
    return tl.where(y == y, code | sign, FORMAT.nan_code).to(tl.uint8)


@triton.constexpr_function
def _is_amd(arch: str) -> bool:
    return arch.startswith("gfx")


@triton.jit
def widen(codes: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Codes as floats. float16 and bfloat16 each hold every 8-bit value exactly."""
    # For AMD, Triton 3.6 converts FP8 to 16 bits as suits the first GPU that a process compiled
    # for, which can lose a NaN or end the process. Only CDNA's way to float32 is spared that.
    IS_CDNA: tl.constexpr = target_arch() == "gfx942" or target_arch() == "gfx950"
    if codes.dtype.is_fp8() and _is_amd(target_arch()) and not IS_CDNA:
        codes = codes.to(tl.uint8, bitcast=True)
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.int32)
        magnitude = bits & 0x7F
        # In float32's fields the byte reads as its value, but for the difference of the biases.
        shifted = (magnitude << (23 - FORMAT.mantissa_bits)) | ((bits & 0x80) << 24)
        values = shifted.to(tl.float32, bitcast=True) * 2.0 ** (127 - FORMAT.bias)
        if FORMAT.is_fnuz:
            values = tl.where(bits == 0x80, float("nan"), values)
        elif FORMAT.has_infinity:
            values = tl.where(magnitude == 0x7C, values * float("inf"), values)
            values = tl.where(magnitude > 0x7C, float("nan"), values)
        else:
            values = tl.where(magnitude == 0x7F, float("nan"), values)
    elif codes.dtype.is_fp8():
        values = codes.to(tl.float32 if IS_CDNA else tl.float16)
    elif codes.dtype == tl.int8:
        # The inverse of `round_to_even`. A conversion instruction runs at an eighth of this rate.
        values = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0
    else:
        values = codes
    return values.to(DTYPE)
