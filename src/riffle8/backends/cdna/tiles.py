"""Which tile of the result a program computes, in a dense product or in one over experts."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from riffle8.backends.gpu.expert_tiles import expert_runs, find_row_tile
from riffle8.backends.gpu.tiles import tile_position


class Span(NamedTuple):
    """A tile's rows, or its columns."""

    first: gl.tensor
    remaining: gl.tensor  # from the first one to the edge of the tensor, or of the expert's run


class Tile(NamedTuple):
    rows: Span
    columns: Span
    expert: gl.tensor  # 0 in a dense product; the count of experts if there is nothing to multiply


@gluon.jit
def span(index: gl.tensor, size: gl.tensor, TILE: gl.constexpr) -> Span:
    return Span(index * TILE, size - index * TILE)


@gluon.jit
def span_from(whole: Span, skipped: gl.tensor) -> Span:
    return Span(whole.first + skipped, whole.remaining - skipped)


@gluon.jit
def _position(
    program: gl.tensor, row_tiles: gl.tensor, column_tiles: gl.tensor, CHIPLETS: gl.constexpr
) -> gl.tuple:
    """Programs are dealt to the chiplets in turn, and each has its own L2. Give each one run."""
    tiles = row_tiles * column_tiles
    chiplet, turn = program % CHIPLETS, program // CHIPLETS
    tile = chiplet * (tiles // CHIPLETS) + gl.minimum(chiplet, tiles % CHIPLETS) + turn
    return tile_position(tile, row_tiles, column_tiles)


@gluon.jit
def own_tile(offsets_ptr: gl.tensor, m: gl.tensor, n: gl.tensor, P: gl.constexpr) -> Tile:
    program, column_tiles = gl.program_id(0), gl.cdiv(n, P.tile_n)
    if offsets_ptr is None:
        down, across = _position(program, gl.cdiv(m, P.tile_m), column_tiles, P.chiplets)
        rows, expert = span(down, m, P.tile_m), gl.to_tensor(0)
    else:
        # Every wave holds all the offsets, so that none waits for another.
        LAYOUT: gl.constexpr = gl.BlockedLayout([P.groups // 64], [64], [gl.num_warps()], [0])
        group = gl.arange(0, P.groups, LAYOUT)
        starts, ends, tiles = expert_runs(offsets_ptr, group, m, P.experts, P.tile_m)
        row_tiles = gl.sum(tiles, 0)
        is_spare = program >= row_tiles * column_tiles
        down, across = _position(
            gl.where(is_spare, 0, program), row_tiles, column_tiles, P.chiplets
        )
        expert, first, end = find_row_tile(down, group, starts, ends, tiles, P.tile_m)
        rows = Span(first, gl.where(is_spare, 0, end - first))
        expert = gl.where(is_spare, P.experts, expert)
    return Tile(rows, span(across, n, P.tile_n), expert)


@gluon.jit
def weights_of(
    tile: Tile, w_ptr: gl.tensor, w_scale_ptr: gl.tensor, n: gl.tensor, P: gl.constexpr
) -> gl.tuple:
    """Where the codes and the scales of the tile's expert begin."""
    SIZE: gl.constexpr = P.instruction.size
    expert = tile.expert.to(gl.int64)
    scale_rows = 1 if P.w_scales.block_rows is None else gl.cdiv(n, P.w_scales.block_rows)
    return (
        w_ptr + expert * gl.cdiv(n, SIZE) * SIZE * P.padded_k,
        w_scale_ptr + expert * scale_rows * P.w_scales.k_blocks,
    )
