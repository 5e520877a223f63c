"""Residual addition, layer normalization and quantizing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.backends.kernel import LayerNormOperands, LayerNormQuantizeLaunch, UntunedKernel
from riffle8.backends.reference.quantize import quantize
from riffle8.problem import LayerNormQuantizeProblem


class ReferenceLayerNormQuantize(UntunedKernel[LayerNormQuantizeProblem, LayerNormQuantizeLaunch]):
    name = "reference.add_layernorm_quantize"
    solves = LayerNormQuantizeProblem

    def declines(self, problem: LayerNormQuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: LayerNormQuantizeProblem, config: None, device: torch.device
    ) -> LayerNormQuantizeLaunch:
        def run(
            operands: LayerNormOperands,
            codes: Tensor,
            scale: Tensor | None,
            eps: float,
            amax_limit: float | None,
        ) -> None:
            x, x_gain, residual, weight, bias, stretch, shift, carried = operands
            total = x.float() if x_gain is None else x.float() * x_gain
            if residual is not None:
                total = (total + residual).to(x.dtype).float()
            affine = (None if each is None else each.float() for each in (weight, bias))
            y = F.layer_norm(total, x.shape[-1:], next(affine), next(affine), eps)
            if stretch is not None and shift is not None:
                y = y * (1 + stretch.float()) + shift
            if carried is not None:
                carried.copy_(y if problem.carries_normalized else total)
            quantize(problem.quantize, y, codes, scale, None, amax_limit, None, None)

        return run
