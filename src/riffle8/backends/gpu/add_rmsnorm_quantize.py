"""Residual addition, RMS normalization and quantizing, with one program for each row."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.norm_rows import (
    NormConfig,
    NormKernel,
    Row,
    add_residual,
    load_floats,
    quantize_row,
    row_mean,
    store_row,
)
from riffle8.backends.gpu.program import FLOAT32, INT32, Program, addresses, pointer
from riffle8.backends.gpu.quantize import result_arguments
from riffle8.backends.gpu.tiles import await_inputs
from riffle8.backends.kernel import NormQuantizeLaunch
from riffle8.problem import NormQuantizeProblem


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
    start = row.to(tl.int64) * C.columns
    h, gain = load_floats(x_ptr + start, C), load_floats(weight_ptr, C) + weight_offset
    if smooth_ptr is not None:
        gain *= load_floats(smooth_ptr, C)
    if residual_ptr is not None:
        h = add_residual(h, residual_ptr + start, C)
        store_row(total_ptr + start, h, C)
    factor = tl.rsqrt(row_mean(h * h, C) + eps)
    codes = quantize_row(h * gain, factor, scale_ptr, row // rows_per_scale, amax_limit, C)
    store_row(codes_ptr + start, codes, C)


class TritonNormQuantize(NormKernel[NormQuantizeProblem, NormQuantizeLaunch]):
    name = "gpu.add_rmsnorm_quantize"
    solves = NormQuantizeProblem

    def program(self, problem: NormQuantizeProblem, config: NormConfig) -> Program:
        inputs = problem.quantize
        constants = Row.of(inputs, config)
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
            tensors = addresses((x, residual, weight, smooth, total, codes, scale))
            launch(rows, *tensors, eps, weight_offset, amax_limit, rows_per_scale)

        return run
