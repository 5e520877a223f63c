"""Residual addition, RMS normalization and quantizing, in the native core."""

import math
from ctypes import POINTER, c_float, c_int32, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, optional_address, out_of_memory
from riffle8.backends.cpu.quantize import scale_count, unsupported_quantizing
from riffle8.backends.kernel import NormQuantizeLaunch
from riffle8.problem import NormQuantizeProblem


class NativeNormQuantize(NativeKernel[NormQuantizeProblem, NormQuantizeLaunch]):
    name = "cpu.add_rmsnorm_quantize"
    solves = NormQuantizeProblem

    def unsupported(self, problem: NormQuantizeProblem) -> str | None:
        return unsupported_quantizing(problem.quantize)

    def prepare(
        self, problem: NormQuantizeProblem, core: Core, device: torch.device
    ) -> NormQuantizeLaunch:
        run = core.function(
            "add_rmsnorm_quantize",
            POINTER(plans.NormPlan),
            *[c_void_p] * 7,
            *[c_float] * 3,
            c_int32,
        )
        target = problem.quantize
        dtype, codes_dtype, columns = target.dtype, target.out_dtype, target.columns
        smooth_dtype = problem.smooth_dtype or torch.float32
        elements, scales = math.prod(target.shape), scale_count(target)
        types = (plans.TYPES[each] for each in (dtype, problem.weight_dtype, smooth_dtype))
        plan = plans.NormPlan(plans.quantizer(target), target.rows, *types)

        def launch(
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
            if run(
                plan,
                address("x", x, dtype, elements),
                optional_address("residual", residual, dtype, elements),
                address("weight", weight, problem.weight_dtype, columns),
                optional_address("smooth", smooth, smooth_dtype, columns),
                None if residual is None else address("total", total, dtype, elements),
                address("codes", codes, codes_dtype, elements),
                optional_address("scale", scale, torch.float32, scales),
                eps,
                weight_offset,
                amax_limit or math.inf,
                torch.get_num_threads(),
            ):
                raise out_of_memory(problem)

        return launch
