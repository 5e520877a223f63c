"""Residual addition, RMS normalization and quantizing."""

import torch
from torch import Tensor

from riffle8.backends.kernel import NormQuantizeLaunch, UntunedKernel
from riffle8.backends.reference.quantize import quantize
from riffle8.problem import NormQuantizeProblem


def rmsnorm(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    """In float32, over the last axis."""
    x = x.float()
    return (
        x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.float() + weight_offset)
    )


class ReferenceNormQuantize(UntunedKernel[NormQuantizeProblem, NormQuantizeLaunch]):
    name = "reference.add_rmsnorm_quantize"
    solves = NormQuantizeProblem

    def declines(self, problem: NormQuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: NormQuantizeProblem, config: None, device: torch.device
    ) -> NormQuantizeLaunch:
        def run(
            x: Tensor,
            residual: Tensor | None,
            weight: Tensor,
            smooth: Tensor | None,
            total: Tensor | None,
            codes: Tensor,
            scale: Tensor | None,
            eps: float,
            weight_offset: float,
            amax_limit: float | None,
        ) -> None:
            if residual is not None:
                x = torch.add(x, residual, out=total)
            y = rmsnorm(x, weight, eps, weight_offset)
            if smooth is not None:
                y *= smooth
            quantize(problem.quantize, y, codes, scale, None, amax_limit, None, None)

        return run
