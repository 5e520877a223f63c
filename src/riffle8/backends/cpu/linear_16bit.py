"""A few rows times a plain 16-bit weight, in the native core."""

from ctypes import POINTER, c_int32, c_void_p

import torch

from riffle8.backends.cpu import core, plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.problem import LinearProblem

# Beyond these, arithmetic bounds the product, and torch's kernels have better instructions for it.
_MOST_ROWS = {"portable": 0, "avx512_bf16": 4}
_MOST_ROWS_ELSEWHERE = 16


class Native16BitLinear(NativeKernel[LinearProblem, LinearLaunch]):
    name = "cpu.linear_16bit"
    solves = LinearProblem

    def unsupported(self, problem: LinearProblem) -> str | None:
        if problem.w_dtype not in (torch.bfloat16, torch.float16) or not problem.layout.is_plain:
            return "takes 16-bit weights in the plain layout"
        if not problem.weight_only or problem.has_epilogue:
            return "takes floats, and writes floats and no amax"
        most = _MOST_ROWS.get(str(core.active()), _MOST_ROWS_ELSEWHERE)
        if problem.m > most:
            return f"takes at most {most} rows under {core.active()}"
        return None

    def prepare(self, problem: LinearProblem, core: Core, device: torch.device) -> LinearLaunch:
        run = core.function("linear_16bit", POINTER(plans.LinearPlan), *[c_void_p] * 4, c_int32)
        m, n, k, bias_dtype = problem.m, problem.n, problem.k, plans.bias_dtype(problem)
        plan = plans.LinearPlan(
            m,
            n,
            k,
            x_type=plans.TYPES[problem.x_dtype],
            w_type=plans.TYPES[problem.w_dtype],
            bias_type=plans.TYPES[bias_dtype],
            out_type=plans.TYPES[problem.out_dtype],
        )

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
