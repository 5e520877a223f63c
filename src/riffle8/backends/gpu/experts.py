"""Choosing each token's experts, moving it to their rows, and back: one launch for each."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.codes import Encoding, encode, larger, scale_for
from riffle8.backends.gpu.program import (
    FLOAT32,
    INT32,
    Program,
    TritonKernel,
    addresses,
    pointer,
)
from riffle8.backends.gpu.quantize import warp_counts
from riffle8.backends.gpu.rotation import declines_rotation, rotate_runs
from riffle8.backends.gpu.tiles import await_inputs
from riffle8.backends.kernel import CombineLaunch, RouteLaunch, ScatterQuantizeLaunch, SortLaunch
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import CombineProblem, RouteProblem, ScatterQuantizeProblem, SortProblem

_WIDEST_ROW = 16384  # that stays in registers
_MOST_ROUTED, _MOST_CHOICES = 2048, 32


@dataclass(frozen=True)
class PassConfig:
    width: int  # elements that a program holds at once
    warps: int


@dataclass(frozen=True)
class _RouteConstants:
    width: int
    experts: int
    top_k: int
    slots: int
    normalizes: bool
    dependent_launch: bool


@triton.jit
def _route_kernel(
    logits_ptr: tl.tensor,  # [tokens, experts]
    weights_ptr: tl.tensor,  # [tokens, top_k]
    choices_ptr: tl.tensor,  # [tokens, top_k] int64
    C: tl.constexpr,
) -> None:
    await_inputs(C.dependent_launch)
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, C.width)
    exists = expert < C.experts
    logits = tl.load(logits_ptr + token * C.experts + expert, exists, float("-inf")).to(tl.float32)
    terms = tl.exp(logits - tl.max(logits))
    # Magnitudes order as their bits do, with NaN on top, so that it reaches the weights.
    keys = tl.where(exists, terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    slot = tl.arange(0, C.slots)
    weights, choices = tl.zeros([C.slots], tl.float32), tl.zeros([C.slots], tl.int32)
    for place in tl.static_range(C.top_k):
        largest = tl.max(keys)
        choice = tl.min(tl.where(keys == largest, expert, C.width))  # of equals, the first
        keys = tl.where(expert == choice, -1, keys)
        weights = tl.where(slot == place, largest.to(tl.float32, bitcast=True), weights)
        choices = tl.where(slot == place, choice, choices)
    weights /= tl.sum(weights) if C.normalizes else tl.sum(terms)
    tl.store(weights_ptr + token * C.top_k + slot, weights, slot < C.top_k)
    tl.store(choices_ptr + token * C.top_k + slot, choices, slot < C.top_k)


class TritonRoute(TritonKernel[RouteProblem, PassConfig, RouteLaunch]):
    name = "gpu.route"
    solves = RouteProblem

    def declines(self, problem: RouteProblem) -> str | None:
        if problem.experts > _MOST_ROUTED or problem.top_k > _MOST_CHOICES:
            return f"chooses up to {_MOST_CHOICES} of up to {_MOST_ROUTED} experts"
        return None

    def default_config(self, problem: RouteProblem) -> PassConfig:
        return PassConfig(next_power_of_two(problem.experts), 1)  # one warp needs no barrier

    def program(self, problem: RouteProblem, config: PassConfig) -> Program:
        early, top_k = problem.hardware.dependent_launch, problem.top_k
        arguments = (pointer(problem.dtype), pointer(problem.weight_dtype), pointer(torch.int64))
        constants = _RouteConstants(
            config.width,
            problem.experts,
            top_k,
            next_power_of_two(top_k),
            problem.normalizes,
            early,
        )
        return Program(_route_kernel, arguments, constants, config.warps, dependent_launch=early)

    def bind(
        self, problem: RouteProblem, config: PassConfig, launch: Callable[..., None]
    ) -> RouteLaunch:
        def run(*tensors: Tensor) -> None:
            launch(problem.tokens, *addresses(tensors))

        return run


@dataclass(frozen=True)
class _SortConstants:
    width: int
    experts: int
    dependent_launch: bool


@triton.jit
def _keys(
    choices_ptr: tl.tensor, index: tl.tensor, count: tl.tensor, EXPERTS: tl.constexpr
) -> tl.tensor:
    """EXPERTS for a choice that names no expert, and more than that past the last choice."""
    choice = tl.load(choices_ptr + index, index < count, 0)
    key = tl.where((choice >= 0) & (choice < EXPERTS), choice, EXPERTS).to(tl.int32)
    return tl.where(index < count, key, EXPERTS + 1)


@triton.jit
def _sort_kernel(
    choices_ptr: tl.tensor,  # [count]
    rows_ptr: tl.tensor,  # [count] int32
    offsets_ptr: tl.tensor,  # [experts] int32
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A counting sort with a program for each key. None waits for another, and no sum is atomic."""
    await_inputs(C.dependent_launch)
    expert, lane = tl.program_id(0), tl.arange(0, C.width)
    earlier = tl.zeros([C.width], tl.int32)
    for first in range(0, count, C.width):
        earlier += (_keys(choices_ptr, first + lane, count, C.experts) < expert).to(tl.int32)
    end = tl.sum(earlier)
    for first in range(0, count, C.width):
        is_mine = _keys(choices_ptr, first + lane, count, C.experts) == expert
        tl.store(rows_ptr + first + lane, end + tl.cumsum(is_mine.to(tl.int32), 0) - 1, is_mine)
        end += tl.sum(is_mine.to(tl.int32))
    tl.store(offsets_ptr + expert, end, expert < C.experts)


