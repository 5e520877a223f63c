"""Operations on arrays that NumPy lacks, or defines otherwise than the hardware."""

import ml_dtypes
import numpy as np

# The same mnemonics mean other number formats on the two architectures.
FP8 = {
    "gfx942": {"fp8": ml_dtypes.float8_e4m3fnuz, "bf8": ml_dtypes.float8_e5m2fnuz},
    "gfx950": {"fp8": ml_dtypes.float8_e4m3fn, "bf8": ml_dtypes.float8_e5m2},
}


def fma(a, b, c, dtype=np.float32):
    """`a * b + c`, rounded once. The float64 sum is rounded to odd, so narrowing it is safe."""
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    total = product + addend
    taken = total - product
    lost = (product - (total - taken)) + (addend - taken)
    must_move = (lost != 0) & np.isfinite(total) & (total.view(np.int64) & 1 == 0)
    return np.where(must_move, np.nextafter(total, lost * np.inf), total).astype(dtype)


def larger(a, b, choose=np.fmax):
    """With 0 above -0. `choose` decides what becomes of a NaN."""
    return np.where(a == b, np.where(np.signbit(a), b, a), choose(a, b))


def maximum3(a, b, c):
    return larger(larger(a, b, np.maximum), c, np.maximum)


def smaller(a, b, choose=np.fmin):
    return np.where(a == b, np.where(np.signbit(a), a, b), choose(a, b))


def median(a, b, c):
    """With a NaN among them, the least of the others."""
    middle = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
    return np.where(middle != middle, np.fmin(np.fmin(a, b), c), middle)


def transcendental(function):
    """These units know no subnormals. They are correctly rounded here, and within 1 ulp there."""

    def flushed(x):
        return np.where(abs(x) < 2.0**-126, x * np.float32(0), x)

    return lambda x: flushed(function(flushed(x).astype(np.float64)).astype(np.float32))


def saturating(dtype):
    """Conversion from a float: toward zero, and NaN to 0."""
    limits = np.iinfo(dtype)
    return lambda x: np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max).astype(dtype)


def half_toward_zero(x):
    nearest = x.astype(np.float16)
    return np.where(abs(nearest) > abs(x), np.nextafter(nearest, np.float16(0)), nearest)


def halves(low, high):
    """Two arrays of a 16-bit type as one of dwords."""
    return low.view(np.uint16) | high.view(np.uint16).astype(np.uint32) << 16


def select_bytes(high, low, selectors):
    """Selectors 0 to 7 name a byte, 8 to 11 the sign of a half, 12 zeros and the rest ones."""
    both, result = high.astype(np.uint64) << 32 | low, 0
    for position in range(0, 32, 8):
        selector = selectors >> position & 0xFF
        byte = both >> (selector & 7) * 8
        sign = (both >> (selector & 3) * 16 + 15 & 1) * 0xFF
        byte = np.where(selector < 8, byte, np.where(selector < 12, sign, np.uint64(0xFF)))
        result |= np.where(selector == 12, 0, byte.astype(np.uint32) & 0xFF) << position
    return result


def leading_bits(value):
    """How many zeros lead, or copies of the sign if `value` is signed; -1 if that is all of it."""
    rest = np.where(value < 0, ~value, value)
    return np.where(rest == 0, -1, 32 - np.frexp(rest.astype(np.float64))[1]).astype(np.int32)


def bit_field(value, start, width):
    """Sign-extended if `value` is signed."""
    spare = 32 - (width & 31)
    return np.where(spare == 32, 0, value >> (start & 31) << spare >> spare)
