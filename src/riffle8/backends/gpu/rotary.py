"""Heads' norms and rotary embedding, with one program for a few heads of one token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.program import (
    INT32,
    Argument,
    Program,
    TritonKernel,
    addresses,
    pointer,
)
from riffle8.backends.gpu.tiles import await_inputs
from riffle8.backends.kernel import RotaryLaunch, RotaryOperands
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import Heads, RotaryProblem


@dataclass(frozen=True)
class Turning:
    """The constants of `load_angles` and `load_heads`."""

    heads: Heads
    rotary_size: int
    angle_width: int
    lanes: int  # a head's size, rounded up to a power of two that a matrix instruction takes

    @staticmethod
    def of(problem: RotaryProblem) -> "Turning":
        lanes = max(next_power_of_two(problem.heads.head_size), 16)
        return Turning(problem.heads, problem.rotary_size, problem.angle_width, lanes)


def rotary_arguments(problem: RotaryProblem) -> tuple[Argument | None, ...]:
    """The types of `RotaryOperands`."""
    floats = pointer(problem.dtype, aligned=True)
    angles = pointer(problem.angle_dtype if problem.rotary_size else None, aligned=True)
    norm = floats if problem.has_norms else None
    return floats, angles, angles, norm, norm


@triton.jit
def _partners(T: tl.constexpr) -> tl.tuple:
    """For each lane: the other of its pair, the pair's number, and whether it is the first."""
    HALF: tl.constexpr = max(T.rotary_size // 2, 1)
    lane = tl.arange(0, T.lanes)[None, :]
    if T.heads.pairs_neighbours:
        partner, pair, is_first = lane ^ 1, lane // 2, lane % 2 == 0
    else:
        partner, pair, is_first = (lane + HALF) % (2 * HALF), lane % HALF, lane < HALF
    return partner, pair, is_first


@triton.jit
def load_angles(
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, row: tl.tensor, T: tl.constexpr
) -> tl.tuple:
    """What multiplies each lane, and what multiplies its partner."""
    cos, sin = 1.0, 0.0
    if T.rotary_size > 0:
        _, pair, is_first = _partners(T)
        turns = tl.arange(0, T.lanes)[None, :] < T.rotary_size
        at = row.to(tl.int64) * T.angle_width + pair
        cos = tl.load(cos_ptr + at, turns, 1.0).to(tl.float32)
        sin = tl.load(sin_ptr + at, turns, 0.0).to(tl.float32)
        sin = tl.where(is_first, -sin, sin)
    return cos, sin


@triton.jit
def _inverse_rms(x: tl.tensor, T: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / T.heads.head_size + T.heads.norm_eps)


@triton.jit
def load_heads(
    source: tl.tensor,  # [rows, 1] pointers to query heads or key heads
    exists: tl.tensor,  # like source
    norm_ptr: tl.tensor,  # [head_size], or None
    angles: tl.tuple,
    T: tl.constexpr,
) -> tl.tensor:
    """`[rows, lanes]`, normalized and turned, with zeros past a head's end."""
    lane = tl.arange(0, T.lanes)[None, :]
    partner, _, _ = _partners(T)
    inside, turns = lane < T.heads.head_size, lane < T.rotary_size
    x = tl.load(source + lane, exists & inside, 0.0).to(tl.float32)
    other = tl.load(source + partner, exists & turns, 0.0).to(tl.float32)
    if norm_ptr is not None:
        factor, offset = _inverse_rms(x, T), T.heads.norm_weight_offset
        x *= factor * (tl.load(norm_ptr + lane, inside, 0.0).to(tl.float32) + offset)
        other *= factor * (tl.load(norm_ptr + partner, turns, 0.0).to(tl.float32) + offset)
    if T.rotary_size > 0:
        x = x * angles[0] + other * angles[1]
    return x.to(source.dtype.element_ty)


@triton.jit
def load_values(source: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, T.lanes)[None, :]
    v = tl.load(source + lane, exists & (lane < T.heads.head_size), 0.0)
    if T.heads.normalizes_values:
        wide = v.to(tl.float32)
        v = (wide * _inverse_rms(wide, T)).to(v.dtype)
    return v


@dataclass(frozen=True)
class RotaryConfig:
    query_heads: int  # for each program
    key_heads: int
    programs_per_token: int


@dataclass(frozen=True)
class _Constants:
    config: RotaryConfig
    turning: Turning
    dependent_launch: bool


@triton.jit
def _rotary_kernel(
    projected_ptr: tl.tensor,  # the operands are those of RotaryOperands
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    queries_ptr: tl.tensor,  # [batch, tokens, query_heads, head_size]
    keys_ptr: tl.tensor,  # [batch, key_heads, tokens, head_size]
    values_ptr: tl.tensor,
    tokens: tl.tensor,
    angle_rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    T: tl.constexpr = C.turning
    HEADS: tl.constexpr = T.heads
    SIZE: tl.constexpr = HEADS.head_size
    await_inputs(C.dependent_launch)
    row = tl.program_id(0) // C.config.programs_per_token
    part = tl.program_id(0) % C.config.programs_per_token
    source, lane = projected_ptr + row.to(tl.int64) * HEADS.width, tl.arange(0, T.lanes)[None, :]
    angles = load_angles(cos_ptr, sin_ptr, row % angle_rows, T)

    head = part * C.config.query_heads + tl.arange(0, C.config.query_heads)[:, None]
    exists = head < HEADS.query_heads
    q = load_heads(source + head * HEADS.query_stride, exists, query_norm_ptr, angles, T)
    place = (row.to(tl.int64) * HEADS.query_heads + head) * SIZE + lane
    tl.store(queries_ptr + place, q, exists & (lane < SIZE))

    head = part * C.config.key_heads + tl.arange(0, C.config.key_heads)[:, None]
    exists = head < HEADS.key_heads
    k = load_heads(source + HEADS.key_start + head * SIZE, exists, key_norm_ptr, angles, T)
    v = load_values(source + HEADS.value_start + head * SIZE, exists, T)
    place = ((row // tokens * HEADS.key_heads + head).to(tl.int64) * tokens + row % tokens) * SIZE
    tl.store(keys_ptr + place + lane, k, exists & (lane < SIZE))
    tl.store(values_ptr + place + lane, v, exists & (lane < SIZE))


class TritonRotary(TritonKernel[RotaryProblem, RotaryConfig, RotaryLaunch]):
    name = "gpu.rotary"
    solves = RotaryProblem

    def declines(self, problem: RotaryProblem) -> str | None:
        return "computes in float32" if problem.dtype == torch.float64 else None

    def default_config(self, problem: RotaryProblem) -> RotaryConfig:
        heads = problem.heads
        queries = max(2048 // Turning.of(problem).lanes, 1)
        programs = ceil_div(heads.query_heads, queries)
        return RotaryConfig(
            queries, next_power_of_two(ceil_div(heads.key_heads, programs)), programs
        )

    def program(self, problem: RotaryProblem, config: RotaryConfig) -> Program:
        hardware, results = problem.hardware, [pointer(problem.dtype, aligned=True)] * 3
        return Program(
            _rotary_kernel,
            (*rotary_arguments(problem), *results, INT32, INT32),
            _Constants(config, Turning.of(problem), hardware.dependent_launch),
            256 // hardware.lanes,
            dependent_launch=hardware.dependent_launch,
        )

    def bind(
        self, problem: RotaryProblem, config: RotaryConfig, launch: Callable[..., None]
    ) -> RotaryLaunch:
        grid = problem.batch * problem.tokens * config.programs_per_token
        sizes = problem.tokens, problem.angle_batch * problem.tokens

        def run(operands: RotaryOperands, *results: Tensor) -> None:
            launch(grid, *addresses((*operands, *results)), *sizes)

        return run
