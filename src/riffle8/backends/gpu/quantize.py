"""Quantizing rows, or equal groups within rows: of x, `activation(x)` or `activation(x) * up`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.activations import passed_share
from riffle8.backends.gpu.codes import (
    Encoding,
    encode,
    encode_shifted,
    encode_stochastically,
    larger,
    round_to_even,
    scale_for,
    smaller,
)
from riffle8.backends.gpu.program import (
    FLOAT32,
    INT32,
    Argument,
    Program,
    TritonKernel,
    address,
    addresses,
    pointer,
)
from riffle8.backends.gpu.rotation import declines_rotation, rotate_runs
from riffle8.backends.gpu.tiles import await_inputs, program_from_end
from riffle8.backends.kernel import (
    GeluQuantizeLaunch,
    LaunchT,
    QuantizeLaunch,
    SiluQuantizeLaunch,
    offering,
)
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import GeluQuantizeProblem, QuantizeProblem, SiluQuantizeProblem

_WIDEST_PIECE = 16384  # a longer group would not fit in registers, and is read twice
_SMALLEST_TILE = 2048

ActivatedT = TypeVar("ActivatedT", SiluQuantizeProblem, GeluQuantizeProblem)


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
    row_stride: int
    group_size: int
    groups_per_row: int
    rotated_columns: int
    activation: str | None
    eviction: str
    computes_scale: bool
    dependent_launch: bool


@triton.jit
def _values(
    x_ptr: tl.tensor,
    up_ptr: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    offset = row * C.row_stride + column
    x = tl.load(x_ptr + offset, mask, 0.0, eviction_policy=C.eviction).to(tl.float32)
    if C.activation is not None:
        share = passed_share(x, C.activation)
        if up_ptr is not None:
            share *= tl.load(up_ptr + offset, mask, 0.0).to(tl.float32)
        x *= share
    return rotate_runs(x, column, C.rotated_columns, C.columns)


@triton.jit
def _write_codes(
    codes_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    zero_point: tl.tensor,
    ENCODING: tl.constexpr,
) -> None:
    if scale is None:
        codes = x
    elif zero_point is not None:
        codes = encode_shifted(x, scale, zero_point, ENCODING)
    elif noise_ptr is not None:
        codes = encode_stochastically(x, scale, tl.load(noise_ptr + offset, mask), ENCODING)
    else:
        codes = encode(x, scale, ENCODING)
    tl.store(codes_ptr + offset, codes, mask)


@triton.jit
def _quantize_kernel(
    x_ptr: tl.tensor,  # [rows, columns], with rows row_stride apart
    up_ptr: tl.tensor,  # like x, or None
    codes_ptr: tl.tensor,  # [rows, columns] bytes, or None for the scales alone
    scale_ptr: tl.tensor,  # [rows / rows_per_scale, groups_per_row] float32
    zero_point_ptr: tl.tensor,  # like the scales but int32, or None
    valid_rows_ptr: tl.tensor,  # one int64, or None
    noise_ptr: tl.tensor,  # [rows, columns] float32, or None
    amax_limit: tl.tensor,  # or None
    rows: tl.tensor,
    rows_per_scale: tl.tensor,
    C: tl.constexpr,
) -> None:
    GROUPS: tl.constexpr = C.config.groups
    WIDTH: tl.constexpr = C.config.width
    SHIFTED: tl.constexpr = zero_point_ptr is not None
    await_inputs(C.dependent_launch)

    # Widen before multiplying: row * columns wraps once a tensor passes 2**31 elements.
    index = program_from_end().to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    row, group = index // C.groups_per_row, index % C.groups_per_row
    exists = row < rows
    # A product, since Triton 3.9 forgets what divides a `where`, and then loads one by one.
    length = tl.minimum(C.columns - group * C.group_size, C.group_size).to(tl.int32) * exists
    valid = length
    if valid_rows_ptr is not None:
        valid = length * (row < tl.load(valid_rows_ptr))
    lane = tl.arange(0, WIDTH)[None, :]
    column = group * C.group_size + lane

    x = _values(x_ptr, up_ptr, row, column, lane < valid, C)
    scale, zero_point = None, None
    if C.computes_scale:
        highest, lowest = x if SHIFTED else tl.abs(x), x
        for first in range(WIDTH, C.group_size, WIDTH):
            piece = _values(x_ptr, up_ptr, row, column + first, first + lane < valid, C)
            highest = larger(highest, piece if SHIFTED else tl.abs(piece))
            lowest = smaller(lowest, piece)
        above = tl.reduce(highest, 1, larger, keep_dims=True)
        if SHIFTED:
            above = larger(above, 0.0)
            below = larger(-tl.reduce(lowest, 1, smaller, keep_dims=True), 0.0)
            if amax_limit is not None:
                above, below = smaller(above, amax_limit), smaller(below, amax_limit)
            scale = scale_for(above + below, None, 255.0)
            zero_point = round_to_even(tl.div_rn(below, scale) - 128.0)
            tl.store(zero_point_ptr + index, zero_point, exists)
        else:
            scale = scale_for(above, amax_limit, C.encoding.format.qmax)
        tl.store(scale_ptr + index, scale, exists)
    elif scale_ptr is not None:
        owner = row // rows_per_scale * C.groups_per_row + group
        scale = tl.load(scale_ptr + owner, exists, 1.0)
        if SHIFTED:
            zero_point = tl.load(zero_point_ptr + owner, exists, 0)

    if codes_ptr is not None:
        target = row * C.columns + column
        _write_codes(codes_ptr, noise_ptr, target, lane < length, x, scale, zero_point, C.encoding)
        for first in range(WIDTH, C.group_size, WIDTH):
            piece = _values(x_ptr, up_ptr, row, column + first, first + lane < valid, C)
            mask = first + lane < length
            _write_codes(
                codes_ptr, noise_ptr, target + first, mask, piece, scale, zero_point, C.encoding
            )


class TritonQuantize(TritonKernel[QuantizeProblem, QuantizeConfig, QuantizeLaunch]):
    name = "gpu.quantize"
    solves = QuantizeProblem

    def declines(self, problem: QuantizeProblem) -> str | None:
        return declines_row_groups(problem)

    def default_config(self, problem: QuantizeProblem) -> QuantizeConfig:
        return _configs(problem)[0]

    def configs(self, problem: QuantizeProblem) -> Sequence[QuantizeConfig]:
        return _configs(problem)

    def program(
        self, problem: QuantizeProblem, config: QuantizeConfig, *, codes: bool = True
    ) -> Program:
        return _program(problem, config, codes=codes)

    def bind(
        self, problem: QuantizeProblem, config: QuantizeConfig, launch: Callable[..., None]
    ) -> QuantizeLaunch:
        programs, sizes = _programs(problem, config), (problem.rows, problem.block_rows)

        def by_address(
            x: int,
            codes: int,
            scale: int,
            zero_point: int | None,
            amax_limit: float | None,
            valid_rows: int | None,
            noise: int | None,
        ) -> None:
            launch(
                programs, x, None, codes, scale, zero_point, valid_rows, noise, amax_limit, *sizes
            )

        def run(
            x: Tensor,
            codes: Tensor | None,
            scale: Tensor,
            zero_point: Tensor | None,
            amax_limit: float | None,
            valid_rows: Tensor | None,
            noise: Tensor | None,
        ) -> None:
            tensors = addresses((x, None, codes, scale, zero_point, valid_rows, noise))
            launch(programs, *tensors, amax_limit, *sizes)

        return offering(by_address, run)


class _Activated(TritonKernel[ActivatedT, QuantizeConfig, LaunchT]):
    def declines(self, problem: ActivatedT) -> str | None:
        return declines_row_groups(problem.quantize)

    def default_config(self, problem: ActivatedT) -> QuantizeConfig:
        return _configs(problem.quantize)[0]

    def configs(self, problem: ActivatedT) -> Sequence[QuantizeConfig]:
        return _configs(problem.quantize)


class TritonSiluQuantize(_Activated[SiluQuantizeProblem, SiluQuantizeLaunch]):
    name = "gpu.silu_mul_quantize"
    solves = SiluQuantizeProblem

    def program(self, problem: SiluQuantizeProblem, config: QuantizeConfig) -> Program:
        return _program(problem.quantize, config, problem.activation, problem.row_stride)

    def bind(
        self, problem: SiluQuantizeProblem, config: QuantizeConfig, launch: Callable[..., None]
    ) -> SiluQuantizeLaunch:
        return _bind_activated(problem.quantize, config, launch)


class TritonGeluQuantize(_Activated[GeluQuantizeProblem, GeluQuantizeLaunch]):
    name = "gpu.gelu_quantize"
    solves = GeluQuantizeProblem

    def program(self, problem: GeluQuantizeProblem, config: QuantizeConfig) -> Program:
        return _program(problem.quantize, config, problem.activation)

    def bind(
        self, problem: GeluQuantizeProblem, config: QuantizeConfig, launch: Callable[..., None]
    ) -> GeluQuantizeLaunch:
        run = _bind_activated(problem.quantize, config, launch)
        return lambda x, *results: run(x, None, *results)


def _bind_activated(
    problem: QuantizeProblem, config: QuantizeConfig, launch: Callable[..., None]
) -> Callable[..., None]:
    programs, sizes = _programs(problem, config), (problem.rows, problem.block_rows)

    def run(
        x: Tensor, up: Tensor | None, codes: Tensor, scale: Tensor | None, amax_limit: float | None
    ) -> None:
        tensors = x.data_ptr(), address(up), codes.data_ptr(), address(scale)
        launch(programs, *tensors, None, None, None, amax_limit, *sizes)

    return run


def declines_row_groups(problem: QuantizeProblem) -> str | None:
    if problem.block_rows is None:
        return "the blocks are not runs of rows"
    if problem.scaling == "computed" and problem.block_rows > 1:
        return "computes no scale that spans several rows"
    if problem.rows >= 2**31:
        return "counts rows in 32 bits"
    return declines_rotation(problem)


def result_arguments(problem: QuantizeProblem) -> tuple[Argument | None, Argument | None]:
    """The types of the codes and of their scales."""
    if problem.scaling == "none":
        return pointer(problem.dtype, aligned=True), None
    return pointer(torch.uint8, aligned=True), pointer(torch.float32)


def warp_counts(elements: int, problem: QuantizeProblem) -> list[int]:
    """For a program that holds this many elements, the best number of warps, then the others."""
    lanes = problem.hardware.lanes
    # Many rows want small programs, so that several share an SM and overlap their loads with each
    # other's arithmetic. A few rows are waited for, so each wants all the threads it can use.
    is_few = problem.rows <= problem.hardware.processors
    best = min(max(elements // (8 if is_few else 32), 128), 1024) // lanes
    others = (warps for warps in (best // 2, best * 2) if 64 <= warps * lanes <= 1024)
    return [best, *others]


def _configs(problem: QuantizeProblem) -> list[QuantizeConfig]:
    width = next_power_of_two(problem.block_columns)
    if width > _WIDEST_PIECE:
        width = _WIDEST_PIECE // 2
    groups = max(_SMALLEST_TILE // width, 1)
    return [QuantizeConfig(groups, width, each) for each in warp_counts(groups * width, problem)]


def _programs(problem: QuantizeProblem, config: QuantizeConfig) -> int:
    return ceil_div(problem.rows * problem.groups_per_row, config.groups)


def _program(
    problem: QuantizeProblem,
    config: QuantizeConfig,
    activation: str | None = None,
    gated_stride: int | None = None,  # of the rows of x and of up, if there is an up
    *,
    codes: bool = True,
) -> Program:
    # A GELU's input is seldom read again, so it should leave L2 before the rows that are to come.
    is_last_read = activation and gated_stride is None and problem.block_columns <= config.width
    constants = _Constants(
        config,
        Encoding.of(problem, exact=activation is None),
        problem.columns,
        problem.columns if gated_stride is None else gated_stride,
        problem.block_columns,
        problem.groups_per_row,
        problem.rotated_columns,
        activation,
        eviction="evict_first" if is_last_read else "",
        computes_scale=problem.scaling == "computed",
        dependent_launch=problem.hardware.dependent_launch,
    )
    result, scale = result_arguments(problem)
    arguments = (
        pointer(problem.dtype, aligned=True),
        pointer(None if gated_stride is None else problem.dtype, aligned=True),
        result if codes else None,
        scale,
        pointer(torch.int32 if problem.zero_point else None),
        pointer(torch.int64 if problem.masks_rows else None),
        pointer(torch.float32 if problem.stochastic else None, aligned=True),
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
