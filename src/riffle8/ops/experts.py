"""Choosing each token's experts, moving it to their rows, and back. Nothing is checked here."""

import torch
from torch import Tensor

from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, form_of, kernel_input
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.target import Target
from riffle8.problem import CombineProblem, RouteProblem, ScatterQuantizeProblem, SortProblem


@planned
def plan_route(logits: Form, top_k: int, normalizes: bool, weight_dtype: torch.dtype) -> Choice:
    (tokens, experts), dtype, device = logits
    sizes = tokens, experts, top_k
    problem = RouteProblem(capabilities_of(device), *sizes, normalizes, dtype, weight_dtype)
    return choose(problem, device)


def _allocate_routes(
    logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty((logits.shape[0], top_k), dtype=dtype)
    return weights, torch.empty_like(weights, dtype=torch.int64)


def _route(
    logits: Tensor, top_k: int, normalizes: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """For logits `[T, E]`, the largest weights of each token's softmax, and their experts."""
    weights, choices = _allocate_routes(logits, top_k, normalizes, dtype)
    choice = plan_route(form_of(logits), top_k, normalizes, dtype)
    choice.launch(logits.contiguous(), weights, choices)
    return weights, choices


route = define_operator("route", _route, _allocate_routes)


@planned
def plan_sort(choices: Form, experts: int) -> Choice:
    (tokens, top_k), dtype, device = choices
    return choose(SortProblem(capabilities_of(device), tokens * top_k, experts, dtype), device)


def _allocate_order(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    rows = choices.new_empty(choices.shape, dtype=torch.int32)
    return rows, rows.new_empty(experts)


def _sort(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """For choices `[T, top_k]`, the row of each, and the row at which each expert's run ends.

    Choices that name no expert get rows past the last run.
    """
    rows, offsets = _allocate_order(choices, experts)
    plan_sort(form_of(choices), experts).launch(choices.contiguous(), rows, offsets)
    return rows, offsets


sort_choices = define_operator("sort_choices", _sort, _allocate_order)


def scatter_quantize(x: Tensor, rows: Tensor, target: Target) -> tuple[Tensor, Tensor | None]:
    """The codes and the scales of x `[T, K]`, with each token in all of its rows."""
    codes, scale = _scatter_operator(x, rows, target)
    return codes, target.scale_beside(scale)


@planned
def plan_scatter(x: Form, top_k: int, target_fields: tuple) -> Choice:
    inputs = Target._make((*target_fields, None)).problem(x)
    return choose(ScatterQuantizeProblem(inputs, top_k), x[2])


def _allocate_codes(x: Tensor, rows: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    shape = (rows.numel(), x.shape[1])
    scale = x.new_empty(target.computed_grid(shape), dtype=torch.float32)
    return x.new_empty(shape, dtype=target.dtype), scale


def _scatter(x: Tensor, rows: Tensor, target: Target) -> tuple[Tensor, Tensor]:
    codes, scale = _allocate_codes(x, rows, target)
    choice = plan_scatter(form_of(x), rows.shape[1], target[:-1])
    choice.launch(kernel_input(x), rows, codes, target.scale_beside(scale), target.amax_limit)
    return codes, scale


_scatter_operator = define_operator("scatter_quantize", _scatter, _allocate_codes)


@planned
def plan_combine(y: Form, weights: Form) -> Choice:
    ((_, columns), dtype, device), ((tokens, top_k), weight_dtype, _) = y, weights
    problem = CombineProblem(capabilities_of(device), tokens, top_k, columns, dtype, weight_dtype)
    return choose(problem, device)


def _allocate_sums(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    return y.new_empty((rows.shape[0], y.shape[1]))


def _combine(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows of y, in float32. No gradient is recorded."""
    out = _allocate_sums(y, rows, weights)
    plan_combine(form_of(y), form_of(weights)).launch(y, rows, weights.contiguous(), out)
    return out


combine = define_operator("combine", _combine, _allocate_sums)
