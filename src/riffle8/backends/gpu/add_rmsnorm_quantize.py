"""Residual addition, RMS normalization and quantizing, with one program for each row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.codes import Encoding, encode, larger, scale_for
from riffle8.backends.gpu.program import FLOAT32, INT32, Program, TritonKernel, address, pointer
from riffle8.backends.gpu.quantize import declines_row_groups, result_arguments, warp_counts
from riffle8.backends.gpu.rotation import rotate_runs
from riffle8.backends.gpu.tiles import await_inputs
from riffle8.backends.kernel import NormQuantizeLaunch
from riffle8.blocks import next_power_of_two
from riffle8.problem import NormQuantizeProblem

_LONGEST_ROW = 65536  # what the registers of an SM hold; from half of that on, some spill


@dataclass(frozen=True)
class NormConfig:
    groups: int  # a row is held as [groups, width], both rounded up to powers of two
    width: int
    warps: int


@dataclass(frozen=True)
class _Constants:
    config: NormConfig
    encoding: Encoding
    columns: int
    group_size: int
    groups_per_row: int
    rotated_columns: int
    computes_scale: bool
    dependent_launch: bool


@triton.jit
def _add_rmsnorm_quantize_kernel(
    x_ptr: tl.tensor,  # [rows, columns]
    residual_ptr: tl.tensor,  # like x, or None
    weight_ptr: tl.tensor,  # [columns]
    smooth_ptr: tl.tensor,  # [columns], or None
    total_ptr: tl.tensor,  # like x, or None
    codes_ptr: tl.tensor,  # [rows, columns] bytes, or floats if there is no scale
    scale_ptr: tl.tensor,  # [rows / rows_per_scale, groups_per_row] float32
    eps: tl.tensor,
    weight_offset: tl.tensor,
    amax_limit: tl.tensor,  # or None
    rows_per_scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    await_inputs(C.dependent_launch)
    row = tl.program_id(0)
    group, lane = tl.arange(0, C.config.groups)[:, None], tl.arange(0, C.config.width)[None, :]
    column = group * C.group_size + lane
    inside = (lane < C.group_size) & (column < C.columns)
    start = row.to(tl.int64) * C.columns

    h = tl.load(x_ptr + start + column, inside, 0.0)
    gain = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32) + weight_offset
    if smooth_ptr is not None:
        gain *= tl.load(smooth_ptr + column, inside, 0.0).to(tl.float32)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + start + column, inside, 0.0)
        h = (h.to(tl.float32) + residual.to(tl.float32)).to(h.dtype)
        tl.store(total_ptr + start + column, h, inside)
    wide = h.to(tl.float32)
    y = rotate_runs(wide * gain, column, C.rotated_columns, C.columns)
    factor = tl.rsqrt(tl.sum(tl.sum(wide * wide, 1), 0) / C.columns + eps)

    if scale_ptr is None:
        result = y * factor
    else:
        scales = scale_ptr + (row // rows_per_scale).to(tl.int64) * C.groups_per_row + group
        if C.computes_scale:
            # The factor is positive, so the maximum need not wait for it.
            amax = tl.reduce(tl.abs(y), 1, larger, keep_dims=True) * factor
            scale = scale_for(amax, amax_limit, C.encoding.format.qmax)
            tl.store(scales, scale, group < C.groups_per_row)
        else:
            scale = tl.load(scales, group < C.groups_per_row, 1.0)
        result = encode(y * factor, scale, C.encoding)
    tl.store(codes_ptr + start + column, result, inside)


class TritonNormQuantize(TritonKernel[NormQuantizeProblem, NormConfig, NormQuantizeLaunch]):
    name = "gpu.add_rmsnorm_quantize"
    solves = NormQuantizeProblem

    def declines(self, problem: NormQuantizeProblem) -> str | None:
        config = self.default_config(problem)
        if config.groups * config.width > _LONGEST_ROW:
            return f"holds rows of at most {_LONGEST_ROW} elements"
        return declines_row_groups(problem.quantize)

    def default_config(self, problem: NormQuantizeProblem) -> NormConfig:
        return self.configs(problem)[0]

    def configs(self, problem: NormQuantizeProblem) -> Sequence[NormConfig]:
        inputs = problem.quantize
        groups = next_power_of_two(inputs.groups_per_row)
        width = next_power_of_two(inputs.block_columns)
        return [NormConfig(groups, width, each) for each in warp_counts(groups * width, inputs)]

    def program(self, problem: NormQuantizeProblem, config: NormConfig) -> Program:
        inputs = problem.quantize
        constants = _Constants(
            config,
            Encoding.of(inputs, exact=False),
            inputs.columns,
            inputs.block_columns,
            inputs.groups_per_row,
            inputs.rotated_columns,
            computes_scale=inputs.scaling == "computed",
            dependent_launch=inputs.hardware.dependent_launch,
        )
        with_residual = pointer(inputs.dtype if problem.has_residual else None, aligned=True)
        arguments = (
            pointer(inputs.dtype, aligned=True),
            with_residual,
            pointer(problem.weight_dtype, aligned=True),
            pointer(problem.smooth_dtype, aligned=True),
            with_residual,
            *result_arguments(inputs),
            FLOAT32,
            FLOAT32,
            FLOAT32 if inputs.amax_limit else None,
            INT32,
        )
        return Program(
            _add_rmsnorm_quantize_kernel,
            arguments,
            constants,
            config.warps,
            dependent_launch=constants.dependent_launch,
        )

    def bind(
        self, problem: NormQuantizeProblem, config: NormConfig, launch: Callable[..., None]
    ) -> NormQuantizeLaunch:
        rows, rows_per_scale = problem.quantize.rows, problem.quantize.block_rows

        def run(
            x: Tensor,
            residual: Tensor | None,
            weight: Tensor,
            smooth: Tensor | None,
            total: Tensor | None,
            codes: Tensor,
            scale: Tensor | None,
            eps: float,
            weight_offset: float,
            amax_limit: float | None,
        ) -> None:
            tensors = map(address, (x, residual, weight, smooth, total, codes, scale))
            launch(rows, *tensors, eps, weight_offset, amax_limit, rows_per_scale)

        return run
