"""What Hopper's kernels ask of their operands."""

from riffle8.blocks import round_up
from riffle8.formats import FORMATS
from riffle8.layouts import HOPPER
from riffle8.problem import LinearProblem

_BRIEF_BYTES_PER_SM = 256 * 1024  # about 11 microseconds of reading


def declines_weights(problem: LinearProblem, experts: int = 1) -> str | None:
    if problem.layout != HOPPER:
        return f"reads the hopper layout, not {problem.layout.name}; r8.preshuffle(w) gives it"
    if problem.w_block is None:
        return "takes 8-bit weights"
    if any(FORMATS[each].is_fnuz for each in (problem.x_dtype, problem.w_dtype) if each in FORMATS):
        return "Hopper reads OCP FP8, not fnuz"
    blocks = (problem.x_block, problem.w_block)
    if any(block and block[1] < problem.k and block[1] % 128 for block in blocks):
        return "scale blocks must span a multiple of 128 along K"
    rows = max(problem.m, (experts + 1) * round_up(problem.n, 128), 128 * 128)
    if rows * (problem.padded_k // 128 + 1) >= 2**31 or problem.n >= 2**22:
        return "counts chunks of K, and a tile's place in the output, in 32 bits"
    return None


def declines_codes(problem: LinearProblem, experts: int = 1) -> str | None:
    """For a kernel that multiplies codes by codes."""
    if problem.weight_only:
        return "takes two 8-bit operands"
    if problem.zero_point and problem.scales_vary_along_k:
        return "takes a zero point only with row or tensor scales"
    if problem.may_overflow_int32 and not problem.scales_vary_along_k:
        return "sums of this length can overflow int32"
    return declines_weights(problem, experts)


def is_brief(problem: LinearProblem) -> bool:
    """Whether the weight is read so soon that starting and finishing count."""
    return problem.n * problem.k <= _BRIEF_BYTES_PER_SM * problem.hardware.processors
