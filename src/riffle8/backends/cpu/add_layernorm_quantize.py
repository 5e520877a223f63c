"""Residual addition, layer normalization and quantizing, in the native core."""

import math
from ctypes import POINTER, c_float, c_int32, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, optional_address, out_of_memory
from riffle8.backends.cpu.quantize import scale_count, unsupported_quantizing
from riffle8.backends.kernel import LayerNormOperands, LayerNormQuantizeLaunch
from riffle8.problem import LayerNormQuantizeProblem


class NativeLayerNormQuantize(NativeKernel[LayerNormQuantizeProblem, LayerNormQuantizeLaunch]):
    name = "cpu.add_layernorm_quantize"
    solves = LayerNormQuantizeProblem

    def unsupported(self, problem: LayerNormQuantizeProblem) -> str | None:
        return unsupported_quantizing(problem.quantize)

    def prepare(
        self, problem: LayerNormQuantizeProblem, core: Core, device: torch.device
    ) -> LayerNormQuantizeLaunch:
        kinds: list[type] = [POINTER(plans.LayerNormPlan), *[c_void_p] * 10, c_float, c_float]
        run, target = core.function("add_layernorm_quantize", *kinds, c_int32), problem.quantize
        columns, elements = target.columns, math.prod(target.shape)
        codes_dtype, scales = target.out_dtype, scale_count(target)
        dtypes = [each or target.dtype for each in problem.dtypes]
        modulation = elements // problem.modulated_rows
        counts = elements, columns, elements, columns, columns, modulation, modulation, elements
        x_type, x_gain_type, _, *vector_types, _ = (plans.TYPES[each] for each in dtypes)
        plan = plans.LayerNormPlan(
            plans.quantizer(target),
            target.rows,
            problem.modulated_rows,
            *(x_type, x_gain_type, *vector_types),
            problem.carries_normalized,
        )

        def launch(
            operands: LayerNormOperands,
            codes: Tensor,
            scale: Tensor | None,
            eps: float,
            amax_limit: float | None,
        ) -> None:
            if run(
                plan,
                *map(optional_address, operands._fields, operands, dtypes, counts),
                address("codes", codes, codes_dtype, elements),
                optional_address("scale", scale, torch.float32, scales),
                eps,
                amax_limit or math.inf,
                torch.get_num_threads(),
            ):
                raise out_of_memory(problem)

        return launch
