"""One product for each expert, over that expert's run of x's rows."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from riffle8.backends.kernel import LinearOperands
from riffle8.backends.reference.grouped_linear import runs
from riffle8.blocks import Block, block_grid, resolve_block, spread
from riffle8.ops.arguments import Form, check_float_dtype, form_of, kernel_dtype
from riffle8.ops.choice import PLAN_CACHE_SIZE, choose
from riffle8.ops.linear import needs_operator, prepare_input, signature
from riffle8.ops.linear_plan import Plan, Signature, check, describe
from riffle8.ops.storage import Storage, spec_from_text
from riffle8.problem import GroupedLinearProblem, QuantizeProblem


def grouped_linear(
    x: Tensor,  # [T, K] floats, or codes if x_scale is given
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,  # [E, N, K]
    offsets: Tensor,  # [E], the row at which each expert's run ends
    out_dtype: torch.dtype,
) -> Tensor:
    if needs_operator(x, None):
        return _op(x, x_scale, x_block, offsets, out_dtype, w.shape, w.spec.as_text(), *w[2:])
    return _run(x, x_scale, x_block, w, offsets, out_dtype)


def plan(
    x: Tensor, x_block: Block | None, w: Storage, offsets: Tensor, out_dtype: torch.dtype
) -> Plan:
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


@functools.lru_cache(PLAN_CACHE_SIZE)
def _plan(call: Signature, offsets: Form) -> Plan:
    _check(call, offsets)
    (experts, n, k), m = call.w_shape, call.x_shape[0]
    out_shape, out_dtype = (m, n), kernel_dtype(call.out_dtype)
    if 0 in (experts, m, n, k):
        return Plan(out_shape, out_dtype, None)

    spec = call.w_spec._replace(block=resolve_block(call.w_spec.block, call.w_shape)[1:])
    inputs, product = describe(call._replace(w_shape=(n, k), w_spec=spec, out_dtype=out_dtype))
    multiply = choose(GroupedLinearProblem(product, experts), call.x_device, call.backend)
    if inputs is None:
        return Plan(out_shape, out_dtype, multiply)
    if inputs.scaling == "computed" and inputs.block_rows != 1:
        inputs = replace(inputs, masks_rows=True)  # rows that no expert takes may hold anything
    quantize = choose(inputs, call.x_device, call.backend)
    grid = block_grid(inputs.shape, inputs.block)
    return Plan(out_shape, out_dtype, multiply, quantize, grid, inputs.zero_point)


def _run(
    x: Tensor,
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,
    offsets: Tensor,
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
    out = x.new_empty(steps.out_shape, dtype=steps.out_dtype)
    operands = LinearOperands(x, x_scale, zero_point, w.packed, w_scale, sums, None, out)
    steps.multiply.launch(operands, offsets.contiguous())
    return out if out_dtype is steps.out_dtype else out.to(out_dtype)


def _scales_by_expert(w: Storage) -> Tensor | None:
    """Kernels give each expert scales of its own, but a block may span several."""
    if w.scale is None or w.scale.shape[0] == w.shape[0]:
        return w.scale
    shape = (w.shape[0], *w.scale.shape[1:])
    return spread(w.scale, shape, (w.block[0], 1, 1)).expand(shape).contiguous()


def _regroup(
    x: Tensor,
    x_scale: Tensor | None,
    x_block: Sequence[int] | None,
    offsets: Tensor,
    out_dtype: torch.dtype,
    w_shape: Sequence[int],
    w_spec: str,
    *w_tensors: Any,
) -> tuple:
    """The custom operator's flat arguments as those of `grouped_linear`."""
    w = Storage(tuple(w_shape), spec_from_text(w_spec), *w_tensors)
    return x, x_scale, None if x_block is None else tuple(x_block), w, offsets, out_dtype


@torch.library.custom_op(
    "riffle8::grouped_linear",
    mutates_args=(),
    schema="(Tensor x, Tensor? x_scale, SymInt[]? x_block, Tensor offsets, ScalarType out_dtype, "
    "SymInt[] w_shape, str w_spec, Tensor packed, Tensor? scale, Tensor? input_scale, "
    "Tensor? input_zero_point, Tensor? code_sums) -> Tensor",
)
def _op(*arguments: Any) -> Tensor:
    return _run(*_regroup(*arguments))


@_op.register_fake
def _shape(*arguments: Any) -> Tensor:
    x, _, x_block, w, offsets, out_dtype = _regroup(*arguments)
    _check(_signature(x, x_block, w, out_dtype), form_of(offsets))
    return x.new_empty((x.shape[0], w.shape[1]), dtype=out_dtype)


@torch.library.custom_op("riffle8::grouped_linear_backward", mutates_args=())
def _input_gradient(
    grad: Tensor,
    offsets: Tensor,
    w_shape: Sequence[int],
    w_spec: str,
    packed: Tensor,
    scale: Tensor | None,
) -> Tensor:
    """One expert at a time, since all of them as floats might not fit."""
    w = Storage(tuple(w_shape), spec_from_text(w_spec), packed, scale)
    spec, scales = w.spec._replace(block=w.block[1:]), _scales_by_expert(w)
    result = grad.new_zeros((len(grad), w.shape[2]))
    for expert, rows in runs(offsets, len(grad)):
        one = Storage(w.shape[1:], spec, packed[expert], None if scales is None else scales[expert])
        result[rows] = grad[rows] @ one.dequantize(grad.dtype)
    return result


@_input_gradient.register_fake
def _gradient_shape(grad: Tensor, offsets: Tensor, w_shape: Sequence[int], *_: Any) -> Tensor:
    return grad.new_empty((grad.shape[0], w_shape[2]))


def _remember(ctx: Any, inputs: tuple, output: Tensor) -> None:
    x, _, _, w, offsets, _ = _regroup(*inputs)
    ctx.save_for_backward(offsets, w.packed, w.scale)
    ctx.w_shape, ctx.w_spec, ctx.x_dtype = w.shape, w.spec.as_text(), x.dtype
    ctx.arguments = len(inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gradients pass straight through the rounding of x. The weight is frozen."""
    offsets, *w_tensors = ctx.saved_tensors
    x_grad = _input_gradient(grad.to(ctx.x_dtype), offsets, ctx.w_shape, ctx.w_spec, *w_tensors)
    return (x_grad,) + (None,) * (ctx.arguments - 1)


_op.register_autograd(_backward, setup_context=_remember)
