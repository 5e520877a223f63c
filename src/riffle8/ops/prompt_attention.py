"""Attention for many queries, to keys and values that are all at hand."""

import math

import torch
from torch import Tensor

from riffle8.backends.kernel import PromptOperands
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, check_alike, check_float_dtype, form_of, optional_form
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.problem import PromptProblem


def plan(
    operands: PromptOperands, scale: float, softcap: float | None, is_causal: bool
) -> Choice | None:
    """None if there are no queries. The operands are as `laid_out` gives them."""
    strides = tuple((0, 0, 0) if each is None else each.stride()[:3] for each in operands[:4])
    queries, keys, _, mask, sinks = operands
    forms = form_of(queries), form_of(keys), optional_form(mask), optional_form(sinks)
    return _plan(*forms, strides, scale, softcap, is_causal)


def laid_out(operands: PromptOperands) -> PromptOperands:
    """With contiguous last axes, and the mask broadcast. Heads may stay in a wider matrix."""
    queries, keys, values, mask, sinks = operands
    _check(form_of(queries), form_of(keys), form_of(values))
    if mask is not None:
        mask = _with_whole_rows(mask.expand(*mask.shape[:-1], keys.shape[2]))
        mask = mask.expand(*queries.shape[:3], -1)
    queries, keys, values = map(_with_whole_rows, (queries, keys, values))
    return PromptOperands(
        queries, keys, values, mask, None if sinks is None else sinks.contiguous()
    )


def _with_whole_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _check(queries: Form, keys: Form, values: Form) -> None:
    shape, dtype, device = queries
    check_float_dtype("the queries' dtype", dtype)
    if len(shape) != 4 or len(keys[0]) != 4 or 0 in keys[0][1:] or shape[1] % keys[0][1]:
        raise ValueError(f"queries {tuple(shape)} are no groups of heads for keys {tuple(keys[0])}")
    for name, form in (("keys", keys), ("values", values)):
        check_alike(name, form, (shape[0], *keys[0][1:3], shape[3]), device)
        if form[1] != dtype:
            raise TypeError(f"{name} must have the queries' dtype, {dtype}, got {form[1]}")


@planned
def _plan(
    queries: Form,
    keys: Form,
    mask: Form | None,
    sinks: Form | None,
    strides: tuple,
    scale: float,
    softcap: float | None,
    is_causal: bool,
) -> Choice | None:
    shape, dtype, device = queries
    if mask is not None and mask[1] is not torch.bool:
        check_float_dtype("a mask's dtype, unless it is bool,", mask[1])
    if mask is not None and is_causal:
        raise ValueError("a mask says all that is hidden, so it cannot go with is_causal")
    if sinks is not None:
        check_alike("sinks", sinks, shape[1:2], device)
    if math.prod(shape) == 0:
        return None
    problem = PromptProblem(
        capabilities_of(device),
        tuple(shape),
        tuple(keys[0]),
        strides,
        dtype,
        None if mask is None else mask[1],
        None if sinks is None else sinks[1],
        scale,
        softcap,
        is_causal,
    )
    return choose(problem, device)


def _allocate(queries: Tensor, *_: object) -> Tensor:
    batch, heads, tokens, size = queries.shape
    return queries.new_empty((batch, tokens, heads * size))


def _run(
    queries: Tensor,  # [batch, query_heads, tokens, head_size]
    keys: Tensor,  # [batch, key_heads, keys, head_size]
    values: Tensor,
    mask: Tensor | None,  # as torch's attention takes it
    sinks: Tensor | None,  # [query_heads], a logit with no value
    scale: float,
    softcap: float | None,
    is_causal: bool,
) -> Tensor:
    operands = laid_out(PromptOperands(queries, keys, values, mask, sinks))
    out = _allocate(queries)
    if choice := plan(operands, scale, softcap, is_causal):
        choice.launch(operands, out)
    return out


prompt_attention = define_operator("prompt_attention", _run, _allocate)
