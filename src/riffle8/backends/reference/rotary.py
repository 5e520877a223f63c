"""Rotary embedding and the cache write."""

import functools

import torch
from torch import Tensor

from riffle8.backends.kernel import RotaryLaunch, UntunedKernel
from riffle8.backends.reference.add_rmsnorm_quantize import rmsnorm
from riffle8.problem import RotaryProblem


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Heads `[batch, tokens, heads, size]` turned by angles `[batch, tokens, rotary_size]`."""
    half = cos.shape[-1] // 2
    first, second, still = heads.float().split([half, half, heads.shape[-1] - 2 * half], -1)
    turned = torch.cat((first, second), -1) * cos.unsqueeze(2)
    turned += torch.cat((-second, first), -1) * sin.unsqueeze(2)
    return torch.cat((turned, still), -1)


class ReferenceRotary(UntunedKernel[RotaryProblem, RotaryLaunch]):
    name = "reference.rotary"
    solves = RotaryProblem

    def declines(self, problem: RotaryProblem) -> str | None:
        return None

    def prepare(self, problem: RotaryProblem, config: None, device: torch.device) -> RotaryLaunch:
        return functools.partial(_rotary, problem)


def _rotary(
    problem: RotaryProblem,
    projected: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    position: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
) -> None:
    heads = problem.heads

    def part(start: int, count: int, norm: Tensor | None) -> Tensor:
        x = projected.narrow(2, start, count * heads.head_size).unflatten(2, (count, -1))
        return x if norm is None else rmsnorm(x, norm, heads.norm_eps, heads.norm_weight_offset)

    queries.copy_(rotate(part(0, heads.query_heads, query_norm), cos, sin))
    new_keys = rotate(part(heads.key_start, heads.key_heads, key_norm), cos, sin)
    slots = torch.arange(problem.tokens, device=keys.device) + (0 if position is None else position)
    keys.index_copy_(2, slots, new_keys.to(keys.dtype).transpose(1, 2))
    new_values = part(heads.value_start, heads.key_heads, None)
    values.index_copy_(2, slots, new_values.to(values.dtype).transpose(1, 2))
