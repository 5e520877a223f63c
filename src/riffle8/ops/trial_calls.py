"""The arguments of a launch for each kind of problem, for the safety net."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riffle8 import problem as problems
from riffle8.backends import BACKENDS
from riffle8.backends.kernel import (
    AttendOperands,
    DeltaOperands,
    LayerNormOperands,
    LinearOperands,
    PromptOperands,
    RotaryOperands,
)
from riffle8.blocks import Block, block_grid
from riffle8.formats import FORMATS
from riffle8.pages import PAGE_TOKENS, Slab, page_table

_F32 = torch.float32
_EPS = 1e-5
_CACHED_TOKENS = 2 * PAGE_TOKENS + 21


class Trial:
    """Makes the same random tensors for any device, and keeps them all to be compared.

    Each method gives None for a dtype of None.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.tensors = device, list[Tensor]()
        self.tolerance = 1e-3  # relative; 0 asks for the reference's very values
        self.generator = torch.Generator("cpu").manual_seed(0)

    def keep(self, values: Tensor, dtype: torch.dtype | None) -> Any:
        if dtype is None:
            return None
        self.tensors.append(values.to(dtype).to(self.device))
        return self.tensors[-1]

    def draw(self, shape: Sequence[int], lowest: int, highest: int) -> Tensor:
        return torch.randint(lowest, highest + 1, shape, generator=self.generator, dtype=_F32)

    def floats(self, shape: Sequence[int], dtype: torch.dtype | None, size: float = 1.0) -> Any:
        return self.keep(torch.randn(shape, generator=self.generator, dtype=_F32) * size, dtype)

    def integers(self, shape: Sequence[int], dtype: torch.dtype | None, most: int = 4) -> Any:
        """Small ones are exact in every format, and so are their sums in any order."""
        return self.keep(self.draw(shape, -most, most), dtype)

    def scales(self, shape: Sequence[int], block: Block | None) -> Any:
        return block and self.keep(self.draw(block_grid(shape, block), 1, 4) / 32, _F32)

    def blank(self, shape: Sequence[int], dtype: torch.dtype | None) -> Any:
        """For a result, so that an element which is never written shows."""
        filler = torch.nan if dtype and dtype.is_floating_point else 85.0
        return self.keep(torch.full(shape, filler, dtype=_F32), dtype)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)


def reference_for(problem: problems.Problem) -> Callable[..., None]:
    if isinstance(problem, problems.QuantizeLinearProblem):
        return functools.partial(_in_two_steps, problem)
    kernel = next(each for each in BACKENDS["reference"].kernels if each.solves is type(problem))
    return kernel.prepare(problem, None, torch.device("cpu"))


def _in_two_steps(problem: problems.QuantizeLinearProblem, operands: LinearOperands) -> None:
    inputs, x = problem.quantize, operands.x
    codes, scale = torch.empty_like(x, dtype=inputs.out_dtype), operands.x_scale
    if scale is None:
        scale = x.new_empty(block_grid(inputs.shape, inputs.block), dtype=_F32)
    reference_for(inputs)(x, codes, scale, None, None, None, None)
    reference_for(problem.linear)(operands._replace(x=codes, x_scale=scale))


@functools.singledispatch
def call_for(problem: Any, trial: Trial) -> tuple[Any, ...]:
    """In the order that `backends/kernel.py` gives for this kind of launch."""
    raise NotImplementedError(f"{type(problem).__name__} has no trial")


def _when(condition: object, dtype: torch.dtype) -> torch.dtype | None:
    return dtype if condition else None


def _codes_and_scale(
    inputs: problems.QuantizeProblem, trial: Trial, copies: int = 1
) -> tuple[Tensor, Tensor | None]:
    shape = (copies * inputs.shape[0], *inputs.shape[1:])
    codes = trial.blank(shape, inputs.out_dtype)
    if inputs.scaling in ("given", "static"):
        return codes, trial.scales(inputs.shape, inputs.block)
    grid = block_grid(shape, inputs.block)
    return codes, trial.blank(grid, _when(inputs.scaling == "computed", _F32))


def _limit(inputs: problems.QuantizeProblem) -> float | None:
    return 2.0 if inputs.amax_limit else None


