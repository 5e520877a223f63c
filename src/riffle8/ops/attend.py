"""A decoding step's attention: norms, rotary embedding, the cache write and the softmax."""

from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.backends.kernel import AttendOperands
from riffle8.ops.arguments import Form, check_alike, optional_form
from riffle8.ops.choice import Choice, choose
from riffle8.ops.definition import define_operator, planned
from riffle8.ops.rotary import HeadInputs, pose_rotary
from riffle8.problem import AttendProblem


class Scoring(NamedTuple):
    """How the product of a query and a key becomes a logit of the softmax."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [query_heads], a logit with no value
    query_scale: Tensor | None = None  # [batch] float32


class Sight(NamedTuple):
    """Which cached tokens each sequence sees. All tensors are contiguous."""

    position: Tensor  # one int64: the new token's place, the same in every sequence
    counters: Tensor  # [batch * query_heads] int32 zeros, left as zeros; for one stream at a time
    starts: Tensor | None = None  # [batch] int64: nothing before is read
    mask: Tensor | None = None  # [batch, more than position] bool
    window: int | None = None  # counting the new token
    quantized: bool = False  # the pages hold INT8 codes


def plan(projected: Tensor, inputs: HeadInputs, scoring: Scoring, sight: Sight) -> Choice:
    options = (each is not None for each in (scoring.query_scale, sight.starts, sight.mask))
    numbers = scoring.scale, scoring.softcap, sight.window
    forms = inputs.signature(projected), optional_form(scoring.sinks)
    return _plan(*forms, *numbers, *options, sight.quantized)


@planned
def _plan(heads: tuple, sinks: Form | None, *rest: object) -> Choice:
    rotary, device = pose_rotary(*heads), heads[0][2]
    if rotary.tokens != 1 or rotary.heads.query_heads % rotary.heads.key_heads:
        raise ValueError(f"attention takes one token and whole groups of heads, got {heads[:2]}")
    if sinks is not None:
        check_alike("sinks", sinks, (rotary.heads.query_heads,), device)
    sinks_dtype: torch.dtype | None = None if sinks is None else sinks[1]
    return choose(AttendProblem(rotary, sinks_dtype, *rest), device)  # type: ignore[arg-type]


def _allocate(projected: Tensor, inputs: HeadInputs, *_: object) -> Tensor:
    heads = inputs.heads
    return projected.new_empty((projected.shape[0], 1, heads.query_heads * heads.head_size))


def _run(
    projected: Tensor,  # [batch, 1, width]
    inputs: HeadInputs,
    scoring: Scoring,
    sight: Sight,
    table: Tensor,  # of slabs for the projection's dtype and batch, with room for the new token
) -> Tensor:
    out = _allocate(projected, inputs)
    operands = AttendOperands(scoring.query_scale, scoring.sinks, table, *sight[:4])
    plan(projected, inputs, scoring, sight).launch(inputs.operands(projected), operands, out)
    return out


# The table stands for the pages, which are what is written.
attend = define_operator("attend", _run, _allocate, mutates=("table",))
