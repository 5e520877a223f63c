"""What one token's attention does differently over INT8 keys and values.

A query becomes two INT8 rows, of its high and its low bits, so keys meet it as they lie in memory.
Values are read in pairs, as shared memory transposes only 16-bit elements for a matrix instruction.
The even ones and the odd ones are widened to float16, and each half has float32 sums of its own.
"""

import triton
import triton.language as tl

from riffle8.backends.gpu.codes import encode, larger, round_to_even, scale_for
from riffle8.backends.gpu.rotation import rotate_runs


@triton.jit
def rotate_heads(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    lane = tl.broadcast_to(tl.arange(0, C.turning.lanes)[None, :], x.shape)
    return rotate_runs(x, lane, C.rotated_lanes, C.turning.heads.head_size)


@triton.jit
def encode_head(x: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Its codes, and their scale."""
    scale = scale_for(tl.reduce(tl.abs(x), 1, larger, keep_dims=True), None, 127.0)
    return encode(x, scale, C.encoding).to(tl.int8, bitcast=True), scale


@triton.jit
def split_queries(q: tl.tensor) -> tl.tuple:
    """`high`, `low` and `unit`, such that q is `(128 * high + low) * unit` to 15 bits."""
    step = scale_for(tl.reduce(tl.abs(q), 1, larger, keep_dims=True), None, 127.0)
    steps = q * (1 / step)
    high = round_to_even(steps)
    return high.to(tl.int8), round_to_even((steps - high) * 128).to(tl.int8), step / 128


@triton.jit
def key_products(q: tl.tuple, keys: tl.tensor, key_scales: tl.tensor) -> tl.tensor:
    high, low, unit = q
    sums = tl.dot(high, keys.T, out_dtype=tl.int32) * 128
    sums = tl.dot(low, keys.T, sums, out_dtype=tl.int32)
    return sums.to(tl.float32) * key_scales[None, :] * unit


@triton.jit
def exponent_of(scale: tl.tensor) -> tl.tensor:
    """Its logarithm, rounded down."""
    biased = (
        scale.to(tl.int32, bitcast=True) >> 23
    ) | 0x4B400000  # that many more than 1.5 * 2**23
    return biased.to(tl.float32, bitcast=True) - (12582912.0 + 127)


@triton.jit
def widen_pairs(pairs: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """The low bytes and the high bytes of int16s, as float16.

    Under the exponent 0x64, a byte u reads 1024 + u. Here u is the code plus 128.
    """
    if C.is_ptx:  # two at a time, which the compiler does not find
        low, high = tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high, excess;
            mov.b32 excess, 0x64806480;
            lop3.b32 low, $2, 0x00FF00FF, excess, 0x6A;
            shr.u32 high, $2, 8;
            lop3.b32 high, high, 0x00FF00FF, excess, 0x6A;
            sub.f16x2 $0, low, excess;
            sub.f16x2 $1, high, excess;
            }""",
            "=r,=r,r",
            [pairs],
            (tl.float16, tl.float16),
            is_pure=True,
            pack=2,
        )
    else:
        low = ((pairs & 0xFF) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
        high = ((pairs >> 8 & 0xFF) ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    return low, high
