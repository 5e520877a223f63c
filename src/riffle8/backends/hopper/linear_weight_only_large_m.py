"""The product of many 16-bit rows and 8-bit weights, which are widened on their way to wgmma.

wgmma takes only its first operand from registers, so the weights are that one, and the sums come
out transposed. A producer warp fills a ring of stages through TMA. Each of two consumer warpgroups
widens its piece of the next stage while its product of this one runs.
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
from riffle8.compat.gluon import tma_load, tma_store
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
    store_width: int  # elements that a thread stores at once; 0 if TMA stores the tile


class _Ring(NamedTuple):
    x_tiles: gl.shared_memory_descriptor
    w_tiles: gl.shared_memory_descriptor  # of 64 rows, as one product takes them
    filled: gl.shared_memory_descriptor  # a barrier for each stage
    emptied: gl.shared_memory_descriptor


class _Pointers(NamedTuple):
    """Of `LinearOperands`. Any but w's scales and the output may be None."""

    w_scale: gl.tensor
    bias: gl.tensor
    out: gl.base_value  # a map, or a pointer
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
    for index in gl.static_range(2):
        column = first_column + index * 64 % CONFIG.tile_n
        k = step * CONFIG.tile_k + index * 64 // CONFIG.tile_n * CONFIG.piece_k
        # To TMA the weight is a matrix 128 bytes wide, with its layout's tiles one below another.
        row = (column // 128 * C.k_chunks + k // 128) * 128 + column % 128
        if CONFIG.splits * C.steps * CONFIG.tile_k > C.k_chunks * 128:
            row = gl.where(k // 128 < C.k_chunks, row, _NOWHERE)
        tile = w_tiles.index(stage * 2 + index)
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
def _widened(
    ring: _Ring, turn: gl.tensor, CONSUMER: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr
) -> gl.tensor:
    stage = turn % C.config.stages
    mbarrier.wait(ring.filled.index(stage), turn // C.config.stages & 1)
    codes = ring.w_tiles.index(stage * 2 + CONSUMER).load(gl.DotOperandLayout(0, MMA, 2))
    return widen(codes, None, ring.x_tiles.dtype)


@gluon.jit
def _step(
    ring: _Ring,
    turn: gl.tensor,
    w: gl.tensor,
    sums: gl.tensor,
    scale_ptr: gl.tensor,  # of each weight row's block
    IS_LAST: gl.constexpr,
    CONSUMER: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The sums with one more stage, and the weights of the next."""
    SHARES: gl.constexpr = C.config.k_shares
    MMA: gl.constexpr = sums.type.layout
    HAS_BLOCKS: gl.constexpr = C.w_grid.k_blocks > 1
    stage = turn % C.config.stages
    x = ring.x_tiles.index(stage * SHARES + CONSUMER % SHARES).permute((1, 0))
    scale = gl.load(scale_ptr)[:, None] if HAS_BLOCKS else None
    pending = warpgroup_mma(w, x, sums, use_acc=not HAS_BLOCKS, is_async=True)
    following = w if IS_LAST else _widened(ring, turn + 1, CONSUMER, MMA, C)
    product = warpgroup_mma_wait(0, (pending, w))[0]
    mbarrier.arrive(ring.emptied.index(stage))
    return sums + product * scale if HAS_BLOCKS else product, following


@gluon.jit
def _block(step: gl.tensor, CONSUMER: gl.constexpr, C: gl.constexpr) -> gl.tensor:
    k = step * C.config.tile_k + CONSUMER % C.config.k_shares * C.config.piece_k
    return gl.minimum(k // 128 // C.w_grid.block_chunks, C.w_grid.k_blocks - 1)


@gluon.jit
def _consume(
    ring: _Ring,
    exchange: gl.tuple,
    staging: gl.shared_memory_descriptor,
    pointers: _Pointers,
    m: gl.tensor,
    n: gl.tensor,
    CONSUMER: gl.constexpr,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.tile_m, 16])
    PAIRED: gl.constexpr = (C.steps - 1) // 2 * 2
    turn = 0
    for tile in range(gl.program_id(0), _count_tiles(m, n, C), gl.num_programs(0)):
        first_row, first_column, split = _locate(tile, m, n, C)
        first_column += CONSUMER * 64 % CONFIG.tile_n
        column = gl.minimum(first_column + gl.arange(0, 64, gl.SliceLayout(1, MMA)), n - 1)
        of_columns = column_terms(pointers.w_scale, None, pointers.bias, column, C.epilogue)
        scales = pointers.w_scale + scale_row(column, C.w_grid.block_rows) * C.w_grid.k_blocks

        w = _widened(ring, turn, CONSUMER, MMA, C)
        sums = gl.zeros([64, CONFIG.tile_m], gl.float32, MMA)
        # In pairs, so that the weights alternate between two sets of registers. With one set,
        # ptxas would put the widening off until the product is done.
        for pair in range(0, PAIRED, 2):
            for index in gl.static_range(2):
                block = scales + _block(split * C.steps + pair + index, CONSUMER, C)
                sums, w = _step(ring, turn + pair + index, w, sums, block, False, CONSUMER, C)
        for step in gl.static_range(PAIRED, C.steps):
            block = scales + _block(split * C.steps + step, CONSUMER, C)
            sums, w = _step(ring, turn + step, w, sums, block, step == C.steps - 1, CONSUMER, C)

        if CONFIG.k_shares == 2:
            sums = _exchange(sums, exchange, turn // C.steps & 1, CONSUMER)
        if CONSUMER % CONFIG.k_shares == 0:
            place = first_row, first_column, split
            _store(sums, of_columns, staging.index(CONSUMER), pointers, place, m, n, C)
        turn += C.steps
    if C.store_width == 0:
        tma.store_wait(0)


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
    staging: gl.shared_memory_descriptor,
    pointers: _Pointers,
    place: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    """Rows that two tiles share are written twice, with the same bits."""
    first_row, first_column, split = place
    out, out_scale_ptr, amax_ptr = pointers.out, pointers.out_scale, pointers.amax
    if C.config.splits == 1:
        row, column = _indices(y, first_row, first_column)
        y = apply_terms(y, row_terms(None, None, row, C.epilogue), of_columns, 1, C.epilogue)
        inside = (column < n)[:, None] & (row < m)[None, :]
        y = finish(y, inside, out_scale_ptr, amax_ptr, C.epilogue.output)
    if C.store_width == 0:
        tma.store_wait(0)  # for the staging buffer
        staging.store(y.to(out.dtype).permute((1, 0)))
        fence_async_shared()
        tma_store(out, [first_row, first_column], staging)
    else:
        y = y.to(out.dtype.element_ty)
        if y.dtype.primitive_bitwidth < 32:  # as they lie, eight threads would not fill a sector
            ACROSS: gl.constexpr = min(64 // C.store_width, 32)
            ROWS: gl.constexpr = gl.BlockedLayout(
                [C.store_width, 1], [ACROSS, 32 // ACROSS], [1, 4], [0, 1]
            )
            y = gl.convert_layout(y, ROWS)
        lane, column = _indices(y, 0, first_column)
        tile_rows = out + (split * m + first_row).to(gl.int64) * n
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
    out: gl.base_value,  # [splits, m, n]: a map, or a pointer
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    STAGES: gl.constexpr = CONFIG.stages
    X_SHAPE: gl.constexpr = [STAGES * CONFIG.k_shares, CONFIG.tile_m, CONFIG.piece_k]
    W_SHAPE: gl.constexpr = [STAGES * 2, 64, CONFIG.piece_k]
    x_tiles = gl.allocate_shared_memory(x_map.dtype, X_SHAPE, x_map.layout)
    w_tiles = gl.allocate_shared_memory(w_map.dtype, W_SHAPE, w_map.layout)
    ring = _Ring(x_tiles, w_tiles, _barriers(STAGES, 1), _barriers(STAGES, 2))
    exchange = ()
    if CONFIG.k_shares == 2:
        SUMS: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
        exchange = gl.allocate_shared_memory(gl.float32, [64, CONFIG.tile_m], SUMS), _barriers(2, 1)  # type: ignore[assignment]
    if C.store_width == 0:
        staging = gl.allocate_shared_memory(out.dtype, [2, CONFIG.tile_m, 64], out.layout)
    else:
        staging = ring.filled  # never touched
    fence_async_shared()
    _, first_column, split = _locate(gl.program_id(0), m, n, C)
    for step in range(C.early_steps):
        _fetch_weights(w_map, ring, first_column, split * C.steps + step, step, C)
    gdc_wait()
    gdc_launch_dependents()

    pointers = _Pointers(w_scale_ptr, bias_ptr, out, out_scale_ptr, amax_ptr)
    FIRST: gl.constexpr = 0
    SECOND: gl.constexpr = 1
    # The lists are the further partitions' warps and registers. The first gets what is left.
    gl.warp_specialize(
        [
            (_consume, (ring, exchange, staging, pointers, m, n, FIRST, C)),
            (_consume, (ring, exchange, staging, pointers, m, n, SECOND, C)),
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
        x_map, w_map, out_map = _maps(problem, config)
        out_dtype = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
        steps, n = config.steps(problem), size_like(problem.n)
        constants = _Constants(
            config,
            problem.padded_k // 128,
            steps,
            min(steps, config.stages),
            ScaleGrid.of(problem)[1],
            Epilogue.of(problem),
            store_width=0 if out_map else min(n.divisor, 16 // out_dtype.itemsize),
        )
        out = out_map.argument if out_map else pointer(out_dtype, aligned=True)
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
        x_map, w_map, out_map = _maps(problem, config)
        m, n = problem.m, problem.n
        programs = min(config.tiles(problem), problem.hardware.processors)

        def run(operands: LinearOperands) -> None:
            x, _, _, w, w_scale, _, bias, out, *outputs = addresses(operands)
            inputs = x_map.at(x), None, None, w_map.at(w), w_scale, None, bias
            launch(programs, *inputs, out_map.at(out) if out_map else out, *outputs, m, n)

        return aligning_rows(run, problem)


def _maps(
    problem: LinearProblem, config: WideningConfig
) -> tuple[TileMap, TileMap, TileMap | None]:
    out_dtype, out_shape = stored_dtype(problem), (problem.m, problem.n)
    # TMA needs rows on 16-byte boundaries, and a float32 tile would not fit beside the ring.
    is_aligned = out_dtype.itemsize == 2 and problem.n % 8 == 0
    stores_by_tma = is_aligned and config.tile_m >= 128 and config.splits == 1
    x_shape = problem.m, aligned_stride(problem.k, 2)
    w_shape = ceil_div(problem.n, 128) * problem.padded_k, 128
    return (
        TileMap(problem.x_dtype, x_shape, (config.tile_m, config.piece_k)),
        TileMap(problem.w_dtype, w_shape, (64, config.piece_k)),
        TileMap(out_dtype, out_shape, (config.tile_m, 64)) if stores_by_tma else None,
    )
