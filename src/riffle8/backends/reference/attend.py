"""One token's attention over a paged cache, to which it first adds its own key and value."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from riffle8.backends.kernel import AttendLaunch, AttendOperands, RotaryOperands, UntunedKernel
from riffle8.backends.reference.quantize import dequantize, quantize
from riffle8.backends.reference.rotary import output_gates, split_heads
from riffle8.pages import KEY_ROTATION, PAGE_TOKENS, PageEntry, Slab, gathered, tensor_at
from riffle8.problem import AttendProblem, QuantizeProblem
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
    new = [k[:, :, None], v[:, :, None]]
    if problem.quantized:
        mean = tensor_at(PageEntry(*operands.table[position // PAGE_TOKENS].tolist()).key_mean)
        new = _encode(problem.key_quantizer, new[0].float() - mean, new[1])
    for place, part in zip(slabs[-1].between(position, position + 1), new, strict=True):
        place.copy_(part)
    held = gathered(slabs, oldest, position + 1)
    if problem.quantized:
        held = _decode(held, mean)

    tokens = torch.arange(oldest, position + 1, device=out.device)
    is_read = is_seen = torch.ones_like(tokens, dtype=torch.bool).expand(len(q), -1)
    if operands.starts is not None:
        is_read = is_seen = tokens >= operands.starts[:, None]
    if operands.mask is not None:
        is_seen = is_read & operands.mask[:, oldest : position + 1]
    wide = torch.promote_types(q.dtype, torch.float32)
    keys, values = (each.to(wide).where(is_read[:, None, :, None], 0) for each in held)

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


def _encode(quantizer: QuantizeProblem, keys: Tensor, values: Tensor) -> list[Tensor]:
    """In the order of a slab's parts."""
    codes, scales = [], []
    for x, rotation in ((keys, quantizer.rotation), (values, None)):
        codes.append(x.new_empty(x.shape, dtype=torch.int8))
        scales.append(x.new_empty((*x.shape[:3], 1), dtype=torch.float32))
        rows = replace(quantizer, shape=x.shape, block=(1, 1, 1, x.shape[3]), rotation=rotation)
        quantize(rows, x.contiguous(), codes[-1], scales[-1], None, None, None, None)
    return codes + scales


def _decode(parts: list[Tensor], mean: Tensor) -> list[Tensor]:
    (keys, values, key_scales, value_scales), row = parts, (1, 1, *mean.shape[2:])
    keys = dequantize(keys, key_scales, row, torch.float32, KEY_ROTATION)
    return [keys + mean, dequantize(values, value_scales, row, torch.float32)]


def _slabs(table: Tensor, oldest: int) -> list[Slab]:
    """Those of a part of the table, which begins with the page of token `oldest`."""
    ends = {}
    for page, row in enumerate(table.tolist(), oldest // PAGE_TOKENS + 1):
        ends[PageEntry(*row)] = page * PAGE_TOKENS
    return [
        Slab(entry.first, end, *map(tensor_at, filter(None, entry[2:6])))
        for entry, end in ends.items()
    ]
