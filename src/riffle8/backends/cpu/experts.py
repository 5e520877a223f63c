"""Choosing each token's experts, moving it to their rows, and back, in the native core."""

import math
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.cpu.quantize import scale_count, unsupported_quantizing
from riffle8.backends.kernel import CombineLaunch, RouteLaunch, ScatterQuantizeLaunch, SortLaunch
from riffle8.problem import CombineProblem, RouteProblem, ScatterQuantizeProblem, SortProblem


class NativeRoute(NativeKernel[RouteProblem, RouteLaunch]):
    name = "cpu.route"
    solves = RouteProblem

    def unsupported(self, problem: RouteProblem) -> str | None:
        if not 0 < problem.tokens * problem.top_k <= problem.tokens * problem.experts:
            return "takes at least one choice, and no more than there are experts"
        return plans.unknown_type(problem.dtype, problem.weight_dtype)

    def prepare(self, problem: RouteProblem, core: Core, device: torch.device) -> RouteLaunch:
        run = core.function("route", *[c_int64] * 3, *[c_int32] * 3, *[c_void_p] * 3, c_int32)
        sizes, count = (
            (problem.tokens, problem.experts, problem.top_k),
            problem.tokens * problem.top_k,
        )
        kinds = problem.normalizes, plans.TYPES[problem.dtype], plans.TYPES[problem.weight_dtype]

        def launch(logits: Tensor, weights: Tensor, choices: Tensor) -> None:
            tensors = (
                address("logits", logits, problem.dtype, problem.tokens * problem.experts),
                address("weights", weights, problem.weight_dtype, count),
                address("choices", choices, torch.int64, count),
            )
            if run(*sizes, *kinds, *tensors, torch.get_num_threads()):
                raise out_of_memory(problem)

        return launch


class NativeSort(NativeKernel[SortProblem, SortLaunch]):
    name = "cpu.sort_choices"
    solves = SortProblem

    def unsupported(self, problem: SortProblem) -> str | None:
        return None

    def prepare(self, problem: SortProblem, core: Core, device: torch.device) -> SortLaunch:
        run = core.function("sort_choices", c_int64, c_int64, c_int32, *[c_void_p] * 3, c_int32)
        count, experts = problem.choices, problem.experts

        def launch(choices: Tensor, rows: Tensor, offsets: Tensor) -> None:
            tensors = (
                address("choices", choices, problem.dtype, count),
                address("rows", rows, torch.int32, count),
                address("offsets", offsets, torch.int32, experts),
            )
            run(count, experts, problem.dtype == torch.int64, *tensors, 1)

        return launch


class NativeScatterQuantize(NativeKernel[ScatterQuantizeProblem, ScatterQuantizeLaunch]):
    name = "cpu.scatter_quantize"
    solves = ScatterQuantizeProblem

    def unsupported(self, problem: ScatterQuantizeProblem) -> str | None:
        return unsupported_quantizing(problem.quantize)

    def prepare(
        self, problem: ScatterQuantizeProblem, core: Core, device: torch.device
    ) -> ScatterQuantizeLaunch:
        types: list[type] = [POINTER(plans.Quantizer), c_int64, c_int64, c_int32, *[c_void_p] * 4]
        run = core.function("scatter_quantize", *types, c_float, c_int32)
        inputs, top_k = problem.quantize, problem.top_k
        settled = plans.quantizer(inputs), inputs.rows, top_k, plans.TYPES[inputs.dtype]
        elements = math.prod(inputs.shape)
        scales = scale_count(inputs) * (top_k if inputs.scaling == "computed" else 1)

        def launch(
            x: Tensor, rows: Tensor, codes: Tensor, scale: Tensor, amax_limit: float | None
        ) -> None:
            tensors = (
                address("x", x, inputs.dtype, elements),
                address("rows", rows, torch.int32, inputs.rows * top_k),
                address("codes", codes, inputs.format.dtype, elements * top_k),
                address("scale", scale, torch.float32, scales),
            )
            if run(*settled, *tensors, amax_limit or math.inf, torch.get_num_threads()):
                raise out_of_memory(problem)

        return launch


class NativeCombine(NativeKernel[CombineProblem, CombineLaunch]):
    name = "cpu.combine"
    solves = CombineProblem

    def unsupported(self, problem: CombineProblem) -> str | None:
        return plans.unknown_type(problem.dtype, problem.weight_dtype)

    def prepare(self, problem: CombineProblem, core: Core, device: torch.device) -> CombineLaunch:
        run = core.function("combine", *[c_int64] * 3, *[c_int32] * 2, *[c_void_p] * 4, c_int32)
        tokens, top_k, columns = sizes = problem.tokens, problem.top_k, problem.columns
        kinds = plans.TYPES[problem.dtype], plans.TYPES[problem.weight_dtype]

        def launch(y: Tensor, rows: Tensor, weights: Tensor, out: Tensor) -> None:
            tensors = (
                address("y", y, problem.dtype, tokens * top_k * columns),
                address("rows", rows, torch.int32, tokens * top_k),
                address("weights", weights, problem.weight_dtype, tokens * top_k),
                address("out", out, problem.dtype, tokens * columns),
            )
            if run(*sizes, *kinds, *tensors, torch.get_num_threads()):
                raise out_of_memory(problem)

        return launch


EXPERT_KERNELS = NativeRoute(), NativeSort(), NativeScatterQuantize(), NativeCombine()
