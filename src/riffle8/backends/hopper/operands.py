"""What Hopper's kernels ask of their operands."""

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.blocks import round_up
from riffle8.formats import FORMATS
from riffle8.layouts import HOPPER
from riffle8.problem import LinearProblem


def declines_operands(problem: LinearProblem) -> str | None:
    if problem.layout != HOPPER:
        return f"reads the hopper layout, not {problem.layout.name}; r8.preshuffle(w) gives it"
    if problem.weight_only or problem.w_block is None:
        return "takes two 8-bit operands"
    if FORMATS[problem.x_dtype].is_fnuz or FORMATS[problem.w_dtype].is_fnuz:
        return "the tensor cores multiply OCP FP8, not fnuz"
    if problem.scales_vary_along_k:
        return "takes row or tensor scales"
    if problem.has_epilogue:
        return "writes floats only"
    if problem.zero_point:
        return "takes no zero point"
    if problem.may_overflow_int32:
        return "sums of this length can overflow int32"
    if max(problem.m, problem.n, HOPPER.tile_rows * problem.padded_k) >= 2**31:
        return "counts rows and columns in 32 bits"
    return None


def row_bytes(k: int) -> int:
    """How far apart rows of codes must lie: cp.async and TMA copy from 16-byte boundaries."""
    return round_up(k, 16)


def with_aligned_rows(codes: Tensor, k: int) -> Tensor:
    if row_bytes(k) == k:
        return codes
    return F.pad(codes.view(torch.uint8), (0, row_bytes(k) - k)).view(codes.dtype)
