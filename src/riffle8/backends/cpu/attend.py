"""One token's attention over a paged cache, in the native core."""

from ctypes import POINTER, c_int32, c_int64, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, optional_address, out_of_memory
from riffle8.backends.cpu.rotary import rotary_addresses
from riffle8.backends.kernel import AttendLaunch, AttendOperands, RotaryOperands
from riffle8.pages import ENTRY_FIELDS, PAGE_TOKENS
from riffle8.problem import AttendProblem


class NativeAttend(NativeKernel[AttendProblem, AttendLaunch]):
    name = "cpu.attend"
    solves = AttendProblem

    def unsupported(self, problem: AttendProblem) -> str | None:
        rotary = problem.rotary
        return plans.unknown_type(rotary.dtype, rotary.angle_dtype, problem.sinks_dtype)

    def prepare(self, problem: AttendProblem, core: Core, device: torch.device) -> AttendLaunch:
        kinds: list[type] = [POINTER(plans.AttendPlan), *[c_void_p] * 12, c_int64, c_int64, c_int32]
        run, rotary = core.function("attend", *kinds), problem.rotary
        batch, heads, sinks_dtype = rotary.batch, rotary.heads, problem.sinks_dtype or rotary.dtype
        inputs = rotary_addresses(rotary)
        plan = plans.AttendPlan(
            plans.rotary_plan(rotary),
            PAGE_TOKENS,
            problem.window or 2**62,
            problem.scale,
            problem.softcap or 0.0,
            plans.TYPES[sinks_dtype],
            problem.quantized,
            plans.quantizer(problem.key_quantizer),
        )

        def launch(head_inputs: RotaryOperands, operands: AttendOperands, out: Tensor) -> None:
            query_scale, sinks, table, position, _, starts, mask = operands
            mask_length = 0 if mask is None else mask.shape[1]
            status = run(
                plan,
                *inputs(head_inputs),
                optional_address("query_scale", query_scale, torch.float32, batch),
                optional_address("sinks", sinks, sinks_dtype, heads.query_heads),
                address("table", table, torch.int64, ENTRY_FIELDS * len(table)),
                address("position", position, torch.int64, 1),
                optional_address("starts", starts, torch.int64, batch),
                optional_address("mask", mask, torch.bool, batch * mask_length),
                address("out", out, rotary.dtype, batch * heads.query_heads * heads.head_size),
                len(table),
                mask_length,
                torch.get_num_threads(),
            )
            if status == plans.OUT_OF_RANGE:
                raise IndexError(f"position {int(position)} lies outside its cache or its mask")
            if status:
                raise out_of_memory(problem)

        return launch
