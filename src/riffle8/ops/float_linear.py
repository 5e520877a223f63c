"""`F.linear` for a weight that stays in floats. On a CPU, torch multiplies 16-bit ones slowly."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.compat.torch_internals import is_transformed
from riffle8.formats import HALF_DTYPES
from riffle8.ops.definition import needs_gradient
from riffle8.ops.linear import linear, plan
from riffle8.ops.storage import plain_storage
from riffle8.tracing import is_traced

_PLAIN = (Tensor, nn.Parameter)


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_traced(x) or is_transformed() or not runs_natively(x, weight, bias):
        return F.linear(x, weight, bias)
    if needs_gradient(x, weight, bias):
        return _NativeLinear.apply(x, weight, bias)
    return native_linear(x, weight, bias)


def runs_natively(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Whatever is unusual or wrong is left to torch."""
    if type(x) not in _PLAIN or not x.is_cpu or x.dtype not in HALF_DTYPES:
        return False
    for each in (x, weight) if bias is None else (x, weight, bias):
        if type(each) not in _PLAIN or each.layout != torch.strided or each.is_nested:
            return False
        if not each.is_cpu or each.dtype != x.dtype:
            return False
    fits = weight.dim() == 2 and x.shape[-1:] == weight.shape[1:] and weight.is_contiguous()
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        return False
    choice = plan(x, None, plain_storage(weight, None, "tensor"), bias, x.dtype, False).multiply
    is_native = choice is not None and choice.kernel == "cpu.linear_16bit"
    return is_native and not torch.is_autocast_enabled("cpu")


def native_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return linear(x, None, None, plain_storage(weight, None, "tensor"), bias, x.dtype, False)


class _NativeLinear(torch.autograd.Function):
    """Unlike an 8-bit weight, this one may be learned."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return native_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (of_x, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, len(weight))
        return (
            grad @ weight if of_x else None,
            rows.T @ x.reshape(len(rows), -1) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
