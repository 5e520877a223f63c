"""Quantizing and dequantizing, as defined in docs/numerics.md."""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from riffle8.backends.kernel import DequantizeLaunch, QuantizeLaunch, ScaleLaunch, UntunedKernel
from riffle8.backends.reference.codes import encode, round_stochastically
from riffle8.blocks import Block, block_maximum, spread
from riffle8.formats import SMALLEST_AMAX, Format
from riffle8.problem import DequantizeProblem, QuantizeProblem, ScaleProblem
from riffle8.rotation import rotate

# Float32 copies are made a slab at a time, so that quantizing needs little more than its result.
_SLAB_ELEMENTS = 1 << 20
_GPU_SLAB_ELEMENTS = 1 << 23


class ReferenceQuantize(UntunedKernel[QuantizeProblem, QuantizeLaunch]):
    name = "reference.quantize"
    solves = QuantizeProblem

    def declines(self, problem: QuantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: QuantizeProblem, config: None, device: torch.device
    ) -> QuantizeLaunch:
        return functools.partial(quantize, problem)


class ReferenceScale(UntunedKernel[ScaleProblem, ScaleLaunch]):
    name = "reference.compute_scale"
    solves = ScaleProblem

    def declines(self, problem: ScaleProblem) -> str | None:
        return None

    def prepare(self, problem: ScaleProblem, config: None, device: torch.device) -> ScaleLaunch:
        format, block = problem.quantize.format, problem.quantize.block

        def run(x: Tensor, scale: Tensor, amax_limit: float | None, rows: Tensor | None) -> None:
            x = _rotated(_zero_invalid_rows(x, rows), problem.quantize)
            scale.copy_(_symmetric_scale(x, format, block, amax_limit))

        return run


class ReferenceDequantize(UntunedKernel[DequantizeProblem, DequantizeLaunch]):
    name = "reference.dequantize"
    solves = DequantizeProblem

    def declines(self, problem: DequantizeProblem) -> str | None:
        return None

    def prepare(
        self, problem: DequantizeProblem, config: None, device: torch.device
    ) -> DequantizeLaunch:
        def run(codes: Tensor, scale: Tensor, out: Tensor) -> None:
            out.copy_(dequantize(codes, scale, problem.block, problem.dtype, problem.rotation))

        return run


def quantize(
    problem: QuantizeProblem,
    x: Tensor,
    codes: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    amax_limit: float | None,
    rows: Tensor | None,
    noise: Tensor | None,
) -> None:
    if scale is None:  # a fused operation that keeps its floats
        codes.copy_(x)
        return
    shape, block = problem.shape, problem.block
    x, codes = _rotated(_zero_invalid_rows(x.view(shape), rows), problem), codes.view(shape)
    if problem.scaling == "computed" and zero_point is None:
        scale.copy_(_symmetric_scale(x, problem.format, block, amax_limit))
    elif problem.scaling == "computed" and zero_point is not None:
        computed_scale, computed_zero_point = _asymmetric_scale(x, block, amax_limit)
        scale.copy_(computed_scale)
        zero_point.copy_(computed_zero_point)

    for slab in _slabs(x):
        values = x[slab].float() / spread_over_slab(scale, shape, block, slab)
        if zero_point is not None:
            values = values.nan_to_num_(0.0).round_()
            values += spread_over_slab(zero_point, shape, block, slab)
        values.clamp_(*problem.bounds)
        if noise is not None:
            values = round_stochastically(values, problem.format, noise[slab])
        codes[slab] = encode(values, problem.format)


def _rotated(x: Tensor, problem: QuantizeProblem) -> Tensor:
    if not problem.rotated_columns:
        return x
    rows = x.reshape(-1, problem.columns)
    rotated = torch.empty_like(rows, dtype=torch.float32)
    for slab in _slabs(rows):
        rotated[slab] = rotate(rows[slab], problem.rotation)
    return rotated.view(x.shape)


def _zero_invalid_rows(x: Tensor, rows: Tensor | None) -> Tensor:
    if rows is None:
        return x
    index = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
    return x.masked_fill(index >= rows, 0.0)


def _symmetric_scale(x: Tensor, format: Format, block: Block, amax_limit: float | None) -> Tensor:
    amax = block_maximum(x.abs(), block).float()
    if amax_limit is not None:
        amax = amax.clamp_max(amax_limit)
    return _divide(amax.clamp_min(SMALLEST_AMAX), format.qmax)


def _asymmetric_scale(x: Tensor, block: Block, amax_limit: float | None) -> tuple[Tensor, Tensor]:
    """The scale and zero point that map each block's range, widened to hold 0, onto INT8's."""
    above, below = (block_maximum(side, block).float().clamp(0.0, amax_limit) for side in (x, -x))
    scale = _divide((above + below).clamp_min(SMALLEST_AMAX), 255.0)
    return scale, (below / scale - 128.0).nan_to_num(0.0).round()


def _divide(x: Tensor, divisor: float) -> Tensor:
    # By a Python number, CUDA would multiply with the reciprocal, which rounds differently.
    return x / x.new_full((), divisor)


def dequantize(
    codes: Tensor,
    scale: Tensor | None,
    block: Block,
    dtype: torch.dtype,
    rotation: int | None = None,
) -> Tensor:
    if scale is None:
        return codes.to(dtype, copy=True)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    return rotate(codes.to(wide) * spread(scale, codes.shape, block), rotation).to(dtype)


def _slabs(x: Tensor) -> Iterator[slice]:
    """Runs along the first axis that together cover x."""
    elements = _SLAB_ELEMENTS if x.is_cpu else _GPU_SLAB_ELEMENTS
    step = max(elements * len(x) // x.numel(), 1)
    return (slice(start, min(start + step, len(x))) for start in range(0, len(x), step))


def spread_over_slab(per_block: Tensor, shape: Sequence[int], block: Block, slab: slice) -> Tensor:
    """`spread`, for the part `slab` of the first axis alone."""
    if block[0] == 1:
        per_block = per_block[slab]
    elif len(per_block) > 1:
        owner = torch.arange(slab.start, slab.stop, device=per_block.device) // block[0]
        per_block = per_block.index_select(0, owner)
    return spread(per_block, shape, (1, *block[1:]))
