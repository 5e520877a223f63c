"""Matrix products in the native core."""

import math
from collections.abc import Callable
from ctypes import POINTER, c_int32, c_void_p

import torch

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.cpu.quantize import unsupported_quantizing
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import block_grid
from riffle8.formats import FORMATS
from riffle8.layouts import CPU
from riffle8.problem import LinearProblem, QuantizeLinearProblem, QuantizeProblem

_LONGEST_SEGMENT = 1 << 16  # 255 * 128 * 2**16 < 2**31, so its INT8 sum fits, zero point and all


class NativeLinear(NativeKernel[LinearProblem, LinearLaunch]):
    name = "cpu.linear"
    solves = LinearProblem

    def unsupported(self, problem: LinearProblem) -> str | None:
        return unsupported_product(problem)

    def prepare(self, problem: LinearProblem, core: Core, device: torch.device) -> LinearLaunch:
        return _launcher(problem, None, core)


class NativeQuantizeLinear(NativeKernel[QuantizeLinearProblem, LinearLaunch]):
    """Quantizes each row of x as it packs it."""

    name = "cpu.quantize_linear"
    solves = QuantizeLinearProblem

    def unsupported(self, problem: QuantizeLinearProblem) -> str | None:
        inputs = problem.quantize
        if inputs.scaling != "computed" or inputs.zero_point or inputs.amax_limit:
            return "computes symmetric scales, without a limit"
        return unsupported_quantizing(inputs) or unsupported_product(problem.linear)

    def prepare(
        self, problem: QuantizeLinearProblem, core: Core, device: torch.device
    ) -> LinearLaunch:
        return _launcher(problem.linear, problem.quantize, core)


def segment_of(problem: LinearProblem) -> int:
    """The length of the runs of K that are summed before they are scaled."""
    blocks = (problem.x_block, problem.w_block)
    widths = [block[1] for block in blocks if block and block[1] < problem.k]
    return math.gcd(*widths) if widths else min(problem.padded_k, _LONGEST_SEGMENT)


def unsupported_product(problem: LinearProblem) -> str | None:
    if problem.has_epilogue:
        return "writes floats, and no amax"
    if problem.w_block is None:
        return "takes 8-bit weights"
    if problem.layout != CPU or FORMATS[problem.w_dtype].is_fnuz:
        return "reads the cpu layout and the OCP dialect, which r8.preshuffle(w) gives"
    segment = segment_of(problem)
    if segment % CPU.tile_bytes or segment > _LONGEST_SEGMENT:
        return f"takes blocks whose width is a multiple of {CPU.tile_bytes}, to {_LONGEST_SEGMENT}"
    if problem.zero_point and segment < problem.k:
        return f"takes a zero point with scales constant along K, to K = {_LONGEST_SEGMENT}"
    return None


def _launcher(problem: LinearProblem, inputs: QuantizeProblem | None, core: Core) -> LinearLaunch:
    name = "linear_int8" if problem.is_integer else "linear_float"
    run = core.function(name, POINTER(plans.LinearPlan), *[c_void_p] * 8, c_int32)
    plan = plans.linear_plan(problem, segment_of(problem), inputs)
    addresses = address_reader(problem, inputs)

    def launch(operands: LinearOperands) -> None:
        if operands.bias is not None and operands.bias.dtype is torch.float64:
            operands = operands._replace(bias=operands.bias.float())
        if run(plan, *addresses(operands), torch.get_num_threads()):
            raise out_of_memory(problem)

    return launch


def address_reader(
    problem: LinearProblem, inputs: QuantizeProblem | None, experts: int = 1
) -> Callable[[LinearOperands], tuple[int | None, ...]]:
    """Gives the members of an `Operands` of csrc/linear.h, after checking each tensor."""
    m, n, k = problem.m, problem.n, problem.k
    assert problem.w_block is not None
    x_dtype = problem.x_dtype if inputs is None else inputs.dtype
    x_scales = 0
    if problem.x_block is not None and inputs is None:
        x_scales = math.prod(block_grid((m, k), problem.x_block))
    w_codes = experts * math.prod(CPU.padded_shape((n, k)))
    w_scales = experts * math.prod(block_grid((n, k), problem.w_block))
    bias_dtype, zero_point = plans.bias_dtype(problem), problem.zero_point

    def addresses(operands: LinearOperands) -> tuple[int | None, ...]:
        x, x_scale, x_zero_point, w, w_scale, w_sums, bias, out, _, _ = operands
        return (
            address("x", x, x_dtype, m * k),
            address("x_scale", x_scale, torch.float32, x_scales) if x_scales else None,
            address("x_zero_point", x_zero_point, torch.int32, x_scales) if zero_point else None,
            address("w", w, problem.w_dtype, w_codes),
            address("w_scale", w_scale, torch.float32, w_scales),
            address("w_sums", w_sums, torch.int32, experts * n) if zero_point else None,
            None if bias is None else address("bias", bias, bias_dtype, n),
            address("out", out, problem.out_dtype, m * n),
        )

    return addresses
