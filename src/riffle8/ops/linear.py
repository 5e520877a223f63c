"""The matrix product `x @ w.T + bias`, for eager, traced and differentiated calls."""

from typing import Any

import torch
from torch import Tensor

from riffle8.backends.kernel import LinearOperands
from riffle8.blocks import Block, rows_per_scale, spread
from riffle8.formats import FORMATS
from riffle8.ops.arguments import kernel_input
from riffle8.ops.definition import Gradient, define_operator, needs_gradient
from riffle8.ops.linear_plan import ProductPlan, Signature, check, plan_linear
from riffle8.ops.quantize import quantize
from riffle8.ops.storage import Storage, sum_codes
from riffle8.rotation import rotate
from riffle8.tracing import is_traced


def linear_with_epilogue(
    x: Tensor,
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    out_scale: Tensor | None,  # one checked float32, if out_dtype is 8-bit
    returns_amax: bool,
) -> tuple[Tensor, Tensor | None]:
    """The product as floats or as codes, and its largest magnitude if that is asked for."""
    if not (is_traced(x) or needs_gradient(x, bias)):
        steps = plan(x, x_block, w, bias, out_dtype, fast_accum, returns_amax)
        if steps.has_epilogue:
            amax = x.new_zeros((), dtype=torch.float32) if returns_amax else None
            return _launch(steps, x, x_scale, w, bias, out_scale, amax).to(out_dtype), amax

    y, amax = linear(x, x_scale, x_block, w, bias, torch.float32, fast_accum), None
    if returns_amax:
        amax = y.detach().abs().amax() if y.numel() else y.new_zeros(())
    if out_scale is None:
        return y.to(out_dtype), amax
    return quantize(y, FORMATS[out_dtype], "tensor", scale=out_scale)[0], amax


def plan(
    x: Tensor,
    x_block: Block | None,
    w: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    returns_amax: bool = False,
) -> ProductPlan:
    return plan_linear(*signature(x, x_block, w, bias, out_dtype, fast_accum, returns_amax))


def matrix_scales(x: Storage) -> tuple[Tensor, Block]:
    """The scales and the block of a quantized input, once its leading axes are merged."""
    assert x.scale is not None
    scale, block = x.scale, x.block
    rows = rows_per_scale(x.shape, block)
    if rows is None:
        rows, scale = 1, spread(scale, x.shape, (*block[:-1], 1)).expand(*x.shape[:-1], -1)
    return scale.reshape(scale.shape[:-1].numel(), scale.shape[-1]).contiguous(), (rows, block[-1])


def signature(
    x: Tensor,
    x_block: Block | None,
    w: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    returns_amax: bool = False,
) -> tuple:
    return (
        x.shape,
        x.dtype,
        x.device,
        x_block,
        w.shape,
        w.packed.dtype,
        w.packed.device,
        w.spec,
        w.input_scale is not None,
        w.input_zero_point is not None,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        out_dtype,
        fast_accum,
        returns_amax,
    )


def _run(
    x: Tensor,  # floats, or codes if x_scale is given
    x_scale: Tensor | None,
    x_block: Block | None,  # over x seen as [M, K]
    w: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    steps = plan_linear(*signature(x, x_block, w, bias, out_dtype, fast_accum))
    out = _launch(steps, x, x_scale, w, bias)
    return out if out_dtype is steps.out_dtype else out.to(out_dtype)


def _launch(
    steps: ProductPlan,
    x: Tensor,
    x_scale: Tensor | None,
    w: Storage,
    bias: Tensor | None,
    out_scale: Tensor | None = None,
    amax: Tensor | None = None,
) -> Tensor:
    out = steps.new_out()
    if steps.multiply is None:
        return out.zero_() if bias is None else out.copy_(bias)

    x, x_scale, zero_point, sums = prepare_input(steps, x, x_scale, w)
    if bias is not None:
        bias = bias.contiguous()
    steps.multiply.launch(
        LinearOperands(x, x_scale, zero_point, w.packed, w.scale, sums, bias, out, out_scale, amax)
    )
    return out


def prepare_input(
    steps: ProductPlan,
    x: Tensor,
    x_scale: Tensor | None,
    w: Storage,
    valid_rows: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """x as the product reads it, its scale and zero point, and the sums of w that those need."""
    x, sums = kernel_input(x), None
    if steps.float_rotation:
        x = rotate(x, steps.float_rotation).to(x.dtype)
    if steps.quantize is None:
        return x, x_scale, None, None
    scale, zero_point = w.input_scale, w.input_zero_point
    new_codes, new_scale, has_zero_point = steps.quantizing
    if scale is None:
        scale = new_scale()
        zero_point = torch.empty_like(scale, dtype=torch.int32) if has_zero_point else None
    if has_zero_point:
        sums = sum_codes(w.codes) if w.code_sums is None else w.code_sums
    codes = new_codes()
    steps.quantize.launch(x, codes, scale, zero_point, w.spec.input_amax_limit, valid_rows, None)
    return codes, scale, zero_point, sums


def _allocate(
    x: Tensor,
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    check(Signature(*signature(x, x_block, w, bias, out_dtype, fast_accum)))
    return x.new_empty((*x.shape[:-1], w.shape[0]), dtype=out_dtype)


def _remember(
    ctx: Any, x: Tensor, x_scale: Any, x_block: Any, w: Storage, bias: Tensor | None, *_: Any
) -> None:
    ctx.save_for_backward(w.packed, w.scale)
    ctx.w_shape, ctx.w_spec = w.shape, w.spec
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype


def input_gradient(grad: Tensor, w: Storage) -> Tensor:
    """`grad @ w`. The result is rotated back, as it is usually much smaller than the weight."""
    as_stored = w._replace(spec=w.spec._replace(rotation=None))
    return rotate(grad @ as_stored.dequantize(grad.dtype), w.spec.rotation).to(grad.dtype)


def _gradients(ctx: Any, grad: Tensor, of_x: bool, of_bias: bool) -> tuple[Tensor | None, ...]:
    """Gradients pass straight through the rounding of x. The weight is frozen."""
    x_grad = bias_grad = None
    if of_x:
        w = Storage(ctx.w_shape, ctx.w_spec, *ctx.saved_tensors)
        x_grad = input_gradient(grad.to(ctx.x_dtype), w)
    if of_bias:
        bias_grad = grad.reshape(-1, grad.shape[-1]).sum(0).to(ctx.bias_dtype)
    return x_grad, bias_grad


def _unrounded(
    x: Tensor,
    x_scale: Tensor | None,
    x_block: Block | None,
    w: Storage,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """As far as derivatives go: codes have none, so they count as zeros."""
    floats = x.float() if x_scale is None else x.new_zeros(x.shape, dtype=torch.float32)
    y = floats @ w.dequantize(torch.float32).T
    return (y if bias is None else y + bias).to(out_dtype)


linear = define_operator(
    "linear", _run, _allocate, gradient=Gradient(("x", "bias"), _remember, _gradients, _unrounded)
)
linear_detached = define_operator("linear_detached", _run, _allocate, detached=True)