def _valid_rows(inputs: problems.QuantizeProblem, trial: Trial) -> Tensor | None:
    return trial.keep(torch.tensor(inputs.rows // 2 + 1), _when(inputs.masks_rows, torch.int64))


@call_for.register
def _quantize(problem: problems.QuantizeProblem, trial: Trial) -> tuple[Any, ...]:
    trial.tolerance = 0.0
    x, grid = trial.floats(problem.shape, problem.dtype), block_grid(problem.shape, problem.block)
    zero_point, noise = trial.integers(grid, _when(problem.zero_point, torch.int32)), None
    if problem.stochastic:
        noise = trial.keep(trial.draw(problem.shape, 0, 4095) / 4096, _F32)
    options = _limit(problem), _valid_rows(problem, trial), noise
    return x, *_codes_and_scale(problem, trial), zero_point, *options


@call_for.register
def _scale(problem: problems.ScaleProblem, trial: Trial) -> tuple[Any, ...]:
    inputs, trial.tolerance = problem.quantize, 0.0
    x, scale = trial.floats(inputs.shape, inputs.dtype), _codes_and_scale(inputs, trial)[1]
    return x, scale, _limit(inputs), _valid_rows(inputs, trial)


@call_for.register
def _dequantize(problem: problems.DequantizeProblem, trial: Trial) -> tuple[Any, ...]:
    shape = problem.shape
    codes, scale = (
        trial.integers(shape, problem.format.dtype, 127),
        trial.scales(shape, problem.block),
    )
    return codes, scale, trial.blank(shape, problem.dtype)


@call_for.register
def _norm(problem: problems.NormQuantizeProblem, trial: Trial) -> tuple[Any, ...]:
    inputs = problem.quantize
    shape, added = inputs.shape, _when(problem.has_residual, inputs.dtype)
    x, residual = (trial.floats(shape, each) for each in (inputs.dtype, added))
    factors = [
        trial.floats(shape[-1:], each) for each in (problem.weight_dtype, problem.smooth_dtype)
    ]
    results = trial.blank(shape, added), *_codes_and_scale(inputs, trial)
    return x, residual, *factors, *results, _EPS, 1.0, _limit(inputs)


@call_for.register
def _layer_norm(problem: problems.LayerNormQuantizeProblem, trial: Trial) -> tuple[Any, ...]:
    inputs = problem.quantize
    # The reference broadcasts a modulation, so each run of rows that shares one gets an axis.
    whole = inputs.rows // problem.modulated_rows, problem.modulated_rows, inputs.columns
    row, modulation = whole[2:], (whole[0], 1, whole[2])
    shapes = whole, row, whole, row, row, modulation, modulation
    given = list(map(trial.floats, shapes, problem.dtypes))
    operands = LayerNormOperands._make((*given, trial.blank(whole, problem.dtypes[-1])))
    codes, scale = _codes_and_scale(inputs, trial)
    return operands, codes.view(whole), scale, _EPS, _limit(inputs)


@call_for.register
def _silu(problem: problems.SiluQuantizeProblem, trial: Trial) -> tuple[Any, ...]:
    inputs, stride = problem.quantize, problem.row_stride
    rows, columns = inputs.rows, inputs.columns
    gate, up = (
        trial.floats([(rows - 1) * stride + columns], inputs.dtype)
        .as_strided((rows, columns), (stride, 1))
        .view(inputs.shape)
        for _ in range(2)
    )
    return gate, up, *_codes_and_scale(inputs, trial), _limit(inputs)


@call_for.register
def _gelu(problem: problems.GeluQuantizeProblem, trial: Trial) -> tuple[Any, ...]:
    inputs = problem.quantize
    return (
        trial.floats(inputs.shape, inputs.dtype),
        *_codes_and_scale(inputs, trial),
        _limit(inputs),
    )


def _product(
    problem: problems.LinearProblem, trial: Trial, x: Tensor, x_scale: Tensor | None, *experts: int
) -> LinearOperands:
    m, n, k = problem.m, problem.n, problem.k
    if problem.fast_accum:
        trial.tolerance = 2.0**-5
    codes, shifted = trial.draw((*experts, n, k), -4, 4), _when(problem.zero_point, torch.int32)
    w_block = problem.w_block and (*[1] * len(experts), *problem.w_block)
    return LinearOperands(
        x,
        x_scale,
        None if x_scale is None else trial.integers(x_scale.shape, shifted),
        trial.keep(problem.layout.shuffle(codes.to(problem.w_dtype)), problem.w_dtype),
        trial.scales(codes.shape, w_block),
        trial.keep(codes.sum(-1), shifted),
        trial.floats([n], problem.bias_dtype),
        trial.blank((m, n), problem.out_dtype),
        # No dyadic number, or many results would lie halfway between two codes.
        trial.keep(torch.tensor([k**0.5 / 127.3]), _when(problem.out_dtype in FORMATS, _F32)),
        trial.keep(torch.zeros(()), _when(problem.returns_amax, _F32)),
    )


def _rows(problem: problems.LinearProblem, trial: Trial) -> tuple[Tensor, Tensor | None]:
    shape = problem.m, problem.k
    return trial.integers(shape, problem.x_dtype), trial.scales(shape, problem.x_block)


@call_for.register
def _linear(problem: problems.LinearProblem, trial: Trial) -> tuple[Any, ...]:
    return (_product(problem, trial, *_rows(problem, trial)),)


@call_for.register
def _quantize_linear(problem: problems.QuantizeLinearProblem, trial: Trial) -> tuple[Any, ...]:
    inputs = problem.quantize
    x = trial.integers(inputs.shape, inputs.dtype)
    scale = None if inputs.scaling == "computed" else trial.scales(inputs.shape, inputs.block)
    return (_product(problem.linear, trial, x, scale),)


@call_for.register
def _grouped_linear(problem: problems.GroupedLinearProblem, trial: Trial) -> tuple[Any, ...]:
    product = problem.linear
    ends = trial.draw([problem.experts], 1, product.m).sort().values
    operands = _product(product, trial, *_rows(product, trial), problem.experts)
    return operands, trial.keep(ends, torch.int32)


def _heads(problem: problems.RotaryProblem, trial: Trial) -> RotaryOperands:
    heads, turns = problem.heads, _when(problem.rotary_size, problem.angle_dtype)
    angles = trial.draw((problem.angle_batch, problem.tokens, problem.angle_width), 0, 99)
    norms = _when(problem.has_norms, problem.dtype)
    return RotaryOperands(
        trial.floats((problem.batch, problem.tokens, heads.width), problem.dtype, 0.5),
        trial.keep(angles.cos(), turns),
        trial.keep(angles.sin(), turns),
        trial.floats([heads.head_size], norms, 0.5),
        trial.floats([heads.head_size], norms, 0.5),
    )


@call_for.register
def _rotary(problem: problems.RotaryProblem, trial: Trial) -> tuple[Any, ...]:
    batch, tokens, heads = problem.batch, problem.tokens, problem.heads
    cached = batch, heads.key_heads, tokens, heads.head_size
    shapes = (batch, tokens, heads.query_heads, heads.head_size), cached, cached
    return _heads(problem, trial), *[trial.blank(each, problem.dtype) for each in shapes]


@call_for.register
def _attend(problem: problems.AttendProblem, trial: Trial) -> tuple[Any, ...]:
    batch, heads, dtype = problem.rotary.batch, problem.rotary.heads, problem.rotary.dtype
    trial.tolerance = 2.0**-5  # the softmax's weights are rounded to 16 bits
    room = 3 * PAGE_TOKENS
    shape = batch, heads.key_heads, room, heads.head_size
    # Logits of about 1, so that no rounding of a query decides which key wins.
    size = min(1 / (abs(problem.scale) * heads.head_size**0.5 + _EPS), 1.0)
    if problem.quantized:
        parts = [trial.integers(shape, torch.int8, 127) for _ in range(2)]
        parts += [
            trial.keep(trial.draw((*shape[:3], 1), 1, 4) * size / 200, _F32) for _ in range(2)
        ]
    else:
        parts = [trial.floats(shape, dtype, size) for _ in range(2)]
    mean = trial.floats((*shape[:2], 1, shape[3]), _when(problem.quantized, dtype), size)
    is_seen = (trial.draw((batch, room), 0, 4) > 0) | (torch.arange(room) == _CACHED_TOKENS)
    operands = AttendOperands(
        trial.keep(trial.draw([batch], 3, 5) / 4, _when(problem.has_query_scale, _F32)),
        trial.floats([heads.query_heads], problem.sinks_dtype),
        page_table([Slab(0, room, *parts)], mean).to(trial.device),
        trial.keep(torch.tensor(_CACHED_TOKENS), torch.int64),
        trial.keep(torch.zeros(batch * heads.query_heads), torch.int32),
        trial.keep(trial.draw([batch], 0, PAGE_TOKENS), _when(problem.has_starts, torch.int64)),
        trial.keep(is_seen, _when(problem.has_mask, torch.bool)),
    )
    out = trial.blank((batch, 1, heads.query_heads * heads.head_size), dtype)
    return _heads(problem.rotary, trial), operands, out


@call_for.register
def _prompt(problem: problems.PromptProblem, trial: Trial) -> tuple[Any, ...]:
    (batch, heads, tokens, size), keys = problem.query_shape, problem.key_shape
    trial.tolerance = 2.0**-5
    given = [trial.floats(each, problem.dtype) for each in (problem.query_shape, keys, keys)]
    mask = trial.draw((batch, heads, tokens, keys[2]), 0, 4).index_fill(3, torch.tensor(0), 1)
    extras = trial.keep(mask, problem.mask_dtype), trial.floats([heads], problem.sinks_dtype)
    out = trial.blank((batch, tokens, heads * size), problem.dtype)
    return PromptOperands._make((*given, *extras)), out


@call_for.register
def _delta(problem: problems.DeltaProblem, trial: Trial) -> tuple[Any, ...]:
    batch, heads = problem.batch, problem.heads
    count, taps = heads.key_heads * heads.group, problem.taps
    shapes = (
        *((batch, 1, heads.width), (heads.channels, 1, taps), [count], [count], [heads.value_size]),
        *((batch, heads.channels, taps), (batch, count, heads.key_size, heads.value_size)),
    )
    operands = DeltaOperands._make(map(trial.floats, shapes, problem.dtypes))
    if operands.state.dtype != _F32:  # the reference then rounds it between its steps
        trial.tolerance = 2.0**-3
    return operands, trial.blank((batch, 1, count * heads.value_size), problem.dtypes[0])


@call_for.register
def _route(problem: problems.RouteProblem, trial: Trial) -> tuple[Any, ...]:
    tokens, top_k = problem.tokens, problem.top_k
    ranks = torch.stack([trial.permutation(problem.experts) for _ in range(tokens)])
    logits = trial.keep(ranks.clamp(max=top_k) / -8, problem.dtype)  # no tie among those chosen
    results = (trial.blank((tokens, top_k), each) for each in (problem.weight_dtype, torch.int64))
    return logits, *results


@call_for.register
def _sort(problem: problems.SortProblem, trial: Trial) -> tuple[Any, ...]:
    shape = problem.choices, 1
    choices = trial.keep(trial.draw(shape, 0, problem.experts), problem.dtype)
    return choices, trial.blank(shape, torch.int32), trial.blank([problem.experts], torch.int32)


def _places(tokens: int, top_k: int, trial: Trial) -> Tensor:
    return trial.keep(trial.permutation(tokens * top_k).view(tokens, top_k), torch.int32)


@call_for.register
def _scatter(problem: problems.ScatterQuantizeProblem, trial: Trial) -> tuple[Any, ...]:
    inputs, top_k = problem.quantize, problem.top_k
    x, rows = trial.floats(inputs.shape, inputs.dtype), _places(inputs.rows, top_k, trial)
    return x, rows, *_codes_and_scale(inputs, trial, top_k), _limit(inputs)


@call_for.register
def _combine(problem: problems.CombineProblem, trial: Trial) -> tuple[Any, ...]:
    tokens, top_k, columns = problem.tokens, problem.top_k, problem.columns
    return (
        trial.floats((tokens * top_k, columns), problem.dtype),
        _places(tokens, top_k, trial),
        trial.floats((tokens, top_k), problem.weight_dtype),
        trial.blank((tokens, columns), problem.dtype),
    )
