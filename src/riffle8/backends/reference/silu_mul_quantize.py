"""An activation, gated or alone, and quantizing."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.backends.kernel import GeluQuantizeLaunch, SiluQuantizeLaunch, UntunedKernel
from riffle8.backends.reference.quantize import quantize
from riffle8.problem import GeluQuantizeProblem, SiluQuantizeProblem

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class ReferenceSiluQuantize(UntunedKernel[SiluQuantizeProblem, SiluQuantizeLaunch]):
    name = "reference.silu_mul_quantize"
    solves = SiluQuantizeProblem

    def declines(self, problem: SiluQuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: SiluQuantizeProblem, config: None, device: torch.device
    ) -> SiluQuantizeLaunch:
        def run(
            gate: Tensor, up: Tensor, codes: Tensor, scale: Tensor | None, amax_limit: float | None
        ) -> None:
            y = (_ACTIVATIONS[problem.activation](gate.float()) * up).contiguous()
            quantize(problem.quantize, y, codes, scale, None, amax_limit, None, None)

        return run


class ReferenceGeluQuantize(UntunedKernel[GeluQuantizeProblem, GeluQuantizeLaunch]):
    name = "reference.gelu_quantize"
    solves = GeluQuantizeProblem

    def declines(self, problem: GeluQuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: GeluQuantizeProblem, config: None, device: torch.device
    ) -> GeluQuantizeLaunch:
        def run(x: Tensor, codes: Tensor, scale: Tensor | None, amax_limit: float | None) -> None:
            y = _ACTIVATIONS[problem.activation](x.float())
            quantize(problem.quantize, y, codes, scale, None, amax_limit, None, None)

        return run
