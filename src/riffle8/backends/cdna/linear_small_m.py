"""The product for a few rows, which memory bounds.

Tiles are narrow and the waves of a program split K, so that nothing is fetched twice and the loop
needs neither LDS nor a barrier. Each wave keeps several steps in flight, in a ring of registers.

Where tiles are too few to occupy every compute unit, programs split K as well. They then leave
their sums in a workspace, and a second launch adds those up in a fixed order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna3 import buffer_load, buffer_store

from riffle8.backends.cdna.occupancy import MOST_SMALL_ROWS, SmallMConfig, small_m_configs
from riffle8.backends.cdna.product import (
    LANES,
    Instruction,
    Product,
    declines_product,
    operand_arguments,
    with_whole_packs,
)
from riffle8.backends.cdna.steps import (
    Span,
    accumulate,
    load_step_scales,
    load_w,
    load_x,
    pin_loads,
    span,
    store_tile,
    tile_indices,
)
from riffle8.backends.gpu.program import (
    INT32,
    Program,
    TritonKernel,
    address,
    pointer,
    size_like,
)
from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.blocks import ceil_div
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class _Constants:
    product: Product
    config: SmallMConfig
    lane_columns: int  # how many neighbouring results a lane stores


@gluon.jit
def _wave_indices(
    LAYOUT: gl.constexpr, WAVES: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr
) -> gl.tuple:
    wave = gl.arange(0, WAVES, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
    row = gl.arange(0, ROWS, gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT)))
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, LAYOUT)))
    return wave[:, None, None], row[None, :, None], column[None, None, :]


@gluon.jit
def _fetch(
    pointers: gl.tuple,
    rows: Span,
    columns: Span,
    first_k: gl.tensor,
    SUMS: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """For each wave, one step of x, of w and of their scales."""
    P: gl.constexpr = C.product
    WAVES: gl.constexpr = C.config.waves
    x_ptr, x_scale_ptr, w_ptr, w_scale_ptr = pointers
    wave, k, column = _wave_indices(gl.DotOperandLayout(1, SUMS, P.pack), WAVES, P.step, P.tile_n)
    # Each weight is read once, so it should not push x out of the caches.
    w = load_w(w_ptr, columns, column, wave * P.step + k, first_k, P, ".cg")
    wave, row, k = _wave_indices(gl.DotOperandLayout(0, SUMS, P.pack), WAVES, P.tile_m, P.step)
    x = load_x(x_ptr, rows, row, wave * P.step + k, first_k, P)
    wave, row, column = _wave_indices(SUMS, WAVES, P.tile_m, P.tile_n)
    k = first_k + wave * P.step
    scales = load_step_scales(x_scale_ptr, w_scale_ptr, rows, columns, row, column, k, P)
    pin_loads()
    return x, w, scales


@gluon.jit
def _sum_split(
    pointers: gl.tuple,
    rows: Span,
    columns: Span,
    split: gl.tensor,
    laps: gl.tensor,
    C: gl.constexpr,
) -> gl.tensor:
    """`[waves, tile_m, tile_n]`: each wave's sums over its steps of this split of K."""
    P: gl.constexpr = C.product
    WAVES: gl.constexpr = C.config.waves
    RING: gl.constexpr = C.config.steps_ahead
    SIZE: gl.constexpr = P.instruction.size
    SUMS: gl.constexpr = gl.amd.AMDMFMALayout(
        P.instruction.version, [SIZE, SIZE, P.instruction.depth], True, [WAVES, 1, 1]
    )
    # Splits take turns along K, so whatever any of them fetches after its last step lies past K.
    STRIDE: gl.constexpr = C.config.splits * WAVES * P.step
    first_k = split * (WAVES * P.step)

    gl.assume(laps > 0)  # or the first loads sink past the loop's guard, and lose their order
    ring = ()
    for slot in gl.static_range(RING):
        ring += (_fetch(pointers, rows, columns, first_k + slot * STRIDE, SUMS, C),)
    sums = gl.zeros([WAVES, P.tile_m, P.tile_n], gl.int32 if P.sums_integers else gl.float32, SUMS)
    # A whole lap is unrolled. Rotating the ring would copy registers, and so wait for their loads.
    for lap in range(laps):
        refilled = ()
        for slot in gl.static_range(RING):
            x, w, scales = ring[slot]
            sums = accumulate(sums, x, w, scales, P, PINNED=True)
            k = first_k + ((lap + 1) * RING + slot) * STRIDE
            refilled += (_fetch(pointers, rows, columns, k, SUMS, C),)
        ring = refilled
    return sums


