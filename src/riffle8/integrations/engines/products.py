"""A layer's product as one operator, alone or with the norm or the activation before it.

An engine traces a model once and drops the guards, so every choice by the number of rows has to
stay inside an operator. All three end in the same arguments, which lets a pass exchange them.
"""

from torch import Tensor

from riffle8.ops.add_rmsnorm_quantize import Norm, add_rmsnorm_quantize
from riffle8.ops.definition import define_operator
from riffle8.ops.linear import linear
from riffle8.ops.silu_mul_quantize import silu_mul_quantize
from riffle8.ops.storage import Storage
from riffle8.ops.target import Target


def _linear(x: Tensor, w: Storage, bias: Tensor | None) -> Tensor:
    return linear(x, None, None, w, bias, x.dtype, False)


def _rmsnorm_linear(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, w: Storage, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The product, and `x + residual`, which is empty without a residual."""
    target = Target.input_of(w) or Target.floats(x.dtype)
    values, scale, total = add_rmsnorm_quantize(x, residual, Norm(weight, eps, 0.0), target)
    y = _product(values, scale, target, w, bias, x)
    return y, x.new_empty(0) if residual is None else total


def _silu_mul_linear(gate_up: Tensor, w: Storage, bias: Tensor | None) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    target = Target.input_of(w) or Target.floats(gate_up.dtype, (1024,))
    return _product(*silu_mul_quantize(gate, up, target), target, w, bias, gate_up)


def _product(
    values: Tensor, scale: Tensor | None, of: Target, w: Storage, bias: Tensor | None, like: Tensor
) -> Tensor:
    if scale is None:  # floats, for a rule that no fused quantizer provides
        return _linear(values, w, bias)
    return linear(values, *of.for_product(values, scale), w, bias, like.dtype, False)


def _allocate(x: Tensor, w: Storage, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]))


def _allocate_with_sum(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, w: Storage, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _allocate(x, w, bias), x.new_empty(0 if residual is None else x.shape)


engine_linear = define_operator("engine_linear", _linear, _allocate, detached=True)
engine_rmsnorm_linear = define_operator(
    "engine_rmsnorm_linear", _rmsnorm_linear, _allocate_with_sum, detached=True
)
engine_silu_mul_linear = define_operator(
    "engine_silu_mul_linear", _silu_mul_linear, _allocate, detached=True
)
