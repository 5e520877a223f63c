"""What every GPU product does with its float32 result: an 8-bit output, and its amax."""

import torch
import triton
import triton.language as tl

from riffle8.backends.gpu.codes import Encoding, encode
from riffle8.backends.gpu.program import Argument, pointer
from riffle8.problem import LinearProblem


def output_encoding(problem: LinearProblem) -> Encoding | None:
    return Encoding.of(problem.output) if problem.output else None


def stored_dtype(problem: LinearProblem) -> torch.dtype:
    return torch.uint8 if problem.output else problem.out_dtype


def epilogue_arguments(problem: LinearProblem) -> tuple[Argument | None, Argument | None]:
    """The types of `finish`'s two pointers."""
    return (
        pointer(torch.float32 if problem.output else None),
        pointer(torch.int32 if problem.returns_amax else None),
    )


@triton.jit
def finish(
    y: tl.tensor,  # two-dimensional, float32
    inside: tl.tensor,  # which of its elements exist
    out_scale_ptr: tl.tensor,  # one float32, or None
    amax_ptr: tl.tensor,  # the bits of one float32, or None
    ENCODING: tl.constexpr,
) -> tl.tensor:
    """y as it is to be stored."""
    if amax_ptr is not None:
        # Magnitudes order as their bits do, NaN on top, and a maximum is the same in any order.
        bits = tl.where(inside, y.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        tl.atomic_max(amax_ptr, tl.max(tl.max(bits, 1), 0), sem="relaxed")
    if out_scale_ptr is not None:
        y = encode(y, tl.load(out_scale_ptr), ENCODING)
    return y