class TritonSort(TritonKernel[SortProblem, PassConfig, SortLaunch]):
    name = "gpu.sort_choices"
    solves = SortProblem

    def declines(self, problem: SortProblem) -> str | None:
        return "counts choices in 32 bits" if problem.choices >= 2**30 else None

    def default_config(self, problem: SortProblem) -> PassConfig:
        lanes = problem.hardware.lanes
        # One warp scans a decoding step's choices without a barrier.
        return PassConfig(256, 1) if problem.choices <= 512 else PassConfig(4096, 512 // lanes)

    def program(self, problem: SortProblem, config: PassConfig) -> Program:
        early = problem.hardware.dependent_launch
        arguments = (pointer(problem.dtype), pointer(torch.int32), pointer(torch.int32), INT32)
        constants = _SortConstants(config.width, problem.experts, early)
        return Program(_sort_kernel, arguments, constants, config.warps, dependent_launch=early)

    def bind(
        self, problem: SortProblem, config: PassConfig, launch: Callable[..., None]
    ) -> SortLaunch:
        def run(*tensors: Tensor) -> None:
            launch(problem.experts + 1, *addresses(tensors), problem.choices)

        return run


@dataclass(frozen=True)
class _ScatterConstants:
    encoding: Encoding
    top_k: int
    columns: int
    group_size: int
    groups: int
    rotated_columns: int
    tile_groups: int
    tile_width: int
    tile_slots: int
    computes_scale: bool
    dependent_launch: bool


@triton.jit
def _scatter_quantize_kernel(
    x_ptr: tl.tensor,  # [tokens, columns]
    rows_ptr: tl.tensor,  # [tokens, top_k] int32
    codes_ptr: tl.tensor,  # [tokens * top_k, columns] bytes
    scale_ptr: tl.tensor,  # [tokens * top_k, groups] float32, or one static scale
    amax_limit: tl.tensor,  # or None
    C: tl.constexpr,
) -> None:
    await_inputs(C.dependent_launch)
    token = tl.program_id(0).to(tl.int64)
    group, lane = tl.arange(0, C.tile_groups)[:, None], tl.arange(0, C.tile_width)[None, :]
    column = group * C.group_size + lane
    inside = (lane < C.group_size) & (column < C.columns)
    x = tl.load(x_ptr + token * C.columns + column, inside, 0.0).to(tl.float32)
    # All at once, so that their latency passes beside x's and not between the stores.
    slot = tl.arange(0, C.tile_slots)
    rows = tl.load(rows_ptr + token * C.top_k + slot, slot < C.top_k, 0)
    x = rotate_runs(x, column, C.rotated_columns, C.columns)
    if C.computes_scale:
        amax = tl.reduce(tl.abs(x), 1, larger, keep_dims=True)
        scale = scale_for(amax, amax_limit, C.encoding.format.qmax)
    else:
        scale = tl.load(scale_ptr)
    codes = encode(x, scale, C.encoding)
    for choice in tl.static_range(C.top_k):
        row = tl.sum(tl.where(slot == choice, rows, 0)).to(tl.int64)
        tl.store(codes_ptr + row * C.columns + column, codes, inside)
        if C.computes_scale:
            tl.store(scale_ptr + row * C.groups + group, scale, group < C.groups)


class TritonScatterQuantize(
    TritonKernel[ScatterQuantizeProblem, PassConfig, ScatterQuantizeLaunch]
):
    name = "gpu.scatter_quantize"
    solves = ScatterQuantizeProblem

    def declines(self, problem: ScatterQuantizeProblem) -> str | None:
        if self.default_config(problem).width > _WIDEST_ROW:
            return f"holds a row in registers, so up to {_WIDEST_ROW} elements"
        return declines_rotation(problem.quantize)

    def default_config(self, problem: ScatterQuantizeProblem) -> PassConfig:
        inputs = problem.quantize
        width = next_power_of_two(inputs.groups_per_row) * next_power_of_two(inputs.block_columns)
        return PassConfig(width, warp_counts(width, inputs)[0])

    def program(self, problem: ScatterQuantizeProblem, config: PassConfig) -> Program:
        inputs, early = problem.quantize, problem.hardware.dependent_launch
        tile_width = next_power_of_two(inputs.block_columns)
        constants = _ScatterConstants(
            Encoding.of(inputs),
            problem.top_k,
            inputs.columns,
            inputs.block_columns,
            inputs.groups_per_row,
            inputs.rotated_columns,
            config.width // tile_width,
            tile_width,
            next_power_of_two(problem.top_k),
            inputs.scaling == "computed",
            early,
        )
        arguments = (
            pointer(inputs.dtype, aligned=True),
            pointer(torch.int32),
            pointer(torch.uint8, aligned=True),
            pointer(torch.float32),
            FLOAT32 if inputs.amax_limit else None,
        )
        return Program(
            _scatter_quantize_kernel, arguments, constants, config.warps, dependent_launch=early
        )

    def bind(
        self, problem: ScatterQuantizeProblem, config: PassConfig, launch: Callable[..., None]
    ) -> ScatterQuantizeLaunch:
        tokens = problem.quantize.rows

        def run(
            x: Tensor, rows: Tensor, codes: Tensor, scale: Tensor, amax_limit: float | None
        ) -> None:
            launch(tokens, *addresses((x, rows, codes, scale)), amax_limit)

        return run


@dataclass(frozen=True)
class _CombineConstants:
    width: int
    top_k: int
    columns: int
    dependent_launch: bool


@triton.jit
def _combine_kernel(
    y_ptr: tl.tensor,  # [tokens * top_k, columns]
    rows_ptr: tl.tensor,  # [tokens, top_k] int32
    weights_ptr: tl.tensor,  # [tokens, top_k]
    out_ptr: tl.tensor,  # [tokens, columns]
    C: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (C.columns + C.width - 1) // C.width
    await_inputs(C.dependent_launch)
    token = (tl.program_id(0) // PIECES).to(tl.int64)
    column = tl.program_id(0) % PIECES * C.width + tl.arange(0, C.width)
    total = tl.zeros([C.width], tl.float32)
    for choice in tl.static_range(C.top_k):
        row = tl.load(rows_ptr + token * C.top_k + choice).to(tl.int64)
        weight = tl.load(weights_ptr + token * C.top_k + choice).to(tl.float32)
        total += weight * tl.load(y_ptr + row * C.columns + column, column < C.columns).to(
            tl.float32
        )
    tl.store(out_ptr + token * C.columns + column, total, column < C.columns)


class TritonCombine(TritonKernel[CombineProblem, PassConfig, CombineLaunch]):
    name = "gpu.combine"
    solves = CombineProblem

    def declines(self, problem: CombineProblem) -> str | None:
        return "computes in float32" if problem.dtype == torch.float64 else None

    def default_config(self, problem: CombineProblem) -> PassConfig:
        return PassConfig(1024, 128 // problem.hardware.lanes)

    def program(self, problem: CombineProblem, config: PassConfig) -> Program:
        early, floats = problem.hardware.dependent_launch, pointer(problem.dtype, aligned=True)
        arguments = (floats, pointer(torch.int32), pointer(problem.weight_dtype), floats)
        constants = _CombineConstants(config.width, problem.top_k, problem.columns, early)
        return Program(_combine_kernel, arguments, constants, config.warps, dependent_launch=early)

    def bind(
        self, problem: CombineProblem, config: PassConfig, launch: Callable[..., None]
    ) -> CombineLaunch:
        programs = problem.tokens * ceil_div(problem.columns, config.width)

        def run(*tensors: Tensor) -> None:
            launch(programs, *addresses(tensors))

        return run
