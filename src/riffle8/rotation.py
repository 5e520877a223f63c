"""Rotating runs of a row before it is rounded, which spreads an outlier over its neighbours.

Each matrix is symmetric and orthogonal. So it is its own inverse, and `(x H)(w H)^T = x w^T`.
"""

import math

import torch
from torch import Tensor

# By its size, the small matrix whose Kronecker power is the rotation, before that is normalized.
FACTORS = {64: ((1, 1), (1, -1))}  # Sylvester's Hadamard matrix


def check_rotation(rotation: object) -> int | None:
    if rotation is None or (type(rotation) is int and rotation in FACTORS):
        return rotation
    sizes = " or ".join(map(str, FACTORS))
    raise ValueError(f"rotation must be {sizes} or None, got {rotation!r}")


def rotated_columns(columns: int, rotation: int | None) -> int:
    """How many leading elements of a row are rotated. What fills no whole run stays as it is."""
    return 0 if rotation is None else columns - columns % rotation


def rotate(x: Tensor, rotation: int | None) -> Tensor:
    """Along the last axis, in float32 or x's wider dtype. Kernels add in this very order."""
    whole = rotated_columns(x.shape[-1], rotation)
    if rotation is None or whole == 0:
        return x
    wide, factor = x.to(torch.promote_types(x.dtype, torch.float32)), FACTORS[rotation]
    # With the runs side by side, each sum passes over long stretches of memory.
    runs = wide[..., :whole].reshape(-1, rotation).T.contiguous() / math.sqrt(rotation)
    count, distance = runs.shape[1], 1
    while distance < rotation:
        parts = runs.view(rotation // (len(factor) * distance), len(factor), distance * count)
        runs = torch.stack([_signed_sum(parts, signs) for signs in factor], 1)
        distance *= len(factor)
    rotated = runs.view(rotation, count).T.reshape(*x.shape[:-1], whole)
    return torch.cat((rotated, wide[..., whole:]), -1)


def _signed_sum(parts: Tensor, signs: tuple[int, ...]) -> Tensor:
    total = parts[:, 0] if signs[0] > 0 else -parts[:, 0]
    for index, sign in enumerate(signs[1:], 1):
        total = total + parts[:, index] if sign > 0 else total - parts[:, index]
    return total
