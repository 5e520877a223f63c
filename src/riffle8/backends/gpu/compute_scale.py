"""The scales alone, from a quantizer that is compiled without its codes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from riffle8.backends.gpu.program import Program, TritonKernel
from riffle8.backends.gpu.quantize import TritonQuantize
from riffle8.backends.gpu.quantize_blocks import TritonBlockQuantize
from riffle8.backends.kernel import ScaleLaunch
from riffle8.problem import ScaleProblem


class TritonScale(TritonKernel[ScaleProblem, Any, ScaleLaunch]):
    solves = ScaleProblem

    def __init__(self, quantizer: TritonQuantize | TritonBlockQuantize) -> None:
        self._quantizer = quantizer
        self.name = quantizer.name.replace("quantize", "compute_scale")

    def declines(self, problem: ScaleProblem) -> str | None:
        return self._quantizer.declines(problem.quantize)

    def default_config(self, problem: ScaleProblem) -> Any:
        return self._quantizer.default_config(problem.quantize)

    def program(self, problem: ScaleProblem, config: Any) -> Program:
        return self._quantizer.program(problem.quantize, config, codes=False)

    def bind(self, problem: ScaleProblem, config: Any, launch: Callable[..., None]) -> ScaleLaunch:
        quantize: Callable[..., None] = self._quantizer.bind(problem.quantize, config, launch)

        def run(x: Tensor, scale: Tensor, amax_limit: float | None, rows: Tensor | None) -> None:
            quantize(x, None, scale, None, amax_limit, rows, None)

        return run
