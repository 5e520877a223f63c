"""Device functions of both kernels: fetching a step along K, multiplying it, storing a tile.

Buffer offsets are 32-bit. So every access starts from the 64-bit address of the program's own
tile, and rows, columns and offsets count from there. A masked lane reads zero and costs no traffic.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, buffer_store, mfma
from triton.experimental.gluon.language.amd.cdna4 import mfma_scaled

from riffle8.backends.gpu.epilogue import finish
from riffle8.backends.gpu.tiles import scale_row, scaled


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
    scales = ()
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
def _pinned(x: gl.tensor) -> gl.tensor:
    """x, but whatever uses it stays behind the loads before this point."""
    return gl.inline_asm_elementwise("", "=v,0", [x], x.dtype, is_pure=False, pack=1)


@gluon.jit
def accumulate(
    sums: gl.tensor,
    x: gl.tensor,
    w: gl.tensor,
    scales: gl.tuple,
    P: gl.constexpr,
    PINNED: gl.constexpr = False,  # keeps LLVM from multiplying early, which would wait for memory
) -> gl.tensor:
    if P.scales_each_step:
        zero = gl.to_tensor(0 if P.is_integer else 0.0)
        factor = scales[0]
        if PINNED:
            zero, factor = _pinned(zero), _pinned(factor)
        if len(scales) == 2:
            factor *= scales[1]
        zeros = gl.full(sums.shape, zero, zero.dtype, sums.type.layout)
        sums += _multiply(x, w, zeros, P.instruction).to(gl.float32) * factor
    else:
        if PINNED:
            sums = _pinned(sums)
        sums = _multiply(x, w, sums, P.instruction)
    return sums


@gluon.jit
def tile_indices(LAYOUT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def store_tile(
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
    row, column = tile_indices(LAYOUT, P.tile_m, P.tile_n)
    has_column = column < columns.remaining
    if x_zero_point_ptr is not None:
        zero_point = _load_scales(x_zero_point_ptr, rows, row, 0, P.x_scales)
        sums -= zero_point * buffer_load(w_sums_ptr + columns.first, column, has_column)
    x_scale, w_scale, bias = 1.0, 1.0, 0.0
    if x_scale_ptr is not None and P.x_scales.k_blocks == 1:
        x_scale = _load_scales(x_scale_ptr, rows, row, 0, P.x_scales)
    if w_scale_ptr is not None and P.w_scales.k_blocks == 1:
        w_scale = _load_scales(w_scale_ptr, columns, column, 0, P.w_scales)
    if bias_ptr is not None:
        bias = buffer_load(bias_ptr + columns.first, column, has_column).to(gl.float32)

    inside = (row < rows.remaining) & has_column
    y = finish(scaled(sums, x_scale, w_scale, bias), inside, out_scale_ptr, amax_ptr, P.output)
    start = out_ptr + rows.first.to(gl.int64) * n + columns.first
    buffer_store(y.to(out_ptr.dtype.element_ty), start, row * n + column, inside)
