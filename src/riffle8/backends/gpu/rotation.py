"""Rotating runs of 64 in registers, for Triton and Gluon kernels alike.

Six rounds of sums and differences give the reference's bits. A product on the tensor cores would
take a row through shared memory twice, and a float32 row through the cores twice as well.
"""

import triton
import triton.language as tl

from riffle8.problem import QuantizeProblem

RUN = 64
_RUN = tl.constexpr(RUN)


def declines_rotation(problem: QuantizeProblem) -> str | None:
    if problem.rotated_columns and problem.block_columns % RUN and problem.groups_per_row > 1:
        return f"rotates only where scales span whole runs of {RUN}"
    return None


@triton.jit
def _differing_bits(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a ^ b


@triton.jit
def rotate_runs(
    x: tl.tensor, column: tl.tensor, ROTATED: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """For a float32 tile of whole runs. Of a row's COLUMNS, the first ROTATED are rotated.

    column: each element's place in its row, in x's shape and layout.
    """
    if ROTATED > 0:
        SHAPE: tl.constexpr = x.shape
        CUBE: tl.constexpr = [x.numel // _RUN, 2, 2, 2, 2, 2, 2]
        before, column = x.reshape(CUBE), column.to(tl.int32).reshape(CUBE)
        y = before * 0.125
        for bit in tl.static_range(6):
            # The compiler is left with a plain register, or with one shuffle between lanes.
            bits = y.to(tl.int32, bitcast=True)
            other = bits ^ tl.reduce(bits, 6 - bit, _differing_bits, keep_dims=True)
            sign = ((column >> bit << 31) | 0x3F800000).to(tl.float32, bitcast=True)  # 1 or -1
            y = tl.fma(y, sign, other.to(tl.float32, bitcast=True))
        if ROTATED < COLUMNS:
            y = tl.where(column < ROTATED, y, before)
        x = y.reshape(SHAPE)
    return x
