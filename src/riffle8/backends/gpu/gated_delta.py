"""One token through a gated delta net, with one program for each key head of each sequence.

The value heads of a group share their query and key, and with them a part of the convolution's
history. Only a program that takes the whole group can shift that history without a race.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.program import Program, TritonKernel, addresses, pointer
from riffle8.backends.gpu.tiles import await_product
from riffle8.backends.kernel import DeltaLaunch, DeltaOperands
from riffle8.backends.reference.gated_delta import LENGTH_EPS
from riffle8.blocks import next_power_of_two
from riffle8.problem import DeltaHeads, DeltaProblem

_LENGTH_EPS = tl.constexpr(LENGTH_EPS)
_LARGEST_STATE = 128 * 256  # of one head, which a program holds in registers


@dataclass(frozen=True)
class DeltaConfig:
    key_lanes: int
    value_lanes: int
    warps: int


@dataclass(frozen=True)
class _Constants:
    config: DeltaConfig
    heads: DeltaHeads
    taps: int
    dependent_launch: bool


@triton.jit
def _convolve(
    source: tl.tensor,  # the new inputs of SIZE channels
    taps_ptr: tl.tensor,
    history_ptr: tl.tensor,  # of this sequence
    first_channel: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Their outputs, and what `_shift` needs.

    Tap by tap, as a `[channels, taps]` tile would impose its layout on the state.
    """
    lane = tl.arange(0, LANES)
    at, inside = (first_channel + lane) * C.taps, lane < SIZE
    window, x = (), tl.zeros([LANES], tl.float32)
    for tap in tl.static_range(C.taps):
        held = source + lane if tap == C.taps - 1 else history_ptr + at + tap + 1
        value = tl.load(held, inside, 0.0).to(history_ptr.dtype.element_ty)
        x += value.to(tl.float32) * tl.load(taps_ptr + at + tap, inside, 0.0).to(tl.float32)
        window += (value,)  # type: ignore[assignment]
    return x * tl.sigmoid(x), (history_ptr + at, window, inside)


@triton.jit
def _shift(held: tl.tuple, C: tl.constexpr) -> None:
    history, window, inside = held
    for tap in tl.static_range(C.taps):
        tl.store(history + tap, window[tap], inside)


@triton.jit
def _part(row: tl.tensor, head: tl.tensor, INDEX: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return row + C.heads.starts[INDEX] + head * C.heads.strides[INDEX]


@triton.jit
def _gated_delta_kernel(
    projected_ptr: tl.tensor,  # the operands are those of DeltaOperands
    taps_ptr: tl.tensor,
    log_rate_ptr: tl.tensor,
    time_bias_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    history_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [batch, value heads, value_size]
    C: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = C.heads
    KEY: tl.constexpr = HEADS.key_size
    VALUE: tl.constexpr = HEADS.value_size
    KEYS: tl.constexpr = HEADS.key_heads * KEY
    KEY_LANES: tl.constexpr = C.config.key_lanes
    VALUE_LANES: tl.constexpr = C.config.value_lanes
    program = tl.program_id(0).to(tl.int64)
    sequence, head = program // HEADS.key_heads, tl.program_id(0) % HEADS.key_heads
    across, lane = tl.arange(0, KEY_LANES)[:, None], tl.arange(0, VALUE_LANES)
    states = state_ptr + program * (HEADS.group * KEY * VALUE) + across * VALUE + lane[None, :]
    inside = (across < KEY) & (lane < VALUE)[None, :]
    ahead = tl.load(states, inside, 0.0)  # which the step before wrote
    await_product(C.dependent_launch)

    row = projected_ptr + sequence * HEADS.width
    history = history_ptr + sequence * (HEADS.channels * C.taps)
    q, q_shift = _convolve(_part(row, head, 0, C), taps_ptr, history, head * KEY, KEY, KEY_LANES, C)
    k, k_shift = _convolve(
        _part(row, head, 1, C), taps_ptr, history, KEYS + head * KEY, KEY, KEY_LANES, C
    )
    q *= tl.rsqrt((tl.sum(q * q) + _LENGTH_EPS) * KEY)
    k *= tl.rsqrt(tl.sum(k * k) + _LENGTH_EPS)
    gain = tl.load(gain_ptr + lane, lane < VALUE, 0.0).to(tl.float32)
    shifts = q_shift, k_shift

    for member in tl.static_range(HEADS.group):
        state, value_head = ahead.to(tl.float32), head * HEADS.group + member
        if member + 1 < HEADS.group:
            ahead = tl.load(states + (member + 1) * KEY * VALUE, inside, 0.0)
        source, channel = _part(row, head, 2, C) + member * VALUE, 2 * KEYS + value_head * VALUE
        v, v_shift = _convolve(source, taps_ptr, history, channel, VALUE, VALUE_LANES, C)
        shifts += (v_shift,)  # type: ignore[assignment]
        z = tl.load(_part(row, head, 3, C) + member * VALUE + lane, lane < VALUE, 0.0)
        strength = tl.sigmoid(tl.load(_part(row, head, 4, C) + member).to(tl.float32))
        time = tl.load(_part(row, head, 5, C) + member).to(tl.float32)
        time += tl.load(time_bias_ptr + value_head).to(tl.float32)
        rate = tl.exp(tl.load(log_rate_ptr + value_head).to(tl.float32))

        state *= tl.exp(-rate * (tl.maximum(time, 0.0) + tl.log(1 + tl.exp(-tl.abs(time)))))
        state += k[:, None] * ((v - tl.sum(state * k[:, None], 0)) * strength)[None, :]
        tl.store(states + member * KEY * VALUE, state, inside)
        y, z = tl.sum(state * q[:, None], 0), z.to(tl.float32)
        y *= tl.rsqrt(tl.sum(y * y) / VALUE + HEADS.norm_eps) * gain * z * tl.sigmoid(z)
        tl.store(out_ptr + (program * HEADS.group + member) * VALUE + lane, y, lane < VALUE)

    tl.debug_barrier()  # a thread writes the history where another has read it
    for index in tl.static_range(2 + HEADS.group):
        _shift(shifts[index], C)


class TritonGatedDelta(TritonKernel[DeltaProblem, DeltaConfig, DeltaLaunch]):
    name = "gpu.gated_delta"
    solves = DeltaProblem

    def declines(self, problem: DeltaProblem) -> str | None:
        config = self.default_config(problem)
        if torch.float64 in problem.dtypes:
            return "computes in float32"
        if config.key_lanes * config.value_lanes > _LARGEST_STATE:
            return f"holds states of up to {_LARGEST_STATE} elements"
        return None

    def default_config(self, problem: DeltaProblem) -> DeltaConfig:
        keys, values = map(next_power_of_two, (problem.heads.key_size, problem.heads.value_size))
        threads = min(max(keys * values // 64, 128), 512)
        return DeltaConfig(keys, values, threads // problem.hardware.lanes)

    def program(self, problem: DeltaProblem, config: DeltaConfig) -> Program:
        overlaps = problem.hardware.dependent_launch
        constants = _Constants(config, problem.heads, problem.taps, overlaps)
        *small, state = problem.dtypes
        arguments = (*map(pointer, small), pointer(state, aligned=True), pointer(small[0]))
        return Program(_gated_delta_kernel, arguments, constants, config.warps, 1, overlaps)

    def bind(
        self, problem: DeltaProblem, config: DeltaConfig, launch: Callable[..., None]
    ) -> DeltaLaunch:
        grid = problem.batch * problem.heads.key_heads

        def run(operands: DeltaOperands, out: Tensor) -> None:
            launch(grid, *addresses(operands), out.data_ptr())

        return run
