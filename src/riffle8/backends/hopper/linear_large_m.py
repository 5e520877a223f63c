"""The product for many rows, which is as fast as the tensor cores can multiply.

One persistent program an SM. A producer warp fills a ring of stages through TMA, and one or two
consumer warpgroups multiply their rows of the tile. The consumers never wait for each other, so one
uses the tensor cores while the other adds its partial sums in float32.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from riffle8.backends.gpu.aligned_rows import aligned_stride, aligning_rows
from riffle8.backends.gpu.epilogue import (
    Epilogue,
    operand_arguments,
    stored_dtype,
)
from riffle8.backends.gpu.program import (
    INT32,
    Program,
    addresses,
    pointer,
    size_like,
)
from riffle8.backends.gpu.scale_grid import ScaleGrid
from riffle8.backends.gpu.split_k import SplitsK, sums_dtype
from riffle8.backends.hopper.block_scales import produce_scales
from riffle8.backends.hopper.consumer import Vectors, consume
from riffle8.backends.hopper.descriptors import TileMap
from riffle8.backends.hopper.large_m_config import (
    LargeMConfig,
    candidate_configs,
    default_config,
    scale_batches,
    w_scales,
)
from riffle8.backends.hopper.operands import declines_codes
from riffle8.backends.hopper.ring import (
    fetch_weights,
    make_ring,
    produce,
)
from riffle8.backends.hopper.schedule import Sizes, locate
from riffle8.backends.kernel import LinearLaunch, LinearOperands, offering
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import LinearProblem


@dataclass(frozen=True)
class _Constants:
    config: LargeMConfig
    k_chunks: int
    steps: int  # stages' worth of K in a split
    early_steps: int  # whose weights are fetched while the previous kernel still runs
    experts: int
    expert_slots: int
    x_grid: ScaleGrid
    w_grid: ScaleGrid
    box_rows: int  # of one copy of x
    boxes: int
    batch_steps: int  # whose block scales are copied at once
    scale_buffers: int  # for such batches; 0 without block scales
    w_scales: int  # for each chunk of a tile
    epilogue: Epilogue
    is_integer: bool
    sums_by_chunk: bool
    producer_registers: int
    store_width: int  # elements that a thread stores at once; 0 if TMA stores the tile


@gluon.jit
def _linear_large_m_kernel(
    x_map: tma.tensor_descriptor,  # [m, K]
    x_scale_ptr: gl.tensor,  # the vectors are those of LinearOperands
    x_zero_point_ptr: gl.tensor,
    w_map: tma.tensor_descriptor,  # [experts, n, K] in the hopper layout
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out: gl.base_value,  # [splits, m, n]: a map, or a pointer
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    offsets_ptr: gl.tensor,  # [experts] int32, or None for a dense product
    m: gl.tensor,
    n: gl.tensor,
    C: gl.constexpr,
) -> None:
    ring, sizes = make_ring(x_map, w_map, C), Sizes(m, n, offsets_ptr)
    if C.store_width == 0:
        staging = gl.allocate_shared_memory(out.dtype, [2, 64, C.config.tile_n], out.layout)
    else:
        staging = ring.filled  # never touched
    if C.early_steps > 0:
        place = locate(gl.program_id(0), sizes, C)
        for step in range(C.early_steps):
            fetch_weights(w_map, ring, place, n, step, step, C)
    gdc_wait()
    gdc_launch_dependents()

    vectors = Vectors(
        x_scale_ptr,
        x_zero_point_ptr,
        w_scale_ptr,
        w_sums_ptr,
        bias_ptr,
        out_scale_ptr,
        amax_ptr,
    )
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 64
    REGISTERS: gl.constexpr = C.producer_registers
    _, _, filled, emptied, buffers = ring
    scale_ptrs = (x_scale_ptr, w_scale_ptr)
    # The last lists are the further partitions' warps and registers. The first gets what is left.
    if C.config.consumers == 2:
        gl.warp_specialize(
            [
                (consume, (ring, out, staging, vectors, sizes, UPPER, C)),
                (consume, (ring, out, staging, vectors, sizes, LOWER, C)),
                (produce, (x_map, w_map, ring, sizes, C)),
                (produce_scales, (scale_ptrs, filled, emptied, buffers, sizes, C)),
            ],
            [4, 1, 1],
            [252 - REGISTERS // 2, REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (ring, out, staging, vectors, sizes, UPPER, C)),
                (produce, (x_map, w_map, ring, sizes, C)),
                (produce_scales, (scale_ptrs, filled, emptied, buffers, sizes, C)),
            ],
            [1, 1],
            [REGISTERS, REGISTERS],
        )


class LargeMLinear(SplitsK[LargeMConfig]):
    name = "hopper.linear_large_m"
    solves = LinearProblem

    def declines(self, problem: LinearProblem) -> str | None:
        return declines_codes(problem)

    def default_config(self, problem: LinearProblem) -> LargeMConfig:
        return default_config(problem)

    def configs(self, problem: LinearProblem) -> Sequence[LargeMConfig]:
        return candidate_configs(problem)

    def program(self, problem: LinearProblem, config: LargeMConfig) -> Program:
        return tiled_program(problem, config, None)

    def bind(
        self, problem: LinearProblem, config: LargeMConfig, launch: Callable[..., None]
    ) -> LinearLaunch:
        return bind_tiles(problem, config, None, launch)


def tiled_program(problem: LinearProblem, config: LargeMConfig, experts: int | None) -> Program:
    """`experts` is None for a dense product."""
    x_map, w_map, out_map = _maps(problem, config, experts)
    out_dtype = stored_dtype(problem) if config.splits == 1 else sums_dtype(problem)
    steps, n = config.steps(problem), size_like(problem.n)
    constants = _Constants(
        config,
        problem.padded_k // 128,
        steps,
        0 if experts else min(steps, config.stages),
        experts or 1,
        max(next_power_of_two(experts or 1), 32),
        *ScaleGrid.of(problem),
        *config.boxes(problem),
        *scale_batches(problem, config),
        w_scales(problem, config),
        Epilogue.of(problem),
        problem.is_integer,
        sums_by_chunk=problem.scales_vary_along_k or not (problem.is_integer or problem.fast_accum),
        producer_registers=_producer_registers(problem, config, experts),
        store_width=0 if out_map else min(n.divisor, 16 // out_dtype.itemsize),
    )
    out = out_map.argument if out_map else pointer(out_dtype, aligned=True)
    arguments = (
        *operand_arguments(problem, x_map.argument, w_map.argument, out),
        pointer(torch.int32 if experts else None),
        INT32,
        n,
    )
    return Program(
        _linear_large_m_kernel,
        arguments,
        constants,
        warps=4,
        dependent_launch=True,
        max_registers=168 if config.consumers == 2 else 152,  # before the producer gives up its own
    )


def bind_tiles(
    problem: LinearProblem, config: LargeMConfig, experts: int | None, launch: Callable[..., None]
) -> Callable[..., None]:
    x_map, w_map, out_map = _maps(problem, config, experts)
    m, n = problem.m, problem.n
    # Each group may begin a row of tiles, and the host cannot see which do.
    most_tiles = config.tiles(problem) + min(experts or 0, m) * ceil_div(n, config.tile_n)
    programs = min(most_tiles, problem.hardware.processors)

    def by_address(
        x: Any, x_scale: Any, zero_point: Any, w: Any, w_scale: Any, w_sums: Any, bias: Any,
        out: Any, out_scale: Any, amax: Any, offsets: Any = None,
    ) -> None:  # fmt: skip
        launch(
            programs, x_map.at(x), x_scale, zero_point, w_map.at(w), w_scale, w_sums, bias,
            out_map.at(out) if out_map else out, out_scale, amax, offsets, m, n,
        )  # fmt: skip

    def run(operands: LinearOperands, offsets: Tensor | None = None) -> None:
        by_address(*addresses((*operands, offsets)))

    return aligning_rows(offering(by_address, run), problem)


def _producer_registers(problem: LinearProblem, config: LargeMConfig, experts: int | None) -> int:
    """The consumers get the rest, and need more for a second part, for groups, or for amax."""
    if config.consumers == 1 or (config.parts == 1 and not (experts or problem.returns_amax)):
        return 56
    return 40 if config.parts == 1 or experts or problem.scales_vary_along_k else 24


def _maps(
    problem: LinearProblem, config: LargeMConfig, experts: int | None
) -> tuple[TileMap, TileMap, TileMap | None]:
    m, n, k, out_dtype = problem.m, problem.n, problem.k, stored_dtype(problem)
    w_rows = (experts or 1) * ceil_div(n, 128) * problem.padded_k
    # A float32 tile would not fit beside the ring, TMA needs rows on 16-byte boundaries, and it
    # would not stop at the end of a group.
    stores_by_tma = (
        config.tile_m >= 128 == config.tile_n
        and m >= config.tile_m
        and not problem.scales_vary_along_k
        and config.splits == 1
        and out_dtype.itemsize <= 2
        and n * out_dtype.itemsize % 16 == 0
        and not experts
    )
    return (
        TileMap(problem.x_dtype, (m, aligned_stride(k)), (config.boxes(problem)[0], 128)),
        TileMap(problem.w_dtype, (w_rows, 128), (config.tile_n, 128)),
        TileMap(out_dtype, (m, n), (64, config.tile_n)) if stores_by_tma else None,
    )
