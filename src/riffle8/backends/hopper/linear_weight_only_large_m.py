"""The product of many 16-bit rows and 8-bit weights, which are widened on their way to wgmma.

wgmma takes only its first operand from registers, so the weights are that one, and the sums come
out transposed. A producer warp fills a ring of stages through TMA. Each of two consumer warpgroups
widens its share of a stage while the other's product runs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from riffle8.backends.gpu.aligned_rows import aligned_stride, aligning_rows
from riffle8.backends.gpu.codes import widen
from riffle8.backends.gpu.epilogue import (
    Epilogue,
    apply_terms,
    column_terms,
    finish,
    operand_arguments,
    row_terms,
    stored_dtype,
)
from riffle8.backends.gpu.program import INT32, Program, addresses, pointer, size_like
from riffle8.backends.gpu.scale_grid import ScaleGrid
from riffle8.backends.gpu.split_k import SplitsK, sums_dtype
from riffle8.backends.gpu.tiles import scale_row, tile_position
from riffle8.backends.hopper.descriptors import TileMap
from riffle8.backends.hopper.operands import declines_weights
from riffle8.backends.hopper.weight_only_config import (
    WideningConfig,
    candidate_configs,
    default_config,
)
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.compat.gluon import tma_load
from riffle8.formats import HALF_DTYPES
from riffle8.problem import LinearProblem

_NOWHERE = gl.constexpr(-256)  # a row outside every matrix, where TMA reads zeros


@dataclass(frozen=True)
class _Constants:
    config: WideningConfig
    k_chunks: int
    steps: int  # stages' worth of K in a split
    early_steps: int  # whose weights are fetched while the previous kernel still runs
    w_grid: ScaleGrid
    epilogue: Epilogue
    store_width: int  # elements that a thread stores at once


class _Ring(NamedTuple):
    x_tiles: gl.shared_memory_descriptor
    w_tiles: gl.shared_memory_descriptor  # of 64 rows, as one product takes them
    filled: gl.shared_memory_descriptor  # a barrier for each stage
    emptied: gl.shared_memory_descriptor


class _Pointers(NamedTuple):
    """Of `LinearOperands`. Any but w's scales and the output may be None."""

    w_scale: gl.tensor
    bias: gl.tensor
    out: gl.tensor
    out_scale: gl.tensor
    amax: gl.tensor


@gluon.jit
def _count_tiles(m: gl.tensor, n: gl.tensor, C: gl.constexpr) -> gl.tensor:
    return gl.cdiv(m, C.config.tile_m) * gl.cdiv(n, C.config.tile_n) * C.config.splits


