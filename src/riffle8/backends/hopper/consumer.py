"""What a consumer warpgroup of the large-M kernel does with each tile: sum, finish and store."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from riffle8.backends.gpu.epilogue import apply_terms, column_terms, finish, row_terms
from riffle8.backends.hopper.block_scales import expert_scales
from riffle8.backends.hopper.ring import Ring, sum_by_chunk, sum_in_place
from riffle8.backends.hopper.schedule import Place, Sizes, box_start, count_tiles, locate, rows_of
from riffle8.compat.gluon import tma_store


class Vectors(NamedTuple):
    """Pointers to the small operands of `LinearOperands`. Any but w's scales may be None."""

    x_scale: gl.tensor
    x_zero_point: gl.tensor
    w_scale: gl.tensor
    w_sums: gl.tensor
    bias: gl.tensor
    out_scale: gl.tensor
    amax: gl.tensor


@gluon.jit
def _store(
    y: gl.tensor,  # 64 lanes of a tile
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    place: Place,
    LANE: gl.constexpr,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    first_row, first_column, split = place.first_row, place.first_column, place.split
    if C.store_width == 0:
        tma.store_wait(0)  # for the staging buffer
        staging.store(y.to(out.dtype))
        fence_async_shared()
        # Rows that a tile repeats are written twice, with the same bits.
        tma_store(out, [box_start(first_row, 0, m, C) + LANE, first_column], staging)
    else:
        y = y.to(out.dtype.element_ty)
        if y.dtype.primitive_bitwidth < 32:  # as they lie, four threads would not fill a sector
            ACROSS: gl.constexpr = min(C.config.tile_n // C.store_width, 32)
            ROWS: gl.constexpr = gl.BlockedLayout(
                [1, C.store_width], [32 // ACROSS, ACROSS], [4, 1], [1, 0]
            )
            y = gl.convert_layout(y, ROWS)
        lane = LANE + gl.arange(0, 64, gl.SliceLayout(1, y.type.layout))[:, None]
        row, is_own = rows_of(place, lane, m, C)
        column = first_column + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
        tile_rows = out + (split * m + first_row).to(gl.int64) * n
        gl.store(tile_rows + ((row - first_row) * n + column), y, is_own & (column < n))


@gluon.jit
def _spread(
    term: gl.tensor, NEUTRAL: gl.constexpr, IS_GIVEN: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Gluon would take even a constant through shared memory."""
    if IS_GIVEN:
        term = gl.convert_layout(term, LAYOUT)
    else:
        term = gl.full(term.shape, NEUTRAL, term.dtype, LAYOUT)
    return term


@gluon.jit
def _consume_tile(
    ring: Ring,
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    vectors: Vectors,
    sizes: Sizes,
    place: Place,
    turn: gl.tensor,
    LANE: gl.constexpr,  # the first of this consumer's 64 in a tile; a second part lies 128 on
    PARTS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    TILE_N: gl.constexpr = C.config.tile_n
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_N, 32])
    COLUMNS: gl.constexpr = gl.SliceLayout(0, MMA)
    COMPACT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    m, n, offsets_ptr = sizes
    first_column, expert = place.first_column, place.expert
    lane = LANE + gl.arange(0, 64, gl.SliceLayout(1, MMA))

    # Asked for now, the epilogue's terms have arrived when the sums are ready. Those of the
    # columns wait in one register each.
    of_rows = ()
    for part in gl.static_range(PARTS):
        row = gl.minimum(rows_of(place, lane + part * 128, m, C)[0], m - 1)
        of_rows += (row_terms(vectors.x_scale, vectors.x_zero_point, row, C.epilogue),)  # type: ignore[assignment]
    w_scale, code_sum, bias = column_terms(
        expert_scales(vectors.w_scale, expert, n, C),
        None if vectors.w_sums is None else vectors.w_sums + gl.minimum(expert, C.experts - 1) * n,
        vectors.bias,
        gl.minimum(first_column + gl.arange(0, TILE_N, COMPACT), n - 1),
        C.epilogue,
    )

    zeros = gl.zeros([64, TILE_N], gl.int32 if C.is_integer else gl.float32, MMA)
    if C.sums_by_chunk:
        sums = sum_by_chunk(ring, turn, zeros, LANE, PARTS, C)
    else:
        sums = sum_in_place(ring, turn, zeros, LANE, PARTS, C)

    of_columns = (
        _spread(w_scale, 1, C.epilogue.scales_columns, COLUMNS),
        _spread(code_sum, 0, C.epilogue.shifts, COLUMNS),
        _spread(bias, 0, vectors.bias is not None, COLUMNS),
    )
    for part in gl.static_range(PARTS):
        y = sums[part]
        if C.config.splits == 1:
            y = apply_terms(y, of_rows[part], of_columns, 0, C.epilogue)
            if offsets_ptr is not None:
                y = gl.where(expert < C.experts, y, 0.0)
            is_own = rows_of(place, lane + part * 128, m, C)[1]
            inside = is_own[:, None] & (first_column + gl.arange(0, TILE_N, COLUMNS) < n)[None, :]
            y = finish(y, inside, vectors.out_scale, vectors.amax, C.epilogue.output)
        _store(y, out, staging.index(LANE // 64), place, LANE + part * 128, m, n, C)


@gluon.jit
def consume(
    ring: Ring,
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    vectors: Vectors,
    sizes: Sizes,
    LANE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = C.config.parts
    # Never make `turn` the bound of a loop: Triton 3.6 then takes it for dead, and it stays 0.
    turn = 0
    for tile in range(gl.program_id(0), count_tiles(sizes, C), gl.num_programs(0)):
        place = locate(tile, sizes, C)
        if PARTS == 2 and sizes.offsets_ptr is not None and C.boxes == 1:
            # Half of the groups end in a tile's first part.
            if place.end_row - box_start(place.first_row, 0, sizes.m, C) <= 128:
                _consume_tile(ring, out, staging, vectors, sizes, place, turn, LANE, 1, C)
            else:
                _consume_tile(ring, out, staging, vectors, sizes, place, turn, LANE, 2, C)
        else:
            _consume_tile(ring, out, staging, vectors, sizes, place, turn, LANE, PARTS, C)
        turn += C.steps
    if C.store_width == 0:
        tma.store_wait(0)
