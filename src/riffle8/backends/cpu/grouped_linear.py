"""Grouped products on a CPU: in the native core, or else by torch's kernels for each expert."""

from ctypes import POINTER, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.linear import address_reader, segment_of, unsupported_product
from riffle8.backends.cpu.linear_torch import IntegerLinear, WideningLinear
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.kernel import GroupedLinearLaunch, LinearOperands
from riffle8.backends.reference.grouped_linear import ExpertByExpert
from riffle8.problem import GroupedLinearProblem


class NativeGroupedLinear(NativeKernel[GroupedLinearProblem, GroupedLinearLaunch]):
    name = "cpu.grouped_linear"
    solves = GroupedLinearProblem

    def unsupported(self, problem: GroupedLinearProblem) -> str | None:
        return unsupported_product(problem.linear)

    def prepare(
        self, problem: GroupedLinearProblem, core: Core, device: torch.device
    ) -> GroupedLinearLaunch:
        types: list[type] = [POINTER(plans.LinearPlan), c_int32, c_int64, *[c_void_p] * 9, c_int32]
        run = core.function("grouped_linear", *types)
        product, experts = problem.linear, problem.experts
        settled = plans.linear_plan(product, segment_of(product), None), product.is_integer, experts
        addresses = address_reader(product, None, experts)

        def launch(operands: LinearOperands, offsets: Tensor) -> None:
            ends = address("offsets", offsets, torch.int32, experts)
            if run(*settled, ends, *addresses(operands), torch.get_num_threads()):
                raise out_of_memory(problem)

        return launch


GROUPED_KERNELS = (
    NativeGroupedLinear(),
    ExpertByExpert(IntegerLinear()),
    ExpertByExpert(WideningLinear()),
)
