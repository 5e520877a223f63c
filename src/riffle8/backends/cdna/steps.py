"""Device functions of every kernel: fetching a step along K, multiplying it, storing a tile.

Buffer offsets are 32-bit. So every access starts from the 64-bit address of the program's own
tile, and rows, columns and offsets count from there. A masked lane reads zero and costs no traffic.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, buffer_store, mfma
from triton.experimental.gluon.language.amd.cdna4 import mfma_scaled

from riffle8.backends.cdna.tiles import Span, Tile, span_from
from riffle8.backends.gpu.epilogue import apply_terms, column_terms, finish, row_terms
from riffle8.backends.gpu.tiles import scale_row


@gluon.constexpr_function
def fetched_layout(pack: int, step: int, waves: int) -> gl.BlockedLayout:
    """Of a step on its way to LDS: neighbouring lanes take neighbouring packs of a row."""
    return gl.BlockedLayout([1, pack], [64 * pack // step, step // pack], [waves, 1], [1, 0])


@gluon.constexpr_function
def swizzled_layout(pack: int, step: int, bank_rows: int) -> gl.SwizzledSharedLayout:
    """Of a step of x in LDS, such that the rows which lanes read at once lie in different banks."""
    return gl.SwizzledSharedLayout(pack, bank_rows, step // pack, [1, 0])


@gluon.jit
def x_access(
    x_ptr: gl.tensor,
    rows: Span,
    row: gl.tensor,
    k: gl.tensor,
    first_k: gl.tensor,
    P: gl.constexpr,
) -> gl.tuple:
    """The start, the offsets and the mask of a buffer load."""
    start = x_ptr + rows.first.to(gl.int64) * P.x_stride + first_k
    return start, row * P.x_stride + k, (row < rows.remaining) & (k < P.x_stride - first_k)


@gluon.jit
def w_access(
    w_ptr: gl.tensor,
    columns: Span,
    column: gl.tensor,
    k: gl.tensor,
    first_k: gl.tensor,
    P: gl.constexpr,
) -> gl.tuple:
    """In an MFMA operand's layout, the 64 lanes of each load read one contiguous KiB."""
    L: gl.constexpr = P.instruction.size
    start = w_ptr + columns.first.to(gl.int64) * P.padded_k + first_k * L
    down = column // L * (L * P.padded_k) + column % L * P.pack
    along = k // P.pack * (L * P.pack) + k % P.pack
    return start, down + along, (column < columns.remaining) & (k < P.padded_k - first_k)


@gluon.jit
def load(access: gl.tuple, CACHE: gl.constexpr = None) -> gl.tensor:
    return buffer_load(access[0], access[1], access[2], cache=CACHE)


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
def issue(INSTRUCTION: gl.constexpr) -> None:
    """One that has no operands in registers. No access moves across it."""
    gl.inline_asm_elementwise(INSTRUCTION, "=s", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def pin_loads() -> None:
    """LLVM would sink each load to its use, to save registers."""
    issue("")


@gluon.jit
def multiply(x: gl.tensor, w: gl.tensor, sums: gl.tensor, P: gl.constexpr) -> gl.tensor:
    INSTRUCTION: gl.constexpr = P.instruction
    if P.x_pack < P.pack:
        # 16 bits hold every code exactly, and gfx942 has no instruction that rounds to bfloat16.
        w = w.to(gl.float32).to(x.dtype, fp_downcast_rounding="rtz")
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
        sums += multiply(x, w, zeros, P).to(gl.float32) * factor
    else:
        sums = multiply(x, w, sums, P)
    return sums


@gluon.jit
def tile_indices(LAYOUT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return row[:, None], column[None, :]


@gluon.jit
def store_tile(values: gl.tensor, out_ptr: gl.tensor, tile: Tile, n: gl.tensor) -> None:
    LAYOUT: gl.constexpr = values.type.layout
    row, column = tile_indices(LAYOUT, values.shape[0], values.shape[1])
    start = out_ptr + tile.rows.first.to(gl.int64) * n + tile.columns.first
    inside = (row < tile.rows.remaining) & (column < tile.columns.remaining)
    buffer_store(values, start, row * n + column, inside)


@gluon.jit
def clear_tile(out_ptr: gl.tensor, tile: Tile, n: gl.tensor, P: gl.constexpr) -> None:
    """Rows that no expert takes become zeros, whatever x holds there."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [4, 16], [gl.num_warps(), 1], [1, 0])
    zeros = gl.zeros([16, P.tile_n], out_ptr.dtype.element_ty, LAYOUT)
    for row in range(0, gl.minimum(tile.rows.remaining, P.tile_m), 16):
        store_tile(zeros, out_ptr, Tile(span_from(tile.rows, row), tile.columns, tile.expert), n)


@gluon.jit
def finish_tile(
    sums: gl.tensor,
    x_scale_ptr: gl.tensor,
    x_zero_point_ptr: gl.tensor,
    w_scale_ptr: gl.tensor,  # the expert's own
    w_sums_ptr: gl.tensor,  # those of all experts
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    tile: Tile,
    n: gl.tensor,
    P: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = sums.type.layout
    rows, columns = tile.rows, tile.columns
    row = gl.arange(0, sums.shape[0], gl.SliceLayout(1, LAYOUT))
    column = gl.arange(0, sums.shape[1], gl.SliceLayout(0, LAYOUT))
    if w_sums_ptr is not None:
        w_sums_ptr += tile.expert.to(gl.int64) * n
    # Past an edge, take the last row's terms again: that needs no mask, and nothing is stored.
    # Pinned, or a quadrant keeps its rows' addresses for the quadrant beside it, and they spill.
    own_row = rows.first + gl.minimum(pinned(row), rows.remaining - 1)
    own_column = columns.first + gl.minimum(column, columns.remaining - 1)
    by_row = row_terms(x_scale_ptr, x_zero_point_ptr, own_row, P.epilogue)
    by_column = column_terms(w_scale_ptr, w_sums_ptr, bias_ptr, own_column, P.epilogue)
    y = apply_terms(sums, by_row, by_column, 0, P.epilogue)
    inside = (row < rows.remaining)[:, None] & (column < columns.remaining)[None, :]
    y = finish(y, inside, out_scale_ptr, amax_ptr, P.epilogue.output)
    store_tile(y.to(out_ptr.dtype.element_ty), out_ptr, tile, n)
