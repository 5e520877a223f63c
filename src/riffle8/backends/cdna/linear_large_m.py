"""The product for many rows, which the matrix cores bound.

Waves split N, so each weight is fetched by one wave, straight into its matrix operands and one
step ahead. All waves need all of x, which passes through two buffers in LDS: while one is
multiplied, the next step's x is written to the other, and the one after that is fetched. That takes
one barrier a step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from riffle8.backends.cdna.occupancy import COMPUTE_UNITS, LargeMConfig, large_m_configs
from riffle8.backends.cdna.product import (
    Instruction,
    Product,
    declines_product,
    product_arguments,
)
from riffle8.backends.cdna.steps import (
    accumulate,
    finish_tile,
    load_step_scales,
    load_w,
    load_x,
    pin_loads,
    span,
    tile_indices,
)
from riffle8.backends.gpu.aligned_rows import with_aligned_rows
from riffle8.backends.gpu.epilogue import stored_dtype
from riffle8.backends.gpu.program import Program, TritonKernel, address
from riffle8.backends.gpu.tiles import tile_position
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class _Constants:
    product: Product
    waves: int
    chiplets: int
    rows_across_banks: int  # how many rows of x's tile it takes to cover every bank of LDS


@gluon.jit
def _own_tile(tiles: gl.tensor, CHIPLETS: gl.constexpr) -> gl.tensor:
    """Programs are dealt to the chiplets in turn, and each has its own L2. Give each one run."""
    chiplet, turn = gl.program_id(0) % CHIPLETS, gl.program_id(0) // CHIPLETS
    return chiplet * (tiles // CHIPLETS) + gl.minimum(chiplet, tiles % CHIPLETS) + turn


@gluon.jit
def _linear_large_m_kernel(
    x_ptr: gl.tensor,  # [m, x_stride]
    x_scale_ptr: gl.tensor,  # [m / block_rows, k_blocks] float32, or None
    x_zero_point_ptr: gl.tensor,  # [m / block_rows] int32, or None
    w_ptr: gl.tensor,  # [n, K] in the instruction's layout
    w_scale_ptr: gl.tensor,  # [n / block_rows, k_blocks] float32, or None
    w_sums_ptr: gl.tensor,  # [n] int32, or None
    bias_ptr: gl.tensor,  # [n], or None
    out_ptr: gl.tensor,  # [m, n]
    out_scale_ptr: gl.tensor,  # one float32, or None
    amax_ptr: gl.tensor,  # or None
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    P: gl.constexpr = C.product
    SIZE: gl.constexpr = P.instruction.size
    PACKS: gl.constexpr = P.step // P.pack
    SUMS: gl.constexpr = gl.amd.AMDMFMALayout(
        P.instruction.version, [SIZE, SIZE, P.instruction.depth], P.transposed, [1, C.waves]
    )
    FETCHED: gl.constexpr = gl.BlockedLayout(
        [1, P.pack], [64 // PACKS, PACKS], [C.waves, 1], [1, 0]
    )
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(P.pack, C.rows_across_banks, PACKS, [1, 0])

    row_tiles, column_tiles = gl.cdiv(m, P.tile_m), gl.cdiv(n, P.tile_n)
    tile = _own_tile(row_tiles * column_tiles, C.chiplets)
    down, across = tile_position(tile, row_tiles, column_tiles)
    rows, columns = span(down, m, P.tile_m), span(across, n, P.tile_n)
    x_row, x_k = tile_indices(FETCHED, P.tile_m, P.step)
    w_k, w_column = tile_indices(gl.DotOperandLayout(1, SUMS, P.pack), P.step, P.tile_n)
    row, column = tile_indices(SUMS, P.tile_m, P.tile_n)

    # Two allocations, and not one with an index, or Triton would add a barrier of its own.
    buffers = (
        gl.allocate_shared_memory(x_ptr.dtype.element_ty, [P.tile_m, P.step], SWIZZLED),
        gl.allocate_shared_memory(x_ptr.dtype.element_ty, [P.tile_m, P.step], SWIZZLED),
    )
    first_x = load_x(x_ptr, rows, x_row, x_k, 0, P)
    next_x = load_x(x_ptr, rows, x_row, x_k, P.step, P)
    w = load_w(w_ptr, columns, w_column, w_k, 0, P)
    scales = load_step_scales(x_scale_ptr, w_scale_ptr, rows, columns, row, column, 0, P)
    buffers[0].store(first_x)
    sums = gl.zeros([P.tile_m, P.tile_n], gl.int32 if P.sums_integers else gl.float32, SUMS)
    for pair in range(0, P.padded_k, 2 * P.step):
        for turn in gl.static_range(2):
            k = pair + (turn + 1) * P.step
            tl.debug_barrier()
            buffers[1 - turn].store(next_x)
            next_x = load_x(x_ptr, rows, x_row, x_k, k + P.step, P)
            next_w = load_w(w_ptr, columns, w_column, w_k, k, P)
            next_scales = load_step_scales(
                x_scale_ptr, w_scale_ptr, rows, columns, row, column, k, P
            )
            pin_loads()
            x = buffers[turn].load(gl.DotOperandLayout(0, SUMS, P.pack))
            sums = accumulate(sums, x, w, scales, P)
            w, scales = next_w, next_scales

    finish_tile(
        sums,
        x_scale_ptr,
        x_zero_point_ptr,
        w_scale_ptr,
        w_sums_ptr,
        bias_ptr,
        out_ptr,
        out_scale_ptr,
        amax_ptr,
        rows,
        columns,
        n,
        P,
    )


class LargeMLinear(TritonKernel[LinearProblem, LargeMConfig, LinearLaunch]):
    name = "cdna.linear_large_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        return declines_product(problem)

    def default_config(self, problem: LinearProblem) -> LargeMConfig:
        return large_m_configs(problem)[0]

    def configs(self, problem: LinearProblem) -> Sequence[LargeMConfig]:
        return large_m_configs(problem)

    def program(self, problem: LinearProblem, config: LargeMConfig) -> Program:
        core = COMPUTE_UNITS[problem.hardware.arch]
        constants = _Constants(
            Product.of(problem, Instruction.deepest(problem), config.tile_m, config.tile_n),
            config.waves,
            ceil_div(problem.hardware.processors, core.units_per_chiplet),
            core.lds_bytes_per_cycle // problem.longest_step,
        )
        arguments = product_arguments(problem, stored_dtype(problem))
        return Program(_linear_large_m_kernel, arguments, constants, config.waves)

    def bind(
        self, problem: LinearProblem, config: LargeMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        programs = config.programs(problem)

        def run(operands: LinearOperands) -> None:
            x = with_aligned_rows(operands.x, problem.k)
            launch(programs, x.data_ptr(), *map(address, operands[1:]), problem.m, problem.n)

        return run
