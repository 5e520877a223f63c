"""Rotary embedding and the cache write, in the native core."""

import dataclasses
from ctypes import POINTER, c_int32, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import NativeKernel, address, out_of_memory
from riffle8.backends.kernel import RotaryLaunch
from riffle8.formats import dtype_name
from riffle8.problem import RotaryProblem


class NativeRotary(NativeKernel[RotaryProblem, RotaryLaunch]):
    name = "cpu.rotary"
    solves = RotaryProblem

    def unsupported(self, problem: RotaryProblem) -> str | None:
        heads = problem.heads
        if problem.dtype not in plans.TYPES:
            return f"does not compute in {dtype_name(problem.dtype)}"
        starts = (0, heads.key_start, heads.value_start)
        counts = (heads.query_heads, heads.key_heads, heads.key_heads)
        for start, count in zip(starts, counts, strict=True):
            if not 0 <= start <= heads.width - count * heads.head_size:
                return "takes heads that lie within a row"
        return None

    def prepare(self, problem: RotaryProblem, core: Core, device: torch.device) -> RotaryLaunch:
        run = core.function("rotary", POINTER(plans.RotaryPlan), *[c_void_p] * 9, c_int32)
        heads, dtype, size = problem.heads, problem.dtype, problem.heads.head_size
        plan = plans.RotaryPlan(
            problem.batch,
            problem.tokens,
            problem.rotary_size,
            problem.angle_batch,
            problem.capacity,
            type=plans.TYPES[dtype],
            **dataclasses.asdict(heads),
        )
        rows = problem.batch * problem.tokens
        angles = problem.angle_batch * problem.tokens * problem.rotary_size
        cached = problem.batch * heads.key_heads * problem.capacity * size

        def launch(
            projected: Tensor,
            cos: Tensor,
            sin: Tensor,
            query_norm: Tensor | None,
            key_norm: Tensor | None,
            position: Tensor | None,
            queries: Tensor,
            keys: Tensor,
            values: Tensor,
        ) -> None:
            status = run(
                plan,
                address("projected", projected, dtype, rows * heads.width),
                address("cos", cos, dtype, angles),
                address("sin", sin, dtype, angles),
                None if query_norm is None else address("query_norm", query_norm, dtype, size),
                None if key_norm is None else address("key_norm", key_norm, dtype, size),
                None if position is None else address("position", position, torch.int64, 1),
                address("queries", queries, dtype, rows * heads.query_heads * size),
                address("keys", keys, dtype, cached),
                address("values", values, dtype, cached),
                torch.get_num_threads(),
            )
            if status == plans.OUT_OF_RANGE:
                raise IndexError(
                    f"{problem.tokens} tokens from position {position} on do not fit "
                    f"a cache of {problem.capacity}"
                )
            if status:
                raise out_of_memory(problem)

        return launch
