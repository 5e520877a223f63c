"""Quantizing a float tensor to codes and scales."""

import torch
from torch import Tensor

from riffle8.blocks import Block, BlockLike, block_grid, resolve_block
from riffle8.formats import FORMATS, Format
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import (
    kernel_dtype,
    kernel_input,
)
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import QuantizeProblem, ScaleProblem


def quantize(
    x: Tensor,
    format: Format,
    block: BlockLike,
    *,
    scale: float | Tensor | None = None,
    amax_limit: float | None = None,
    rows: int | Tensor | None = None,
    rounding: str = "nearest",
    generator: torch.Generator | None = None,
    rotation: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The codes, in x's shape, and the scales, in the shape of the block grid."""
    target = Target.checked(x, format, block, scale, amax_limit, rotation)
    valid_rows = None if rows is None else _row_count(rows, x)
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', got {rounding!r}")
    if generator is not None and generator.device.type != x.device.type:
        raise ValueError(f"generator is on {generator.device}, but x is on {x.device}")
    noise = None
    if rounding == "stochastic":
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float32, device=x.device)

    extents, options = resolve_block(block, x.shape), (target.amax_limit, valid_rows, noise)
    codes, computed = _quantize_operator(
        x.detach(), format.dtype, extents, target.scale, *options, rotation
    )
    return codes, computed if target.scale is None else target.scale


def compute_scale(
    x: Tensor,
    format: Format,
    block: BlockLike,
    *,
    amax_limit: float | None = None,
    rows: int | Tensor | None = None,
    rotation: int | None = None,
) -> Tensor:
    limit = Target.checked(x, format, block, None, amax_limit, rotation).amax_limit
    valid_rows = None if rows is None else _row_count(rows, x)
    return _scale_operator(
        x.detach(), format.dtype, resolve_block(block, x.shape), limit, valid_rows, rotation
    )


def _row_count(rows: int | Tensor, x: Tensor) -> Tensor:
    if isinstance(rows, Tensor):
        if rows.numel() != 1 or rows.is_floating_point() or rows.dtype == torch.bool:
            raise TypeError(
                f"rows must hold one integer, got {rows.dtype} of shape {tuple(rows.shape)}"
            )
        if rows.device == x.device:
            return rows.reshape(()).long()
        if not rows.is_cpu:
            raise ValueError(f"rows is on {rows.device}, but x is on {x.device}")
        rows = int(rows)
    if isinstance(rows, bool) or not isinstance(rows, int):
        raise TypeError(f"rows must be an int or a tensor, got {type(rows).__name__}")
    total = x.shape[:-1].numel()
    if not 0 <= rows <= total:
        raise ValueError(f"rows must be between 0 and x's {total} rows, got {rows}")
    return torch.full((), rows, dtype=torch.int64, device=x.device)


@planned
def plan_quantize(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    codes_dtype: torch.dtype,
    block: tuple[int, ...],
    given: bool,
    amax_limit: bool,
    masks_rows: bool,
    stochastic: bool,
    rotation: int | None,
) -> Choice:
    problem = QuantizeProblem(
        capabilities_of(device),
        tuple(shape),
        kernel_dtype(dtype),
        FORMATS[codes_dtype],
        block,
        scaling="given" if given else "computed",
        amax_limit=amax_limit,
        masks_rows=masks_rows,
        stochastic=stochastic,
        rotation=rotation,
    )
    return choose(problem, device)


def _allocate(
    x: Tensor, dtype: torch.dtype, block: Block, given: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    grid = block_grid(x.shape, block) if given is None else (0,)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(grid, dtype=torch.float32)


def _quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    given: Tensor | None,
    amax_limit: float | None,
    rows: Tensor | None,
    noise: Tensor | None,
    rotation: int | None,
) -> tuple[Tensor, Tensor]:
    """The codes and the computed scales, which are empty if a scale is given."""
    codes, computed = _allocate(x, dtype, block, given)
    if x.numel():
        options = given is not None, amax_limit is not None, rows is not None, noise is not None
        choice = plan_quantize(x.shape, x.dtype, x.device, dtype, block, *options, rotation)
        scale = computed if given is None else given
        choice.launch(kernel_input(x), codes, scale, None, amax_limit, rows, noise)
    return codes, computed


_quantize_operator = define_operator("quantize", _quantize, _allocate)


@planned
def plan_scale(problem: QuantizeProblem, device: torch.device) -> Choice:
    return choose(ScaleProblem(problem), device)


def _allocate_scale(x: Tensor, dtype: torch.dtype, block: Block, *_: object) -> Tensor:
    return x.new_empty(block_grid(x.shape, block), dtype=torch.float32)


def _compute_scale(
    x: Tensor,
    dtype: torch.dtype,
    block: Block,
    amax_limit: float | None,
    rows: Tensor | None,
    rotation: int | None,
) -> Tensor:
    scale = _allocate_scale(x, dtype, block)
    if x.numel():
        problem = QuantizeProblem(
            capabilities_of(x.device),
            tuple(x.shape),
            kernel_dtype(x.dtype),
            FORMATS[dtype],
            block,
            amax_limit=amax_limit is not None,
            masks_rows=rows is not None,
            rotation=rotation,
        )
        choice = plan_scale(problem, x.device)
        choice.launch(kernel_input(x), scale, amax_limit, rows)
    return scale


_scale_operator = define_operator("compute_scale", _compute_scale, _allocate_scale)
