"""Quantizing with scales that span several rows: for a tensor, for columns or for 2-D blocks.

A block that fits in one program's registers is read once. Larger ones take two launches: the
first gathers each block's maximum, and the second encodes. Maxima are gathered atomically as
integers, which order as magnitudes do, with NaN above all. Their order cannot change the result.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.codes import Encoding, encode, encode_stochastically, scale_for
from riffle8.backends.gpu.program import FLOAT32, INT32, Program, TritonKernel, address, pointer
from riffle8.backends.gpu.tiles import program_from_end
from riffle8.backends.kernel import QuantizeLaunch
from riffle8.blocks import block_grid, ceil_div, next_power_of_two
from riffle8.problem import QuantizeProblem

_LARGEST_WHOLE_BLOCK = 16384
_TILE = 8192


@dataclass(frozen=True)
class BlockConfig:
    tile_rows: int
    tile_columns: int  # within one block, or that many blocks of one column each
    warps: int
    whole: bool  # a tile holds whole blocks


@dataclass(frozen=True)
class _Constants:
    config: BlockConfig
    encoding: Encoding
    columns: int
    block_columns: int
    scale_columns: int
    tiles_across_block: int
    tiles_across: int


@triton.jit
def _quantize_blocks_kernel(
    x_ptr: tl.tensor,  # [rows, columns]
    codes_ptr: tl.tensor,  # [rows, columns] bytes, or None for the scales alone
    scale_ptr: tl.tensor,  # [rows / block_rows, scale_columns] float32
    amax_ptr: tl.tensor,  # like the scales but int32, at first zero; None for whole blocks
    valid_rows_ptr: tl.tensor,  # one int64, or None
    noise_ptr: tl.tensor,  # [rows, columns] float32, or None
    amax_limit: tl.tensor,  # or None
    rows: tl.tensor,
    block_rows: tl.tensor,
    gathering: tl.tensor,  # 1 in the first of two launches
    C: tl.constexpr,
) -> None:
    TILE_ROWS: tl.constexpr = C.config.tile_rows
    TILE_COLUMNS: tl.constexpr = C.config.tile_columns
    # The second launch goes backwards, and so starts with what the first one left in L2.
    tile = tl.where(gathering != 0, tl.program_id(0), program_from_end())
    down, across = tile // C.tiles_across, tile % C.tiles_across
    tiles_down_block = tl.cdiv(block_rows, TILE_ROWS)
    scale_row, first_row = down // tiles_down_block, down % tiles_down_block * TILE_ROWS
    row_within = first_row + tl.arange(0, TILE_ROWS)[:, None]
    row = scale_row.to(tl.int64) * block_rows + row_within
    lane = tl.arange(0, TILE_COLUMNS)[None, :]
    if C.block_columns == 1:
        column = across * TILE_COLUMNS + lane
        scale_column, is_first, in_block = column, first_row == 0, column < C.columns
    else:
        block, first_column = across // C.tiles_across_block, across % C.tiles_across_block
        column_within = first_column * TILE_COLUMNS + lane
        column = block * C.block_columns + column_within
        scale_column = block + tl.zeros([1, 1], tl.int32)
        is_first = (first_row == 0) & (first_column == 0)
        in_block = (column_within < C.block_columns) & (column < C.columns)
    inside = (row_within < block_rows) & (row < rows) & in_block
    owner = scale_row.to(tl.int64) * C.scale_columns + scale_column
    has_owner = scale_column < C.scale_columns

    valid = inside
    if valid_rows_ptr is not None:
        valid &= row < tl.load(valid_rows_ptr)
    if codes_ptr is None and amax_ptr is not None:
        valid &= gathering != 0
    offset = row * C.columns + column
    x = tl.load(x_ptr + offset, valid, 0.0).to(tl.float32)
    if amax_ptr is None:
        amax = _block_amax(x, C)
    else:
        if gathering != 0:
            tl.atomic_max(amax_ptr + owner, _block_amax(x, C), has_owner, sem="relaxed")
            return
        amax = tl.load(amax_ptr + owner, has_owner, 0)

    scale = scale_for(amax.to(tl.float32, bitcast=True), amax_limit, C.encoding.format.qmax)
    tl.store(scale_ptr + owner, scale, has_owner & is_first)
    if noise_ptr is not None:
        noise = tl.load(noise_ptr + offset, inside)
        tl.store(codes_ptr + offset, encode_stochastically(x, scale, noise, C.encoding), inside)
    elif codes_ptr is not None:
        tl.store(codes_ptr + offset, encode(x, scale, C.encoding), inside)


@triton.jit
def _block_amax(x: tl.tensor, C: tl.constexpr) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    if C.block_columns > 1:
        bits = tl.max(bits, 1, keep_dims=True)
    return tl.max(bits, 0, keep_dims=True)


class TritonBlockQuantize(TritonKernel[QuantizeProblem, BlockConfig, QuantizeLaunch]):
    name = "gpu.quantize_blocks"
    solves = QuantizeProblem

    def declines(self, problem: QuantizeProblem) -> str | None:
        if problem.block_rows is None:
            return "the blocks are not runs of rows"
        if problem.scaling != "computed" or problem.zero_point:
            return "computes symmetric scales only"
        if problem.rotated_columns:
            return "does not rotate"
        if problem.rows >= 2**31:
            return "counts rows in 32 bits"
        return None

    def default_config(self, problem: QuantizeProblem) -> BlockConfig:
        block_rows, block_columns = problem.block_rows or 1, problem.block_columns
        by_column, lanes = block_columns == 1, problem.hardware.lanes
        width = (
            min(next_power_of_two(problem.columns), 128)
            if by_column
            else next_power_of_two(block_columns)
        )
        height = next_power_of_two(block_rows)
        # A block as high as the tensor would give each M a tile, and so a binary, of its own.
        if block_rows < problem.rows and height * width <= _LARGEST_WHOLE_BLOCK:
            return BlockConfig(height, width, max(height * width // 32, 128) // lanes, whole=True)
        width = min(width, 1024)
        return BlockConfig(_TILE // width, width, 256 // lanes, whole=False)

    def program(
        self, problem: QuantizeProblem, config: BlockConfig, *, codes: bool = True
    ) -> Program:
        arguments = (
            pointer(problem.dtype, aligned=True),
            pointer(torch.uint8 if codes else None, aligned=True),
            pointer(torch.float32),
            pointer(None if config.whole else torch.int32),
            pointer(torch.int64 if problem.masks_rows else None),
            pointer(torch.float32 if problem.stochastic else None, aligned=True),
            FLOAT32 if problem.amax_limit else None,
            INT32,
            INT32,
            INT32,
        )
        constants = _constants(problem, config)
        return Program(_quantize_blocks_kernel, arguments, constants, config.warps)

    def bind(
        self, problem: QuantizeProblem, config: BlockConfig, launch: Callable[..., None]
    ) -> QuantizeLaunch:
        rows, block_rows = problem.rows, problem.block_rows or 1
        tiles_down = ceil_div(rows, block_rows) * ceil_div(block_rows, config.tile_rows)
        programs = tiles_down * _constants(problem, config).tiles_across
        grid = block_grid(problem.shape, problem.block)

        def run(
            x: Tensor,
            codes: Tensor | None,
            scale: Tensor,
            zero_point: Tensor | None,
            amax_limit: float | None,
            valid_rows: Tensor | None,
            noise: Tensor | None,
        ) -> None:
            amax = None if config.whole else x.new_zeros(grid, dtype=torch.int32)
            tensors = [address(each) for each in (x, codes, scale, amax, valid_rows, noise)]
            for gathering in (0,) if config.whole else (1, 0):
                launch(programs, *tensors, amax_limit, rows, block_rows, gathering)

        return run


def _constants(problem: QuantizeProblem, config: BlockConfig) -> _Constants:
    columns, block_columns = problem.columns, problem.block_columns
    scale_columns = ceil_div(columns, block_columns)
    tiles_across_block = ceil_div(block_columns, config.tile_columns)
    tiles_across = scale_columns * tiles_across_block
    if block_columns == 1:
        tiles_across = ceil_div(columns, config.tile_columns)
    return _Constants(
        config,
        Encoding.of(problem),
        columns,
        block_columns,
        scale_columns,
        tiles_across_block,
        tiles_across,
    )
