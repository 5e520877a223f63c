"""One token through a gated delta net, between its input and output projections."""

import torch
from torch import Tensor

from riffle8.backends.kernel import DeltaOperands
from riffle8.hardware import capabilities_of
from riffle8.ops.arguments import Form, check_alike, form_of
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.problem import DeltaHeads, DeltaProblem


@planned
def plan_delta(heads: DeltaHeads, *forms: Form) -> Choice:
    (batch, _, _), _, device = forms[0]
    value_heads, taps = heads.key_heads * heads.group, forms[1][0][-1]
    shapes = (
        (batch, 1, heads.width),
        (heads.channels, 1, taps),
        (value_heads,),
        (value_heads,),
        (heads.value_size,),
        (batch, heads.channels, taps),
        (batch, value_heads, heads.key_size, heads.value_size),
    )
    for name, form, shape in zip(DeltaOperands._fields, forms, shapes, strict=True):
        check_alike(name, form, shape, device)
    dtypes: tuple[torch.dtype, ...] = tuple(form[1] for form in forms)
    return choose(DeltaProblem(capabilities_of(device), batch, heads, taps, dtypes), device)


def _allocate(projected: Tensor, heads: DeltaHeads, *_: object) -> Tensor:
    width = heads.key_heads * heads.group * heads.value_size
    return projected.new_empty((projected.shape[0], 1, width))


def _run(
    projected: Tensor,
    heads: DeltaHeads,
    taps: Tensor,
    log_rate: Tensor,
    time_bias: Tensor,
    gain: Tensor,
    history: Tensor,
    state: Tensor,
) -> Tensor:
    """The tensors are those of `DeltaOperands`."""
    operands = DeltaOperands(projected, taps, log_rate, time_bias, gain, history, state)
    out = _allocate(projected, heads)
    plan_delta(heads, *map(form_of, operands)).launch(operands, out)
    return out


gated_delta = define_operator("gated_delta", _run, _allocate, mutates=("history", "state"))
