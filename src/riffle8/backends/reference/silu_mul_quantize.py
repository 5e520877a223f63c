"""The gated activation, and quantizing."""

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.backends.kernel import SiluQuantizeLaunch, UntunedKernel
from riffle8.backends.reference.quantize import quantize
from riffle8.problem import SiluQuantizeProblem


class ReferenceSiluQuantize(UntunedKernel[SiluQuantizeProblem, SiluQuantizeLaunch]):
    name = "reference.silu_mul_quantize"
    solves = SiluQuantizeProblem

    def declines(self, problem: SiluQuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: SiluQuantizeProblem, config: None, device: torch.device
    ) -> SiluQuantizeLaunch:
        def run(
            gate: Tensor, up: Tensor, codes: Tensor, scale: Tensor, amax_limit: float | None
        ) -> None:
            y = (F.silu(gate.float()) * up).contiguous()
            quantize(problem.quantize, y, codes, scale, None, amax_limit, None, None)

        return run
