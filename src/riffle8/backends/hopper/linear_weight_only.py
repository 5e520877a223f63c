"""The product of a few 16-bit rows and 8-bit weights, which are widened in registers.

Weights go from memory straight into mma's first operand, 16 bytes a lane. That permutes K within
each 64, which does no harm, since x is read in the same order. A program takes a few weight rows,
and its warps share out K: a split with no workspace, and the same bits every time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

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
from riffle8.backends.gpu.gluon_tiles import warp_tile_indices
from riffle8.backends.gpu.program import INT32, Program, TritonKernel, addresses, pointer
from riffle8.backends.gpu.scale_grid import ScaleGrid
from riffle8.backends.gpu.tiles import scale_row
from riffle8.backends.hopper.operands import declines_weights, is_brief
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.formats import HALF_DTYPES
from riffle8.problem import LinearProblem

_MOST_ROWS = 16
_WEIGHT_TILE = gl.constexpr(128 * 128)


@dataclass(frozen=True)
class WeightOnlyConfig:
    tile_m: int
    tile_n: int
    warps: int  # each takes one 128-long chunk of K at a step


@dataclass(frozen=True)
class _Constants:
    config: WeightOnlyConfig
    k: int
    k_chunks: int
    w_grid: ScaleGrid
    epilogue: Epilogue


@gluon.jit
def _prefetch(w_rows: gl.tensor, first: gl.tensor, C: gl.constexpr) -> None:
    """Ask L2 for the weights of the step from this chunk on. In each, a tile's rows adjoin."""
    WARPS: gl.constexpr = C.config.warps
    thread = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    chunk = first + thread // 32
    size = gl.where((thread % 32 == 0) & (chunk < C.k_chunks), C.config.tile_n * 128, 0)
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [w_rows + chunk * _WEIGHT_TILE, size],
        gl.int32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _linear_weight_only_kernel(
    x_ptr: gl.tensor,  # [m, K] 16-bit floats
    x_scale_ptr: gl.tensor,  # the operands are those of LinearOperands
    x_zero_point_ptr: gl.tensor,
    w_ptr: gl.tensor,  # [n, K] in the hopper layout
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,  # [m, n]
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    TILE_M: gl.constexpr = C.config.tile_m
    TILE_N: gl.constexpr = C.config.tile_n
    WARPS: gl.constexpr = C.config.warps
    MMA: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    first_column = gl.program_id(0) * TILE_N
    w_rows = w_ptr + (first_column // 128).to(gl.int64) * (C.k_chunks * _WEIGHT_TILE)
    w_rows += first_column % 128 * 128
    _prefetch(w_rows, 0, C)
    gdc_wait()
    gdc_launch_dependents()

    TOTAL: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, TOTAL)
    out_row = gl.arange(0, TILE_M, gl.SliceLayout(0, OUT))
    out_column = first_column + gl.arange(0, TILE_N, gl.SliceLayout(1, OUT))
    of_rows = row_terms(x_scale_ptr, x_zero_point_ptr, out_row, C.epilogue)
    column = gl.minimum(out_column, n - 1)
    of_columns = column_terms(w_scale_ptr, w_sums_ptr, bias_ptr, column, C.epilogue)

    w_warp, w_row, w_k = warp_tile_indices(gl.DotOperandLayout(0, MMA, 16), TILE_N, 128)
    x_warp, x_k, x_row = warp_tile_indices(gl.DotOperandLayout(1, MMA, 16), 128, TILE_M)
    warp, scaled_column, _ = warp_tile_indices(MMA, TILE_N, TILE_M)
    scales = scale_row(gl.minimum(first_column + scaled_column, n - 1), C.w_grid.block_rows)
    zeros = gl.zeros([WARPS, TILE_N, TILE_M], gl.float32, MMA)
    sums = zeros
    for first in range(0, C.k_chunks, WARPS):
        chunk, k = first + w_warp, (first + x_warp) * 128 + x_k
        w = gl.load(
            w_rows + (chunk * _WEIGHT_TILE + w_row * 128 + w_k),
            chunk < C.k_chunks,
            0.0,
            cache_modifier=".cg",
        )
        x = gl.load(x_ptr + (x_row * C.k + k), (x_row < m) & (k < C.k), 0.0)
        _prefetch(w_rows, first + WARPS, C)
        if C.w_grid.k_blocks == 1:
            sums = mma_v2(widen(w, None, x.dtype), x, sums)
        else:
            block = gl.minimum((first + warp) // C.w_grid.block_chunks, C.w_grid.k_blocks - 1)
            scale = gl.load(w_scale_ptr + (scales * C.w_grid.k_blocks + block))
            sums += mma_v2(widen(w, None, x.dtype), x, zeros) * scale

    y = apply_terms(gl.sum(gl.convert_layout(sums, TOTAL), 0), of_rows, of_columns, 1, C.epilogue)
    inside = (out_row < m)[None, :] & (out_column < n)[:, None]
    y = finish(y, inside, out_scale_ptr, amax_ptr, C.epilogue.output)
    gl.store(out_ptr + out_row.to(gl.int64)[None, :] * n + out_column[:, None], y, inside)


class WeightOnlyLinear(TritonKernel[LinearProblem, WeightOnlyConfig, LinearLaunch]):
    name = "hopper.linear_weight_only"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.x_dtype not in HALF_DTYPES:
            return "takes x in 16 bits"
        if problem.m > _MOST_ROWS:
            return f"is for at most {_MOST_ROWS} rows"
        return declines_weights(problem)

    def default_config(self, problem: LinearProblem) -> WeightOnlyConfig:
        tile_m, tiles_per_sm = _tile_m(problem), problem.n / 16 / problem.hardware.processors
        if tiles_per_sm <= 1:
            return WeightOnlyConfig(tile_m, 16, 8)
        if tiles_per_sm <= 3 and is_brief(problem):  # leaves room for the next kernel to start
            return WeightOnlyConfig(tile_m, 16, 4)
        # Each program reads all of x, so more rows want a taller tile.
        return WeightOnlyConfig(tile_m, 16 if tile_m == 8 else 32, 8)

    def configs(self, problem: LinearProblem) -> Sequence[WeightOnlyConfig]:
        return [
            WeightOnlyConfig(_tile_m(problem), tile_n, warps)
            for tile_n, warps in ((16, 4), (16, 8), (32, 4), (32, 8))
        ]

    def program(self, problem: LinearProblem, config: WeightOnlyConfig) -> Program:
        constants = _Constants(
            config,
            problem.k,
            problem.padded_k // 128,
            ScaleGrid.of(problem)[1],
            Epilogue.of(problem),
        )
        x, w = (pointer(each, aligned=True) for each in (problem.x_dtype, problem.w_dtype))
        arguments = (
            *operand_arguments(problem, x, w, pointer(stored_dtype(problem))),
            INT32,
            INT32,
        )
        return Program(
            _linear_weight_only_kernel,
            arguments,
            constants,
            config.warps,
            dependent_launch=True,
            # Left to itself, Triton 3.9's assembler spills from this tile to stay at 80.
            max_registers=128 if config.tile_m == config.tile_n == 16 else None,
        )

    def bind(
        self, problem: LinearProblem, config: WeightOnlyConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        programs, m, n = ceil_div(problem.n, config.tile_n), problem.m, problem.n

        def run(operands: LinearOperands) -> None:
            launch(programs, *addresses(operands), m, n)

        return run


def _tile_m(problem: LinearProblem) -> int:
    return max(next_power_of_two(problem.m), 8)
