"""Quantizing `silu(gate) * up`, in one pass. A GELU may take SiLU's place."""

import itertools
import math

import torch
from torch import Tensor

from riffle8.ops.arguments import Form, check_alike, form_of, kernel_input
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import SiluQuantizeProblem


def silu_mul_quantize(
    gate: Tensor, up: Tensor, target: Target, activation: str = "silu"
) -> tuple[Tensor, Tensor | None]:
    """The codes and their scales. No gradient is recorded."""
    codes, scale = _operator(gate, up, target, activation)
    return codes, target.scale_beside(scale)


def plan(
    gate: Tensor, up: Tensor, target: Target, activation: str = "silu"
) -> tuple[Choice | None, tuple, bool]:
    """The kernel, the shape of the scales to compute, and whether the inputs can stay in place."""
    is_aligned = (gate.data_ptr() | up.data_ptr()) % 16 == 0
    strides = gate.stride() if is_aligned and gate.stride() == up.stride() else None
    return _plan(form_of(gate), form_of(up), strides, target[:-1], activation)


def _check(gate: Form, up: Form) -> None:
    check_alike("up", up, gate[0], gate[2])
    if up[1] != gate[1]:
        raise TypeError(f"up must have gate's dtype, {gate[1]}, got {up[1]}")


@planned
def _plan(
    gate: Form, up: Form, strides: tuple | None, target_fields: tuple, activation: str
) -> tuple[Choice | None, tuple, bool]:
    _check(gate, up)
    (shape, dtype, device), target = gate, Target._make((*target_fields, None))
    if math.prod(shape) == 0:
        return None, target.computed_grid(shape), False
    stride = None if strides is None or dtype == torch.float64 else _row_stride(gate, strides)
    row_stride = shape[-1] if stride is None else stride
    problem = SiluQuantizeProblem(target.problem(gate), row_stride, activation)
    return choose(problem, device), target.computed_grid(shape), stride is not None


def _row_stride(form: Form, strides: tuple) -> int | None:
    """How far apart the rows are, if each is contiguous and all are equally far apart."""
    shape = form[0]
    if strides[-1] != 1:
        return None
    axes = [(size, stride) for size, stride in zip(shape[:-1], strides, strict=False) if size > 1]
    if not axes:
        return strides[-2] if len(shape) > 1 else shape[-1]  # as it would be for more rows
    nested = all(outer[1] == inner[0] * inner[1] for outer, inner in itertools.pairwise(axes))
    return axes[-1][1] if nested else None


def _run(gate: Tensor, up: Tensor, target: Target, activation: str) -> tuple[Tensor, Tensor]:
    choice, grid, in_place = plan(gate, up, target, activation)
    codes, scale = _allocate(gate, target, grid)
    if choice is not None:
        if not in_place:
            gate, up = kernel_input(gate), kernel_input(up)
        choice.launch(gate, up, codes, target.scale_beside(scale), target.amax_limit)
    return codes, scale


def _allocate(gate: Tensor, target: Target, grid: tuple) -> tuple[Tensor, Tensor]:
    return gate.new_empty(gate.shape, dtype=target.dtype), gate.new_empty(grid, dtype=torch.float32)


def _shapes(gate: Tensor, up: Tensor, target: Target, activation: str) -> tuple[Tensor, Tensor]:
    _check(form_of(gate), form_of(up))
    return _allocate(gate, target, target.computed_grid(gate.shape))


_operator = define_operator("silu_mul_quantize", _run, _shapes)
