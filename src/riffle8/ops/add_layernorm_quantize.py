"""Adding a residual, layer normalization and quantizing, in one pass."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.backends.kernel import LayerNormOperands
from riffle8.ops.arguments import (
    Form,
    check_alike,
    check_float_dtype,
    kernel_dtype,
    kernel_input,
    optional_form,
)
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import LayerNormQuantizeProblem


class LayerNorm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    carries_normalized: bool = False  # to the next residual, as a post-norm layer does
    x_gain: Tensor | None = None  # multiplies x before the residual is added
    # A diffusion block's scale and shift, both or neither. Here, a scale is what codes have.
    stretch: Tensor | None = None
    shift: Tensor | None = None


def add_layernorm_quantize(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The codes, their scales, and the next residual. No gradient is recorded."""
    if x.dtype is torch.float64:  # kernels would round the sum to float32
        _check(_forms(x, residual, norm))
        total = x if norm.x_gain is None else x * norm.x_gain
        total = total if residual is None else total + residual
        codes, scale, y = _operator(total.float(), None, norm._replace(x_gain=None), target)
        return codes, target.scale_beside(scale), y.double() if norm.carries_normalized else total
    codes, scale, carried = _operator(x, residual, norm, target)
    return codes, target.scale_beside(scale), carried if _carries(residual, norm) else x


def plan(x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target) -> Choice | None:
    """None if x is empty."""
    return _plan(_forms(x, residual, norm), norm.carries_normalized, target[:-1])


def _inputs(x: Tensor, residual: Tensor | None, norm: LayerNorm) -> tuple[Tensor | None, ...]:
    """In the order of `LayerNormOperands`."""
    return x, norm.x_gain, residual, norm.weight, norm.bias, norm.stretch, norm.shift


def _forms(x: Tensor, residual: Tensor | None, norm: LayerNorm) -> tuple:
    return tuple(map(optional_form, _inputs(x, residual, norm)))


def _carries(residual: Tensor | None, norm: LayerNorm) -> bool:
    return norm.carries_normalized or residual is not None


def _check(forms: tuple) -> None:
    (shape, dtype, device), x_gain, residual, weight, bias, stretch, shift = forms
    if residual is not None:
        check_alike("residual", residual, shape, device)
        if residual[1] != dtype:
            raise TypeError(f"residual must have x's dtype, {dtype}, got {residual[1]}")
    for name, form in (("x_gain", x_gain), ("weight", weight), ("bias", bias)):
        if form is not None:
            check_alike(name, form, shape[-1:], device)
    if stretch is not None:
        _check_modulation(forms[0], stretch)
        check_alike("modulation's shift", shift, stretch[0], device)


def _check_modulation(x: Form, stretch: Form) -> None:
    (shape, _, device), found = x, tuple(stretch[0])
    check_float_dtype("the dtype of modulation's scale", stretch[1])
    *leading, columns = shape
    fitting = [(*leading[:own], *[1] * (len(leading) - own), columns) for own in range(len(shape))]
    if found not in fitting or stretch[2] != device:
        raise ValueError(
            f"modulation's scale must have shape {' or '.join(dict.fromkeys(map(str, fitting)))} "
            f"on {device}, got {found} on {stretch[2]}"
        )


@planned
def _plan(forms: tuple, carries_normalized: bool, target_fields: tuple) -> Choice | None:
    _check(forms)
    x, _, residual, _, _, stretch, _ = forms
    if math.prod(x[0]) == 0:
        return None
    carried = x if carries_normalized else residual
    problem = LayerNormQuantizeProblem(
        Target._make((*target_fields, None)).problem(x),
        tuple(None if each is None else kernel_dtype(each[1]) for each in (*forms, carried)),
        carries_normalized,
        modulated_rows=1 if stretch is None else math.prod(x[0]) // math.prod(stretch[0]),
    )
    return choose(problem, x[2])


def _run(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    choice = plan(x, residual, norm, target)
    codes, scale, carried = _allocate(x, residual, norm, target)
    if choice is not None:
        inputs = [
            None if each is None else kernel_input(each) for each in _inputs(x, residual, norm)
        ]
        operands = LayerNormOperands._make((*inputs, carried if _carries(residual, norm) else None))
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


def _shapes(
    x: Tensor, residual: Tensor | None, norm: LayerNorm, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    _check(_forms(x, residual, norm))
    return _allocate(x, residual, norm, target)


_operator = define_operator("add_layernorm_quantize", _run, _shapes)
