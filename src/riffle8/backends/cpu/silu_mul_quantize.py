"""An activation, gated or alone, and quantizing, in the native core."""

import math
from collections.abc import Callable
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import (
    NativeKernel,
    address,
    optional_address,
    out_of_memory,
    rows_address,
)
from riffle8.backends.cpu.quantize import scale_count, unsupported_quantizing
from riffle8.backends.kernel import GeluQuantizeLaunch, SiluQuantizeLaunch
from riffle8.problem import GeluQuantizeProblem, SiluQuantizeProblem


class NativeSiluQuantize(NativeKernel[SiluQuantizeProblem, SiluQuantizeLaunch]):
    name = "cpu.silu_mul_quantize"
    solves = SiluQuantizeProblem

    def unsupported(self, problem: SiluQuantizeProblem) -> str | None:
        return unsupported_quantizing(problem.quantize)

    def prepare(
        self, problem: SiluQuantizeProblem, core: Core, device: torch.device
    ) -> SiluQuantizeLaunch:
        return _launcher(problem, core)


class NativeGeluQuantize(NativeKernel[GeluQuantizeProblem, GeluQuantizeLaunch]):
    name = "cpu.gelu_quantize"
    solves = GeluQuantizeProblem

    def unsupported(self, problem: GeluQuantizeProblem) -> str | None:
        return unsupported_quantizing(problem.quantize)

    def prepare(
        self, problem: GeluQuantizeProblem, core: Core, device: torch.device
    ) -> GeluQuantizeLaunch:
        target = problem.quantize
        launch = _launcher(SiluQuantizeProblem(target, target.columns, problem.activation), core)
        return lambda x, *results: launch(x, None, *results)


def _launcher(problem: SiluQuantizeProblem, core: Core) -> Callable[..., None]:
    sizes = POINTER(plans.Quantizer), c_int64, c_int64, c_int32, c_int32
    run = core.function("silu_mul_quantize", *sizes, *[c_void_p] * 4, c_float, c_int32)
    target = problem.quantize
    dtype, codes_dtype, shape = target.dtype, target.out_dtype, target.shape
    plan = plans.quantizer(target), target.rows, problem.row_stride, plans.TYPES[dtype]
    activation = plans.ACTIVATIONS.index(problem.activation)
    elements, scales = math.prod(shape), scale_count(target)
    span = (target.rows - 1) * problem.row_stride + target.columns

    def launch(
        gate: Tensor,
        up: Tensor | None,
        codes: Tensor,
        scale: Tensor | None,
        amax_limit: float | None,
    ) -> None:
        if run(
            *plan,
            activation,
            rows_address("gate", gate, dtype, shape, span),
            None if up is None else rows_address("up", up, dtype, shape, span),
            address("codes", codes, codes_dtype, elements),
            optional_address("scale", scale, torch.float32, scales),
            amax_limit or math.inf,
            torch.get_num_threads(),
        ):
            raise out_of_memory(problem)

    return launch
