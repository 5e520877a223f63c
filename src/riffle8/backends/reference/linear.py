"""The matrix product, summed in float64, where every sum of INT8 products is exact."""

import functools

import torch
import torch.nn.functional as F

from riffle8.backends.kernel import LinearLaunch, LinearOperands, UntunedKernel
from riffle8.backends.reference.quantize import quantize, spread_over_slab
from riffle8.blocks import spread
from riffle8.problem import LinearProblem

_SLAB_ELEMENTS = 1 << 24  # bounds the float64 copy of the weight, and that of the result


class ReferenceLinear(UntunedKernel[LinearProblem, LinearLaunch]):
    name = "reference.linear"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        return None

    def prepare(self, problem: LinearProblem, config: None, device: torch.device) -> LinearLaunch:
        return functools.partial(_with_epilogue if problem.has_epilogue else _linear, problem)


def _with_epilogue(problem: LinearProblem, operands: LinearOperands) -> None:
    y = operands.out.new_empty((problem.m, problem.n), dtype=torch.float32)
    _linear(problem, operands._replace(out=y))
    if operands.amax is not None:
        operands.amax.copy_(y.abs().amax())
    if problem.output is None or operands.out_scale is None:
        operands.out.view(y.shape).copy_(y)
    else:
        quantize(
            problem.output, y, operands.out, operands.out_scale.view(1, 1), None, None, None, None
        )


def _linear(problem: LinearProblem, operands: LinearOperands) -> None:
    x, x_scale, x_zero_point, w, w_scale, _, bias, out, _, _ = operands
    m, n, k = problem.m, problem.n, problem.k
    x, out = x.view(m, k), out.view(m, n)
    w = problem.layout.unshuffle(w, (n, k))
    if (
        x.dtype == w.dtype == out.dtype
        and w_scale is None
        and problem.bias_dtype in (None, x.dtype)
    ):
        out.copy_(F.linear(x, w, bias))  # nothing here is 8-bit, so torch's product is the answer
        return

    # Scales that are constant along K wait until after the sum, which keeps that sum exact.
    x = x.double()
    row_factor = x.new_ones(())
    if x_scale is not None and problem.x_block is not None:
        if x_zero_point is not None:
            x = x - spread(x_zero_point, (m, k), problem.x_block)
        x_factor = spread(x_scale, (m, k), problem.x_block).double()
        if problem.x_k_blocks > 1:
            x = x * x_factor
        else:
            row_factor = x_factor

    step = max(_SLAB_ELEMENTS // max(m, k), 1)
    for start in range(0, n, step):
        slab = slice(start, min(start + step, n))
        weights, factor = w[slab].double(), row_factor
        if w_scale is not None and problem.w_block is not None:
            w_factor = spread_over_slab(w_scale, (n, k), problem.w_block, slab).double()
            if problem.w_k_blocks > 1:
                weights *= w_factor
            else:
                factor = factor * w_factor.T
        y = x @ weights.T * factor
        out[:, slab] = (y if bias is None else y + bias[slab]).float()
