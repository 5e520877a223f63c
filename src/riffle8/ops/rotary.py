"""Splitting a merged projection into queries, keys and values, with norms and rotary embedding."""

from typing import NamedTuple

from torch import Tensor

from riffle8.backends.kernel import RotaryOperands
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, check_alike, form_of, kernel_aligned, optional_form
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.problem import Heads, RotaryProblem


class Angles(NamedTuple):
    """The leading `size` elements of a head turn in pairs. Pair i reads column i."""

    cos: Tensor | None = None  # [batch or 1, tokens, at least size / 2]
    sin: Tensor | None = None
    size: int = 0


class HeadInputs(NamedTuple):
    heads: Heads
    angles: Angles
    query_norm: Tensor | None = None  # [head_size], in the projection's dtype
    key_norm: Tensor | None = None

    def signature(self, projected: Tensor) -> tuple:
        heads, (cos, sin, size), *norms = self
        return form_of(projected), heads, size, *map(optional_form, (cos, sin, *norms))

    def operands(self, projected: Tensor) -> RotaryOperands:
        tensors = projected, *self.angles[:2], self.query_norm, self.key_norm
        return RotaryOperands._make(
            each if each is None else kernel_aligned(each) for each in tensors
        )


def pose_rotary(
    projected: Form,
    heads: Heads,
    size: int,
    cos: Form | None,
    sin: Form | None,
    query_norm: Form | None,
    key_norm: Form | None,
) -> RotaryProblem:
    """Takes a `HeadInputs`' signature."""
    (batch, tokens, _), dtype, device = projected
    check_alike("the projection", projected, (batch, tokens, heads.width), device)
    ends = (heads.key_start, heads.value_start)
    if max(heads.query_heads * heads.query_stride, max(ends) + heads.key_width) > heads.width:
        raise ValueError(f"{heads} do not lie within a row")
    if query_norm != key_norm or query_norm not in (None, ((heads.head_size,), dtype, device)):
        raise ValueError(f"the heads' norms must be like a head, got {query_norm} and {key_norm}")
    (angle_batch, _, angle_width), angle_dtype, _ = cos or ((1, tokens, 0), dtype, device)
    if cos is not None:
        check_alike("cos", cos, (1 if angle_batch == 1 else batch, tokens, angle_width), device)
    if sin != cos or size % 2 or size > min(heads.head_size, 2 * angle_width):
        raise ValueError(f"angles {cos} and {sin} cannot turn {size} of {heads.head_size} elements")
    return RotaryProblem(
        capabilities_of(device),
        batch,
        tokens,
        heads,
        dtype,
        size,
        angle_dtype,
        angle_batch,
        angle_width,
        has_norms=query_norm is not None,
    )


@planned
def plan_rotary(projected: Form, *signature: object) -> Choice:
    return choose(pose_rotary(projected, *signature), projected[2])  # type: ignore[arg-type]


def _allocate(projected: Tensor, inputs: HeadInputs) -> tuple[Tensor, Tensor, Tensor]:
    (batch, tokens, _), heads = projected.shape, inputs.heads
    cached = batch, heads.key_heads, tokens, heads.head_size
    queries = projected.new_empty((batch, tokens, heads.query_heads, heads.head_size))
    return queries, projected.new_empty(cached), projected.new_empty(cached)


def _run(projected: Tensor, inputs: HeadInputs) -> tuple[Tensor, Tensor, Tensor]:
    """For `[batch, tokens, width]`: the queries by token, and the keys and values by head."""
    choice, results = plan_rotary(*inputs.signature(projected)), _allocate(projected, inputs)
    choice.launch(inputs.operands(projected), *results)
    return results


rotary = define_operator("rotary", _run, _allocate)
