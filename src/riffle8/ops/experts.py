"""Choosing each token's experts, moving it to their rows, and back. Nothing is checked here."""

import functools

import torch
from torch import Tensor

from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, form_of, kernel_input
from riffle8.ops.choice import PLAN_CACHE_SIZE, Choice, choose, first_backend
from riffle8.ops.target import Target
from riffle8.problem import CombineProblem, RouteProblem, ScatterQuantizeProblem, SortProblem
from riffle8.tracing import is_traced


def route(
    logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For logits `[T, E]`, the largest weights of each token's softmax, and their experts."""
    return (_route_op if is_traced(logits) else _route)(logits, top_k, normalizes, dtype)


def sort_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For choices `[T, top_k]`, the row of each, and the row at which each expert's run ends.

    Choices that name no expert get rows past the last run.
    """
    return (_sort_op if is_traced(choices) else _sort)(choices, experts)


def scatter_quantize(x: Tensor, rows: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    """The codes and the scales of x `[T, K]`, with each token in all of its rows."""
    if is_traced(x):
        codes, scale = _scatter_op(x, rows, target.as_text(), target.scale)
    else:
        codes, scale = _scatter(x, rows, target)
    return codes, scale if target.scale is None else target.scale


def combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows of y, in float32. No gradient is recorded."""
    return (_combine_op if is_traced(y) else _combine)(y, rows, weights)


@functools.lru_cache(PLAN_CACHE_SIZE)
def plan_route(
    logits: Form, top_k: int, normalizes: bool, weight_dtype: torch.dtype, backend: str | None
) -> Choice:
    (tokens, experts), dtype, device = logits
    sizes = tokens, experts, top_k
    problem = RouteProblem(capabilities_of(device), *sizes, normalizes, dtype, weight_dtype)
    return choose(problem, device, backend)


def _allocate_routes(
    logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((logits.shape[0], top_k), dtype=dtype)
    return weights, torch.empty_like(weights, dtype=torch.int64)


def _route(
    logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weights, choices = _allocate_routes(logits, top_k, normalizes, dtype)
    choice = plan_route(form_of(logits), top_k, normalizes, dtype, first_backend.get())
    choice.launch(logits.contiguous(), weights, choices)
    return weights, choices


_route_op = torch.library.custom_op("riffle8::route", _route, mutates_args=())
_route_op.register_fake(_allocate_routes)


@functools.lru_cache(PLAN_CACHE_SIZE)
def plan_sort(choices: Form, experts: int, backend: str | None) -> Choice:
    (tokens, top_k), dtype, device = choices
    problem = SortProblem(capabilities_of(device), tokens * top_k, experts, dtype)
    return choose(problem, device, backend)


def _allocate_order(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    rows = choices.new_empty(choices.shape, dtype=torch.int32)
    return rows, rows.new_empty(experts)


def _sort(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    rows, offsets = _allocate_order(choices, experts)
    choice = plan_sort(form_of(choices), experts, first_backend.get())
    choice.launch(choices.contiguous(), rows, offsets)
    return rows, offsets


_sort_op = torch.library.custom_op("riffle8::sort_choices", _sort, mutates_args=())
_sort_op.register_fake(_allocate_order)


@functools.lru_cache(PLAN_CACHE_SIZE)
def plan_scatter(x: Form, top_k: int, target_fields: tuple, backend: str | None) -> Choice:
    inputs = Target._make((*target_fields, None)).problem(x)
    return choose(ScatterQuantizeProblem(inputs, top_k), x[2], backend)


def _allocate_codes(x: Tensor, rows: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    shape = (rows.numel(), x.shape[1])
    scale = x.new_empty(target.computed_grid(shape), dtype=torch.float32)
    return x.new_empty(shape, dtype=target.dtype), scale


def _scatter(x: Tensor, rows: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    codes, scale = _allocate_codes(x, rows, target)
    choice = plan_scatter(form_of(x), rows.shape[1], target[:-1], first_backend.get())
    used_scale = scale if target.scale is None else target.scale
    choice.launch(kernel_input(x), rows, codes, used_scale, target.amax_limit)
    return codes, scale


@torch.library.custom_op("riffle8::scatter_quantize", mutates_args=())
def _scatter_op(
    x: Tensor, rows: Tensor, target: str, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _scatter(x, rows, Target.from_text(target, scale))


@_scatter_op.register_fake
def _scatter_shapes(
    x: Tensor, rows: Tensor, target: str, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    return _allocate_codes(x, rows, Target.from_text(target, scale))


@functools.lru_cache(PLAN_CACHE_SIZE)
def plan_combine(y: Form, weights: Form, backend: str | None) -> Choice:
    ((_, columns), dtype, device), ((tokens, top_k), weight_dtype, _) = y, weights
    problem = CombineProblem(capabilities_of(device), tokens, top_k, columns, dtype, weight_dtype)
    return choose(problem, device, backend)


def _allocate_sums(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return y.new_empty((rows.shape[0], y.shape[1]))


def _combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    out = _allocate_sums(y, rows, weights)
    choice = plan_combine(form_of(y), form_of(weights), first_backend.get())
    choice.launch(y, rows, weights.contiguous(), out)
    return out


_combine_op = torch.library.custom_op("riffle8::combine", _combine, mutates_args=())
_combine_op.register_fake(_allocate_sums)
