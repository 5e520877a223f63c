"""Attention for many queries."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from riffle8.backends.kernel import PromptLaunch, PromptOperands, UntunedKernel
from riffle8.problem import PromptProblem


class ReferencePromptAttention(UntunedKernel[PromptProblem, PromptLaunch]):
    name = "reference.prompt_attention"
    solves = PromptProblem

    def declines(self, problem: PromptProblem) -> str | None:
        return None

    def prepare(self, problem: PromptProblem, config: None, device: torch.device) -> PromptLaunch:
        return functools.partial(_attend, problem)


def _attend(problem: PromptProblem, operands: PromptOperands, out: Tensor) -> None:
    queries, keys, values, mask, sinks = operands
    if problem.softcap or sinks is not None:
        y = _spelled_out(problem, operands)
    else:
        if mask is not None:  # torch would make a float of every element that is only broadcast
            mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
            mask = mask if mask.dtype is torch.bool else mask.to(queries.dtype)
        y = F.scaled_dot_product_attention(
            *(queries, keys, values, mask),
            is_causal=problem.is_causal,
            scale=problem.scale,
            enable_gqa=True,
        )
    y = y.transpose(1, 2)
    out.view(y.shape).copy_(y)


def _spelled_out(problem: PromptProblem, operands: PromptOperands) -> Tensor:
    queries, keys, values, mask, sinks = operands
    group = queries.shape[1] // keys.shape[1]
    keys, values = (each.float().repeat_interleave(group, 1) for each in (keys, values))
    logits = queries.float() @ keys.mT * problem.scale
    if problem.softcap:
        logits = problem.softcap * torch.tanh(logits / problem.softcap)
    if problem.is_causal:
        mask = logits.new_ones(logits.shape[2:], dtype=torch.bool).tril()
    if mask is not None:
        logits = logits.where(mask, -torch.inf) if mask.dtype is torch.bool else logits + mask
    if sinks is not None:
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:3], 1)], -1)
    weights = logits.softmax(-1).where(logits != -torch.inf, 0)  # a query may see nothing
    return weights[..., : keys.shape[2]] @ values
