"""Adding a residual, layer normalization and quantizing, in one pass."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.backends.kernel import LayerNormOperands
from riffle8.ops.arguments import Form, check_alike, kernel_aligned, optional_form
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import LayerNormQuantizeProblem


class LayerNorm(NamedTuple):
    """Its tensors have x's dtype."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    carries_normalized: bool = False  # to the next residual, as a post-norm layer does
    x_gain: Tensor | None = None  # multiplies x before the residual is added


def add_layernorm_quantize(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The codes, their scales, and the next residual. No gradient is recorded."""
    codes, scale, carried = _operator(x, residual, norm, target)
    return codes, target.scale_beside(scale), carried if _carries(residual, norm) else x


def plan(x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target) -> Choice | None:
    """None if x is empty."""
    forms = map(optional_form, (x, norm.x_gain, residual, norm.weight, norm.bias))
    return _plan(tuple(forms), norm.carries_normalized, target[:-1])


def _carries(residual: Tensor | None, norm: LayerNorm) -> bool:
    return norm.carries_normalized or residual is not None


@planned
def _plan(forms: tuple, carries_normalized: bool, target_fields: tuple) -> Choice | None:
    x: Form = forms[0]
    shape, dtype, device = x
    if dtype is torch.float64:
        raise TypeError("add_layernorm_quantize does not compute in float64")
    for name, form in zip(LayerNormOperands._fields, forms, strict=False):
        if form is not None:
            check_alike(name, form, shape if name in ("x", "residual") else shape[-1:], device)
            if form[1] != dtype:
                raise TypeError(f"{name} must have x's dtype, {dtype}, got {form[1]}")
    if math.prod(shape) == 0:
        return None
    quantize = Target._make((*target_fields, None)).problem(x)
    return choose(LayerNormQuantizeProblem(quantize, carries_normalized), device)


def _run(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    choice = plan(x, residual, norm, target)
    codes, scale, carried = _allocate(x, residual, norm, target)
    if choice is not None:
        inputs = x, norm.x_gain, residual, norm.weight, norm.bias
        operands = LayerNormOperands._make(
            None if each is None else kernel_aligned(each)
            for each in (*inputs, carried if _carries(residual, norm) else None)
        )
        choice.launch(operands, codes, target.scale_beside(scale), norm.eps, target.amax_limit)
    return codes, scale, carried


def _allocate(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape, dtype=target.dtype),
        x.new_empty(target.computed_grid(x.shape), dtype=torch.float32),
        x.new_empty(x.shape if _carries(residual, norm) else 0),
    )


_operator = define_operator("add_layernorm_quantize", _run, _allocate)