@gluon.jit
def _linear_small_m_kernel(
    x_ptr: gl.tensor,  # [m, x_stride]
    x_scale_ptr: gl.tensor,  # [m / block_rows, k_blocks] float32, or None
    x_zero_point_ptr: gl.tensor,  # [m / block_rows] int32, or None
    w_ptr: gl.tensor,  # [n, K] in the instruction's layout
    w_scale_ptr: gl.tensor,  # [n / block_rows, k_blocks] float32, or None
    w_sums_ptr: gl.tensor,  # [n] int32, or None
    bias_ptr: gl.tensor,  # [n], or None
    out_ptr: gl.tensor,  # [m, n]
    out_scale_ptr: gl.tensor,  # one float32, or None
    amax_ptr: gl.tensor,  # or None
    partial_ptr: gl.tensor,  # [tiles, splits, m, tile_n] sums, or None for one split
    m: gl.tensor,
    n: gl.tensor,
    # Of the ring; 0 in the launch that adds up splits. Were it a constant, LLVM would unroll the
    # loop and move the first products ahead of the loads that fill the ring.
    laps: gl.tensor,
    C: gl.constexpr,
) -> None:
    P: gl.constexpr = C.product
    WAVES: gl.constexpr = C.config.waves
    SPLITS: gl.constexpr = C.config.splits
    ACROSS: gl.constexpr = P.tile_n // C.lane_columns
    # Here one lane holds every wave's sum for its elements.
    GATHERED: gl.constexpr = gl.BlockedLayout(
        [WAVES, 1, C.lane_columns], [1, 64 // ACROSS, ACROSS], [1, WAVES, 1], [2, 1, 0]
    )
    pointers = x_ptr, x_scale_ptr, w_ptr, w_scale_ptr
    program, rows = gl.program_id(0), span(gl.to_tensor(0), m, P.tile_m)

    if partial_ptr is None:
        columns = span(program, n, P.tile_n)
        sums = gl.sum(
            gl.convert_layout(_sum_split(pointers, rows, columns, 0, laps, C), GATHERED), 0
        )
    else:
        SUMMED: gl.constexpr = gl.SliceLayout(0, GATHERED)
        row, column = tile_indices(SUMMED, P.tile_m, P.tile_n)
        offset = row * P.tile_n + column
        if laps > 0:
            by_wave = _sum_split(
                pointers, rows, span(program // SPLITS, n, P.tile_n), program % SPLITS, laps, C
            )
            partial = gl.sum(gl.convert_layout(by_wave, GATHERED), 0)
            buffer_store(partial, partial_ptr + program * m * P.tile_n, offset, row < m)
            return
        columns, start = span(program, n, P.tile_n), partial_ptr + program * SPLITS * m * P.tile_n
        sums = buffer_load(start, offset, row < m)
        for split in gl.static_range(1, SPLITS):
            sums += buffer_load(start + split * m * P.tile_n, offset, row < m)

    store_tile(
        sums,
        x_scale_ptr,
        x_zero_point_ptr,
        w_scale_ptr,
        w_sums_ptr,
        bias_ptr,
        out_ptr,
        out_scale_ptr,
        amax_ptr,
        rows,
        columns,
        n,
        P,
    )


class SmallMLinear(TritonKernel[LinearProblem, SmallMConfig, LinearLaunch]):
    name = "cdna.linear_small_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        if problem.m > MOST_SMALL_ROWS:
            return f"takes at most {MOST_SMALL_ROWS} rows"
        return declines_product(problem)

    def default_config(self, problem: LinearProblem) -> SmallMConfig:
        return small_m_configs(problem)[0]

    def configs(self, problem: LinearProblem) -> Sequence[SmallMConfig]:
        return small_m_configs(problem)

    def program(self, problem: LinearProblem, config: SmallMConfig) -> Program:
        instruction = Instruction.deepest(problem, batched=True)
        constants = _Constants(
            Product.of(problem, instruction, config.tile_m, config.tile_n),
            config,
            lane_columns=min(config.tile_m * config.tile_n // (config.waves * LANES), 4),
        )
        arguments = (
            *operand_arguments(problem),
            pointer(_sum_dtype(problem) if config.splits > 1 else None, aligned=True),
            INT32,
            size_like(problem.n),
            INT32,
        )
        return Program(_linear_small_m_kernel, arguments, constants, config.waves)

    def bind(
        self, problem: LinearProblem, config: SmallMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        m, n, programs = problem.m, problem.n, config.programs(problem)
        tiles, sum_dtype = programs // config.splits, _sum_dtype(problem)
        laps = ceil_div(config.steps(problem), config.steps_ahead)

        def run(operands: LinearOperands) -> None:
            x = with_whole_packs(operands.x, problem)
            addresses = x.data_ptr(), *map(address, operands[1:])
            if config.splits == 1:
                return launch(programs, *addresses, None, m, n, laps)
            partial = x.new_empty((programs, m, config.tile_n), dtype=sum_dtype)
            launch(programs, *addresses, partial.data_ptr(), m, n, laps)
            launch(tiles, *addresses, partial.data_ptr(), m, n, 0)

        return run


def _sum_dtype(problem: LinearProblem) -> torch.dtype:
    """INT8 sums stay integers, so that a row's result does not depend on how K was split."""
    return torch.int32 if problem.is_integer and not problem.scales_vary_along_k else torch.float32
