"""The matrix product for any GPU: every format and layout, with scales by tensor, row or block."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl

from riffle8.backends.gpu.codes import element_type, widen
from riffle8.backends.gpu.epilogue import (
    Epilogue,
    apply_terms,
    column_terms,
    finish,
    operand_arguments,
    row_terms,
    stored_dtype,
)
from riffle8.backends.gpu.linear_config import (
    SHORTEST_STEP,
    LinearConfig,
    candidate_configs,
    default_config,
    sums_by_step,
    weights_first,
    widens,
)
from riffle8.backends.gpu.program import (
    INT32,
    Program,
    addresses,
    pointer,
    size_like,
)
from riffle8.backends.gpu.split_k import SplitsK, sums_dtype
from riffle8.backends.gpu.tiles import await_inputs, scale_row, tile_position
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.formats import FORMATS, Format
from riffle8.hardware import Capabilities
from riffle8.problem import LinearProblem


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
    widens: bool
    weights_first: bool
    is_integer: bool
    sums_by_step: bool
    epilogue: Epilogue
    masks_rows: bool  # many copies of x's last row would queue for its one line of the cache
    scales_by_one: bool
    dependent_launch: bool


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
    await_inputs(C.dependent_launch)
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
        column = tl.minimum(out_column, n - 1)
        y = _tile_sums(
            x_ptr, x_scale_ptr, x_zero_point_ptr, w_ptr, w_scale_ptr, out_row, column, m, split, C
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
    sums = _tile_sums(
        x_ptr, x_scale_ptr, x_zero_point_ptr, w_ptr, w_scale_ptr, out_row, column, m, 0, C
    )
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
    out_row: tl.tensor,
    column: tl.tensor,
    m: tl.tensor,
    split: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    """Over one split of K, with whatever varies along K applied."""
    TILE_K: tl.constexpr = C.config.tile_k
    L: tl.constexpr = C.layout_rows
    P: tl.constexpr = C.layout_columns
    row, has_row = tl.minimum(out_row, m - 1), out_row < m
    x_rows = x_ptr + row.to(tl.int64) * C.k
    w_rows = w_ptr + (column // L).to(tl.int64) * (L * C.padded_k) + column % L * P
    x_scales = scale_row(row, C.epilogue.x_block_rows).to(tl.int64) * C.x_k_blocks
    w_scales = scale_row(column, C.epilogue.w_block_rows).to(tl.int64) * C.w_k_blocks

    ROWS: tl.constexpr = 1 if C.weights_first else 0  # the axis of the sums
    INTEGERS: tl.constexpr = C.is_integer and not C.sums_by_step
    sums = tl.zeros([C.config.tile_m, C.config.tile_n], tl.int32 if INTEGERS else tl.float32)
    if C.weights_first:
        sums = sums.T
    for step in range(C.steps):
        first = (split * C.steps + step) * TILE_K
        k = first + tl.arange(0, TILE_K)
        x_tile = x_rows[:, None] + k[None, :]
        w_tile = w_rows[:, None] + (k if L == 1 else k // P * (L * P) + k % P)[None, :]
        if C.config.splits * C.steps * TILE_K == C.k:
            x = tl.load(x_tile, has_row[:, None], 0.0) if C.masks_rows else tl.load(x_tile)
            w = tl.load(w_tile)
        else:
            has_k = k[None, :] < C.k
            x = tl.load(x_tile, has_k & has_row[:, None] if C.masks_rows else has_k, 0.0)
            w = tl.load(w_tile, k[None, :] < C.padded_k, 0.0)
        if C.widens:
            WIDE: tl.constexpr = x.dtype if C.x_format is None else tl.float16
            x, w = widen(x, C.x_format, WIDE), widen(w, C.w_format, WIDE)

        if C.sums_by_step:
            part = _multiply(x, w, None, C)
            x_scale = x_scales + tl.minimum(first // C.x_block_k, C.x_k_blocks - 1)
            w_scale = w_scales + tl.minimum(first // C.w_block_k, C.w_k_blocks - 1)
            if x_zero_point_ptr is not None:
                zero_point = tl.load(x_zero_point_ptr + x_scale).expand_dims(1 - ROWS)
                part -= zero_point * tl.sum(w.to(tl.int32), 1).expand_dims(ROWS)
            part = part.to(tl.float32)
            if C.w_k_blocks > 1:
                part *= tl.load(w_scale_ptr + w_scale).expand_dims(ROWS)
            if C.x_k_blocks > 1:
                sums += part * tl.load(x_scale_ptr + x_scale).expand_dims(1 - ROWS)
            else:
                # Triton would fold a bare addition into the product, and so into its short sums.
                sums = tl.fma(part, 1.0, sums)
        else:
            sums = _multiply(x, w, sums, C)
    return sums.T if C.weights_first else sums


@triton.jit
def _multiply(x: tl.tensor, w: tl.tensor, sums: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """`x @ w.T` or its transpose, added to the sums unless they are None."""
    a, b = (w, x) if C.weights_first else (x, w)
    if C.scales_by_one:
        a_ones = tl.full([a.shape[0], a.shape[1] // 32], 127, tl.uint8)  # a biased exponent
        b_ones = tl.full([b.shape[0], b.shape[1] // 32], 127, tl.uint8)
        A: tl.constexpr = "e4m3" if a.dtype == tl.float8e4nv else "e5m2"
        B: tl.constexpr = "e4m3" if b.dtype == tl.float8e4nv else "e5m2"
        product = tl.dot_scaled(a, a_ones, A, b.T, b_ones, B, sums)
    else:
        SUM: tl.constexpr = tl.int32 if C.is_integer else tl.float32
        product = tl.dot(a, b.T, sums, out_dtype=SUM, input_precision="ieee")
    return product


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
        if problem.longest_step < SHORTEST_STEP:
            return f"scale blocks must span a multiple of {SHORTEST_STEP} along K"
        if problem.is_integer and not problem.hardware.int8:
            return f"{problem.hardware.arch} is not known to multiply INT8"
        if max(problem.m, problem.n, problem.layout.tile_rows * problem.padded_k) >= 2**31:
            return "counts rows and columns in 32 bits"
        return None

    def default_config(self, problem: LinearProblem) -> LinearConfig:
        return default_config(problem)

    def configs(self, problem: LinearProblem) -> Sequence[LinearConfig]:
        return candidate_configs(problem)

    def program(self, problem: LinearProblem, config: LinearConfig) -> Program:
        hardware, layout = problem.hardware, problem.layout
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
            widens(problem),
            weights_first(problem, config),
            problem.is_integer,
            sums_by_step(problem),
            Epilogue.of(problem),
            masks_rows=hardware.vendor == "nvidia" and config.tile_m <= 64,
            scales_by_one=_has_half_rate_fp8(hardware)
            and not (widens(problem) or problem.is_integer),
            dependent_launch=hardware.dependent_launch,
        )
        x, w = (
            pointer(element_type(each, hardware), aligned=True)
            for each in (problem.x_dtype, problem.w_dtype)
        )
        out = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
        operands = operand_arguments(problem, x, w, pointer(out, aligned=True))
        arguments = (*operands, INT32, size_like(problem.n))
        return Program(
            _linear_kernel,
            arguments,
            constants,
            config.warps,
            config.stages,
            hardware.dependent_launch,
        )

    def bind(
        self, problem: LinearProblem, config: LinearConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        programs = config.tiles(problem) * config.splits

        def run(operands: LinearOperands) -> None:
            launch(programs, *addresses(operands), problem.m, problem.n)

        return run


def _has_half_rate_fp8(hardware: Capabilities) -> bool:
    """There, only the instruction that takes block scales multiplies FP8 at the full rate."""
    return hardware.arch == "sm_120"  # for sm_121, Triton 3.7 would turn that one into bf16
