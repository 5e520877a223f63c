"""Floats times a plain 16-bit weight, in the native core."""

from ctypes import POINTER, c_int32, c_void_p

import torch

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import (
    NativeKernel,
    address,
    out_of_memory,
    torch_multiplies_faster,
)
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import round_up
from riffle8.layouts import CPU
from riffle8.problem import LinearProblem

_MOST_ROWS_BESIDE_BF16 = 4  # beyond these, arithmetic bounds the product


class Native16BitLinear(NativeKernel[LinearProblem, LinearLaunch]):
    name = "cpu.linear_16bit"
    solves = LinearProblem

    def unsupported(self, problem: LinearProblem) -> str | None:
        if problem.w_dtype not in (torch.bfloat16, torch.float16) or not problem.layout.is_plain:
            return "takes 16-bit weights in the plain layout"
        if not problem.weight_only or problem.has_epilogue:
            return "takes floats, and writes floats and no amax"
        if problem.m > _MOST_ROWS_BESIDE_BF16 and torch_multiplies_faster(problem.w_dtype):
            return f"leaves over {_MOST_ROWS_BESIDE_BF16} rows to torch's bfloat16 instructions"
        return None

    def prepare(self, problem: LinearProblem, core: Core, device: torch.device) -> LinearLaunch:
        run = core.function("linear_16bit", POINTER(plans.LinearPlan), *[c_void_p] * 4, c_int32)
        m, n, k, bias_dtype = problem.m, problem.n, problem.k, plans.bias_dtype(problem)
        plan = plans.linear_plan(problem, round_up(k, CPU.tile_bytes), None)

        def launch(operands: LinearOperands) -> None:
            bias = None if operands.bias is None else operands.bias.to(bias_dtype)
            if run(
                plan,
                address("x", operands.x, problem.x_dtype, m * k),
                address("w", operands.w, problem.w_dtype, n * k),
                None if bias is None else address("bias", bias, bias_dtype, n),
                address("out", operands.out, problem.out_dtype, m * n),
                torch.get_num_threads(),
            ):
                raise out_of_memory(problem)

        return launch
