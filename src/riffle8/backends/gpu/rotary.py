"""Rotary embedding and the cache write, with one program for a few heads of one token."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.program import INT32, Program, TritonKernel, address, pointer
from riffle8.backends.gpu.tiles import await_inputs
from riffle8.backends.kernel import RotaryLaunch
from riffle8.blocks import ceil_div, next_power_of_two
from riffle8.problem import Heads, RotaryProblem


@dataclass(frozen=True)
class RotaryConfig:
    heads: int  # for each program
    width: int  # a head's size, rounded up to a power of two


@dataclass(frozen=True)
class _Constants:
    config: RotaryConfig
    heads: Heads
    rotary_size: int
    programs_per_token: int
    dependent_launch: bool


@triton.jit
def _rotary_kernel(
    projected_ptr: tl.tensor,  # [batch, tokens, width]
    cos_ptr: tl.tensor,  # [angle_rows, rotary_size]
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,  # [head_size], or None
    key_norm_ptr: tl.tensor,
    position_ptr: tl.tensor,  # one int64, or None
    queries_ptr: tl.tensor,  # [batch, tokens, query_heads, head_size]
    keys_ptr: tl.tensor,  # [batch, key_heads, capacity, head_size]
    values_ptr: tl.tensor,
    tokens: tl.tensor,
    angle_rows: tl.tensor,
    capacity: tl.tensor,
    C: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = C.heads
    SIZE: tl.constexpr = HEADS.head_size
    HALF: tl.constexpr = C.rotary_size // 2
    await_inputs(C.dependent_launch)
    row, part = tl.program_id(0) // C.programs_per_token, tl.program_id(0) % C.programs_per_token
    # Heads are numbered through the queries, then the keys, then the values.
    head = part * C.config.heads + tl.arange(0, C.config.heads)[:, None]
    is_query, is_value = head < HEADS.query_heads, head >= HEADS.query_heads + HEADS.key_heads
    key_head = head - HEADS.query_heads - tl.where(is_value, HEADS.key_heads, 0)
    start = tl.where(is_value, HEADS.value_start, HEADS.key_start) + key_head * SIZE
    source = projected_ptr + row.to(tl.int64) * HEADS.width + tl.where(is_query, head * SIZE, start)

    lane = tl.arange(0, C.config.width)[None, :]
    partner = tl.where(lane < HALF, lane + HALF, lane - HALF)
    inside = (head < HEADS.query_heads + 2 * HEADS.key_heads) & (lane < SIZE)
    turns = lane < C.rotary_size
    given = tl.load(source + lane, inside, 0.0)
    x = given.to(tl.float32)
    other = tl.load(source + partner, inside & turns, 0.0).to(tl.float32)
    angle = (row % angle_rows).to(tl.int64) * C.rotary_size + lane
    cos = tl.load(cos_ptr + angle, turns, 1.0).to(tl.float32)
    sin = tl.load(sin_ptr + angle, turns, 0.0).to(tl.float32)
    if query_norm_ptr is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + HEADS.norm_eps)
        x *= factor * _gain(query_norm_ptr, key_norm_ptr, is_query, lane, lane < SIZE, HEADS)
        other *= factor * _gain(query_norm_ptr, key_norm_ptr, is_query, partner, turns, HEADS)
    turned = (x * cos + tl.where(lane < HALF, -other, other) * sin).to(given.dtype)

    slot = (row % tokens).to(tl.int64)
    if position_ptr is not None:
        slot += tl.load(position_ptr)
    cached = (((row // tokens) * HEADS.key_heads + key_head).to(tl.int64) * capacity + slot) * SIZE
    fits = inside & (slot >= 0) & (slot < capacity)
    query = (row.to(tl.int64) * HEADS.query_heads + head) * SIZE
    tl.store(queries_ptr + query + lane, turned, inside & is_query)
    tl.store(keys_ptr + cached + lane, turned, fits & ~is_query & ~is_value)
    tl.store(values_ptr + cached + lane, given, fits & is_value)


@triton.jit
def _gain(
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    is_query: tl.tensor,
    lane: tl.tensor,
    mask: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tensor:
    query, key = tl.load(query_norm_ptr + lane, mask, 0.0), tl.load(key_norm_ptr + lane, mask, 0.0)
    return tl.where(is_query, query, key).to(tl.float32) + HEADS.norm_weight_offset


class TritonRotary(TritonKernel[RotaryProblem, RotaryConfig, RotaryLaunch]):
    name = "gpu.rotary"
    solves = RotaryProblem

    def declines(self, problem: RotaryProblem) -> str | None:
        if problem.dtype == torch.float64:
            return "computes in float32"
        return None

    def default_config(self, problem: RotaryProblem) -> RotaryConfig:
        width = next_power_of_two(problem.heads.head_size)
        return RotaryConfig(max(2048 // width, 1), width)

    def program(self, problem: RotaryProblem, config: RotaryConfig) -> Program:
        constants = _Constants(
            config,
            problem.heads,
            problem.rotary_size,
            _programs_per_token(problem, config),
            problem.hardware.dependent_launch,
        )
        floats = pointer(problem.dtype, aligned=True)
        norm = floats if problem.has_norms else None
        position = pointer(torch.int64 if problem.has_position else None)
        arguments = (*[floats] * 3, norm, norm, position, *[floats] * 3, *[INT32] * 3)
        return Program(
            _rotary_kernel,
            arguments,
            constants,
            256 // problem.hardware.lanes,
            dependent_launch=constants.dependent_launch,
        )

    def bind(
        self, problem: RotaryProblem, config: RotaryConfig, launch: Callable[..., None]
    ) -> RotaryLaunch:
        programs = problem.batch * problem.tokens * _programs_per_token(problem, config)
        sizes = (problem.tokens, problem.angle_batch * problem.tokens, problem.capacity)

        def run(*tensors: Tensor | None) -> None:
            launch(programs, *map(address, tensors), *sizes)

        return run


def _programs_per_token(problem: RotaryProblem, config: RotaryConfig) -> int:
    return ceil_div(problem.heads.query_heads + 2 * problem.heads.key_heads, config.heads)
