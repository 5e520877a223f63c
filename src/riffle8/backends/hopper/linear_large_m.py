"""The product for many rows, which is as fast as the tensor cores can multiply.

One persistent program an SM. A producer warpgroup fills a ring of stages through TMA, and two
consumer warpgroups each multiply half of the tile's rows. The consumers never wait for each other,
so one uses the tensor cores while the other adds its partial sums in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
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

from riffle8.backends.gpu.program import (
    INT32,
    Program,
    TritonKernel,
    address,
    pointer,
    size_like,
)
from riffle8.backends.gpu.tiles import scale_row, scaled, tile_position
from riffle8.backends.hopper.compat import tma_load, tma_store
from riffle8.backends.hopper.descriptors import TileMap
from riffle8.backends.hopper.operands import declines_operands, row_bytes, with_aligned_rows
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class LargeMConfig:
    tile_m: int
    tile_n: int
    stages: int


# Each with the nanoseconds that an H100 takes for one step of 128 along K. Only the ratios matter.
_STEP_TIME = {
    LargeMConfig(256, 128, 4): 790,
    LargeMConfig(128, 128, 6): 413,
    LargeMConfig(128, 64, 8): 325,
}


@dataclass(frozen=True)
class _Constants:
    config: LargeMConfig
    k_chunks: int
    x_block_rows: int | None
    w_block_rows: int | None
    is_integer: bool
    sums_by_step: bool
    stores_by_tma: bool


@gluon.jit
def _produce(
    x_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
    ring: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    TILE_M: gl.constexpr = C.config.tile_m
    TILE_N: gl.constexpr = C.config.tile_n
    STAGES: gl.constexpr = C.config.stages
    x_tiles, w_tiles, filled, emptied = ring
    row_tiles, column_tiles = gl.cdiv(m, TILE_M), gl.cdiv(n, TILE_N)
    turn = 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        tile_row, tile_column = tile_position(tile, row_tiles, column_tiles)
        first_column = tile_column * TILE_N
        # To TMA the weight is a matrix 128 bytes wide, with its layout's tiles one below another.
        w_row = first_column // 128 * (C.k_chunks * 128) + first_column % 128
        for chunk in range(C.k_chunks):
            stage = turn % STAGES
            mbarrier.wait(emptied.index(stage), (turn // STAGES & 1) ^ 1)
            arrival = filled.index(stage)
            mbarrier.expect(arrival, (TILE_M + TILE_N) * 128)
            tma_load(x_map, [tile_row * TILE_M, chunk * 128], arrival, x_tiles.index(stage))
            tma_load(w_map, [w_row + chunk * 128, 0], arrival, w_tiles.index(stage))
            turn += 1


@gluon.jit
def _sum_by_step(
    ring: gl.tuple, turn: gl.tensor, zeros: gl.tensor, FIRST_ROW: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """FP8 tensor cores keep about 14 bits, so each 128 of K is summed apart, then in float32."""
    STAGES: gl.constexpr = C.config.stages
    x_tiles, w_tiles, filled, emptied = ring
    upper, lower, part = zeros, zeros, zeros
    for chunk in range(C.k_chunks):
        step = turn + chunk
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES & 1)
        x, w = x_tiles.index(stage), w_tiles.index(stage).permute((1, 0))
        pending = warpgroup_mma(x.slice(FIRST_ROW, 64), w, part, use_acc=False, is_async=True)
        part = warpgroup_mma_wait(0, (pending,))
        if C.config.tile_m == 256:
            upper += part
            x_lower = x.slice(FIRST_ROW + 64, 64)
            pending = warpgroup_mma(x_lower, w, part, use_acc=False, is_async=True)
            part = warpgroup_mma_wait(0, (pending,))
            mbarrier.arrive(emptied.index(stage))
            lower += part
        else:
            mbarrier.arrive(emptied.index(stage))
            upper += part
    return upper, lower


@gluon.jit
def _sum_in_place(
    ring: gl.tuple, turn: gl.tensor, zeros: gl.tensor, FIRST_ROW: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """The sums stay in the tensor cores' accumulators, and one step is always in flight."""
    STAGES: gl.constexpr = C.config.stages
    x_tiles, w_tiles, filled, emptied = ring
    upper, lower = zeros, zeros
    for chunk in range(C.k_chunks):
        step = turn + chunk
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES & 1)
        x, w = x_tiles.index(stage), w_tiles.index(stage).permute((1, 0))
        pending_upper = warpgroup_mma(x.slice(FIRST_ROW, 64), w, upper, is_async=True)
        if C.config.tile_m == 256:
            pending_lower = warpgroup_mma(x.slice(FIRST_ROW + 64, 64), w, lower, is_async=True)
            upper, lower = warpgroup_mma_wait(2, (pending_upper, pending_lower))
        else:
            upper = warpgroup_mma_wait(1, (pending_upper,))
        mbarrier.arrive(emptied.index((step + STAGES - 1) % STAGES), pred=chunk > 0)
    if C.config.tile_m == 256:
        upper, lower = warpgroup_mma_wait(0, (upper, lower))
    else:
        upper = warpgroup_mma_wait(0, (upper,))
    mbarrier.arrive(emptied.index((turn + C.k_chunks - 1) % STAGES))
    return upper, lower


