"""Residual addition, layer normalization and quantizing, with one program for each row."""

from collections.abc import Callable
from dataclasses import dataclass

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
    row_columns,
    row_mean,
    store_row,
)
from riffle8.backends.gpu.program import FLOAT32, INT32, Program, addresses, pointer
from riffle8.backends.gpu.quantize import result_arguments
from riffle8.backends.gpu.tiles import await_inputs, program_from_end
from riffle8.backends.kernel import LayerNormOperands, LayerNormQuantizeLaunch
from riffle8.problem import LayerNormQuantizeProblem


@dataclass(frozen=True)
class _Constants:
    row: Row
    carries_normalized: bool


@triton.jit
def _add_layernorm_quantize_kernel(
    x_ptr: tl.tensor,  # [rows, columns]; the operands are those of LayerNormOperands
    x_gain_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    stretch_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    carried_ptr: tl.tensor,
    codes_ptr: tl.tensor,  # [rows, columns] bytes, or floats if there is no scale
    scale_ptr: tl.tensor,  # [rows / rows_per_scale, groups_per_row] float32
    eps: tl.tensor,
    amax_limit: tl.tensor,  # or None
    rows_per_scale: tl.tensor,
    modulated_rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    R: tl.constexpr = C.row
    await_inputs(R.dependent_launch)
    row = program_from_end()
    start = row.to(tl.int64) * R.columns
    # Rows that have been read should leave L2 before those that are yet to be.
    h = load_floats(x_ptr + start, R, "evict_first")
    if x_gain_ptr is not None:
        h *= load_floats(x_gain_ptr, R)
    if residual_ptr is not None:
        h = add_residual(h, residual_ptr + start, R, "evict_first")
        if not C.carries_normalized:
            store_row(carried_ptr + start, h, R)

    y = tl.where(row_columns(R)[1], h - row_mean(h, R), 0.0)
    y *= tl.rsqrt(row_mean(y * y, R) + eps)
    if weight_ptr is not None:
        y *= load_floats(weight_ptr, R)
    if bias_ptr is not None:
        y += load_floats(bias_ptr, R)
    if stretch_ptr is not None:
        own = (row // modulated_rows).to(tl.int64) * R.columns
        y = y * (load_floats(stretch_ptr + own, R) + 1.0) + load_floats(shift_ptr + own, R)
    if C.carries_normalized:
        store_row(carried_ptr + start, y, R)
    codes = quantize_row(y, 1.0, scale_ptr, row // rows_per_scale, amax_limit, R)
    store_row(codes_ptr + start, codes, R)


class TritonLayerNormQuantize(NormKernel[LayerNormQuantizeProblem, LayerNormQuantizeLaunch]):
    name = "gpu.add_layernorm_quantize"
    solves = LayerNormQuantizeProblem

    def program(self, problem: LayerNormQuantizeProblem, config: NormConfig) -> Program:
        inputs = problem.quantize
        arguments = (
            *(pointer(each, aligned=True) for each in problem.dtypes),
            *result_arguments(inputs),
            FLOAT32,
            FLOAT32 if inputs.amax_limit else None,
            INT32,
            INT32,
        )
        return Program(
            _add_layernorm_quantize_kernel,
            arguments,
            _Constants(Row.of(inputs, config), problem.carries_normalized),
            config.warps,
            dependent_launch=inputs.hardware.dependent_launch,
        )

    def bind(
        self, problem: LayerNormQuantizeProblem, config: NormConfig, launch: Callable[..., None]
    ) -> LayerNormQuantizeLaunch:
        rows, sizes = problem.quantize.rows, (problem.quantize.block_rows, problem.modulated_rows)

        def run(
            operands: LayerNormOperands,
            codes: Tensor,
            scale: Tensor | None,
            eps: float,
            amax_limit: float | None,
        ) -> None:
            launch(rows, *addresses((*operands, codes, scale)), eps, amax_limit, *sizes)

        return run
