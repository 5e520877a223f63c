"""The grouped product for any GPU: the dense kernel's tiles, laid over each expert's rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.expert_tiles import expert_runs, find_row_tile, most_row_tiles
from riffle8.backends.gpu.linear import LinearConfig, TritonLinear, tile_product
from riffle8.backends.gpu.program import INT32, Program, TritonKernel, addresses, pointer
from riffle8.backends.gpu.tiles import await_inputs, tile_position
from riffle8.backends.kernel import GroupedLinearLaunch, LinearOperands
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import GroupedLinearProblem

_DENSE = TritonLinear()
_MOST_EXPERTS = 4095  # each program holds all the offsets in registers


@dataclass(frozen=True)
class _Constants:
    product: object  # the dense kernel's
    experts: int
    groups: int  # the experts and the rows that none takes, rounded up to a power of two
    dependent_launch: bool


@triton.jit
def _grouped_linear_kernel(
    x_ptr: tl.tensor,  # [m, K]
    x_scale_ptr: tl.tensor,  # as in the dense kernel, or None
    x_zero_point_ptr: tl.tensor,
    w_ptr: tl.tensor,  # [E, padded_n, K] in its layout
    w_scale_ptr: tl.tensor,  # [E, scales_per_expert] float32
    w_sums_ptr: tl.tensor,  # [E, n] int32, or None
    out_ptr: tl.tensor,  # [m, n]
    offsets_ptr: tl.tensor,  # [E] int32
    m: tl.tensor,
    n: tl.tensor,
    padded_n: tl.tensor,
    scales_per_expert: tl.tensor,
    C: tl.constexpr,
) -> None:
    TILE_M: tl.constexpr = C.product.config.tile_m
    TILE_N: tl.constexpr = C.product.config.tile_n
    await_inputs(C.dependent_launch)

    group = tl.arange(0, C.groups)
    starts, ends, tiles = expert_runs(offsets_ptr, group, m, C.experts, TILE_M)
    row_tiles, column_tiles = tl.sum(tiles), tl.cdiv(n, TILE_N)
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    tile_row, tile_column = tile_position(tl.program_id(0), row_tiles, column_tiles)
    expert, first_row, end = find_row_tile(tile_row, group, starts, ends, tiles, TILE_M)
    expert, out_row = expert.to(tl.int64), first_row + tl.arange(0, TILE_M)
    out_column = tile_column * TILE_N + tl.arange(0, TILE_N)

    y = tl.zeros([TILE_M, TILE_N], tl.float32)
    if expert < C.experts:
        y = tile_product(
            x_ptr,
            x_scale_ptr,
            x_zero_point_ptr,
            w_ptr + expert * padded_n * C.product.padded_k,
            w_scale_ptr + expert * scales_per_expert,
            None if w_sums_ptr is None else w_sums_ptr + expert * n,
            None,
            out_row,
            out_column,
            end,
            n,
            C.product,
        )
    inside = (out_row < end)[:, None] & (out_column < n)[None, :]
    tl.store(out_ptr + out_row.to(tl.int64)[:, None] * n + out_column[None, :], y, inside)


class TritonGroupedLinear(TritonKernel[GroupedLinearProblem, LinearConfig, GroupedLinearLaunch]):
    name = "gpu.grouped_linear"
    solves = GroupedLinearProblem

    def declines(self, problem: GroupedLinearProblem) -> str | None:
        if problem.experts > _MOST_EXPERTS:
            return f"takes up to {_MOST_EXPERTS} experts"
        return _DENSE.declines(problem.linear)

    def default_config(self, problem: GroupedLinearProblem) -> LinearConfig:
        m, n = problem.linear.m, problem.linear.n
        rows = m / problem.experts  # on average; a tile is sized for a somewhat fuller group
        if rows <= 12:
            is_few = min(m, problem.experts) * n < 128 * problem.hardware.processors
            tile = (16, 32 if is_few else 64)
        else:
            tile = (64, 128) if rows <= 96 else (128, 128)
        return min(
            self.configs(problem),
            key=lambda each: (abs(each.tile_m - tile[0]), abs(each.tile_n - tile[1])),
        )

    def configs(self, problem: GroupedLinearProblem) -> Sequence[LinearConfig]:
        return _DENSE.configs(problem.linear)

    def program(self, problem: GroupedLinearProblem, config: LinearConfig) -> Program:
        hardware, dense = problem.hardware, _DENSE.program(problem.linear, config)
        *operands, m, n = dense.arguments
        out = operands[LinearOperands._fields.index("out")]
        arguments = (*operands[:6], out, pointer(torch.int32), m, n, INT32, INT32)
        groups = next_power_of_two(problem.experts + 1)
        return replace(
            dense,
            function=_grouped_linear_kernel,
            arguments=arguments,
            constants=_Constants(
                dense.constants, problem.experts, groups, hardware.dependent_launch
            ),
            dependent_launch=hardware.dependent_launch,
        )

    def bind(
        self, problem: GroupedLinearProblem, config: LinearConfig, launch: Callable[..., None]
    ) -> GroupedLinearLaunch:
        product = problem.linear
        assert product.w_block is not None
        m, n = product.m, product.n
        programs = most_row_tiles(problem, config.tile_m) * ceil_div(n, config.tile_n)
        padded_n = product.layout.padded_shape((n, product.k))[0]
        sizes = (m, n, padded_n, ceil_div(n, product.w_block[0]) * product.w_k_blocks)

        def run(operands: LinearOperands, offsets: Tensor) -> None:
            tensors = (*operands[:6], operands.out, offsets)
            launch(programs, *addresses(tensors), *sizes)

        return run
