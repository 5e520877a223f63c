"""A layer's eager call on a GPU, with as little Python as two launches allow.

For few rows the host sets the pace. So the usual case passes over the general path's layers of
calls, and x's codes and scales get one allocation and no tensors. The kernels are the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from riffle8.backends.kernel import address_form
from riffle8.blocks import round_up
from riffle8.compat.torch_internals import is_transformed
from riffle8.ops.allocation import allocator
from riffle8.ops.definition import planned
from riffle8.ops.linear_plan import Signature, plan_linear
from riffle8.ops.storage import Spec
from riffle8.problem import QuantizeProblem
from riffle8.tensor import PackedTensor
from riffle8.tracing import is_traced


def call_directly(x: Tensor, w: PackedTensor, bias: Tensor | None) -> Tensor | None:
    """`linear(x, w, bias)`, or None unless this is the usual case."""
    if is_traced(x) or not x.is_cuda or w._transposed or w._input_scale is not None:
        return None
    if is_transformed() or (x.requires_grad and is_grad_enabled()):
        return None
    packed: Any = w._packed
    if (index := x.get_device()) != packed.get_device():
        return None
    bias_form = bias_address = None
    if bias is not None:
        is_plain = type(bias) is nn.Parameter and bias.is_contiguous()
        if not is_plain or bias.get_device() != index or (bias.requires_grad and is_grad_enabled()):
            return None
        bias_form, bias_address = (bias.shape, bias.dtype), bias.data_ptr()
    call = _plan(index, x.shape, x.dtype, w._stored_shape, packed.dtype, w._spec, bias_form)
    if call is None or not x.is_contiguous() or (address := x.data_ptr()) % 16:
        return None
    return call(address, packed.data_ptr(), w._scale.data_ptr(), bias_address)  # type: ignore[union-attr]


@planned
def _plan(
    gpu: int,
    x_shape: tuple[int, ...],
    dtype: torch.dtype,
    w_shape: tuple[int, ...],
    w_dtype: torch.dtype,
    spec: Spec,
    bias_form: tuple[tuple[int, ...], torch.dtype] | None,
) -> Callable[[int, int, int, int | None], Tensor] | None:
    device = torch.device("cuda", gpu)
    w, bias = (w_shape, w_dtype, device, spec, False, False), bias_form and (*bias_form, device)
    steps = plan_linear(*Signature(x_shape, dtype, device, None, *w, bias, dtype, False, False))
    if steps.quantize is None or steps.multiply is None or dtype is torch.float64:
        return None
    quantize, multiply = address_form(steps.quantize.launch), address_form(steps.multiply.launch)
    inputs = steps.quantize.problem
    assert isinstance(inputs, QuantizeProblem)
    if quantize is None or multiply is None or inputs.zero_point:
        return None
    code_bytes, limit = round_up(inputs.rows * inputs.columns, 16), spec.input_amax_limit
    scale_bytes = 4 * inputs.rows * inputs.groups_per_row
    new_out, new_room = steps.new_out, allocator([code_bytes + scale_bytes], torch.uint8, device)

    def call(x: int, w: int, w_scale: int, bias: int | None) -> Tensor:
        out, room = new_out(), new_room()
        codes = room.data_ptr()
        scale = codes + code_bytes
        quantize(x, codes, scale, None, limit, None, None)
        multiply(codes, scale, None, w, w_scale, None, bias, out.data_ptr(), None, None)
        return out

    return call
