"""Rotary embedding of a merged projection, with keys and values written into a cache."""

from typing import Any

from torch import Tensor

from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, form_of, kernel_input
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.problem import Heads, RotaryProblem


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
    return _operator(projected, *angles, query_norm, key_norm, position, keys, values, heads)


@planned
def plan_rotary(
    heads: Heads,
    projected: Form,
    angles: tuple[Form, Form],
    norms: tuple[Form, Form] | None,
    cache: tuple[Form, Form],
    has_position: bool,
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
    return choose(problem, device)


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
    )
    queries = _allocate(projected, heads)
    inputs = kernel_input(projected), kernel_input(cos), kernel_input(sin)
    choice.launch(*inputs, query_norm, key_norm, position, queries, keys, values)
    return queries


def _allocate(projected: Tensor, *rest: Any) -> Tensor:
    heads = rest[-1]
    return projected.new_empty((*projected.shape[:2], heads.query_heads, heads.head_size))


_operator = define_operator("rotary", _run, _allocate, mutates=("keys", "values"))
