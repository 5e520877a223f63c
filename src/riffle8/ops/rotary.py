"""Rotary embedding of a merged projection, with keys and values written into a cache."""

import functools
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor

from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, form_of, kernel_input
from riffle8.ops.choice import PLAN_CACHE_SIZE, Choice, choose, first_backend
from riffle8.problem import Heads, RotaryProblem
from riffle8.tracing import is_traced


def rotary(
    projected: Tensor,  # [batch, tokens, width]
    heads: Heads,
    angles: tuple[Tensor, Tensor],  # cos and sin, [batch or 1, tokens, rotary_size]
    norms: tuple[Tensor, Tensor] | None,  # the weights of the query and key heads' norms
    keys: Tensor,  # [batch, key_heads, capacity, head_size], contiguous; written
    values: Tensor,
    position: Tensor | None,  # of the first token in the cache; 0 if None
) -> Tensor:
    """The queries, `[batch, tokens, query_heads, head_size]`."""
    query_norm, key_norm = norms or (None, None)
    tensors = (projected, *angles, query_norm, key_norm, position, keys, values)
    if is_traced(projected):
        fields = astuple(heads)
        return _op(*tensors, fields[:-2], fields[-2:])
    return _run(*tensors, heads)


@functools.lru_cache(PLAN_CACHE_SIZE)
def plan_rotary(
    heads: Heads,
    projected: Form,
    angles: tuple[Form, Form],
    norms: tuple[Form, Form] | None,
    cache: tuple[Form, Form],
    has_position: bool,
    backend: str | None,
) -> Choice:
    (batch, tokens, _), dtype, device = projected
    (angle_batch, _, rotary_size), capacity = angles[0][0], cache[0][0][2]
    expected = [
        ([projected], (batch, tokens, heads.width)),
        (
            angles,
            (1 if angle_batch == 1 else batch, tokens, min(rotary_size // 2 * 2, heads.head_size)),
        ),
        (norms or (), (heads.head_size,)),
        (cache, (batch, heads.key_heads, max(capacity, tokens), heads.head_size)),
    ]
    for forms, shape in expected:
        for form in forms:
            if (tuple(form[0]), *form[1:]) != (shape, dtype, device):
                raise ValueError(f"rotary embedding needs {(shape, dtype, device)}, got {form}")
    problem = RotaryProblem(
        capabilities_of(device),
        batch,
        tokens,
        heads,
        dtype,
        rotary_size,
        angle_batch,
        capacity,
        has_position,
        has_norms=norms is not None,
    )
    return choose(problem, device, backend)


def _run(
    projected: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    position: Tensor | None,
    keys: Tensor,
    values: Tensor,
    heads: Heads,
) -> Tensor:
    norms = None
    if query_norm is not None and key_norm is not None:
        norms = form_of(query_norm), form_of(key_norm)
        query_norm, key_norm = kernel_input(query_norm), kernel_input(key_norm)
    choice = plan_rotary(
        heads,
        form_of(projected),
        (form_of(cos), form_of(sin)),
        norms,
        (form_of(keys), form_of(values)),
        position is not None,
        first_backend.get(),
    )
    queries = projected.new_empty((*projected.shape[:2], heads.query_heads, heads.head_size))
    inputs = kernel_input(projected), kernel_input(cos), kernel_input(sin)
    choice.launch(*inputs, query_norm, key_norm, position, queries, keys, values)
    return queries


@torch.library.custom_op("riffle8::rotary", mutates_args=("keys", "values"))
def _op(
    projected: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    position: Tensor | None,
    keys: Tensor,
    values: Tensor,
    sizes: Sequence[int],
    norm_numbers: Sequence[float],
) -> Tensor:
    fields: list[Any] = [*sizes, *norm_numbers]
    heads = Heads(*fields)
    return _run(projected, cos, sin, query_norm, key_norm, position, keys, values, heads)
