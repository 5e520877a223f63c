"""One token's attention over a paged cache, to which it first adds its own key and value."""

import functools

import torch
from torch import Tensor

from riffle8.backends.kernel import AttendLaunch, AttendOperands, RotaryOperands, UntunedKernel
from riffle8.backends.reference.rotary import output_gates, split_heads
from riffle8.pages import PAGE_TOKENS, PageEntry, Slab, tensor_at
from riffle8.problem import AttendProblem
from riffle8.tracing import NotCapturableError


class ReferenceAttend(UntunedKernel[AttendProblem, AttendLaunch]):
    name = "reference.attend"
    solves = AttendProblem

    def declines(self, problem: AttendProblem) -> str | None:
        return None

    def prepare(self, problem: AttendProblem, config: None, device: torch.device) -> AttendLaunch:
        return functools.partial(_attend, problem)


def _attend(
    problem: AttendProblem, inputs: RotaryOperands, operands: AttendOperands, out: Tensor
) -> None:
    if out.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotCapturableError("the reference attention reads its page table on the host")
    heads, position = problem.rotary.heads, int(operands.position)
    oldest = 0 if problem.window is None else max(position - problem.window + 1, 0)
    q, k, v = (each[:, 0] for each in split_heads(problem.rotary, inputs))
    slabs = _slabs(operands.table[oldest // PAGE_TOKENS : position // PAGE_TOKENS + 1], oldest)
    for place, new in zip(slabs[-1].between(position, position + 1), (k, v), strict=True):
        place[:, :, 0] = new

    tokens = torch.arange(oldest, position + 1, device=out.device)
    is_read = is_seen = torch.ones_like(tokens, dtype=torch.bool).expand(len(q), -1)
    if operands.starts is not None:
        is_read = is_seen = tokens >= operands.starts[:, None]
    if operands.mask is not None:
        is_seen = is_read & operands.mask[:, oldest : position + 1]
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (
        torch.cat(parts, 2).to(wide).where(is_read[:, None, :, None], 0)
        for parts in zip(*(each.between(oldest, position + 1) for each in slabs), strict=True)
    )

    scores = q.to(wide).unflatten(1, (heads.key_heads, -1)) @ keys.mT * problem.scale
    if operands.query_scale is not None:
        scores *= operands.query_scale.view(-1, 1, 1, 1)
    if problem.softcap is not None:
        scores = torch.tanh(scores / problem.softcap) * problem.softcap
    scores = scores.where(is_seen[:, None, None], -torch.inf)
    if operands.sinks is not None:
        sinks = operands.sinks.to(wide).view(1, heads.key_heads, -1, 1)
        scores = torch.cat((scores, sinks.expand(len(q), -1, -1, -1)), -1)
    weights = scores.softmax(-1)[..., : len(tokens)].where(is_seen[:, None, None], 0)
    y = (weights @ values).flatten(1, 2)
    if heads.gated:
        y *= output_gates(inputs.projected, heads)[:, 0].to(wide).sigmoid()
    out.copy_(y.view(out.shape))


def _slabs(table: Tensor, oldest: int) -> list[Slab]:
    """Those of a part of the table, which begins with the page of token `oldest`."""
    ends = {}
    for page, row in enumerate(table.tolist(), oldest // PAGE_TOKENS + 1):
        ends[PageEntry(*row)] = page * PAGE_TOKENS
    return [
        Slab(entry.first, end, tensor_at(entry.keys), tensor_at(entry.values))
        for entry, end in ends.items()
    ]
