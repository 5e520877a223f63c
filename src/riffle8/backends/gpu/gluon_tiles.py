"""Gluon functions that the NVIDIA and the AMD kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def warp_tile_indices(LAYOUT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    """The three indices of a tile for each warp."""
    warp = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return warp[:, None, None], row[None, :, None], column[None, None, :]
