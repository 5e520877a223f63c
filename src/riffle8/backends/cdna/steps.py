"""Device functions of both kernels: fetching a step along K, multiplying it, storing a tile.

Buffer offsets are 32-bit. So every access starts from the 64-bit address of the program's own
tile, and rows, columns and offsets count from there. A masked lane reads zero and costs no traffic.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, buffer_store, mfma
from triton.experimental.gluon.language.amd.cdna4 import mfma_scaled

from riffle8.backends.gpu.epilogue import apply_terms, column_terms, finish, row_terms
from riffle8.backends.gpu.tiles import scale_row


class Span(NamedTuple):
    """A tile's rows, or its columns."""

    first: gl.tensor
    remaining: gl.tensor  # from the first one to the tensor's edge


@gluon.jit
def span(index: gl.tensor, size: gl.tensor, TILE: gl.constexpr) -> Span:
    return Span(index * TILE, size - index * TILE)


@gluon.jit
def load_x(
    x_ptr: gl.tensor,
    rows: Span,
    row: gl.tensor,
    k: gl.tensor,
    first_k: gl.tensor,
    P: gl.constexpr,
) -> gl.tensor:
    start = x_ptr + rows.first.to(gl.int64) * P.x_stride + first_k
    inside = (row < rows.remaining) & (k < P.x_stride - first_k)
    return buffer_load(start, row * P.x_stride + k, inside)


@gluon.jit
def load_w(
    w_ptr: gl.tensor,
    columns: Span,
    column: gl.tensor,
    k: gl.tensor,
    first_k: gl.tensor,
    P: gl.constexpr,
    CACHE: gl.constexpr = None,
) -> gl.tensor:
    """In an MFMA operand's layout, the 64 lanes of each load read one contiguous KiB."""
    L: gl.constexpr = P.instruction.size
    start = w_ptr + columns.first.to(gl.int64) * P.padded_k + first_k * L
    down = column // L * (L * P.padded_k) + column % L * P.pack
    along = k // P.pack * (L * P.pack) + k % P.pack
    inside = (column < columns.remaining) & (k < P.padded_k - first_k)
    return buffer_load(start, down + along, inside, cache=CACHE)


@gluon.jit
def _load_scales(
    scale_ptr: gl.tensor, rows: Span, row: gl.tensor, block: gl.tensor, SCALES: gl.constexpr
) -> gl.tensor:
    first = scale_row(rows.first, SCALES.block_rows)
    offset = (scale_row(rows.first + row, SCALES.block_rows) - first) * SCALES.k_blocks + block
    inside = (row < rows.remaining) & (block < SCALES.k_blocks)
    return buffer_load(scale_ptr + first.to(gl.int64) * SCALES.k_blocks, offset, inside)


@gluon.jit
def load_step_scales(
    x_scale_ptr: gl.tensor,
    w_scale_ptr: gl.tensor,
    rows: Span,
    columns: Span,
    row: gl.tensor,
    column: gl.tensor,
    k: gl.tensor,  # where the step starts
    P: gl.constexpr,
) -> gl.tuple:
    """The scales that vary along K: none, one operand's, or both."""
    scales: gl.tuple = ()
    if P.x_scales.k_blocks > 1:
        scales += (_load_scales(x_scale_ptr, rows, row, k // P.x_scales.block_k, P.x_scales),)
    if P.w_scales.k_blocks > 1:
        # One scale for the tile is fetched in the shape of x's, and so costs one register.
        owner = row * 0 if P.tile_shares_w_scale else column
        scales += (_load_scales(w_scale_ptr, columns, owner, k // P.w_scales.block_k, P.w_scales),)
    return scales


@gluon.jit
def pin_loads() -> None:
    """No access moves across this. LLVM would sink each load to its use, to save registers."""
    gl.inline_asm_elementwise("", "=s", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _multiply(x: gl.tensor, w: gl.tensor, sums: gl.tensor, INSTRUCTION: gl.constexpr) -> gl.tensor:
    if INSTRUCTION.x_format is None:
        sums = mfma(x, w, sums)
    else:
        sums = mfma_scaled(x, None, INSTRUCTION.x_format, w, None, INSTRUCTION.w_format, sums)
    return sums


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """x, but what uses it cannot move ahead of earlier loads, where it would wait for memory."""
    return gl.inline_asm_elementwise("", "=v,0", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def accumulate(
    sums: gl.tensor, x: gl.tensor, w: gl.tensor, scales: gl.tuple, P: gl.constexpr
) -> gl.tensor:
    if P.scales_each_step:
        zero, factor = pinned(gl.to_tensor(0 if P.is_integer else 0.0)), pinned(scales[0])
        if len(scales) == 2:
            factor *= scales[1]
        zeros = gl.full(sums.shape, zero, zero.dtype, sums.type.layout)
        sums += _multiply(x, w, zeros, P.instruction).to(gl.float32) * factor
    else:
        sums = _multiply(x, w, sums, P.instruction)
    return sums


@gluon.jit
def tile_indices(LAYOUT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def store_tile(
    tile: gl.tensor, out_ptr: gl.tensor, rows: Span, columns: Span, n: gl.tensor, P: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = tile.type.layout
    row, column = tile_indices(LAYOUT, P.tile_m, P.tile_n)
    start = out_ptr + rows.first.to(gl.int64) * n + columns.first
    buffer_store(
        tile, start, row * n + column, (row < rows.remaining) & (column < columns.remaining)
    )


@gluon.jit
def finish_tile(
    sums: gl.tensor,
    x_scale_ptr: gl.tensor,
    x_zero_point_ptr: gl.tensor,
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    rows: Span,
    columns: Span,
    n: gl.tensor,
    P: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = sums.type.layout
    row = gl.arange(0, P.tile_m, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, P.tile_n, gl.SliceLayout(0, LAYOUT))
    # Past an edge, take the last row's terms again: that needs no mask, and nothing is stored.
    own_row = rows.first + gl.minimum(row, rows.remaining - 1)
    own_column = columns.first + gl.minimum(column, columns.remaining - 1)
    by_row = row_terms(x_scale_ptr, x_zero_point_ptr, own_row, P.epilogue)
    by_column = column_terms(w_scale_ptr, w_sums_ptr, bias_ptr, own_column, P.epilogue)
    y = apply_terms(sums, by_row, by_column, 0, P.epilogue)
    inside = (row < rows.remaining)[:, None] & (column < columns.remaining)[None, :]
    y = finish(y, inside, out_scale_ptr, amax_ptr, P.epilogue.output)
    store_tile(y.to(out_ptr.dtype.element_ty), out_ptr, rows, columns, n, P)
