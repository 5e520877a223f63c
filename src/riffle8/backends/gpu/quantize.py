"""Quantizing rows, or equal groups within rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from riffle8.backends.gpu.codes import Encoding, encode, larger, scale_for, smaller
from riffle8.backends.gpu.program import (
    FLOAT32,
    INT32,
    Program,
    TritonKernel,
    address,
    pointer,
)
from riffle8.backends.kernel import QuantizeLaunch
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import QuantizeProblem

_WIDEST_PIECE = 16384  # a longer group would not fit in registers, and is read twice
_SMALLEST_TILE = 2048


@dataclass(frozen=True)
class QuantizeConfig:
    groups: int  # for each program
    width: int  # elements of a group held at once
    warps: int


@dataclass(frozen=True)
class _Constants:
    config: QuantizeConfig
    encoding: Encoding
    columns: int
    group_size: int
    groups_per_row: int
    computes_scale: bool
    clamps: bool
    dependent_launch: bool


@triton.jit
def _quantize_kernel(
    x_ptr: tl.tensor,  # [rows, columns]
    codes_ptr: tl.tensor,  # [rows, columns] bytes
    scale_ptr: tl.tensor,  # [rows / rows_per_scale, groups_per_row] float32
    valid_rows_ptr: tl.tensor,  # one int64, or None
    amax_limit: tl.tensor,  # or None
    rows: tl.tensor,
    rows_per_scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = C.config.groups
    WIDTH: tl.constexpr = C.config.width
    if C.dependent_launch:
        gdc_launch_dependents()  # first, so that the product after this one can fetch its weights
        gdc_wait()

    # Widen before multiplying: row * columns wraps once a tensor passes 2**31 elements.
    index = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group = index // C.groups_per_row, index % C.groups_per_row
    start = row * C.columns + group * C.group_size
    exists = row < rows
    length = tl.where(exists, tl.minimum(C.columns - group * C.group_size, C.group_size), 0)
    length = length.to(tl.int32)
    valid_length = length
    if valid_rows_ptr is not None:
        valid_length = tl.where(row < tl.load(valid_rows_ptr), length, 0)
    lane = tl.arange(0, WIDTH)[None, :]

    x = tl.load(x_ptr + start + lane, lane < valid_length, 0.0).to(tl.float32)
    if C.computes_scale:
        magnitude = tl.abs(x)
        for first in range(WIDTH, C.group_size, WIDTH):
            piece = tl.load(x_ptr + start + first + lane, first + lane < valid_length, 0.0)
            magnitude = larger(magnitude, tl.abs(piece.to(tl.float32)))
        amax = tl.reduce(magnitude, 1, larger, keep_dims=True)
        if amax_limit is not None:
            amax = smaller(amax, amax_limit)
        scale = scale_for(amax, C.encoding.format.qmax)
        tl.store(scale_ptr + index, scale, exists)
    else:
        scale = tl.load(scale_ptr + row // rows_per_scale * C.groups_per_row + group, exists, 1.0)

    tl.store(codes_ptr + start + lane, encode(x, scale, C.encoding, C.clamps), lane < length)
    for first in range(WIDTH, C.group_size, WIDTH):
        piece = tl.load(x_ptr + start + first + lane, first + lane < valid_length, 0.0)
        codes = encode(piece.to(tl.float32), scale, C.encoding, C.clamps)
        tl.store(codes_ptr + start + first + lane, codes, first + lane < length)


class TritonQuantize(TritonKernel[QuantizeProblem, QuantizeConfig, QuantizeLaunch]):
    name = "gpu.quantize"
    solves = QuantizeProblem

    def declines(self, problem: QuantizeProblem) -> str | None:
        if problem.block_rows is None:
            return "the blocks are not runs of rows"
        if problem.scaling == "computed" and problem.block_rows > 1:
            return "computes no scale that spans several rows"
        if problem.zero_point:
            return "takes no zero point"
        if problem.stochastic:
            return "rounds to nearest only"
        if problem.rows >= 2**31:
            return "counts rows in 32 bits"
        return None

    def default_config(self, problem: QuantizeProblem) -> QuantizeConfig:
        width = next_power_of_two(problem.block_columns)
        if width > _WIDEST_PIECE:
            width = _WIDEST_PIECE // 2
        groups = max(_SMALLEST_TILE // width, 1)
        threads = min(groups * width // 16, 512)
        return QuantizeConfig(groups, width, threads // problem.hardware.lanes)

    def configs(self, problem: QuantizeProblem) -> Sequence[QuantizeConfig]:
        default = self.default_config(problem)
        warps = (default.warps, default.warps // 2, default.warps * 2)
        return [QuantizeConfig(default.groups, default.width, each) for each in warps]

    def program(self, problem: QuantizeProblem, config: QuantizeConfig) -> Program:
        computes_scale = problem.scaling == "computed"
        constants = _Constants(
            config,
            Encoding.of(problem),
            problem.columns,
            problem.block_columns,
            ceil_div(problem.columns, problem.block_columns),
            computes_scale,
            clamps=problem.amax_limit or not computes_scale,
            dependent_launch=problem.hardware.dependent_launch,
        )
        arguments = (
            pointer(problem.dtype, aligned=True),
            pointer(torch.uint8, aligned=True),
            pointer(torch.float32),
            pointer(torch.int64 if problem.masks_rows else None),
            FLOAT32 if problem.amax_limit else None,
            INT32,
            INT32,
        )
        return Program(
            _quantize_kernel,
            arguments,
            constants,
            config.warps,
            dependent_launch=constants.dependent_launch,
        )

    def bind(
        self, problem: QuantizeProblem, config: QuantizeConfig, launch: Callable[..., None]
    ) -> QuantizeLaunch:
        rows, rows_per_scale = problem.rows, problem.block_rows
        programs = ceil_div(rows * ceil_div(problem.columns, problem.block_columns), config.groups)

        def run(
            x: Tensor,
            codes: Tensor,
            scale: Tensor,
            zero_point: Tensor | None,
            amax_limit: float | None,
            valid_rows: Tensor | None,
            noise: Tensor | None,
        ) -> None:
            tensors = x.data_ptr(), codes.data_ptr(), scale.data_ptr(), address(valid_rows)
            launch(programs, *tensors, amax_limit, rows, rows_per_scale)

        return run
