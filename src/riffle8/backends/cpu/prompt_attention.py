"""Attention for many queries, in the native core."""

import math
from ctypes import POINTER, c_int32, c_void_p

import torch
from torch import Tensor

from riffle8.backends.cpu import plans
from riffle8.backends.cpu.core import Core
from riffle8.backends.cpu.native import (
    NativeKernel,
    address,
    optional_address,
    out_of_memory,
    rows_address,
    torch_multiplies_faster,
)
from riffle8.backends.kernel import PromptLaunch, PromptOperands
from riffle8.problem import PromptProblem

_MOST_KEYS_BESIDE_BF16 = 512  # up to here, attention is a small part of a layer


class NativePromptAttention(NativeKernel[PromptProblem, PromptLaunch]):
    name = "cpu.prompt_attention"
    solves = PromptProblem

    def unsupported(self, problem: PromptProblem) -> str | None:
        suits_torch = not (problem.softcap or problem.sinks_dtype)
        is_long = problem.key_shape[2] > _MOST_KEYS_BESIDE_BF16
        if suits_torch and is_long and torch_multiplies_faster(problem.dtype):
            return f"leaves over {_MOST_KEYS_BESIDE_BF16} keys to torch's bfloat16 instructions"
        return plans.unknown_type(problem.dtype, _bias_dtype(problem), problem.sinks_dtype)

    def prepare(self, problem: PromptProblem, core: Core, device: torch.device) -> PromptLaunch:
        run = core.function("prompt_attention", POINTER(plans.PromptPlan), *[c_void_p] * 7, c_int32)
        (batch, heads, tokens, size), (_, key_heads, keys, _) = shapes = (
            problem.query_shape,
            problem.key_shape,
        )
        dtype, bias_dtype = problem.dtype, _bias_dtype(problem)
        sinks_dtype, elements = problem.sinks_dtype or dtype, math.prod(problem.query_shape)
        plan = plans.PromptPlan(
            *(batch, heads, key_heads, tokens, keys, size),
            *problem.strides,
            problem.scale,
            problem.softcap or 0.0,
            problem.is_causal,
            *(plans.TYPES[each] for each in (dtype, bias_dtype or dtype, sinks_dtype)),
        )
        forms = [
            (kind, shape, shape[3] + sum((n - 1) * s for n, s in zip(shape, strides, strict=False)))
            for kind, shape, strides in zip(
                (dtype, dtype, dtype, problem.mask_dtype or dtype),
                (*shapes, problem.key_shape, (batch, heads, tokens, keys)),
                problem.strides,
                strict=True,
            )
        ]

        def launch(operands: PromptOperands, out: Tensor) -> None:
            *states, mask = (
                None if tensor is None else rows_address(name, tensor, *form)
                for name, tensor, form in zip(operands._fields, operands, forms, strict=False)
            )
            if run(
                plan,
                *states,
                *((None, mask) if bias_dtype else (mask, None)),
                optional_address("sinks", operands.sinks, sinks_dtype, heads),
                address("out", out, dtype, elements),
                torch.get_num_threads(),
            ):
                raise out_of_memory(problem)

        return launch


def _bias_dtype(problem: PromptProblem) -> torch.dtype | None:
    return None if problem.mask_dtype is torch.bool else problem.mask_dtype
