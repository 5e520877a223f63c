"""From a GPU product's sums to what it stores: scales, zero point, bias, 8-bit codes and amax."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from riffle8.backends.gpu.codes import Encoding, encode
from riffle8.backends.gpu.program import Argument, pointer
from riffle8.backends.gpu.tiles import scale_row, scaled
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class Epilogue:
    """A scale that varies along K has been applied by the time that the sums are ready."""

    scales_rows: bool
    scales_columns: bool
    x_block_rows: int | None
    w_block_rows: int | None
    shifts: bool  # by a zero point
    output: Encoding | None

    @staticmethod
    def of(problem: LinearProblem) -> "Epilogue":
        return Epilogue(
            problem.x_block is not None and problem.x_k_blocks == 1,
            problem.w_block is not None and problem.w_k_blocks == 1,
            problem.x_block_rows,
            problem.w_block_rows,
            problem.zero_point and not problem.scales_vary_along_k,
            Encoding.of(problem.output) if problem.output else None,
        )


def stored_dtype(problem: LinearProblem) -> torch.dtype:
    return torch.uint8 if problem.output else problem.out_dtype


def operand_arguments(
    problem: LinearProblem, x: Argument | None, w: Argument | None, out: Argument | None
) -> tuple[Argument | None, ...]:
    """The types of `LinearOperands`, given those of its three matrices."""
    x_scale = pointer(None if problem.weight_only else torch.float32)
    integers = pointer(torch.int32 if problem.zero_point else None)
    w_scale, bias = pointer(torch.float32), pointer(problem.bias_dtype)
    out_scale = pointer(torch.float32 if problem.output else None)
    amax = pointer(torch.int32 if problem.returns_amax else None)
    return x, x_scale, integers, w, w_scale, integers, bias, out, out_scale, amax


@triton.jit
def row_terms(
    x_scale_ptr: tl.tensor, x_zero_point_ptr: tl.tensor, row: tl.tensor, E: tl.constexpr
) -> tl.tuple:
    """The scale and the zero point of rows that exist."""
    zero_point = row * 0
    scale = zero_point.to(tl.float32) + 1.0
    if E.scales_rows:
        scale = tl.load(x_scale_ptr + scale_row(row, E.x_block_rows))
    if E.shifts:
        zero_point = tl.load(x_zero_point_ptr + scale_row(row, E.x_block_rows))
    return scale, zero_point


@triton.jit
def column_terms(
    w_scale_ptr: tl.tensor,
    w_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    column: tl.tensor,
    E: tl.constexpr,
) -> tl.tuple:
    """The scale, the sum of codes and the bias of columns that exist."""
    code_sum = column * 0
    bias = code_sum.to(tl.float32)
    scale = bias + 1.0
    if E.scales_columns:
        scale = tl.load(w_scale_ptr + scale_row(column, E.w_block_rows))
    if E.shifts:
        code_sum = tl.load(w_sums_ptr + column)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column).to(tl.float32)
    return scale, code_sum, bias


@triton.jit
def apply_terms(
    sums: tl.tensor, rows: tl.tuple, columns: tl.tuple, ROW_AXIS: tl.constexpr, E: tl.constexpr
) -> tl.tensor:
    """The float32 result. x's rows run along ROW_AXIS of the sums."""
    x_scale, zero_point = rows[0].expand_dims(1 - ROW_AXIS), rows[1].expand_dims(1 - ROW_AXIS)
    w_scale, code_sum = columns[0].expand_dims(ROW_AXIS), columns[1].expand_dims(ROW_AXIS)
    if E.shifts:
        sums -= zero_point.to(sums.dtype) * code_sum
    return scaled(sums, x_scale, w_scale, columns[2].expand_dims(ROW_AXIS))


@triton.jit
def finish(
    y: tl.tensor,  # two-dimensional, float32
    inside: tl.tensor,  # which of its elements exist
    out_scale_ptr: tl.tensor,  # one float32, or None
    amax_ptr: tl.tensor,  # the bits of one float32, or None
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """y as it is to be stored."""
    # Encoded first, since the other order spills on Hopper under Triton 3.9.
    stored = y if out_scale_ptr is None else encode(y, tl.load(out_scale_ptr), ENCODING)
    if amax_ptr is not None:
        # Magnitudes order as their bits do, NaN on top, and a maximum is the same in any order.
        bits = tl.where(inside, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        # Both axes are kept, since for sm_100 Triton fails on a reduction of a vector here.
        largest = tl.max(tl.max(bits, 1, keep_dims=True), 0, keep_dims=True)
        # On AMD, an atomic of a tensor would compile to loops over the lanes, and spill.
        tl.atomic_max(amax_ptr, largest.reshape(()), sem="relaxed")
    return stored
