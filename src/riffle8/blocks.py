"""Scale blocks: which elements of a tensor share one scale."""

from collections.abc import Sequence

import torch
from torch import Tensor

Block = tuple[int, ...]
BlockLike = str | Sequence[int]

_NAMES = ("tensor", "row", "column")


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return ceil_div(size, step) * step


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def check_block(block: object) -> str | Block:
    """`block` as a hashable value, if it is one that some tensor could have."""
    if isinstance(block, str) and block in _NAMES:
        return block
    if (
        isinstance(block, (tuple, list))
        and block
        and all(type(extent) is int and extent > 0 for extent in block)
    ):
        return tuple(block)
    raise ValueError(
        f"block must be 'tensor', 'row', 'column' or a tuple of positive integers, got {block!r}"
    )


def resolve_block(block: BlockLike, shape: Sequence[int]) -> Block:
    """The extent of `block` along each axis of a tensor of `shape`."""
    checked = check_block(block)
    whole = tuple(max(size, 1) for size in shape)
    if checked == "tensor":
        return whole
    if checked == "row":
        return (1,) * (len(shape) - 1) + whole[-1:]
    if isinstance(checked, str):
        return (*whole[:-1], 1)
    if len(checked) > len(shape):
        raise ValueError(f"block {checked} has more dimensions than the shape {tuple(shape)}")
    return (1,) * (len(shape) - len(checked)) + checked


def matrix_block(block: str | Block, rows: int, columns: int) -> tuple[int, int]:
    """The extents of a block over a matrix, no larger than that matrix."""
    block_rows, block_columns = resolve_block(block, (rows, columns))
    return min(block_rows, rows), min(block_columns, columns)


def block_grid(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of the scales. Blocks at an edge may be partial."""
    return tuple(ceil_div(size, extent) for size, extent in zip(shape, block, strict=True))


def rows_per_scale(shape: Sequence[int], block: Block) -> int | None:
    """How many consecutive rows share a scale once the leading axes are merged into one.

    None if the blocks are not runs of equally many rows.
    """
    leading = [(size, min(extent, size)) for size, extent in zip(shape, block, strict=True)][:-1]
    rows = 1
    while leading and leading[-1][0] == leading[-1][1]:
        rows *= leading.pop()[0]
    if not leading:
        return max(rows, 1)
    *outer, (size, extent) = leading
    if any(outer_extent > 1 for _, outer_extent in outer):
        return None
    if size % max(extent, 1) and any(outer_size > 1 for outer_size, _ in outer):
        return None
    return max(rows * extent, 1)


def spread(per_block: Tensor, shape: Sequence[int], block: Block) -> Tensor:
    """One value a block, repeated until it broadcasts against a tensor of `shape`."""
    for axis, (size, extent) in enumerate(zip(shape, block, strict=True)):
        if 1 < extent < size:
            owner = torch.arange(size, device=per_block.device) // extent
            per_block = per_block.index_select(axis, owner)
    return per_block


def block_maximum(x: Tensor, block: Block) -> Tensor:
    """The largest element of each block of a non-empty tensor; NaN where the block holds one."""
    for axis in reversed(range(x.dim())):
        size, extent = x.shape[axis], block[axis]
        if extent == 1:
            continue
        whole, rest = divmod(size, extent)
        parts = []
        if whole:
            blocks = x.narrow(axis, 0, size - rest).unflatten(axis, (whole, extent))
            parts.append(blocks.amax(axis + 1))
        if rest:
            parts.append(x.narrow(axis, size - rest, rest).amax(axis, keepdim=True))
        x = torch.cat(parts, axis) if len(parts) > 1 else parts[0]
    return x
