"""Laying tiles over each expert's run of rows, for Triton and Gluon kernels alike.

The rows that no expert takes form one more group, after the last expert's.
"""

import triton
import triton.language as tl

from riffle8.backends.gpu.tiles import later
from riffle8.problem import GroupedLinearProblem


def most_row_tiles(problem: GroupedLinearProblem, tile_m: int) -> int:
    """The host cannot see the offsets, so it launches enough programs for the worst ones."""
    # Each group that has a row begins a tile, and the other rows can only fill whole ones.
    groups = min(problem.linear.m, problem.experts + 1)
    return groups + (problem.linear.m - groups) // tile_m


@triton.jit
def _group_ends(
    offsets_ptr: tl.tensor, group: tl.tensor, m: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """Whatever the offsets hold, these never fall, and stay between 0 and m."""
    given = tl.load(offsets_ptr + group, (group >= 0) & (group < EXPERTS), 0)
    held = tl.where(group < EXPERTS, tl.minimum(tl.maximum(given, 0), m), m)
    return tl.associative_scan(held, 0, later)


@triton.jit
def expert_runs(
    offsets_ptr: tl.tensor,  # [EXPERTS] int32
    group: tl.tensor,  # a range that is longer than that
    m: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE_M: tl.constexpr,
) -> tl.tuple:
    """Each group's first row, its end, and its count of row tiles."""
    starts = _group_ends(offsets_ptr, group - 1, m, EXPERTS)
    ends = _group_ends(offsets_ptr, group, m, EXPERTS)
    return starts, ends, tl.cdiv(ends - starts, TILE_M)


@triton.jit
def find_row_tile(
    index: tl.tensor,  # among the row tiles of all groups
    group: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    tiles: tl.tensor,
    TILE_M: tl.constexpr,
) -> tl.tuple:
    """That tile's group, its first row, and the end of the group."""
    within = index - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (within >= 0) & (within < tiles)
    return (
        tl.sum(tl.where(is_mine, group, 0), 0),
        tl.sum(tl.where(is_mine, starts + within * TILE_M, 0), 0),
        tl.sum(tl.where(is_mine, ends, 0), 0),
    )
