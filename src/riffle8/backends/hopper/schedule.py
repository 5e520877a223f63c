"""Which tile of the output a persistent program takes next, in a dense or a grouped product."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from riffle8.backends.gpu.tiles import later, tile_position


class Sizes(NamedTuple):
    m: gl.tensor
    n: gl.tensor
    offsets_ptr: gl.tensor  # [experts] int32, or None for a dense product


class Place(NamedTuple):
    """Where a tile lies. Its lanes are its rows in shared memory, which `rows_of` maps to x's."""

    first_row: gl.tensor
    end_row: gl.tensor  # of its group
    first_column: gl.tensor
    expert: gl.tensor  # rows that no expert takes come last, under a number that is no expert's
    split: gl.tensor


@gluon.jit
def count_tiles(sizes: Sizes, C: gl.constexpr) -> gl.tensor:
    m, n, offsets_ptr = sizes
    if offsets_ptr is None:
        row_tiles = gl.cdiv(m, C.config.tile_m)
    else:
        ends, tiles = _groups(offsets_ptr, m, C)
        row_tiles = gl.sum(tiles, 0) + gl.cdiv(m - gl.max(ends, 0), C.config.tile_m)
    return row_tiles * gl.cdiv(n, C.config.tile_n) * C.config.splits


@gluon.jit
def locate(tile: gl.tensor, sizes: Sizes, C: gl.constexpr) -> Place:
    m, n, offsets_ptr = sizes
    column_tiles = gl.cdiv(n, C.config.tile_n)
    split, tile = tile % C.config.splits, tile // C.config.splits
    start, end, expert = gl.to_tensor(0), m, gl.to_tensor(0)
    if offsets_ptr is not None:
        ends, tiles = _groups(offsets_ptr, m, C)
        tiles_so_far = gl.associative_scan(tiles, 0, _add) * column_tiles
        is_past = tiles_so_far <= tile
        expert = gl.sum(is_past.to(gl.int32), 0)
        start, end = gl.max(gl.where(is_past, ends, 0), 0), gl.min(gl.where(is_past, m, ends), 0)
        tile -= gl.max(gl.where(is_past, tiles_so_far, 0), 0)
    row, column = tile_position(tile, gl.cdiv(end - start, C.config.tile_m), column_tiles)
    return Place(start + row * C.config.tile_m, end, column * C.config.tile_n, expert, split)


@gluon.jit
def box_start(first_row: gl.tensor, lane: gl.tensor, m: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """The row of x at which the box begins that holds this lane of a tile.

    TMA takes four times as long over a row that does not exist. So a box that would pass the end of
    x moves back, and repeats some rows.
    """
    return gl.maximum(gl.minimum(first_row + lane // C.box_rows * C.box_rows, m - C.box_rows), 0)


@gluon.jit
def rows_of(place: Place, lane: gl.tensor, m: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """The rows of x in these lanes of a tile, and which of them are the tile's to store."""
    first_row, end_row = place.first_row, place.end_row
    row = box_start(first_row, lane, m, C) + lane % C.box_rows
    return row, (row >= first_row + lane // C.box_rows * C.box_rows) & (row < end_row)


@gluon.jit
def _groups(offsets_ptr: gl.tensor, m: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Each expert's end and its count of row tiles, whatever the offsets hold.

    Every warp has all of them, so that none waits for another.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([C.expert_slots // 32], [32], [gl.num_warps()], [0])
    expert = gl.arange(0, C.expert_slots, LAYOUT)
    ends = gl.load(offsets_ptr + expert, expert < C.experts, 0)
    starts = gl.load(offsets_ptr + expert - 1, (expert > 0) & (expert <= C.experts), 0)
    ends = gl.associative_scan(gl.minimum(gl.maximum(ends, 0), m), 0, later)
    starts = gl.associative_scan(gl.minimum(gl.maximum(starts, 0), m), 0, later)
    return ends, gl.cdiv(ends - starts, C.config.tile_m)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b
