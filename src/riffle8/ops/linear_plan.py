"""Everything about a call of `linear` that can be settled from its signature, once."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from riffle8.blocks import Block, block_grid, matrix_block
from riffle8.formats import FORMATS, dtype_name
from riffle8.hardware import Capabilities, capabilities_of
from riffle8.layouts import LAYOUTS
from riffle8.ops.allocation import Allocator, allocator
from riffle8.ops.arguments import check_float_dtype, kernel_dtype
from riffle8.ops.choice import Choice, NoKernelError, choose
from riffle8.ops.definition import planned
from riffle8.ops.storage import Spec
from riffle8.problem import LinearProblem, QuantizeLinearProblem, QuantizeProblem


class Signature(NamedTuple):
    x_shape: tuple[int, ...]
    x_dtype: torch.dtype
    x_device: torch.device
    x_block: Block | None  # over [M, K], if x comes quantized
    w_shape: tuple[int, ...]
    w_dtype: torch.dtype
    w_device: torch.device
    w_spec: Spec
    static_scale: bool
    static_zero_point: bool
    bias: tuple[tuple[int, ...], torch.dtype, torch.device] | None
    out_dtype: torch.dtype
    fast_accum: bool
    returns_amax: bool

    @property
    def float_rotation(self) -> int | None:
        is_weight_only = self.x_block is None and self.w_spec.input_block is None
        return self.w_spec.rotation if is_weight_only else None


@dataclass(frozen=True)
class ProductPlan:
    device: torch.device
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype  # as the kernel writes it
    multiply: Choice | None  # None if there is nothing to sum
    quantize: Choice | None = None  # None if x needs no launch of its own
    float_rotation: int | None = None  # of an x that stays in floats, for a rotated weight

    @functools.cached_property
    def new_out(self) -> Allocator:
        return allocator(self.out_shape, self.out_dtype, self.device)

    @functools.cached_property
    def quantizing(self) -> tuple[Allocator, Allocator, bool]:
        """How to allocate x's codes and their scales, and whether they have zero points."""
        problem = self.quantize and self.quantize.problem
        assert isinstance(problem, QuantizeProblem)
        new_codes = allocator(problem.shape, problem.format.dtype, self.device)
        new_scale = allocator(block_grid(problem.shape, problem.block), torch.float32, self.device)
        return new_codes, new_scale, problem.zero_point

    @property
    def has_epilogue(self) -> bool:
        """Whether the product's own kernel makes the 8-bit output and the amax."""
        problem = self.multiply and self.multiply.problem
        product = problem.linear if isinstance(problem, QuantizeLinearProblem) else problem
        return isinstance(product, LinearProblem) and product.has_epilogue

    def __str__(self) -> str:
        steps = [str(step) for step in (self.quantize, self.multiply) if step is not None]
        if self.float_rotation:
            steps.insert(0, "torch rotates x, since no quantizer passes over it")
        return "\n".join(steps) or "an empty product, for which no kernel runs"


def check(call: Signature) -> None:
    if len(call.w_shape) != 2:
        raise ValueError(f"w must have shape [N, K], got {tuple(call.w_shape)}")
    n, k = call.w_shape
    if not call.x_shape or call.x_shape[-1] != k:
        raise ValueError(
            f"x must have shape [..., {k}] for w of shape {(n, k)}, got {tuple(call.x_shape)}"
        )
    if call.x_device != call.w_device:
        raise ValueError(f"x is on {call.x_device}, but w is on {call.w_device}")
    if call.x_block is None:
        if call.x_dtype in FORMATS:
            raise TypeError(
                f"x is a bare {dtype_name(call.x_dtype)} tensor, whose scale is unknown; "
                "give it one with r8.from_codes"
            )
        check_float_dtype("x's dtype", call.x_dtype)
    elif call.w_dtype in FORMATS and (call.x_dtype == torch.int8) != (call.w_dtype == torch.int8):
        raise TypeError(
            f"FP8 and INT8 cannot be multiplied: x is {dtype_name(call.x_dtype)} "
            f"and w is {dtype_name(call.w_dtype)}"
        )
    if call.bias is not None:
        shape, dtype, device = call.bias
        if tuple(shape) != (n,):
            raise ValueError(f"bias must have shape {(n,)}, got {tuple(shape)}")
        check_float_dtype("bias's dtype", dtype)
        if device != call.w_device:
            raise ValueError(f"bias is on {device}, but w is on {call.w_device}")
    if call.out_dtype not in FORMATS:
        check_float_dtype("out_dtype", call.out_dtype)


