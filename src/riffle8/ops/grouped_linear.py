"""One product for each expert, over that expert's run of x's rows."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from riffle8.backends.kernel import LinearOperands
from riffle8.backends.reference.grouped_linear import runs
from riffle8.blocks import Block, resolve_block, spread
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, check_float_dtype, form_of, kernel_dtype
from riffle8.ops.choice import choose
from riffle8.ops.definition import Gradient, define_operator, planned
from riffle8.ops.linear import input_gradient, prepare_input, signature
from riffle8.ops.linear_plan import ProductPlan, Signature, check, pose_problems
from riffle8.ops.storage import Storage
from riffle8.problem import GroupedLinearProblem, QuantizeProblem


def plan(
    x: Tensor, x_block: Block | None, w: Storage, offsets: Tensor, out_dtype: torch.dtype
) -> ProductPlan:
    return _plan(_signature(x, x_block, w, out_dtype), form_of(offsets))


def _signature(x: Tensor, x_block: Block | None, w: Storage, out_dtype: torch.dtype) -> Signature:
    return Signature(*signature(x, x_block, w, None, out_dtype, fast_accum=False))


def _check(call: Signature, offsets: Form) -> None:
    if len(call.w_shape) != 3:
        raise ValueError(f"w must have shape [E, N, K], got {tuple(call.w_shape)}")
    if len(call.x_shape) != 2:
        raise ValueError(f"x must have shape [T, K], got {tuple(call.x_shape)}")
    check_float_dtype("out_dtype", call.out_dtype)
    check(call._replace(w_shape=call.w_shape[1:]))
    shape, dtype, device = offsets
    if dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets must be int32 or int64, got {dtype}")
    if tuple(shape) != tuple(call.w_shape[:1]) or device != call.w_device:
        raise ValueError(
            f"offsets must hold the end row of each of w's {call.w_shape[0]} experts, on "
            f"{call.w_device}; got shape {tuple(shape)} on {device}"
        )


@planned
def _plan(call: Signature, offsets: Form) -> ProductPlan:
    _check(call, offsets)
    (experts, n, k), m = call.w_shape, call.x_shape[0]
    out_shape, out_dtype = (m, n), kernel_dtype(call.out_dtype)
    if 0 in (experts, m, n, k):
        return ProductPlan(call.x_device, out_shape, out_dtype, None)

    spec = call.w_spec._replace(block=resolve_block(call.w_spec.block, call.w_shape)[1:])
    one = call._replace(w_shape=(n, k), w_spec=spec, out_dtype=out_dtype)
    inputs, product = pose_problems(one, capabilities_of(call.x_device))
    multiply = choose(GroupedLinearProblem(product, experts), call.x_device)
    if inputs is None:
        return ProductPlan(
            call.x_device, out_shape, out_dtype, multiply, float_rotation=call.float_rotation
        )
    if inputs.scaling == "computed" and inputs.block_rows != 1:
        inputs = replace(inputs, masks_rows=True)  # rows that no expert takes may hold anything
    quantize = choose(inputs, call.x_device)
    return ProductPlan(call.x_device, out_shape, out_dtype, multiply, quantize)


def _run(
    x: Tensor,  # [T, K] floats, or codes if x_scale is given
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,  # [E, N, K]
    offsets: Tensor,  # [E], the row at which each expert's run ends
    out_dtype: torch.dtype,
) -> Tensor:
    steps = plan(x, x_block, w, offsets, out_dtype)
    if steps.multiply is None:
        return x.new_zeros(steps.out_shape, dtype=out_dtype)
    if offsets.dtype is not torch.int32:
        offsets = offsets.clamp(0, len(x)).int()

    rows = None
    if steps.quantize is not None and cast(QuantizeProblem, steps.quantize.problem).masks_rows:
        rows = offsets.amax().clamp(0, len(x)).long()
    x, x_scale, zero_point, sums = prepare_input(steps, x, x_scale, w, rows)
    w_scale = _scales_by_expert(w)
    out = steps.new_out()
    operands = LinearOperands(x, x_scale, zero_point, w.packed, w_scale, sums, None, out)
    steps.multiply.launch(operands, offsets.contiguous())
    return out if out_dtype is steps.out_dtype else out.to(out_dtype)


def _scales_by_expert(w: Storage) -> Tensor | None:
    """Kernels give each expert scales of its own, but a block may span several."""
    if w.scale is None or w.scale.shape[0] == w.shape[0]:
        return w.scale
    shape = (w.shape[0], *w.scale.shape[1:])
    return spread(w.scale, shape, (w.block[0], 1, 1)).expand(shape).contiguous()


def _allocate(
    x: Tensor,
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,
    offsets: Tensor,
    out_dtype: torch.dtype,
) -> Tensor:
    _check(_signature(x, x_block, w, out_dtype), form_of(offsets))
    return x.new_empty((x.shape[0], w.shape[1]), dtype=out_dtype)


def _multiply_back(grad: Tensor, offsets: Tensor, w: Storage) -> Tensor:
    """One expert at a time, since all of them as floats might not fit."""
    spec, scales = w.spec._replace(block=w.block[1:]), _scales_by_expert(w)
    result = grad.new_zeros((len(grad), w.shape[2]))
    for expert, rows in runs(offsets, len(grad)):
        scale = None if scales is None else scales[expert]
        one = Storage(w.shape[1:], spec, w.packed[expert], scale)
        result[rows] = input_gradient(grad[rows], one)
    return result


_input_gradient = define_operator(
    "grouped_linear_backward",
    _multiply_back,
    lambda grad, offsets, w: grad.new_empty((grad.shape[0], w.shape[2])),
)


def _remember(
    ctx: Any, x: Tensor, x_scale: Any, x_block: Any, w: Storage, offsets: Tensor, *_: Any
) -> None:
    ctx.save_for_backward(offsets, w.packed, w.scale)
    ctx.w_shape, ctx.w_spec, ctx.x_dtype = w.shape, w.spec, x.dtype


def _gradients(ctx: Any, grad: Tensor, of_x: bool) -> tuple[Tensor]:
    """Gradients pass straight through the rounding of x. The weight is frozen."""
    offsets, *w_tensors = ctx.saved_tensors
    w = Storage(ctx.w_shape, ctx.w_spec, *w_tensors)
    return (_input_gradient(grad.to(ctx.x_dtype), offsets, w),)


grouped_linear = define_operator(
    "grouped_linear", _run, _allocate, gradient=Gradient(("x",), _remember, _gradients)
)
