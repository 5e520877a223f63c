"""The second launch of a product whose K is split among programs.

Each split writes bare sums to a workspace of the call's own. Here they are added in a fixed order,
and integers exactly, so the result has the same bits every time.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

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
    TritonKernel,
    addresses,
    launcher,
    pointer,
    size_like,
)
from riffle8.backends.gpu.tiles import await_inputs
from riffle8.backends.kernel import ConfigT, LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.problem import LinearProblem

_TILE_M, _TILE_N = 4, 256


@dataclass(frozen=True)
class _Constants:
    splits: int
    epilogue: Epilogue
    dependent_launch: bool
    tile_m: int = _TILE_M
    tile_n: int = _TILE_N


@triton.jit
def _add_splits_kernel(
    sums_ptr: tl.tensor,  # [splits, m, n], in the place of x
    x_scale_ptr: tl.tensor,
    x_zero_point_ptr: tl.tensor,
    w_ptr: tl.tensor,  # None
    w_scale_ptr: tl.tensor,
    w_sums_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scale_ptr: tl.tensor,
    amax_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    C: tl.constexpr,
) -> None:
    await_inputs(C.dependent_launch)
    column_tiles = tl.cdiv(n, C.tile_n)
    row = tl.program_id(0) // column_tiles * C.tile_m + tl.arange(0, C.tile_m)
    column = tl.program_id(0) % column_tiles * C.tile_n + tl.arange(0, C.tile_n)
    inside = (row < m)[:, None] & (column < n)[None, :]
    rows = row_terms(x_scale_ptr, x_zero_point_ptr, tl.minimum(row, m - 1), C.epilogue)
    columns = column_terms(w_scale_ptr, w_sums_ptr, bias_ptr, tl.minimum(column, n - 1), C.epilogue)

    offset = row.to(tl.int64)[:, None] * n + column[None, :]
    TOTAL: tl.constexpr = tl.int64 if sums_ptr.dtype.element_ty == tl.int32 else tl.float32
    total = tl.zeros([C.tile_m, C.tile_n], TOTAL)
    for split in tl.static_range(C.splits):
        total += tl.load(sums_ptr + m.to(tl.int64) * n * split + offset, inside, 0)
    y = apply_terms(total, rows, columns, 0, C.epilogue)
    y = finish(y, inside, out_scale_ptr, amax_ptr, C.epilogue.output)
    tl.store(out_ptr + offset, y, inside)


def sums_dtype(problem: LinearProblem) -> torch.dtype:
    is_exact = problem.is_integer and not problem.scales_vary_along_k
    return torch.int32 if is_exact else torch.float32


def adding_program(problem: LinearProblem, splits: int) -> Program:
    sums, out = (pointer(each(problem), aligned=True) for each in (sums_dtype, stored_dtype))
    arguments = (*operand_arguments(problem, sums, None, out), INT32, size_like(problem.n))
    overlaps = problem.hardware.dependent_launch
    constants = _Constants(splits, Epilogue.of(problem), overlaps)
    return Program(_add_splits_kernel, arguments, constants, warps=4, dependent_launch=overlaps)


class SplitsK(TritonKernel[LinearProblem, ConfigT, LinearLaunch]):
    """A product whose configuration has `splits`. With more than one, its program writes sums."""

    def prepare(self, problem: LinearProblem, config: Any, device: torch.device) -> LinearLaunch:
        run = super().prepare(problem, config, device)
        return run if config.splits == 1 else _then_add_splits(run, problem, config.splits, device)


def _then_add_splits(
    write_sums: LinearLaunch, problem: LinearProblem, splits: int, device: torch.device
) -> LinearLaunch:
    """The whole product, from a launch that takes `[splits, m, n]` sums for its output."""
    add = launcher(adding_program(problem, splits), problem.hardware, device)
    m, n, dtype = problem.m, problem.n, sums_dtype(problem)
    programs = ceil_div(m, _TILE_M) * ceil_div(n, _TILE_N)

    def run(operands: LinearOperands) -> None:
        sums = operands.out.new_empty((splits, m, n), dtype=dtype)
        write_sums(operands._replace(out=sums))
        add(programs, sums.data_ptr(), *addresses(operands[1:]), m, n)

    return run