@gluon.jit
def _store(
    y: gl.tensor,
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    if C.stores_by_tma:
        tma.store_wait(0)  # for the staging buffer
        staging.store(y.to(out.dtype))
        fence_async_shared()
        tma_store(out, [first_row, first_column], staging)
    else:
        row = gl.arange(0, 64, gl.SliceLayout(1, y.type.layout))[:, None]
        column = gl.arange(0, C.config.tile_n, gl.SliceLayout(0, y.type.layout))[None, :]
        rows = out + (first_row + row).to(gl.int64) * n + first_column
        gl.store(rows + column, y, (row < m - first_row) & (column < n - first_column))


@gluon.jit
def _consume(
    ring: gl.tuple,
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    epilogue: gl.tuple,
    m: gl.tensor,
    n: gl.tensor,
    HALF: gl.constexpr,
    C: gl.constexpr,
) -> None:
    TILE_M: gl.constexpr = C.config.tile_m
    TILE_N: gl.constexpr = C.config.tile_n
    FIRST_ROW: gl.constexpr = HALF * TILE_M // 2
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_N, 32])
    x_scale_ptr, w_scale_ptr, bias_ptr = epilogue
    row_tiles, column_tiles = gl.cdiv(m, TILE_M), gl.cdiv(n, TILE_N)
    zeros = gl.zeros([64, TILE_N], gl.int32 if C.is_integer else gl.float32, MMA)
    # Never make `turn` the bound of a loop: Triton 3.6 then takes it for dead, and it stays 0.
    turn = 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        if C.sums_by_step:
            sums = _sum_by_step(ring, turn, zeros, FIRST_ROW, C)
        else:
            sums = _sum_in_place(ring, turn, zeros, FIRST_ROW, C)
        turn += C.k_chunks

        tile_row, tile_column = tile_position(tile, row_tiles, column_tiles)
        first_column = tile_column * TILE_N
        column = first_column + gl.arange(0, TILE_N, gl.SliceLayout(0, MMA))
        w_scale = gl.load(w_scale_ptr + scale_row(column, C.w_block_rows), column < n, 0.0)
        bias = gl.zeros_like(w_scale)
        if bias_ptr is not None:
            bias = gl.load(bias_ptr + column, column < n, 0.0).to(gl.float32)
        for part in gl.static_range(TILE_M // 128):
            first_row = tile_row * TILE_M + FIRST_ROW + part * 64
            row = first_row + gl.arange(0, 64, gl.SliceLayout(1, MMA))
            x_scale = gl.load(x_scale_ptr + scale_row(row, C.x_block_rows), row < m, 0.0)
            y = scaled(sums[part], x_scale[:, None], w_scale[None, :], bias[None, :])
            _store(y, out, staging.index(HALF), first_row, first_column, m, n, C)
    tma.store_wait(0)


@gluon.jit
def _linear_large_m_kernel(
    x_map: tma.tensor_descriptor,  # [m, K]
    x_scale_ptr: gl.tensor,  # [m / x_block_rows] float32
    w_map: tma.tensor_descriptor,  # [n, K] in the hopper layout
    w_scale_ptr: gl.tensor,  # [n / w_block_rows] float32
    bias_ptr: gl.tensor,  # [n], or None
    out: gl.base_value,  # [m, n]: a map, or a pointer
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    TILE_N: gl.constexpr = C.config.tile_n
    STAGES: gl.constexpr = C.config.stages
    x_tiles = gl.allocate_shared_memory(x_map.dtype, [STAGES, C.config.tile_m, 128], x_map.layout)
    w_tiles = gl.allocate_shared_memory(w_map.dtype, [STAGES, TILE_N, 128], w_map.layout)
    STAGED: gl.constexpr = out.dtype if C.stores_by_tma else gl.float16
    staging = gl.allocate_shared_memory(STAGED, [2, 64, TILE_N], gl.NVMMASharedLayout(128, 16, 2))
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=2)
    fence_async_shared()
    gdc_wait()
    gdc_launch_dependents()

    ring = (x_tiles, w_tiles, filled, emptied)
    epilogue = (x_scale_ptr, w_scale_ptr, bias_ptr)
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 1
    gl.warp_specialize(
        [
            (_consume, (ring, out, staging, epilogue, m, n, UPPER, C)),
            (_consume, (ring, out, staging, epilogue, m, n, LOWER, C)),
            (_produce, (x_map, w_map, ring, m, n, C)),
        ],
        [4, 4],
        [232, 40],  # registers: the producer gives the consumers most of its share
    )


class LargeMLinear(TritonKernel[LinearProblem, LargeMConfig, LinearLaunch]):
    name = "hopper.linear_large_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        return declines_operands(problem)

    def default_config(self, problem: LinearProblem) -> LargeMConfig:
        def time(config: LargeMConfig) -> int:
            waves = ceil_div(_tiles(problem, config), problem.hardware.processors)
            return waves * _STEP_TIME[config]

        return min(_STEP_TIME, key=time)

    def configs(self, problem: LinearProblem) -> Sequence[LargeMConfig]:
        return list(_STEP_TIME)

    def program(self, problem: LinearProblem, config: LargeMConfig) -> Program:
        x_map, w_map, out_map = _maps(problem, config)
        constants = _Constants(
            config,
            problem.padded_k // 128,
            problem.x_block_rows,
            problem.w_block_rows,
            problem.is_integer,
            sums_by_step=not (problem.is_integer or problem.fast_accum),
            stores_by_tma=out_map is not None,
        )
        arguments = (
            x_map.argument,
            pointer(torch.float32),
            w_map.argument,
            pointer(torch.float32),
            pointer(problem.bias_dtype),
            out_map.argument if out_map else pointer(problem.out_dtype, aligned=True),
            INT32,
            size_like(problem.n),
        )
        return Program(
            _linear_large_m_kernel,
            arguments,
            constants,
            warps=4,
            dependent_launch=True,
            max_registers=168,  # 65536 among three warpgroups
        )

    def bind(
        self, problem: LinearProblem, config: LargeMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        x_map, w_map, out_map = _maps(problem, config)
        programs = min(_tiles(problem, config), problem.hardware.processors)

        def run(operands: LinearOperands) -> None:
            x, x_scale, _, w, w_scale, _, bias, out, _, _ = operands
            launch(
                programs,
                x_map.over(with_aligned_rows(x, problem.k)),
                address(x_scale),
                w_map.over(w),
                address(w_scale),
                address(bias),
                out_map.over(out) if out_map else out.data_ptr(),
                problem.m,
                problem.n,
            )

        return run


def _tiles(problem: LinearProblem, config: LargeMConfig) -> int:
    return ceil_div(problem.m, config.tile_m) * ceil_div(problem.n, config.tile_n)


def _maps(problem: LinearProblem, config: LargeMConfig) -> tuple[TileMap, TileMap, TileMap | None]:
    m, n, k = problem.m, problem.n, problem.k
    w_rows = ceil_div(n, 128) * problem.padded_k
    # A float32 tile would not fit beside the ring, and TMA needs rows on 16-byte boundaries.
    stores_by_tma = problem.out_dtype.itemsize == 2 and n % 8 == 0
    return (
        TileMap(problem.x_dtype, (m, row_bytes(k)), (config.tile_m, 128)),
        TileMap(problem.w_dtype, (w_rows, 128), (config.tile_n, 128)),
        TileMap(problem.out_dtype, (m, n), (64, config.tile_n)) if stores_by_tma else None,
    )
