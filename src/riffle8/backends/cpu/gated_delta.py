"""One token through a gated delta net, in the native core."""

from ctypes import POINTER, c_int32, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.kernel import DeltaLaunch, DeltaOperands
from riffle8.problem import DeltaProblem


class NativeGatedDelta(NativeKernel[DeltaProblem, DeltaLaunch]):
    name = "cpu.gated_delta"
    solves = DeltaProblem

    def unsupported(self, problem: DeltaProblem) -> str | None:
        if problem.dtypes[-1] != torch.float32:
            return "takes a state of float32"
        return plans.unknown_type(*problem.dtypes)

    def prepare(self, problem: DeltaProblem, core: Core, device: torch.device) -> DeltaLaunch:
        run = core.function("gated_delta", POINTER(plans.DeltaPlan), *[c_void_p] * 8, c_int32)
        heads, batch, dtypes = problem.heads, problem.batch, problem.dtypes
        plan = plans.DeltaPlan(
            batch,
            heads.key_heads,
            heads.group,
            heads.key_size,
            heads.value_size,
            heads.width,
            problem.taps,
            heads.starts,
            heads.strides,
            heads.norm_eps,
            *(plans.TYPES[each] for each in dtypes[:-1]),
        )
        value_heads, taps = heads.key_heads * heads.group, heads.channels * problem.taps
        values = batch * value_heads * heads.value_size
        weights = taps, value_heads, value_heads, heads.value_size
        counts = batch * heads.width, *weights, batch * taps, values * heads.key_size

        def launch(operands: DeltaOperands, out: Tensor) -> None:
            inputs = map(address, operands._fields, operands, dtypes, counts)
            if run(plan, *inputs, address("out", out, dtypes[0], values), torch.get_num_threads()):
                raise out_of_memory(problem)

        return launch
