"""Heads' norms and rotary embedding, in the native core."""

from collections.abc import Callable
from ctypes import POINTER, c_int32, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, optional_address, out_of_memory
from riffle8.backends.kernel import RotaryLaunch, RotaryOperands
from riffle8.problem import RotaryProblem


def rotary_addresses(problem: RotaryProblem) -> Callable[[RotaryOperands], list[int | None]]:
    heads, dtype = problem.heads, problem.dtype
    angles = problem.angle_dtype, problem.angle_batch * problem.tokens * problem.angle_width
    norm = dtype, heads.head_size
    forms = (dtype, problem.batch * problem.tokens * heads.width), angles, angles, norm, norm
    return lambda operands: [
        optional_address(name, tensor, *form)
        for name, tensor, form in zip(operands._fields, operands, forms, strict=True)
    ]


class NativeRotary(NativeKernel[RotaryProblem, RotaryLaunch]):
    name = "cpu.rotary"
    solves = RotaryProblem

    def unsupported(self, problem: RotaryProblem) -> str | None:
        return plans.unknown_type(problem.dtype, problem.angle_dtype)

    def prepare(self, problem: RotaryProblem, core: Core, device: torch.device) -> RotaryLaunch:
        run = core.function("rotary", POINTER(plans.RotaryPlan), *[c_void_p] * 8, c_int32)
        plan, inputs, dtype = plans.rotary_plan(problem), rotary_addresses(problem), problem.dtype
        heads, rows = problem.heads, problem.batch * problem.tokens

        def launch(operands: RotaryOperands, queries: Tensor, keys: Tensor, values: Tensor) -> None:
            if run(
                plan,
                *inputs(operands),
                address("queries", queries, dtype, rows * heads.query_heads * heads.head_size),
                address("keys", keys, dtype, rows * heads.key_width),
                address("values", values, dtype, rows * heads.key_width),
                torch.get_num_threads(),
            ):
                raise out_of_memory(problem)

        return launch
