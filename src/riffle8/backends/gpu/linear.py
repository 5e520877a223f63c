"""The matrix product for any GPU: every format and layout, with scales by tensor, row or block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from riffle8.backends.gpu.codes import element_type, is_native, widen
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
    addresses,
    pointer,
    size_like,
)
from riffle8.backends.gpu.split_k import SplitsK, sums_dtype
from riffle8.backends.gpu.tiles import scale_row, tile_position
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.formats import FORMATS, HALF_DTYPES, Format
from riffle8.problem import LinearProblem

_SHORTEST_STEP = 32  # the K of one 8-bit matrix instruction
_PRECISE_STEP = 128  # how many FP8 products a tensor core may sum before float32 takes over


@dataclass(frozen=True)
class LinearConfig:
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int
    splits: int = 1  # of K, among programs

    def tiles(self, problem: LinearProblem) -> int:
        return ceil_div(problem.m, self.tile_m) * ceil_div(problem.n, self.tile_n)


@dataclass(frozen=True)
class _Constants:
    config: LinearConfig
    k: int
    padded_k: int
    steps: int  # in a split
    layout_rows: int
    layout_columns: int
    x_format: Format | None
    w_format: Format | None
    x_block_k: int
    w_block_k: int
    x_k_blocks: int
    w_k_blocks: int
    widens: bool  # the operands become floats of 16 bits or more before they are multiplied
    weights_first: bool  # wgmma takes only its first operand from registers, where w is widened
    is_integer: bool
    sums_by_step: bool  # each step's sum is scaled, and added to the others in float32
    epilogue: Epilogue


@triton.jit
def _linear_kernel(
    x_ptr: tl.tensor,  # [m, K]
    x_scale_ptr: tl.tensor,  # [m / x_block_rows, x_k_blocks] float32, or None
    x_zero_point_ptr: tl.tensor,  # [m / x_block_rows] int32, or None
    w_ptr: tl.tensor,  # [n, K] in its layout
    w_scale_ptr: tl.tensor,  # [n / w_block_rows, w_k_blocks] float32, or None
    w_sums_ptr: tl.tensor,  # [n] int32, or None
    bias_ptr: tl.tensor,  # [n], or None
    out_ptr: tl.tensor,  # [m, n]
    out_scale_ptr: tl.tensor,  # one float32, or None
    amax_ptr: tl.tensor,  # or None
    m: tl.tensor,
    n: tl.tensor,
    C: tl.constexpr,
) -> None:
    TILE_M: tl.constexpr = C.config.tile_m
    TILE_N: tl.constexpr = C.config.tile_n
    tile, split = tl.program_id(0) // C.config.splits, tl.program_id(0) % C.config.splits
    tile_row, tile_column = tile_position(tile, tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N))
    out_row = tile_row * TILE_M + tl.arange(0, TILE_M)
    out_column = tile_column * TILE_N + tl.arange(0, TILE_N)
    inside = (out_row < m)[:, None] & (out_column < n)[None, :]
    if C.config.splits == 1:
        y = tile_product(
            x_ptr, x_scale_ptr, x_zero_point_ptr, w_ptr, w_scale_ptr, w_sums_ptr, bias_ptr,
            out_row, out_column, m, n, C,
        )  # fmt: skip
        y = finish(y, inside, out_scale_ptr, amax_ptr, C.epilogue.output)
    else:
        row, column = tl.minimum(out_row, m - 1), tl.minimum(out_column, n - 1)
        y = _tile_sums(
            x_ptr, x_scale_ptr, x_zero_point_ptr, w_ptr, w_scale_ptr, row, column, split, C
        )
        out_ptr += split.to(tl.int64) * m * n
    tl.store(out_ptr + out_row.to(tl.int64)[:, None] * n + out_column[None, :], y, inside)


@triton.jit
def tile_product(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    x_zero_point_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    w_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_row: tl.tensor,  # [tile_m]
    out_column: tl.tensor,  # [tile_n]
    m: tl.tensor,
    n: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """One tile of the result, in float32. No row from m on, or column from n on, is read."""
    # Past an edge, read the last row again: that needs no mask, and the result is not stored.
    row, column = tl.minimum(out_row, m - 1), tl.minimum(out_column, n - 1)
    sums = _tile_sums(x_ptr, x_scale_ptr, x_zero_point_ptr, w_ptr, w_scale_ptr, row, column, 0, C)
    of_rows = row_terms(x_scale_ptr, x_zero_point_ptr, row, C.epilogue)
    of_columns = column_terms(w_scale_ptr, w_sums_ptr, bias_ptr, column, C.epilogue)
    return apply_terms(sums, of_rows, of_columns, 0, C.epilogue)


@triton.jit
def _tile_sums(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    x_zero_point_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    split: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Over one split of K, with whatever varies along K applied."""
    TILE_K: tl.constexpr = C.config.tile_k
    L: tl.constexpr = C.layout_rows
    P: tl.constexpr = C.layout_columns
    x_rows = x_ptr + row.to(tl.int64) * C.k
    w_rows = w_ptr + (column // L).to(tl.int64) * (L * C.padded_k) + column % L * P
    x_scales = scale_row(row, C.epilogue.x_block_rows).to(tl.int64) * C.x_k_blocks
    w_scales = scale_row(column, C.epilogue.w_block_rows).to(tl.int64) * C.w_k_blocks

    PRODUCT: tl.constexpr = tl.int32 if C.is_integer else tl.float32
    sums = tl.zeros([C.config.tile_m, C.config.tile_n], tl.float32 if C.sums_by_step else PRODUCT)
    if C.weights_first:
        sums = sums.T
    for step in range(C.steps):
        first = (split * C.steps + step) * TILE_K
        k = first + tl.arange(0, TILE_K)
        x_tile = x_rows[:, None] + k[None, :]
        w_tile = w_rows[:, None] + (k if L == 1 else k // P * (L * P) + k % P)[None, :]
        if C.config.splits * C.steps * TILE_K == C.k:
            x, w = tl.load(x_tile), tl.load(w_tile)
        else:
            x = tl.load(x_tile, k[None, :] < C.k, 0.0)
            w = tl.load(w_tile, k[None, :] < C.padded_k, 0.0)
        if C.widens:
            WIDE: tl.constexpr = x.dtype if C.x_format is None else tl.float16
            x, w = widen(x, C.x_format, WIDE), widen(w, C.w_format, WIDE)

        w_scale = w_scales + tl.minimum(first // C.w_block_k, C.w_k_blocks - 1)
        if C.weights_first and C.sums_by_step:
            sums += tl.dot(w, x.T) * tl.load(w_scale_ptr + w_scale)[:, None]
        elif C.weights_first:
            sums = tl.dot(w, x.T, sums)
        elif C.sums_by_step:
            part = tl.dot(x, w.T, out_dtype=PRODUCT, input_precision="ieee")
            x_scale = x_scales + tl.minimum(first // C.x_block_k, C.x_k_blocks - 1)
            if x_zero_point_ptr is not None:
                part -= (
                    tl.load(x_zero_point_ptr + x_scale)[:, None]
                    * tl.sum(w.to(tl.int32), 1)[None, :]
                )
            part = part.to(tl.float32)
            if C.w_k_blocks > 1:
                part *= tl.load(w_scale_ptr + w_scale)[None, :]
            if C.x_k_blocks > 1:
                sums += part * tl.load(x_scale_ptr + x_scale)[:, None]
            else:
                # Triton would fold a bare addition into the product, and so into its short sums.
                sums = tl.fma(part, 1.0, sums)
        else:
            sums = tl.dot(x, w.T, sums, out_dtype=PRODUCT, input_precision="ieee")
    return sums.T if C.weights_first else sums


class TritonLinear(SplitsK[LinearConfig]):
    name = "gpu.linear"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.may_overflow_int32 and not problem.scales_vary_along_k:
            return "sums of this length can overflow int32"
        return self._declines_operands(problem)

    def _declines_operands(self, problem: LinearProblem) -> str | None:
        if problem.w_block is None:
            return "takes 8-bit weights"
        if problem.longest_step < _SHORTEST_STEP:
            return f"scale blocks must span a multiple of {_SHORTEST_STEP} along K"
        if problem.is_integer and not problem.hardware.int8:
            return f"{problem.hardware.arch} is not known to multiply INT8"
        if max(problem.m, problem.n, problem.layout.tile_rows * problem.padded_k) >= 2**31:
            return "counts rows and columns in 32 bits"
        return None

    def default_config(self, problem: LinearProblem) -> LinearConfig:
        m, n = problem.m, problem.n
        if m <= 16:
            return _fit(problem, 16, 32)  # narrow, so that every processor has weights to read
        if m <= 64:
            return _fit(problem, 64, 64 if _widens_only_w(problem) else 32)
        if ceil_div(m, 128) * ceil_div(n, 128) < problem.hardware.processors:
            return _fit(problem, 64, 64)
        is_vast = ceil_div(m, 256) * ceil_div(n, 128) >= 2 * problem.hardware.processors
        if is_vast and _widens_only_w(problem) and not problem.scales_vary_along_k:
            return _fit(problem, 256, 128)  # each weight is widened once for all of a tile's rows
        return _fit(problem, 128, 128)

    def configs(self, problem: LinearProblem) -> Sequence[LinearConfig]:
        tiles = [(16, 32), (16, 64), (64, 32), (64, 64), (64, 128), (128, 128)]
        if _widens_only_w(problem) and not problem.scales_vary_along_k:
            tiles.append((256, 128))
        return [_fit(problem, *tile) for tile in tiles]

    def program(self, problem: LinearProblem, config: LinearConfig) -> Program:
        hardware, layout = problem.hardware, problem.layout
        widens = problem.weight_only or not all(
            is_native(dtype, hardware) for dtype in (problem.x_dtype, problem.w_dtype)
        )
        # On AMD, Triton 3.6 can give each of two FP8 operands the other's format.
        widens |= hardware.vendor == "amd" and problem.x_dtype != problem.w_dtype
        in_short_accumulators = not (widens or problem.is_integer) and hardware.vendor == "nvidia"
        constants = _Constants(
            config,
            problem.k,
            problem.padded_k,
            ceil_div(problem.k, config.tile_k * config.splits),
            layout.tile_rows,
            layout.tile_bytes,
            FORMATS.get(problem.x_dtype),
            FORMATS.get(problem.w_dtype),
            problem.x_block[1] if problem.x_block else problem.k,
            problem.w_block[1] if problem.w_block else problem.k,
            problem.x_k_blocks,
            problem.w_k_blocks,
            widens,
            _widens_only_w(problem) and config.tile_n >= 64,
            problem.is_integer,
            sums_by_step=problem.scales_vary_along_k
            or (in_short_accumulators and not problem.fast_accum),
            epilogue=Epilogue.of(problem),
        )
        x, w = (
            pointer(element_type(each, hardware), aligned=True)
            for each in (problem.x_dtype, problem.w_dtype)
        )
        out = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
        operands = operand_arguments(problem, x, w, pointer(out, aligned=True))
        arguments = (*operands, INT32, size_like(problem.n))
        return Program(_linear_kernel, arguments, constants, config.warps, config.stages)

    def bind(
        self, problem: LinearProblem, config: LinearConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        programs = config.tiles(problem) * config.splits

        def run(operands: LinearOperands) -> None:
            launch(programs, *addresses(operands), problem.m, problem.n)

        return run


def _widens_only_w(problem: LinearProblem) -> bool:
    return problem.x_dtype in HALF_DTYPES and problem.hardware.arch == "sm_90"


def _fit(problem: LinearProblem, tile_m: int, tile_n: int) -> LinearConfig:
    """A configuration for this tile that fits the architecture's shared memory."""
    hardware, itemsize = problem.hardware, problem.x_dtype.itemsize
    tile_k = problem.longest_step
    if tile_m * tile_n > 64 * 64 or itemsize == 4:
        tile_k = min(tile_k, _PRECISE_STEP // itemsize)
    if hardware.vendor == "amd" and hardware.lanes == 32:
        tile_k = _SHORTEST_STEP  # RDNA holds whole rows in each lane; longer ones spill
    stage_bytes = (tile_m * itemsize + tile_n) * tile_k
    most_stages = 5 if hardware.vendor == "nvidia" else 2
    # Operands that are widened pass through shared memory once more.
    stages = min(hardware.shared_memory // stage_bytes - 2, most_stages)
    return LinearConfig(tile_m, tile_n, tile_k, 8 if tile_m >= 128 else 4, max(stages, 1))
