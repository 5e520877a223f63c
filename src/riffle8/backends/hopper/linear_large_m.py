"""The product for many rows, which is as fast as the tensor cores can multiply.

One persistent program an SM. A producer warp fills a ring of stages through TMA, and one or two
consumer warpgroups multiply their rows of the tile. The consumers never wait for each other, so one
uses the tensor cores while the other adds its partial sums in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from riffle8.backends.gpu.epilogue import (
    Epilogue,
    apply_terms,
    column_terms,
    finish,
    operand_arguments,
    row_terms,
    stored_dtype,
)
from riffle8.backends.gpu.program import (
    INT32,
    Program,
    TritonKernel,
    address,
    pointer,
    size_like,
)
from riffle8.backends.gpu.split_k import sums_dtype, then_add_splits
from riffle8.backends.hopper.block_scales import expert_scales, produce_scales
from riffle8.backends.hopper.compat import tma_store
from riffle8.backends.hopper.descriptors import TileMap
from riffle8.backends.hopper.large_m_config import (
    LargeMConfig,
    candidate_configs,
    default_config,
    scale_batches,
    w_scales,
)
from riffle8.backends.hopper.operands import Blocks, declines_codes, row_bytes, with_aligned_rows
from riffle8.backends.hopper.ring import (
    fetch_weights,
    make_ring,
    produce,
    sum_by_chunk,
    sum_in_place,
)
from riffle8.backends.hopper.schedule import box_start, count_tiles, locate, rows_of
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class _Constants:
    config: LargeMConfig
    k_chunks: int
    steps: int  # stages' worth of K in a split
    early_steps: int  # whose weights are fetched while the previous kernel still runs
    experts: int
    expert_slots: int
    x_blocks: Blocks
    w_blocks: Blocks
    box_rows: int  # of one copy of x
    boxes: int
    band: int  # of row tiles, which are walked together
    batch_steps: int  # whose block scales are copied at once
    scale_buffers: int  # for such batches; 0 without block scales
    w_scales: int  # for each chunk of a tile
    epilogue: Epilogue
    is_integer: bool
    sums_by_chunk: bool
    producer_registers: int
    store_width: int  # elements that a thread stores at once; 0 if TMA stores the tile


@gluon.jit
def _store(
    y: gl.tensor,  # 64 lanes of a tile
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    place: gl.tuple,
    LANE: gl.constexpr,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    first_row, _, first_column, _, split = place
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
        gl.store(out + (split * m + row).to(gl.int64) * n + column, y, is_own & (column < n))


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
    ring: gl.tuple,
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    vectors: gl.tuple,
    sizes: gl.tuple,
    place: gl.tuple,
    turn: gl.tensor,
    LANE: gl.constexpr,  # the first of this consumer's 64 in a tile; a second part lies 128 on
    PARTS: gl.constexpr,
    C: gl.constexpr,
) -> None:
    TILE_N: gl.constexpr = C.config.tile_n
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, TILE_N, 32])
    COLUMNS: gl.constexpr = gl.SliceLayout(0, MMA)
    COMPACT: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    x_scale_ptr, x_zero_point_ptr, w_scale_ptr, w_sums_ptr, bias_ptr = vectors[:5]
    m, n, offsets_ptr = sizes
    first_column, expert = place[2], place[3]
    lane = LANE + gl.arange(0, 64, gl.SliceLayout(1, MMA))

    # Asked for now, the epilogue's terms have arrived when the sums are ready. Those of the
    # columns wait in one register each.
    of_rows = ()
    for part in gl.static_range(PARTS):
        row = gl.minimum(rows_of(place, lane + part * 128, m, C)[0], m - 1)
        of_rows += (row_terms(x_scale_ptr, x_zero_point_ptr, row, C.epilogue),)  # type: ignore[assignment]
    w_scale, code_sum, bias = column_terms(
        expert_scales(w_scale_ptr, expert, n, C),
        None if w_sums_ptr is None else w_sums_ptr + gl.minimum(expert, C.experts - 1) * n,
        bias_ptr,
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
        _spread(bias, 0, bias_ptr is not None, COLUMNS),
    )
    for part in gl.static_range(PARTS):
        y = sums[part]
        if C.config.splits == 1:
            y = apply_terms(y, of_rows[part], of_columns, 0, C.epilogue)
            if offsets_ptr is not None:
                y = gl.where(expert < C.experts, y, 0.0)
            is_own = rows_of(place, lane + part * 128, m, C)[1]
            inside = is_own[:, None] & (first_column + gl.arange(0, TILE_N, COLUMNS) < n)[None, :]
            y = finish(y, inside, vectors[5], vectors[6], C.epilogue.output)
        _store(y, out, staging.index(LANE // 64), place, LANE + part * 128, m, n, C)


@gluon.jit
def _consume(
    ring: gl.tuple,
    out: gl.base_value,
    staging: gl.shared_memory_descriptor,
    vectors: gl.tuple,
    sizes: gl.tuple,
    LANE: gl.constexpr,
    C: gl.constexpr,
) -> None:
    PARTS: gl.constexpr = C.config.parts
    # Never make `turn` the bound of a loop: Triton 3.6 then takes it for dead, and it stays 0.
    turn = 0
    for tile in range(gl.program_id(0), count_tiles(sizes, C), gl.num_programs(0)):
        place = locate(tile, sizes, C)
        if PARTS == 2 and sizes[2] is not None and C.boxes == 1:
            # Half of the groups end in a tile's first part.
            if place[1] - box_start(place[0], 0, sizes[0], C) <= 128:
                _consume_tile(ring, out, staging, vectors, sizes, place, turn, LANE, 1, C)
            else:
                _consume_tile(ring, out, staging, vectors, sizes, place, turn, LANE, 2, C)
        else:
            _consume_tile(ring, out, staging, vectors, sizes, place, turn, LANE, PARTS, C)
        turn += C.steps
    if C.store_width == 0:
        tma.store_wait(0)


@gluon.jit
def _linear_large_m_kernel(
    x_map: tma.tensor_descriptor,  # [m, K]
    x_scale_ptr: gl.tensor,  # the vectors are those of LinearOperands
    x_zero_point_ptr: gl.tensor,
    w_map: tma.tensor_descriptor,  # [experts, n, K] in the hopper layout
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out: gl.base_value,  # [splits, m, n]: a map, or a pointer
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    offsets_ptr: gl.tensor,  # [experts] int32, or None for a dense product
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    ring, sizes = make_ring(x_map, w_map, C), (m, n, offsets_ptr)
    if C.store_width == 0:
        staging = gl.allocate_shared_memory(out.dtype, [2, 64, C.config.tile_n], out.layout)
    else:
        staging = ring[2]  # never touched
    if C.early_steps > 0:
        place = locate(gl.program_id(0), sizes, C)
        for step in range(C.early_steps):
            fetch_weights(w_map, ring, place, n, step, step, C)
    gdc_wait()
    gdc_launch_dependents()

    vectors = (
        x_scale_ptr,
        x_zero_point_ptr,
        w_scale_ptr,
        w_sums_ptr,
        bias_ptr,
        out_scale_ptr,
        amax_ptr,
    )
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 64
    REGISTERS: gl.constexpr = C.producer_registers
    scale_ptrs = (x_scale_ptr, w_scale_ptr)
    # The last lists are the further partitions' warps and registers. The first gets what is left.
    if C.config.consumers == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, out, staging, vectors, sizes, UPPER, C)),
                (_consume, (ring, out, staging, vectors, sizes, LOWER, C)),
                (produce, (x_map, w_map, ring, sizes, C)),
                (produce_scales, (scale_ptrs, ring, sizes, C)),
            ],
            [4, 1, 1],
            [252 - REGISTERS // 2, REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, out, staging, vectors, sizes, UPPER, C)),
                (produce, (x_map, w_map, ring, sizes, C)),
                (produce_scales, (scale_ptrs, ring, sizes, C)),
            ],
            [1, 1],
            [REGISTERS, REGISTERS],
        )


class LargeMLinear(TritonKernel[LinearProblem, LargeMConfig, LinearLaunch]):
    name = "hopper.linear_large_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        return declines_codes(problem)

    def default_config(self, problem: LinearProblem) -> LargeMConfig:
        return default_config(problem)

    def configs(self, problem: LinearProblem) -> Sequence[LargeMConfig]:
        return candidate_configs(problem)

    def program(self, problem: LinearProblem, config: LargeMConfig) -> Program:
        return tiled_program(problem, config, None)

    def bind(
        self, problem: LinearProblem, config: LargeMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        return bind_tiles(problem, config, None, launch)

    def prepare(
        self, problem: LinearProblem, config: LargeMConfig, device: torch.device
    ) -> LinearLaunch:
        run = super().prepare(problem, config, device)
        return run if config.splits == 1 else then_add_splits(run, problem, config.splits, device)


def tiled_program(problem: LinearProblem, config: LargeMConfig, experts: int | None) -> Program:
    """`experts` is None for a dense product."""
    x_map, w_map, out_map = _maps(problem, config, experts)
    out_dtype = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
    steps, n = config.steps(problem), size_like(problem.n)
    is_plain = not (experts or problem.scales_vary_along_k)
    constants = _Constants(
        config,
        problem.padded_k // 128,
        steps,
        0 if experts else min(steps, config.stages),
        experts or 1,
        max(next_power_of_two(experts or 1), 32),
        *Blocks.of(problem),
        *config.boxes(problem),
        config.band,
        *scale_batches(problem, config),
        w_scales(problem, config),
        Epilogue.of(problem),
        problem.is_integer,
        sums_by_chunk=problem.scales_vary_along_k or not (problem.is_integer or problem.fast_accum),
        producer_registers=56 if config.parts == 1 else 24 if is_plain else 40,
        store_width=0 if out_map else min(n.divisor, 16 // out_dtype.itemsize),
    )
    out = out_map.argument if out_map else pointer(out_dtype, aligned=True)
    arguments = (
        *operand_arguments(problem, x_map.argument, w_map.argument, out),
        pointer(torch.int32 if experts else None),
        INT32,
        n,
    )
    return Program(
        _linear_large_m_kernel,
        arguments,
        constants,
        warps=4,
        dependent_launch=True,
        max_registers=168 if config.consumers == 2 else 152,  # before the producer gives up its own
    )


def bind_tiles(
    problem: LinearProblem, config: LargeMConfig, experts: int | None, launch: Callable[..., None]
) -> Callable[..., None]:
    x_map, w_map, out_map = _maps(problem, config, experts)
    m, n, k = problem.m, problem.n, problem.k
    # Each group may begin a row of tiles, and the host cannot see which do.
    most_tiles = config.tiles(problem) + min(experts or 0, m) * ceil_div(n, config.tile_n)
    programs = min(most_tiles, problem.hardware.processors)

    def run(operands: LinearOperands, offsets: Tensor | None = None) -> None:
        x, x_scale, x_zero_point, w, w_scale, w_sums, bias, out, out_scale, amax = operands
        launch(
            programs,
            x_map.over(with_aligned_rows(x, k)),
            address(x_scale),
            address(x_zero_point),
            w_map.over(w),
            address(w_scale),
            address(w_sums),
            address(bias),
            out_map.over(out) if out_map else out.data_ptr(),
            address(out_scale),
            address(amax),
            address(offsets),
            m,
            n,
        )

    return run


def _maps(
    problem: LinearProblem, config: LargeMConfig, experts: int | None
) -> tuple[TileMap, TileMap, TileMap | None]:
    m, n, k, out_dtype = problem.m, problem.n, problem.k, stored_dtype(problem)
    w_rows = (experts or 1) * ceil_div(n, 128) * problem.padded_k
    # A float32 tile would not fit beside the ring, TMA needs rows on 16-byte boundaries, and it
    # would not stop at the end of a group.
    stores_by_tma = (
        config.tile_m >= 128 == config.tile_n
        and m >= config.tile_m
        and not problem.scales_vary_along_k
        and config.splits == 1
        and out_dtype.itemsize <= 2
        and n * out_dtype.itemsize % 16 == 0
        and not experts
    )
    return (
        TileMap(problem.x_dtype, (m, row_bytes(k)), (config.boxes(problem)[0], 128)),
        TileMap(problem.w_dtype, (w_rows, 128), (config.tile_n, 128)),
        TileMap(out_dtype, (m, n), (64, config.tile_n)) if stores_by_tma else None,
    )
