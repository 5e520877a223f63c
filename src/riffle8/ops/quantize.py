"""Quantizing a float tensor to codes and scales."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from riffle8.backends.reference.quantize import symmetric_scale, zero_invalid_rows
from riffle8.blocks import BlockLike, block_grid, resolve_block
from riffle8.formats import FORMATS, Format
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import (
    check_float_dtype,
    given_scale,
    kernel_dtype,
    kernel_input,
    positive_number,
)
from riffle8.ops.choice import PLAN_CACHE_SIZE, Choice, choose, first_backend
from riffle8.problem import QuantizeProblem
from riffle8.tracing import is_traced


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
) -> tuple[Tensor, Tensor]:
    """The codes, in x's shape, and the scales, in the shape of the block grid."""
    amax_limit, rows = _check(x, amax_limit, rows)
    extents = resolve_block(block, x.shape)
    if rounding not in ("nearest", "stochastic"):
        raise ValueError(f"rounding must be 'nearest' or 'stochastic', got {rounding!r}")
    if scale is not None and amax_limit is not None:
        raise ValueError("amax_limit bounds a computed scale, so it cannot go with a given one")
    if generator is not None and generator.device.type != x.device.type:
        raise ValueError(f"generator is on {generator.device}, but x is on {x.device}")
    given = None if scale is None else given_scale(scale, x.shape, block, x.device)
    noise = None
    if rounding == "stochastic":
        noise = torch.rand(x.shape, generator=generator, dtype=torch.float32, device=x.device)

    run = _quantize_op if is_traced(x) else _quantize
    codes, computed = run(x.detach(), format.dtype, extents, given, amax_limit, rows, noise)
    return codes, computed if given is None else given


def compute_scale(
    x: Tensor,
    format: Format,
    block: BlockLike,
    *,
    amax_limit: float | None = None,
    rows: int | Tensor | None = None,
) -> Tensor:
    amax_limit, rows = _check(x, amax_limit, rows)
    extents = resolve_block(block, x.shape)
    if x.numel() == 0:
        return x.new_empty(block_grid(x.shape, extents), dtype=torch.float32)
    return symmetric_scale(zero_invalid_rows(x.detach(), rows), format, extents, amax_limit)


def _check(
    x: Tensor, amax_limit: float | None, rows: int | Tensor | None
) -> tuple[float | None, Tensor | None]:
    check_float_dtype("x's dtype", x.dtype)
    if x.dim() == 0:
        raise ValueError("x must have at least one dimension, got a scalar")
    if amax_limit is not None:
        amax_limit = positive_number("amax_limit", amax_limit)
    return amax_limit, None if rows is None else _row_count(rows, x)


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


@functools.lru_cache(PLAN_CACHE_SIZE)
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
    backend: str | None,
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
    )
    return choose(problem, device, backend)


def _allocate(
    x: Tensor, dtype: torch.dtype, block: Sequence[int], given: Tensor | None, *_: object
) -> tuple[Tensor, Tensor]:
    grid = block_grid(x.shape, tuple(block)) if given is None else (0,)
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(grid, dtype=torch.float32)


def _quantize(
    x: Tensor,
    dtype: torch.dtype,
    block: Sequence[int],
    given: Tensor | None,
    amax_limit: float | None,
    rows: Tensor | None,
    noise: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The codes and the computed scales, which are empty if a scale is given."""
    codes, computed = _allocate(x, dtype, block, given)
    if x.numel():
        options = (option is not None for option in (given, amax_limit, rows, noise))
        choice = plan_quantize(
            x.shape, x.dtype, x.device, dtype, tuple(block), *options, first_backend.get()
        )
        scale = computed if given is None else given
        choice.launch(kernel_input(x), codes, scale, None, amax_limit, rows, noise)
    return codes, computed


_quantize_op = torch.library.custom_op("riffle8::quantize", _quantize, mutates_args=())
_quantize_op.register_fake(_allocate)
