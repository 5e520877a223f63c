"""Adding a residual, normalizing and quantizing, in one pass."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.ops.arguments import (
    Form,
    check_alike,
    form_of,
    kernel_dtype,
    kernel_input,
    optional_form,
)
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import NormQuantizeProblem


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    weight_offset: float
    smooth: Tensor | None = None


def add_rmsnorm_quantize(
    x: Tensor, residual: Tensor | None, norm: Norm, target: Target
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The codes, their scales, and `x + residual`. No gradient is recorded."""
    codes, scale, total = _operator(x, residual, norm, target)
    return codes, target.scale_beside(scale), x if residual is None else total


def plan(
    x: Tensor, residual: Tensor | None, norm: Norm, target: Target
) -> tuple[Choice | None, tuple]:
    """The kernel, None if x is empty, and the shape of the scales to compute."""
    return _plan(*_forms(x, residual, norm), target[:-1])


def _forms(
    x: Tensor, residual: Tensor | None, norm: Norm
) -> tuple[Form, Form | None, Form, Form | None]:
    return (
        form_of(x),
        optional_form(residual),
        form_of(norm.weight),
        optional_form(norm.smooth),
    )


def _check(x: Form, residual: Form | None, weight: Form, smooth: Form | None) -> None:
    shape, dtype, device = x
    if residual is not None:
        check_alike("residual", residual, shape, device)
        if residual[1] != dtype:
            raise TypeError(f"residual must have x's dtype, {dtype}, got {residual[1]}")
    check_alike("weight", weight, shape[-1:], device)
    if smooth is not None:
        check_alike("smooth", smooth, shape[-1:], device)


@planned
def _plan(
    x: Form,
    residual: Form | None,
    weight: Form,
    smooth: Form | None,
    target_fields: tuple,
) -> tuple[Choice | None, tuple]:
    _check(x, residual, weight, smooth)
    target = Target._make((*target_fields, None))
    if math.prod(x[0]) == 0:
        return None, target.computed_grid(x[0])
    problem = NormQuantizeProblem(
        target.problem(x),
        kernel_dtype(weight[1]),
        None if smooth is None else kernel_dtype(smooth[1]),
        has_residual=residual is not None and x[1] != torch.float64,
    )
    return choose(problem, x[2]), target.computed_grid(x[0])


def _run(
    x: Tensor, residual: Tensor | None, norm: Norm, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    """The scales are empty unless computed, and the sum is unless there is a residual."""
    choice, grid = plan(x, residual, norm, target)
    codes, scale, total = _allocate(x, residual, target, grid)
    if choice is None:
        return codes, scale, total
    if residual is not None and x.dtype is torch.float64:  # kernels would round the sum to float32
        x, residual = torch.add(x, residual, out=total), None
    choice.launch(
        kernel_input(x),
        None if residual is None else kernel_input(residual),
        kernel_input(norm.weight),
        None if norm.smooth is None else kernel_input(norm.smooth),
        None if residual is None else total,
        codes,
        target.scale_beside(scale),
        norm.eps,
        norm.weight_offset,
        target.amax_limit,
    )
    return codes, scale, total


def _allocate(
    x: Tensor, residual: Tensor | None, target: Target, grid: tuple
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty(x.shape, dtype=target.dtype),
        x.new_empty(grid, dtype=torch.float32),
        x.new_empty(0 if residual is None else x.shape),
    )


def _shapes(
    x: Tensor, residual: Tensor | None, norm: Norm, target: Target
) -> tuple[Tensor, Tensor, Tensor]:
    _check(*_forms(x, residual, norm))
    return _allocate(x, residual, target, target.computed_grid(x.shape))


_operator = define_operator("add_rmsnorm_quantize", _run, _shapes)