@planned
def plan_linear(*signature: object) -> ProductPlan:
    """Takes a `Signature`'s fields one by one, which saves building it on every call."""
    call = Signature(*signature)  # type: ignore[arg-type]
    check(call)
    (n, k), m = call.w_shape, math.prod(call.x_shape[:-1])
    hardware, out_shape = capabilities_of(call.x_device), (*call.x_shape[:-1], n)
    call = as_kernels_give_it(call, has_epilogue=hardware.is_gpu and 0 not in (m, n, k))
    out_dtype = call.out_dtype
    if 0 in (m, n, k):
        return ProductPlan(call.x_device, out_shape, out_dtype, None)

    inputs, product = pose_problems(call, hardware)
    if inputs is None:
        multiply = choose(product, call.x_device)
        return ProductPlan(
            call.x_device, out_shape, out_dtype, multiply, float_rotation=call.float_rotation
        )
    try:
        both = choose(QuantizeLinearProblem(inputs, product), call.x_device)
    except NoKernelError as refusal:
        quantize = choose(inputs, call.x_device)
        quantize = replace(quantize, passed_over=refusal.passed_over + quantize.passed_over)
        multiply = choose(product, call.x_device)
        return ProductPlan(call.x_device, out_shape, out_dtype, multiply, quantize)
    return ProductPlan(call.x_device, out_shape, out_dtype, both)


def as_kernels_give_it(call: Signature, *, has_epilogue: bool) -> Signature:
    """Without an epilogue they give float32, from which the caller makes codes and the amax."""
    if not has_epilogue and (call.returns_amax or call.out_dtype in FORMATS):
        return call._replace(out_dtype=torch.float32, returns_amax=False)
    return call._replace(out_dtype=kernel_dtype(call.out_dtype))


def pose_problems(
    call: Signature, hardware: Capabilities
) -> tuple[QuantizeProblem | None, LinearProblem]:
    """The quantizing that x needs, if any, and the product, which must not be empty."""
    (n, k), m = call.w_shape, math.prod(call.x_shape[:-1])
    product = LinearProblem(
        hardware,
        m,
        n,
        k,
        x_dtype=kernel_dtype(call.x_dtype),
        x_block=None if call.x_block is None else matrix_block(call.x_block, m, k),
        w_dtype=call.w_dtype,
        w_block=matrix_block(call.w_spec.block, n, k) if call.w_dtype in FORMATS else None,
        layout=LAYOUTS[call.w_spec.layout],
        out_dtype=call.out_dtype,
        bias_dtype=None if call.bias is None else call.bias[1],
        fast_accum=call.fast_accum,
        returns_amax=call.returns_amax,
    )
    if call.x_block is not None or call.w_spec.input_block is None:
        return None, product

    inputs = _input_problem(call, product)
    return inputs, replace(
        product,
        x_dtype=call.w_dtype,
        x_block=matrix_block(inputs.block, m, k),
        zero_point=inputs.zero_point,
    )


def _input_problem(call: Signature, product: LinearProblem) -> QuantizeProblem:
    """What the weight's input rule asks for."""
    spec, shape = call.w_spec, (product.m, product.k)
    assert spec.input_block is not None
    assert product.w_block is not None
    if call.static_scale:
        block: Block = shape
    elif spec.input_block == "row":
        block = (1, product.w_block[1])
    else:
        block = matrix_block(spec.input_block, *shape)
    return QuantizeProblem(
        product.hardware,
        shape,
        product.x_dtype,
        FORMATS[call.w_dtype],
        block,
        scaling="static" if call.static_scale else "computed",
        zero_point=call.static_zero_point if call.static_scale else not spec.input_symmetric,
        amax_limit=spec.input_amax_limit is not None,
        rotation=spec.rotation,
    )
