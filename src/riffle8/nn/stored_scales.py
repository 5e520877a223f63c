"""Scales as exporters store them beside a weight's codes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from riffle8.blocks import Block, block_grid, block_maximum, resolve_block
from riffle8.rotation import FACTORS

# All of them multiply, those called "inv" too.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scale_inv", "qscale_weight")
INPUT_SCALES = ("input_scale", "activation_scale", "qscale_act")
# Beside rotated codes, so that whoever takes the tensors without the configuration can tell.
ROTATION = "weight_rotation"


def fits_grid(shape: Sequence[int], grid: Sequence[int]) -> bool:
    """Whether scales of `shape` are one of the ways in which exporters spell `grid`."""
    n, k = grid
    spellings: list[tuple[int, ...]] = [(n, k), (n, 1, k, 1)]
    if k == 1:
        spellings += [(n,), ()] if n == 1 else [(n,)]
    return tuple(shape) in spellings


def widen_scale(name: str, stored: Tensor) -> Tensor:
    """As float32 on the CPU, checked. Bytes are the exponents of powers of two."""
    stored = stored.detach().cpu()
    if stored.dtype == torch.uint8:
        stored = stored.view(torch.float8_e8m0fnu)
    if not stored.is_floating_point():
        raise ValueError(f"{name} must hold floats, got {stored.dtype}")
    scale = stored.float()
    bad = scale[~(scale.isfinite() & (scale >= 0))]
    if len(bad):
        raise ValueError(f"{name} must be positive and finite, but holds {bad[0].item()}")
    return scale


def stored_rotation(name: str, stored: Tensor) -> int:
    if stored.numel() != 1 or stored.item() not in FACTORS:
        sizes = " or ".join(map(str, FACTORS))
        raise ValueError(f"{name} must hold the one number {sizes}, but holds {stored}")
    return int(stored.item())


def weight_scale(name: str, stored: Tensor, codes: Tensor, block: str | Block) -> Tensor:
    """The scales of `codes` `[N, K]` in the shape of their grid."""
    extents = resolve_block(block, codes.shape)
    grid = block_grid(codes.shape, extents)
    if not fits_grid(stored.shape, grid):
        raise ValueError(f"{name} has shape {tuple(stored.shape)}, not {grid}")
    scale = widen_scale(name, stored).reshape(grid)
    if (is_zero := scale == 0).any():
        # Some exporters give a pruned row the scale 0. For zero codes any other means the same.
        if block_maximum(codes.float().abs(), extents).cpu()[is_zero].any():
            raise ValueError(f"{name} is zero for codes that are not")
        scale = scale.masked_fill(is_zero, 1.0)
    return scale
