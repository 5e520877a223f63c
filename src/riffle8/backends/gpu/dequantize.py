"""Codes and scales back to floats."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.codes import element_type, widen
from riffle8.backends.gpu.program import INT32, Program, TritonKernel, pointer
from riffle8.backends.gpu.rotation import rotate_runs
from riffle8.backends.kernel import DequantizeLaunch
from riffle8.blocks import ceil_div, next_power_of_two, rows_per_scale
from riffle8.formats import Format
from riffle8.problem import DequantizeProblem
from riffle8.rotation import rotated_columns


@dataclass(frozen=True)
class DequantizeConfig:
    tile_rows: int
    tile_columns: int


@dataclass(frozen=True)
class _Constants:
    config: DequantizeConfig
    format: Format
    columns: int
    block_columns: int
    scale_columns: int
    tiles_across: int
    rotated_columns: int


@triton.jit
def _dequantize_kernel(
    codes_ptr: tl.tensor,  # [rows, columns]
    scale_ptr: tl.tensor,  # [rows / block_rows, scale_columns] float32
    out_ptr: tl.tensor,  # [rows, columns]
    rows: tl.tensor,
    block_rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    down, across = tl.program_id(0) // C.tiles_across, tl.program_id(0) % C.tiles_across
    row = down * C.config.tile_rows + tl.arange(0, C.config.tile_rows)[:, None]
    column = across * C.config.tile_columns + tl.arange(0, C.config.tile_columns)[None, :]
    inside, offset = (row < rows) & (column < C.columns), row.to(tl.int64) * C.columns + column
    scales = scale_ptr + (row // block_rows).to(tl.int64) * C.scale_columns
    if C.scale_columns == 1:
        scale = tl.load(scales, row < rows)
    else:
        scale = tl.load(scales + column // C.block_columns, inside)
    values = widen(tl.load(codes_ptr + offset, inside), C.format, tl.float32) * scale
    column = tl.broadcast_to(column, values.shape)
    tl.store(out_ptr + offset, rotate_runs(values, column, C.rotated_columns, C.columns), inside)


class TritonDequantize(TritonKernel[DequantizeProblem, DequantizeConfig, DequantizeLaunch]):
    name = "gpu.dequantize"
    solves = DequantizeProblem

    def declines(self, problem: DequantizeProblem) -> str | None:
        if rows_per_scale(problem.shape, problem.block) is None:
            return "the blocks are not runs of rows"
        if problem.dtype == torch.float64:
            return "multiplies in float32"
        return "counts rows in 32 bits" if _rows(problem) >= 2**30 else None

    def default_config(self, problem: DequantizeProblem) -> DequantizeConfig:
        width = min(next_power_of_two(problem.shape[-1]), 1024)
        return DequantizeConfig(4096 // width, width)

    def program(self, problem: DequantizeProblem, config: DequantizeConfig) -> Program:
        columns = problem.shape[-1]
        constants = _Constants(
            config,
            problem.format,
            columns,
            problem.block[-1],
            ceil_div(columns, problem.block[-1]),
            ceil_div(columns, config.tile_columns),
            rotated_columns(columns, problem.rotation),
        )
        arguments = (
            pointer(element_type(problem.format.dtype, problem.hardware), aligned=True),
            pointer(torch.float32),
            pointer(problem.dtype, aligned=True),
            INT32,
            INT32,
        )
        return Program(_dequantize_kernel, arguments, constants, 256 // problem.hardware.lanes)

    def bind(
        self, problem: DequantizeProblem, config: DequantizeConfig, launch: Callable[..., None]
    ) -> DequantizeLaunch:
        rows, block_rows = _rows(problem), rows_per_scale(problem.shape, problem.block)
        programs = ceil_div(rows, config.tile_rows) * ceil_div(
            problem.shape[-1], config.tile_columns
        )

        def run(codes: Tensor, scale: Tensor, out: Tensor) -> None:
            launch(programs, codes.data_ptr(), scale.data_ptr(), out.data_ptr(), rows, block_rows)

        return run


def _rows(problem: DequantizeProblem) -> int:
    return torch.Size(problem.shape[:-1]).numel()
