"""Matrix products from torch's CPU kernels, for what the native core cannot take."""

import functools

import torch
from torch import Tensor

from riffle8.backends.kernel import LinearLaunch, LinearOperands, UntunedKernel
from riffle8.backends.reference.quantize import spread_over_slab
from riffle8.blocks import spread
from riffle8.compat.torch_internals import has_vnni, int_mm
from riffle8.problem import LinearProblem

_SLAB_ELEMENTS = 1 << 20  # widened weights should still be in a cache when they are multiplied
_HUGE_INPUT = 2.0**64
_EXACT_K = 512  # 255 * 128 * 512 < 2**24, so float32 sums this many INT8 products exactly


class IntegerLinear(UntunedKernel[LinearProblem, LinearLaunch]):
    """oneDNN's INT8 product, followed by the scales."""

    name = "cpu.linear_int_mm"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if not problem.is_integer or problem.scales_vary_along_k or problem.zero_point:
            return "takes symmetric INT8 with row or tensor scales"
        if problem.has_epilogue:
            return "writes floats, and no amax"
        if not problem.layout.is_plain:
            return "reads the plain layout"
        if problem.may_overflow_int32:
            return "sums of this length can overflow int32"
        if min(problem.n, problem.k) == 1:
            return "torch._int_mm cannot tell the order of a single row or column from its strides"
        if not int_mm_is_fast_and_exact():
            return "torch._int_mm is slow, or saturates, without VNNI instructions"
        return None

    def prepare(self, problem: LinearProblem, config: None, device: torch.device) -> LinearLaunch:
        return functools.partial(_integer_linear, problem)


class WideningLinear(UntunedKernel[LinearProblem, LinearLaunch]):
    """Widens the weight to float32 a slab at a time."""

    name = "cpu.linear_widening"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.has_epilogue:
            return "writes floats, and no amax"
        return None if problem.w_block else "takes 8-bit weights"

    def prepare(self, problem: LinearProblem, config: None, device: torch.device) -> LinearLaunch:
        return functools.partial(_widening_linear, problem)


@functools.cache
def int_mm_is_fast_and_exact() -> bool:
    if not has_vnni():
        return False
    # The processor may have VNNI while ONEDNN_MAX_CPU_ISA forbids it, so try the worst case.
    extremes = torch.full((32, 64), 127, dtype=torch.int8, device="cpu")
    return bool((int_mm(extremes, extremes.T) == 64 * 127 * 127).all())


def _integer_linear(problem: LinearProblem, operands: LinearOperands) -> None:
    x, x_scale, _, w, w_scale, _, bias, out, _, _ = operands
    sums = int_mm(x.view(problem.m, problem.k), w.T)
    _finish(problem, sums.float(), None, x_scale, w_scale, bias, out)


def _widening_linear(problem: LinearProblem, operands: LinearOperands) -> None:
    x, x_scale, x_zero_point, w, w_scale, _, bias, out, _, _ = operands
    m, n, k = problem.m, problem.n, problem.k
    x, w = _widen(x.view(m, k)), problem.layout.unshuffle(w, (n, k))
    if x_scale is not None and problem.x_block is not None:
        if x_zero_point is not None:
            x -= spread(x_zero_point, (m, k), problem.x_block)
        if problem.x_k_blocks > 1:
            x *= spread(x_scale, (m, k), problem.x_block)

    growth = _growth(x.abs().amax(1, keepdim=True))
    x, sums = x / growth, x.new_empty((m, n))
    step = max(_SLAB_ELEMENTS // k, 1)
    for start in range(0, n, step):
        slab = slice(start, min(start + step, n))
        weights = _widen(w[slab])
        if w_scale is not None and problem.w_block is not None and problem.w_k_blocks > 1:
            weights *= spread_over_slab(w_scale, (n, k), problem.w_block, slab)
        if problem.is_integer and k > _EXACT_K:
            pieces = zip(x.split(_EXACT_K, 1), weights.split(_EXACT_K, 1), strict=True)
            sums[:, slab] = sum(_float32_product(*piece).double() for piece in pieces)
        else:
            sums[:, slab] = _float32_product(x, weights)
    _finish(problem, sums, growth, x_scale, w_scale, bias, out)


def _growth(sizes: Tensor) -> Tensor:
    """What to divide rows by until the weight's scale is applied, or a huge one could overflow."""
    return torch.ones_like(sizes).masked_fill_(sizes > _HUGE_INPUT, _HUGE_INPUT)


def _float32_product(x: Tensor, w: Tensor) -> Tensor:
    return torch.mm(x, w.T, out=x.new_empty((len(x), len(w))))  # autocast leaves out= calls alone


def _finish(
    problem: LinearProblem,
    sums: Tensor,
    growth: Tensor | None,
    x_scale: Tensor | None,
    w_scale: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
) -> None:
    """Apply the scales that are constant along K, and the bias."""
    if x_scale is not None and problem.x_block is not None and problem.x_k_blocks == 1:
        x_scale = spread(x_scale, (problem.m, problem.k), problem.x_block)
        growth = _growth(x_scale)
        sums *= x_scale / growth
    if w_scale is not None and problem.w_block is not None and problem.w_k_blocks == 1:
        sums *= spread(w_scale, (problem.n, problem.k), problem.w_block).T
    if growth is not None:
        sums *= growth
    if bias is not None:
        sums += bias
    out.view(sums.shape).copy_(sums)


def _widen(codes: Tensor) -> Tensor:
    """`codes.float()`. torch converts FP8 one element at a time; this is eight times as fast."""
    if codes.dtype != torch.float8_e4m3fn:
        return codes.float()
    signed = codes.view(torch.int8)
    if signed.max() == 0x7F or codes.view(torch.uint8).max() == 0xFF:
        return codes.float()  # the shift below would make a number of NaN
    # Moved under float16's sign, the exponent and mantissa read as the value over 2**8.
    halves = signed.short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
    return halves.float().mul_(256.0)
