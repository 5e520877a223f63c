"""Quantizing rows, or groups within rows, in the native core."""

import math
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.kernel import QuantizeLaunch
from riffle8.blocks import block_grid
from riffle8.problem import QuantizeProblem


class NativeQuantize(NativeKernel[QuantizeProblem, QuantizeLaunch]):
    name = "cpu.quantize"
    solves = QuantizeProblem

    def unsupported(self, problem: QuantizeProblem) -> str | None:
        return unsupported_quantizing(problem)

    def prepare(self, problem: QuantizeProblem, core: Core, device: torch.device) -> QuantizeLaunch:
        run = core.function(
            "quantize",
            POINTER(plans.Quantizer),
            c_int64,
            c_int32,
            *[c_void_p] * 4,
            c_float,
            c_int32,
        )
        quantizer, x_type = plans.quantizer(problem), plans.TYPES[problem.dtype]
        row_count, elements, scales = problem.rows, math.prod(problem.shape), scale_count(problem)

        def launch(
            x: Tensor,
            codes: Tensor,
            scale: Tensor,
            zero_point: Tensor | None,
            amax_limit: float | None,
            rows: Tensor | None,
            noise: Tensor | None,
        ) -> None:
            if run(
                quantizer,
                row_count,
                x_type,
                address("x", x, problem.dtype, elements),
                address("codes", codes, problem.format.dtype, elements),
                address("scale", scale, torch.float32, scales),
                address("zero_point", zero_point, torch.int32, scales)
                if problem.zero_point
                else None,
                amax_limit or math.inf,
                torch.get_num_threads(),
            ):
                raise out_of_memory(problem)

        return launch


def unsupported_quantizing(problem: QuantizeProblem) -> str | None:
    if problem.stochastic or problem.masks_rows:
        return "rounds every row to nearest"
    if problem.block_rows is None:
        return "takes blocks that are runs of equally many rows"
    if problem.scaling == "computed" and problem.block_rows > 1:
        return "computes scales within a row"
    return None


def scale_count(problem: QuantizeProblem) -> int:
    return math.prod(block_grid(problem.shape, problem.block))
