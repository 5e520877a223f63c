"""Quantizing `gelu(x)`, in one pass. Another activation may take GELU's place."""

import math

import torch
from torch import Tensor

from riffle8.ops.arguments import Form, form_of, kernel_input
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import GeluQuantizeProblem


def gelu_quantize(
    x: Tensor, target: Target, activation: str = "gelu"
) -> tuple[Tensor, Tensor | None]:
    """The codes and their scales. No gradient is recorded."""
    codes, scale = _operator(x, target, activation)
    return codes, target.scale_beside(scale)


def plan(x: Tensor, target: Target, activation: str = "gelu") -> Choice | None:
    """None if x is empty."""
    return _plan(form_of(x), target[:-1], activation)


@planned
def _plan(x: Form, target_fields: tuple, activation: str) -> Choice | None:
    if math.prod(x[0]) == 0:
        return None
    quantize = Target._make((*target_fields, None)).problem(x)
    return choose(GeluQuantizeProblem(quantize, activation), x[2])


def _run(x: Tensor, target: Target, activation: str) -> tuple[Tensor, Tensor]:
    codes, scale = _allocate(x, target, activation)
    if choice := plan(x, target, activation):
        choice.launch(kernel_input(x), codes, target.scale_beside(scale), target.amax_limit)
    return codes, scale


def _allocate(x: Tensor, target: Target, activation: str) -> tuple[Tensor, Tensor]:
    grid = target.computed_grid(x.shape)
    return x.new_empty(x.shape, dtype=target.dtype), x.new_empty(grid, dtype=torch.float32)


_operator = define_operator("gelu_quantize", _run, _allocate)
