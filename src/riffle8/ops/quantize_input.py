"""A product's input quantizer as an operator of its own, for `torch.compile`.

Apart from the product, Inductor can run it once for all layers that read the input, and write it
into the kernel that makes the input. Any other compiler backend calls riffle8's kernel.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from riffle8.blocks import resolve_block
from riffle8.compat.inductor import hold_rows_in_registers, rewrite_calls
from riffle8.compat.torch_internals import constant_when_compiled
from riffle8.formats import FORMATS, HALF_DTYPES, SMALLEST_AMAX
from riffle8.hardware import capabilities_of
from riffle8.ops.allocation import Allocator, allocator
from riffle8.ops.arguments import Form, form_of, kernel_input
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, needs_gradient, planned
from riffle8.ops.storage import Storage
from riffle8.ops.target import Target

# For an H100's rows of 12,288, Inductor's fused kernel took longer than its own and ours together.
_LONGEST_HELD_ROW = 8192


def target_apart(x: Tensor, w: Storage, bias: Tensor | None) -> Target | None:
    """While compiling: what to quantize x to, or None if that is left to the product."""
    fits = x.dim() > 0 and x.shape[-1] == w.shape[-1] > 0 and x.device == w.packed.device
    if not fits or x.dtype not in (*HALF_DTYPES, torch.float32) or needs_gradient(x, bias):
        return None
    return Target.input_of(w) if _gains_from_fusion(x.device) else None


def quantize_input(x: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    codes, computed = _operator(x, target)
    return codes, computed if target.scale is None else target.scale


@constant_when_compiled
def _gains_from_fusion(device: torch.device) -> bool:
    return capabilities_of(device).is_gpu  # on a CPU, the product quantizes rows in its cache


@planned
def _plan(x: Form, target_fields: tuple) -> tuple[Choice | None, Allocator, Allocator]:
    (shape, dtype, device), target = x, Target._make((*target_fields, None))
    problem = target.problem((_as_matrix(shape), dtype, device))
    return (
        choose(problem, device) if math.prod(shape) else None,
        allocator(shape, target.dtype, device),
        allocator(_grid(shape, target), torch.float32, device),
    )


def _as_matrix(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _grid(shape: Sequence[int], target: Target) -> tuple[int, ...]:
    """Of the scales, as products take it, so that they can share them."""
    return target.computed_grid(_as_matrix(shape))


def _run(x: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    choice, new_codes, new_scale = _plan(form_of(x), target[:-1])
    codes, computed = new_codes(), new_scale()
    if choice:
        scale = target.scale_beside(computed)
        choice.launch(kernel_input(x), codes, scale, None, target.amax_limit, None, None)
    return codes, computed


def _allocate(x: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    _teach_inductor()  # not on import, as importing Inductor takes seconds
    grid = _grid(x.shape, target)
    return x.new_empty(x.shape, dtype=target.dtype), x.new_empty(grid, dtype=torch.float32)


@functools.cache
def _teach_inductor() -> None:
    operator = torch.ops.riffle8.quantize_input.default
    rewrite_calls(operator, _can_spell_out, _spelled_out)
    hold_rows_in_registers(operator)


def _can_spell_out(x: Tensor, rule: str, scale: Tensor | None) -> bool:
    target, hardware = Target.from_flat(rule, scale), capabilities_of(x.device)
    format = FORMATS[target.dtype]
    if (
        format.is_float
        and hardware.is_gpu
        and (not hardware.fp8 or format.is_fnuz != hardware.fnuz)
    ):
        return False  # Triton has no such type there
    # Inductor would take each of a rotation's six rounds through memory.
    if target.rotation:
        return False
    size = _group_size(target, x.shape[-1])
    return scale is not None or bool(x.shape[-1] % size == 0 and size <= _LONGEST_HELD_ROW)


def _spelled_out(x: Tensor, rule: str, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    target = Target.from_flat(rule, scale)
    format, values = FORMATS[target.dtype], x.float()
    if scale is None:
        values = values.unflatten(-1, (-1, _group_size(target, x.shape[-1])))
        amax = values.abs().amax(-1).reshape(_as_matrix(values.shape[:-1]))
        amax = amax if target.amax_limit is None else amax.clamp_max(target.amax_limit)
        computed = amax.clamp_min(SMALLEST_AMAX) / format.qmax
        values = (values * computed.reciprocal().view(*values.shape[:-1], 1)).flatten(-2)
    else:
        computed, values = scale.new_empty(0), values / scale.view(())
    if scale is not None or target.amax_limit is not None:
        values = values.clamp(*target.problem(form_of(x)).bounds)
    codes = (values if format.is_float else values.round()).to(target.dtype)
    return codes.contiguous(), computed.contiguous()


def _group_size(target: Target, columns: int) -> int:
    return min(resolve_block(target.block, (columns,))[0], columns)


_operator = define_operator("quantize_input", _run, _allocate, detached=True)
