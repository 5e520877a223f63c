"""What the two norms share: one program holds a whole row, adds its residual, and quantizes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import triton
import triton.language as tl

from riffle8.backends.gpu.codes import Encoding, encode, larger, scale_for
from riffle8.backends.gpu.program import TritonKernel
from riffle8.backends.gpu.quantize import declines_row_groups, warp_counts
from riffle8.backends.gpu.rotation import rotate_runs
from riffle8.backends.kernel import LaunchT
from riffle8.blocks import next_power_of_two
from riffle8.problem import LayerNormQuantizeProblem, NormQuantizeProblem, QuantizeProblem

_LONGEST_ROW = 65536  # what the registers of an SM hold; from half of that on, some spill

NormT = TypeVar("NormT", NormQuantizeProblem, LayerNormQuantizeProblem)


@dataclass(frozen=True)
class NormConfig:
    groups: int  # a row is held as [groups, width], both rounded up to powers of two
    width: int
    warps: int


@dataclass(frozen=True)
class Row:
    config: NormConfig
    encoding: Encoding
    columns: int
    group_size: int
    groups_per_row: int
    rotated_columns: int
    computes_scale: bool
    dependent_launch: bool

    @staticmethod
    def of(problem: QuantizeProblem, config: NormConfig) -> "Row":
        return Row(
            config,
            Encoding.of(problem, exact=False),
            problem.columns,
            problem.block_columns,
            problem.groups_per_row,
            problem.rotated_columns,
            computes_scale=problem.scaling == "computed",
            dependent_launch=problem.hardware.dependent_launch,
        )


@triton.jit
def row_columns(R: tl.constexpr) -> tl.tuple:
    """Each element's column, and whether it exists."""
    group, lane = tl.arange(0, R.config.groups)[:, None], tl.arange(0, R.config.width)[None, :]
    column = group * R.group_size + lane
    return column, (lane < R.group_size) & (column < R.columns)


@triton.jit
def load_floats(row_ptr: tl.tensor, R: tl.constexpr, EVICTION: tl.constexpr = None) -> tl.tensor:
    column, inside = row_columns(R)
    return tl.load(row_ptr + column, inside, 0.0, eviction_policy=EVICTION).to(tl.float32)


@triton.jit
def store_row(row_ptr: tl.tensor, values: tl.tensor, R: tl.constexpr) -> None:
    column, inside = row_columns(R)
    tl.store(row_ptr + column, values, inside)


@triton.jit
def add_residual(
    x: tl.tensor, row_ptr: tl.tensor, R: tl.constexpr, EVICTION: tl.constexpr = None
) -> tl.tensor:
    """The sum is rounded to the residual's dtype."""
    return (x + load_floats(row_ptr, R, EVICTION)).to(row_ptr.dtype.element_ty).to(tl.float32)


@triton.jit
def row_mean(values: tl.tensor, R: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(values, 1), 0) / R.columns


@triton.jit
def quantize_row(
    y: tl.tensor,  # with zeros past the row's end
    factor: tl.tensor,  # by which y is yet to be multiplied; positive
    scale_ptr: tl.tensor,  # None to keep the floats
    scale_row: tl.tensor,
    amax_limit: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    """The codes. Scales that are computed are stored."""
    y = rotate_runs(y, row_columns(R)[0], R.rotated_columns, R.columns)
    if scale_ptr is None:
        result = y * factor
    else:
        group = tl.arange(0, R.config.groups)[:, None]
        scales = scale_ptr + scale_row.to(tl.int64) * R.groups_per_row + group
        if R.computes_scale:
            # The maximum need not wait for the factor.
            amax = tl.reduce(tl.abs(y), 1, larger, keep_dims=True) * factor
            scale = scale_for(amax, amax_limit, R.encoding.format.qmax)
            tl.store(scales, scale, group < R.groups_per_row)
        else:
            scale = tl.load(scales, group < R.groups_per_row, 1.0)
        result = encode(y * factor, scale, R.encoding)
    return result


class NormKernel(TritonKernel[NormT, NormConfig, LaunchT]):
    def declines(self, problem: NormT) -> str | None:
        config = self.default_config(problem)
        if config.groups * config.width > _LONGEST_ROW:
            return f"holds rows of at most {_LONGEST_ROW} elements"
        return declines_row_groups(problem.quantize)

    def default_config(self, problem: NormT) -> NormConfig:
        return self.configs(problem)[0]

    def configs(self, problem: NormT) -> Sequence[NormConfig]:
        inputs = problem.quantize
        groups = next_power_of_two(inputs.groups_per_row)
        width = next_power_of_two(inputs.block_columns)
        return [NormConfig(groups, width, each) for each in warp_counts(groups * width, inputs)]