@gluon.jit
def _locate(tile: gl.tensor, m: gl.tensor, n: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """Its first row, first column and split. TMA is slow past x's end, so tiles move back."""
    TILE_M: gl.constexpr = C.config.tile_m
    TILE_N: gl.constexpr = C.config.tile_n
    row, column = tile_position(tile // C.config.splits, gl.cdiv(m, TILE_M), gl.cdiv(n, TILE_N))
    first_row = gl.maximum(gl.minimum(row * TILE_M, m - TILE_M), 0)
    return first_row, column * TILE_N, tile % C.config.splits


@gluon.jit
def _fetch_weights(
    w_map: tma.tensor_descriptor,
    ring: _Ring,
    first_column: gl.tensor,
    step: gl.tensor,  # counted from the start of K
    stage: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    w_tiles, filled = ring.w_tiles, ring.filled
    mbarrier.expect(filled.index(stage), (2 * CONFIG.tile_m + CONFIG.tile_n) * CONFIG.tile_k)
    for index in gl.static_range(CONFIG.pieces):
        column = first_column + index * 64 % CONFIG.tile_n
        k = step * CONFIG.tile_k + index * 64 // CONFIG.tile_n * CONFIG.piece_k
        # To TMA the weight is a matrix 128 bytes wide, with its layout's tiles one below another.
        row = (column // 128 * C.k_chunks + k // 128) * 128 + column % 128
        if CONFIG.splits * C.steps * CONFIG.tile_k > C.k_chunks * 128:
            row = gl.where(k // 128 < C.k_chunks, row, _NOWHERE)
        tile = w_tiles.index(stage * CONFIG.pieces + index)
        tma_load(w_map, [row, k % 128], filled.index(stage), tile)


@gluon.jit
def _produce(
    x_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
    ring: _Ring,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    x_tiles, filled, emptied = ring.x_tiles, ring.filled, ring.emptied
    turn = 0
    for tile in range(gl.program_id(0), _count_tiles(m, n, C), gl.num_programs(0)):
        first_row, first_column, split = _locate(tile, m, n, C)
        for step in range(C.steps):
            stage = (turn + step) % CONFIG.stages
            if turn + step >= C.early_steps:
                mbarrier.wait(emptied.index(stage), ((turn + step) // CONFIG.stages & 1) ^ 1)
                _fetch_weights(w_map, ring, first_column, split * C.steps + step, stage, C)
            for index in gl.static_range(CONFIG.k_shares):
                k = (split * C.steps + step) * CONFIG.tile_k + index * CONFIG.piece_k
                x = x_tiles.index(stage * CONFIG.k_shares + index)
                tma_load(x_map, [first_row, k], filled.index(stage), x)
        turn += C.steps


@gluon.jit
def _multiply_stage(
    ring: _Ring,
    stage: gl.tensor,
    sums: gl.tuple,
    scales: gl.tuple,  # empty unless they vary along K
    CONSUMER: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    CONFIG: gl.constexpr = C.config
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    x = ring.x_tiles.index(stage * CONFIG.k_shares + CONSUMER % CONFIG.k_shares).permute((1, 0))
    products, weights = (), ()
    for part in gl.static_range(CONFIG.parts):
        codes = ring.w_tiles.index(stage * CONFIG.pieces + CONSUMER * CONFIG.parts + part)
        weights += (widen(codes.load(OPERAND), None, x.dtype),)  # type: ignore[assignment]
    ADDS: gl.constexpr = C.w_grid.k_blocks == 1
    for part in gl.static_range(CONFIG.parts):
        products += (warpgroup_mma(weights[part], x, sums[part], use_acc=ADDS, is_async=True),)  # type: ignore[assignment]
    done = warpgroup_mma_wait(0, products + weights)
    mbarrier.arrive(ring.emptied.index(stage))
    totals = ()
    for part in gl.static_range(CONFIG.parts):
        total = done[part]
        if C.w_grid.k_blocks > 1:
            total = sums[part] + total * scales[part][:, None]
        totals += (total,)  # type: ignore[assignment]
    return totals


@gluon.jit
def _consume(
    ring: _Ring,
    exchange: gl.tuple,
    pointers: _Pointers,
    m: gl.tensor,
    n: gl.tensor,
    CONSUMER: gl.constexpr,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.tile_m, 16])
    w_scale_ptr, bias_ptr = pointers.w_scale, pointers.bias
    lane = CONSUMER * CONFIG.parts * 64 % CONFIG.tile_n + gl.arange(0, 64, gl.SliceLayout(1, MMA))
    turn = 0
    for tile in range(gl.program_id(0), _count_tiles(m, n, C), gl.num_programs(0)):
        first_row, first_column, split = _locate(tile, m, n, C)
        columns, of_columns, sums = (), (), ()
        for part in gl.static_range(CONFIG.parts):
            columns += (gl.minimum(first_column + part * 64 + lane, n - 1),)  # type: ignore[assignment]
            of_columns += (column_terms(w_scale_ptr, None, bias_ptr, columns[part], C.epilogue),)  # type: ignore[assignment]
            sums += (gl.zeros([64, CONFIG.tile_m], gl.float32, MMA),)  # type: ignore[assignment]

        for step in range(C.steps):
            k = (split * C.steps + step) * CONFIG.tile_k
            k += CONSUMER % CONFIG.k_shares * CONFIG.piece_k
            scales = _block_scales(w_scale_ptr, columns, k, C)
            stage = (turn + step) % CONFIG.stages
            mbarrier.wait(ring.filled.index(stage), (turn + step) // CONFIG.stages & 1)
            sums = _multiply_stage(ring, stage, sums, scales, CONSUMER, C)

        if CONFIG.k_shares == 2:
            sums = (_exchange(sums[0], exchange, turn // C.steps & 1, CONSUMER),)  # type: ignore[assignment, misc]
        if CONSUMER % CONFIG.k_shares == 0:
            for part in gl.static_range(CONFIG.parts):
                start = first_column + (CONSUMER * CONFIG.parts + part) * 64
                _store(sums[part], of_columns[part], pointers, (first_row, start, split), m, n, C)
        turn += C.steps


@gluon.jit
def _block_scales(
    w_scale_ptr: gl.tensor, columns: gl.tuple, k: gl.tensor, C: gl.constexpr
) -> gl.tuple:
    found = ()
    if C.w_grid.k_blocks > 1:
        block = gl.minimum(k // 128 // C.w_grid.block_chunks, C.w_grid.k_blocks - 1)
        for part in gl.static_range(C.config.parts):
            row = scale_row(columns[part], C.w_grid.block_rows)
            found += (gl.load(w_scale_ptr + (row * C.w_grid.k_blocks + block)),)  # type: ignore[assignment]
    return found


@gluon.jit
def _exchange(
    sums: gl.tensor, exchange: gl.tuple, phase: gl.tensor, CONSUMER: gl.constexpr
) -> gl.tensor:
    """Of two consumers that have shared out K, the first gets the total."""
    buffer, written, read = exchange[0], exchange[1].index(0), exchange[1].index(1)
    if CONSUMER == 0:
        mbarrier.wait(written, phase)
        sums += buffer.load(sums.type.layout)
        mbarrier.arrive(read)
    else:
        mbarrier.wait(read, phase ^ 1)
        buffer.store(sums)
        mbarrier.arrive(written)
    return sums


@gluon.jit
def _store(
    y: gl.tensor,  # the sums of 64 columns, transposed
    of_columns: gl.tuple,
    pointers: _Pointers,
    place: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Rows that two tiles share are written twice, with the same bits."""
    first_row, first_column, split = place
    out_ptr, out_scale_ptr, amax_ptr = pointers.out, pointers.out_scale, pointers.amax
    if C.config.splits == 1:
        row, column = _indices(y, first_row, first_column)
        y = apply_terms(y, row_terms(None, None, row, C.epilogue), of_columns, 1, C.epilogue)
        inside = (column < n)[:, None] & (row < m)[None, :]
        y = finish(y, inside, out_scale_ptr, amax_ptr, C.epilogue.output)
    y = y.to(out_ptr.dtype.element_ty)
    if y.dtype.primitive_bitwidth < 32:  # as they lie, eight threads would not fill a sector
        ACROSS: gl.constexpr = min(64 // C.store_width, 32)
        ROWS: gl.constexpr = gl.BlockedLayout(
            [C.store_width, 1], [ACROSS, 32 // ACROSS], [1, 4], [0, 1]
        )
        y = gl.convert_layout(y, ROWS)
    lane, column = _indices(y, 0, first_column)
    tile_rows = out_ptr + (split * m + first_row).to(gl.int64) * n
    inside = (column < n)[:, None] & (lane < m - first_row)[None, :]
    gl.store(tile_rows + (lane[None, :] * n + column[:, None]), y, inside)


@gluon.jit
def _indices(y: gl.tensor, first_row: gl.tensor, first_column: gl.tensor) -> gl.tuple:
    row = first_row + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    return row, first_column + gl.arange(0, 64, gl.SliceLayout(1, y.type.layout))


@gluon.jit
def _linear_weight_only_large_m_kernel(
    x_map: tma.tensor_descriptor,  # [m, K] 16-bit floats
    x_scale_ptr: gl.tensor,  # the vectors are those of LinearOperands
    x_zero_point_ptr: gl.tensor,
    w_map: tma.tensor_descriptor,  # [n, K] in the hopper layout
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,  # [splits, m, n]
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    STAGES: gl.constexpr = CONFIG.stages
    X_SHAPE: gl.constexpr = [STAGES * CONFIG.k_shares, CONFIG.tile_m, CONFIG.piece_k]
    W_SHAPE: gl.constexpr = [STAGES * CONFIG.pieces, 64, CONFIG.piece_k]
    x_tiles = gl.allocate_shared_memory(x_map.dtype, X_SHAPE, x_map.layout)
    w_tiles = gl.allocate_shared_memory(w_map.dtype, W_SHAPE, w_map.layout)
    ring = _Ring(x_tiles, w_tiles, _barriers(STAGES, 1), _barriers(STAGES, 2))
    exchange = ()
    if CONFIG.k_shares == 2:
        SUMS: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
        exchange = gl.allocate_shared_memory(gl.float32, [64, CONFIG.tile_m], SUMS), _barriers(2, 1)  # type: ignore[assignment]
    fence_async_shared()
    _, first_column, split = _locate(gl.program_id(0), m, n, C)
    for step in range(C.early_steps):
        _fetch_weights(w_map, ring, first_column, split * C.steps + step, step, C)
    gdc_wait()
    gdc_launch_dependents()

    pointers = _Pointers(w_scale_ptr, bias_ptr, out_ptr, out_scale_ptr, amax_ptr)
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    # The lists are the further partitions' warps and registers. The first gets what is left.
    gl.warp_specialize(
        [
            (_consume, (ring, exchange, pointers, m, n, FIRST, C)),
            (_consume, (ring, exchange, pointers, m, n, SECOND, C)),
            (_produce, (x_map, w_map, ring, m, n, C)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


class WeightOnlyLargeMLinear(SplitsK[WideningConfig]):
    name = "hopper.linear_weight_only_large_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.x_dtype not in HALF_DTYPES:
            return "takes x in 16 bits"
        return declines_weights(problem)

    def default_config(self, problem: LinearProblem) -> WideningConfig:
        return default_config(problem)

    def configs(self, problem: LinearProblem) -> Sequence[WideningConfig]:
        return candidate_configs(problem)

    def program(self, problem: LinearProblem, config: WideningConfig) -> Program:
        x_map, w_map = _maps(problem, config)
        out_dtype = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
        steps, n = config.steps(problem), size_like(problem.n)
        constants = _Constants(
            config,
            problem.padded_k // 128,
            steps,
            min(steps, config.stages),
            ScaleGrid.of(problem)[1],
            Epilogue.of(problem),
            store_width=min(n.divisor, 16 // out_dtype.itemsize),
        )
        out = pointer(out_dtype, aligned=True)
        return Program(
            _linear_weight_only_large_m_kernel,
            (*operand_arguments(problem, x_map.argument, w_map.argument, out), INT32, n),
            constants,
            warps=4,
            dependent_launch=True,
            max_registers=168,  # before the producer gives up its own
        )

    def bind(
        self, problem: LinearProblem, config: WideningConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        x_map, w_map = _maps(problem, config)
        m, n = problem.m, problem.n
        programs = min(config.tiles(problem), problem.hardware.processors)

        def run(operands: LinearOperands) -> None:
            x, _, _, w, *others = addresses(operands)
            launch(programs, x_map.at(x), None, None, w_map.at(w), *others, m, n)

        return aligning_rows(run, problem)


def _maps(problem: LinearProblem, config: WideningConfig) -> tuple[TileMap, TileMap]:
    x_shape = problem.m, aligned_stride(problem.k, 2)
    w_shape = ceil_div(problem.n, 128) * problem.padded_k, 128
    return (
        TileMap(problem.x_dtype, x_shape, (config.tile_m, config.piece_k)),
        TileMap(problem.w_dtype, w_shape, (64, config.piece_k)),
    )
