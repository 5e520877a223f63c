"""A small problem like a given one, for the safety net.

Formats, options and the length of a row stay, since kernels compile them in.
"""

import functools
import math
from dataclasses import replace
from typing import Any

from riffle8 import problem as problems
from riffle8.blocks import ceil_div, rows_per_scale

_MOST_ELEMENTS = 1 << 21  # of an operand, so that the reference takes a fraction of a second
_LONGEST_ROW = 1 << 18
_MOST_COLUMNS = 272  # of a product
_MOST_EXPERTS = 9
_MOST_SEQUENCES = 3


@functools.singledispatch
def shrunk(problem: Any, rows: int) -> problems.Problem:
    """With at most this many rows or tokens."""
    raise NotImplementedError(f"{type(problem).__name__} has no trial")


def _fewer(count: int, rows: int, row_length: int) -> int:
    return min(count, rows, max(_MOST_ELEMENTS // row_length, 2))


def _at_most(size: int, most: int) -> int:
    """With the same remainder by 16, which decides how wide a kernel's accesses are."""
    return min(size, most + size % 16)


def _clipped(block: Any, *shape: int) -> Any:
    return block and tuple(map(min, block, shape))


@shrunk.register(problems.QuantizeProblem)
@shrunk.register(problems.DequantizeProblem)
def _codes(problem: Any, rows: int) -> Any:
    *leading, columns = problem.shape
    block_rows = rows_per_scale(problem.shape, problem.block)
    if block_rows is None:  # the axes cannot be merged
        shape = tuple(min(size, 8) for size in leading)
        return replace(
            problem, shape=(*shape, columns), block=_clipped(problem.block, *shape, columns)
        )
    columns = _at_most(columns, _LONGEST_ROW)
    shape = _fewer(math.prod(leading), rows, columns), columns
    return replace(problem, shape=shape, block=_clipped((block_rows, problem.block[-1]), *shape))


@shrunk.register(problems.ScaleProblem)
@shrunk.register(problems.NormQuantizeProblem)
@shrunk.register(problems.GeluQuantizeProblem)
@shrunk.register(problems.ScatterQuantizeProblem)
def _fused_quantizer(problem: Any, rows: int) -> Any:
    return replace(problem, quantize=_codes(problem.quantize, rows))


@shrunk.register
def _layer_norm(problem: problems.LayerNormQuantizeProblem, rows: int) -> problems.Problem:
    inputs = _codes(problem.quantize, rows)
    # Two runs of rows with a modulation each, where the rows divide so.
    is_split = problem.modulated_rows < problem.quantize.rows and inputs.rows % 2 == 0
    shared = 1 if problem.modulated_rows == 1 else inputs.rows // (2 if is_split else 1)
    return replace(problem, quantize=inputs, modulated_rows=shared)


@shrunk.register
def _silu(problem: problems.SiluQuantizeProblem, rows: int) -> problems.Problem:
    inputs = _codes(problem.quantize, rows)
    stride = _at_most(problem.row_stride, 16 * inputs.columns)
    return replace(problem, quantize=inputs, row_stride=stride)


@shrunk.register
def _linear(problem: problems.LinearProblem, rows: int) -> problems.LinearProblem:
    k = _at_most(problem.k, _LONGEST_ROW)
    m, n = _fewer(problem.m, rows, k), _at_most(problem.n, _MOST_COLUMNS)
    x_block, w_block = _clipped(problem.x_block, m, k), _clipped(problem.w_block, n, k)
    return replace(problem, m=m, n=n, k=k, x_block=x_block, w_block=w_block)


@shrunk.register
def _quantize_linear(problem: problems.QuantizeLinearProblem, rows: int) -> problems.Problem:
    return replace(_fused_quantizer(problem, rows), linear=_linear(problem.linear, rows))


@shrunk.register
def _grouped_linear(problem: problems.GroupedLinearProblem, rows: int) -> problems.Problem:
    experts = min(problem.experts, _MOST_EXPERTS)
    # An expert's share of the rows decides the tiles.
    share = ceil_div(problem.linear.m * experts, problem.experts)
    return problems.GroupedLinearProblem(_linear(problem.linear, min(rows, max(share, 2))), experts)


@shrunk.register
def _rotary(problem: problems.RotaryProblem, rows: int) -> problems.RotaryProblem:
    batch = min(problem.batch, rows, _MOST_SEQUENCES)
    tokens = _fewer(problem.tokens, rows, batch * problem.heads.width)
    return replace(problem, batch=batch, tokens=tokens, angle_batch=min(problem.angle_batch, batch))


@shrunk.register
def _attend(problem: problems.AttendProblem, rows: int) -> problems.Problem:
    return replace(problem, rotary=_rotary(problem.rotary, rows))


@shrunk.register
def _prompt(problem: problems.PromptProblem, rows: int) -> problems.Problem:
    def fewer(shape: tuple[int, ...]) -> tuple[int, ...]:
        return min(shape[0], 2), shape[1], min(shape[2], rows, 300), shape[3]

    def strides(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(math.prod(shape[axis:]) for axis in (1, 2, 3))

    queries, keys = fewer(problem.query_shape), fewer(problem.key_shape)
    shapes = queries, keys, keys, (*queries[:3], keys[2])
    return replace(
        problem, query_shape=queries, key_shape=keys, strides=tuple(map(strides, shapes))
    )


@shrunk.register
def _delta(problem: problems.DeltaProblem, rows: int) -> problems.Problem:
    return replace(problem, batch=min(problem.batch, rows, _MOST_SEQUENCES))


@shrunk.register
def _route(problem: problems.RouteProblem, rows: int) -> problems.Problem:
    return replace(problem, tokens=_fewer(problem.tokens, rows, problem.experts))


@shrunk.register
def _sort(problem: problems.SortProblem, rows: int) -> problems.Problem:
    return replace(problem, choices=min(problem.choices, rows))


@shrunk.register
def _combine(problem: problems.CombineProblem, rows: int) -> problems.Problem:
    return replace(problem, tokens=_fewer(problem.tokens, rows, problem.top_k * problem.columns))
